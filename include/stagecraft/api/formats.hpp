#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/api/language_model.hpp"
#include "stagecraft/text/grammar/grammar_format.hpp"
#include "stagecraft/text/grammar/schema_reader.hpp"

namespace stagecraft {

/// Makes values for `generate_options::format`. It indexes a vocabulary once, so keep it, and keep a format
/// for as long as it is used. Any number of threads may call it. See docs/structured-output.md.
class format_compiler {
 public:
  using format = std::shared_ptr<const output_format>;

  explicit format_compiler(const language_model& llm)
      : format_compiler(llm.vocabulary(), llm.info().vocab_size, llm.end_tokens()) {}

  format_compiler(const tokenizer& vocabulary, int vocab_size, std::vector<token_id> end_tokens) {
    std::vector<std::string> bytes(vocab_size);
    for (token_id token = 0; token < vocab_size; ++token) bytes[token] = vocabulary.bytes_of(token);
    tokens_ = std::make_shared<detail::grammars::token_index>(std::move(bytes), std::move(end_tokens));
  }

  /// Exactly one of the texts.
  [[nodiscard]] format choice(const std::vector<std::string>& texts) const {
    require(!texts.empty(), "there is nothing to choose from");
    return compile([&](detail::grammars::grammar& rules) {
      std::vector<detail::grammars::rule_id> arms;
      for (const std::string& text : texts) {
        detail::utf8::require_valid(text, "a choice");
        arms.push_back(rules.literal(text));
      }
      return rules.choice(std::move(arms));
    });
  }

  /// A text that the pattern matches whole.
  [[nodiscard]] format regex(std::string_view pattern) const {
    return compile([&](auto& rules) { return detail::grammars::pattern_reader::read(rules, pattern); });
  }

  /// JSON that the schema accepts.
  [[nodiscard]] format json_schema(const nlohmann::ordered_json& schema) const {
    try {
      return compile([&](auto& rules) { return detail::grammars::schema_reader::read(rules, schema); });
    } catch (const nlohmann::ordered_json::exception& problem) {
      fail("the schema is not valid: {}", problem.what());
    }
  }

 private:
  template <class Reader>
  format compile(const Reader& read) const {
    detail::grammars::grammar rules;
    const detail::grammars::rule_id root = read(rules);
    return std::make_shared<detail::grammars::grammar_format>(tokens_, std::move(rules), root);
  }

  std::shared_ptr<const detail::grammars::token_index> tokens_;
};

}  // namespace stagecraft
