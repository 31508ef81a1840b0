#include "stagecraft/engine/halves.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <span>
#include <vector>

namespace halves_test {

using namespace stagecraft;

constexpr std::array<token_id, 100> any_ids{};

std::vector<chunk> chunks_of(const std::vector<int>& sizes) {
  std::vector<chunk> all(sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) all[i].ids = std::span(any_ids).first(sizes[i]);
  return all;
}

TEST(Halves, AreCutBetweenSequencesUnlessThatIsLopsided) {
  EXPECT_EQ(detail::first_half_of(chunks_of({1}), 1), 0);
  EXPECT_EQ(detail::first_half_of(chunks_of({1, 1, 1, 1, 1}), 5), 2);
  EXPECT_EQ(detail::first_half_of(chunks_of({30, 50}), 80), 30);
  EXPECT_EQ(detail::first_half_of(chunks_of({29, 51}), 80), 40);
  std::vector<chunk> guessing = chunks_of({1, 7});
  guessing[1].guesses = 6;
  EXPECT_EQ(detail::first_half_of(guessing, 8), 1);
}

TEST(Halves, ACutSequenceKeepsItsTargetsAndDrawsInTheSecond) {
  const std::array<token_id, 7> targets{10, 11, 12, 13, 14, 15, 16};
  const chunk whole{.ids = std::span(any_ids).first(10),
                    .start = 20,
                    .pages = {},
                    .outputs = 8,
                    .targets = targets,
                    .late_mask = true};
  std::vector<chunk> kept;
  const auto [a, b] = detail::halves_of({{&whole, 1}, {.tokens = 10, .sequences = 1, .outputs = 8}}, 5, kept);
  EXPECT_THAT(a.chunks[0].targets, testing::ElementsAre(10, 11, 12));
  EXPECT_THAT(b.chunks[0].targets, testing::ElementsAre(13, 14, 15, 16));
  EXPECT_THAT((std::array{a.shape.outputs, b.first_output, b.shape.outputs}), testing::ElementsAre(3, 3, 5));
  EXPECT_THAT((std::array{a.shape.late_masks, b.shape.late_masks}), testing::ElementsAre(0, 1));
  EXPECT_EQ(b.chunks[0].start, 25);
  EXPECT_EQ(a.chunks[0].planned_length, 30);
}

}  // namespace halves_test
