#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "support/backends.hpp"
#include "support/errors.hpp"
#include "support/own_families.hpp"
#include "support/stepwise.hpp"

namespace cuda_model_test {

using namespace stagecraft;
using namespace stagecraft::test;

__global__ void set_to_one(int* value) { *value = 1; }

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
  }

  /// Prefill, then decode, at the far end of the cache.
  std::vector<float> logits(language_model llm) const {
    int step = 0;
    return stepwise_logits(*std::move(llm).take_model(), {ids}, [&] { return step++ < 3 ? 77 : 1; })[0];
  }

  std::filesystem::path folder = fixture_folder("llama");
  std::vector<token_id> ids = expected_ints("llama", "token_ids");
  load_options options = options_for("float16");
};

TEST_F(Cuda, RunsOnTheCallersStreamAndMemoryEvenIfThatIsFullOfNaN) {
  const std::vector<float> expected = logits(load_folder(folder, options));
  const cuda_kernels::owned_stream stream = cuda_kernels::make_stream();
  int live = 0;
  options.stream = stream.get();
  options.memory.allocate = [&](std::size_t bytes) {
    void* memory = nullptr;
    cuda_kernels::check(cudaMalloc(&memory, bytes), "allocating");
    cuda_kernels::check(cudaMemsetAsync(memory, 0xff, bytes, stream.get()), "filling");
    ++live;
    return memory;
  };
  options.memory.release = [&](void* memory) { live -= static_cast<int>(cudaFree(memory) == cudaSuccess); };
  language_model llm = load_folder(folder, options);
  EXPECT_GT(live, 0);
  EXPECT_TRUE(logits(std::move(llm)) == expected);
  EXPECT_EQ(live, 0);
}

TEST_F(Cuda, GraphsAreCapturedOnTheCallersStreamWhileAnotherThreadAllocatesAndLaunches) {
  std::vector<std::vector<token_id>> prompts;
  for (int length = 255; length > 150; --length) prompts.emplace_back(ids.begin(), ids.begin() + length);
  // Sequences end one by one, at the context's end, so the steps have every size and more graphs than are
  // kept.
  const generate_options settings{.max_tokens = 200, .temperature = 1, .seed = 1, .ignore_eos = true};
  options.max_context = 300;
  options.eager = true;
  const std::vector<generation> expected = load_folder(folder, options).generate_batch(prompts, settings);

  const cuda_kernels::owned_stream stream = cuda_kernels::make_stream();
  options.eager = false;
  options.stream = stream.get();
  options.memory = {[](std::size_t bytes) {
                      void* memory = nullptr;
                      return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : nullptr;
                    },
                    cudaFree};
  language_model llm = load_folder(folder, options);
  std::atomic<bool> done = false;
  auto neighbour = std::async(std::launch::async, [&] {
    int rounds = 0;
    for (; !done; ++rounds) {
      int* counter = nullptr;
      cuda_kernels::check(cudaMalloc(&counter, sizeof(int)), "allocating");
      set_to_one<<<1, 1>>>(counter);  // On the default stream.
      cuda_kernels::check(cudaStreamSynchronize(nullptr), "launching");
      cuda_kernels::check(cudaFree(counter), "freeing");
    }
    return rounds;
  });
  for (int round = 0; round < 4; ++round) {
    generate_options varied = settings;
    if (round % 2 == 1) varied.logprobs = 1;
    if (round >= 2) varied.top_k = 1000;
    std::vector<generation> results;
    EXPECT_NO_THROW(results = llm.generate_batch(prompts, varied));
    EXPECT_TRUE(std::ranges::equal(results, expected, {}, &generation::token_ids, &generation::token_ids));
  }
  done = true;
  EXPECT_GT(neighbour.get(), 0);
}

TEST_F(Cuda, TheDeviceHoldsNoMoreThanTheModelSays) {
  const config file = config::from_text(
      R"({"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 256, "head_dim": 64,
                                            "num_attention_heads": 4, "intermediate_size": 512, "vocab_size": 4096})",
      "test");
  const auto use = [&] {
    language_model llm = load_random(file, options);
    for (int sequences = 1; sequences <= 256; sequences += sequences < 8 ? 1 : 8) {
      for (const float top_p : {1.0F, 0.5F})
        llm.generate(std::vector<token_id>{1},
                     {.max_tokens = 8, .temperature = 1, .top_p = top_p, .ignore_eos = true, .n = sequences});
    }
    return llm;
  };
  const auto free_bytes = [] {
    std::size_t free = 0;
    std::size_t total = 0;
    cuda_kernels::check(cudaMemGetInfo(&free, &total), "querying memory");
    return free;
  };
  options.memory_limit = std::size_t{1} << 30U;
  load_random(file, options)
      .generate(std::vector<token_id>(100, 1));  // The context and the code are the process's.
  const std::size_t before = free_bytes();
  const language_model llm = use();
  const memory_need& need = llm.info().memory;
  RecordProperty("other_bytes_used", std::to_string(before - free_bytes() - need.block_bytes()));
  RecordProperty("other_bytes", std::to_string(need.other_bytes));
  EXPECT_LE(before - free_bytes(), need.total());
  EXPECT_LE(need.total(), options.memory_limit);
}

TEST_F(Cuda, CacheOffsetsPass32Bits) {
  const std::vector<float> expected = logits(load_folder(folder, options));
  options.cache_tokens = 17'000'000;  // Times 128 elements, in each of four pools.
  std::size_t free = 0;
  std::size_t total = 0;
  cuda_kernels::check(cudaMemGetInfo(&free, &total), "querying memory");
  if (free < (std::size_t{20} << 30U)) GTEST_SKIP() << "needs 20 GiB of GPU memory";
  EXPECT_TRUE(logits(load_folder(folder, options)) == expected);
}

TEST_F(Cuda, FiftyRoundsOfTwoModelsAtOnceReturnTheirMemory) {
  options.cache_tokens = 1 << 16;
  const auto tokens = [&] {
    return load_folder(folder, options).generate("abc", {.max_tokens = 4}).token_ids;
  };
  const std::vector<token_id> alone = tokens();
  std::vector<std::size_t> free(50);
  for (std::size_t& bytes : free) {
    auto other = std::async(std::launch::async, tokens);
    EXPECT_EQ(tokens(), alone);
    EXPECT_EQ(other.get(), alone);
    std::size_t total = 0;
    cuda_kernels::check(cudaMemGetInfo(&bytes, &total), "querying memory");
  }
  EXPECT_GE(free.back(), free.front());
}

TEST_F(Cuda, AHeadSizeThatIsNotBuiltIsNamed) {
  const config file = config::from_text(
      R"({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 1,
                                            "intermediate_size": 8, "vocab_size": 8})",
      "test");
  EXPECT_THAT([&] { load_random(file, options); },
              fails_with("head_dim is 48", "32, 64, 80, 96, 112, 128, 256"));
}

struct heads_of_48 : stagecraft::cuda {
  using head_sizes = std::integer_sequence<int, 48>;
};

TEST_F(Cuda, AModelMayHaveItsOwnHeadSizeAndVariant) {
  const config file = config::from_text(R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 96,
                                            "num_attention_heads": 2, "vocab_size": 301})",
                                        "test");
  const std::vector<float> gpu = logits(load_random<with_variant, heads_of_48>(file, options));
  const std::vector<float> twin = logits(load_random<with_variant, native>(file));
  // About ten values in a row are rounded to 11 bits.
  EXPECT_LE(rms_difference(gpu, twin), rms_difference(twin, std::vector<float>(twin.size())) * 10 / 2048);
}

TEST(Nvtx, IsBehindAnEnvironmentSwitch) {
  unsetenv("STAGECRAFT_NVTX");
  EXPECT_EQ(nvtx_profiler::from_environment(), nullptr);
  setenv("STAGECRAFT_NVTX", "1", 1);
  EXPECT_NE(nvtx_profiler::from_environment(), nullptr);
  if (gpu_problem().empty()) {
    EXPECT_EQ(load_folder(fixture_folder("llama")).generate("a", {.ignore_eos = true}).token_ids.size(), 16);
  }
  unsetenv("STAGECRAFT_NVTX");
}

TEST_F(Cuda, AUsersFunctorIsFusedAndMatchesItsTwin) {
  const lowered_group first =
      inspect<own_family>(config::from_file(folder / "config.json")).decode.at(1).at(0);
  EXPECT_EQ(first.name, "linear+pair_wise+element_wise");
  EXPECT_EQ(first.kernels.size(), 1);
  const std::vector<float> fused = logits(load_folder<own_family>(folder, options));
  const std::vector<float> twin = logits(load_folder<own_family, native>(folder));
  EXPECT_LE(rms_difference(fused, twin), 1.5 * expected_floats("llama", "error_float16")[0]);
  options.fuse = false;
  EXPECT_TRUE(logits(load_folder<own_family>(folder, options)) == fused);
}

}  // namespace cuda_model_test
