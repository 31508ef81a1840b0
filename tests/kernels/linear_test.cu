#include "stagecraft/kernels/cuda/linear.cuh"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <random>
#include <vector>

#include "support/device_array.cuh"

namespace linear_test {

using namespace stagecraft;
using namespace stagecraft::cuda_kernels;
using stagecraft::test::device_array;
using element = __half;

struct problem {
  int rows;
  int columns;
  int tokens;
  bool paired = false;
  activation::kind_type function = activation::identity;
  bool residual = false;
  bool wide = false;
  bool bias = true;
};

/// A product of small whole multiples of 1/16, whose sums are exact in any order, or of any numbers.
class trial {
 public:
  trial(const problem& settings, bool exact) : p_(settings), exact_(exact) {}

  /// The tail, with each value rounded where a kernel of its own would store it.
  [[nodiscard]] std::vector<float> expected() const {
    const auto round = [&](double value) {
      return p_.wide ? static_cast<float>(value) : static_cast<float>(element(value));
    };
    const auto product = [&](std::size_t token, std::size_t row) {
      double sum = p_.bias ? static_cast<float>(bias_[row]) : 0;
      for (int i = 0; i < p_.columns; ++i)
        sum += double{input_[(token * p_.columns) + i]} * double{weight_[(row * p_.columns) + i]};
      return round(sum);
    };
    std::vector<float> all;
    for (int token = 0; token < p_.tokens; ++token) {
      for (int column = 0; column < width_; ++column) {
        float value = activation{p_.function}(product(token, column));
        if (p_.paired) value *= product(token, column + width_);
        all.push_back(round(round(value) + (p_.residual ? static_cast<float>(residual_[all.size()]) : 0)));
      }
    }
    return all;
  }

  /// Calls `launch(call)`, and checks that it writes no row past the last.
  [[nodiscard]] std::vector<float> run(const std::function<void(const linear_call<>&)>& launch) const {
    const std::size_t count = static_cast<std::size_t>(p_.tokens) * width_;
    const device_array<float> wide(count + 4096, 0xff);
    const device_array<element> narrow(count + 4096, 0xff);
    linear_call<> call;
    call.input = {device_input_.data(), p_.columns, element_type::f16};
    call.weight = {packed_.data(), p_.rows, p_.columns, layout_};
    if (p_.bias) call.bias = device_bias_.data();
    call.output = {narrow.data(), width_, element_type::f16};
    if (p_.wide) call.output = {wide.data(), width_};
    call.tail.paired = p_.paired;
    (p_.paired ? call.tail.binary.function : call.tail.unary).kind = p_.function;
    if (p_.residual) call.tail.residual = {device_residual_.data(), width_, element_type::f16};
    launch(call);
    const std::vector<element> halves = narrow.read();
    std::vector<float> all = p_.wide ? wide.read() : std::vector<float>(halves.begin(), halves.end());
    EXPECT_TRUE(std::all_of(all.begin() + count, all.end(), [](float value) { return std::isnan(value); }));
    all.resize(count);
    return all;
  }

 private:
  std::vector<element> draw(std::size_t count) {
    std::vector<element> values(count);
    for (element& value : values)
      value = exact_ ? (static_cast<float>(random_() % 9) - 4) / 16
                     : std::normal_distribution<float>(0, 0.2F)(random_);
    return values;
  }

  [[nodiscard]] std::vector<element> pack() const {
    std::vector<element> packed(static_cast<std::size_t>(round_up(p_.rows, 16)) * round_up(p_.columns, 64),
                                0.0F);
    for (std::size_t i = 0; i < weight_.size(); ++i)
      packed[gpu_layout::packed_index({nullptr, p_.rows, p_.columns, layout_}, i / p_.columns,
                                      i % p_.columns)] = weight_[i];
    return packed;
  }

  problem p_;
  bool exact_;
  std::mt19937 random_{static_cast<unsigned>(p_.rows)};
  int width_ = p_.paired ? p_.rows / 2 : p_.rows;
  weight_layout layout_ = p_.paired ? weight_layout::paired_matrix : weight_layout::matrix;
  std::vector<element> input_ = draw(static_cast<std::size_t>(p_.tokens) * p_.columns);
  std::vector<element> weight_ = draw(static_cast<std::size_t>(p_.rows) * p_.columns);
  std::vector<element> bias_ = draw(p_.rows);
  std::vector<element> residual_ = draw(static_cast<std::size_t>(p_.tokens) * width_);
  device_array<element> device_input_{input_};
  device_array<element> packed_{pack()};
  device_array<element> device_bias_{bias_};
  device_array<element> device_residual_{residual_};
};

class GpuLinear : public testing::TestWithParam<problem> {
 protected:
  void SetUp() override {
    if (!stagecraft::test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  }
};

TEST_P(GpuLinear, MatchesAPlainProduct) {
  const trial product(GetParam(), true);
  launcher queue(nullptr);
  step on;
  on.queue = &queue;
  on.batch.tokens = GetParam().tokens;
  const std::vector<float> got =
      product.run([&](const linear_call<>& call) { launch_linear<element>(call, on); });
  const std::vector<float> expected = product.expected();
  // Only an activation can differ, and then by a unit in the last place of its value, which is below 4.
  const bool exact = GetParam().function == activation::identity;
  for (std::size_t i = 0; i < got.size(); ++i)
    ASSERT_NEAR(got[i], expected[i], exact ? 0 : std::max(4.0F, std::abs(expected[i])) / 1024) << i;
}

TEST_P(GpuLinear, EveryTilingGivesTheBitsOfDecode) {
  const int tokens = GetParam().tokens;
  const trial product(GetParam(), false);
  launcher queue(nullptr);
  const std::vector<float> expected = product.run([&](const linear_call<>& whole) {
    for (int first = 0; first < tokens; first += gpu_layout::few_tokens) {
      linear_call<> call = whole;
      for (tensor* rows : std::array{&call.input, &call.tail.residual, &call.output})
        rows->data = static_cast<std::byte*>(rows->data) + (first * size_of(rows->type) * rows->width);
      launch_linear_few<element>(call, std::min(gpu_layout::few_tokens, tokens - first), queue);
    }
  });
  if (!has_hopper_linear<element, epilogue<>>(queue)) {
    EXPECT_TRUE(product.run([&](const linear_call<>& call) {
      launch_linear_many<element>(call, tokens, queue);
    }) == expected);
    return;
  }
  // With six processors, a block has many tiles.
  for (const int processors : std::array{queue.processors(), 6}) {
    std::vector<linear_tiling> tilings;
    static_cast<void>(product.run([&](const linear_call<>& call) {
      each_tiling(kind_of(call), call.weight, tokens, processors, queue.shared_bytes(),
                  [&](const linear_tiling& one) { tilings.push_back(one); });
    }));
    EXPECT_GE(tilings.size(), 7);
    for (const linear_tiling& tiling : tilings) {
      EXPECT_TRUE(product.run([&](const linear_call<>& call) {
        launch_hopper_linear<element>(call, tiling, queue);
      }) == expected)
          << tiling.width << " tokens, " << tiling.groups << " groups, split " << tiling.split << ", "
          << tiling.blocks << " blocks";
    }
  }
}

TEST(FewTokens, EveryWidthFitsTheSharedMemoryOfEveryGpu) {
  const int any_bias = 0;
  // What a block may have on sm_86, sm_80 and sm_90.
  for (const int limit : std::array{99 * 1024, 163 * 1024, 227 * 1024}) {
    const int widest_norm = gpu_layout::describe(element_type::f16, limit).widest_fused_norm;
    for (int columns = 8; columns <= 65536; columns += 8) {
      for (int i = 0; i < 2 * gpu_layout::few_tokens; ++i) {
        const norm_settings norm{.bias = &any_bias, .enabled = i % 2 == 1 && columns <= widest_norm};
        ASSERT_LE(plan_few(norm, 10000, {.columns = columns}, 1 + (i / 2), 1, 82, limit).shared_bytes + 1024,
                  limit);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, GpuLinear,
    testing::Values(problem{.rows = 8, .columns = 8, .tokens = 9},
                    problem{.rows = 200, .columns = 1496, .tokens = 67, .residual = true},
                    problem{.rows = 136, .columns = 512, .tokens = 33, .residual = true, .bias = false},
                    problem{400, 1024, 41, true, activation::silu},
                    problem{1040, 136, 300, true, activation::silu},
                    problem{272, 960, 70, true, activation::gelu_tanh, true},
                    problem{264, 456, 129, false, activation::gelu},
                    problem{.rows = 404, .columns = 520, .tokens = 131, .wide = true},
                    problem{.rows = 132, .columns = 1000, .tokens = 20, .wide = true},
                    problem{.rows = 301, .columns = 512, .tokens = 50, .wide = true},
                    problem{58, 512, 45, true, activation::silu, true},
                    problem{.rows = 520, .columns = 72, .tokens = 2300, .residual = true}),
    [](const auto& test) {
      return fmt::format("{}x{}x{}", test.param.rows, test.param.columns, test.param.tokens);
    });

}  // namespace linear_test
