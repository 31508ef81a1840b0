// A chat whose reply is held to a JSON Schema.
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>

#include "stagecraft/api/chat.hpp"
#include "stagecraft/api/formats.hpp"
#include "stagecraft/stagecraft.hpp"

int main(int argc, char** argv) try {
  using namespace stagecraft;
  auto llm = load(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");
  const auto person = format_compiler(llm).json_schema(nlohmann::ordered_json::parse(R"({
    "type": "object",
    "properties": {
      "name": {"type": "string", "maxLength": 40},
      "age": {"type": "integer", "minimum": 0, "maximum": 130},
      "city": {"type": "string", "maxLength": 40}
    },
    "required": ["name", "age", "city"]
  })"));

  const generation reply =
      llm.chat({message("user", "Ada Quist is 36 and lives in Oslo. Give her name, age and city as JSON.")},
               {.format = person});
  require(reply.finish == finish_reason::stop, "the reply was cut short");
  std::cout << nlohmann::ordered_json::parse(reply.text).dump(2) << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
