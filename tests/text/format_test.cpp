#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "stagecraft/api/formats.hpp"
#include "support/errors.hpp"
#include "support/talker.hpp"

namespace format_test {

using namespace stagecraft;
using namespace stagecraft::test;
using namespace stagecraft::detail::grammars;
using json = nlohmann::ordered_json;

struct language {
  template <class Reader>
  explicit language(const Reader& read) : root(read(*rules)) {
    rules->finish();
  }

  std::shared_ptr<grammar> rules = std::make_shared<grammar>();
  rule_id root;

  [[nodiscard]] automaton machine() const { return {rules, root}; }
};

language of_pattern(const std::string& pattern) {
  return language([&](grammar& rules) { return pattern_reader::read(rules, pattern); });
}

language of_schema(const json& schema) {
  return language([&](grammar& rules) { return schema_reader::read(rules, schema); });
}

bool accepts(automaton& machine, std::string_view text) {
  machine.renew_effort();
  return machine.accepts(machine.step(machine.start(), text));
}

bool pcre_matches(const std::string& pattern, const std::string& text) {
  int problem = 0;
  PCRE2_SIZE offset = 0;
  const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                    PCRE2_UTF | PCRE2_ANCHORED | PCRE2_ENDANCHORED, &problem, &offset, nullptr),
      pcre2_code_free);
  require(code != nullptr, "PCRE2 refuses {}", pattern);
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0, 0, match.get(),
                     nullptr) >= 0;
}

std::string pick(std::mt19937_64& random, const std::vector<std::string>& among) {
  return among[random() % among.size()];
}

std::string random_pattern(std::mt19937_64& random, int depth = 2) {
  std::string pattern;
  for (auto parts = 1 + (random() % 3); parts-- > 0;) {
    pattern += depth > 0 && random() % 3 == 0
                   ? pick(random, {"(", "(?:"}) + random_pattern(random, depth - 1) +
                         pick(random, {"", "|"}) + random_pattern(random, depth - 1) + ")"
                   : pick(random, {"a", "b", ".", "é", "[^a]", "[a-é]", "[^\"\\n]", "\\d", "\\W", "\\s",
                                   "[b😊-]", "\\x61"});
    pattern += pick(random, {"", "", "", "*", "+", "?", "{2}", "{0,3}", "{1,}", "*?"});
  }
  return pattern;
}

std::string random_text(std::mt19937_64& random, std::uint64_t longest) {
  std::string text;
  for (auto size = random() % (longest + 1); size-- > 0;)
    text += pick(random, {"a", "a", "b", "7", " ", "é", "語", "😊", "-", "\n", "\""});
  return text;
}

RC_GTEST_PROP(Patterns, MatchWhatPcreMatches, (std::uint64_t seed)) {
  std::mt19937_64 random(seed);
  const std::string pattern = random_pattern(random);
  automaton machine = of_pattern(pattern).machine();
  for (int i = 0; i < 100; ++i) {
    const std::string text = random_text(random, 5);
    RC_LOG() << pattern << " on " << text << '\n';
    RC_ASSERT(accepts(machine, text) == pcre_matches(pattern, text));
  }
}

RC_GTEST_PROP(Patterns, ARangeHoldsExactlyItsCharacters, (std::uint64_t seed)) {
  std::mt19937_64 random(seed);
  const auto draw = [&] { return static_cast<char32_t>(random() % (0x110000U >> (random() % 14))); };
  const auto [first, last] = std::minmax({draw(), draw()});
  automaton machine = language([range = std::pair(first, last)](grammar& rules) {
                        return spell_utf8(rules, {range});
                      }).machine();
  for (const char32_t code :
       std::vector<char32_t>{first - 1, first, last, last + 1, 0xD800, draw(), draw(), draw()}) {
    std::string text;
    detail::utf8::append(text, code % 0x200000);
    RC_ASSERT(accepts(machine, text) == (first <= code && code <= last && (code < 0xD800 || code > 0xDFFF)));
  }
}

RC_GTEST_PROP(Schemas, NumbersKeepTheirBounds, (std::uint64_t seed)) {
  std::mt19937_64 random(seed);
  const auto draw = [&] {
    const double size = static_cast<double>(random() % (1U << (random() % 20))) / 100;
    return random() % 2 == 0 || size == 0 ? size : -size;
  };
  const auto [least, most] = std::minmax({draw(), draw()});
  automaton machine =
      of_schema({{"type", "number"}, {"exclusiveMinimum", least}, {"maximum", most}}).machine();
  for (const double near : {least, most, draw(), draw(), draw()}) {
    for (const double offset : {-0.01, 0.0, 0.001, 1.0}) {
      const std::string text = fmt::format("{:.{}f}", near + offset, random() % 5);
      const double value = std::stod(text);
      if (value != 0 || text[0] != '-') RC_ASSERT(accepts(machine, text) == (least < value && value <= most));
    }
  }
}

const json& schema_fixture() {
  static const json fixture =
      json::parse(read_file(STAGECRAFT_SOURCE_DIR "/tests/text/fixtures/schemas.json"));
  return fixture;
}

TEST(Schemas, AcceptWhatJsonschemaAccepts) {
  const json& values = schema_fixture()["values"];
  for (const json& one : schema_fixture()["cases"]) {
    automaton machine = of_schema(one["schema"]).machine();
    int accepted = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool is_valid = std::count(one["valid"].begin(), one["valid"].end(), i) > 0;
      const bool fits = accepts(machine, values[i].dump());
      accepted += fits ? 1 : 0;
      EXPECT_TRUE(fits == is_valid || (is_valid && one["narrower"] == true)) << one["schema"] << values[i];
      EXPECT_EQ(accepts(machine, values[i].dump(2)), fits) << one["schema"] << values[i];
    }
    EXPECT_GT(accepted, 0) << one["schema"];
  }
}

RC_GTEST_PROP(Masks, HoldExactlyTheTokensThatFit, (std::uint64_t seed)) {
  std::mt19937_64 random(seed);
  std::vector<std::string> bytes{"end"};
  while (bytes.size() < 300) {
    const std::string text = random() % 8 == 0 ? std::string(random() % 20, 'a') : random_text(random, 4);
    bytes.push_back(random() % 4 == 0 ? text.substr(random() % (text.size() + 1), 1 + (random() % 5)) : text);
  }
  const json lengths{{"type", "string"}, {"minLength", random() % 3}, {"maxLength", 2 + (random() % 20)}};
  const language texts = random() % 2 == 0 ? of_pattern(random_pattern(random)) : of_schema(lengths);
  mask_cache masks(std::make_shared<token_index>(bytes, std::vector{0}), texts.rules, texts.root);
  automaton plain = texts.machine();
  std::string text;
  for (int step = 0; step < 8; ++step) {
    const token_bits allowed = masks.mask(masks.machine.step(masks.machine.start(), text))->allowed;
    RC_ASSERT(((allowed[0] & 1U) != 0) == accepts(plain, text));
    std::vector<std::string> next{""};
    for (std::size_t token = 1; token < bytes.size(); ++token) {
      const bool fits =
          !bytes[token].empty() && plain.step(plain.start(), text + bytes[token]) != automaton::dead;
      RC_ASSERT((((allowed[token / 32] >> (token % 32)) & 1U) != 0) == fits);
      if (fits) next.push_back(bytes[token]);
    }
    text += pick(random, next);
  }
}

TEST(Masks, CountsFarFromTheirLimitsShareOneAndTheLimitsHold) {
  const language texts = of_pattern("(ab){30,60}c");
  const std::vector<std::string> bytes{"a", "ab", "ababab", "ababc", "c"};
  mask_cache masks(std::make_shared<token_index>(bytes, std::vector<token_id>()), texts.rules, texts.root);
  std::set<std::shared_ptr<const token_mask>> distinct;
  state_id state = masks.machine.start();
  for (int count = 0; count <= 60; state = masks.after(state, 1), ++count) {
    const std::uint32_t expected = (count < 60 ? 3U : 0U) | (count <= 57 ? 4U : 0U) |
                                   (count >= 28 && count <= 58 ? 8U : 0U) | (count >= 30 ? 16U : 0U);
    EXPECT_EQ(masks.mask(state)->allowed[0], expected) << count;
    distinct.insert(masks.mask(state));
  }
  EXPECT_LT(distinct.size(), 20);
}

class Formats : public testing::Test {
 protected:
  talker rig;
  format_compiler formats{rig.llm};

  void expect_refused(const std::string& schema, const std::string& message) {
    EXPECT_THAT([&] { return formats.json_schema(json::parse(schema)); }, fails_with(message)) << schema;
  }
};

TEST(Patterns, ALimitOnWordsStaysCheap) {
  automaton machine = of_pattern(R"((\S+\s?){1,100})").machine();
  std::string text;
  for (int word = 0; word < 100; ++word) text += "word ";
  EXPECT_TRUE(accepts(machine, text));
  EXPECT_FALSE(accepts(machine, text + "more"));
  EXPECT_LT(machine.effort(), 50000);
}

TEST(Schemas, ANumbersFormatBoundsItOrIsRefused) {
  automaton machine = of_schema(json::parse(R"({"type": "integer", "format": "int32"})")).machine();
  EXPECT_TRUE(accepts(machine, "-2147483648"));
  EXPECT_FALSE(accepts(machine, "2147483648"));
  EXPECT_THAT([] { of_schema(json::parse(R"({"type": "integer", "format": "uint8"})")); },
              fails_with("format", "uint8"));
}

TEST_F(Formats, EverySampleParsesUnlessItIsCut) {
  int whole = 0;
  for (const json& one : schema_fixture()["cases"]) {
    const generation result = rig.llm.generate("x", {.max_tokens = 100,
                                                     .temperature = 1,
                                                     .seed = 1,
                                                     .n = 8,
                                                     .format = formats.json_schema(one["schema"])});
    for (const completion& sample : result.samples) {
      if (sample.finish == finish_reason::length) continue;
      EXPECT_TRUE(json::accept(sample.text)) << sample.text;
      ++whole;
    }
  }
  EXPECT_GT(whole, 150);
}

TEST_F(Formats, ATextEndsWhenItIsCompleteOrAtAnEndToken) {
  rig.says("yes please");
  const auto reply = [&](const format_compiler::format& format, int max_tokens = 20) {
    return rig.llm.generate("<|im_start|>assistant\n", {.max_tokens = max_tokens, .format = format});
  };
  const generation chosen = reply(formats.choice({"no", "yes"}));
  EXPECT_EQ(chosen.text, "yes");
  EXPECT_EQ(chosen.finish, finish_reason::stop);
  EXPECT_EQ(reply(formats.choice({"no", "yes"}), std::ssize(chosen.token_ids)).finish, finish_reason::stop);
  EXPECT_EQ(reply(formats.choice({"no", "yes"}), 1).finish, finish_reason::length);
  EXPECT_EQ(reply(formats.regex("[a-z ]+")).text, "yes please");
  EXPECT_EQ(reply(formats.regex("[a-z ]+")).token_ids.back(), talker::turn_end);
}

RC_GTEST_FIXTURE_PROP(Formats, RequestsGetTheSameTextsAloneAndBesideOthersAtAnyDepth, (std::uint64_t seed)) {
  std::mt19937_64 random(seed);
  talker alone({}, 1);
  std::vector<std::pair<request_handle, generate_options>> requests;
  std::vector<std::string> patterns;
  for (int i = 0; i < 6; ++i) {
    generate_options options{.max_tokens = 12, .temperature = 1, .seed = random()};
    patterns.push_back(i % 3 == 0 ? "" : "x" + random_pattern(random, 1));
    if (i % 3 != 0) options.format = formats.regex(patterns.back());
    requests.emplace_back(rig.llm.submit("a prompt", options), options);
  }
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const generation result = requests[i].first.get();
    RC_ASSERT(result.token_ids == alone.llm.generate("a prompt", requests[i].second).token_ids);
    // To PCRE2, only ASCII has white space.
    if (!patterns[i].empty() && result.finish == finish_reason::stop &&
        patterns[i].find("\\s") == std::string::npos)
      RC_ASSERT(pcre_matches(patterns[i], result.text));
  }
}

TEST_F(Formats, AConstrainedRequestAdvancesInEveryStepOfABusyEngine) {
  talker stepped({.background = false});
  const request_handle other = stepped.llm.submit("a", {.max_tokens = 500, .ignore_eos = true});
  EXPECT_EQ(stepped.llm.generate("b", {.max_tokens = 50, .format = formats.regex("\\d{50}")}).text.size(),
            50);
  EXPECT_LE(stepped.llm.stats().steps, 52);
}

TEST_F(Formats, ALongTextKeepsItsPlaceWhenItsStatesAreDropped) {
  const auto place = formats.json_schema({{"type", "string"}, {"maxLength", 20000}})->start();
  const token_id letter = rig.llm.encode("a")[0];
  const auto allows_letter = [&] { return ((place->allowed()[letter / 32] >> (letter % 32)) & 1U) != 0; };
  place->take(rig.llm.encode("\"")[0]);
  int length = 0;
  for (; allows_letter(); ++length) place->take(letter);
  EXPECT_EQ(length, 20000);
}

TEST_F(Formats, WhatIsNotSupportedIsRefusedByName) {
  for (const std::string key :
       {"not", "if", "uniqueItems", "multipleOf", "patternProperties", "minProperties"})
    expect_refused(R"({"properties": {"a": {")" + key + R"(": 1}}})",
                   key + "\" at #/properties/a is not supported");
  expect_refused(R"({"oneOf": [true, true]})", "oneOf");
  expect_refused(R"({"enum": [1], "minimum": 2})", R"("minimum" at # is not supported beside "enum")");
  expect_refused(R"({"format": "iri"})", "iri");
  expect_refused(R"({"pattern": "a", "maxLength": 1})", "maxLength");
  expect_refused(R"({"$ref": "https://example.org/a"})", "$ref");
  expect_refused(R"({"$ref": "#/$defs/a"})", "points to nothing");
  expect_refused(R"({"type": "text"})", "unknown type");
  expect_refused(R"({"items": [true]})", "should be an object");
  expect_refused(R"({"maxItems": -1})", "maxItems");
  for (const auto& bad : std::vector<std::pair<std::string, std::string>>{{"(?=a)", "lookaround"},
                                                                          {"(a)\\1", "\\1"},
                                                                          {"\\bx", "\\b"},
                                                                          {"(?i)a", "flag"},
                                                                          {"a^", "anchor"},
                                                                          {"(a", "unmatched ("},
                                                                          {"a)", "unmatched )"},
                                                                          {"[a", "unfinished"},
                                                                          {"[z-a]", "range"},
                                                                          {"a**", "repeat"},
                                                                          {"a{2,1}", "count"},
                                                                          {"\xFF", "UTF-8"},
                                                                          {"", "only the empty text"}}) {
    EXPECT_THAT([&] { return formats.regex(bad.first); }, fails_with(bad.second));
  }
  EXPECT_THAT([&] { rig.llm.generate("a", {.stop = {"}"}, .format = formats.regex("a")}); },
              fails_with("stop strings"));
  const format_compiler others(rig.llm.vocabulary(), 400, {});
  EXPECT_THAT([&] { rig.llm.generate("a", {.format = others.regex("a")}); }, fails_with("vocabulary of 400"));
}

TEST_F(Formats, WhatIsEmptyOrTooCostlyIsRefused) {
  expect_refused(R"({"$ref": "#"})", "no text");
  expect_refused(R"({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})", "no text");
  expect_refused(R"({"type": "integer", "minimum": 0.2, "maximum": 0.8})", "no text");
  expect_refused(std::string(100, '[') + std::string(100, ']'), "nests deeper");
  expect_refused(R"({"const": ")" + std::string(200000, 'a') + "\"}", "too large");
  EXPECT_THAT([&] { return formats.regex("((a?){9999}){9999}"); }, fails_with("the format is too"));
  EXPECT_THAT([&] { return formats.regex("a{100001}"); }, fails_with("count above"));
  EXPECT_THAT([&] { return formats.regex(std::string(100, '(')); }, fails_with("nests deeper"));
}

TEST_F(Formats, OneThatGrowsTooCostlyOnTheWayFailsAlone) {
  request_handle other = rig.llm.submit("a", {.max_tokens = 50, .ignore_eos = true});
  const auto format = formats.regex("#{5}((a?){9999}){9999}");
  EXPECT_THAT([&] { rig.llm.generate("a", {.format = format}); }, fails_with("the format is too"));
  EXPECT_EQ(other.get().token_ids.size(), 50);
}

}  // namespace format_test
