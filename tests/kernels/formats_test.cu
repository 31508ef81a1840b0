#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "guides/own_format.hpp"
#include "stagecraft/kernels/cuda/code_band.cuh"
#include "stagecraft/kernels/cuda/linear.cuh"
#include "support/device_array.cuh"

namespace formats_test {

using namespace stagecraft;
using namespace stagecraft::cuda_kernels;
using stagecraft::test::device_array;
using bits16 = std::uint16_t;

/// Of products. fp16 differs only in `levels`, which the lookup and the models' tests cover.
using element = __nv_bfloat16;
using built = guide::cuda_with_squares::formats;

float widen(bits16 bits, element_type type) {
  return type == element_type::bf16 ? static_cast<float>(std::bit_cast<__nv_bfloat16>(bits))
                                    : static_cast<float>(std::bit_cast<__half>(bits));
}

bits16 narrow(double value, element_type type) {
  return type == element_type::bf16 ? std::bit_cast<bits16>(__double2bfloat16(value))
                                    : std::bit_cast<bits16>(__double2half(value));
}

double level_of(const weight_format& format, std::uint8_t code) {
  if (format.name == "fp8") return static_cast<float>(std::bit_cast<__nv_fp8_e4m3>(code));
  return format.is_integer ? code : (code % 8) * (code % 8) * (code < 8 ? 1 : -1);
}

struct variant {
  std::string name;
  weight_coding coding;
};

/// A random matrix on the device in some coding, and the values that it should stand for.
class coded_matrix {
 public:
  coded_matrix(const weight_view& shape, element_type type) : view(shape), type_(type) {
    view.data = stored_.data();
    if (view.coding.stored) {
      draw_codes();
    } else {
      draw_values();
    }
    if (!view.coding.format->is_lossless()) decode();
    weight_band band{view, 0, 0, type};
    const int step = 2 * weight_band::row_multiple / band.halves();
    for (const int end = view.rows / band.halves(); band.first_row < end; band.first_row += step) {
      band.count = std::min(step, end - band.first_row);
      send(band);
    }
  }

  /// The same values, not coded.
  [[nodiscard]] std::vector<bits16> plain() const {
    std::vector<bits16> packed(gpu_layout::chunk_count(view) * gpu_layout::chunk_bytes / 2);
    for (std::size_t i = 0; i < expected.size(); ++i)
      packed[gpu_layout::packed_index(view, i / view.columns, i % view.columns)] = expected[i];
    return packed;
  }

  /// Every row, as the lookup gives it.
  [[nodiscard]] std::vector<bits16> looked_up() const {
    std::vector<int> rows(view.rows);
    std::iota(rows.begin(), rows.end(), 0);
    const device_array<int> positions(rows);
    const device_array<bits16> output(expected.size(), 0xff);
    launcher queue(nullptr);
    step on{{}, &queue};
    on.batch.tokens = view.rows;
    on.batch.positions = positions.data();
    const embedding_call call{view, true, {output.data(), view.columns, type_}};
    kernel_for(guide::cuda_with_squares{}, call)(call, on);
    return output.read();
  }

  weight_view view;
  std::vector<bits16> expected;
  std::vector<double> exact;

 private:
  /// Down the rows, a chunk has from no values far from the others to many. A tall matrix ends in every bit
  /// pattern.
  void draw_values() {
    for (int i = 0; i < view.rows * view.columns; ++i) {
      const bool is_far = random_() % 2048 < static_cast<unsigned>(i / view.columns / 8);
      const float size = is_far ? std::exp2(static_cast<float>(random_() % 64) - 60) : 0.02F;
      values_.push_back(narrow(std::normal_distribution<float>(0, size)(random_), type_));
    }
    if (view.rows > 1000) std::iota(values_.end() - 65536, values_.end(), 0);
    expected = values_;
    if (view.coding.format->is_lossless()) return;
    std::vector<float> wide(values_.size());
    std::ranges::transform(values_, wide.begin(), [&](bits16 bits) { return widen(bits, type_); });
    view.coding.format->quantize(wide.data(), codes_);
  }

  void draw_codes() {
    const weight_format& format = *view.coding.format;
    for (int i = 0; i < codes_.rows * codes_.columns; ++i) {
      codes_.codes[i] = random_() % (1U << format.bits);
      if (!format.is_integer && codes_.codes[i] % 128 == 127) codes_.codes[i] = 0;  // NaN
    }
    for (int i = 0; i < codes_.rows * codes_.groups(); ++i) {
      const float scale = std::uniform_real_distribution<float>(-0.01F, 0.01F)(random_);
      codes_.scales[i] = std::copysign(0.001F, scale) + scale;
      if (view.coding.scale_type == element_type::bf16)
        codes_.scales[i] = static_cast<element>(codes_.scales[i]);
      const unsigned middle = format.is_integer ? 1U << (format.bits - 1) : 0;
      codes_.zeros[i] = view.coding.has_zeros ? random_() % (2 * middle) : middle;
    }
  }

  void decode() {
    expected.clear();
    for (int i = 0; i < view.rows * view.columns; ++i) {
      const int group = (i / view.columns * codes_.groups()) + (i % view.columns / codes_.group);
      exact.push_back((level_of(*view.coding.format, codes_.codes[i]) - codes_.zeros[group]) *
                      codes_.scales[group]);
      expected.push_back(narrow(exact.back(), type_));
    }
  }

  void send(const weight_band& band) const {
    std::vector<float> bytes(((band.value_bytes() + band.codes().bytes()) / 4) + 1);
    for (int own = 0; own < band.rows(); ++own) {
      if (!view.coding.stored) {
        std::copy_n(&values_[std::size_t{1} * band.row_of(own) * view.columns], view.columns,
                    reinterpret_cast<bits16*>(bytes.data()) + (own * view.columns));
        continue;
      }
      const coded_rows from = codes_.part(band.row_of(own), 1);
      const coded_rows to = band.codes().placed_at(bytes.data()).part(own, 1);
      std::copy_n(from.codes, from.columns, to.codes);
      std::copy_n(from.scales, from.groups(), to.scales);
      std::copy_n(from.zeros, from.groups(), to.zeros);
    }
    const device_array<float> source(bytes);
    code_band<guide::cuda_with_squares>(band, source.data(), type_, nullptr);
    check(cudaDeviceSynchronize(), "coding");
  }

  element_type type_;
  std::mt19937 random_{static_cast<unsigned>(view.rows)};
  device_array<std::byte> stored_{gpu_layout::coded_bytes(view)};
  std::vector<bits16> values_;
  std::vector<float> room_ = std::vector<float>((view.coding.shape(view.rows, view.columns).bytes() / 4) + 1);
  coded_rows codes_ = view.coding.shape(view.rows, view.columns).placed_at(room_.data());
};

/// Random inputs for a weight, and its products with them.
class product {
 public:
  product(const weight_view& weight, int tokens) : weight_(weight), tokens_(tokens) {}

  /// Calls `launch(call, on)`.
  [[nodiscard]] std::vector<float> run(const std::function<void(linear_call<>, const step&)>& launch) const {
    const bool paired = weight_.layout == weight_layout::paired_matrix;
    const int width = paired ? weight_.rows / 2 : weight_.rows;
    const device_array<float> output(std::size_t{1} * tokens_ * width, 0xff);
    const device_array<bits16> scratch(input.size(), 0xff);
    linear_call<> call{.input = {device_input_.data(), weight_.columns, element_type::bf16},
                       .weight = weight_,
                       .output = {output.data(), width}};
    call.tail.paired = paired;
    call.scratch = scratch.data();
    launcher queue(nullptr);
    step on{{}, &queue};
    on.batch.tokens = tokens_;
    launch(call, on);
    return output.read();
  }

  /// Calls `visit(result)` for each of Hopper's tilings.
  template <class Formats>
  void each_result(const std::function<void(const std::vector<float>&)>& visit) const {
    launcher queue(nullptr);
    if (!has_hopper_linear<element, epilogue<>>(queue)) return;
    for (const int processors : std::array{queue.processors(), 6}) {
      each_tiling(tail_kind::other, weight_, tokens_, processors, queue.shared_bytes(),
                  [&](const linear_tiling& tiling) {
                    SCOPED_TRACE(fmt::format("{} tokens, {} groups, split {}", tiling.width, tiling.groups,
                                             tiling.split));
                    visit(run([&](linear_call<> call, const step& on) {
                      if (in_fp8<Formats>)
                        call.input = round_to_fp8<element>(call.input, {}, tokens_, call.scratch, *on.queue);
                      launch_hopper_linear<element, Formats>(call, tiling, *on.queue);
                    }));
                  });
    }
  }

 private:
  [[nodiscard]] std::vector<element> draw() const {
    std::mt19937 random(weight_.columns);
    std::vector<element> values;
    values.reserve(std::size_t{1} * tokens_ * weight_.columns);
    for (int i = 0; i < tokens_ * weight_.columns; ++i)
      values.emplace_back(std::normal_distribution<float>(0, 1)(random) *
                          static_cast<float>(1 + (i / weight_.columns % 7)));
    return values;
  }

  weight_view weight_;
  int tokens_;

 public:
  std::vector<element> input = draw();

 private:
  device_array<element> device_input_{input};
};

class GpuFormats : public testing::TestWithParam<variant> {
 protected:
  void SetUp() override {
    if (!test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  }

  [[nodiscard]] static weight_view shape(int rows, int columns, bool paired = false) {
    return {nullptr, rows, columns, paired ? weight_layout::paired_matrix : weight_layout::matrix,
            GetParam().coding};
  }
};

TEST_P(GpuFormats, HoldsTheValuesOfItsCodes) {
  const weight_coding& coding = GetParam().coding;
  for (const element_type type : std::array{element_type::bf16, element_type::f16}) {
    if (type == element_type::f16 && coding.format->is_lossless()) continue;
    const coded_matrix matrix(shape(203, 456), type);
    const std::vector<bits16> got = matrix.looked_up();
    int different = 0;
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (widen(got[i], type) == widen(matrix.expected[i], type)) continue;
      // A scale of two parts can take a value that is almost a tie to the other side.
      ASSERT_EQ(coding.scale_type, element_type::f32) << name_of(type) << ' ' << i;
      ASSERT_EQ(std::abs(got[i] - matrix.expected[i]), 1) << name_of(type) << ' ' << i;
      ++different;
    }
    EXPECT_LT(different, std::ssize(got) / 20);  // With one part, a quarter would be.
  }
}

TEST_P(GpuFormats, EveryKernelGivesTheBitsOfPlainWeights) {
  for (const weight_view& wanted : std::array{shape(200, 1496), shape(164, 5200, true), shape(8, 8)}) {
    coded_matrix matrix(wanted, element_type::bf16);
    if (wanted.coding.scale_type == element_type::f32) {
      if (wanted.layout != weight_layout::matrix) continue;
      matrix.expected = matrix.looked_up();
    }
    const device_array<bits16> plain(matrix.plain());
    for (const int tokens : std::array{1, 3, 8, 70, 131}) {
      SCOPED_TRACE(fmt::format("{} x {} x {}", wanted.rows, wanted.columns, tokens));
      const std::vector<float> expected =
          product({plain.data(), wanted.rows, wanted.columns, wanted.layout}, tokens)
              .run(&launch_linear<element, plain_weights, epilogue<>>);
      const product coded(matrix.view, tokens);
      EXPECT_TRUE(coded.run(&launch_linear<element, built, epilogue<>>) == expected);
      if (tokens == 70)
        coded.each_result<built>([&](const std::vector<float>& got) { EXPECT_TRUE(got == expected); });
    }
  }
}

template <class Format>
variant at_load() {
  return {std::string(Format::name), {format_of<Format>, Format::group, Format::has_zeros}};
}

std::vector<variant> variants() {
  return {variant{"packed", {format_of<packed_format>}},
          at_load<fp8_format>(),
          at_load<int8_format>(),
          at_load<int4_format>(),
          at_load<guide::squares>(),
          variant{"fp8_blocks", {format_of<fp8_format>, 128, false, element_type::f32, true}},
          variant{"int8_zeros_32", {format_of<int8_format>, 32, true, element_type::bf16, true}},
          variant{"int8_rows", {format_of<int8_format>, 0, false, element_type::bf16, true}},
          variant{"int4_zeros_96", {format_of<int4_format>, 96, true, element_type::bf16, true}},
          variant{"int4_128", {format_of<int4_format>, 128, false, element_type::bf16, true}}};
}

INSTANTIATE_TEST_SUITE_P(Codings, GpuFormats, testing::ValuesIn(variants()),
                         [](const auto& info) { return info.param.name; });

TEST(GpuPacking, KeepsEveryBitPattern) {
  if (!test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  const coded_matrix matrix({nullptr, 1100, 1000, weight_layout::matrix, {format_of<packed_format>}},
                            element_type::bf16);
  ASSERT_EQ(matrix.expected.back(), 0xffff);
  EXPECT_TRUE(matrix.looked_up() == matrix.expected);
}

TEST(GpuOrder, TakesTheInputsColumnsInTheWeightsOrder) {
  if (!test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  constexpr int columns = 328;
  constexpr int tokens = 5;
  coded_matrix matrix({nullptr, 40, columns, weight_layout::matrix, at_load<int4_format>().coding},
                      element_type::bf16);
  std::vector<float> order(columns);
  std::iota(order.begin(), order.end(), 0.0F);
  std::ranges::shuffle(order, std::mt19937(1));
  const device_array<float> table(order);
  matrix.view.order = table.data();
  const product trial(matrix.view, tokens);
  const std::vector<float> got = trial.run(&launch_linear<element, built, epilogue<>>);
  for (std::size_t i = 0; i < got.size(); ++i) {
    double sum = 0;
    for (std::size_t column = 0; column < columns; ++column)
      sum += widen(matrix.expected[(i % 40 * columns) + column], element_type::bf16) *
             static_cast<float>(trial.input[(i / 40 * columns) + static_cast<int>(order[column])]);
    ASSERT_NEAR(got[i], sum, 1e-4) << i;
  }
}

/// Against exact sums of the codes' values and of the inputs, as CUDA's own header rounds them.
void expect_fp8_sums(const coded_matrix& matrix, const std::vector<element>& input,
                     const std::vector<float>& got) {
  const std::size_t rows = matrix.view.rows;
  const std::size_t columns = matrix.view.columns;
  for (std::size_t token = 0; token < got.size() / rows; ++token) {
    std::vector<float> values(&input[token * columns], &input[token * columns] + columns);
    const float scale =
        std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); })) / 448;
    for (float& value : values) value = static_cast<float>(__nv_fp8_e4m3(value * (1 / scale))) * scale;
    for (std::size_t row = 0; row < rows; ++row) {
      double sum = 0;
      double squares = 0;
      for (std::size_t i = 0; i < columns; ++i) {
        const double term = values[i] * matrix.exact[(row * columns) + i];
        sum += term;
        squares += term * term;
      }
      // The tensor cores cut each term at about 2^-13 of the largest. A wrong code or scale is 100 times
      // this.
      ASSERT_NEAR(got[(token * rows) + row], sum, std::sqrt(squares) / 100) << token << ' ' << row;
    }
  }
}

TEST(GpuFp8Inputs, MatchExactSumsAndGiveTheSameBitsInAnyBatch) {
  if (!test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  launcher queue(nullptr);
  if (!has_hopper_linear<element, epilogue<>>(queue)) GTEST_SKIP() << "this GPU has no wgmma";
  for (const int group : std::array{0, 128}) {
    for (const int columns : std::array{48, 1008, 2896}) {
      SCOPED_TRACE(fmt::format("group {}, {} columns", group, columns));
      const coded_matrix matrix({nullptr,
                                 136,
                                 columns,
                                 weight_layout::matrix,
                                 {format_of<fp8_format>, group, false, element_type::f32, true, true}},
                                element_type::bf16);
      const product all(matrix.view, 133);
      const std::vector<float> expected = all.run(&launch_linear<element, built, epilogue<>>);
      expect_fp8_sums(matrix, all.input, expected);
      all.each_result<fp8_products>([&](const std::vector<float>& got) { EXPECT_TRUE(got == expected); });
      const std::vector<float> first =
          product(matrix.view, 1).run(&launch_linear<element, built, epilogue<>>);
      EXPECT_TRUE(std::equal(first.begin(), first.end(), expected.begin()));
    }
  }
}

TEST(GpuFp8Inputs, AreTheSameWithANormFusedOrBefore) {
  if (!test::has_gpu()) GTEST_SKIP() << "there is no GPU";
  constexpr int columns = 1168;
  constexpr int tokens = 21;
  const coded_matrix matrix({nullptr,
                             72,
                             columns,
                             weight_layout::matrix,
                             {format_of<fp8_format>, 0, false, element_type::f32, true, true}},
                            element_type::bf16);
  const product trial(matrix.view, tokens);
  const device_array<element> vectors(trial.input);
  const device_array<element> normed(trial.input.size());
  for (const bool centred : std::array{false, true}) {
    const norm_settings norm{vectors.data(), centred ? vectors.data() + columns : nullptr, 1e-5F, centred,
                             true};
    const std::vector<float> fused = trial.run([&](linear_call<> call, const step& on) {
      call.norm = norm;
      launch_linear<element, built>(call, on);
    });
    EXPECT_TRUE(fused == trial.run([&](linear_call<> call, const step& on) {
      const tensor input = call.input;
      call.input.data = normed.data();
      launch_norm<element>({input, norm, call.input}, on);
      launch_linear<element, built>(call, on);
    }));
  }
}

TEST(FewTokens, EveryFormatFitsTheSharedMemoryOfEveryGpu) {
  const int any_bias = 0;
  for (const int limit : std::array{99 * 1024, 163 * 1024, 227 * 1024}) {
    const int widest_norm = gpu_layout::describe(element_type::f16, limit).widest_fused_norm;
    for (const variant& one : variants()) {
      for (int columns = 8; columns <= 40960; columns += 56) {
        const weight_view weight{.columns = columns, .coding = one.coding};
        for (int i = 0; i < 2 * gpu_layout::few_tokens; ++i) {
          const norm_settings norm{.bias = &any_bias, .enabled = i % 2 == 1 && columns <= widest_norm};
          ASSERT_LE(plan_few(norm, 10000, weight, 1 + (i / 2), 1, 82, limit).shared_bytes + 1024, limit);
        }
      }
    }
  }
}

}  // namespace formats_test
