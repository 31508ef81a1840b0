#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/sampling_suite.hpp"
#include "stagecraft/kernels/cuda/sampler.cuh"
#include "support/device_array.cuh"

namespace stagecraft::test {

struct cuda_sampler {
  static bool available() { return has_gpu(); }

  template <class T>
  static std::shared_ptr<void> copy(const std::vector<T>& values) {
    void* memory = nullptr;
    cuda_kernels::check(cudaMalloc(&memory, values.size() * sizeof(T)), "allocating");
    const std::shared_ptr<void> owner(memory, cudaFree);
    cuda_kernels::check(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyDefault),
                        "copying");
    cuda_kernels::check(cudaDeviceSynchronize(), "copying");
    return owner;
  }
  template <class T>
  static std::vector<T> read(const T* values, int count) {
    std::vector<T> copied(count);
    cuda_kernels::check(cudaDeviceSynchronize(), "sampling");
    cuda_kernels::check(cudaMemcpy(copied.data(), values, count * sizeof(T), cudaMemcpyDeviceToHost),
                        "copying");
    return copied;
  }
  template <class T>
  static void run(const sampling_call<T>& call, const auto&... processor) {
    cuda_kernels::sample_tokens(call, cuda_kernels::make_stream().get(), processor...);
  }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cuda, Sampler, cuda_sampler);

class CudaSampler : public Sampler<cuda_sampler> {
 protected:
  template <class T = float>
  static void expect_twin(const sampling_problem& problem) {
    expect_same(solve<cuda_sampler, T>(problem), solve<native_sampler, T>(problem));
  }
};

TEST_F(CudaSampler, AgreesWithTheTwinOnShortRows) {
  std::uint64_t seed = 0;
  for (const int vocabulary : {1, 2, 31, 33, 255, 257, 2047, 2048, 2049}) {
    for (int round = 0; round < 2; ++round, ++seed) {
      SCOPED_TRACE(seed);
      expect_twin(random_problem(60, vocabulary, 4, seed));
    }
  }
}

// Enough draws that some land in the bin where a nucleus ends.
TEST_F(CudaSampler, AgreesWithTheTwinOverManyDraws) {
  sampling_problem problem = random_problem(100, 200, 1000, 0);
  for (std::size_t i = 0; i < problem.rows.size(); ++i)
    problem.rows[i].settings.top_p = (static_cast<float>(i) + 0.37F) / 100;
  expect_twin(problem);
}

TEST_F(CudaSampler, AgreesWithTheTwinOnLongRows) {
  std::uint64_t seed = 100;
  for (const int vocabulary : {32000, 50257, 32769, 65535, 65536, 65537, 128256, 262144}) {
    SCOPED_TRACE(seed);
    expect_twin(random_problem(40, vocabulary, 2, seed++));
  }
}

TEST_F(CudaSampler, TakesSixteenBitLogits) {
  for (const std::uint64_t seed : {0, 1}) {
    expect_twin<__half>(random_problem(30, 9001, 3, seed));
    expect_twin<__nv_bfloat16>(random_problem(30, 9001, 3, seed));
  }
  for (const float temperature : {1e-3F, 1e-4F, 1e-5F, 0.0F}) {
    EXPECT_THAT((solve<cuda_sampler, __half>({{{{10, 30, 20}, {temperature}}}, 50}).tokens),
                testing::Each(1));
  }
}

TEST_F(CudaSampler, AGraphReadsNewRequestsAndCallsTheHostAtEachReplay) {
  sampling_problem problem = random_problem(5, 3000, 2, 1);
  const placed_problem<cuda_sampler> placed(problem);
  int shift = 0;
  const auto edit = [&](int row, std::span<float> logits) { logits[row + shift] = 4; };
  cuda_kernels::host_processor processor(5, 3000, edit);
  const cuda_kernels::owned_stream stream = cuda_kernels::make_stream();
  const cuda_kernels::owned_graph graph = cuda_kernels::capture(
      stream.get(), [&] { cuda_kernels::sample_tokens(placed.call, stream.get(), processor); });
  for (; shift < 3; ++shift) {
    std::vector<sampling_request> requests;
    requests.reserve(problem.rows.size());
    for (sampling_row& row : problem.rows) requests.push_back({row.settings, ++row.position});
    cuda_kernels::check(
        cudaMemcpyAsync(const_cast<sampling_request*>(placed.call.requests), requests.data(),
                        requests.size() * sizeof(sampling_request), cudaMemcpyHostToDevice, stream.get()),
        "copying");
    cuda_kernels::check(cudaGraphLaunch(graph.get(), stream.get()), "replaying");
    expect_same(placed.outcome(), solve<native_sampler>(problem, edit));
  }
}

TEST_F(CudaSampler, AHostProcessorsExceptionFailsOnlyItsRow) {
  const sampling_row row{{1, 2, 3}};
  const placed_problem<cuda_sampler> placed({{row, row}});
  cuda_kernels::host_processor processor(2, 3, [](int index, std::span<float> logits) {
    if (index == 0) throw std::domain_error("mine");
    logits[1] = INFINITY;
  });
  const cuda_kernels::owned_stream stream = cuda_kernels::make_stream();
  cuda_kernels::sample_tokens(placed.call, stream.get(), processor);
  EXPECT_THAT(placed.outcome().tokens, testing::ElementsAre(no_token, 1));
  EXPECT_THROW(processor.rethrow(), std::domain_error);
  EXPECT_NO_THROW(processor.rethrow());

  const placed_problem<cuda_sampler> larger({{row, row, row}});
  EXPECT_THAT([&] { cuda_kernels::sample_tokens(larger.call, stream.get(), processor); },
              fails_with("3 rows", "made for 2"));
}

}  // namespace stagecraft::test
