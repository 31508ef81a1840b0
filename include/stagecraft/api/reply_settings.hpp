#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/engine/request.hpp"

namespace stagecraft {

/// Those `generate_options` that chats and programs take. One that is not set keeps its default.
struct reply_settings {
  std::optional<int> max_tokens = {};
  std::optional<float> temperature = {};
  std::optional<int> top_k = {};
  std::optional<float> top_p = {};
  std::optional<float> min_p = {};
  std::optional<std::uint64_t> seed = {};
  std::optional<bool> ignore_eos = {};
  std::function<void(std::string_view)> on_text = {};
  std::optional<std::vector<std::string>> stop = {};
  std::optional<float> repetition_penalty = {};
  std::optional<float> frequency_penalty = {};
  std::optional<float> presence_penalty = {};
  std::string id = {};
  std::shared_ptr<const output_format> format = {};

  [[nodiscard]] generate_options over(generate_options defaults) const {
    const auto set = [](auto& option, const auto& setting) {
      if (setting) option = *setting;
    };
    set(defaults.max_tokens, max_tokens);
    set(defaults.temperature, temperature);
    set(defaults.top_k, top_k);
    set(defaults.top_p, top_p);
    set(defaults.min_p, min_p);
    set(defaults.ignore_eos, ignore_eos);
    set(defaults.stop, stop);
    set(defaults.repetition_penalty, repetition_penalty);
    set(defaults.frequency_penalty, frequency_penalty);
    set(defaults.presence_penalty, presence_penalty);
    if (seed) defaults.seed = seed;
    if (on_text) defaults.on_text = on_text;
    if (!id.empty()) defaults.id = id;
    if (format) defaults.format = format;
    return defaults;
  }
};

}  // namespace stagecraft
