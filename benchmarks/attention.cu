// Times the attention kernels as graph replays, with 32 query heads and 8 KV heads in bf16, on shuffled pages
// of 64 tokens. Prints one JSON object a line. Usage: benchmark_attention [FILTER]
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include "support/attention_problem.cuh"
#include "timing.cuh"

namespace {

using namespace stagecraft;
using namespace stagecraft::test;
using element = __nv_bfloat16;

/// Roughly normal: the sum of four uniform bytes.
__global__ void randomize(element* values, std::size_t size) {
  for (std::size_t i = (blockIdx.x * blockDim.x) + threadIdx.x; i < size;
       i += std::size_t{gridDim.x} * blockDim.x) {
    auto bits = (reinterpret_cast<std::uintptr_t>(values) + i) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ (bits >> 31U)) * 0xBF58476D1CE4E5B9ULL;
    values[i] =
        (static_cast<float>(__dp4a(static_cast<unsigned>(bits >> 32U), 0x01010101U, 0U)) - 510) / 147.8F;
  }
}

device_array<element> random_array(std::size_t size) {
  device_array<element> values(size);
  randomize<<<1024, 256>>>(values.data(), size);
  cuda_kernels::check(cudaDeviceSynchronize(), "filling");
  return values;
}

struct benchmarks {
  std::string filter;
  /// One allocation for all: the driver clears freed memory in the background, which would slow the next
  /// case.
  device_array<element> caches = random_array(std::size_t{1} << 34U);
  device_array<element> queries = random_array(std::size_t{1} << 27U);
  device_array<element> output{std::size_t{1} << 27U};

  /// Decode goes through 32 caches in turn, so that none is found in L2.
  template <int HeadSize, class Variant = causal>
  void time(bool prefill, int sequences, int length, const char* label = "", Variant variant = {},
            bool invariant = true) const {
    const std::string name =
        fmt::format("{} head={} {}x{}{}", prefill ? "prefill" : "decode", HeadSize, sequences, length, label);
    if (name.find(filter) == std::string::npos) return;
    const head_shape shape{32, 8, HeadSize};
    std::mt19937 random;
    std::vector<run_of_tokens> runs = deal_pages(std::vector(sequences, length), 64, random);
    for (run_of_tokens& run : runs) run.start = prefill ? 0 : length - 1;
    const batch_limits limits = limits_of(runs, 64);
    const ragged_batch batch(runs);
    const device_array<int> words(batch.words);
    const batch_view view = batch.view(words.data());
    const int layers = prefill ? 1 : 32;
    const std::size_t pool = std::size_t{64} * limits.pages * shape.kv_width();
    const device_array<float> partials(gpu_layout::attention_partials(shape, limits));
    const device_array<unsigned> counters(gpu_layout::attention_counters(shape, limits));

    const cuda_kernels::owned_stream stream = cuda_kernels::make_stream();
    cuda_kernels::launcher queue(stream.get(), std::string_view(label) == " unchained"
                                                   ? cuda_kernels::chaining::off
                                                   : cuda_kernels::chaining::on);
    const auto graph = cuda_kernels::capture(stream.get(), [&] {
      for (int layer = 0; layer < layers; ++layer) {
        element* keys = caches.data() + (pool * 2 * layer);
        const attention_call<Variant> call{{queries.data(), shape.query_width(), element_type::bf16},
                                           shape,
                                           {keys, keys + pool, 8, HeadSize, 64},
                                           {output.data(), shape.query_width(), element_type::bf16},
                                           variant,
                                           0,
                                           partials.data(),
                                           counters.data(),
                                           invariant};
        cuda_kernels::attend<element, HeadSize>(call, view, queue);
      }
    });
    const double seconds =
        timing::replay_microseconds(stream.get(), [&](int) { return graph.get(); }) / 1e6 / layers;

    // Only the keys that a query sees count. As for the peer, a causal square counts as half.
    double keys = 0;
    for (int query = runs[0].start; query < length; ++query)
      keys += query + (prefill ? 0.5 : 1) - first_key_of(variant, query);
    const double work =
        4 * keys * sequences * (prefill ? shape.query_width() / 1e12 : shape.kv_width() / 1e9);
    std::cout << fmt::format(R"({{"name": "{}", "microseconds": {:.2f}, "rate": {:.0f}}})", name,
                             seconds * 1e6, work / seconds)
              << '\n'
              << std::flush;
  }

  template <int HeadSize, class Variant = causal>
  void both_phases(const char* label = "", Variant variant = {}) const {
    time<HeadSize>(true, 4, 4096, label, variant);
    time<HeadSize>(false, 16, 4096, label, variant);
  }

  template <int HeadSize>
  void both_forms(int sequences, int length) const {
    time<HeadSize>(true, sequences, length);
    time<HeadSize>(true, sequences, length, " faster form", causal{}, false);
  }
};

}  // namespace

int main(int argc, char** argv) try {
  const benchmarks all{argc > 1 ? argv[1] : ""};
  for (const auto& [sequences, length] : std::vector<std::pair<int, int>>{
           {1, 1024}, {1, 32768}, {16, 1024}, {64, 4096}, {16, 4096}, {3, 5000}, {100, 300}})
    all.time<128>(false, sequences, length);
  all.time<128>(false, 1, 1024, " unchained");
  all.time<128>(false, 16, 1024, " unchained");
  all.both_forms<64>(4, 4096);
  for (const auto& [sequences, length] :
       std::vector<std::pair<int, int>>{{16, 1024}, {4, 4096}, {1, 16384}, {3, 700}})
    all.both_forms<128>(sequences, length);
  all.time<64>(false, 16, 4096);
  all.both_phases<32>();
  all.both_phases<80>();
  all.both_phases<96>();
  all.both_phases<112>();
  all.both_phases<256>();
  all.time<256>(true, 4, 4096, " faster form", causal{}, false);
  const device_array<float> sink_scores(32);
  all.both_phases<128>(" alibi", alibi(32));
  all.both_phases<128>(" window", sliding_window{2048});
  all.both_phases<128>(" soft cap", soft_cap(50));
  all.both_phases<128>(" sinks", sinks{sink_scores.data()});
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
