#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/checkpoint/tensor_names.hpp"
#include "stagecraft/core/weight.hpp"

namespace stagecraft::detail {

/// Rows of a tensor that stay together in a weight.
struct row_run {
  std::string name;
  int stored;  ///< The first one's place in the tensor,
  int placed;  ///< and in the weight.
  int rows;
  bool unit_length;
  element_type type;  ///< That `read_lines` gives.
  int tensor_rows;
};

/// A quantised matrix is [outputs, inputs] in every family.
inline bool is_stored_transposed(const tensor_source& source, const tensor_names& names,
                                 const weight_request& request) {
  return request.transposed && !source.is_quantized(names.find(source, request.parts.front().name));
}

/// Where a checkpoint holds each row of a weight, and how to read them.
class weight_rows {
 public:
  [[gnu::cold]] weight_rows(const tensor_source& source, const tensor_names& names,
                            const weight_request& request)
      : source_(source),
        name_(request.parts.front().name),
        columns_(request.columns),
        first_column_(request.first_column),
        stored_columns_(request.stored_columns()),
        transposed_(is_stored_transposed(source, names, request)) {
    int first_row = 0;
    for (const weight_part& part : request.parts) {
      add_runs(names.find(source, part.name), part, first_row);
      first_row += round_up(part.rows, request.part_multiple);
    }
    for (const row_run& run : runs_) first_row -= run.rows;
    padded_ = first_row > 0;
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  /// None, if a rank holds only padding.
  [[nodiscard]] const std::vector<row_run>& runs() const { return runs_; }
  [[nodiscard]] bool transposed() const { return transposed_; }

  /// The elements of a stored line: a row of the weight or, if the tensor is transposed, a column.
  [[nodiscard]] int line_length(const row_run& run) const { return transposed_ ? run.rows : columns_; }

  /// `first` counts from the run's start.
  void read_lines(const row_run& run, int first, int count, std::byte* to) const {
    const int length = line_length(run);
    const int stride = transposed_ ? run.tensor_rows : stored_columns_;
    if (length < stride && count > 1) {
      for (int i = 0; i < count; ++i) read_lines(run, first + i, 1, to + (size_of(run.type) * i * length));
      return;
    }
    const std::uint64_t start = transposed_ ? index_of(run, 0, first) : index_of(run, first, 0);
    const std::size_t elements = static_cast<std::size_t>(count) * length;
    if (!run.unit_length)
      return source_.read(run.name, start * size_of(run.type), {to, elements * size_of(run.type)});
    std::vector<float> values = read_as_floats(source_, run.name, start, elements);
    for (float* row = values.data(); row != values.data() + values.size(); row += length) {
      double squares = 0;
      for (int i = 0; i < length; ++i) squares += double{row[i]} * row[i];
      const auto norm = static_cast<float>(std::max(std::sqrt(squares), 1e-12));  // As in PyTorch.
      for (int i = 0; i < length; ++i) row[i] /= norm;
    }
    std::memcpy(to, values.data(), elements * sizeof(float));
  }

  /// A type that holds all of the weight's values.
  [[nodiscard]] element_type common_type() const {
    const auto is_like_first = [&](const row_run& run) { return run.type == runs_.front().type; };
    return !runs_.empty() && std::ranges::all_of(runs_, is_like_first) ? runs_.front().type
                                                                       : element_type::f32;
  }

  /// Rows of the weight, however they are stored, in its `common_type`.
  void read_values(int first, int count, element_type type, std::byte* to) const {
    const std::size_t row_bytes = size_of(type) * columns_;
    if (padded_) std::memset(to, 0, count * row_bytes);
    each_overlap(first, count, [&](const row_run& run, int within, int place, int rows) {
      std::byte* const target = to + (place * row_bytes);
      if (run.type == type) return read_rows(run, within, rows, target);
      std::vector<std::byte> stored(size_of(run.type) * columns_ * rows);
      read_rows(run, within, rows, stored.data());
      convert(stored.data(), run.type, target, type, static_cast<std::size_t>(columns_) * rows);
    });
  }

  /// The codes that the checkpoint has for rows of the weight.
  void read_codes(int first, const coded_rows& to) const {
    if (padded_) {
      std::fill_n(to.scales, to.rows * to.groups(), 0.0F);
      std::fill_n(to.zeros, to.rows * to.groups(), 0);
      std::fill_n(to.codes, to.rows * to.columns, 0);
    }
    each_overlap(first, to.rows, [&](const row_run& run, int within, int place, int rows) {
      source_.read_codes(run.name, run.stored + within, first_column_, to.part(place, rows));
    });
  }

 private:
  /// The element of the tensor at one of a run's rows and one of the weight's columns.
  [[nodiscard]] std::uint64_t index_of(const row_run& run, std::uint64_t row, std::uint64_t column) const {
    row += run.stored;
    column += first_column_;
    return transposed_ ? (column * run.tensor_rows) + row : (row * stored_columns_) + column;
  }

  void add_runs(const std::string& name, const weight_part& part, int first_row) {
    const std::vector<row_run> all = arranged_runs(name, part);
    for (const row_range& kept : part.whole_rows > 0 ? part.kept : std::vector<row_range>{{0, part.rows}}) {
      for (row_run run : all) {
        const row_range both = kept.within({run.placed, run.rows});
        run.stored += both.first - run.placed;
        run.placed = first_row + both.first - kept.first;
        run.rows = both.count;
        if (run.rows > 0) runs_.push_back(run);
      }
      first_row += kept.count;
    }
  }

  /// Of all the tensor's rows, placed from 0.
  [[nodiscard]] std::vector<row_run> arranged_runs(const std::string& name, const weight_part& part) const {
    const int all = part.arranged_rows();
    const auto [skipped, kv_heads, head_size, unit_length] = part.arrangement;
    require(!transposed_ || part.arrangement == row_arrangement{},
            "tensor {} is transposed, so its rows cannot be rearranged", part.name);
    require(!unit_length || columns_ == stored_columns_, "tensor {} has unit rows, which cannot be cut",
            name);
    const element_type type = unit_length ? element_type::f32 : source_.info(name).type;
    if (kv_heads == 0) return {{name, skipped, 0, all, unit_length, type, all}};
    const int queries = (all / kv_heads) - (2 * head_size);
    require(head_size > 0 && queries > 0 && all % kv_heads == 0,
            "tensor {} has {} rows, which are not {} groups of heads of {}", part.name, all, kv_heads,
            head_size);
    std::vector<row_run> runs;
    for (int i = 0, stored = skipped; i < 3 * kv_heads; ++i, stored += runs.back().rows) {
      const int rows = i % 3 == 0 ? queries : head_size;
      const int start = i % 3 == 0 ? 0 : kv_heads * (queries + (i % 3 == 2 ? head_size : 0));
      runs.push_back({name, stored, start + (i / 3 * rows), rows, unit_length, type, all});
    }
    return runs;
  }

  /// Calls `visit(run, first row within it, that row's place after `first`, rows)`.
  void each_overlap(int first, int count, const auto& visit) const {
    for (const row_run& run : runs_) {
      const row_range both = row_range{first, count}.within({run.placed, run.rows});
      if (both.count > 0) visit(run, both.first - run.placed, both.first - first, both.count);
    }
  }

  void read_rows(const row_run& run, int first, int count, std::byte* to) const {
    if (!transposed_) return read_lines(run, first, count, to);
    const std::size_t size = size_of(run.type);
    std::vector<std::byte> line(count * size);
    for (std::size_t column = 0; column < static_cast<std::size_t>(columns_); ++column) {
      source_.read(run.name, index_of(run, first, column) * size, line);
      for (std::size_t row = 0; row < static_cast<std::size_t>(count); ++row)
        std::memcpy(to + (((row * columns_) + column) * size), &line[row * size], size);
    }
  }

  const tensor_source& source_;
  std::string name_;
  int columns_;
  int first_column_;
  int stored_columns_;
  bool transposed_;
  bool padded_ = false;
  std::vector<row_run> runs_;
};

}  // namespace stagecraft::detail
