#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "stagecraft/kernels/native/attention.hpp"
#include "support/attention_problem.cuh"
#include "support/errors.hpp"

namespace attention_test {

using namespace stagecraft;
using namespace stagecraft::test;

class GpuAttention : public testing::Test {
 protected:
  void SetUp() override {
    if (!stagecraft::test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  }
};

struct problem {
  int group = 1;
  int kv_heads = 1;
  std::vector<int> lengths = {};
  int page_tokens = 64;
  int first_page = 0;
  int rotated = 0;  ///< The width that turns; also turns the head norms on.
  bool interleaved = false;
  float scale = 0;
};

/// Runs random sequences through the twin, and through the GPU in each way that it can be called.
template <class T, int HeadSize, class Variant, class Cached = T>
class trial {
 public:
  trial(const problem& settings, Variant on_host, Variant on_device)
      : settings_(settings),
        shape_{settings.group * settings.kv_heads, settings.kv_heads, HeadSize},
        variant_(on_device),
        random_(HeadSize + settings.group),
        runs_(deal_pages(settings.lengths, settings.page_tokens, random_)),
        limits_(limits_of(runs_, settings.page_tokens)),
        table_(std::max(settings.rotated, 4), 1000, dynamic_scaling{2, 300}, settings.interleaved),
        frequencies_(table_.frequencies()),
        norm_(random_values(2 * HeadSize, 1.2F, 0.1F)),
        device_norm_(std::vector<T>(norm_.begin(), norm_.end())),
        partials_(gpu_layout::attention_partials(shape_, limits_), 0xff),
        counters_(gpu_layout::attention_counters(shape_, limits_)) {
    for (const int length : settings.lengths)
      inputs_.push_back(random_values(static_cast<std::size_t>(length) * shape_.qkv_width(), 0, 1.5F));
    run_twin(on_host);
    for (run_of_tokens& run : runs_) {
      for (int& page : run.pages) page += settings.first_page;
    }
  }

  void check() {
    const results whole = on_gpu([](int, int length) { return length; });
    expect_near_twin(whole);
    expect_same(on_gpu([&](int, int) { return 1 + static_cast<int>(random_() % 300); }), whole, "chunks");
    // Single tokens at the start, on both sides of every edge, and at the end.
    const auto edges = [](int position, int length) {
      const int stride = position < 1100 ? 128 : 2048;
      return (position + 2) % stride < 4 || length - position < 3
                 ? 1
                 : std::min(stride - ((position + 2) % stride), length - position - 2);
    };
    expect_same(on_gpu(edges), whole, "decode");
    if constexpr (has_warps) {
      by_warps_ = true;
      expect_same(on_gpu(edges), whole, "decode by warps");
    }
    fused_ = true;
    expect_same(on_gpu(edges), whole, "fused decode");
    invariant_ = false;
    expect_near_twin(on_gpu([](int, int length) { return length; }));
    EXPECT_THAT(counters_.read(), testing::Each(0U));
  }

 private:
  static constexpr bool in_fp8 = cuda_kernels::is_fp8<Cached>;
  static constexpr bool has_warps = in_fp8 && HeadSize <= 128;
  using results = std::vector<std::vector<float>>;

  std::vector<float> random_values(std::size_t size, float mean, float deviation) {
    std::vector<float> values(size);
    std::normal_distribution normal(mean, deviation);
    for (float& value : values) value = static_cast<T>(normal(random_));
    return values;
  }

  template <class Weight>
  head_transform transform(const Weight* norm, const float* frequencies) const {
    if (settings_.rotated == 0) return {};
    return {norm, norm + HeadSize, 1e-6F, table_.view(frequencies)};
  }

  [[nodiscard]] std::size_t pool_size(int pages) const {
    return static_cast<std::size_t>(pages) * settings_.page_tokens * shape_.kv_width();
  }

  void run_twin(const Variant& variant) {
    std::vector<float> keys(pool_size(limits_.pages));
    std::vector<float> values(keys.size());
    const kv_cache_view cache{keys.data(), values.data(),         shape_.kv_heads,
                              HeadSize,    settings_.page_tokens, in_fp8};
    Eigen::ThreadPool threads(7);
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      const ragged_batch batch({runs_[i]});
      const native_kernels::step step{batch.view(batch.words.data()), &threads};
      std::vector<float> rows = inputs_[i];
      const tensor input{rows.data(), shape_.qkv_width()};
      native_kernels::transform_heads(
          {input, shape_, transform(norm_.data(), table_.frequencies().data()), cache, input}, step);
      float* output =
          expected_.emplace_back(static_cast<std::size_t>(runs_[i].end) * shape_.query_width()).data();
      native_kernels::attend(
          attention_call<Variant>{
              input, shape_, cache, {output, shape_.query_width()}, variant, settings_.scale},
          step);
    }
  }

  /// `chunk(position, length)` is how many tokens a sequence gives next. The cache starts full of NaN.
  results on_gpu(auto chunk) {
    const device_array<Cached> keys(pool_size(settings_.first_page + limits_.pages), 0xff);
    const device_array<Cached> values(pool_size(settings_.first_page + limits_.pages), 0xff);
    const kv_cache_view cache{keys.data(), values.data(),         shape_.kv_heads,
                              HeadSize,    settings_.page_tokens, in_fp8};
    results outputs(runs_.size());
    while (true) {
      std::vector<run_of_tokens> parts;
      std::vector<std::size_t> owners;
      std::vector<T> rows;
      for (std::size_t i = 0; i < runs_.size(); ++i) {
        const int start = static_cast<int>(outputs[i].size() / shape_.query_width());
        if (start == runs_[i].end) continue;
        const int end = std::min(start + chunk(start, runs_[i].end), runs_[i].end);
        parts.push_back({start, end, runs_[i].pages, runs_[i].planned_length});
        owners.push_back(i);
        rows.insert(rows.end(), inputs_[i].begin() + (start * shape_.qkv_width()),
                    inputs_[i].begin() + (end * shape_.qkv_width()));
      }
      if (parts.empty()) return outputs;
      const std::vector<T> made = step(ragged_batch(parts), rows, cache);
      auto next = made.begin();
      for (std::size_t i = 0; i < parts.size(); ++i) {
        const auto end = next + ((parts[i].end - parts[i].start) * shape_.query_width());
        outputs[owners[i]].insert(outputs[owners[i]].end(), std::exchange(next, end), end);
      }
    }
  }

  std::vector<T> step(const ragged_batch& batch, const std::vector<T>& rows, const kv_cache_view& cache) {
    const device_array<int> words(batch.words);
    const batch_view view = batch.view(words.data());
    const device_array<T> input(rows);
    const device_array<T> output(static_cast<std::size_t>(view.tokens) * shape_.query_width(), 0xff);
    const attention_call<Variant> call{{input.data(), shape_.qkv_width(), type_of<T>},
                                       shape_,
                                       cache,
                                       {output.data(), shape_.query_width(), type_of<T>},
                                       variant_,
                                       settings_.scale,
                                       partials_.data(),
                                       counters_.data(),
                                       invariant_};
    const head_transform heads = transform(device_norm_.data(), frequencies_.data());
    queue_.break_chain();
    if (fused_ && view.longest_chunk == 1) {
      cuda_kernels::attend<T, HeadSize, Cached>(decode_attention_call<Variant>{call, heads}, view, queue_);
    } else {
      cuda_kernels::transform_heads<T>({call.input, shape_, heads, cache, call.input}, view, queue_);
      if constexpr (has_warps) {
        if (by_warps_ && view.longest_chunk == 1 &&
            cuda_kernels::has_warp_attention<T, HeadSize>(call, queue_)) {
          cuda_kernels::launch_warp_attention<T, HeadSize>(call, view, queue_);
          return output.read();
        }
      }
      cuda_kernels::attend<T, HeadSize, Cached>(call, view, queue_);
    }
    return output.read();
  }

  /// The weights and the result are rounded once each. With a transform, the queries and keys are rounded
  /// twice too, and scores of about 10 magnify that.
  void expect_near_twin(const results& got) const {
    // Rounding twice can take a key to another FP8 level than the twin's. Then only the bits are compared.
    if (in_fp8 && settings_.rotated > 0) return;
    const double step = cuda_kernels::is_bf16<T> ? 0x1p-8 : 0x1p-11;
    const double limit = (settings_.rotated > 0 ? 10 : 2) * step;
    for (std::size_t i = 0; i < got.size(); ++i) {
      for (std::size_t first = 0; first < got[i].size(); first += HeadSize) {
        double error = 0;
        double size = 0;
        for (std::size_t j = first; j < first + HeadSize; ++j) {
          error += std::pow(got[i][j] - expected_[i][j], 2);
          size += std::pow(expected_[i][j], 2);
        }
        ASSERT_LE(std::sqrt(error), (limit * std::sqrt(size)) + 1e-6)
            << "head size " << HeadSize << ", sequence " << i << ", position "
            << first / shape_.query_width();
      }
    }
  }

  void expect_same(const results& got, const results& wanted, const char* how) const {
    for (std::size_t i = 0; i < got.size(); ++i) {
      const auto [a, b] = std::ranges::mismatch(got[i], wanted[i]);
      ASSERT_TRUE(a == got[i].end()) << how << ": " << *a << " for " << *b << " at head size " << HeadSize
                                     << ", sequence " << i << ", position "
                                     << (a - got[i].begin()) / shape_.query_width();
    }
  }

  problem settings_;
  head_shape shape_;
  Variant variant_;
  std::mt19937 random_;
  std::vector<run_of_tokens> runs_;
  batch_limits limits_;
  rotation_table table_;
  device_array<float> frequencies_;
  std::vector<float> norm_;
  device_array<T> device_norm_;
  device_array<float> partials_;
  device_array<unsigned> counters_;
  results inputs_;
  results expected_;
  cuda_kernels::owned_stream stream_ = cuda_kernels::make_stream();
  cuda_kernels::launcher queue_{stream_.get(), cuda_kernels::chaining::on};
  bool by_warps_ = false;
  bool fused_ = false;
  bool invariant_ = true;
};

template <class T, int HeadSize, class Variant = causal>
void check(const problem& settings, Variant variant = {}) {
  trial<T, HeadSize, Variant>(settings, variant, variant).check();
}

template <class T, int HeadSize>
void check_random_shapes() {
  std::mt19937 random(HeadSize);
  const auto pick = [&](const std::vector<int>& choices) { return choices[random() % choices.size()]; };
  for (const int rotated : {0, HeadSize, HeadSize / 4}) {
    problem settings{pick({1, 2, 4, 5, 7}), pick({1, 2, 3}), {}, pick({16, 48, 64, 512}), 0, rotated,
                     pick({0, 1}) == 1};
    for (int i = pick({1, 2, 5}); i > 0; --i)
      settings.lengths.push_back(pick({2, 8, 16, 64, 128, 256, 512, 768}) + pick({-1, 0, 1}));
    check<T, HeadSize>(settings);
  }
}

TEST_F(GpuAttention, Small) {
  check<__half, 64>({.group = 3, .lengths = {13, 260}, .page_tokens = 16, .rotated = 64});
}

TEST_F(GpuAttention, EveryHeadSizeOnRandomShapes) {
  check_random_shapes<__half, 32>();
  check_random_shapes<__half, 48>();  // Not one that models are built with.
  check_random_shapes<__half, 64>();
  check_random_shapes<__half, 80>();
  check_random_shapes<__nv_bfloat16, 96>();
  check_random_shapes<__half, 112>();
  check_random_shapes<__nv_bfloat16, 128>();
  check_random_shapes<__half, 256>();
}

TEST_F(GpuAttention, ACacheInFp8) {
  using cuda_kernels::cached_fp8;
  const std::vector<int> many(150, 9);
  for (const problem& settings :
       std::vector<problem>{{.group = 4, .kv_heads = 2, .lengths = {700, 1, 129, 64}},
                            {.group = 17, .lengths = {13, 513}, .page_tokens = 48, .rotated = 64},
                            {.group = 2, .kv_heads = 2, .lengths = many, .page_tokens = 16},
                            {.group = 8, .lengths = {4200}, .page_tokens = 96},
                            {.group = 3, .kv_heads = 6, .lengths = many, .rotated = 64}}) {
    trial<__half, 64, causal, cached_fp8>(settings, {}, {}).check();
    trial<__nv_bfloat16, 128, causal, cached_fp8>(settings, {}, {}).check();
  }
  trial<__half, 64, sliding_window, cached_fp8>({.group = 2, .lengths = {700}}, sliding_window{200},
                                                sliding_window{200})
      .check();
  trial<__nv_bfloat16, 256, sliding_window, cached_fp8>({.group = 2, .lengths = {520}}, sliding_window{200},
                                                        sliding_window{200})
      .check();
}

TEST_F(GpuAttention, AnyRatioOfHeads) {
  for (const auto& [group, kv_heads] :
       std::vector<std::pair<int, int>>{{5, 8}, {6, 4}, {7, 4}, {16, 4}, {71, 1}}) {
    check<__half, 64>({.group = group, .kv_heads = kv_heads, .lengths = {300, 5, 129}, .rotated = 64});
  }
  check<__nv_bfloat16, 128>({.group = 4, .kv_heads = 8, .lengths = {700, 1, 300, 64}});
}

TEST_F(GpuAttention, SegmentsGrowWithTheContext) { check<__half, 32>({.lengths = {18500}, .scale = 0.4F}); }

TEST_F(GpuAttention, APagePast32BitsOfOffset) {
  check<__nv_bfloat16, 128>({.kv_heads = 8, .lengths = {40}, .page_tokens = 16, .first_page = 140000});
}

TEST_F(GpuAttention, SlidingWindows) {
  for (const int size : {1, 4, 127, 128, 129, 300})
    check<__half, 64>({.group = 2, .lengths = {700, 10}}, sliding_window{size});
}

TEST_F(GpuAttention, Alibi) {
  check<__half, 64>({.group = 3, .kv_heads = 2, .lengths = {600, 77}}, alibi(6));
}

TEST_F(GpuAttention, SoftCapInAWindow) {
  check<__nv_bfloat16, 256>({.group = 2, .lengths = {520}, .scale = 0.1F},
                            both{soft_cap(5), sliding_window{200}});
}

TEST_F(GpuAttention, ASinkCountsOnceHoweverTheKeysAreSplit) {
  const std::vector<float> scores{8, -3, 10, 0};
  const device_array<float> on_device(scores);
  trial<__half, 64, sinks>({.group = 2, .kv_heads = 2, .lengths = {1030}}, {scores.data()},
                           {on_device.data()})
      .check();
}

/// Sees every third key, but not its own, so the first queries see none.
struct dilated {
  STAGECRAFT_HOST_DEVICE float score(float scaled, const score_place& place) const {
    return place.key < place.query && (place.query - place.key) % 3 == 0 ? scaled : -INFINITY;
  }
};

TEST_F(GpuAttention, AUsersVariant) { check<__half, 64>({.lengths = {515}}, dilated{}); }

TEST(AttentionErrors, NameWhatIsSupported) {
  const attention_call<> call{.input = {.type = element_type::f16}, .shape = {4, 2, 72}};
  EXPECT_THAT(([&] { cuda_kernels::find_attention(call, std::integer_sequence<int, 32, 64>{}); }),
              fails_with("head_dim is 72", "32, 64"));
  EXPECT_THAT(
      ([] { cuda_kernels::check_attention<__half, 64>(attention_call<>{.shape = {7, 2, 64}}, {}, 0); }),
      fails_with("7 query heads and 2 KV heads", "whole ratio"));
}

}  // namespace attention_test
