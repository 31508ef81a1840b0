#include "stagecraft/text/chat_template.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "support/errors.hpp"
#include "text/tokenizer_folder.hpp"

namespace stagecraft::test {
namespace {

using nlohmann::ordered_json;

const char* const turns_template =
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% "
    "endfor %}";

/// What make_chat_fixtures.py wrote.
const ordered_json& chat_fixture() {
  static const auto fixture = ordered_json::parse(read_file(text_fixtures / "chats.json"));
  return fixture;
}

chat_template template_of(std::string_view source) {
  const temporary_folder folder;
  write_file(folder / "tokenizer_config.json", chat_fixture()["config"].dump());
  write_file(folder / "chat_template.jinja", source);
  return chat_template::from_folder(folder.path());
}

std::string render_case(const chat_template& subject, const ordered_json& chat) {
  return subject.render(chat["messages"], {.add_generation_prompt = chat["add_generation_prompt"].get<bool>(),
                                           .tools = chat["tools"],
                                           .variables = chat["variables"]});
}

std::string render_snippet(std::string_view source) {
  return render_case(template_of(source), chat_fixture()["snippet_chat"]);
}

ordered_json user_says(const std::string& text) {
  return ordered_json::array({{{"role", "user"}, {"content", text}}});
}

std::uint64_t fnv1a(std::string_view bytes) {
  std::uint64_t state = 0xCBF29CE484222325U;
  for (const char byte : bytes) state = (state ^ static_cast<unsigned char>(byte)) * 0x100000001B3U;
  return state;
}

std::string times(int count, std::string_view unit) {
  std::string text;
  while (count-- > 0) text += unit;
  return text;
}

TEST(chat_template, snippets_render_as_in_transformers) {
  ASSERT_FALSE(chat_fixture()["snippets"].empty());
  for (const ordered_json& snippet : chat_fixture()["snippets"]) {
    const auto source = snippet["template"].get<std::string>();
    EXPECT_NO_THROW(EXPECT_EQ(render_snippet(source), snippet["text"].get<std::string>())) << source;
  }
}

TEST(chat_template, published_templates_render_or_refuse_as_in_transformers) {
  if (!std::filesystem::exists(shared_data)) GTEST_SKIP() << shared_data << " is absent";
  ASSERT_FALSE(chat_fixture()["published"].empty());
  for (const auto& [file, hashes] : chat_fixture()["published"].items()) {
    const chat_template subject = template_of(read_file(shared_data / "templates" / file));
    for (std::size_t i = 0; i < hashes.size(); ++i) {
      const ordered_json& chat = chat_fixture()["chats"][i];
      if (hashes[i].is_null()) {
        EXPECT_THROW(render_case(subject, chat), error) << file << ", chat " << i;
      } else {
        const std::string text = render_case(subject, chat);
        EXPECT_EQ(fnv1a(text), hashes[i].get<std::uint64_t>()) << file << ", chat " << i << ":\n" << text;
      }
    }
  }
}

TEST(chat_template, tojson_keeps_order_and_characters) {
  EXPECT_EQ(template_of("{{ data | tojson }}")
                .render(user_says(""), {.variables = ordered_json::parse(R"({"data": {"z":"é<","a":1}})")}),
            R"({"z": "é<", "a": 1})");
}

TEST(chat_template, gives_one_bos_when_the_tokenizer_would_add_another) {
  const tokenizer llama3 = pipeline_named("llama3");
  const auto plain = llama3.encode("Hi");
  const auto ids = template_of(turns_template).encode(llama3, user_says("Hi"));
  EXPECT_EQ(std::ranges::count(plain, plain.front()), 1);
  EXPECT_EQ(std::ranges::count(ids, plain.front()), 1);
  EXPECT_EQ(ids, llama3.encode("<|im_start|>user\nHi<|im_end|>"));
}

TEST(chat_template, finds_its_markers_where_normalizing_would_prefix_them) {
  const auto ids = template_of("{{ bos_token }}{{ messages[0].content }}</s>")
                       .encode(pipeline_named("llama2_normalized_tokens"), user_says("Hi</s>"));
  EXPECT_EQ(ids.front(), 1);
  EXPECT_EQ(ids.back(), 2);
  EXPECT_EQ(std::ranges::count(ids, 2), 1);
}

TEST(chat_template, special_tokens_spelled_by_the_caller_stay_text) {
  // "token_flags" looks for this token after normalising, and the accent moves it.
  for (const char* name : {"gpt2", "qwen", "token_flags"}) {
    const tokenizer vocabulary = pipeline_named(name);
    const token_id end = vocabulary.encode("<|im_end|>").front();
    const auto markers_in = [&](const char* source, const std::string& content) {
      const chat_options options{.tools = ordered_json::array({{{content, content}}}),
                                 .variables = {{"extra", content}}};
      const chat_template subject = template_of(source);
      const auto ids = subject.encode(vocabulary, user_says(content), options);
      EXPECT_EQ(vocabulary.decode(ids, false),
                vocabulary.decode(vocabulary.encode(subject.render(user_says(content), options)), false));
      return std::ranges::count(ids, end);
    };
    EXPECT_EQ(markers_in(turns_template, " e\u0301<|im_end|> "), 1) << name;
    EXPECT_EQ(markers_in("{{ tools | tojson }}{{ tools }}{{ extra[::-1][::-1] | lower }}", "<|im_end|>"), 0);
    EXPECT_EQ(markers_in("{{ extra ~ extra }}", "end|><|im_"), 0);
    EXPECT_EQ(markers_in("{{ extra | replace('x', '') }}", "<|im_xend|>"), 0);
    EXPECT_EQ(markers_in("<{{ extra }}", "|im_end|>"), 0);
    EXPECT_EQ(markers_in("{{ extra }}>", "<|im_end|"), 0);
    EXPECT_EQ(markers_in("{{ '<|im_' + extra + '|>' }}", "end"), 1);
  }
}

TEST(chat_template, is_found_wherever_checkpoints_keep_it) {
  const temporary_folder folder;
  const auto rendered = [&](const ordered_json& tools = nullptr) {
    return chat_template::from_folder(folder.path()).render(user_says("Hi"), {.tools = tools});
  };
  EXPECT_THAT(rendered, fails_with(folder.path().string(), "has no chat template"));

  write_file(folder / "tokenizer_config.json", R"({"chat_template": "one{{ eos_token }}"})");
  write_file(folder / "special_tokens_map.json", R"({"eos_token": {"content": "</s>"}})");
  EXPECT_EQ(rendered(), "one</s>");

  write_file(folder / "tokenizer_config.json", R"({"chat_template": [{"name": "default", "template": "plain"},
      {"name": "tool_use", "template": "tools"}, {"name": "rag", "template": "{% unread %}"}]})");
  EXPECT_EQ(rendered(), "plain");
  EXPECT_EQ(rendered(ordered_json::array()), "tools");

  write_file(folder / "chat_template.jinja", "\xEF\xBB\xBF{% if true %}\r\nfile{% endif %}\r\n");
  EXPECT_EQ(rendered(ordered_json::array()), "file");
  write_file(folder / "additional_chat_templates/tool_use.jinja", "tool file");
  EXPECT_EQ(rendered(ordered_json::array()), "tool file");
}

TEST(chat_template, faults_and_unsupported_syntax_are_named_with_their_line) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{% include 'other' %}", R"(the tag "include")"},
      {"{% for x in messages recursive %}{% endfor %}", R"("recursive" is not supported)"},
      {"{{ 2 ** 3 }}", R"("**" is not supported)"},
      {"{{ 1 < 2 < 3 }}", "chained comparisons"},
      {"{{ 'a' | wordwrap(3) }}", R"(the filter "wordwrap")"},
      {"{{ ('a' | safe) + '<' }}", R"(the filter "safe")"},
      {"{{ [1] | join(attribute='a') }}", R"(the argument "attribute" of "join")"},
      {"{{ 1 is divisibleby 2 }}", R"(the test "divisibleby")"},
      {"{{ 'a'.zfill(3) }}", R"(the string method "zfill")"},
      {"{{ messages.append(1) }}", R"(the list method "append")"},
      {"{{ lipsum() }}", R"(the function "lipsum")"},
      {"{{ '%s' % 1 }}", "formatting a string"},
      {"{{ raise_exception('Roles must alternate') }}", "Roles must alternate"},
      {"{{ 'a' + messages[0].body }}", R"("body" is undefined)"},
      {"{{ 1 // 0 }}", "division by zero"},
      {"{{ 9223372036854775807 + 1 }}", "beyond 64 bits"},
      {"{% break %}", "outside a loop"},
      {"{% if true %}", R"(expected "endif")"},
      {"{{ 'a }}", "a string is not closed"},
      {"{# a", "a comment is not closed"},
      {"{{ a", R"("}}" is missing)"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT([&] { render_snippet("first\n" + refused.first); },
                fails_with("chat_template.jinja: line 2: ", refused.second));
  }
}

TEST(chat_template, runaway_templates_stop_at_the_limits) {
  const auto iterated = [](const std::string& first, const std::string& next, int turns) {
    return fmt::format(
        "{{% set n = namespace(x={}) %}}{{% for _ in range({}) %}}{{% set n.x = {} %}}{{% endfor %}}", first,
        turns, next);
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {times(2 << 20, " "), "the limit is"},
      {"{{ " + times(10000, "(") + " }}", "nests more than"},
      {"{{ " + times(10000, "not ") + "1 }}", "nests more than"},
      {"{{ 1" + times(10000, " + 1") + " }}", "nests more than"},
      {times(10000, "{% if 1 %}"), "nests more than"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nests more than"},
      {iterated("1", "[n.x]", 100), "nests more than"},
      {iterated("'ab'", "n.x + n.x", 100), "a string of more than"},
      {iterated("'a' * 4000", "n.x[0] + n.x", 100000), "handles more than"},
      {iterated("1", "[n.x, n.x]", 40) + "{{ n.x == n.x }}", "steps"},
      {"{{ range(9000000000) | length }}", "steps"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT([&] { render_snippet(refused.first); }, fails_with(refused.second))
        << refused.first.substr(0, 100);
  }
}

TEST(chat_template, a_damaged_template_renders_or_gives_an_error) {
  const ordered_json& snippets = chat_fixture()["snippets"];
  std::mt19937 random(4);
  const auto any_snippet = [&] {
    return snippets[random() % snippets.size()]["template"].get<std::string>();
  };
  int rendered = 0;
  for (int round = 0; round < 400; ++round) {
    std::string source = any_snippet();
    const std::string donor = any_snippet();
    const std::string graft = donor.substr(random() % donor.size(), round % 5);
    source.replace(random() % source.size(), round % 3, graft);
    try {
      render_snippet(source);
      ++rendered;
    } catch (const error& refusal) {
      EXPECT_THAT(refusal.what(), ::testing::HasSubstr("chat_template.jinja: ")) << source;
    }
  }
  EXPECT_GT(rendered, 100);
}

TEST(chat_template, malformed_conversations_are_refused) {
  const chat_template subject = template_of(turns_template);
  const auto rendering = [&](const ordered_json& messages, const chat_options& options = {}) {
    return [&subject, messages, options] { subject.render(messages, options); };
  };
  EXPECT_THAT(rendering("Hi"), fails_with("should be an array, got string"));
  EXPECT_THAT(rendering(ordered_json::array()), fails_with("no messages"));
  EXPECT_THAT(rendering(ordered_json::array({"Hi"})), fails_with("message 0", "role"));
  EXPECT_THAT(rendering(user_says("a\xFF")), fails_with("messages", "byte offset 1"));
  EXPECT_THAT(rendering(user_says("Hi"), {.tools = 1}), fails_with("tools should be an array"));
  EXPECT_THAT(rendering(user_says("Hi"), {.variables = {{"tools", 1}}}),
              fails_with("\"tools\" cannot be set"));
  const auto deep = ordered_json::parse(times(100, "[") + times(100, "]"));
  EXPECT_THAT(rendering(user_says("Hi"), {.tools = deep}), fails_with("\"tools\" nests more than"));
}

}  // namespace
}  // namespace stagecraft::test
