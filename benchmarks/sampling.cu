// Usage: benchmark_sampling [FILTER]
// Times the sampler as graph replays, and prints one JSON object for each case whose name holds FILTER.

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/kernels/cuda/sampler.cuh"
#include "support/device_array.cuh"
#include "timing.cuh"

namespace {

using namespace stagecraft;
using namespace stagecraft::cuda_kernels;

struct workload {
  std::string_view method;
  sampling_settings settings;
  bool penalties = false;
  int top_count = 0;
};

struct logits_shape {
  int rows;
  int vocabulary = 128256;
  float deviation = 3;
};

__global__ void fill_normal(float* logits, int vocabulary, float deviation) {
  for (int i = thread_index(); i < vocabulary; i += static_cast<int>(blockDim.x)) {
    const std::uint64_t index = (std::uint64_t{blockIdx.x} * vocabulary) + i;
    const auto bits = static_cast<double>(mix_bits(mix_bits(index + 1)) >> 12U);
    logits[index] = deviation * static_cast<float>(normcdfinv((bits + 0.5) * 0x1p-52));
  }
}

/// Each replay has its own seeds, since the time depends on the draw.
double microseconds(const workload& work, const logits_shape& shape) {
  using test::device_array;
  using timing::replays;
  using timing::runs;
  constexpr int history = 1024;
  const owned_stream stream = make_stream();
  const std::size_t rows = shape.rows;
  const auto logits = device_array<float>(rows * shape.vocabulary);
  const auto scratch = device_array<float>(rows * shape.vocabulary);
  const auto tokens = device_array<token_id>(rows);
  const auto top = device_array<token_logprob>((rows * work.top_count) + 1);
  fill_normal<<<shape.rows, 1024, 0, stream.get()>>>(logits.data(), shape.vocabulary, shape.deviation);

  std::vector<token_id> seen(history);
  for (int i = 0; i < history; ++i) seen[i] = static_cast<token_id>(mix_bits(i) % shape.vocabulary);
  const auto output = device_array(seen);
  const auto rules = device_array(std::vector<logit_rules>(
      rows, {.output = {output.data(), history}, .repetition_penalty = 1.1F, .frequency_penalty = 0.1F}));
  std::vector<sampling_request> wanted(rows * runs * replays, {work.settings});
  for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i].settings.seed = i;
  const auto requests = device_array(wanted);
  check(cudaDeviceSynchronize(), "preparing");

  std::array<owned_graph, runs * replays> graphs;
  for (std::size_t i = 0; i < graphs.size(); ++i) {
    const sampling_call<float> call{.logits = {logits.data(), shape.rows, shape.vocabulary},
                                    .requests = requests.data() + (i * rows),
                                    .tokens = tokens.data(),
                                    .rules = work.penalties ? rules.data() : nullptr,
                                    .scratch = scratch.data(),
                                    .top = top.data(),
                                    .top_count = work.top_count};
    graphs[i] = capture(stream.get(), [&] { sample_tokens(call, stream.get()); });
    check(cudaGraphLaunch(graphs[i].get(), stream.get()), "warming up");
  }
  check(cudaStreamSynchronize(stream.get()), "warming up");

  return timing::replay_microseconds(stream.get(), [&](int i) { return graphs.at(i).get(); });
}

void run(std::string_view filter) {
  const auto report = [&](const workload& work, const logits_shape& shape) {
    const std::string name =
        fmt::format("{} {}x{} randn*{:g}", work.method, shape.rows, shape.vocabulary, shape.deviation);
    if (name.find(filter) == std::string::npos) return;
    fmt::print("{{\"name\": \"{}\", \"microseconds\": {:.1f}}}\n", name, microseconds(work, shape));
  };
  const workload top_p{"top-p", {.temperature = 1, .top_p = 0.9F}};
  const workload both{"top-k+top-p", {.temperature = 1, .top_k = 50, .top_p = 0.9F}};
  for (const workload& work : {top_p, both}) {
    for (const int rows : {1, 16, 256, 3, 100}) report(work, {rows});
    for (const int rows : {1, 256}) {
      for (const int vocabulary : {32000, 262144}) report(work, {rows, vocabulary});
      for (const float deviation : {10.0F, 0.1F}) report(work, {.rows = rows, .deviation = deviation});
    }
  }
  for (const workload& work : {workload{"greedy", {}}, workload{"unfiltered", {.temperature = 1}},
                               workload{"min-p", {.temperature = 1, .min_p = 0.05F}},
                               workload{"penalties+top-p", top_p.settings, true},
                               workload{"logprobs+top-p", top_p.settings, false, 5}}) {
    for (const int rows : {1, 16, 256}) report(work, {rows});
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    run(count > 1 ? arguments[1] : "");
  } catch (const std::exception& problem) {
    fmt::print(stderr, "{}\n", problem.what());
    return 1;
  }
}
