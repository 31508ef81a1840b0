#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/config.hpp"
#include "stagecraft/checkpoint/module_pattern.hpp"
#include "stagecraft/core/formats.hpp"

namespace stagecraft::detail {

enum class quant_method : std::uint8_t { none, gptq, awq, fp8, compressed_tensors };

/// How some of a checkpoint's matrices are quantised.
struct quant_scheme {
  const weight_format* format = nullptr;
  int group = 0;       ///< The columns that share a scale, or 0 for all.
  int block_rows = 1;  ///< The rows that share it.
  bool symmetric = true;
  bool reorders = false;  ///< A group's columns are scattered.
  std::vector<std::string> targets = {"Linear"};

  /// As `weight_coding::group`.
  [[nodiscard]] int group_for(int columns) const { return group < columns ? group : 0; }
};

/// A model's `quantization_config`. Throws, naming the key, for whatever would give the weights a meaning
/// that the readers do not know.
class quantization {
 public:
  quant_method method = quant_method::none;
  std::vector<quant_scheme> schemes;
  std::vector<std::string> ignored;
  bool zeros_less_one = false;  ///< GPTQ's first format.
  bool includes_head = false;

  [[gnu::cold]] explicit quantization(const config& file) {
    const char* key = file.has("quantization_config") ? "quantization_config" : "compression_config";
    if (!file.has(key)) return;
    const config settings = file.section(key);
    if (!file.has("quantization_config") &&
        !settings.has("quant_method")) {  // As SparseML wrote of a pruned model.
      refuse(settings, {"quantization_config", "config_groups"});
      one_of(settings.section("sparsity_config"), "format", "dense", {"dense"});
      return;
    }
    const std::string name =
        one_of(settings, "quant_method", "", {"gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors"});
    for (const char* list : {"modules_to_not_convert", "ignored_layers", "ignore"}) {
      for (const std::string& entry : settings.get<std::vector<std::string>>(list, {}))
        ignored.push_back(entry);
    }
    if (name == "gptq") {
      read_gptq(settings);
    } else if (name == "awq") {
      read_awq(settings);
    } else if (name == "compressed-tensors") {
      read_compressed_tensors(settings);
    } else {
      read_fp8(settings);
    }
  }

  /// The scheme that targets a module by name or else as a linear; null if none does.
  [[gnu::cold]] [[nodiscard]] const quant_scheme* scheme_of(std::string_view module) const {
    for (const std::string_view name : {module, std::string_view("Linear")}) {
      for (const quant_scheme& scheme : schemes) {
        if (name == module ? lists(scheme.targets, name) : std::ranges::count(scheme.targets, name) > 0)
          return &scheme;
      }
    }
    return nullptr;
  }

  [[gnu::cold]] static bool lists(const std::vector<std::string>& entries, std::string_view module) {
    for (const std::string& entry : entries) {
      if (names_module(entry, module).value_or(false)) return true;
    }
    return false;
  }

 private:
  /// The key's text in lower case.
  [[gnu::cold]] static std::string one_of(const config& settings, const char* key,
                                          const std::string& fallback,
                                          std::initializer_list<std::string_view> known) {
    std::string value = settings.get(key, fallback);
    for (char& letter : value) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
    if (std::ranges::count(known, value) == 0)
      settings.reject(key, fmt::format("{}", fmt::join(known, " or ")));
    return value;
  }

  [[gnu::cold]] static void refuse(const config& settings, std::initializer_list<const char*> keys) {
    for (const char* key : keys) {
      if (settings.is_on(key)) settings.reject(key, "none, as it is not implemented");
    }
  }

  [[gnu::cold]] static const weight_format* integers(const config& settings, const char* key, int fallback) {
    const int bits = settings.get(key, fallback);
    if (bits != 4 && bits != 8) settings.reject(key, "4 or 8");
    return bits == 4 ? format_of<int4_format> : format_of<int8_format>;
  }

  [[gnu::cold]] static int group_size(const config& settings, int fallback) {
    return settings.get("group_size", 0) == -1 ? 0 : settings.size("group_size", fallback);
  }

  [[gnu::cold]] static void read_block(const config& settings, const char* key, quant_scheme& scheme) {
    const auto sizes = settings.get<std::vector<double>>(key);
    const auto is_size = [](double size) {
      return size >= 1 && size <= config::max_size && size == int(size);
    };
    if (sizes.size() != 2 || !is_size(sizes[0]) || !is_size(sizes[1]))
      settings.reject(key, "rows and columns");
    scheme.block_rows = static_cast<int>(sizes[0]);
    scheme.group = static_cast<int>(sizes[1]);
  }

  [[gnu::cold]] static quant_scheme gptq_scheme(const config& settings, const quant_scheme& usual) {
    return {.format = integers(settings, "bits", usual.format->bits),
            .group = group_size(settings, usual.group),
            .symmetric = settings.get("sym", usual.symmetric),
            .reorders = settings.get("desc_act", usual.reorders) && !settings.get("static_groups", false)};
  }

  [[gnu::cold]] void read_gptq(const config& settings) {
    method = quant_method::gptq;
    const std::string version = one_of(settings, "format", "gptq", {"gptq", "gptq_v2"});
    zeros_less_one = one_of(settings, "checkpoint_format", version, {"gptq", "gptq_v2"}) == "gptq";
    one_of(settings, "pack_dtype", "int32", {"int32"});
    refuse(settings, {"is_marlin_format", "awq_gemm_checkpoint", "adapter", "rotation"});
    includes_head = settings.get("lm_head", false);
    schemes.push_back(gptq_scheme(settings, {format_of<int4_format>, 128}));
    const config exceptions = settings.section("dynamic");
    for (const std::string& key : exceptions.keys()) {
      const std::string pattern = "re:" + key.substr(key.starts_with("+:") || key.starts_with("-:") ? 2 : 0);
      if (key.starts_with("-:")) {
        ignored.push_back(pattern);
      } else {
        schemes.push_back(gptq_scheme(exceptions.section(key), schemes.front()));
        schemes.back().targets = {pattern};
      }
    }
  }

  [[gnu::cold]] void read_awq(const config& settings) {
    method = quant_method::awq;
    for (const char* key : {"version", "format", "checkpoint_format"})
      one_of(settings, key, "gemm", {"gemm"});
    if (settings.get("backend", "") == "llm-awq") settings.reject("backend", "one that packs as gemm");
    if (settings.get("bits", 4) != 4) settings.reject("bits", "4");
    schemes.push_back(
        {.format = format_of<int4_format>, .group = group_size(settings, 128), .symmetric = false});
  }

  [[gnu::cold]] void read_fp8(const config& settings) {
    method = quant_method::fp8;
    one_of(settings, "fmt", "e4m3", {"e4m3"});
    one_of(settings, "expert_dtype", "fp8", {"fp8"});
    schemes.push_back({format_of<fp8_format>});
    if (settings.has("weight_block_size")) return read_block(settings, "weight_block_size", schemes.back());
    schemes.push_back({format_of<fp8_format>, 128, 128});  // What transformers takes a missing size for.
  }

  [[gnu::cold]] void read_compressed_tensors(const config& settings) {
    method = quant_method::compressed_tensors;
    includes_head = true;
    refuse(settings, {"transform_config", "moe_sparsity_config"});
    one_of(settings.section("sparsity_config"), "format", "dense", {"dense"});
    const config groups = settings.section("config_groups");
    for (const std::string& key : groups.keys()) {
      const config group = groups.section(key);
      if (!group.has("weights")) continue;
      one_of(group.has("format") ? group : settings, "format", "naive-quantized",
             {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision"});
      schemes.push_back(compressed_scheme(group.section("weights")));
      schemes.back().targets = group.get<std::vector<std::string>>("targets");
    }
  }

  [[gnu::cold]] static quant_scheme compressed_scheme(const config& weights) {
    refuse(weights, {"dynamic"});
    quant_scheme scheme{.format = format_of<fp8_format>, .symmetric = weights.get("symmetric", true)};
    if (one_of(weights, "type", "int", {"int", "float"}) == "int") {
      scheme.format = integers(weights, "num_bits", 8);
    } else {
      if (weights.get("num_bits", 8) != 8) weights.reject("num_bits", "8, for floats");
      if (!scheme.symmetric) weights.reject("symmetric", "true, for floats");
    }
    const std::string strategy =
        one_of(weights, "strategy", "group", {"tensor", "channel", "group", "block"});
    if (strategy == "group") scheme.group = group_size(weights, 0);
    if (strategy == "block") read_block(weights, "block_structure", scheme);
    const std::string order = weights.is_text("actorder") ? weights.get("actorder", "") : "group";
    scheme.reorders = weights.is_on("actorder") && (order == "group" || order == "dynamic");
    return scheme;
  }
};

}  // namespace stagecraft::detail
