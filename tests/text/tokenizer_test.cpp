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

auto loading(const tokenizer_folder& folder) {
  return [&folder] { tokenizer::from_folder(folder.path()); };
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
    id_list marked = ids[8];
    marked.insert(marked.end(), ids[9].begin(), ids[9].end());
    EXPECT_EQ(subject.decode(marked), expected["decoded"].get<std::string>());
    EXPECT_EQ(subject.decode(marked, false), expected["decoded_with_special"].get<std::string>());
  }
}

TEST(tokenizer, starcoder_matches_the_public_cases) {
  if (!std::filesystem::exists(shared_data)) GTEST_SKIP() << shared_data << " is absent";
  expect_public_cases(tokenizer::from_folder(shared_data / "tokenizers/starcoder"), "refact");
}

TEST(tokenizer, qwen2_matches_the_public_cases) {
  if (!std::filesystem::exists(shared_data)) GTEST_SKIP() << shared_data << " is absent";
  json file = tokenizer_fixture()["base"];
  for (const json& pipeline : tokenizer_fixture()["pipelines"]) {
    if (pipeline["name"] == "qwen") file.merge_patch(pipeline["patch"]);
  }
  file["model"]["vocab"] = json::parse(read_file(shared_data / "tokenizers/qwen2/vocab.json"));
  json& merges = file["model"]["merges"] = json::array();
  std::istringstream lines(read_file(shared_data / "tokenizers/qwen2/merges.txt"));
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("#version")) merges.push_back(line);
  }
  const tokenizer_folder folder;
  folder.write("tokenizer.json", file.dump());
  expect_public_cases(tokenizer::from_folder(folder.path()), "qwen2");
}

TEST(tokenizer, decodes_stray_bytes_and_unknown_ids_as_transformers_does) {
  const tokenizer subject = pipeline_named("gpt2");
  for (const json& noise : tokenizer_fixture()["noise"]) {
    EXPECT_EQ(subject.decode(noise["ids"].get<id_list>()), noise["text"].get<std::string>());
  }
  EXPECT_EQ(subject.decode(id_list{-1, static_cast<token_id>(subject.size()), INT32_MAX}), "");
}

TEST(tokenizer, any_text_survives_a_round_trip) {
  std::mt19937 random(1);
  for (const char* name : {"gpt2", "smollm2", "llama3"}) {
    const tokenizer subject = pipeline_named(name);
    for (int round = 0; round < 300; ++round) {
      const std::string text = random_text(random);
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

TEST(tokenizer, long_runs_take_near_linear_time_on_a_small_stack) {
  const tokenizer subject = pipeline_named("qwen");
  const auto seconds_for = [&](std::string_view unit, int copies) {
    std::string text;
    for (int copy = 0; copy < copies; ++copy) text += unit;
    const std::clock_t start = std::clock();
    on_small_stack([&] { EXPECT_EQ(subject.decode(subject.encode(text)).size(), text.size()); });
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  };
  // Sixteen times the text would take 256 times as long if the work were quadratic.
  for (const char* unit : {"Z", "\n", " ", "7", "<|im_", "\u0307\u0323"}) {
    EXPECT_LT(seconds_for(unit, 131072), 80 * seconds_for(unit, 8192) + 0.05) << unit;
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
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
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
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", R"(pre-tokenizer "Metaspace")"},
      {R"({"pre_tokenizer": null})", R"(without the "ByteLevel")"},
      {R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "ByteLevel"}, {"type": "Digits"}]}})",
       R"("Digits" after "ByteLevel")"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", R"(post-processor "RobertaProcessing")"},
      {R"({"decoder": {"type": "WordPiece"}})", R"(decoder "WordPiece")"},
      {R"({"added_tokens": [{"id": 1}]})", R"("content" is missing)"},
      {split("a", "MergedWithNext"), "MergedWithNext"},
      {split("(a"), "does not compile"},
      {split(R"(\h+)"), R"("\h" in the pattern)"},
      {split(R"(\p{Han})"), R"("\p{Han}" in the pattern)"},
      {split("[a[b]]"), R"("[b" in the pattern)"},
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
  EXPECT_THAT(loading(folder), fails_with("tokenizer.json", "No such file"));
}

TEST(text_stream, holds_back_a_character_until_it_is_whole) {
  const tokenizer bytes =
      tokenizer::from_folder(tokenizer_folder(json::parse(R"({"model": {"merges": []}})")).path());
  const id_list ids = bytes.encode("\U0001F60A");
  ASSERT_EQ(ids.size(), 4U);
  text_stream stream(bytes);
  for (std::size_t i = 0; i < 3; ++i) EXPECT_EQ(stream.push(ids[i]), "");
  EXPECT_EQ(stream.push(ids[3]), "\U0001F60A");

  for (std::size_t i = 0; i < 2; ++i) EXPECT_EQ(stream.push(ids[i]), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
  EXPECT_EQ(stream.finish(), "");
}

TEST(text_stream, chunks_are_whole_and_join_to_the_decoded_text) {
  const tokenizer subject = pipeline_named("gpt2");
  std::mt19937 random(3);
  for (int round = 0; round < 1000; ++round) {
    id_list ids(random() % 16);
    text_stream stream(subject);
    std::string joined;
    for (token_id& id : ids) {
      id = static_cast<token_id>(random() % (round % 2 == 0 ? 256 : subject.size() + 10));
      const std::string chunk = stream.push(id);
      ASSERT_TRUE(is_utf8(chunk));
      joined += chunk;
    }
    joined += stream.finish();
    ASSERT_TRUE(is_utf8(joined));
    ASSERT_EQ(joined, subject.decode(ids));
  }
}

}  // namespace
}  // namespace stagecraft::test
