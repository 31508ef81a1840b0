#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "support/errors.hpp"
#include "support/random_model.hpp"
#include "support/ranks.hpp"

namespace rank_failure_test {

using namespace stagecraft;
using namespace stagecraft::test;
using namespace std::chrono_literals;

template <class... Texts>
auto each_says(const Texts&... texts) {
  return testing::Each(testing::AllOf(testing::HasSubstr(texts)...));
}

TEST(Refusal, ASplitMustDivide) {
  const auto errors = [](const char* family, const parallel_options& split, int ranks = 0) {
    return errors_of_job(split, fixture_loader(family), {}, ranks);
  };
  EXPECT_THAT(errors("llama", {.tensor = 3}), each_says("4 attention heads", "3 tensor ranks"));
  EXPECT_THAT(errors("baichuan_13b", {.tensor = 3}), each_says("gate_proj", "40 pairs", "3 tensor ranks"));
  EXPECT_THAT(errors("qwen3_moe", {.tensor = 2, .spread_experts = true}),
              each_says("9 experts", "2 tensor ranks"));
  EXPECT_THAT(errors("llama", {.pipeline = 3}), each_says("2 layers", "3 pipeline stages"));
  EXPECT_THAT(errors("llama", {.tensor = 2, .pipeline = 2}, 3), each_says("need 4 ranks, and there are 3"));
  EXPECT_THAT(errors("llama", {.pipeline = 2, .overlap = true}), each_says("more than one tensor rank"));
  const random_model made(
      R"({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 48, "vocab_size": 9,
      "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 8})");
  EXPECT_THAT(errors_of_job({.tensor = 2},
                            [&](const parallel_options& own) {
                              return load_parallel(made.file, made.tensors, own, rank_options());
                            }),
              each_says("3 KV heads", "2 tensor ranks"));
}

TEST(Refusal, ATransportServesNoJobAfterOneHasFailed) {
  const auto twice = [](const parallel_options& own) {
    EXPECT_THROW(fixture_loader("nowhere")(own), error);
    return fixture_loader("llama")(own);
  };
  EXPECT_THAT(errors_of_job({.tensor = 2}, twice), each_says("a job has failed on this transport"));
}

TEST(Refusal, RanksMustAgree) {
  const auto errors = [](const rank_loader& first, const rank_loader& second) {
    return errors_of_job({.tensor = 2}, [&](const parallel_options& own) {
      return own.ranks->rank() == 0 ? first(own) : second(own);
    });
  };
  const rank_loader usual = fixture_loader("llama");
  load_options options = rank_options();
  options.max_batch_tokens = 77;
  EXPECT_THAT(errors(usual, fixture_loader("llama", options)),
              each_says("rank 1: max_batch_tokens is 77 here, but 128 on rank 0"));
  EXPECT_THAT(errors(usual, fixture_loader("llama", rank_options("cpu_bfloat16"))),
              each_says("element type is bfloat16 here, but float32"));
  EXPECT_THAT(errors(usual, fixture_loader("qwen3")), each_says("rank 1: the config's"));
  EXPECT_THAT(errors(usual, fixture_loader("nowhere")), each_says("rank 1: cannot open", "nowhere"));
  const auto seeded = [](unsigned seed) {
    return [seed](const parallel_options& own) {
      const random_model made(divisible_configs().front(), seed);
      return load_parallel(made.file, made.tensors, own, rank_options());
    };
  };
  EXPECT_THAT(errors(seeded(0), seeded(1)),
              each_says("tensor lm_head.weight is float32 [150, 128] with checksum"));
}

/// Passes packets on until it is cut.
class fragile_transport final : public transport {
 public:
  fragile_transport(std::shared_ptr<transport> inner, const std::atomic<bool>& is_cut)
      : inner_(std::move(inner)), is_cut_(is_cut) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void send(int to, std::shared_ptr<const packet> bytes) override {
    if (!is_cut_) inner_->send(to, std::move(bytes));
  }
  std::optional<packet> poll(int from) override { return inner_->poll(from); }

 private:
  std::shared_ptr<transport> inner_;
  const std::atomic<bool>& is_cut_;
};

TEST(Failure, ASilentRankEndsRequestsAndTellsAnIdleEngine) {
  for (const bool idles : {false, true}) {
    std::atomic<bool> is_cut = false;
    std::promise<std::string> told;
    const auto load = [&](parallel_options own) {
      if (own.ranks->rank() == 0) own.on_failure = [&](const std::string& cause) { told.set_value(cause); };
      if (own.ranks->rank() == 3) own.ranks = std::make_shared<fragile_transport>(own.ranks, is_cut);
      return fixture_loader("llama")(own);
    };
    const auto use = [&](language_model& llm) {
      is_cut = true;
      if (idles) {
        EXPECT_THAT(told.get_future().get(), testing::HasSubstr("rank 3 has died or stopped"));
      }
      llm.generate(std::vector<token_id>{1, 2}, {.max_tokens = 5});
    };
    EXPECT_THAT(errors_of_job({.tensor = 2, .pipeline = 2, .patience = 2s}, load, use),
                each_says("rank 3 has died or stopped"));
  }
}

TEST(Failure, ARankThatIsAliveButStuckEndsTheJob) {
  const auto links = thread_transport::make(2);
  communicator waiting(links[0], 1s);
  communicator stuck(links[1], 1s);
  const communicator::working busy(stuck);
  EXPECT_THAT([&] { waiting.receive(1, topic::tensors); }, fails_with("rank 1 has stalled"));
  EXPECT_THAT([&] { stuck.note_progress(); }, fails_with("rank 1 has stalled"));
}

TEST(Failure, NeitherIdlingNorSlowProgressIsOne) {
  const auto links = thread_transport::make(2);
  const auto slow = std::async(std::launch::async, [&] {
    communicator ranks(links[1], 2s);
    const communicator::working busy(ranks);
    for (int i = 0; i < 30; ++i) {
      std::this_thread::sleep_for(100ms);
      ranks.note_progress();
    }
    ranks.send(0, topic::tensors, packet(3));
  });
  communicator ranks(links[0], 2s);
  EXPECT_EQ(ranks.receive(1, topic::tensors).size(), 3);
  EXPECT_THAT([&] { ranks.receive(1, topic::tensors); }, fails_with("rank 1 has left"));
  slow.wait();
}

}  // namespace rank_failure_test
