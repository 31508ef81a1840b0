#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/normalizer.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/token_finder.hpp"
#include "stagecraft/text/pipeline/tokenizer_config.hpp"
#include "stagecraft/text/pipeline/tokenizer_file.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"

namespace stagecraft::detail::tokenizing {

/// The added tokens of a checkpoint. As in `tokenizers`, each takes the model's id for its content or else
/// the next free id, whatever id the file writes beside it.
class added_vocabulary {
 public:
  [[gnu::cold]] added_vocabulary(const tokenizer_file& file, const vocabulary& model) : size_(model.size()) {
    for (const token_id id : file.control_ids)
      add({.content = std::string(model.spelling(id)), .special = true}, model);
    if (find(file.settings, "added_tokens") == nullptr) return;
    for (const json& token : array_at(file.settings, "added_tokens")) add(read_token(token, false), model);
  }

  /// Adds what transformers adds from `tokenizer_config.json`.
  [[gnu::cold]] void add_configured(const json& config, const vocabulary& model) {
    if (find(config, "added_tokens_decoder") != nullptr) {
      std::map<std::string, const json*> in_id_order;
      for (const auto& [id, token] :
           object_at(config, "added_tokens_decoder").get_ref<const json::object_t&>()) {
        in_id_order[fmt::format("{:0>10}", id)] = &token;
      }
      for (const auto& [id, token] : in_id_order) add(read_token(*token, false), model);
    }
    for (const char* key : named_token_keys) {
      if (const json* token = find(config, key)) add_special_if_new(*token, key, model);
    }
    for (const char* key : listed_token_keys) {
      const json* tokens = find(config, key);
      if (tokens == nullptr) continue;
      for (const json& token : *tokens) add_special_if_new(token, key, model);
    }
  }

  /// One more than the largest id, the model's included.
  std::size_t size() const { return size_; }

  /// Null unless the id is an added token's.
  const added_token* token_of(token_id id) const {
    const auto found = tokens_.find(id);
    return found == tokens_.end() ? nullptr : &found->second;
  }

  /// The id of the token that `config` names under `key`, after `add_configured`; `no_token` if it names
  /// none.
  token_id named(const json& config, const char* key) const {
    const json* token = find(config, key);
    const auto found = token == nullptr ? ids_.end() : ids_.find(token_content(*token, key));
    return found == ids_.end() ? no_token : found->second;
  }

  /// Respells the tokens that are `normalized`. They are then found, and decoded, in that form.
  [[gnu::cold]] void normalize(const normalizer& rewrite) {
    regex::scratch memory;
    for (auto& [id, token] : tokens_) {
      std::string storage;
      if (token.normalized) token.content = rewrite.apply(token.content, storage, memory);
      require(!token.content.empty(), "normalizing leaves nothing of the added token {}", id);
    }
  }

  /// Finds the tokens whose `normalized` flag is as given.
  [[gnu::cold]] token_finder finder(bool normalized) const {
    std::vector<added_token> chosen;
    for (const auto& [id, token] : tokens_) {
      if (token.normalized == normalized) chosen.push_back(token);
    }
    return token_finder(std::move(chosen));
  }

 private:
  [[gnu::cold]] static added_token read_token(const json& token, bool named_special) {
    const bool special = named_special || flag_or(token, "special", false);
    return {.content = string_at(token, "content"),
            .special = special,
            .normalized = flag_or(token, "normalized", !special),
            .single_word = flag_or(token, "single_word", false),
            .lstrip = flag_or(token, "lstrip", false),
            .rstrip = flag_or(token, "rstrip", false)};
  }

  [[gnu::cold]] void add_special_if_new(const json& token, const char* key, const vocabulary& model) {
    const std::string& content = token_content(token, key);
    if (ids_.contains(content)) return;
    add(token.is_object() ? read_token(token, true) : added_token{.content = content, .special = true},
        model);
  }

  [[gnu::cold]] void add(added_token token, const vocabulary& model) {
    if (token.content.empty()) return;
    token_id& id = ids_.try_emplace(token.content, model.find(token.content)).first->second;
    if (id == no_token) id = static_cast<token_id>(size_++);
    token.id = id;
    token.special = token.special || tokens_[id].special;  // A later entry changes any flag but this.
    tokens_[id] = std::move(token);
  }

  std::map<token_id, added_token> tokens_;
  std::map<std::string, token_id> ids_;
  std::size_t size_;
};

}  // namespace stagecraft::detail::tokenizing
