#include "fuzz/harness.hpp"
#include "stagecraft/text/chat_template.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using json = nlohmann::ordered_json;
  static const auto messages = json::parse(R"([
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Fähre? 😊"},
    {"role": "assistant", "content": "<think>a</think>b",
     "tool_calls": [{"id": "123456789", "function": {"name": "f", "arguments": {"n": -1, "x": 0.5}}}]},
    {"role": "tool", "tool_call_id": "123456789", "content": "7"}])");
  static const stagecraft::chat_options options{
      .tools = json::parse(R"([{"type": "function", "function": {"name": "f", "parameters": {}}}])"),
      .variables = json::parse(R"({"bos_token": "<s>", "eos_token": "</s>", "big": 9223372036854775807})")};
  return stagecraft::test::try_as_file(data, size, "chat_template.jinja", [](const auto& folder) {
    // Writing the prompt as JSON throws, and not an `error`, unless it is valid UTF-8.
    static_cast<void>(json(stagecraft::chat_template::from_folder(folder).render(messages, options)).dump());
  });
}
