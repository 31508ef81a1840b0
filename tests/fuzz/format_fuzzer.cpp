#include <random>

#include "stagecraft/text/grammar/grammar_format.hpp"
#include "stagecraft/text/grammar/schema_reader.hpp"

// The input is a schema if it is JSON, and else a pattern. It is followed, a byte at a time, to a random
// text.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  using namespace stagecraft::detail::grammars;
  using json = nlohmann::ordered_json;
  static const auto tokens = [] {
    std::vector<std::string> bytes(257);
    for (int byte = 0; byte < 256; ++byte) bytes[byte] = {static_cast<char>(byte)};
    return std::make_shared<token_index>(bytes, std::vector{256});
  }();
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const json schema = json::parse(input, nullptr, false);
  grammar rules;
  const rule_id root =
      schema.is_discarded() ? pattern_reader::read(rules, input) : schema_reader::read(rules, schema);
  const auto place = std::make_shared<grammar_format>(tokens, std::move(rules), root)->start();
  std::mt19937 random(size);
  for (std::string text; text.size() < 48;) {
    std::vector<int> allowed;
    for (int token = 0; token <= 256; ++token) {
      if (((place->allowed()[token / 32] >> (token % 32)) & 1U) != 0) allowed.push_back(token);
    }
    const int token =
        allowed.at(random() % std::max<std::size_t>(allowed.size(), 1));  // There is no dead end.
    text += tokens->bytes[token];
    if (token < 256 && !place->take(token)) continue;
    static_cast<void>(schema.is_discarded() ? json(text).dump() : json::parse(text).dump());
    break;
  }
  return 0;
} catch (const stagecraft::error&) {
  return 0;
}
