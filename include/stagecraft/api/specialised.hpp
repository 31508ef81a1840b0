#pragma once

#include <concepts>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "stagecraft/checkpoint/config.hpp"
#include "stagecraft/core/element_type.hpp"
#include "stagecraft/dispatch/backend.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"

namespace stagecraft {

/// A line of the config as `inspect` shows it. The value is JSON.
struct shape_field {
  std::string_view name;
  std::string_view value;
};

/// One model's sizes as constants. `stagecraft specialize` writes such a struct. For quantised weights, it
/// also names a `format_list` as its `formats`. It may set `has_fp8_cache`.
template <class Shape>
concept model_shape = requires {
  { Shape::head_dim } -> std::convertible_to<int>;
  { Shape::dtype } -> std::convertible_to<element_type>;
  { Shape::fields[0] } -> std::convertible_to<shape_field>;
};

namespace detail {

inline element_type stored_type(const config& file) {
  const std::string name = file.get("dtype", file.get("torch_dtype", "float32"));
  if (name == name_of(element_type::bf16)) return element_type::bf16;
  return name == name_of(element_type::f16) ? element_type::f16 : element_type::f32;
}

void require_field(const config& file, const auto& understood, const shape_field& built) {
  const std::string name(built.name);
  const std::string found = understood.contains(name) ? understood.at(name).dump() : "absent";
  require(found == built.value, "{}: {} is {}; this program was built for {}", file.origin(), built.name,
          found, built.value);
}

/// The GPU's kernels for one head size, one element type and some formats.
template <int HeadSize, element_type Type, class Formats = format_list<>, bool Fp8Cache = false>
struct narrow_cuda : cuda {
  using formats = Formats;
  using head_sizes = std::integer_sequence<int, HeadSize>;
  static constexpr bool has_bf16 = Type == element_type::bf16;
  static constexpr bool has_f16 = Type == element_type::f16;
  static constexpr bool has_fp8_cache = Fp8Cache;
};

template <class Shape>
struct formats_for : std::type_identity<format_list<>> {};
template <class Shape>
  requires requires { typename Shape::formats; }
struct formats_for<Shape> : std::type_identity<typename Shape::formats> {};

template <class Shape>
concept names_fp8_cache = Shape::has_fp8_cache;

template <class Family, class Backend>
struct narrowed : std::type_identity<Backend> {};
template <class Family>
  requires model_shape<typename Family::shape>
struct narrowed<Family, cuda>
    : std::type_identity<narrow_cuda<Family::shape::head_dim, gpu_layout::type_for(Family::shape::dtype),
                                     typename formats_for<typename Family::shape>::type,
                                     names_fp8_cache<typename Family::shape>>> {};

}  // namespace detail

/// A family that takes only checkpoints of one shape, and compiles only the kernels that they use.
template <class Family, model_shape Shape>
struct specialised : Family {
  using shape = Shape;

  static auto read(const config& file) {
    auto settings = Family::read(file);
    nlohmann::ordered_json understood{{"dtype", name_of(detail::stored_type(file))}};
    settings.describe(understood);
    for (const shape_field& field : Shape::fields) detail::require_field(file, understood, field);
    detail::require_field(file, understood, {"head_dim", std::to_string(Shape::head_dim)});
    detail::require_field(file, understood, {"dtype", fmt::format("\"{}\"", name_of(Shape::dtype))});
    return settings;
  }
};

}  // namespace stagecraft
