#include "stagecraft/kernels/cpu/attention.hpp"

#include <array>
#include <utility>

#include "kernels/cpu/cpu_fixture.hpp"
#include "stagecraft/dispatch/host.hpp"
#include "stagecraft/kernels/native/attention.hpp"
#include "support/ragged_batch.hpp"

namespace stagecraft::test {

TEST_P(CpuKernels, AttentionMatchesItsTwinAndItselfInAnyChunks) {
  cpu_kernels::runtime one(type, 1, set);
  cpu_kernels::runtime several(type, 3, set);
  int trial = 0;
  const auto check = [&]<class Variant>(const Variant& variant, head_shape shape,
                                        const std::vector<int>& lengths) {
    SCOPED_TRACE(fmt::format("trial {}", ++trial));
    const int page_tokens = std::array{64, 32, 96}[trial % 3];
    const std::vector<run_of_tokens> runs = deal_pages(lengths, page_tokens, random);
    const ragged_batch whole(runs);
    const batch_view all = whole.view(whole.words.data());
    const int cached = limits_of(runs, page_tokens).pages * page_tokens * shape.kv_heads;
    const int width = shape.qkv_width();
    typed_values input = noise(all.tokens * width);
    const typed_values norm = noise(shape.head_size);
    const rotation_table table(trial % 2 == 0 ? shape.head_size : 6, 1000, {}, trial % 4 == 1);
    const auto transform = [&](const void* weight) {
      return head_transform{trial % 2 == 1 ? weight : nullptr, trial % 2 == 1 ? weight : nullptr, 1e-6F,
                            table.view(table.frequencies().data())};
    };

    // Each step takes up to `longest` tokens of every unfinished sequence. The cache starts full of NaN.
    const auto run = [&](cpu_kernels::runtime& host, int longest, bool fused) {
      const int padded = round_up(shape.head_size, 32);
      typed_values keys = unset(cached * padded);
      typed_values values = unset(cached * padded);
      const kv_cache_view cache{keys.bytes.data(), values.bytes.data(), shape.kv_heads, padded, page_tokens};
      typed_values result = unset(all.tokens * shape.query_width());
      for (std::vector<int> done(runs.size()); done != lengths;) {
        std::vector<run_of_tokens> parts;
        std::vector<int> tokens;
        for (std::size_t i = 0; i < runs.size(); ++i) {
          const int end = std::min(lengths[i], done[i] + pick((longest + 1) / 2, longest));
          if (end > done[i]) parts.push_back({done[i], end, runs[i].pages});
          while (done[i] < end) tokens.push_back(all.first_token[i] + done[i]++);
        }
        typed_values rows = unset(tokens.size() * width);
        typed_values output = unset(tokens.size() * shape.query_width());
        for (int i = 0; i < std::ssize(tokens); ++i)
          std::memcpy(rows.rows(width, i).data, input.rows(width, tokens[i]).data, size_of(type) * width);
        const ragged_batch batch(parts);
        const cpu::step on = host.begin(batch.view(batch.words.data()));
        const attention_call<Variant> call{rows.rows(width), shape, cache, output.rows(shape.query_width()),
                                           variant};
        if (fused) {
          const decode_attention_call<Variant> together{call, transform(norm.bytes.data())};
          kernel_for(cpu{}, together)(together, on);
        } else {
          cpu_kernels::transform_heads({call.input, shape, transform(norm.bytes.data()), cache, call.input},
                                       on);
          kernel_for(cpu{}, call)(call, on);
        }
        for (int i = 0; i < std::ssize(tokens); ++i) {
          std::memcpy(result.rows(shape.query_width(), tokens[i]).data,
                      output.rows(shape.query_width(), i).data, size_of(type) * shape.query_width());
        }
      }
      return result.floats();
    };
    const std::vector<float> prefill = run(several, 2000, true);
    EXPECT_TRUE(run(one, 1, true) == prefill);
    EXPECT_TRUE(run(several, 70, false) == prefill);
    EXPECT_TRUE(run(several, 2, true) == prefill);

    std::vector<float> rows = input.floats();
    std::vector<float> keys(cached * shape.head_size, NAN);
    std::vector<float> values = keys;
    std::vector<float> expected(prefill.size());
    const kv_cache_view cache{keys.data(), values.data(), shape.kv_heads, shape.head_size, page_tokens};
    native_kernels::transform_heads(
        {{rows.data(), width}, shape, transform(norm.floats().data()), cache, {rows.data(), width}}, {all});
    native_kernels::attend(
        attention_call<Variant>{
            {rows.data(), width}, shape, cache, {expected.data(), shape.query_width()}, variant},
        {all});
    // Queries and keys are each rounded twice, and scores of a few units multiply that; then weights and
    // outputs.
    expect_close(prefill, expected, 3);
  };
  const std::array<float, 4> sink_scores{3, -2, 0, 8};
  check(causal{}, {3, 1, 64}, {513, 1, 256});
  check(causal{}, {2, 2, 128}, {257, 31});
  check(causal{}, {70, 1, 10}, {65});
  check(sliding_window(100), {2, 1, 80}, {600});
  check(both{sliding_window(1), sinks{sink_scores.data()}}, {4, 2, 22}, {260, 33});
  check(both{alibi(5), soft_cap(4)}, {5, 1, 32}, {300});
  check(sliding_window(4), {2, 1, 32}, {10});
  for (const auto& [heads, kv_heads] : {std::pair(40, 8), {24, 4}, {28, 4}, {64, 4}})
    check(causal{}, {heads, kv_heads, 32}, {13});
}

TEST_P(CpuKernels, AttentionAndItsTwinReachAPagePast31BitsOfOffset) {
  constexpr head_shape shape{8, 8, 128};
  constexpr int page_tokens = 32;
  constexpr int far_page = 70000;
  constexpr std::size_t elements = std::size_t{far_page + 1} * page_tokens * 8 * 128;
  static_assert(elements > std::size_t{1} << 31U);
  constexpr int tokens = 13;
  const typed_values input = noise(tokens * shape.qkv_width());
  cpu_kernels::runtime host(type, 1, set);
  const auto attend_in = [&](int page, bool is_twin) {
    // Only the pages that are touched take memory.
    const buffer keys = map_zeros(elements * sizeof(float), 0);
    const buffer values = map_zeros(elements * sizeof(float), 0);
    const kv_cache_view cache{keys.get(), values.get(), shape.kv_heads, shape.head_size, page_tokens};
    typed_values rows(is_twin ? element_type::f32 : type, input.floats());
    typed_values output(rows.type, std::vector<float>(tokens * shape.query_width(), NAN));
    const attention_call<causal> call{
        rows.rows(shape.qkv_width()), shape, cache, output.rows(shape.query_width()), {}};
    const ragged_batch batch({{0, tokens, {page}}});
    const batch_view view = batch.view(batch.words.data());
    if (is_twin) {
      native_kernels::transform_heads({call.input, shape, {}, cache, call.input}, {view});
      native_kernels::attend(call, {view});
    } else {
      const cpu::step on = host.begin(view);
      cpu_kernels::transform_heads({call.input, shape, {}, cache, call.input}, on);
      kernel_for(cpu{}, call)(call, on);
    }
    return output.floats();
  };
  for (const bool is_twin : {false, true}) EXPECT_TRUE(attend_in(far_page, is_twin) == attend_in(0, is_twin));
}

}  // namespace stagecraft::test
