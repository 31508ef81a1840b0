#include "stagecraft/text/tokenizer.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <ctime>
#include <filesystem>
#include <functional>
#include <future>
#include <iterator>
#include <random>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/text/text_stream.hpp"
#include "support/errors.hpp"
#include "text/tokenizer_folder.hpp"

namespace stagecraft::test {
namespace {

using nlohmann::json;
using id_list = std::vector<token_id>;

auto loading(const temporary_folder& folder) {
  return [&folder] { tokenizer::from_folder(folder.path()); };
}

id_list joined(id_list first, const id_list& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// The fixture's SentencePiece model, with the fields that `tail` overrides.
tokenizer sentencepiece_with(const std::string& tail = "", std::string_view config = "{}") {
  const temporary_folder folder;
  write_file(folder / "tokenizer.model", read_file(text_fixtures / "tokenizer.model") + tail);
  write_file(folder / "tokenizer_config.json", config);
  return tokenizer::from_folder(folder.path());
}

void write_vocab_and_merges(const temporary_folder& folder, std::string merges, const char* line_end) {
  const json& model = tokenizer_fixture()["base"]["model"];
  write_file(folder / "vocab.json", model["vocab"].dump());
  for (const json& pair : model["merges"])
    merges += fmt::format("{} {}{}", pair[0].get<std::string>(), pair[1].get<std::string>(), line_end);
  write_file(folder / "merges.txt", merges);
}

/// nlohmann/json's own check, which shares no code with ours.
bool is_utf8(const std::string& text) {
  const auto dump = [&](json::error_handler_t handler) { return json(text).dump(-1, ' ', false, handler); };
  return dump(json::error_handler_t::ignore) == dump(json::error_handler_t::replace);
}

std::string random_text(std::mt19937& random) {
  const json& texts = tokenizer_fixture()["texts"];
  std::string text;
  for (auto pieces = random() % 12; pieces > 0; --pieces) {
    const auto code = static_cast<char32_t>(random() % (0x110000U >> (random() % 16)));
    if (code < 0xD800 || code > 0xDFFF) detail::utf8::append(text, code);
    if (random() % 4 == 0) text += texts[random() % texts.size()].get<std::string>();
  }
  return text;
}

void expect_public_cases(const tokenizer& subject, const std::string& set) {
  const auto stem = (shared_data / "tokenizer-cases" / ("ggml-vocab-" + set + ".gguf")).string();
  const std::string texts = read_file(stem + ".inp");
  const std::string separator = "\n__ggml_vocab_test__\n";
  std::istringstream lines(read_file(stem + ".out"));
  std::size_t begin = 0;
  int count = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    const std::string text = texts.substr(begin, texts.find(separator, begin) - begin);
    begin += text.size() + separator.size();
    std::istringstream numbers(line);
    EXPECT_EQ(subject.encode(text, false), id_list(std::istream_iterator<token_id>(numbers), {})) << text;
  }
  EXPECT_EQ(count, 46);
}

void on_small_stack(std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  ASSERT_EQ(pthread_attr_setstacksize(&attributes, std::size_t{128} * 1024), 0);
  const auto run = [](void* function) -> void* {
    EXPECT_NO_THROW((*static_cast<std::function<void()>*>(function))());
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &work), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

TEST(tokenizer, every_pipeline_matches_transformers) {
  const json& texts = tokenizer_fixture()["texts"];
  ASSERT_FALSE(tokenizer_fixture()["pipelines"].empty());
  for (const json& expected : tokenizer_fixture()["pipelines"]) {
    SCOPED_TRACE(expected["name"].get<std::string>());
    const tokenizer subject = pipeline_named(expected["name"].get<std::string>());
    const auto ids = expected["ids"].get<std::vector<id_list>>();
    EXPECT_EQ(subject.size(), expected["size"].get<std::size_t>());
    for (std::size_t i = 0; i < texts.size(); ++i) {
      EXPECT_EQ(subject.encode(texts[i].get<std::string>()), ids[i]) << texts[i];
    }
    EXPECT_EQ(subject.encode(texts[2].get<std::string>(), false), expected["bare_ids"].get<id_list>());
    const id_list marked = joined(ids[8], ids[9]);
    EXPECT_EQ(subject.decode(marked), expected["decoded"].get<std::string>());
    EXPECT_EQ(subject.decode(marked, false), expected["decoded_with_special"].get<std::string>());
  }
}

TEST(tokenizer, published_vocabularies_match_the_public_cases) {
  if (!std::filesystem::exists(shared_data)) GTEST_SKIP() << shared_data << " is absent";
  const std::vector<std::pair<std::string, std::string>> sets = {
      {"starcoder", "refact"}, {"qwen2", "qwen2"}, {"llama-2", "llama-spm"}, {"llama-2", "phi-3"}};
  for (const auto& [folder, set] : sets) {
    SCOPED_TRACE(set);
    expect_public_cases(tokenizer::from_folder(shared_data / "tokenizers" / folder), set);
  }
}

TEST(tokenizer, a_published_sentencepiece_model_matches_the_public_cases) {
  if (!std::filesystem::exists(shared_data)) GTEST_SKIP() << shared_data << " is absent";
  const temporary_folder folder;
  for (const char* name : {"tokenizer.model", "tokenizer_config.json"})
    std::filesystem::copy(shared_data / "tokenizers/llama-2" / name, folder / name);
  const tokenizer subject = tokenizer::from_folder(folder.path());
  expect_public_cases(subject, "llama-spm");
  EXPECT_EQ(subject.encode("<s>Hi</s> a"), (id_list{1, 1, 18567, 2, 263}));  // As transformers gives.
}

TEST(tokenizer, sentencepiece_models_match_sentencepiece) {
  const json& texts = tokenizer_fixture()["texts"];
  ASSERT_EQ(tokenizer_fixture()["sentencepiece"].size(), 4U);
  for (const json& expected : tokenizer_fixture()["sentencepiece"]) {
    const auto tail = expected["tail"].get<std::vector<char>>();
    const tokenizer subject =
        sentencepiece_with({tail.begin(), tail.end()}, R"({"split_special_tokens": true})");
    const auto ids = expected["ids"].get<std::vector<id_list>>();
    for (std::size_t i = 0; i < texts.size(); ++i) {
      EXPECT_EQ(subject.encode(texts[i].get<std::string>()), ids[i]) << texts[i] << expected["tail"];
    }
    EXPECT_EQ(subject.decode(joined(ids[2], ids[6])), expected["decoded"].get<std::string>());
  }
}

TEST(tokenizer, the_config_of_a_sentencepiece_model_places_bos_and_the_prefix) {
  const id_list prefixed = sentencepiece_with().encode("the");
  const id_list bare = sentencepiece_with({'\x1A', 2, '\x18', 0}).encode("the");  // No add_dummy_prefix.
  ASSERT_NE(prefixed, bare);
  EXPECT_EQ(sentencepiece_with().encode("the</s>the"), joined(joined(prefixed, {2}), prefixed));
  const tokenizer subject =
      sentencepiece_with("", R"({"legacy": false, "add_bos_token": true, "bos_token": "<s>"})");
  EXPECT_EQ(subject.encode("the</s>the"), joined(joined({1}, prefixed), joined({2}, bare)));
  EXPECT_EQ(subject.decode(subject.encode("the</s>the")), "thethe");
}

TEST(tokenizer, unsupported_and_damaged_sentencepiece_models_are_refused) {
  const auto with = [](const std::string& tail) { return [tail] { sentencepiece_with(tail); }; };
  EXPECT_THAT(with({'\x12', 2, '\x18', 1}), fails_with("tokenizer.model", "Unigram"));
  EXPECT_THAT(with({'\x12', 3, '\xC0', 1, 1}), fails_with("treat_whitespace_as_suffix"));
  EXPECT_THAT(with({'\x1A', 3, '\x12', 1, 'x'}), fails_with("precompiled_charsmap"));
  EXPECT_THAT(with({'\x1A', 2, '\x28', 0}), fails_with("escape_whitespaces"));
  EXPECT_THAT(with({'\x0A', 3, '\x0A', 1, '\xFF'}), fails_with("not valid UTF-8"));
  EXPECT_THAT(with({'\x0A', 3, '\x0A', 1, 'e'}), fails_with(R"(lists "e" twice)"));
  EXPECT_THAT(with({'\x0A', 0}), fails_with("has 0 bytes"));

  const temporary_folder folder;
  const std::string whole = read_file(text_fixtures / "tokenizer.model");
  for (std::size_t size = 0; size < whole.size(); size += 37) {
    write_file(folder / "tokenizer.model", whole.substr(0, size));
    EXPECT_THAT(loading(folder), fails_with("tokenizer.model", "cut short")) << size;
  }
}

TEST(tokenizer, vocab_and_merges_match_transformers_however_they_were_saved) {
  const json& texts = tokenizer_fixture()["texts"];
  ASSERT_FALSE(tokenizer_fixture()["split_files"].empty());
  for (const json& expected : tokenizer_fixture()["split_files"]) {
    SCOPED_TRACE(expected["files"].dump());
    const auto ids = expected["ids"].get<std::vector<id_list>>();
    for (const auto& [start, line_end] :
         {std::pair("", "\n"), std::pair("\xEF\xBB\xBF#version: 0.2\r\n", " \r\n")}) {
      const temporary_folder folder;
      write_vocab_and_merges(folder, start, line_end);
      for (const auto& [name, content] : expected["files"].items()) write_file(folder / name, content.dump());
      const tokenizer subject = tokenizer::from_folder(folder.path());
      for (std::size_t i = 0; i < texts.size(); ++i)
        EXPECT_EQ(subject.encode(texts[i].get<std::string>()), ids[i]) << texts[i];
      EXPECT_EQ(subject.size(), expected["size"].get<std::size_t>());
      EXPECT_EQ(subject.decode(joined(ids[8], ids[9])), expected["decoded"].get<std::string>());
    }
  }
}

TEST(tokenizer, faults_of_vocab_and_merges_are_named) {
  const temporary_folder folder;
  write_vocab_and_merges(folder, "", "\n");
  const auto expect_refused = [&](const char* file, const char* contents, const char* cause) {
    write_file(folder / file, contents);
    EXPECT_THAT(loading(folder), fails_with(file, cause));
  };
  expect_refused("tokenizer_config.json", R"({"tokenizer_class": "CLIPTokenizer"})", "CLIPTokenizer");
  write_file(folder / "tokenizer_config.json", R"({"tokenizer_class": "GPT2Tokenizer"})");
  expect_refused("merges.txt", "t h\n\nabc\n", "line 3");
  expect_refused("merges.txt", "q q\n", R"(needs "qq")");
  expect_refused("merges.txt", "", "no merges");
  expect_refused("vocab.json", R"({"a": "b"})", R"(the id of "a")");
  expect_refused("vocab.json", "[]", "got array");
  expect_refused("added_tokens.json", R"({"<a>": -1})", "<a>");
}

TEST(tokenizer, decodes_stray_bytes_and_unknown_ids_as_the_references_do) {
  for (const auto& [name, cases] : {std::pair("gpt2", "noise"), std::pair("llama2", "piece_noise")}) {
    const tokenizer subject = pipeline_named(name);
    ASSERT_FALSE(tokenizer_fixture()[cases].empty());
    for (const json& noise : tokenizer_fixture()[cases]) {
      EXPECT_EQ(subject.decode(noise["ids"].get<id_list>()), noise["text"].get<std::string>());
    }
    EXPECT_EQ(subject.decode(id_list{-1, static_cast<token_id>(subject.size()), INT32_MAX}), "");
  }
}

// Each merge undoes the one before it, so the last letter decides every token, across many windows.
TEST(tokenizer, a_long_word_can_depend_on_its_far_end) {
  json model = {{"vocab", json::object()}, {"merges", json::array()}};
  std::vector<std::string> letters(1001);
  for (std::size_t i = 0; i < letters.size(); ++i) {
    detail::utf8::append(letters[i], static_cast<char32_t>(0x4E00 + i));
    model["vocab"][letters[i]] = i;
  }
  for (std::size_t i = letters.size() - 1; i-- > 0;) {
    model["vocab"][letters[i] + letters[i + 1]] = 2000 + i;
    model["merges"].push_back(letters[i] + " " + letters[i + 1]);
  }
  const temporary_folder folder;
  write_file(folder / "tokenizer.json", json{{"model", model}, {"decoder", {{"type", "Fuse"}}}}.dump());
  id_list expected = {0};
  for (token_id i = 1; i < 1000; i += 2) expected.push_back(2000 + i);
  EXPECT_EQ(tokenizer::from_folder(folder.path()).encode(fmt::format("{}", fmt::join(letters, ""))),
            expected);
}

TEST(tokenizer, any_text_survives_a_round_trip) {
  std::mt19937 random(1);
  for (const char* name : {"gpt2", "smollm2", "llama3", "bloom", "falcon", "gemma"}) {
    const tokenizer subject = pipeline_named(name);
    for (int round = 0; round < 300; ++round) {
      const std::string text = random_text(random);
      if (text.find("\u2581") != std::string::npos && name == std::string_view("gemma"))
        continue;  // A space.
      ASSERT_EQ(subject.decode(subject.encode(text, false), false), text) << name;
    }
  }
}

TEST(tokenizer, threads_share_one_tokenizer) {
  const tokenizer subject = pipeline_named("qwen");
  const auto encode_many = [&] {
    std::mt19937 random(2);
    std::vector<id_list> results(200);
    for (id_list& ids : results) ids = subject.encode(random_text(random));
    return results;
  };
  const auto alone = encode_many();
  auto other = std::async(std::launch::async, encode_many);
  EXPECT_EQ(encode_many(), alone);
  EXPECT_EQ(other.get(), alone);
}

TEST(tokenizer, long_runs_give_the_reference_ids_on_a_small_stack) {
  ASSERT_FALSE(tokenizer_fixture()["long_runs"].empty());
  for (const json& expected : tokenizer_fixture()["long_runs"]) {
    const tokenizer subject = pipeline_named(expected["name"].get<std::string>());
    std::string text;
    for (int copy = 0; copy < 131072; ++copy) text += expected["unit"].get<std::string>();
    id_list ids;
    for (const json& run : expected["runs"])
      ids.insert(ids.end(), run[1].get<std::size_t>(), run[0].get<token_id>());
    on_small_stack([&] { EXPECT_TRUE(subject.encode(text) == ids) << expected["name"] << expected["unit"]; });
  }
}

TEST(tokenizer, long_runs_take_near_linear_time) {
  for (const char* name : {"qwen", "llama2"}) {
    const tokenizer subject = pipeline_named(name);
    const auto seconds_for = [&](std::string_view unit, int copies) {
      std::string text;
      for (int copy = 0; copy < copies; ++copy) text += unit;
      const std::clock_t start = std::clock();
      on_small_stack([&] { EXPECT_EQ(subject.decode(subject.encode(text)).size(), text.size()); });
      return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    };
    // Sixteen times the text would take 256 times as long if the work were quadratic.
    for (const char* unit : {"Z", "\n", " ", "7", "<|im_", "\u0307\u0323"}) {
      EXPECT_LT(seconds_for(unit, 131072), 80 * seconds_for(unit, 8192) + 0.05) << name << unit;
    }
  }
}

TEST(tokenizer, invalid_utf8_is_refused_with_its_offset) {
  const tokenizer subject = pipeline_named("gpt2");
  for (const char* bytes :
       {"\x80", "\xC0\xAF", "\xE0\x80\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xF0\x9F"}) {
    EXPECT_THAT([&] { subject.encode(std::string("aé") + bytes); },
                fails_with("not valid UTF-8 at byte offset 3"));
  }
}

TEST(tokenizer, reads_files_with_a_byte_order_mark_and_crlf) {
  const tokenizer_folder folder;
  std::string saved = "\xEF\xBB\xBF";
  for (const char byte : read_file(folder / "tokenizer.json"))
    saved += byte == '\n' ? "\r\n" : std::string(1, byte);
  folder.write("tokenizer.json", saved);
  folder.write("tokenizer_config.json", "\xEF\xBB\xBF{\r\n\"split_special_tokens\": true\r\n}\r\n");
  EXPECT_EQ(tokenizer::from_folder(folder.path()).encode("the<s>"),
            pipeline_named("configured_split").encode("the<s>"));
}

TEST(tokenizer, unsupported_and_malformed_settings_are_refused_by_name) {
  const auto split = [](const char* pattern, const char* behavior = "Isolated") {
    return json{
        {"pre_tokenizer", {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", behavior}}}}
        .dump();
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", R"(model "Unigram")"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"ignore_merges": "yes"}})", R"("ignore_merges" should be of type boolean, got string)"},
      {R"({"model": null})", R"("model" is missing)"},
      {R"({"model": {"vocab": 3}})", R"("vocab" should be of type object)"},
      {R"({"model": {"vocab": {"a": -1}}})", R"(the id of "a")"},
      {R"({"model": {"vocab": {"a": 4000000000}}})", R"(the id of "a")"},
      {R"({"model": {"vocab": {"a": [1]}}})", R"(the id of "a")"},
      {R"({"model": {"vocab": {"a": 0}}})", "the id 0 twice"},
      {R"({"model": {"merges": ["t h", "abc"]}})", "merge 1 should be"},
      {R"({"model": {"merges": ["a b c"]}})", "merge 0 should be"},
      {R"({"model": {"merges": [["t", "h"], ["a"]]}})", "merge 1 should be"},
      {R"({"model": {"merges": [["a", 1]]}})", "merge 0 should be"},
      {R"({"model": {"merges": [["q", "q"]]}})", R"(merge 0 needs "qq")"},
      {R"({"normalizer": {"type": "Lowercase"}})", R"(normalizer "Lowercase")"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", R"(pre-tokenizer "Whitespace")"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": ""}})", "is empty"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "_", "prepend_scheme": "last"}})", "last"},
      {R"({"decoder": null})", "without a decoder"},
      {R"({"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0}})", R"("Strip" as the first)"},
      {R"({"decoder": {"type": "Strip", "content": " ", "start": 0, "stop": 1}})", R"(setting "stop")"},
      {R"({"decoder": {"type": "Replace", "pattern": {"Regex": "a"}, "content": ""}})",
       R"("String" pattern)"},
      {R"({"decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "ByteFallback"}]}})",
       R"("ByteFallback" after Fuse)"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", R"(post-processor "RobertaProcessing")"},
      {R"({"decoder": {"type": "WordPiece"}})", R"(decoder "WordPiece")"},
      {R"({"added_tokens": [{"id": 1}]})", R"("content" is missing)"},
      {split("a", "Doubled"), "Doubled"},
      {split("(a"), "does not compile"},
      {split(R"(\h+)"), R"("\h" in the pattern)"},
      {split(R"(\p{Han})"), R"("\p{Han}" in the pattern)"},
      {split("[a[^b]]"), R"("[^" in the pattern)"},
      {split("[[a]-c]"), R"("]-" in the pattern)"},
      {split("[[:alpha:]]"), R"("[:" in the pattern)"},
      {split("a{1,2}+"), R"("}+" in the pattern)"},
  };
  for (const auto& [patch, cause] : cases) {
    EXPECT_THAT(loading(tokenizer_folder(json::parse(patch))), fails_with("tokenizer.json: ", cause));
  }
}

TEST(tokenizer, damaged_files_are_named_with_the_cause) {
  const tokenizer_folder folder;
  const std::string whole = read_file(folder / "tokenizer.json");
  const auto expect_refused = [&](const char* file, const std::string& contents, const char* cause) {
    folder.write(file, contents);
    EXPECT_THAT(loading(folder), fails_with(file, cause));
  };
  expect_refused("tokenizer_config.json", "{", "not valid JSON");
  expect_refused("tokenizer_config.json", R"({"eos_token": 2})", "eos_token");
  expect_refused("tokenizer_config.json", R"({"fix_mistral_regex": true})", "fix_mistral_regex");
  for (std::size_t size = 0; size < whole.size(); size += 997) {
    expect_refused("tokenizer.json", whole.substr(0, size), "not valid JSON");
  }
  expect_refused("tokenizer.json", "[]", "got array");
  expect_refused("tokenizer.json", std::string(100000, '['), "nested more than");
  expect_refused("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "Git LFS");
  std::filesystem::remove(folder / "tokenizer.json");
  EXPECT_THAT(loading(folder), fails_with("no tokenizer.json, tokenizer.model or vocab.json"));
}

TEST(text_stream, holds_back_a_character_until_it_is_whole) {
  const tokenizer byte_level =
      tokenizer::from_folder(tokenizer_folder(json::parse(R"({"model": {"merges": []}})")).path());
  const tokenizer byte_fallback = pipeline_named("gemma");
  for (const tokenizer* subject : {&byte_level, &byte_fallback}) {
    const id_list ids = subject->encode("\U0001F60A", false);
    ASSERT_EQ(ids.size(), 4U);
    text_stream stream(*subject);
    for (std::size_t i = 0; i < 3; ++i) EXPECT_EQ(stream.push(ids[i]), "");
    EXPECT_EQ(stream.push(ids[3]), "\U0001F60A");

    for (std::size_t i = 0; i < 2; ++i) EXPECT_EQ(stream.push(ids[i]), "");
    EXPECT_EQ(stream.finish(), subject == &byte_level ? "\uFFFD" : "\uFFFD\uFFFD");
    EXPECT_EQ(stream.finish(), "");
  }
}

TEST(text_stream, a_continuation_keeps_its_leading_space) {
  for (const char* name : {"llama2", "mistral", "metaspace_old_spelling"}) {
    const tokenizer subject = pipeline_named(name);
    const id_list ids = subject.encode("the", false);
    EXPECT_EQ(subject.decode(ids), "the") << name;
    EXPECT_EQ(subject.decode_continuation(ids), " the") << name;
    EXPECT_THAT(text_stream(subject).push(ids[0]), testing::StartsWith(" ")) << name;
  }
}

TEST(text_stream, chunks_are_whole_and_join_to_what_follows_the_prompt) {
  std::mt19937 random(3);
  for (const char* name : {"gpt2", "llama2", "gemma", "metaspace_old_spelling"}) {
    const tokenizer subject = pipeline_named(name);
    const id_list prompt = subject.encode("the");
    for (int round = 0; round < 1000; ++round) {
      id_list ids(random() % 16);
      text_stream stream(subject);
      std::string text;
      for (token_id& id : ids) {
        id = static_cast<token_id>(random() % (round % 2 == 0 ? 256 : subject.size() + 10));
        const std::string chunk = stream.push(id);
        ASSERT_TRUE(is_utf8(chunk));
        text += chunk;
      }
      text += stream.finish();
      ASSERT_TRUE(is_utf8(text));
      ASSERT_EQ(text, subject.decode_continuation(ids)) << name;
      ASSERT_EQ("the" + text, subject.decode(joined(prompt, ids))) << name;
    }
  }
}

}  // namespace
}  // namespace stagecraft::test
