#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/added_vocabulary.hpp"
#include "stagecraft/text/pipeline/byte_level_bpe.hpp"
#include "stagecraft/text/pipeline/decoder.hpp"
#include "stagecraft/text/pipeline/normalizer.hpp"
#include "stagecraft/text/pipeline/post_processor.hpp"
#include "stagecraft/text/pipeline/pre_tokenizer.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/token_finder.hpp"
#include "stagecraft/text/pipeline/tokenizer_config.hpp"
#include "stagecraft/text/pipeline/tokenizer_file.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft {

/// A checkpoint's byte-level BPE tokenizer. Any number of threads may call its const members at once.
class tokenizer {
 public:
  /// Reads `tokenizer.json` and, if present, `tokenizer_config.json`. A setting that would change the ids
  /// and is not implemented is an error that names it.
  static tokenizer from_folder(const std::filesystem::path& folder) {
    namespace parts = detail::tokenizing;
    const auto path = folder / "tokenizer.json";
    parts::tokenizer_file file = parts::tokenizer_file_reader::read(path);
    tokenizer result = parts::naming_file(path, [&] { return tokenizer(file); });
    const parts::json config = parts::read_tokenizer_config(folder);
    parts::naming_file(folder / "tokenizer_config.json", [&] { result.configure(config); });
    return result;
  }

  /// `add_special_tokens` puts the checkpoint's BOS or EOS around the text. Special tokens spelled in the
  /// text become their ids either way. Invalid UTF-8 is an error.
  std::vector<token_id> encode(std::string_view text, bool add_special_tokens = true) const {
    std::vector<token_id> ids;
    if (add_special_tokens) ids = surround_.before;
    append_ids(ids, text, {});
    if (add_special_tokens) ids.insert(ids.end(), surround_.after.begin(), surround_.after.end());
    return ids;
  }

  /// Always valid UTF-8: bytes that form no character become U+FFFD. An id without a token gives nothing.
  std::string decode(std::span<const token_id> ids, bool skip_special_tokens = true) const {
    std::string bytes;
    for (const token_id id : ids) append_bytes(bytes, id, skip_special_tokens);
    return detail::utf8::take_repaired(bytes, false);
  }

  /// One more than the largest id, added tokens included. A model's embedding may have more rows.
  std::size_t size() const { return added_.size(); }

 private:
  friend class chat_template;
  friend class text_stream;

  /// Says whether a special token may be read from a spelling, which views the text being encoded.
  using marker_filter = std::function<bool(std::string_view)>;

  explicit tokenizer(detail::tokenizing::tokenizer_file& file)
      : model_(file),
        normalizer_(detail::tokenizing::find(file.settings, "normalizer")),
        pre_tokenizer_(detail::tokenizing::find(file.settings, "pre_tokenizer")),
        surround_(detail::tokenizing::find(file.settings, "post_processor")),
        decoder_(detail::tokenizing::find(file.settings, "decoder")),
        added_(file.settings, model_.tokens()) {}

  void configure(const detail::tokenizing::json& config) {
    namespace parts = detail::tokenizing;
    for (const char* key :
         {"fix_mistral_regex", "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"}) {
      require(!parts::flag_or(config, key, false), "the setting \"{}\" is not supported", key);
    }
    // The generic classes of transformers leave the pre-tokenizer as `tokenizer.json` has it.
    const std::string_view kind = parts::string_or_empty(config, "tokenizer_class");
    if (parts::find(config, "add_prefix_space") != nullptr && kind != "PreTrainedTokenizerFast" &&
        kind != "TokenizersBackend") {
      pre_tokenizer_.set_prefix_space(parts::flag_or(config, "add_prefix_space", false));
    }
    splits_special_tokens_ = parts::flag_or(config, "split_special_tokens", false);
    added_.add_configured(config, model_.tokens());
    raw_tokens_ = added_.finder(false, normalizer_);
    normalized_tokens_ = added_.finder(true, normalizer_);
  }

  void append_ids(std::vector<token_id>& ids, std::string_view text, const marker_filter& is_marker) const {
    using detail::tokenizing::added_token;
    detail::utf8::require_valid(text, "the text");
    detail::tokenizing::regex::scratch matching;
    detail::tokenizing::byte_level_bpe::scratch merging;
    std::string normalized;

    const auto on_token = [&](token_id id) { ids.push_back(id); };
    const auto on_word = [&](std::string_view word) { model_.append(ids, word, merging); };
    const auto on_plain = [&](std::string_view part) { pre_tokenizer_.split(part, matching, on_word); };
    const auto allowed = [&](const added_token& token, std::string_view spelling) {
      return !token.special || (is_marker ? is_marker(spelling) : !splits_special_tokens_);
    };
    // Normalising moves the bytes that a filter knows, so under one every special token is found first.
    const auto allowed_early = [&](const added_token& token, std::string_view spelling) {
      return token.special && is_marker(spelling);
    };
    const auto allowed_late = [&](const added_token& token, std::string_view /*spelling*/) {
      return !token.special || (!is_marker && !splits_special_tokens_);
    };
    const auto normalize = [&](std::string_view part) {
      normalized_tokens_.split(normalizer_.apply(part, normalized), allowed_late, on_plain, on_token);
    };
    const auto on_raw = [&](std::string_view part) {
      if (is_marker) return normalized_tokens_.split(part, allowed_early, normalize, on_token);
      normalize(part);
    };
    raw_tokens_.split(text, allowed, on_raw, on_token);
  }

  void append_bytes(std::string& bytes, token_id id, bool skip_special_tokens) const {
    const auto* added = added_.token_of(id);
    if (added != nullptr && added->special && skip_special_tokens) return;
    decoder_.append(bytes, added != nullptr ? added->content : model_.tokens().spelling(id));
  }

  detail::tokenizing::byte_level_bpe model_;
  detail::tokenizing::normalizer normalizer_;
  detail::tokenizing::pre_tokenizer pre_tokenizer_;
  detail::tokenizing::post_processor surround_;
  detail::tokenizing::decoder decoder_;
  detail::tokenizing::added_vocabulary added_;
  detail::tokenizing::token_finder raw_tokens_;
  detail::tokenizing::token_finder normalized_tokens_;
  bool splits_special_tokens_ = false;
};

}  // namespace stagecraft
