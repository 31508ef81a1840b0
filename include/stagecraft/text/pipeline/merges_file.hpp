#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>

#include "stagecraft/checkpoint/json_file.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/tokenizer_config.hpp"
#include "stagecraft/text/pipeline/tokenizer_file.hpp"

namespace stagecraft::detail::tokenizing {

/// The class that transformers would use, without any "Fast" at its end.
[[gnu::cold]] inline std::string tokenizer_class(const std::filesystem::path& folder, const json& config) {
  std::string name(string_or_empty(config, "tokenizer_class"));
  if (name.empty()) {
    const json model = read_optional_object(folder / "config.json");
    name = string_or_empty(model, "tokenizer_class");
    const std::string_view family = name.empty() ? string_or_empty(model, "model_type") : "";
    if (family == "gpt2" || family == "gptj" || family == "opt" || family == "gpt_bigcode")
      name = "GPT2Tokenizer";
    if (family == "gpt_neox" || family == "mpt") name = "GPTNeoXTokenizer";
    if (family == "qwen2" || family == "qwen3" || family == "qwen3_moe") name = "Qwen2Tokenizer";
  }
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  return name;
}

/// Reads `vocab.json` and `merges.txt`. They say nothing of the other stages, which come from the class, as
/// do the special tokens that `config` does not name.
[[gnu::cold]] inline tokenizer_file read_vocabulary_and_merges(const std::filesystem::path& folder,
                                                               json& config) {
  const std::string kind = tokenizer_class(folder, config);
  const bool is_qwen = kind == "Qwen2Tokenizer";
  const bool is_neox = kind == "GPTNeoXTokenizer";
  require(
      is_qwen || is_neox || kind == "GPT2Tokenizer",
      R"({}: the "tokenizer_class" is "{}"; vocab.json needs GPT2Tokenizer, GPTNeoXTokenizer or Qwen2Tokenizer)",
      (folder / "tokenizer_config.json").native(), kind);
  for (const char* key : {"eos_token", "unk_token", is_qwen ? "pad_token" : "bos_token"}) {
    if (!config.contains(key)) config[key] = "<|endoftext|>";
  }
  if (is_neox && !config.contains("pad_token")) config["pad_token"] = "<|padding|>";

  tokenizer_file file = tokenizer_file_reader::read(folder / "vocab.json", /*is_vocabulary=*/true);
  constexpr const char* qwen_split =
      R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(?i:'s|'t|'re|'ve|'m|'ll|'d)|)"
      R"([^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},)";
  file.settings = parse_json_object(
      fmt::format(R"({{"model": {{"vocab": {{}}, "merges": []}}, "normalizer": {},
        "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
          {} {{"type": "ByteLevel", "add_prefix_space": false, "use_regex": {}}}]}},
        "decoder": {{"type": "ByteLevel"}}}})",
                  is_qwen || is_neox ? R"({"type": "NFC"})" : "null", is_qwen ? qwen_split : "", !is_qwen),
      kind, max_tokenizer_bytes);

  const std::filesystem::path path = folder / "merges.txt";
  const std::string text = read_text(path, max_tokenizer_bytes);
  std::size_t number = 1;
  for (std::size_t begin = 0; begin < text.size(); ++number) {
    const std::size_t end = std::min(text.find('\n', begin), text.size());
    std::string_view line = std::string_view(text).substr(begin, end - begin);
    begin = end + 1;
    line = line.substr(0, line.find_last_not_of(" \t\r") + 1);  // No byte-level spelling has these.
    if (line.empty() || line.starts_with("#version")) continue;
    require(file.add_merge(line), R"({}: line {} should be "left right")", path.native(), number);
  }
  require(file.merge_halves.size() != 0, "{} has no merges", path.native());
  return file;
}

}  // namespace stagecraft::detail::tokenizing
