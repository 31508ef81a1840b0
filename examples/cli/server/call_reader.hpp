#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "api_call.hpp"
#include "fields.hpp"
#include "format_store.hpp"
#include "stagecraft/api/chat.hpp"

namespace cli {

/// Turns a request's body into an `api_call`. A member that it does not read is refused.
class call_reader {
 public:
  static constexpr int max_choices = 256;  ///< Prompts times `n`.
  static constexpr int max_top_logprobs = 20;
  static constexpr std::size_t max_messages = 4096;
  static constexpr std::size_t max_tools = 128;
  static constexpr std::size_t max_scores = 1 << 21;  ///< Log-probabilities in one response.

  call_reader(const stagecraft::language_model& llm, format_store& formats, fields& body)
      : llm_(llm), formats_(formats), body_(body) {}

  api_call completion() && {
    read_settings();
    call_.options.logprobs = body_.number("logprobs", 0, max_top_logprobs);
    const bool echoes = body_.flag("echo");
    const bool only_scores = echoes && call_.options.max_tokens == 0;
    if (echoes && (call_.options.logprobs || only_scores))
      call_.options.prompt_logprobs = call_.options.logprobs.value_or(0);
    body_.expect(!echoes || !call_.streams || !call_.options.logprobs, "echo",
                 "cannot be streamed with logprobs");
    body_.expect(body_.number("best_of", 1).value_or(call_.options.n) == call_.options.n, "best_of",
                 "is supported only if it equals n");
    read_format();
    const json& given = body_.at("prompt");
    body_.refuse_unread();

    const bool is_batch = given.is_array() && !given.empty() && !given[0].is_number();
    const std::span prompts = is_batch ? std::span<const json>(body_.list("prompt")) : std::span(&given, 1);
    body_.expect(prompts.size() * call_.options.n <= max_choices, "prompt",
                 fmt::format("and n ask for more than {} choices", max_choices));
    std::size_t scores = 0;
    for (const json& prompt : prompts) {
      body_.expect(prompt.is_string() || prompt.is_array(), "prompt",
                   "must be text, token ids, or an array of either");
      add_prompt("prompt",
                 prompt.is_string() ? llm_.encode(prompt.get<std::string>()) : ids_of("prompt", prompt));
      if (echoes)
        call_.echoes.push_back(prompt.is_string() ? prompt.get<std::string>()
                                                  : llm_.vocabulary().decode(call_.prompts.back(), false));
      const std::size_t length = call_.prompts.back().size();
      scores += echoes ? length * scores_a_token() : 0;
      body_.expect(scores <= max_scores, "echo",
                   fmt::format("asks for more than {} log-probabilities", max_scores));
      scores += most_new_tokens(length) * scores_a_token();
      expect_few_scores(scores);
    }
    return std::move(call_);
  }

  api_call chat() && {
    call_.is_chat = true;
    call_.options.max_tokens = llm_.info().max_context;
    call_.options = hiding_folders([&] { return sampling_defaults_of(llm_); }).over(call_.options);
    read_settings();
    set(call_.options.max_tokens, body_.number("max_completion_tokens", 1));
    const std::optional<int> listed = body_.number("top_logprobs", 0, max_top_logprobs);
    if (body_.flag("logprobs")) call_.options.logprobs = listed.value_or(0);
    body_.expect(!listed || call_.options.logprobs, "top_logprobs", "needs logprobs to be true");
    for (const json& kind : body_.list("modalities"))
      body_.expect(kind == "text", "modalities", "can only be text");
    read_format();
    stagecraft::chat_options layout{.tools = read_tools()};
    if (const json* variables = body_.find("chat_template_kwargs")) layout.variables = *variables;
    json messages = json::array();
    for (const json& message : body_.list("messages", max_messages))
      messages.push_back(message_of({message, fmt::format("messages[{}]", messages.size())}));
    body_.refuse_unread();

    add_prompt("messages", body_.blaming("messages", [&] {
      return hiding_folders([&] { return chat_prompt(llm_, messages, layout); });
    }));
    const std::span prompt = call_.prompts[0];
    if (body_.find("max_tokens") == nullptr && body_.find("max_completion_tokens") == nullptr) {
      const auto scorable = static_cast<int>(max_scores / std::max<std::size_t>(scores_a_token(), 1));
      call_.options.max_tokens = stagecraft::default_reply_tokens(
          llm_.info(), prompt.size(), std::min(call_.options.max_tokens, scorable));
    }
    expect_few_scores(most_new_tokens(prompt.size()) * scores_a_token());
    const std::string end =
        llm_.vocabulary().decode(prompt.last(std::min<std::size_t>(prompt.size(), 8)), false);
    call_.starts_reasoning =
        !call_.options.format && (end.ends_with("<think>\n") || end.ends_with("<think>"));
    return std::move(call_);
  }

 private:
  using limits = stagecraft::request_limits;

  static void set(auto& option, const auto& given) { option = given.value_or(option); }

  [[nodiscard]] std::size_t scores_a_token() const {
    return static_cast<std::size_t>(call_.options.n) * (call_.options.logprobs.value_or(-1) + 1);
  }

  [[nodiscard]] std::size_t most_new_tokens(std::size_t prompt_tokens) const {
    return std::min<std::size_t>(call_.options.max_tokens, llm_.info().max_context - prompt_tokens);
  }

  void expect_few_scores(std::size_t scores) const {
    body_.expect(scores <= max_scores, "logprobs",
                 fmt::format("with n and max_tokens asks for more than {} log-probabilities", max_scores));
  }

  /// An error about one of the model's files starts with its path, which is no business of a client's.
  template <class Work>
  static std::invoke_result_t<Work> hiding_folders(const Work& work) {
    try {
      return work();
    } catch (const stagecraft::error& problem) {
      const std::string_view text = problem.what();
      stagecraft::fail("{}", text.substr(text.starts_with('/') ? text.rfind('/', text.find(": ")) + 1 : 0));
    }
  }

  void read_settings() {
    for (const char* key : {"user", "metadata", "safety_identifier", "prompt_cache_key",
                            "prompt_cache_options", "prompt_cache_retention", "prediction", "service_tier"})
      body_.find(key);
    body_.expect(!body_.flag("store"), "store", "is not supported");
    call_.streams = body_.flag("stream");
    if (body_.find("stream_options") != nullptr)
      call_.streams_usage = body_.section("stream_options").flag("include_usage");

    stagecraft::generate_options& options = call_.options;
    set(options.max_tokens, body_.number("max_tokens", 0));
    set(options.min_tokens, body_.number("min_tokens", 0));
    set(options.n, body_.number("n", 1, max_choices));
    set(options.temperature, body_.number("temperature", 0.0F, 2.0F));
    // The engine refuses several greedy samples, and OpenAI does not. At this temperature noise rounds away.
    if (options.n > 1 && options.temperature == 0) options.temperature = 1e-20F;
    set(options.top_p, body_.number("top_p", 0.0F, 1.0F));
    options.top_p = std::max(options.top_p, std::numeric_limits<float>::min());  // OpenAI takes 0.
    set(options.top_k, body_.number("top_k", -1));
    set(options.min_p, body_.number("min_p", 0.0F, 1.0F));
    set(options.frequency_penalty, body_.number("frequency_penalty", -2.0F, 2.0F));
    set(options.presence_penalty, body_.number("presence_penalty", -2.0F, 2.0F));
    set(options.repetition_penalty, body_.number("repetition_penalty", 0.0F));
    options.ignore_eos = body_.flag("ignore_eos");
    if (body_.find("cache_salt") != nullptr) options.cache_salt = body_.text("cache_salt");
    if (const json* seed = body_.find("seed")) {
      body_.expect(seed->is_number_integer(), "seed", "must be a whole number");
      options.seed = seed->get<std::uint64_t>();
    }
    if (const json* stop = body_.find("stop"); stop != nullptr && stop->is_string()) {
      options.stop = {body_.text("stop")};
    } else {
      for (const json& one : body_.list("stop", limits::stop_strings))
        options.stop.push_back(body_.text("stop", one));
    }
    options.stop_token_ids = ids_of("stop_token_ids", body_.list("stop_token_ids", limits::stop_tokens));
    if (const json* biases = body_.find("logit_bias")) read_biases(*biases);
  }

  void read_biases(const json& biases) {
    body_.expect(biases.is_object() && biases.size() <= limits::biases, "logit_bias",
                 fmt::format("must be an object of at most {} members", limits::biases));
    for (auto bias = biases.begin(); bias != biases.end(); ++bias) {
      const std::string& key = bias.key();
      int token = -1;
      const bool is_number =
          std::from_chars(key.data(), key.data() + key.size(), token).ptr == key.data() + key.size();
      body_.expect(
          is_number && token >= 0 && token < llm_.info().vocab_size, "logit_bias",
          fmt::format("has the key \"{:.20}\"; token ids are from 0 to {}", key, llm_.info().vocab_size - 1));
      call_.options.biases.push_back({token, body_.number("logit_bias", *bias, -100.0F, 100.0F)});
    }
  }

  [[nodiscard]] std::vector<stagecraft::token_id> ids_of(std::string_view key, const json& list) const {
    std::vector<stagecraft::token_id> ids;
    for (const json& id : list) ids.push_back(body_.number(key, id, 0, llm_.info().vocab_size - 1));
    return ids;
  }

  void add_prompt(std::string_view key, std::vector<stagecraft::token_id> ids) {
    const int more = std::min(call_.options.max_tokens, 1);
    try {
      body_.blaming(key, [&] { check_prompt(ids, more, llm_.info()); });
    } catch (api_error& problem) {
      // Clients shorten their history when they get this code.
      if (std::ssize(ids) + more > llm_.info().max_context) problem.code = "context_length_exceeded";
      throw;
    }
    call_.prompts.push_back(std::move(ids));
  }

  void read_format() {
    if (body_.find("response_format") == nullptr) return;
    fields wanted = body_.section("response_format");
    const std::string type = wanted.text("type");
    if (type == "text") return;
    call_.options.format = body_.blaming("response_format", [&] {
      if (type == "json_object" || type == "json_schema") {
        const json* schema = type == "json_schema" ? schema_in(wanted.section("json_schema")) : nullptr;
        return formats_.json_schema(schema != nullptr ? *schema : json{{"type", "object"}});
      }
      if (type == "regex") {
        const std::string pattern = wanted.text("regex");
        return formats_.get("regex " + pattern,
                            [&](const auto& compiler) { return compiler.regex(pattern); });
      }
      wanted.expect(type == "choice", "type", "must be text, json_object, json_schema, regex or choice");
      std::vector<std::string> texts;
      for (const json& one : wanted.list("choices")) texts.push_back(wanted.text("choices", one));
      return formats_.get("choice " + text_of(texts),
                          [&](const auto& compiler) { return compiler.choice(texts); });
    });
  }

  /// It may be left out, but a schema that stands in its wrapper's place must not pass for none.
  static const json* schema_in(fields wrapper) {
    for (const char* key : {"name", "description", "strict"}) wrapper.find(key);
    const json* schema = wrapper.find("schema");
    if (schema == nullptr) wrapper.refuse_unread();
    return schema;
  }

  struct tool_choice {
    std::string mode = "auto";
    std::optional<std::vector<std::string>> names = {};  ///< If only some tools may be called.
  };

  tool_choice read_tool_choice() {
    const json* given = body_.find("tool_choice");
    if (given == nullptr) return {};
    if (!given->is_object()) return {body_.text("tool_choice")};
    fields choice = body_.section("tool_choice");
    if (choice.find("allowed_tools") == nullptr)
      return {"required", std::vector{choice.section("function").text("name")}};
    fields allowed = choice.section("allowed_tools");
    std::vector<std::string> names;
    for (const json& tool : allowed.list("tools", max_tools))
      names.push_back(fields(tool, allowed.path_of("tools")).section("function").text("name"));
    return {allowed.text("mode"), std::move(names)};
  }

  /// Returns what the template is to show. A call that is demanded is a format.
  json read_tools() {
    call_.allows_several_calls = body_.flag("parallel_tool_calls", true);
    const json::array_t& tools = body_.list("tools", max_tools);
    const auto [mode, names] = read_tool_choice();
    body_.expect(mode == "auto" || mode == "none" || mode == "required", "tool_choice",
                 "must be auto, none, required or a function");
    json arms = json::array();
    for (std::size_t i = 0; i < tools.size(); ++i) {
      fields tool(tools[i], fmt::format("tools[{}]", i));
      tool.expect(tool.text("type") == "function", "type", "must be function");
      fields function = tool.section("function");
      const std::string name = function.text("name");
      if (mode == "none" || (names && std::ranges::count(*names, name) == 0)) continue;
      call_.tools.push_back(name);
      if (mode == "required") arms.push_back(call_schema(name, function, arms.size()));
    }
    body_.expect(!call_.options.format || call_.tools.empty(), "response_format",
                 "cannot be used with tools, unless tool_choice is none");
    if (mode == "required") {
      body_.expect(!arms.empty(), "tool_choice", "asks for a tool that is not among tools");
      call_.options.format = body_.blaming("tools", [&] { return formats_.json_schema({{"anyOf", arms}}); });
    }
    return call_.tools.empty() ? json() : json(tools);
  }

  static json call_schema(const std::string& name, fields& function, std::size_t index) {
    json arguments{{"properties", json::object()}};
    if (const json* given = function.find("parameters")) arguments = *given;
    function.expect(arguments.is_object(), "parameters", "must be an object");
    if (!arguments.contains("$ref") && !arguments.contains("anyOf")) arguments["type"] = "object";
    move_references(arguments, fmt::format("#/anyOf/{}/properties/arguments", index));
    return {{"type", "object"},
            {"properties", {{"name", {{"const", name}}}, {"arguments", arguments}}},
            {"required", json::array({"name", "arguments"})}};
  }

  static void move_references(json& schema, const std::string& root) {
    if (!schema.is_structured()) return;
    for (auto inner = schema.begin(); inner != schema.end(); ++inner) {
      const std::string key = schema.is_object() ? inner.key() : "";
      if (key == "properties" || key == "$defs" || key == "definitions") {
        for (json& named : *inner) move_references(named, root);
      } else if (key != "const" && key != "enum") {
        move_references(*inner, root);
      }
    }
    if (!schema.contains("$ref") || !schema["$ref"].is_string()) return;
    auto& reference = schema["$ref"].get_ref<std::string&>();
    if (reference.starts_with('#')) reference.replace(0, 1, root);
  }

  /// As templates expect it: the content is one string, and a call's arguments are an object.
  static json message_of(fields given) {
    const std::string role = given.text("role");
    given.expect(
        role == "system" || role == "developer" || role == "user" || role == "assistant" || role == "tool",
        "role", "must be system, developer, user, assistant or tool");
    std::string content;
    if (const json* parts = given.find("content"); parts != nullptr && parts->is_array()) {
      for (const json& one : *parts) {
        fields part(one, given.path_of("content"));
        const std::string type = part.text("type");
        part.expect(type == "text" || type == "refusal", "type", "must be text");
        content += (content.empty() ? "" : "\n") + part.text(type);
      }
    } else if (parts != nullptr || role != "assistant") {
      content = given.text("content");
    } else if (given.find("refusal") != nullptr) {
      content = given.text("refusal");
    }
    given.expect(given.find("function_call") == nullptr, "function_call", "is not supported; use tool_calls");
    json message = stagecraft::message(role == "developer" ? "system" : role, content);
    for (const char* key : {"name", "tool_call_id", "reasoning_content", "reasoning"}) {
      if (given.find(key) != nullptr) message[key] = given.text(key);
    }
    for (json call : given.list("tool_calls")) {
      fields function = fields(call, given.path_of("tool_calls")).section("function");
      function.text("name");
      const std::string arguments = function.text("arguments");
      call["function"]["arguments"] =
          function.blaming("arguments", [&] { return parse_screened(arguments.empty() ? "{}" : arguments); });
      message["tool_calls"].push_back(std::move(call));
    }
    return message;
  }

  const stagecraft::language_model& llm_;
  format_store& formats_;
  fields& body_;
  api_call call_;
};

}  // namespace cli
