#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "support/backends.hpp"
#include "support/errors.hpp"
#include "support/own_families.hpp"
#include "support/stepwise.hpp"

namespace cpu_model_test {

using namespace stagecraft;
using namespace stagecraft::test;

class Cpu : public testing::Test {
 protected:
  /// Prefill, then decode.
  [[nodiscard]] std::vector<float> logits(language_model llm) const {
    int step = 0;
    return stepwise_logits(*std::move(llm).take_model(), {ids}, [&] { return step++ < 3 ? 77 : 1; })[0];
  }

  std::filesystem::path folder = fixture_folder("llama");
  std::vector<token_id> ids = expected_ints("llama", "token_ids");
  load_options options = options_for("cpu");
};

TEST_F(Cpu, KeepsTheCheckpointsType) {
  EXPECT_EQ(load_folder(folder, options).info().backend, "cpu");
  EXPECT_EQ(load_folder(folder, options).info().type, element_type::bf16);
  EXPECT_EQ(load_folder(fixture_folder("gpt2"), options).info().type, element_type::f16);
  // The tensors decide, and not the config, which says bfloat16.
  const config file = config::from_file(folder / "config.json");
  raw_tensors wide;
  for (const weight_request& request : inspect(file).weights) {
    for (const weight_part& part : request.parts)
      wide[part.name] =
          f32_tensor(request.stored_shape(part), std::vector<float>(part.rows * request.columns));
  }
  const temporary_folder copy;
  write_safetensors(copy / "model.safetensors", wide);
  const language_model llm = load_weights(file, safetensors_checkpoint(copy.path()), options);
  EXPECT_EQ(llm.info().type, element_type::f32);
}

TEST_F(Cpu, RunsOnTheCallersMemoryEvenIfThatIsFullOfNaN) {
  const std::vector<float> expected = logits(load_folder(folder, options));
  int live = 0;
  options.memory.allocate = [&](std::size_t bytes) {
    ++live;
    return std::memset(std::aligned_alloc(buffer_alignment, round_up(bytes, buffer_alignment)), 0xff, bytes);
  };
  options.memory.release = [&](void* memory) {
    --live;
    std::free(memory);
  };
  language_model llm = load_folder(folder, options);
  EXPECT_GT(live, 0);
  EXPECT_TRUE(logits(std::move(llm)) == expected);
  EXPECT_EQ(live, 0);
}

TEST_F(Cpu, TouchesOnlyTheCacheThatItUses) {
  const auto resident_bytes = [] { return 1024 * detail::number_in("/proc/self/status", "VmRSS:").value(); };
  const std::size_t before = resident_bytes();
  options.cache_tokens = 1 << 20;
  language_model llm = load_folder(folder, options);
  llm.generate(ids);
  EXPECT_LT(resident_bytes(), before + (llm.info().memory.cache_bytes / 16));
}

TEST_F(Cpu, StepsMayComeFromDifferentThreads) {
  options.threads = 3;
  language_model llm = load_folder(folder, options);
  const std::vector<float> expected = llm.logits(ids);
  for (int i = 0; i < 3; ++i)
    EXPECT_TRUE(std::async(std::launch::async, [&] { return llm.logits(ids); }).get() == expected);
}

TEST_F(Cpu, AModelMayHaveAnyHeadSizeAndItsOwnVariant) {
  const config file = config::from_text(R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 84,
                                            "num_attention_heads": 2, "vocab_size": 301})",
                                        "test");
  options.type = element_type::f32;
  const std::vector<float> twin = logits(load_random<with_variant, native>(file));
  const auto [low, high] = std::ranges::minmax(twin);
  EXPECT_THAT(logits(load_random<with_variant, cpu>(file, options)),
              testing::Pointwise(testing::FloatNear(1e-4F * (high - low)), twin));
}

TEST_F(Cpu, NativeDoesNotStandInForIt) {
  EXPECT_THAT(([&] { load_folder<own_family, native>(folder, options); }),
              fails_with("cpu back end is not in this build"));
}

TEST_F(Cpu, AUsersFunctorIsFusedAndMatchesItsTwin) {
  struct : profiler {
    std::vector<std::string> names;
    void push(const std::string& name) override { names.emplace_back(name); }
    void pop() noexcept override {}
  } groups;
  options = options_for("cpu_float16");
  options.ranges = &groups;
  const std::vector<float> fused = logits(load_folder<own_family, cpu>(folder, options));
  EXPECT_THAT(groups.names, testing::Contains(testing::HasSubstr("linear+pair_wise+element_wise")));
  const std::vector<float> twin = logits(load_folder<own_family, native>(folder));
  EXPECT_LE(rms_difference(fused, twin), 1.5 * expected_floats("llama", "error_float16")[0]);
  options.fuse = false;
  EXPECT_TRUE(logits(load_folder<own_family, cpu>(folder, options)) == fused);
}

}  // namespace cpu_model_test
