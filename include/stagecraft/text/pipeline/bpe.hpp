#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/merge_table.hpp"
#include "stagecraft/text/pipeline/merger.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/tokenizer_file.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// Byte-pair encoding, whose first symbols are a word's characters.
class bpe {
 public:
  /// Takes the vocabulary out of `file`.
  explicit bpe(tokenizer_file& file) : bpe(supported_model(file.settings), file) {}

  const vocabulary& tokens() const { return tokens_; }

  /// A character that has no token becomes its bytes' tokens under `byte_fallback`, or else `unk_token`. It
  /// is dropped when the model has neither.
  void append(std::vector<token_id>& ids, std::string_view word, merger& memory) const {
    if (ignore_merges_) {
      if (const token_id whole = tokens_.find(word); whole != no_token) return ids.push_back(whole);
    }
    std::vector<token_id>& symbols = memory.symbols;
    symbols.clear();
    bool after_unknown = false;
    while (!word.empty()) {
      const utf8::character next = utf8::first(word);
      const std::string_view bytes = word.substr(0, next.size);
      word.remove_prefix(next.size);
      const token_id id = next.code < low_ids_.size() ? low_ids_[next.code] : tokens_.find(bytes);
      if (id != no_token) symbols.push_back(id);
      const bool is_unknown = id == no_token && !append_byte_tokens(symbols, bytes);
      if (is_unknown && !(fuse_unknown_ && after_unknown)) append_unknown(symbols);
      after_unknown = is_unknown;
    }
    memory.append(ids, merges_);
  }

 private:
  [[gnu::cold]] bpe(const json& model, tokenizer_file& file)
      : tokens_(std::move(file.spellings), file.ids),
        merges_(file.piece_ranks.empty() ? merge_table::from_pairs(file.merge_halves, tokens_)
                                         : merge_table::from_pieces(file.piece_ranks, tokens_)),
        unknown_(string_or_empty(model, "unk_token")),
        ignore_merges_(flag_or(model, "ignore_merges", false)),
        fuse_unknown_(flag_or(model, "fuse_unk", false)) {
    for (char32_t code = 0; code < low_ids_.size(); ++code) {
      std::string spelling;
      utf8::append(spelling, code);
      low_ids_[code] = tokens_.find(spelling);
    }
    const bool falls_back = flag_or(model, "byte_fallback", false);
    for (std::size_t byte = 0; byte < byte_ids_.size(); ++byte)
      byte_ids_[byte] = falls_back ? tokens_.find(fmt::format("<0x{:02X}>", byte)) : no_token;
  }

  [[gnu::cold]] static const json& supported_model(const json& settings) {
    const json& model = object_at(settings, "model");
    const std::string_view type = string_or_empty(model, "type");  // Absent from older files.
    require(type.empty() || type == "BPE", "the model \"{}\" is not supported", type);
    object_at(model, "vocab");
    array_at(model, "merges");
    const json* dropout = find(model, "dropout");
    require(dropout == nullptr || (dropout->is_number() && dropout->get<double>() == 0),
            "the BPE setting \"dropout\" is not supported");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      require(string_or_empty(model, key).empty(), "the BPE setting \"{}\" is not supported", key);
    }
    return model;
  }

  /// Appends nothing unless every byte has a token.
  bool append_byte_tokens(std::vector<token_id>& ids, std::string_view bytes) const {
    const auto id_of = [&](char byte) { return byte_ids_[static_cast<unsigned char>(byte)]; };
    if (std::ranges::any_of(bytes, [&](char byte) { return id_of(byte) == no_token; })) return false;
    for (const char byte : bytes) ids.push_back(id_of(byte));
    return true;
  }

  /// Some files name an unknown token that they neither have nor need, so its absence is an error only here.
  void append_unknown(std::vector<token_id>& ids) const {
    if (unknown_.empty()) return;
    ids.push_back(tokens_.find(unknown_));
    require(ids.back() != no_token, R"(the text needs the "unk_token" "{}", which is not in "vocab")",
            unknown_);
  }

  vocabulary tokens_;
  merge_table merges_;
  std::array<token_id, 0x800> low_ids_{};  // Of the characters that take one or two bytes.
  std::array<token_id, 256> byte_ids_{};
  std::string unknown_;
  bool ignore_merges_;
  bool fuse_unknown_;
};

}  // namespace stagecraft::detail::tokenizing
