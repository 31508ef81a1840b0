#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <span>

#include "kernels/sampling_suite.hpp"

namespace stagecraft::test {

INSTANTIATE_TYPED_TEST_SUITE_P(Native, Sampler, native_sampler);

TEST(NativeSampler, AgreesWithSorting) {
  std::uint64_t seed = 0;
  for (const int vocabulary : {1, 2, 31, 33, 301, 4097}) {
    for (int round = 0; round < 6; ++round, ++seed) {
      SCOPED_TRACE(seed);
      const sampling_problem problem = random_problem(40, vocabulary, 8, seed);
      expect_same(solve<native_sampler>(problem), reference_outcome(problem));
    }
  }
}

TEST(NativeSampler, AProcessorMayEditWholeRows) {
  const sampling_row row{{1, 2, 3}};
  const auto favour = [](int index, std::span<float> logits) { logits[index] = logits.back() + 1; };
  EXPECT_THAT(solve<native_sampler>({{row, row}}, favour).tokens, testing::ElementsAre(0, 1));
}

TEST(SamplingSettings, RangesAreChecked) {
  const auto checking = [](auto settings) { return [settings] { check_sampling(settings); }; };
  EXPECT_NO_THROW(check_sampling(sampling_settings{0, 0, -1, 1, 1}));
  EXPECT_NO_THROW(check_sampling(logit_rules{.frequency_penalty = -2, .presence_penalty = 2}));
  EXPECT_THAT(checking(sampling_settings{.temperature = INFINITY}), fails_with("temperature is inf"));
  EXPECT_THAT(checking(sampling_settings{.top_k = -2}), fails_with("top_k is -2"));
  for (const float bad : {0.0F, 1.5F, NAN})
    EXPECT_THAT(checking(sampling_settings{.top_p = bad}), fails_with("top_p"));
  for (const float bad : {-0.1F, 1.5F, NAN})
    EXPECT_THAT(checking(sampling_settings{.min_p = bad}), fails_with("min_p"));
  EXPECT_THAT(checking(logit_rules{.repetition_penalty = 0}), fails_with("repetition_penalty is 0"));
  EXPECT_THAT(checking(logit_rules{.frequency_penalty = 2.5F}), fails_with("frequency_penalty is 2.5"));
  EXPECT_THAT(checking(logit_rules{.presence_penalty = NAN}), fails_with("presence_penalty"));
}

}  // namespace stagecraft::test
