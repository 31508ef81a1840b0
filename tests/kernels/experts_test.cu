#include "stagecraft/kernels/cuda/experts.cuh"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "support/device_array.cuh"

namespace experts_test {

using namespace stagecraft;
using namespace stagecraft::cuda_kernels;
using stagecraft::test::device_array;
using element = __half;

struct problem {
  int tokens;
  int experts;
  int chosen;
  int hidden;
  int width;
};

class GpuExperts : public testing::TestWithParam<problem> {
 protected:
  void SetUp() override {
    if (!stagecraft::test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  }

  /// Values that fp16 holds exactly.
  std::vector<float> draw(int rows, int columns, float spread) {
    std::vector<float> values(static_cast<std::size_t>(rows) * columns);
    for (float& value : values) value = element(std::normal_distribution<float>(0, spread)(random));
    return values;
  }

  static std::vector<element> pack(const std::vector<float>& values, const weight_view& shape) {
    std::vector<element> packed(static_cast<std::size_t>(shape.rows) * round_up(shape.columns, 64), 0.0F);
    for (std::size_t i = 0; i < values.size(); ++i)
      packed[gpu_layout::packed_index(shape, i / shape.columns, i % shape.columns)] = values[i];
    return packed;
  }

  /// By a stable sort, in double precision.
  [[nodiscard]] std::vector<float> plain_routes(const std::vector<float>& logits, bool renormalise) const {
    std::vector<float> routes;
    for (auto row = logits.begin(); row != logits.end(); row += p.experts) {
      std::vector<int> order(p.experts);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int a, int b) { return row[a] > row[b]; });
      double total = 0;
      for (int i = 0; i < (renormalise ? p.chosen : p.experts); ++i) total += std::exp(double{row[order[i]]});
      for (int i = 0; i < p.chosen; ++i) routes.push_back(static_cast<float>(order[i]));
      for (int i = 0; i < p.chosen; ++i)
        routes.push_back(static_cast<float>(std::exp(double{row[order[i]]}) / total));
    }
    return routes;
  }

  static void launch(const auto& call, int tokens) {
    launcher queue(nullptr, chaining::on);
    step on;
    on.queue = &queue;
    on.batch.tokens = tokens;
    kernel_for(stagecraft::cuda{}, call)(call, on);
  }

  problem p = GetParam();
  std::mt19937 random{static_cast<unsigned>(p.tokens)};
};

TEST_P(GpuExperts, RoutesAreTheBestExpertsAndTheirSoftmax) {
  std::vector<float> logits = draw(p.tokens, p.experts, 2);
  for (float& logit : logits) logit = std::round(logit * 4) / 4;  // With ties.
  std::fill_n(logits.end() - p.experts, p.experts, 0.0F);
  std::vector<float> given = logits;
  given.back() = NAN;
  const device_array<float> input(given);
  for (const bool renormalise : std::array{false, true}) {
    const std::vector<float> expected = plain_routes(logits, renormalise);
    const device_array<float> output(expected.size(), 0xff);
    launch(route_call{{input.data(), p.experts}, renormalise, {output.data(), 2 * p.chosen}}, p.tokens);
    const std::vector<float> got = output.read();
    const std::size_t last = got.size() - (std::size_t{2} * p.chosen);
    for (std::size_t i = 0; i < last; ++i) ASSERT_NEAR(got[i], expected[i], 1e-6) << i;
    for (int i = 0; i < p.chosen; ++i) {
      EXPECT_TRUE(got[last + i] >= 0 && got[last + i] < static_cast<float>(p.experts));
      EXPECT_TRUE(std::isnan(got[last + p.chosen + i]));
    }
  }
}

TEST_P(GpuExperts, MatchPlainSumsAndThemselvesInAnyBatch) {
  experts_call call{.experts = p.experts, .width = p.width, .function = {activation::silu}};
  call.gate_up = {nullptr, 2 * p.experts * round_up(p.width, 32), p.hidden, weight_layout::paired_matrix};
  call.down = {nullptr, p.experts * round_up(p.hidden, 32), p.width, weight_layout::matrix};
  const std::vector<float> gate_up =
      draw(call.gate_up.rows, p.hidden, 1 / std::sqrt(static_cast<float>(p.hidden)));
  const std::vector<float> down = draw(call.down.rows, p.width, 1 / std::sqrt(static_cast<float>(p.width)));
  const std::vector<float> input = draw(p.tokens, p.hidden, 1);
  std::vector<float> routes = plain_routes(draw(p.tokens, p.experts, 1), true);

  const auto dot = [](const std::vector<float>& matrix, int row, std::span<const float> values) {
    return std::inner_product(values.begin(), values.end(), &matrix[row * values.size()], 0.0);
  };
  std::vector<double> expected(input.size());
  for (int token = 0; token < p.tokens; ++token) {
    const route_row own({routes.data(), 2 * p.chosen}, token);
    const std::span row(&input[static_cast<std::size_t>(token) * p.hidden], p.hidden);
    for (int choice = 0; choice < p.chosen; ++choice) {
      std::vector<float> activated(p.width);
      for (int i = 0; i < p.width; ++i) {
        const int first = own.expert(choice) * round_up(p.width, 32);
        const double gate = dot(gate_up, first + i, row);
        activated[i] = static_cast<float>(gate / (1 + std::exp(-gate)) *
                                          dot(gate_up, (call.gate_up.rows / 2) + first + i, row));
      }
      for (int i = 0; i < p.hidden; ++i)
        expected[(token * p.hidden) + i] +=
            own.shares[choice] * dot(down, (own.expert(choice) * round_up(p.hidden, 32)) + i, activated);
    }
  }

  const int picks = p.tokens * p.chosen;
  const device_array<element> packed_gate_up(pack(gate_up, call.gate_up));
  const device_array<element> packed_down(pack(down, call.down));
  const device_array<element> inputs(std::vector<element>(input.begin(), input.end()));
  const device_array<element> activated(static_cast<std::size_t>(picks) * p.width, 0xff);
  const device_array<element> results(static_cast<std::size_t>(picks) * p.hidden, 0xff);
  const device_array<std::byte> sorting(gpu_layout::sorting_bytes(picks, p.experts), 0xff);
  call.gate_up.data = packed_gate_up.data();
  call.down.data = packed_down.data();
  call.activated.data = activated.data();
  call.results.data = results.data();
  call.sorting = sorting.data();
  const auto run = [&](int together) {
    const device_array<float> device_routes(routes);
    const device_array<element> output(input.size(), 0xff);
    for (std::ptrdiff_t first = 0; first < p.tokens; first += together) {
      call.input = {inputs.data() + (first * p.hidden), p.hidden, element_type::f16};
      call.routes = {device_routes.data() + (first * 2 * p.chosen), 2 * p.chosen};
      call.output = {output.data() + (first * p.hidden), p.hidden, element_type::f16};
      launch(call, std::min<int>(together, p.tokens - first));
    }
    const std::vector<element> halves = output.read();
    return std::vector<float>(halves.begin(), halves.end());
  };
  const std::vector<float> whole = run(p.tokens);
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    error += (whole[i] - expected[i]) * (whole[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  // Five values in a row are rounded, each by at most 2^-11 of itself.
  EXPECT_LT(std::sqrt(error / size), std::sqrt(5.0) / 2048);
  for (const int together : std::array{1, 3, 8, 37}) EXPECT_TRUE(run(together) == whole) << together;

  routes[0] = static_cast<float>(p.experts);
  for (const int together : std::array{1, p.tokens}) {
    const std::vector<float> spoiled = run(together);
    EXPECT_TRUE(std::isnan(spoiled[0]));
    EXPECT_TRUE(std::equal(whole.begin() + p.hidden, whole.end(), spoiled.begin() + p.hidden));
  }
}

INSTANTIATE_TEST_SUITE_P(Shapes, GpuExperts,
                         testing::Values(problem{9, 1, 1, 8, 8}, problem{700, 3, 2, 200, 72},
                                         problem{100, 8, 2, 520, 136}, problem{150, 128, 8, 584, 64},
                                         problem{40, 600, 35, 64, 24}, problem{1100, 40, 9, 264, 40}),
                         [](const auto& test) {
                           return fmt::format("{}x{}of{}", test.param.tokens, test.param.chosen,
                                              test.param.experts);
                         });

}  // namespace experts_test
