#include "stagecraft/engine/generator.hpp"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <deque>
#include <vector>

#include "support/errors.hpp"

namespace generator_test {

using namespace stagecraft;

constexpr int vocabulary = 11;

token_id successor(std::span<const token_id> text) {
  unsigned hash = 0;
  for (const token_id id : text) hash = (hash * 31) + id + 1;
  return static_cast<token_id>(hash % vocabulary);
}

/// Keeps token ids where a model keeps keys, so a wrong page, position or fed-back token changes its output.
class scripted_model : public model {
 public:
  scripted_model(const batch_limits& limits, int depth)
      : info_{.family = "",
              .backend = "",
              .vocab_size = vocabulary,
              .max_context = limits.pages * limits.page_tokens,
              .limits = limits,
              .queue_depth = depth},
        cache_(info_.max_context),
        block_(batch_packer::most_bytes(limits)),
        sampled_(limits.outputs) {}

  [[nodiscard]] const model_info& info() const override { return info_; }

  void submit(std::span<const chunk> chunks) override {
    require(std::ssize(queue_) < info_.queue_depth, "too many steps");
    batch_view batch = batch_packer::view(packer_.pack(chunks, info_, block_.data()), block_.data());
    batch.sampled = sampled_.data();
    batch.results = queue_.emplace_back(batch.outputs).data();
    const auto cell = [&](int token, int position) -> token_id& {
      const int size = info_.limits.page_tokens;
      return cache_[(batch.pages_of(batch.sequence_of[token])[position / size] * size) + (position % size)];
    };
    for (int token = 0; token < batch.tokens; ++token) cell(token, batch.positions[token]) = batch.id(token);
    for (int output = 0; output < batch.outputs; ++output) {
      const int token = batch.requests[output].token;
      std::vector<token_id> text;
      for (int position = 0; position <= batch.positions[token]; ++position)
        text.push_back(cell(token, position));
      batch.publish(output, successor(text));
    }
  }

  std::vector<output_result> wait() override {
    auto results = std::move(queue_.at(0));
    queue_.pop_front();
    return results;
  }

  std::vector<float> logits() override { return {}; }

 private:
  model_info info_;
  std::vector<token_id> cache_;
  std::vector<std::byte> block_;
  std::vector<token_id> sampled_;
  batch_packer packer_;
  std::deque<std::vector<output_result>> queue_;
};

RC_GTEST_PROP(Generator, EveryRequestGetsWhatAPlainLoopGives, ()) {
  const auto between = [](int low, int high) {
    return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
  };
  const int sequences = between(1, 5);
  scripted_model runner({sequences + between(0, 9), sequences, sequences, between(2, 12), between(1, 6)},
                        between(1, 2));
  const int context = runner.info().max_context;
  std::vector<std::vector<token_id>> prompts(between(0, 12));
  const std::vector<token_id> end_tokens{3};
  std::vector<request> requests;
  for (auto& prompt : prompts) {
    prompt.resize(between(1, std::min(context - 1, 20)));
    for (token_id& id : prompt) id = between(0, vocabulary - 1);
    requests.push_back({prompt, between(1, 15), {}, end_tokens});
  }
  const std::vector<completion> results = generator::run(runner, requests);
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    std::vector<token_id> text = prompts[i];
    std::vector<token_id> made;
    while (std::ssize(made) < requests[i].max_tokens && std::ssize(text) < context &&
           (made.empty() || made.back() != 3)) {
      made.push_back(text.emplace_back(successor(text)));
    }
    RC_ASSERT(results[i].token_ids == made);
    RC_ASSERT((results[i].finish == finish_reason::stop) == (made.back() == 3));
  }
}

TEST(Step, AChunkThatWouldReadOrWriteOutOfBoundsIsRefused) {
  scripted_model runner({4, 2, 2, 3, 2}, 1);
  const auto submit = [&](const std::vector<token_id>& ids, int start, const std::vector<int>& pages,
                          int outputs) {
    return [=, &runner] { runner.submit(std::vector<chunk>{{ids, start, pages, outputs}}); };
  };
  EXPECT_THAT(submit({1, 1, 1}, 0, {0}, 1), test::fails_with("1 pages and needs 2"));
  EXPECT_THAT(submit({1}, 0, {3}, 1), test::fails_with("page 3"));
  EXPECT_THAT(submit({1}, 6, {0, 1, 2, 0}, 1), test::fails_with("position 6"));
  EXPECT_THAT(submit({1}, 0, {0}, 2), test::fails_with("2 outputs"));
  EXPECT_THAT(submit({1, 1, 1, 1, 1}, 0, {0, 1, 2}, 1), test::fails_with("5 tokens"));
  EXPECT_THAT(submit({sampled_at(0)}, 0, {0}, 1), test::fails_with("vocabulary"));
}

}  // namespace generator_test
