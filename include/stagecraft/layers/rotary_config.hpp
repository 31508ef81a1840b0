#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "stagecraft/layers/settings.hpp"
#include "stagecraft/ops/rotary.hpp"

namespace stagecraft {

/// How a family spells its rotary embedding, and what it means by leaving a key out.
struct rotary_defaults {
  double theta = 10000;
  double part = 1;  ///< Of each head, that turns.
  std::string_view theta_key = "rope_theta";
  std::string_view part_key = "partial_rotary_factor";
  bool for_windows = false;  ///< Reads the embedding of the layers with a window, if they have their own.
  int original_positions = 0;
  bool old_longrope_names = false;  ///< "su" and "yarn" mean "longrope".
};

/// A config's rotary embedding, from `rope_parameters` or the older `rope_theta` and `rope_scaling`.
class rotary_config {
 public:
  /// `max_positions` is the config's `max_position_embeddings`.
  rotary_config(const config& file, const head_shape& shape, int max_positions,
                const rotary_defaults& defaults = {})
      : file_(file),
        rope_(defaults.for_windows ? file.section("rope_parameters").section("sliding_attention")
                                   : find_section(file)),
        max_positions_(max_positions),
        defaults_(defaults) {
    settings.shape = shape;
    settings.theta =
        read_positive(rope_, "rope_theta", read_positive(file, defaults.theta_key, defaults.theta));
    const double part =
        read_positive(rope_, "partial_rotary_factor", read_positive(file, defaults.part_key, defaults.part));
    if (part > 1 || shape.head_size * part < 2 ||
        (part < 1 && static_cast<int>(shape.head_size * part) % 2 != 0)) {
      const bool nested = rope_.has("partial_rotary_factor");
      (nested ? rope_ : file)
          .reject(nested ? "partial_rotary_factor" : defaults.part_key,
                  "a part of each head with an even size");
    }
    settings.width = static_cast<int>(shape.head_size * part);
    context = max_positions;
    read_scaling();
  }

  rotary_settings settings;
  std::string type;
  int context = 0;  ///< The longest sequence that the scaling is meant for.

 private:
  /// New configs may have a section for each type of layer.
  static config find_section(const config& file) {
    const config all =
        file.section(file.section("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
    if (all.has("sliding_attention") && !all.has("full_attention")) all.reject("full_attention", "a section");
    return all.has("full_attention") ? all.section("full_attention") : all;
  }

  [[nodiscard]] int original_positions() const {
    return file_.size("original_max_position_embeddings",
                      defaults_.original_positions > 0
                          ? defaults_.original_positions
                          : rope_.size("original_max_position_embeddings", max_positions_));
  }
  [[nodiscard]] double factor_or_ratio() const {
    return read_positive(rope_, "factor", 1.0 * max_positions_ / original_positions());
  }
  [[nodiscard]] std::optional<double> attention_factor() const {
    return rope_.has("attention_factor") ? std::optional(read_positive(rope_, "attention_factor"))
                                         : std::nullopt;
  }
  [[nodiscard]] std::vector<double> factors(std::string_view key) const {
    auto all = rope_.get<std::vector<double>>(key);
    if (std::ssize(all) != settings.width / 2 ||
        std::ranges::any_of(all, [](double factor) { return factor <= 0; })) {
      rope_.reject(key, fmt::format("{} numbers above 0", settings.width / 2));
    }
    return all;
  }
  void stretch(double positions) {
    context = static_cast<int>(std::clamp<double>(positions, max_positions_, config::max_size));
  }

  void read_scaling() {
    const std::string_view type_key = rope_.has("rope_type") ? "rope_type" : "type";
    type = rope_.get(type_key, "default");
    if (defaults_.old_longrope_names && (type == "su" || type == "yarn")) type = "longrope";
    if (type == "linear" || type == "dynamic") {
      const double factor = read_positive(rope_, "factor");
      settings.scaling =
          type == "linear" ? rotary_scaling(linear_scaling{factor}) : dynamic_scaling{factor, max_positions_};
      stretch(factor * max_positions_);
    } else if (type == "yarn") {
      settings.scaling = yarn_scaling{factor_or_ratio(),
                                      original_positions(),
                                      read_positive(rope_, "beta_fast", 32),
                                      read_positive(rope_, "beta_slow", 1),
                                      rope_.get("truncate", true),
                                      rope_.get("mscale", 0.0),
                                      rope_.get("mscale_all_dim", 0.0),
                                      attention_factor()};
      stretch(factor_or_ratio() * original_positions());
    } else if (type == "llama3") {
      const llama3_scaling scaling{read_positive(rope_, "factor"), read_positive(rope_, "low_freq_factor"),
                                   read_positive(rope_, "high_freq_factor"), original_positions()};
      if (scaling.high_freq_factor <= scaling.low_freq_factor)
        rope_.reject("high_freq_factor", "more than low_freq_factor");
      settings.scaling = scaling;
    } else if (type == "longrope") {
      settings.scaling = longrope_scaling{factors("short_factor"), factors("long_factor"), factor_or_ratio(),
                                          original_positions(), attention_factor()};
    } else if (type != "default") {
      rope_.reject(type_key, "default, linear, dynamic, yarn, llama3 or longrope");
    }
  }

  config file_;
  config rope_;
  int max_positions_;
  rotary_defaults defaults_;
};

/// Writes a rotary embedding into a JSON object, for `inspect`.
void describe_rotary(auto& all, const rotary_settings& rope) {
  constexpr std::array types{"default", "linear", "dynamic", "yarn", "llama3", "longrope"};
  static_assert(types.size() == std::variant_size_v<rotary_scaling>);
  all["rope_theta"] = rope.theta;
  all["rope_type"] = types.at(rope.scaling.index());
  all["rotary_dim"] = rope.width > 0 ? rope.width : rope.shape.head_size;
  all["rope_interleaved"] = rope.interleaved;
  const auto set = [&](const char* key, const auto& value) { all["rope_scaling"][key] = value; };
  const auto set_common = [&](const auto& by) {
    set("factor", by.factor);
    set("original_max_position_embeddings", by.original_max_position_embeddings);
  };
  if (const auto* linear = std::get_if<linear_scaling>(&rope.scaling)) {
    set("factor", linear->factor);
  } else if (const auto* dynamic = std::get_if<dynamic_scaling>(&rope.scaling)) {
    set("factor", dynamic->factor);
    set("original_max_position_embeddings", dynamic->max_position_embeddings);
  } else if (const auto* yarn = std::get_if<yarn_scaling>(&rope.scaling)) {
    set_common(*yarn);
    set("beta_fast", yarn->beta_fast);
    set("beta_slow", yarn->beta_slow);
    set("truncate", yarn->truncate);
    set("mscale", yarn->mscale);
    set("mscale_all_dim", yarn->mscale_all_dim);
    if (yarn->attention_factor) set("attention_factor", *yarn->attention_factor);
  } else if (const auto* llama3 = std::get_if<llama3_scaling>(&rope.scaling)) {
    set_common(*llama3);
    set("low_freq_factor", llama3->low_freq_factor);
    set("high_freq_factor", llama3->high_freq_factor);
  } else if (const auto* longrope = std::get_if<longrope_scaling>(&rope.scaling)) {
    set_common(*longrope);
    set("short_factor", longrope->short_factor);
    set("long_factor", longrope->long_factor);
    if (longrope->attention_factor) set("attention_factor", *longrope->attention_factor);
  }
}

}  // namespace stagecraft
