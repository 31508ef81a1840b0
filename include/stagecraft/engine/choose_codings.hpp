#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/weight_loader.hpp"
#include "stagecraft/engine/model_definition.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/common/packed_chunk.hpp"

namespace stagecraft::detail {

/// Decides how each matrix is held: in the checkpoint's own codes, or else quantised if the options ask, or
/// else packed where that is faster.
class coding_chooser {
 public:
  coding_chooser(const model_definition& definition, const target& device, const tensor_source& source,
                 const load_options& options)
      : definition_(definition), device_(device), source_(source), options_(options) {}

  [[gnu::cold]] weight_codings choose(const resources& surveyed) {
    weight_codings all;
    for (const auto& [request, use] : surveyed.uses()) {
      if (use != weight_use::product && use != weight_use::head) continue;
      std::optional<matrix_coding> coding = is_coded(request) ? stored(request) : made(request, use);
      if (!coding || (coding->coding.format->is_lossless() && surveyed.is_read_plain(request))) continue;
      allow_coarse_inputs(*coding, request.columns);
      all.emplace(request.parts, *std::move(coding));
    }
    if (widened_ > 0) {
      options_.events.warn(
          fmt::format("{} quantised weights are held as {}, which takes more memory and time: {}", widened_,
                      name_of(device_.type), first_reason_));
    }
    return all;
  }

 private:
  [[nodiscard]] std::string name_in_source(const weight_part& part) const {
    return definition_.names.find(source_, part.name);
  }

  [[nodiscard]] bool is_coded(const weight_request& request) const {
    return std::ranges::any_of(
        request.parts, [&](const weight_part& part) { return source_.is_quantized(name_in_source(part)); });
  }

  [[nodiscard]] bool is_built(const weight_format& format) const {
    return !device_.on_gpu ||
           std::ranges::any_of(definition_.backend.formats,
                               [&](const weight_format* built) { return built->name == format.name; });
  }

  /// Only then does a back end that keeps no codes need to know of the checkpoint's.
  [[nodiscard]] bool is_fp8_with_coarse_inputs(const weight_request& request) const {
    const std::optional<matrix_coding> own = source_.coding(name_in_source(request.parts.front()));
    return options_.quantize.inputs == true && own && own->coding.format->name == fp8_format::name &&
           own->order.empty();
  }

  std::optional<matrix_coding> stored(const weight_request& request) {
    if (device_.coded_bytes == nullptr && !is_fp8_with_coarse_inputs(request)) return std::nullopt;
    std::optional<matrix_coding> all;
    for (const weight_part& part : request.parts) {
      const std::optional<matrix_coding> own = source_.coding(name_in_source(part));
      if (!source_.is_quantized(name_in_source(part)))
        return widen(part, "is not quantised, unlike those that it is stacked with");
      if (!own) return widen(part, "has uneven groups or a merged adapter");
      if (part.arrangement.unit_length || request.columns > weight_loader::widest_coded_row ||
          own->coding.group % weight_coding::group_multiple != 0)
        return widen(part, "is stored in a way that no kernel reads");
      if (!is_built(*own->coding.format))
        return widen(part, fmt::format("is {}, which is not in this build", own->coding.format->name));
      if (request.columns < request.stored_columns()) {
        if (!own->order.empty()) return widen(part, "has reordered columns, which tensor ranks cannot share");
        require(own->coding.group == 0 || request.columns % own->coding.group == 0,
                "{} is quantised in groups of {} columns, and each tensor rank would hold {}", part.name,
                own->coding.group, request.columns);
      }
      if (!all) all = own;
      weight_coding& shared = all->coding;
      // Each expert would need its input in an order of its own.
      if (shared.format->name != own->coding.format->name || shared.group != own->coding.group ||
          all->order != own->order || (!own->order.empty() && request.part_multiple > 1))
        return widen(part, "is coded unlike those that it is stacked with");
      shared.has_zeros = shared.has_zeros || own->coding.has_zeros;
      if (shared.scale_type != own->coding.scale_type) shared.scale_type = element_type::f32;
    }
    all->coding.stored = true;
    return all;
  }

  /// The CPU has 8-bit products for integers, and the GPU for FP8. `native` rounds as the GPU does.
  void allow_coarse_inputs(matrix_coding& matrix, int columns) const {
    weight_coding& coding = matrix.coding;
    const bool as_gpu = device_.on_gpu || device_.coded_bytes == nullptr;
    coding.coarse_inputs = options_.quantize.inputs.value_or(!as_gpu && !coding.stored);
    coding.coarse_inputs = as_gpu ? gpu_layout::takes_fp8_inputs(coding, columns) && matrix.order.empty()
                                  : coding.coarse_inputs && coding.format->is_integer;
  }

  std::nullopt_t widen(const weight_part& part, std::string_view reason) {
    if (widened_++ == 0) first_reason_ = fmt::format("{} {}", part.name, reason);
    return std::nullopt;
  }

  [[nodiscard]] std::optional<matrix_coding> made(const weight_request& request, weight_use use) const {
    const weight_format* format = options_.quantize.format_for(use == weight_use::head);
    if (format == nullptr)
      return packs(request, use) ? std::optional(matrix_coding{{format_of<packed_format>}}) : std::nullopt;
    require(!format->is_lossless(), "quantize: {} is no quantised format; see pack_weights", format->name);
    require(is_built(*format), "quantize: {} is not among this build's formats for {}", format->name,
            definition_.backend.name);
    require(request.columns <= widest_row(request), "quantize: {} has rows of {} values; the limit is {}",
            request.parts.front().name, request.columns, widest_row(request));
    return matrix_coding{{format, format->group, format->has_zeros}};
  }

  /// Of a matrix that is coded at load. Parts of different types are read as fp32.
  [[nodiscard]] int widest_row(const weight_request& request) const {
    std::optional<element_type> shared;
    for (const weight_part& part : request.parts) {
      const std::string name = name_in_source(part);
      if (!source_.contains(name)) continue;
      const element_type type = part.arrangement.unit_length ? element_type::f32 : source_.info(name).type;
      if (type == element_type::f32 || type != shared.value_or(type))
        return weight_loader::widest_coded_f32_row;
      shared = type;
    }
    return weight_loader::widest_coded_row;
  }

  [[nodiscard]] bool packs(const weight_request& request, weight_use use) const {
    require(options_.pack_weights != true || is_built(*format_of<packed_format>),
            "pack_weights: packed is not among this build's formats for {}", definition_.backend.name);
    if (!device_.on_gpu || device_.type != element_type::bf16 || !is_built(*format_of<packed_format>) ||
        request.columns > widest_row(request))
      return false;
    if (options_.pack_weights) return *options_.pack_weights;
    // Packing all of Qwen3 0.6B's, which are smaller, takes its step from 0.65 ms to 0.75.
    constexpr std::int64_t least_values = 8 << 20;
    if (device_.most_packed_tokens == 0 ||
        std::int64_t{request.parts.front().rows} * request.columns < least_values)
      return false;
    // A long prompt takes 7% more time with every matrix packed, but the head sees only its last token.
    // Narrower heads gain nothing, and a user's tag may have kernels that read only plain ones.
    const bool is_wide_head =
        use == weight_use::head && request.columns >= 2048 && definition_.backend.is_stock_gpu;
    return (is_wide_head || options_.max_batch_tokens <= device_.most_packed_tokens) && packs_well(request);
  }

  /// A matrix with many zeros, such as a pruned one, would be slower packed. Some rows from its middle tell.
  [[nodiscard]] bool packs_well(const weight_request& request) const {
    const weight_part& part = request.parts.front();
    const std::string name = name_in_source(part);
    const std::vector<std::int64_t> shape = request.stored_shape(part);
    if (!source_.contains(name) || source_.info(name).shape != shape) return true;
    const auto length = static_cast<std::size_t>(shape.back());
    const auto lines = static_cast<std::size_t>(shape.front());
    const std::size_t count = std::min<std::size_t>(lines, packed_chunk::rows);
    return packed_chunk::mostly_fit(
        read_as_floats(source_, name, (lines - count) / 2 * length, count * length), length);
  }

  const model_definition& definition_;
  const target& device_;
  const tensor_source& source_;
  const load_options& options_;
  int widened_ = 0;
  std::string first_reason_;
};

/// For a block that keeps no codes, the codings that change values. It reads the checkpoint's dequantised.
inline weight_codings rounding_only(weight_codings all) {
  std::erase_if(all, [](const auto& entry) {
    return entry.second.coding.stored || entry.second.coding.format->is_lossless();
  });
  return all;
}

}  // namespace stagecraft::detail
