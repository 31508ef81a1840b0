#include "stagecraft/engine/scheduler.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <string>
#include <vector>

#include "stagecraft/core/require.hpp"

namespace scheduler_test {

using namespace stagecraft;
using testing::ElementsAre;

/// Plays the model's part: every drawn token is 0, and arrives before the next step.
struct driver {
  explicit driver(const batch_limits& limits) : queue(limits, true) {}

  void add(int prompt_length, int new_tokens, token_id fill = -1) {
    token_sequence& added = all.emplace_back();
    added.rank = all.size();
    added.tokens.assign(prompt_length, fill >= 0 ? fill : static_cast<token_id>(all.size()));
    added.planned_length = prompt_length + new_tokens - 1;
    added.next_output = prompt_length - 1;
    queue.add(added);
  }

  /// Each part as "name start+count", where the sequences are a, b, c...
  std::vector<std::string> step() {
    std::vector<std::string> parts;
    for (const scheduled& part : queue.plan(true).parts) {
      parts.push_back(fmt::format("{} {}+{}", static_cast<char>('a' + part.owner->rank - 1), part.start,
                                  part.ids.size()));
      if (part.outputs > 0) part.owner->tokens.push_back(0);
    }
    return parts;
  }

  scheduler queue;
  std::deque<token_sequence> all;
};

TEST(Scheduler, DecodesGoFirstAndPromptsAreCutToTheBudget) {
  driver test({10, 3, 3, 100, 4});
  test.add(25, 2);
  test.add(2, 9);
  test.add(14, 1);
  test.add(3, 1);
  EXPECT_THAT(test.step(), ElementsAre("a 0+10"));
  EXPECT_THAT(test.step(), ElementsAre("a 10+10"));
  EXPECT_THAT(test.step(), ElementsAre("a 20+5", "b 0+2", "c 0+3"));
  EXPECT_THAT(test.step(), ElementsAre("a 25+1", "b 2+1", "c 3+8"));
  EXPECT_THAT(test.step(), ElementsAre("b 3+1", "c 11+3", "d 0+3"));
}

TEST(Scheduler, AdmissionHaltsAtTheFirstThatDoesNotFit) {
  driver test({100, 8, 8, 6, 4});
  test.add(8, 3);
  test.add(20, 1);
  test.add(1, 1);
  EXPECT_THAT(test.step(), ElementsAre("a 0+8"));
  EXPECT_THAT(test.step(), ElementsAre("a 8+1"));
  EXPECT_THAT(test.step(), ElementsAre("a 9+1"));
  EXPECT_THAT(test.step(), ElementsAre("b 0+20", "c 0+1"));
}

TEST(Scheduler, TheNewestIsPreemptedAndGoesOnFromWhatIsStillCached) {
  driver test({100, 8, 8, 4, 4});
  test.add(7, 4);
  test.add(7, 4);
  test.add(9, 1);
  EXPECT_THAT(test.step(), ElementsAre("a 0+7", "b 0+7"));
  EXPECT_THAT(test.step(), ElementsAre("a 7+1", "b 7+1"));
  EXPECT_THAT(test.step(), ElementsAre("a 8+1"));
  EXPECT_EQ(test.queue.preemptions(), 1);
  EXPECT_THAT(test.step(), ElementsAre("a 9+1"));
  EXPECT_THAT(test.step(), ElementsAre("b 4+5"));
}

TEST(Scheduler, ThePrefixThatHasLainUnusedLongestIsEvictedFromItsEnd) {
  driver test({100, 1, 1, 6, 4});
  for (const token_id fill : {7, 8, 9, 8, 7}) test.add(9, 1, fill);
  for (int i = 0; i < 3; ++i) test.step();
  EXPECT_THAT(test.step(), ElementsAre("d 8+1"));
  EXPECT_THAT(test.step(), ElementsAre("e 4+5"));
}

TEST(Scheduler, AStepIsPlannedBeforeTheLastOnesTokensAreKnown) {
  driver test({100, 8, 8, 10, 4});
  test.add(2, 5);
  test.add(2, 5);
  test.add(2, 5);
  test.all[1].runs_ahead = false;
  test.queue.plan(true);
  const step_plan& ahead = test.queue.plan(false);
  ASSERT_EQ(ahead.parts.size(), 2);
  EXPECT_THAT(ahead.parts[0].ids, ElementsAre(sampled_at(0)));
  EXPECT_THAT(ahead.parts[1].ids, ElementsAre(sampled_at(2)));
  EXPECT_TRUE(test.queue.plan(false).parts.empty());
}

}  // namespace scheduler_test
