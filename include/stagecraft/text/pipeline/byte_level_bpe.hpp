#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/byte_alphabet.hpp"
#include "stagecraft/text/pipeline/merge_table.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/tokenizer_file.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"

namespace stagecraft::detail::tokenizing {

/// Byte-pair encoding whose first symbols are a word's bytes.
class byte_level_bpe {
 public:
  struct scratch {
    merge_table::scratch merging;
    std::string spelling;
  };

  /// Takes the vocabulary out of `file`.
  explicit byte_level_bpe(tokenizer_file& file) : byte_level_bpe(supported_model(file.settings), file) {}

  const vocabulary& tokens() const { return tokens_; }

  /// A byte that has no token becomes `unk_token`, or is dropped when the model has none.
  void append(std::vector<token_id>& ids, std::string_view word, scratch& memory) const {
    if (ignore_merges_) {
      memory.spelling.clear();
      append_spelling(memory.spelling, word);
      if (const token_id whole = tokens_.find(memory.spelling); whole != no_token)
        return ids.push_back(whole);
    }
    const std::size_t start = ids.size();
    bool after_unknown = false;
    for (const char byte : word) {
      const token_id id = byte_ids_[static_cast<unsigned char>(byte)];
      if (id != no_token) {
        ids.push_back(id);
      } else if (unknown_ != no_token && !(fuse_unknown_ && after_unknown)) {
        ids.push_back(unknown_);
      }
      after_unknown = id == no_token;
    }
    ids.resize(start + merges_.apply(std::span(ids).subspan(start), memory.merging));
  }

 private:
  byte_level_bpe(const json& model, tokenizer_file& file)
      : tokens_(std::move(file.spellings), file.ids),
        merges_(file.merge_halves, tokens_),
        ignore_merges_(flag_or(model, "ignore_merges", false)),
        fuse_unknown_(flag_or(model, "fuse_unk", false)) {
    for (std::size_t byte = 0; byte < byte_ids_.size(); ++byte) {
      std::string spelling;
      utf8::append(spelling, alphabet.letter_of_byte[byte]);
      byte_ids_[byte] = tokens_.find(spelling);
    }
    if (const std::string_view unknown = string_or_empty(model, "unk_token"); !unknown.empty()) {
      unknown_ = tokens_.find(unknown);
      require(unknown_ != no_token || std::ranges::find(byte_ids_, no_token) == byte_ids_.end(),
              R"("unk_token" is "{}", which is not in "vocab")", unknown);
    }
  }

  static const json& supported_model(const json& settings) {
    const json& model = object_at(settings, "model");
    const std::string_view type = string_or_empty(model, "type");  // Absent from older files.
    require(type.empty() || type == "BPE", "the model \"{}\" is not supported", type);
    object_at(model, "vocab");
    array_at(model, "merges");
    const json* dropout = find(model, "dropout");
    require(dropout == nullptr || (dropout->is_number() && dropout->get<double>() == 0),
            "the BPE setting \"dropout\" is not supported");
    require(!flag_or(model, "byte_fallback", false), "the BPE setting \"byte_fallback\" is not supported");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      require(string_or_empty(model, key).empty(), "the BPE setting \"{}\" is not supported", key);
    }
    return model;
  }

  vocabulary tokens_;
  merge_table merges_;
  std::array<token_id, 256> byte_ids_{};
  token_id unknown_ = no_token;
  bool ignore_merges_;
  bool fuse_unknown_;
};

}  // namespace stagecraft::detail::tokenizing
