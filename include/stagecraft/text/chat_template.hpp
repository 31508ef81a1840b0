#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/from_json.hpp"
#include "stagecraft/text/jinja/interpreter.hpp"
#include "stagecraft/text/jinja/parser.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/tokenizer_config.hpp"
#include "stagecraft/text/tokenizer.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft {

struct chat_options {
  bool add_generation_prompt = true;           ///< End with the opening of the assistant's turn.
  nlohmann::ordered_json tools = nullptr;      ///< An array of JSON schemas, or null.
  nlohmann::ordered_json variables = nullptr;  ///< An object of further variables, such as `enable_thinking`.
};

/// A checkpoint's own Jinja template for conversations. Any number of threads may call its const members.
class chat_template {
 public:
  /// Reads `chat_template.jinja`, or else `chat_template` in `tokenizer_config.json`. Having neither is an
  /// error.
  static chat_template from_folder(const std::filesystem::path& folder) {
    namespace parts = detail::tokenizing;
    chat_template result;
    const parts::json config = parts::read_tokenizer_config(folder);
    const auto config_file = folder / "tokenizer_config.json";
    result.read_file("default", folder / "chat_template.jinja");
    result.read_file("tool_use", folder / "additional_chat_templates" / "tool_use.jinja");
    parts::naming_file(config_file, [&] {
      result.read_named_tokens(config);
      if (result.programs_.empty()) result.read_configured(config, config_file);
    });
    require(result.programs_.contains("default"),
            "{} has no chat template: neither chat_template.jinja nor a default \"chat_template\" in "
            "tokenizer_config.json",
            folder.string());
    return result;
  }

  /// The prompt as text. `messages` is an array of objects, each with a `role`.
  std::string render(const nlohmann::ordered_json& messages, const chat_options& options = {}) const {
    return detail::jinja::to_utf8(run(messages, options));
  }

  /// The prompt as ids. Only the template's own markers become special tokens: their spellings in messages,
  /// tools and variables stay text. A BOS appears where the template writes one and is never added.
  std::vector<token_id> encode(const tokenizer& vocabulary, const nlohmann::ordered_json& messages,
                               const chat_options& options = {}) const {
    std::string text;
    std::vector<bool> from_caller;
    for (const detail::jinja::letter each : run(messages, options)) {
      detail::utf8::append(text, each.code);
      while (from_caller.size() < text.size()) from_caller.push_back(each.from_caller != 0);
    }
    return vocabulary.encode_marked(text, from_caller, false);
  }

 private:
  struct program {
    detail::jinja::node syntax;
    std::filesystem::path file;
  };

  chat_template() = default;

  void read_file(const std::string& name, const std::filesystem::path& file) {
    if (!detail::is_present(file)) return;
    const std::string source = detail::tokenizing::read_text(file, detail::jinja::max_source_bytes);
    detail::tokenizing::naming_file(file,
                                    [&] { programs_[name] = {detail::jinja::parser::parse(source), file}; });
  }

  /// The config holds one template, or a list of named ones.
  void read_configured(const nlohmann::json& config, const std::filesystem::path& file) {
    namespace parts = detail::tokenizing;
    const parts::json* found = parts::find(config, "chat_template");
    if (found == nullptr) return;
    const auto add = [&](const std::string& name, const std::string& source) {
      if (name == "default" || name == "tool_use")
        programs_[name] = {detail::jinja::parser::parse(source), file};
    };
    if (!found->is_array()) return add("default", parts::string_at(config, "chat_template"));
    for (const parts::json& entry : *found)
      add(parts::string_at(entry, "name"), parts::string_at(entry, "template"));
  }

  void read_named_tokens(const nlohmann::json& config) {
    for (const char* key : detail::tokenizing::named_token_keys) {
      if (const auto* token = detail::tokenizing::find(config, key)) {
        named_tokens_[key] = detail::jinja::value::string(detail::tokenizing::token_content(*token, key));
      }
    }
  }

  static void check(const nlohmann::ordered_json& messages, const chat_options& options) {
    require(messages.is_array(), "the messages should be an array, got {}", messages.type_name());
    require(!messages.empty(), "there are no messages");
    for (std::size_t i = 0; i < messages.size(); ++i) {
      require(messages[i].contains("role") && messages[i]["role"].is_string(),
              "message {} should be an object whose \"role\" is a string", i);
    }
    require(options.tools.is_null() || options.tools.is_array(), "the tools should be an array, got {}",
            options.tools.type_name());
    require(options.variables.is_null() || options.variables.is_object(),
            "the variables should be an object, got {}", options.variables.type_name());
    for (const char* key : {"messages", "tools", "add_generation_prompt"}) {
      require(!options.variables.contains(key), "\"{}\" cannot be set as a variable", key);
    }
  }

  detail::jinja::letters run(const nlohmann::ordered_json& messages, const chat_options& options) const {
    namespace jinja = detail::jinja;
    check(messages, options);
    jinja::variables globals = named_tokens_;
    jinja::values conversation;
    for (const nlohmann::ordered_json& message : messages)
      conversation.push_back(jinja::from_message(message));
    globals["messages"] = jinja::value::sequence(jinja::type::list, std::move(conversation));
    globals["tools"] = jinja::from_caller(options.tools, "tools");
    globals["documents"] = jinja::value::none();
    globals["add_generation_prompt"] = jinja::value::boolean(options.add_generation_prompt);
    for (auto entry = options.variables.begin(); entry != options.variables.end(); ++entry) {
      globals[entry.key()] = jinja::from_caller(entry.value(), entry.key());
    }
    const program& chosen =
        programs_.at(!options.tools.is_null() && programs_.contains("tool_use") ? "tool_use" : "default");
    return detail::tokenizing::naming_file(
        chosen.file, [&] { return jinja::interpreter::render(chosen.syntax, std::move(globals)); });
  }

  std::map<std::string, program> programs_;
  detail::jinja::variables named_tokens_;
};

}  // namespace stagecraft
