#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/packed_example.hpp"
#include "stagecraft/checkpoint/lora.hpp"
#include "stagecraft/checkpoint/memory_tensors.hpp"
#include "stagecraft/checkpoint/model_config.hpp"
#include "stagecraft/checkpoint/open_checkpoint.hpp"
#include "stagecraft/checkpoint/quantized_checkpoint.hpp"
#include "stagecraft/checkpoint/stacked_tensors.hpp"
#include "stagecraft/checkpoint/unused_tensors.hpp"
#include "support/errors.hpp"
#include "support/quantized_fixtures.hpp"

namespace quantized_test {

using namespace stagecraft;
using namespace stagecraft::test;
using nlohmann::json;
using testing::ElementsAre;

config config_with(const json& settings) {
  return config::from_text(json{{"quantization_config", settings}}.dump(), "config");
}

struct counting_source : detail::wrapping_source {
  using wrapping_source::wrapping_source;
  mutable std::atomic<std::size_t> calls = 0;
  mutable std::atomic<std::size_t> total_bytes = 0;

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    ++calls;
    total_bytes += bytes.size();
    base_.read(name, offset_bytes, bytes);
  }
};

struct saved_checkpoint {
  temporary_folder folder;
  std::unique_ptr<tensor_source> files;
  counting_source counted;
  quantized_checkpoint source;

  saved_checkpoint(const raw_tensors& tensors, const json& settings)
      : files((write_safetensors(folder / "model.safetensors", tensors), open_checkpoint(folder.path()))),
        counted(*files),
        source(counted, config_with(settings)) {}
  explicit saved_checkpoint(const packed_example& example)
      : saved_checkpoint(example.tensors(), example.settings()) {}
};

packed_example example_of(packed_example sizes) {
  std::mt19937 random(0);
  return sizes.randomise(random);
}

/// As zlib's.
std::uint32_t crc32(const std::vector<float>& values) {
  std::uint32_t sum = ~0U;
  for (const float value : values) {
    sum ^= std::bit_cast<std::uint32_t>(value + 0.0F);
    for (int i = 0; i < 32; ++i) sum = (sum >> 1U) ^ ((sum & 1U) * 0xedb88320U);
  }
  return ~sum;
}

TEST(quantized, each_published_layout_has_the_bits_of_its_makers_dequantisation) {
  for (const std::string& layout : quantized_fixtures()) {
    const auto files = open_checkpoint(quantized_folder(layout));
    const quantized_checkpoint source(*files, read_model_config(quantized_folder(layout)));
    json found;
    for (const std::string& name : source.names()) {
      EXPECT_TRUE(name.ends_with(".weight") || name.ends_with(".bias")) << name;
      if (source.is_quantized(name)) found[name] = crc32(read_floats(source, name));
    }
    EXPECT_EQ(found, json::parse(read_file(quantized_folder(layout) / "checksums.json"))) << layout;
  }
}

TEST(quantized, describes_each_coding) {
  const auto coding_of = [](const std::string& layout, const std::string& module) {
    const auto files = open_checkpoint(quantized_folder(layout));
    const auto [coding, order] = quantized_checkpoint(*files, read_model_config(quantized_folder(layout)))
                                     .coding("model.layers.0." + module + "_proj.weight")
                                     .value();
    return fmt::format("{} {} {}{}{}", coding.format->name, coding.group, name_of(coding.scale_type),
                       coding.has_zeros ? " zeros" : "", order.empty() ? "" : " ordered");
  };
  EXPECT_EQ(coding_of("gptq", "mlp.up"), "int4 32 float16");
  EXPECT_EQ(coding_of("gptq_ordered", "mlp.up"), "int4 32 float16 zeros ordered");
  EXPECT_EQ(coding_of("gptq_v2", "mlp.up"), "int8 0 float16 zeros");
  EXPECT_EQ(coding_of("awq", "mlp.up"), "int4 0 float16 zeros");
  EXPECT_EQ(coding_of("awq", "mlp.down"), "int4 64 float16 zeros");
  EXPECT_EQ(coding_of("fp8_tensor", "mlp.up"), "fp8 0 float32");
  EXPECT_EQ(coding_of("fp8_block", "mlp.up"), "fp8 32 float32");
  EXPECT_EQ(coding_of("pack", "mlp.down"), "int8 0 bfloat16 zeros");
  EXPECT_EQ(coding_of("pack_ordered", "mlp.up"), "int4 32 bfloat16 zeros ordered");
  EXPECT_EQ(coding_of("int", "self_attn.o"), "int4 32 bfloat16");
}

/// The number of codes, scales and zeros in a rectangle that are not the example's.
int count_wrong(const packed_example& example, const tensor_source& source, int top, int left, int rows,
                int columns) {
  std::vector<int> order(example.columns);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int column) { return example.group_of[column]; });
  const matrix_coding coded = source.coding("m.weight").value();
  int wrong = coded.order == (std::ranges::is_sorted(order) ? std::vector<int>{} : order) ? 0 : 1;
  std::vector<float> room(coded.coding.shape(rows, columns).bytes());
  const coded_rows got = coded.coding.shape(rows, columns).placed_at(room.data());
  source.read_codes("m.weight", top, left, got);
  for (int row = 0; row < rows; ++row) {
    const coded_rows own = got.part(row, 1);
    for (int i = 0; i < columns; ++i) {
      const int group = example.group_of[order[left + i]];
      wrong += own.codes[i] != example.code(top + row, order[left + i]) ||
               own.scales[i / got.group] != example.scale(top + row, group) ||
               own.zeros[i / got.group] != example.zero(top + row, group);
    }
  }
  return wrong;
}

std::vector<float> values_of(const packed_example& example) {
  std::vector<float> values;
  for (int row = 0; row < example.rows; ++row) {
    for (int column = 0; column < example.columns; ++column) {
      const int code = static_cast<int>(example.code(row, column));
      const int exponent = code / 8 % 16;
      const float e4m3 = std::ldexp((code % 8) + (exponent > 0 ? 8.0F : 0.0F), std::max(exponent, 1) - 10);
      const float level = example.layout != packing::fp8 ? code : (code < 128 ? e4m3 : -e4m3);
      const int group = example.group_of[column];
      values.push_back((level - example.zero(row, group)) * example.scale(row, group));
    }
  }
  return values;
}

TEST(quantized, reads_any_rectangle_and_any_bytes) {
  for (int seed = 0; seed < 240; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    const auto layout = static_cast<packing>(seed % 6);
    const int unit = layout <= packing::awq ? 8 : 1;
    packed_example example{
        .layout = layout,
        .bits = layout == packing::fp8 || (layout != packing::awq && below(2) == 0) ? 8 : 4,
        .rows = unit * (1 + below(72 / unit)),
        .columns = unit * (1 + below(200 / unit)),
        .group = std::vector{5, 16, 32, 64, 256}[below(5)],
        .block_rows = layout == packing::fp8 ? 1 + below(40) : 1,
        .shuffled = layout != packing::awq && layout != packing::fp8 && below(2) == 0};
    const saved_checkpoint saved(example.randomise(random));
    ASSERT_THAT(saved.source.names(), ElementsAre("m.weight"));
    const std::vector<float> values = values_of(example);
    ASSERT_EQ(read_floats(saved.source, "m.weight"), values);
    for (int i = 0; i < 8; ++i) {
      const int top = below(example.rows);
      const int left =
          example.groups() == 1 ? below(example.columns) : below(example.groups()) * example.group;
      const int rows = 1 + below(example.rows - top);
      ASSERT_EQ(count_wrong(example, saved.source, top, left, rows, 1 + below(example.columns - left)), 0);
      const auto all = std::as_bytes(std::span(values));
      const int offset = below(static_cast<int>(all.size()));
      std::vector<std::byte> bytes(below(static_cast<int>(all.size()) - offset + 1));
      saved.source.read("m.weight", offset, bytes);
      ASSERT_TRUE(std::ranges::equal(bytes, all.subspan(offset, bytes.size())));
    }
  }
}

TEST(quantized, threads_share_a_few_reads_of_a_transposed_tensor) {
  for (const packing layout : {packing::gptq, packing::awq}) {
    const packed_example example =
        example_of({.layout = layout, .rows = 2048, .columns = 1536, .group = 128});
    const saved_checkpoint saved(example);
    saved.counted.calls = saved.counted.total_bytes = 0;
    std::atomic<int> next = 0;
    std::vector<std::future<int>> threads(4);
    for (auto& thread : threads) {
      thread = std::async(std::launch::async, [&] {
        int wrong = 0;
        for (int top = 0; (top = next.fetch_add(64)) < example.rows;)
          wrong += count_wrong(example, saved.source, top, 0, 64, example.columns);
        return wrong;
      });
    }
    for (auto& thread : threads) EXPECT_EQ(thread.get(), 0);
    EXPECT_LE(saved.counted.calls, 4);  // Two tiles of codes, and one each of scales and zeros.
    EXPECT_LT(saved.counted.total_bytes, std::filesystem::file_size(saved.folder / "model.safetensors"));
  }
}

TEST(quantized, strips_of_a_tensor_larger_than_all_tiles_are_right) {
  /// Each 32-bit word holds its index.
  struct numbered : detail::wrapping_source {
    using wrapping_source::wrapping_source;
    void read(const std::string& /*name*/, std::uint64_t offset_bytes,
              std::span<std::byte> bytes) const override {
      auto* const words = reinterpret_cast<std::uint32_t*>(bytes.data());
      std::iota(words, words + (bytes.size() / 4), static_cast<std::uint32_t>(offset_bytes / 4));
    }
  };
  const memory_tensors none;
  const numbered source(none);
  const detail::stored_grid grid{.name = "m", .transposed = true, .lines = 4096, .line_bytes = 50'000};
  ASSERT_GT(grid.lines * grid.line_bytes, detail::grid_reader::most_held_bytes);
  const detail::grid_reader reader(source);
  std::vector<std::uint32_t> words(4000 * 25);
  for (const std::size_t left : {8'100, 24'500, 40'900, 49'900, 0}) {
    reader.read(grid, {90, 4090, left, left + 100}, reinterpret_cast<std::byte*>(words.data()));
    for (std::size_t i = 0; i < words.size(); ++i)
      ASSERT_EQ(words[i], ((((90 + (i / 25)) * grid.line_bytes) + left) / 4) + (i % 25));
  }
}

TEST(quantized, reads_only_a_row_major_rectangles_share) {
  const packed_example example = example_of({.layout = packing::pack, .rows = 64, .columns = 4096});
  const saved_checkpoint saved(example);
  saved.counted.total_bytes = 0;
  EXPECT_EQ(count_wrong(example, saved.source, 16, 2048, 8, 2048), 0);
  EXPECT_EQ(saved.counted.total_bytes, (8 * 2048 / 2) + (8 * 64 * 4) + (64 * 4));
}

TEST(quantized, uneven_groups_give_values_and_no_codes) {
  packed_example example = example_of({.shuffled = true});
  example.group_of[3] = 1 - example.group_of[3];
  const saved_checkpoint saved(example);
  EXPECT_TRUE(saved.source.is_quantized("m.weight"));
  EXPECT_FALSE(saved.source.coding("m.weight"));
  EXPECT_EQ(read_floats(saved.source, "m.weight"), values_of(example));
}

TEST(quantized, the_tensors_choose_among_schemes_whatever_their_patterns) {
  const packed_example example = example_of({.bits = 8, .group = 16});
  json settings = example_of({}).settings();
  settings["dynamic"] = {{"+:(?!x)m", {{"bits", 8}, {"group_size", 16}}}, {"-:m", json::object()}};
  EXPECT_EQ(read_floats(saved_checkpoint(example.tensors(), settings).source, "m.weight"),
            values_of(example));
}

TEST(quantized, names_a_tensor_that_is_wrong) {
  for (const packing layout : {packing::gptq, packing::awq, packing::pack, packing::bytes, packing::fp8}) {
    const packed_example example = example_of({.layout = layout, .bits = layout == packing::fp8 ? 8 : 4});
    for (const auto& entry : example.tensors()) {
      const auto opening = [&](const std::function<void(raw_tensor&)>& spoil) {
        raw_tensors tensors = example.tensors();
        spoil(tensors[entry.first]);
        return [tensors, &example] { saved_checkpoint(tensors, example.settings()); };
      };
      EXPECT_THAT(opening([](raw_tensor& tensor) { tensor.shape.push_back(1); }),
                  fails_with(entry.first, "shape"));
      EXPECT_THAT(opening([](raw_tensor& tensor) { tensor.dtype = "F8_NEW"; }),
                  fails_with(entry.first, "F8_NEW"));
    }
  }
  for (const int group : {-1, 2}) {
    packed_example example = example_of({});
    example.group_of[9] = group;
    EXPECT_THAT([&] { saved_checkpoint{example}; }, fails_with("m.g_idx", "input 9"));
  }
  const packed_example awq = example_of({.layout = packing::awq});
  raw_tensors tensors = awq.tensors();
  tensors["mlp.act.scales"] = f32_tensor({1}, {2});
  EXPECT_THAT([&] { saved_checkpoint(tensors, awq.settings()); }, fails_with("mlp.act.scales", "activation"));
  tensors.erase("m.qzeros");
  EXPECT_THAT([&] { saved_checkpoint(tensors, awq.settings()); }, fails_with("m.qzeros"));
  EXPECT_THAT([&] { count_wrong(awq, saved_checkpoint(awq).source, 9, 0, 8, 64); },
              fails_with("m.weight", "16 x 64"));
  EXPECT_THAT([&] { count_wrong(awq, saved_checkpoint(awq).source, 0, 8, 8, 32); },
              fails_with("m.weight", "groups"));
  const saved_checkpoint wide(example_of({.layout = packing::bytes, .bits = 8}).tensors(),
                              example_of({.layout = packing::bytes}).settings());
  EXPECT_THAT([&] { read_floats(wide.source, "m.weight"); }, fails_with("m.weight", "4 bits"));
}

TEST(quantized, takes_groups_in_order_if_g_idx_was_never_filled_in) {
  const packed_example example = example_of({});
  for (const int filler : {0, -1}) {
    packed_example unfilled = example;
    std::ranges::fill(unfilled.group_of, filler);
    EXPECT_EQ(read_floats(saved_checkpoint(unfilled).source, "m.weight"),
              read_floats(saved_checkpoint(example).source, "m.weight"));
  }
}

TEST(quantized, takes_a_pruned_model_that_is_stored_densely_as_plain) {
  const auto method_of = [](const std::string& settings) {
    return detail::quantization(config::from_text(R"({"compression_config": )" + settings + "}", "a config"))
        .method;
  };
  EXPECT_EQ(method_of(R"({"sparsity_config": {"format": "dense"}})"), detail::quant_method::none);
  EXPECT_THAT([&] { method_of(R"({"sparsity_config": {"format": "sparse-bitmask"}})"); },
              fails_with("sparse-bitmask"));
  EXPECT_THAT([&] { method_of(R"({"quantization_config": {"format": "int-quantized"}})"); },
              fails_with("quantization_config"));
}

TEST(quantized, refuses_by_name_what_it_cannot_read) {
  const auto expect_refused = [](const char* method, const std::string& changes, const char* text) {
    json settings = json::parse("{" + changes + "}");
    settings["quant_method"] = method;
    EXPECT_THAT([&] { quantized_checkpoint(memory_tensors(), config_with(settings)); },
                fails_with("quantization_config.", text));
  };
  for (const char* method : {"bitsandbytes", "mxfp4", "hqq"}) expect_refused(method, "", method);
  expect_refused("gptq", R"("bits": 3)", "bits is 3");
  expect_refused("gptq", R"("group_size": 0)", "group_size");
  expect_refused("gptq", R"("checkpoint_format": "marlin")", "marlin");
  expect_refused("gptq", R"("is_marlin_format": true)", "is_marlin_format");
  expect_refused("gptq", R"("pack_dtype": "int16")", "int16");
  expect_refused("gptq", R"("dynamic": {"m": {"bits": 2}})", "bits is 2");
  expect_refused("awq", R"("version": "GEMV")", "GEMV");
  expect_refused("awq", R"("backend": "llm-awq")", "llm-awq");
  expect_refused("awq", R"("bits": 8)", "bits is 8");
  expect_refused("fp8", R"("fmt": "e5m2")", "e5m2");
  expect_refused("fp8", R"("expert_dtype": "fp4")", "fp4");
  expect_refused("fp8", R"("weight_block_size": [128])", "weight_block_size");
  const char* const compressed = "compressed-tensors";
  const auto group = [](const std::string& weights) {
    return R"("config_groups": {"a": {"targets": ["Linear"], "weights": {)" + weights + "}}}";
  };
  expect_refused(compressed, R"("sparsity_config": {"format": "sparse-24-bitmask"})", "sparse-24-bitmask");
  expect_refused(compressed, R"("transform_config": {"config_groups": {}})", "transform_config");
  expect_refused(compressed, R"("format": "nvfp4-pack-quantized", )" + group(""), "nvfp4");
  expect_refused(compressed, group(R"("type": "float", "num_bits": 4)"), "num_bits is 4");
  expect_refused(compressed, group(R"("num_bits": 2)"), "num_bits is 2");
  expect_refused(compressed, group(R"("type": "codebook")"), "codebook");
  expect_refused(compressed, group(R"("strategy": "tensor_group")"), "tensor_group");
}

TEST(quantized, wrappers_pass_codes_on_unless_they_change_them) {
  const packed_example example = example_of({.shuffled = true});
  raw_tensors tensors = example.tensors();
  tensors["m.bias"] = f32_tensor({16}, std::vector<float>(16));
  const saved_checkpoint saved(tensors, example.settings());
  const detail::stacked_tensors stacked(saved.source, {});
  const detail::watched_source watched(stacked);
  EXPECT_THAT(watched.unused(), ElementsAre("m.weight"));
  EXPECT_EQ(count_wrong(example, watched, 0, 0, 16, 64), 0);
  EXPECT_THAT(watched.unused(), ElementsAre());
  tensors["m.bias"].bytes[5] = 1;
  EXPECT_THAT(detail::watched_source(saved_checkpoint(tensors, example.settings()).source).unused(),
              ElementsAre("m.bias", "m.weight"));

  write_file(saved.folder / "adapter_config.json", R"({"peft_type": "LORA", "r": 1, "lora_alpha": 1})");
  write_safetensors(saved.folder / "adapter_model.safetensors",
                    {{"m.lora_A.weight", f32_tensor({1, 64}, std::vector<float>(64, 2))},
                     {"m.lora_B.weight", f32_tensor({16, 1}, std::vector<float>(16, 3))}});
  const lora_merge merged(saved.source, saved.folder.path());
  EXPECT_TRUE(merged.is_quantized("m.weight"));
  EXPECT_FALSE(merged.coding("m.weight"));
  std::vector<float> expected = values_of(example);
  for (float& value : expected) value += 6;
  EXPECT_EQ(read_floats(merged, "m.weight"), expected);
}

TEST(quantized, patterns_match_as_in_python_or_are_not_understood) {
  const auto matches = [](const char* entry) {
    return detail::names_module(entry, "model.layers.12.mlp.gate_proj");
  };
  for (const char* entry :
       {"re:.*gate", "re:model", R"(re:^model\.layers\.\d+\.mlp\..*$)", "re:.*(up|gate)_proj$",
        R"(re:.*\.1[0-5]\.)", "re:x|.*layers?.1", "mlp.gate_proj", "model.layers.12"})
    EXPECT_EQ(matches(entry), true) << entry;
  for (const char* entry :
       {"re:.*gate$", "re:layers", R"(re:.*\.\d\.)", "re:.*(?:up|down)_proj", "mlp.gate", "layers.1"})
    EXPECT_EQ(matches(entry), false) << entry;
  for (const char* entry :
       {"re:(?!x).*", R"(re:\w+)", "re:m{2}", "re:(m)+", "re:((m))", "re:[^a]", "re:(m", "re:[m", "re:m\\"})
    EXPECT_EQ(matches(entry), std::nullopt) << entry;
}

}  // namespace quantized_test
