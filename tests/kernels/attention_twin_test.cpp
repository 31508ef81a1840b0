#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/native/attention.hpp"
#include "stagecraft/layers/rotary_config.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace attention_twin_test {

using namespace stagecraft;
using testing::FloatNear;
using testing::Pointwise;

TEST(Rotary, EveryKindMatchesTransformers) {
  const auto cases =
      nlohmann::json::parse(test::read_file(STAGECRAFT_SOURCE_DIR "/tests/kernels/rotary_cases.json"));
  ASSERT_EQ(cases.size(), 15);
  for (const auto& one : cases) {
    const config file = config::from_text(one["config"].dump(), "case");
    rotary_settings settings = rotary_config(file, {1, 1, 32}, file.size("max_position_embeddings")).settings;
    settings.interleaved = one["interleaved"];
    const rotation_table table = settings.table();
    const int length = one["positions"].back().get<int>() + 1;
    for (std::size_t i = 0; i < one["positions"].size(); ++i) {
      const int position = one["positions"][i];
      std::vector<float> head(32);
      for (int j = 0; j < 32; ++j) head[j] = std::sin(static_cast<float>(j + 1));
      native_kernels::rotate({head.data(), 32}, table.view(table.frequencies().data()), position, length);
      // A frequency's last bits, times the position.
      EXPECT_THAT(
          head, Pointwise(FloatNear(2e-6F + (2e-7F * position)), one["rotated"][i].get<std::vector<float>>()))
          << one["config"] << " at " << position;
    }
  }
}

TEST(Rotary, BadScalingIsNamed) {
  const auto read = [](const char* text) {
    return [text] { rotary_config(config::from_text(text, "c"), {1, 1, 8}, 64); };
  };
  EXPECT_THAT(read(R"({"rope_scaling": {"type": "linear"}})"),
              test::fails_with("rope_scaling.factor is missing"));
  EXPECT_THAT(read(R"({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}})"),
              test::fails_with("short_factor", "4 numbers"));
  EXPECT_THAT(read(R"({"partial_rotary_factor": 2})"), test::fails_with("partial_rotary_factor"));
}

/// The weights that a query at position 9 gives ten keys with these scores. Value `i` is the `i`th unit
/// vector.
template <class Variant>
std::vector<float> weights_of(const Variant& variant, const std::vector<float>& scores, int head = 0) {
  constexpr int size = 16;
  std::vector<float> keys(10 * size);
  std::vector<float> values(10 * size);
  for (int i = 0; i < 10; ++i) {
    keys[i * size] = scores[i];
    values[(i * size) + i] = 1;
  }
  std::vector<float> queries(6 * size, 4);  // The scale is a quarter.
  std::vector<float> output(6 * size);
  const int zero = 0;
  const int position = 9;
  const batch_view batch{{1, 1}, nullptr, nullptr, &position, &zero, nullptr, &zero, &zero};
  native_kernels::attend(attention_call<Variant>{{queries.data(), 6 * size},
                                                 {6, 1, size},
                                                 {keys.data(), values.data(), 1, size, 16},
                                                 {output.data(), 6 * size},
                                                 variant},
                         {batch});
  return {output.begin() + (head * size), output.begin() + (head * size) + 10};
}

std::vector<float> softmax(std::vector<float> scores) {
  for (float& score : scores) score = std::exp(score);
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& score : scores) score /= total;
  return scores;
}

const std::vector<float> some_scores{3, -1, 0.5F, 9, 2, -7, 1, 4, 0, 2.5F};

TEST(Variants, AWindowOfFourAtNineSeesSixToNine) {
  EXPECT_THAT(weights_of(causal{}, some_scores), Pointwise(FloatNear(1e-6F), softmax(some_scores)));
  std::vector<float> seen = some_scores;
  std::fill_n(seen.begin(), 6, -INFINITY);
  EXPECT_THAT(weights_of(sliding_window{4}, some_scores), Pointwise(FloatNear(1e-6F), softmax(seen)));
}

TEST(Variants, ZeroDoesNotMeanOff) {
  EXPECT_THAT([] { sliding_window(0); }, test::fails_with("the size is 0"));
  EXPECT_THAT([] { soft_cap(0); }, test::fails_with("the cap is 0"));
}

TEST(Variants, AlibiFollowsASoftCap) {
  const std::vector<float> slopes{1.0F / 4, 1.0F / 16, 1.0F / 64, 1.0F / 256, 1.0F / 2, 1.0F / 8};
  for (int head = 0; head < 6; ++head) {
    std::vector<float> changed = some_scores;
    for (int i = 0; i < 10; ++i)
      changed[i] = (3 * std::tanh(changed[i] / 3)) + (slopes[head] * static_cast<float>(i - 9));
    EXPECT_THAT(weights_of(both{soft_cap(3), alibi(6)}, some_scores, head),
                Pointwise(FloatNear(1e-6F), softmax(changed)));
  }
}

TEST(Variants, ASinkTakesItsShare) {
  const std::vector<float> sink_scores{0, 0, 9, 0, 0, 0};
  std::vector<float> with_sink = some_scores;
  with_sink.push_back(9);
  std::vector<float> expected = softmax(with_sink);
  expected.pop_back();
  EXPECT_THAT(weights_of(sinks{sink_scores.data()}, some_scores, 2), Pointwise(FloatNear(1e-6F), expected));
}

RC_GTEST_PROP(GpuLayout, SegmentsTileTheKeys, ()) {
  const int key = *rc::gen::resize(100, rc::gen::inRange(0, 1 << *rc::gen::element(10, 13, 15, 30)));
  const int segment = gpu_layout::segment_of(key);
  RC_ASSERT(gpu_layout::segment_start(segment) <= key);
  RC_ASSERT(key < gpu_layout::segment_start(segment + 1));
  RC_ASSERT(segment <= key / gpu_layout::shortest_segment);  // The scratch memory counts on this.
}

}  // namespace attention_twin_test
