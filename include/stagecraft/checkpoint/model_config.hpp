#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "stagecraft/checkpoint/config.hpp"

namespace stagecraft {

/// A folder's `config.json`. Without a `quantization_config`, it takes GPTQ's older `quantize_config.json`.
[[gnu::cold]] inline config read_model_config(const std::filesystem::path& folder) {
  config file = config::from_file(folder / "config.json");
  const std::filesystem::path older = folder / "quantize_config.json";
  if (file.has("quantization_config") || !detail::is_present(older)) return file;
  nlohmann::json settings = detail::read_json_object(older, config::max_bytes);
  if (!settings.contains("quant_method")) settings["quant_method"] = "gptq";
  return file.with("quantization_config", std::move(settings), file.origin() + " with quantize_config.json");
}

}  // namespace stagecraft
