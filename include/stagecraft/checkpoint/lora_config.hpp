#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/checkpoint/config.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// PEFT's `adapter_config.json`.
class lora_config {
 public:
  /// Refuses every setting that is on, unless it is known to be implemented or to make no difference.
  [[gnu::cold]] explicit lora_config(config file) : file_(std::move(file)) {
    if (file_.get<std::string>("peft_type") != "LORA") file_.reject("peft_type", "\"LORA\"");
    constexpr std::string_view understood =
        " peft_type r lora_alpha rank_pattern alpha_pattern use_rslora fan_in_fan_out init_lora_weights"
        // The saved tensors show what these chose.
        " target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias"
        // These are about training or bookkeeping, or matter only beside a setting that is refused.
        " auto_mapping base_model_name_or_path revision task_type peft_version inference_mode lora_dropout"
        " eva_config loftq_config megatron_core qalora_group_size runtime_config merge_weights ";
    for (const std::string& key : file_.keys()) {
      if (file_.is_on(key) && understood.find(fmt::format(" {} ", key)) == std::string_view::npos)
        file_.reject(key, "none, as it is not implemented");
    }
    if (file_.is_text("init_lora_weights")) {
      const auto method = file_.get<std::string>("init_lora_weights");
      if (method != "gaussian" && method != "eva" && method != "orthogonal")
        file_.reject("init_lora_weights", "a method that leaves the base model's weights as they are");
    }
  }

  [[nodiscard]] bool fan_in_fan_out() const { return file_.get("fan_in_fan_out", false); }

  [[nodiscard]] int rank(const std::string& module) const {
    const config ranks = file_.section("rank_pattern");
    const std::string key = key_for(ranks, module);
    return key.empty() ? file_.size("r", 8) : ranks.size(key);
  }

  /// What the product of a module's two matrices is multiplied by.
  [[nodiscard]] float scale(const std::string& module) const {
    const config alphas = file_.section("alpha_pattern");
    const std::string key = key_for(alphas, module);
    const double alpha = key.empty() ? file_.get("lora_alpha", 8.0) : alphas.get<double>(key);
    return static_cast<float>(alpha /
                              (file_.get("use_rslora", false) ? std::sqrt(rank(module)) : rank(module)));
  }

 private:
  /// The key that is the module's name or, unless it begins with `^`, the last parts of it. Empty if none is.
  [[gnu::cold]] static std::string key_for(const config& patterns, std::string_view module) {
    std::string found;
    for (const std::string& key : patterns.keys()) {
      const std::string_view name = std::string_view(key).substr(key.starts_with('^') ? 1 : 0);
      if (name.find_first_of("\\^$*+?()[]{}|") != std::string_view::npos)
        patterns.reject(key, "a module's name as the key, since regular expressions are not implemented");
      if (module != name && !module.ends_with("." + key)) continue;
      if (!found.empty() && patterns.get<double>(found) != patterns.get<double>(key))
        patterns.reject(key, fmt::format("the value of {}, which also matches {}", found, module));
      found = key;
    }
    return found;
  }

  config file_;
};

}  // namespace stagecraft::detail
