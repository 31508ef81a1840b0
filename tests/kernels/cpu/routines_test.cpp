#include <bit>
#include <cstdint>
#include <numbers>
#include <numeric>

#include "kernels/cpu/cpu_fixture.hpp"

namespace stagecraft::test {

INSTANTIATE_TEST_SUITE_P(On, CpuKernels,
                         testing::Combine(testing::ValuesIn(instruction_sets),
                                          testing::Values(element_type::f32, element_type::bf16,
                                                          element_type::f16)),
                         [](const auto& test) {
                           return fmt::format("{}_{}", name_of(std::get<0>(test.param)),
                                              name_of(std::get<1>(test.param)));
                         });

TEST_P(CpuKernels, ConversionsRoundAsEigenDoes) {
  const cpu_kernels::routines math = cpu_kernels::choose_routines(set, type);
  // Every value of both 16-bit types, the ties between them, and the neighbours of those.
  std::vector<float> values;
  for (std::uint32_t high = 0; high < (1U << 20U); ++high) {
    for (const std::uint32_t bits : {high << 12U, (high << 12U) + 1, (high << 12U) - 1}) {
      // AVX-512 flushes these to zero on their way to bf16.
      if (std::fpclassify(std::bit_cast<float>(bits)) != FP_SUBNORMAL)
        values.push_back(std::bit_cast<float>(bits));
    }
  }
  const int count = static_cast<int>(values.size());
  const std::vector<float> expected = typed_values(type, values).floats();
  typed_values narrow = unset(count);
  values.resize(count + cpu_kernels::chunk_columns);
  math.store(values.data(), count, narrow.rows(count), 0, 0);
  const std::vector<float> narrowed = narrow.floats();
  std::vector<float> widened(values.size());
  math.load(narrow.rows(count), 0, 0, count, widened.data());
  math.round(values.data(), count, type);
  for (int i = 0; i < count; ++i) {
    for (const float got : {narrowed[i], widened[i], values[i]}) {
      if (got != expected[i] && !(std::isnan(got) && std::isnan(expected[i])))
        FAIL() << got << " for " << expected[i];
    }
  }
}

TEST_P(CpuKernels, ActivationsFollowTheirDefinitions) {
  const cpu_kernels::routines math = cpu_kernels::choose_routines(set, type);
  const auto exact = [](activation::kind_type kind, double x) {
    if (kind == activation::silu) return x / (1 + std::exp(-x));
    if (kind == activation::gelu) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    if (kind == activation::relu) return std::max(x, 0.0);
    return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x)))) / 2;
  };
  for (const auto kind : {activation::silu, activation::gelu, activation::gelu_tanh, activation::relu}) {
    for (const float deviation : {0.01F, 3.0F, 1000.0F}) {
      std::vector<float> inputs = noise(1024, deviation).floats();
      inputs.back() = NAN;
      std::vector<float> values = inputs;
      math.activate(values.data(), nullptr, 1024, {kind}, type);
      // Each is x times a factor from 0 to 1, which a few operations in fp32 give.
      for (int i = 0; i < 1023; ++i)
        ASSERT_NEAR(values[i], exact(kind, inputs[i]), 5e-7 * std::abs(inputs[i])) << int{kind};
      EXPECT_TRUE(std::isnan(values.back()));
    }
  }
}

TEST_P(CpuKernels, TheLargestValueIsNaNIfAnyIs) {
  const cpu_kernels::routines math = cpu_kernels::choose_routines(set, type);
  for (int count = 1; count < 150; ++count) {
    std::vector<float> values = noise(count).floats();
    values[pick(0, count - 1)] = count % 2 == 0 ? -INFINITY : INFINITY;
    EXPECT_EQ(math.largest(values.data(), count), std::ranges::max(values));
    values[pick(0, count - 1)] = NAN;
    EXPECT_TRUE(std::isnan(math.largest(values.data(), count)));
  }
}

}  // namespace stagecraft::test
