#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/coded_source.hpp"
#include "stagecraft/checkpoint/quantization.hpp"
#include "stagecraft/checkpoint/tensor_names.hpp"
#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/weight.hpp"

namespace stagecraft::detail {

using coded_matrices = std::map<std::string, coded_matrix>;

[[gnu::cold]] inline void warn_of_unread_patterns(const std::vector<std::string>& entries,
                                                  const observer& events) {
  for (const std::string& entry : entries) {
    if (!names_module(entry, "").has_value())
      events.warn(fmt::format("without the weights, the pattern {} is taken to match no module", entry));
  }
}

/// The matrices that a config alone says are quantised. `type` is the model's. Any order is made up.
[[gnu::cold]] inline coded_matrices plan_matrices(
    const quantization& settings, element_type type,
    const std::vector<std::pair<weight_request, weight_use>>& uses, const observer& events) {
  warn_of_unread_patterns(settings.ignored, events);
  for (const quant_scheme& scheme : settings.schemes) warn_of_unread_patterns(scheme.targets, events);
  if (settings.method != quant_method::compressed_tensors)
    type = settings.method == quant_method::fp8 ? element_type::f32 : element_type::f16;
  coded_matrices all;
  for (const auto& [request, use] : uses) {
    const bool is_head = request.parts.front().name == tensor_names::head;
    if (use != weight_use::product && !(is_head && settings.includes_head)) continue;
    std::vector<int> order;
    for (const weight_part& part : request.parts) {
      const std::string_view module = std::string_view(part.name).substr(0, part.name.rfind('.'));
      const quant_scheme* scheme = settings.scheme_of(module);
      if (scheme == nullptr || quantization::lists(settings.ignored, module)) continue;
      const std::vector<std::int64_t> shape = request.stored_shape(part);
      const auto rows = static_cast<int>(shape[request.transposed ? 1 : 0]);
      const auto columns = static_cast<int>(shape[request.transposed ? 0 : 1]);
      coded_matrix& matrix = all[part.name] = {
          rows, columns, {{scheme->format, scheme->group_for(columns), !scheme->symmetric, type}}};
      if (!scheme->reorders || matrix.coded.coding.group == 0) continue;
      if (order.empty()) {
        order.resize(columns);
        std::iota(order.begin(), order.end(), 0);
        std::minstd_rand engine(all.size());
        for (std::size_t i = 1; i < order.size(); ++i) std::swap(order[i], order[engine() % (i + 1)]);
      }
      matrix.coded.order = order;
    }
  }
  return all;
}

/// Gives planned matrices random codes, for values that are about normal with a deviation of 0.02.
class random_codes final : public coded_source {
 public:
  [[gnu::cold]] random_codes(const tensor_source& base, const coded_matrices& matrices)
      : coded_source(base), matrices_(matrices) {
    for (const auto& [name, matrix] : matrices) {
      const weight_format& format = *matrix.coded.coding.format;
      if (!pools_.contains(format.name)) pools_[format.name] = make_pool(format);
    }
  }

 private:
  static constexpr int pool_size = 65'537;  // A prime, so that no two nearby rows are equal.

  struct pool {
    std::vector<std::uint8_t> codes;
    float scale = 0;
    std::uint8_t zero = 0;
  };

  [[gnu::cold]] static pool make_pool(const weight_format& format) {
    std::mt19937 engine;
    std::normal_distribution<float> normal(0, 0.02F);
    std::vector<float> values(pool_size);
    for (float& value : values)
      value = std::clamp(normal(engine), -0.08F, 0.07F);  // So a zero is the middle.
    pool made{std::vector<std::uint8_t>(pool_size)};
    format.quantize(values.data(), {1, pool_size, pool_size, &made.scale, &made.zero, made.codes.data()});
    return made;
  }

  [[nodiscard]] const coded_matrix* find(const std::string& name) const override {
    const auto found = matrices_.find(name);
    return found == matrices_.end() ? nullptr : &found->second;
  }

  void fill(const std::string& name, const coded_matrix& matrix, int first_row, int first_column,
            const coded_rows& to) const override {
    const pool& own = pools_.at(matrix.coded.coding.format->name);
    std::fill_n(to.scales, to.rows * to.groups(), own.scale);
    std::fill_n(to.zeros, to.rows * to.groups(), own.zero);
    const std::size_t start = (std::hash<std::string>{}(name) % pool_size) + first_column;
    for (int row = 0; row < to.rows; ++row) {
      int from =
          static_cast<int>((start + (std::size_t{1} * (first_row + row) * matrix.columns)) % pool_size);
      for (int done = 0; done < to.columns; from = 0) {
        const int count = std::min(to.columns - done, pool_size - from);
        std::copy_n(&own.codes[from], count, to.part(row, 1).codes + done);
        done += count;
      }
    }
  }

  const coded_matrices& matrices_;
  std::map<std::string_view, pool> pools_;
};

}  // namespace stagecraft::detail
