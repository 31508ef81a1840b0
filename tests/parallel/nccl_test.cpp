// NCCL with one rank, which is all that one GPU allows.
#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <numeric>
#include <set>
#include <thread>
#include <vector>

#include "stagecraft/engine/ngram_lookup.hpp"
#include "support/errors.hpp"
#include "support/rank_requests.hpp"

#ifdef STAGECRAFT_HAS_NCCL
#include "stagecraft/parallel/nccl_exchange.cuh"
#endif

namespace nccl_test {

#ifndef STAGECRAFT_HAS_NCCL

TEST(Nccl, NeedsItsLibrary) { GTEST_SKIP() << "this build has no NCCL"; }

#else

using namespace stagecraft;
using namespace stagecraft::test;
using namespace std::chrono_literals;
using cuda_kernels::check;

/// A lone rank's sum moves nothing. This takes the values away for a while, so that a kernel which runs too
/// early or too late spoils the result.
class slow_exchange final : public exchange {
 public:
  explicit slow_exchange(std::shared_ptr<exchange> inner) : inner_(std::move(inner)) {}

  void start(const transfer& moved, const any_step& on) override {
    auto* const stream = static_cast<cudaStream_t>(on.link->stream());
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(stream, &status), "asking of a stream");
    ++(status == cudaStreamCaptureStatusActive ? captured : direct);
    streams.insert(stream);
    const tensor& values = moved.values;
    const std::size_t bytes = values.elements(on.batch->rows_of(values)) * size_of(values.type);
    ASSERT_LE(bytes, room);
    check(cudaMemcpyAsync(away_.get(), values.data, bytes, cudaMemcpyDefault, stream), "copying");
    check(cudaMemsetAsync(values.data, 0xff, bytes, stream), "writing NaN");
    check(cudaMemsetAsync(away_.get() + room, 0, room, stream), "passing time");
    check(cudaMemcpyAsync(values.data, away_.get(), bytes, cudaMemcpyDefault, stream), "copying");
    inner_->start(moved, on);
  }
  void finish(const transfer& moved, const any_step& on) override { inner_->finish(moved, on); }

  int captured = 0;
  int direct = 0;
  std::set<cudaStream_t> streams;

 private:
  static constexpr std::size_t room = std::size_t{2} << 20U;

  std::shared_ptr<exchange> inner_;
  cuda_kernels::pinned_memory away_ = cuda_kernels::allocate_pinned(2 * room);
};

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
    if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
    nccl_ = nccl_exchange::make(alone_, {}, 0);
  }

  communicator alone_{thread_transport::make(1).front(), 20s};
  std::shared_ptr<exchange> nccl_;
};

TEST_F(Nccl, RunsInsideGraphs) {
  const parallel_options split{.gpu_exchange = nccl_exchange::make};
  for (const char* type : {"bfloat16", "float16"}) {
    for (const int longest_chunk : {1, 40}) {
      run_job(split, fixture_loader("llama", rank_options(type)),
              [&](language_model& llm) { expect_fixture_logits(llm, "llama", longest_chunk); });
    }
  }
  expect_plain_results(split, rank_options("bfloat16"));
}

TEST_F(Nccl, OverlapOnASecondStreamChangesNoBit) {
  const random_model made(divisible_configs().back());
  const cuda_kernels::owned_stream stream = cuda_kernels::make_stream();
  load_options options = rank_options("bfloat16");
  options.max_sequences = 24;
  options.stream = stream.get();
  options.share = {.peers = nccl_};
  language_model whole = load_weights(made.file, made.tensors, options);
  const auto slow = std::make_shared<slow_exchange>(nccl_);
  options.share = {.peers = slow, .overlaps = true};
  language_model halved = load_weights(made.file, made.tensors, options);

  // They end one by one, so the graphs have every amount of padding, and tokens are fed across the cut.
  const auto tokens_of = [&](language_model& llm) {
    std::vector<request_handle> requests;
    for (int i = 0; i < 21; ++i) {
      requests.push_back(llm.submit(
          std::vector(made.ids.begin() + i, made.ids.begin() + (2 * i) + 1),
          {.max_tokens = 6 + (2 * i), .temperature = 1, .seed = requests.size(), .ignore_eos = true}));
    }
    std::vector<std::vector<token_id> > all(requests.size());
    std::ranges::transform(requests, all.begin(), [](request_handle& one) { return one.get().token_ids; });
    return all;
  };
  EXPECT_EQ(tokens_of(halved), tokens_of(whole));
  const std::unique_ptr<model> expected = std::move(whole).take_model();
  const std::unique_ptr<model> runner = std::move(halved).take_model();
  for (const int longest_chunk : {1, 3, 40})
    EXPECT_TRUE(ragged_logits(*runner, made.ids, longest_chunk) ==
                ragged_logits(*expected, made.ids, longest_chunk));
  EXPECT_GT(slow->captured, 0);
  EXPECT_GT(slow->direct, 0);
  EXPECT_THAT(slow->streams, testing::ElementsAre(testing::Ne(stream.get())));
}

TEST_F(Nccl, OverlappedRequestsGetPlainResults) {
  for (const bool guesses : {false, true}) {
    load_options options = crowded(rank_options("bfloat16"));
    options.share = {.peers = std::make_shared<slow_exchange>(nccl_), .overlaps = true};
    if (guesses) options.engine.speculation.drafts = ngram_lookup();
    language_model llm = load_folder(fixture_folder("llama"), options);
    expect_plain_results(llm);
  }
}

TEST_F(Nccl, AnAbortEndsAnotherThreadsCalls) {
  load_options options = rank_options("bfloat16");
  options.eager = true;
  options.share = {.peers = nccl_};
  const std::unique_ptr<model> runner = load_folder(fixture_folder("llama"), options).take_model();
  std::promise<void> stepped;
  const auto aborting = std::async(std::launch::async, [&, begun = stepped.get_future()] {
    begun.wait_for(20s);
    std::this_thread::sleep_for(5ms);
    nccl_->abandon();
  });
  const std::vector<token_id> ids{1, 2, 3};
  ragged_logits(*runner, ids, 1);
  stepped.set_value();
  const auto keep_stepping = [&] {
    while (true) ragged_logits(*runner, ids, 1);
  };
  EXPECT_THAT(keep_stepping, fails_with("nccl: the job has failed"));
}

TEST_F(Nccl, ConnectingEndsWhenTheOtherRankFails) {
  const auto links = thread_transport::make(2);
  const auto failing = std::async(std::launch::async, [&] {
    communicator ranks(links[1], 20s);
    ranks.all_gather({});
    std::this_thread::sleep_for(500ms);
    EXPECT_THROW(ranks.or_fail([] { fail("it has no GPU"); }), error);
  });
  communicator ranks(links[0], 20s);
  EXPECT_THAT([&] { nccl_exchange::make(ranks, {0, 2, 1}, 0); }, fails_with("rank 1: it has no GPU"));
}

#endif

}  // namespace nccl_test
