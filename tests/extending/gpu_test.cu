#include <gmock/gmock.h>

#include "changed_llama.hpp"
#include "guides/causal_convolution.cuh"
#include "guides/granite.hpp"
#include "guides/own_activation.hpp"

namespace stagecraft::test {
namespace {

/// Only the kernels that the fixture needs.
using small_cuda = detail::narrow_cuda<64, element_type::bf16>;

struct hip : small_cuda {
  static constexpr std::string_view name = "hip";
};

class OwnKernels : public OnBackend {};

TEST_P(OwnKernels, AConvolutionRunsItsOwnFormInGraphs) {
  options.edits = {guide::with_convolution<guide::gpu_convolution>({})};
  options.extra_weights = {open_safetensors(change_file("convolution.safetensors"))};
  language_model llm = load_llama();
  EXPECT_THAT(llm.info().ops.on_host, testing::IsEmpty());
  EXPECT_EQ(llm.info().queue_depth, 2);
  expect_recorded_logits(llm, "convolved");
  expect_engine_carries_state(options);
}

TEST_P(OwnKernels, AnActivationIsFusedIntoItsLinear) {
  group_log log;
  options.ranges = &log;
  language_model llm = load_folder<guide::hard_swish_llama, hip>(fixture_folder("llama"), options);
  EXPECT_EQ(llm.info().backend, "hip");
  llm.generate(std::vector<token_id>{5}, {1});
  EXPECT_EQ(log.count("rms_norm+linear+pair_wise"), 2);
  expect_recorded_logits(llm, "hard_swish");
}

TEST_P(OwnKernels, GraniteMatchesTransformers) {
  language_model llm = load_weights<guide::granite, small_cuda>(
      granite_settings(), *open_checkpoint(fixture_folder("llama")), options);
  expect_recorded_logits(llm, "granite");
}

INSTANTIATE_TEST_SUITE_P(Gpu, OwnKernels, testing::Values("bfloat16"), backend_name());

}  // namespace
}  // namespace stagecraft::test
