#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/config.hpp"
#include "stagecraft/checkpoint/safetensors.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/safetensors.hpp"

namespace checkpoint_test {

namespace fs = std::filesystem;
using namespace stagecraft;
using namespace stagecraft::test;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr const char* lfs_pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";

config parse(const std::string& json) { return config::from_text(json, "some.json"); }

/// Reads `value` from a config as a T.
template <class T>
auto reading(const std::string& value) {
  return [value] { return parse("{\"key\": " + value + "}").get<T>("key"); };
}

TEST(config, reads_what_transformers_wrote) {
  const auto llama = config::from_file(fixture_folder("llama") / "config.json");
  EXPECT_EQ(llama.size("hidden_size"), 96);
  EXPECT_EQ(llama.get<std::int64_t>("max_position_embeddings"), 512);
  EXPECT_EQ(llama.get<float>("rms_norm_eps"), 1e-5F);
  EXPECT_TRUE(llama.get<bool>("mlp_bias"));
  EXPECT_EQ(llama.get<std::string>("model_type"), "llama");
  EXPECT_THAT(llama.get<std::vector<std::string>>("architectures"), ElementsAre("LlamaForCausalLM"));
  EXPECT_EQ(llama.section("rope_parameters").get<double>("rope_theta"), 500.0);
}

TEST(config, null_counts_as_absent) {
  const auto settings = parse(R"({"null": null, "zero": 0})");
  EXPECT_TRUE(settings.has("zero"));
  EXPECT_EQ(settings.get("zero", 7), 0);
  for (const char* key : {"null", "absent"}) {
    EXPECT_FALSE(settings.has(key));
    EXPECT_EQ(settings.get(key, 7), 7);
    EXPECT_EQ(settings.get(key, "silu"), "silu");
    EXPECT_EQ(settings.size(key, 64), 64);
    EXPECT_TRUE(settings.section(key).empty());
    EXPECT_THAT(settings.token_ids(key), IsEmpty());
    EXPECT_THAT([&] { return settings.get<int>(key); }, fails_with("some.json", key, "missing"));
  }
}

TEST(config, a_wrong_type_is_an_error_even_with_a_fallback) {
  EXPECT_THAT(reading<int>("\"12\""), fails_with("some.json: key is \"12\"", "whole number"));
  EXPECT_THAT(reading<int>("true"), fails_with("key is true"));
  EXPECT_THAT(reading<int>("1.5"), fails_with("key is 1.5"));
  EXPECT_THAT(reading<bool>("1"), fails_with("key is 1", "true or false"));
  EXPECT_THAT(reading<double>("\"1e-5\""), fails_with("a number"));
  EXPECT_THAT(reading<std::string>("[]"), fails_with("a string"));
  EXPECT_THAT(reading<std::vector<std::string>>("\"a\""), fails_with("a list of strings"));
  EXPECT_THAT(reading<std::vector<std::string>>("[\"a\", 1]"), fails_with("a list of strings"));
  EXPECT_THAT([] { return parse(R"({"key": "x"})").get("key", 3); }, fails_with("key is \"x\""));
  EXPECT_THAT([] { return parse(R"({"key": 2})").section("key"); }, fails_with("an object"));
}

TEST(config, numbers_must_fit_their_type) {
  EXPECT_EQ(reading<int>("4096.0")(), 4096);
  EXPECT_EQ(reading<float>("10000")(), 10000.0F);
  EXPECT_EQ(reading<int>("-2147483648")(), INT32_MIN);
  EXPECT_EQ(reading<std::int64_t>("9223372036854775807")(), INT64_MAX);
  EXPECT_THAT(reading<int>("2147483648"), fails_with("key is 2147483648"));
  EXPECT_THAT(reading<std::int64_t>("9223372036854775808"), fails_with("key is 9223372036854775808"));
  EXPECT_THAT(reading<std::int64_t>("-9223372036854775809"), fails_with("whole number"));
  EXPECT_THAT(reading<float>("1e39"), fails_with("key is 1e+39"));
  EXPECT_THAT(reading<float>("1e-60"), fails_with("key is 1e-60"));
  EXPECT_THAT(reading<double>("1e999"), fails_with("some.json", "1e999"));
}

TEST(config, a_size_is_from_one_to_two_to_the_thirty) {
  const auto settings = parse(R"({"one": 1, "top": 1073741824, "over": 1073741825, "zero": 0, "minus": -4})");
  EXPECT_EQ(settings.size("one"), 1);
  EXPECT_EQ(settings.size("top"), 1073741824);
  for (const char* key : {"over", "zero", "minus"}) {
    EXPECT_THAT([&] { return settings.size(key, 8); }, fails_with(key, "from 1 to 1073741824"));
  }
}

TEST(config, token_ids_are_a_number_or_a_list) {
  const auto ids = [](const std::string& value) { return parse("{\"eos\":" + value + "}").token_ids("eos"); };
  EXPECT_THAT(ids("128001"), ElementsAre(128001));
  EXPECT_THAT(ids("[128001, 128009]"), ElementsAre(128001, 128009));
  EXPECT_THAT(ids("[]"), IsEmpty());
  for (const char* value : {"-1", "2147483648", "\"</s>\"", "[1, null]", "[[1]]", "{}"}) {
    EXPECT_THAT([&] { return ids(value); }, fails_with("eos is", "token id")) << value;
  }
}

TEST(config, a_section_outlives_its_parent_and_names_its_path) {
  const auto rope = parse(R"({"text": {"rope": {"factor": 8, "type": 3}}})").section("text").section("rope");
  EXPECT_EQ(rope.get<int>("factor"), 8);
  EXPECT_THAT([&] { return rope.get<std::string>("type"); }, fails_with("some.json: text.rope.type is 3"));
}

TEST(config, accepts_a_byte_order_mark_and_windows_line_ends) {
  EXPECT_EQ(parse("\xEF\xBB\xBF{\r\n  \"n\": 3\r\n}\r\n").size("n"), 3);
}

TEST(config, explains_text_that_is_not_json) {
  const auto parsing = [](const std::string& text) { return [text] { return parse(text); }; };
  EXPECT_THAT(parsing("{\n\"a\": -Infinity}"), fails_with("some.json: line 2 has Infinity", "finite"));
  EXPECT_THAT(parsing("{\"a\": [NaN]}"), fails_with("line 1 has NaN"));
  EXPECT_THAT(parsing("{\n\n\"a\": 1,}"), fails_with("some.json is not valid JSON", "line 3"));
  EXPECT_THAT(parsing({"\xFF\xFE{\0}\0", 6}), fails_with("UTF-8"));
  EXPECT_THAT(parsing(""), fails_with("some.json is empty"));
  EXPECT_THAT(parsing("[1]"), fails_with("array", "expected an object"));
  EXPECT_EQ(reading<std::string>(R"("\" NaN \\")")(), "\" NaN \\");
}

TEST(config, checks_its_limits) {
  const auto nested = [](std::size_t depth) {
    return parse("{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}");
  };
  EXPECT_TRUE(nested(64).has("a"));
  EXPECT_THAT([&] { return nested(65); }, fails_with("limit of 64 levels"));

  const temporary_folder folder;
  write_file(folder / "config.json", "{}");
  fs::resize_file(folder / "config.json", 16 * 1024 * 1024 + 1);
  EXPECT_THAT([&] { return config::from_file(folder / "config.json"); }, fails_with("limit is 16777216"));
}

TEST(config, explains_a_file_that_cannot_be_read) {
  const temporary_folder folder;
  const auto opening = [&](const char* name) { return [path = folder / name] { config::from_file(path); }; };
  write_file(folder / "pointer.json", lfs_pointer);
  ASSERT_EQ(::mkfifo((folder / "pipe.json").c_str(), 0600), 0);
  EXPECT_THAT(opening("absent.json"), fails_with("absent.json", "No such file"));
  EXPECT_THAT(opening("pointer.json"), fails_with("pointer.json", "git lfs pull"));
  EXPECT_THAT(opening("pipe.json"), fails_with("pipe.json is not a regular file"));
}

TEST(config, reads_published_configs) {
  const fs::path folder = fs::path(STAGECRAFT_SHARED_DIR) / "data" / "configs";
  if (!fs::exists(folder)) GTEST_SKIP() << folder << " is absent";
  for (const auto& file : fs::directory_iterator(folder)) {
    EXPECT_GT(config::from_file(file).size("vocab_size"), 30000) << file;
  }
  EXPECT_THAT(config::from_file(folder / "llama-3.2-1b-instruct.json").token_ids("eos_token_id"),
              ElementsAre(128001, 128008, 128009));
}

RC_GTEST_PROP(config, an_integer_is_read_exactly_or_refused, (std::int64_t value)) {
  const std::string text = std::to_string(value);
  RC_ASSERT(reading<std::int64_t>(text)() == value);
  if (std::in_range<int>(value)) {
    RC_ASSERT(reading<int>(text)() == value);
  } else {
    RC_ASSERT_THROWS_AS(reading<int>(text)(), error);
  }
}

class safetensors : public testing::Test {
 protected:
  temporary_folder folder;
  fs::path single = folder / "model.safetensors";
  fs::path index = folder / "model.safetensors.index.json";
  raw_tensors pair = {{"a", f32_tensor({2}, {1, 2})}, {"b", f32_tensor({1, 3}, {3, 4, 5})}};

  [[nodiscard]] auto opening() const {
    return [this] { const safetensors_checkpoint checkpoint(folder.path()); };
  }

  [[nodiscard]] auto opening(const std::string& header, std::size_t data_bytes) const {
    write_file(single, safetensors_bytes(header, std::string(data_bytes, '\0')));
    return opening();
  }
};

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return fmt::format(R"("{}": {{"dtype": "{}", "shape": {}, "data_offsets": {}}})", name, dtype, shape,
                     offsets);
}

// The expected values were printed by Python's safetensors package.
TEST_F(safetensors, reads_what_transformers_wrote) {
  const safetensors_checkpoint llama(fixture_folder("llama"));
  EXPECT_EQ(llama.names().size(), 35U);
  EXPECT_TRUE(std::ranges::is_sorted(llama.names()));
  EXPECT_EQ(llama.info("lm_head.weight").type, element_type::bf16);
  EXPECT_THAT(llama.info("model.layers.1.self_attn.q_proj.weight").shape, ElementsAre(256, 96));
  const auto last_two = [&](const char* name) {
    std::array<std::uint16_t, 2> bits = {};
    llama.read(name, (301 * 96 - 2) * sizeof bits[0], std::as_writable_bytes(std::span(bits)));
    return bits;
  };
  EXPECT_THAT(last_two("model.embed_tokens.weight"), ElementsAre(0xBF1D, 0xBE32));
  EXPECT_THAT(last_two("lm_head.weight"), ElementsAre(0x3EC1, 0xBF77));

  const safetensors_checkpoint gpt2(fixture_folder("gpt2"));
  EXPECT_EQ(gpt2.info("transformer.wte.weight").type, element_type::f16);
  const auto expected = safetensors_checkpoint::from_file(fixture_folder("gpt2") / "expected.safetensors");
  EXPECT_EQ(read_floats(expected, "positions").back(), 299.0F);
}

TEST_F(safetensors, names_a_missing_tensor_and_a_read_out_of_bounds) {
  write_safetensors(single, pair);
  const safetensors_checkpoint checkpoint(folder.path());
  std::array<std::byte, 4> bytes = {};
  EXPECT_FALSE(checkpoint.contains("c"));
  EXPECT_THAT([&] { return checkpoint.info("c"); }, fails_with(folder.path().string(), "no tensor named c"));
  EXPECT_THAT([&] { checkpoint.read("a", 5, bytes); }, fails_with("offset 5 of tensor a, which has 8"));
  EXPECT_THAT([&] { checkpoint.read("a", UINT64_MAX - 1, bytes); }, fails_with("tensor a, which has 8"));
}

TEST_F(safetensors, tolerates_other_dtypes_until_asked) {
  pair["mask"] = {"BOOL", {2, 2}, "1011"};
  pair["novel"] = {"F3_FUTURE", {8}, "abc"};
  write_safetensors(single, pair);
  const safetensors_checkpoint checkpoint(folder.path());
  EXPECT_THAT(checkpoint.names(), ElementsAre("a", "b", "mask", "novel"));
  EXPECT_THAT(read_floats(checkpoint, "b"), ElementsAre(3, 4, 5));
  EXPECT_THAT([&] { return checkpoint.info("mask"); }, fails_with("mask is stored as BOOL"));
}

TEST_F(safetensors, accepts_metadata_padding_and_entries_in_any_order) {
  const std::string header = R"({"__metadata__": {"format": "pt"},)" + entry("a", "F16", "[]", "[4, 6]") +
                             "," + entry("b", "F32", "[1]", "[0, 4]") + "," +
                             entry("c", "F32", "[0, 9]", "[4, 4]") + "}   ";
  write_file(single, safetensors_bytes(header, "wxyz12"));
  const raw_tensors expected = {
      {"a", {"F16", {}, "12"}}, {"b", {"F32", {1}, "wxyz"}}, {"c", {"F32", {0, 9}, ""}}};
  EXPECT_EQ(read_tensors(safetensors_checkpoint(folder.path())), expected);
}

TEST_F(safetensors, rejects_an_entry_that_breaks_the_format) {
  const auto one = [&](const char* dtype, const char* shape, const char* offsets) {
    return opening("{" + entry("w", dtype, shape, offsets) + "}", 8);
  };
  EXPECT_THAT(one("F32", "[3]", "[0, 8]"), fails_with("tensor w has 8 bytes", "F32 [3] takes 12"));
  EXPECT_THAT(one("I64", "[2]", "[0, 8]"), fails_with("I64 [2] takes 16"));
  EXPECT_THAT(one("F4", "[15]", "[0, 8]"), fails_with("not a whole number of bytes"));
  EXPECT_THAT(one("F32", "[4611686018427387906]", "[0, 8]"), fails_with("tensor w", "overflows"));
  EXPECT_THAT(one("F32", "[-1, -2]", "[0, 8]"), fails_with("shape [-1,-2]"));
  EXPECT_THAT(one("F32", "[2.0]", "[0, 8]"), fails_with("shape [2.0]"));
  EXPECT_THAT(one("F32", "2", "[0, 8]"), fails_with("no list named shape"));
  EXPECT_THAT(one("F32", "[2]", "[8, 0]"), fails_with("data_offsets [8, 0]"));
  EXPECT_THAT(one("F32", "[2]", "[8]"), fails_with("data_offsets [8]"));
  EXPECT_THAT(one("F32", "[2]", "[0, 18446744073709551615]"), fails_with("data_offsets"));
  EXPECT_THAT(
      opening("{" + entry("w", "F16", "[4]", "[0, 8]") + "," + entry("w", "BF16", "[4]", "[0, 8]") + "}", 8),
      fails_with("has a name twice"));
  EXPECT_THAT(opening(R"({"w": 3})", 0), fails_with("tensor w has no dtype"));
  EXPECT_THAT(opening("[]", 0), fails_with("header of", "expected an object"));
}

TEST_F(safetensors, tensors_must_cover_the_data_exactly) {
  const auto two = [&](const char* second_offsets, std::size_t data_bytes) {
    return opening(
        "{" + entry("a", "U8", "[4]", "[0, 4]") + "," + entry("b", "U8", "[4]", second_offsets) + "}",
        data_bytes);
  };
  EXPECT_THAT(two("[2, 6]", 6), fails_with("tensors a and b overlap"));
  EXPECT_THAT(two("[6, 10]", 10), fails_with("gap of 2 bytes before tensor b"));
  EXPECT_THAT(two("[4, 8]", 11), fails_with("3 bytes after its last tensor"));
}

TEST_F(safetensors, a_file_cut_anywhere_is_reported_as_cut) {
  write_safetensors(single, pair);
  for (auto size = fs::file_size(single); size-- > 0;) {
    fs::resize_file(single, size);
    EXPECT_THAT(opening(), fails_with("model.safetensors is cut short")) << size;
  }
}

TEST_F(safetensors, a_file_cut_after_opening_is_an_error) {
  write_safetensors(single, pair);
  const safetensors_checkpoint checkpoint(folder.path());
  fs::resize_file(single, fs::file_size(single) - 1);
  EXPECT_THAT(read_floats(checkpoint, "a"), ElementsAre(1, 2));
  EXPECT_THAT([&] { read_floats(checkpoint, "b"); },
              fails_with("model.safetensors was cut while being read"));
}

TEST_F(safetensors, reads_beyond_four_gibibytes_of_a_sparse_file) {
  write_file(single, safetensors_bytes("{" + entry("a", "U8", "[5000000000]", "[0, 5000000000]") + "," +
                                           entry("b", "F32", "[1]", "[5000000000, 5000000004]") + "}",
                                       ""));
  fs::resize_file(single, fs::file_size(single) + 5'000'000'000);
  std::ofstream(single, std::ios::app | std::ios::binary) << f32_tensor({1}, {2.5F}).bytes;
  EXPECT_THAT(read_floats(safetensors_checkpoint(folder.path()), "b"), ElementsAre(2.5F));
}

TEST_F(safetensors, explains_a_folder_without_usable_weights) {
  EXPECT_THAT([&] { safetensors_checkpoint{folder / "typo"}; }, fails_with("typo", "No such file"));
  EXPECT_THAT(opening(), fails_with("neither model.safetensors nor model.safetensors.index.json"));
  write_file(single, lfs_pointer);
  EXPECT_THAT(opening(), fails_with("Git LFS pointer"));
  write_file(single, "<!DOCTYPE html><title>Sign in</title>");
  EXPECT_THAT(opening(), fails_with("not a safetensors file"));
  fs::remove(single);
  fs::create_symlink("gone", single);
  EXPECT_THAT(opening(), fails_with("cannot open", "model.safetensors"));
}

TEST_F(safetensors, follows_the_links_of_a_hub_snapshot) {
  write_safetensors(folder / "blobs/1", pair);
  write_file(folder / "blobs/2", R"({"weight_map": {"a": "one.safetensors", "b": "one.safetensors"}})");
  const fs::path snapshot = folder / "snapshots/abc";
  fs::create_directories(snapshot);
  fs::create_symlink("../../blobs/1", snapshot / "one.safetensors");
  fs::create_symlink("../../blobs/2", snapshot / index.filename());
  EXPECT_EQ(read_tensors(safetensors_checkpoint(snapshot)), pair);
}

TEST_F(safetensors, the_index_decides_between_shards_that_share_a_name) {
  write_safetensors(folder / "1", pair);
  write_safetensors(folder / "2", {{"a", f32_tensor({1}, {8})}, {"b", f32_tensor({1}, {9})}});
  write_file(index, R"({"weight_map": {"a": "1", "b": "2"}})");
  const safetensors_checkpoint checkpoint(folder.path());
  EXPECT_THAT(read_floats(checkpoint, "a"), ElementsAre(1, 2));
  EXPECT_THAT(read_floats(checkpoint, "b"), ElementsAre(9));
}

TEST_F(safetensors, an_index_may_not_point_outside_its_folder) {
  const temporary_folder other;
  write_safetensors(other / "x", pair);
  const std::string sibling = "../" + other.path().filename().string() + "/x";
  for (const std::string& shard :
       {(other / "x").string(), sibling, "sub/../" + sibling, std::string("..\\u0000")}) {
    write_file(index, R"({"weight_map": {"a": ")" + shard + "\"}}");
    EXPECT_THAT(opening(), fails_with("points outside its folder", shard));
  }
}

TEST_F(safetensors, explains_an_index_that_does_not_fit_its_shards) {
  write_safetensors(folder / "one", pair);
  const auto with_index = [&](const char* text) {
    write_file(index, text);
    return opening();
  };
  EXPECT_THAT(with_index(R"({"weight_map": {"c": "one"}})"), fails_with("tensor c in one, which lacks it"));
  EXPECT_THAT(with_index(R"({"weight_map": {"a": "two"}})"), fails_with("two", "No such file"));
  EXPECT_THAT(with_index(R"({"weight_map": {"a": 1}})"), fails_with("expected a file name"));
  EXPECT_THAT(with_index(R"({"metadata": {}})"), fails_with("no weight_map"));
}

TEST_F(safetensors, serves_several_threads_at_once) {
  const safetensors_checkpoint llama(fixture_folder("llama"));
  const raw_tensors alone = read_tensors(llama);
  std::array<std::future<raw_tensors>, 4> readers;
  for (auto& reader : readers) reader = std::async(std::launch::async, [&] { return read_tensors(llama); });
  for (auto& reader : readers) EXPECT_TRUE(reader.get() == alone);
}

raw_tensors arbitrary_tensors() {
  raw_tensors tensors;
  for (int i = *rc::gen::inRange(1, 9); i > 0; --i) {
    const std::string dtype = *rc::gen::element("F32", "BF16", "F16");
    const auto rank = *rc::gen::inRange<std::size_t>(0, 4);
    const auto shape =
        *rc::gen::container<std::vector<std::int64_t>>(rank, rc::gen::inRange<std::int64_t>(0, 5));
    const std::size_t size = element_count({.shape = shape}) * (dtype == "F32" ? 4 : 2);
    tensors[fmt::format("layer.{}", i)] = {
        dtype, shape, *rc::gen::container<std::string>(size, rc::gen::arbitrary<char>())};
  }
  return tensors;
}

RC_GTEST_FIXTURE_PROP(safetensors, any_split_into_shards_reads_back, ()) {
  const raw_tensors tensors = arbitrary_tensors();
  std::map<std::string, raw_tensors> shards;
  nlohmann::json weight_map;
  for (const auto& [name, tensor] : tensors) {
    const std::string shard = *rc::gen::element("1.safetensors", "2.safetensors", "sub/3.safetensors");
    shards[shard][name] = tensor;
    weight_map[name] = shard;
  }
  for (const auto& [shard, part] : shards) write_safetensors(folder / shard, part);
  write_file(index, R"({"weight_map":)" + weight_map.dump() + "}");
  RC_ASSERT(read_tensors(safetensors_checkpoint(folder.path())) == tensors);
}

RC_GTEST_FIXTURE_PROP(safetensors, a_damaged_header_is_refused_or_still_covers_the_data, ()) {
  std::string bytes = safetensors_bytes(pair);
  constexpr std::size_t data_bytes = 20;
  const auto position =
      *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<std::size_t>(0, bytes.size() - data_bytes));
  bytes[position] =
      *rc::gen::oneOf(rc::gen::arbitrary<char>(), rc::gen::elementOf(std::string("0189-,.e[]{}\"")));
  write_file(single, bytes);
  std::size_t read_bytes = 0;
  try {
    for (const auto& [name, tensor] : read_tensors(safetensors_checkpoint(folder.path())))
      read_bytes += tensor.bytes.size();
  } catch (const error& refusal) {
    RC_ASSERT(std::string(refusal.what()).find("model.safetensors") != std::string::npos);
    return;
  }
  RC_ASSERT(read_bytes == data_bytes);
}

}  // namespace checkpoint_test
