#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/added_vocabulary.hpp"
#include "stagecraft/text/pipeline/bpe.hpp"
#include "stagecraft/text/pipeline/decoder.hpp"
#include "stagecraft/text/pipeline/merges_file.hpp"
#include "stagecraft/text/pipeline/normalizer.hpp"
#include "stagecraft/text/pipeline/post_processor.hpp"
#include "stagecraft/text/pipeline/pre_tokenizer.hpp"
#include "stagecraft/text/pipeline/sentencepiece_file.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/token_finder.hpp"
#include "stagecraft/text/pipeline/tokenizer_config.hpp"
#include "stagecraft/text/pipeline/tokenizer_file.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft {

/// A checkpoint's BPE tokenizer. Any number of threads may call its const members at once.
class tokenizer {
 public:
  /// Reads the first there is of `tokenizer.json`, `tokenizer.model`, and `vocab.json` with `merges.txt`, and
  /// any `tokenizer_config.json`. A setting that would change the ids and is not implemented is an error that
  /// names it.
  [[gnu::cold]] static tokenizer from_folder(const std::filesystem::path& folder) {
    namespace parts = detail::tokenizing;
    parts::json config = parts::read_tokenizer_config(folder);
    const auto config_path = folder / "tokenizer_config.json";
    auto path = folder / "tokenizer.json";
    const bool is_complete = detail::is_present(path);
    parts::tokenizer_file file = [&] {
      if (is_complete) return parts::tokenizer_file_reader::read(path);
      parts::include_added_tokens(folder, config);
      path = folder / "tokenizer.model";
      if (detail::is_present(path))
        return parts::sentencepiece_reader::read(path, parts::flag_or(config, "legacy", true));
      require(detail::is_present(folder / "vocab.json"),
              "{} has no tokenizer.json, tokenizer.model or vocab.json", folder.native());
      path = folder / "vocab.json and merges.txt";
      return parts::read_vocabulary_and_merges(folder, config);
    }();
    tokenizer result = parts::naming_file(path, [&] { return tokenizer(file); });
    parts::naming_file(config_path, [&] { result.configure(config, !is_complete); });
    return result;
  }

  /// `add_special_tokens` puts the checkpoint's BOS or EOS around the text. Special tokens spelled in the
  /// text become their ids either way. Invalid UTF-8 is an error.
  std::vector<token_id> encode(std::string_view text, bool add_special_tokens = true) const {
    return encode_with(text, {}, add_special_tokens);
  }

  /// As `encode`, but a spelling stays text if `is_plain`, which has a flag for each byte, marks its first or
  /// its last. Only the ends count, since templates build markers such as '<|' + role + '|>'.
  std::vector<token_id> encode_marked(std::string_view text, const std::vector<bool>& is_plain,
                                      bool add_special_tokens) const {
    require(is_plain.size() == text.size(), "the text has {} bytes and {} flags", text.size(),
            is_plain.size());
    const auto is_marker = [&](std::string_view spelling) {
      const auto begin = static_cast<std::size_t>(spelling.data() - text.data());
      return !is_plain[begin] && !is_plain[begin + spelling.size() - 1];
    };
    return encode_with(text, is_marker, add_special_tokens);
  }

  /// Always valid UTF-8: bytes that form no character become U+FFFD. An id without a token gives nothing.
  std::string decode(std::span<const token_id> ids, bool skip_special_tokens = true) const {
    std::string text = join(ids, skip_special_tokens, true);
    decoder_.strip(text);
    return text;
  }

  /// As `decode`, for ids that follow others: a leading space is kept where `decode` would take it for the
  /// one that encoding puts in front of a text.
  std::string decode_continuation(std::span<const token_id> ids, bool skip_special_tokens = true) const {
    return join(ids, skip_special_tokens, false);
  }

  /// What one token adds to a text, which may be part of a character.
  std::string bytes_of(token_id id, bool skip_special_tokens = true) const {
    std::string bytes;
    decoder_.append(bytes, spelling_of(id, skip_special_tokens), false);
    return bytes;
  }

  /// One more than the largest id, added tokens included. A model's embedding may have more rows.
  std::size_t size() const { return added_.size(); }

 private:
  friend class text_stream;

  /// Says whether a special token may be read from a spelling, which views the text being encoded.
  using marker_filter = std::function<bool(std::string_view)>;

  [[gnu::cold]] explicit tokenizer(detail::tokenizing::tokenizer_file& file)
      : model_(file),
        normalizer_(detail::tokenizing::find(file.settings, "normalizer")),
        pre_tokenizer_(detail::tokenizing::find(file.settings, "pre_tokenizer")),
        surround_(detail::tokenizing::find(file.settings, "post_processor")),
        decoder_(detail::tokenizing::find(file.settings, "decoder")),
        added_(file, model_.tokens()) {
    std::vector<detail::tokenizing::added_token> pieces;
    for (const token_id id : file.unbreakable_ids) {
      pieces.emplace_back().id = id;
      pieces.back().content = model_.tokens().spelling(id);
    }
    unbreakable_pieces_ = detail::tokenizing::token_finder(std::move(pieces));
  }

  /// `tokenizer.json` places BOS and EOS itself; for other formats `config` does.
  [[gnu::cold]] void configure(const detail::tokenizing::json& config, bool places_ends) {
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
    raw_tokens_ = added_.finder(false);
    normalized_tokens_as_written_ = added_.finder(true);
    added_.normalize(normalizer_);
    normalized_tokens_ = added_.finder(true);
    const auto place = [&](std::vector<token_id>& ids, const char* flag, const char* key) {
      const token_id id = added_.named(config, key);
      if (places_ends && parts::flag_or(config, flag, false) && id != parts::no_token) ids.push_back(id);
    };
    place(surround_.before, "add_bos_token", "bos_token");
    place(surround_.after, "add_eos_token", "eos_token");
  }

  std::vector<token_id> encode_with(std::string_view text, const marker_filter& is_marker,
                                    bool add_special_tokens) const {
    std::vector<token_id> ids;
    if (add_special_tokens) ids = surround_.before;
    append_ids(ids, text, is_marker);
    if (add_special_tokens) ids.insert(ids.end(), surround_.after.begin(), surround_.after.end());
    return ids;
  }

  void append_ids(std::vector<token_id>& ids, std::string_view text, const marker_filter& is_marker) const {
    using detail::tokenizing::added_token;
    using text_callback = std::function<void(std::string_view)>;
    using filter = detail::tokenizing::token_finder::filter;
    detail::utf8::require_valid(text, "the text");
    if (text.empty()) return;
    detail::tokenizing::regex::scratch matching;
    detail::tokenizing::merger merging;
    std::string storage;
    const char* start = nullptr;  // Of the part being cut, if that begins the text.

    const text_callback on_piece = [&](std::string_view piece) { model_.append(ids, piece, merging); };
    const text_callback on_word = [&](std::string_view word) {
      unbreakable_pieces_.split(word, {}, on_piece, ids);
    };
    const text_callback on_plain = [&](std::string_view part) {
      pre_tokenizer_.split(part, part.data() == start, matching, on_word);
    };
    const filter allowed = [&](const added_token& token, std::string_view spelling) {
      return !token.special || (is_marker ? is_marker(spelling) : !splits_special_tokens_);
    };
    // Normalising moves the bytes that a filter knows, so under one every special token is found first.
    const filter allowed_early = [&](const added_token& token, std::string_view spelling) {
      return token.special && is_marker(spelling);
    };
    const filter allowed_late = [&](const added_token& token, std::string_view /*spelling*/) {
      return !token.special || (!is_marker && !splits_special_tokens_);
    };
    const text_callback normalize = [&](std::string_view part) {
      const std::string_view normalized = normalizer_.apply(part, storage, matching);
      start = part.data() == text.data() ? normalized.data() : nullptr;
      normalized_tokens_.split(normalized, allowed_late, on_plain, ids);
    };
    const text_callback on_raw = [&](std::string_view part) {
      if (is_marker) return normalized_tokens_as_written_.split(part, allowed_early, normalize, ids);
      normalize(part);
    };
    raw_tokens_.split(text, allowed, on_raw, ids);
  }

  /// Empty for a token that is skipped or does not exist.
  std::string_view spelling_of(token_id id, bool skip_special_tokens) const {
    const auto* added = added_.token_of(id);
    if (added == nullptr) return model_.tokens().spelling(id);
    return added->special && skip_special_tokens ? std::string_view() : added->content;
  }

  std::string join(std::span<const token_id> ids, bool skip_special_tokens, bool at_start) const {
    std::string bytes;
    for (const token_id id : ids) {
      const std::string_view spelling = spelling_of(id, skip_special_tokens);
      decoder_.append(bytes, spelling, at_start);
      at_start = at_start && spelling.empty();
    }
    return decoder_.take_text(bytes, false);
  }

  detail::tokenizing::bpe model_;
  detail::tokenizing::normalizer normalizer_;
  detail::tokenizing::pre_tokenizer pre_tokenizer_;
  detail::tokenizing::post_processor surround_;
  detail::tokenizing::decoder decoder_;
  detail::tokenizing::added_vocabulary added_;
  detail::tokenizing::token_finder raw_tokens_;
  detail::tokenizing::token_finder normalized_tokens_;
  detail::tokenizing::token_finder normalized_tokens_as_written_;
  detail::tokenizing::token_finder unbreakable_pieces_;
  bool splits_special_tokens_ = false;
};

}  // namespace stagecraft
