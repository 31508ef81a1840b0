// Every rank that mpirun starts runs these, with each way to arrange as many.
#include <memory>
#include <string>
#include <vector>

#include "stagecraft/parallel/mpi_transport.hpp"
#include "support/random_model.hpp"
#include "support/ranks.hpp"

#ifdef STAGECRAFT_HAS_NCCL
#include "stagecraft/parallel/nccl_exchange.cuh"
#endif

namespace across_processes {

using namespace stagecraft;
using namespace stagecraft::test;

std::shared_ptr<transport> world() {
  static const auto ranks = std::make_shared<mpi_transport>();
  return ranks;
}

std::vector<parallel_options> every_split() {
  const std::shared_ptr<transport> ranks = world();
  std::vector<parallel_options> all;
  for (int tensor = 1; tensor <= 4; tensor *= 2) {
    const int pipeline = ranks->size() / tensor;
    if (tensor * pipeline != ranks->size() || pipeline > 4) continue;
    all.push_back({ranks, tensor, pipeline});
    if (tensor > 1) all.push_back({ranks, tensor, pipeline, true, true});
  }
  require(!all.empty(), "these tests cannot arrange {} ranks", ranks->size());
  return all;
}

TEST(Processes, MatchOneOnTheCpu) {
  for (const std::string& json : divisible_configs()) {
    const random_model made(json);
    for (const parallel_options& split : every_split()) {
      SCOPED_TRACE(fmt::format("{} x {} of {}", split.tensor, split.pipeline, json));
      if (auto llm = load_parallel(made.file, made.tensors, split, rank_options())) {
        expect_close(ragged_logits(*std::move(*llm).take_model(), made.ids, 20),
                     load_weights(made.file, made.tensors, rank_options()).logits(made.ids));
      }
    }
  }
}

TEST(Processes, SendMoreThanAnIntCountsOnTheCpu) {
  constexpr std::size_t size = (std::size_t{1} << 31U) + 5;
  constexpr std::size_t stride = 1000003;
  const auto mark = [](std::size_t place) { return static_cast<std::byte>(1 + (place % 251)); };
  communicator ranks(world(), std::chrono::seconds(120));
  if (ranks.rank() == 0) {
    packet bytes;
    bytes.reserve(size + 1);
    bytes.resize(size);
    for (std::size_t place = (size - 1) % stride; place < size; place += stride) bytes[place] = mark(place);
    ranks.send(ranks.size() - 1, topic::tensors, std::move(bytes));
  }
  if (ranks.rank() == ranks.size() - 1) {
    const packet bytes = ranks.receive(0, topic::tensors);
    ASSERT_EQ(bytes.size(), size);
    for (std::size_t place = (size - 1) % stride; place < size; place += stride)
      ASSERT_EQ(bytes[place], mark(place));
  }
}

// With a GPU for each rank, this runs NCCL inside graphs. Ranks that share one go through the host.
TEST(Processes, MatchOneOnGpus) {
  if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
  load_options options = rank_options("float16");
  options.events.on_warning = [](std::string_view text) { fmt::print("{}\n", text); };
  for (const std::string& json : divisible_configs()) {
    const random_model made(json);
    for (parallel_options split : every_split()) {
#ifdef STAGECRAFT_HAS_NCCL
      split.gpu_exchange = nccl_exchange::make;
#endif
      SCOPED_TRACE(fmt::format("{} x {} of {}", split.tensor, split.pipeline, json));
      auto llm = load_parallel(made.file, made.tensors, split, options);
      if (!llm) continue;
      const std::vector<float> exact = load_weights(made.file, made.tensors, rank_options()).logits(made.ids);
      const std::vector<float> alone = load_weights(made.file, made.tensors, options).logits(made.ids);
      const std::unique_ptr<model> runner = std::move(*llm).take_model();
      for (const int longest_chunk : {1, 20})
        expect_like_one_device(ragged_logits(*runner, made.ids, longest_chunk, false), alone, exact,
                               std::ssize(made.ids));
    }
  }
}

}  // namespace across_processes
