#include <numeric>

#include "kernels/cpu/coded_fixture.hpp"
#include "kernels/cpu/tile_model.hpp"
#include "stagecraft/kernels/cpu/experts.hpp"
#include "stagecraft/kernels/cpu/rows.hpp"

namespace stagecraft::test {

namespace {

/// Runs a linear on some rows at a time. Without `most_together`, on all at once.
std::vector<float> run_linear(linear_call<> call, int tokens, const cpu_kernels::routines& math,
                              cpu_kernels::workplace& shared, int most_together = 0) {
  typed_values output(call.output.type, std::vector<float>(tokens * call.output.width, NAN));
  const tensor input = call.input;
  const tensor residual = call.tail.residual;
  std::mt19937 random(tokens);
  for (int first = 0, count = 0; first < tokens; first += count) {
    count = most_together == 0 ? tokens : std::min<int>(tokens - first, 1 + (random() % most_together));
    call.input.data = cpu_kernels::routines::address(input, first, 0);
    call.tail.residual.data = cpu_kernels::routines::address(residual, first, 0);
    call.output = output.rows(call.output.width, first);
    kernel_for(cpu{}, call)(call, {{{.tokens = count}}, math, shared});
  }
  return output.floats();
}

std::vector<float> multiply_plainly(const std::vector<float>& input, const random_coded_weight& weight) {
  const int rows = weight.view.rows;
  const int width = weight.view.columns;
  std::vector<float> sums(input.size() / width * rows);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    double sum = 0;
    for (int k = 0; k < width; ++k)
      sum += double{input[(i / rows * width) + k]} * weight.values[(i % rows * width) + k];
    sums[i] = static_cast<float>(sum);
  }
  return sums;
}

/// Rounds each run of each row to 127ths of its largest magnitude.
std::vector<float> round_to_bytes(std::vector<float> values, int width, int run) {
  for (float* row = values.data(); row != values.data() + values.size(); row += width) {
    for (int first = 0; first < width; first += run) {
      const std::span own(row + first, std::min(run, width - first));
      const float largest = std::max(std::ranges::max(own), -std::ranges::min(own));
      // Which way a near tie goes depends on this factor's being a float.
      const float steps = 127 / largest;
      for (float& value : own)
        value = static_cast<float>(std::nearbyint(double{value} * steps) * largest / 127);
    }
  }
  return values;
}

/// Each side rounds about six values in a row, as in the plain linear's test. An 8-bit input is off by at
/// most half a step, which is a 127th of about three deviations: 0.7% on average, and a gate doubles that.
double allowed_beside_plain(const weight_coding& coding, double rounding) {
  return (3 * rounding) + (coding.coarse_inputs ? 0.02 : 0);
}

/// The same values as a plain weight.
struct plain_weight {
  std::vector<std::byte> memory;
  weight_view view;

  plain_weight(const cpu_kernels::runtime& host, const random_coded_weight& coded)
      : memory(sizeof(float) * round_up(coded.view.rows, 32) * round_up(coded.view.columns, 32)),
        view{memory.data(), coded.view.rows, coded.view.columns, coded.view.layout} {
    host.store({view, 0, 0, view.rows, view.columns},
               reinterpret_cast<const std::byte*>(coded.values.data()));
  }
};

}  // namespace

TEST_P(CpuKernels, ACodedProductMatchesAPlainOneAndItselfInAnyBatch) {
  const cpu_kernels::runtime host(type, 1, set);
  const cpu_kernels::routines math = cpu_kernels::choose_routines(set, type);
  cpu_kernels::workplace one(1);
  cpu_kernels::workplace several(3);
  for (int trial = 0; trial < 70; ++trial) {
    // The last two of every seven round their inputs. The first seven have several blocks, slabs and pieces.
    const int kind = trial % 7;
    const int tokens = trial < 7 ? 130 : pick(1, 70);
    const int width = trial < 7 ? 9001 : (trial % 3 == 0 ? 64 * pick(1, 20) : pick(2, 400));
    const int rows = trial < 7 ? 33 : pick(1, 100);
    weight_coding coding = random_coding(tested_formats.at(kind % 5), random);
    coding.coarse_inputs = kind >= 5 || !coding.format->is_integer;
    random_coded_weight weight(host, {nullptr, rows, width, weight_layout::matrix, coding}, random);
    SCOPED_TRACE(fmt::format("trial {}: {} tokens, {}", trial, tokens, describe(weight.view)));
    std::vector<float> order(width);
    std::iota(order.begin(), order.end(), 0.0F);
    if (trial % 4 == 3) std::ranges::shuffle(order, random);
    typed_values input = noise(tokens * width);
    typed_values spare = unset(tokens * width);
    linear_call<> call{.input = input.rows(width), .weight = weight.view, .output = {nullptr, rows}};
    if (trial % 4 == 3) {
      call.weight.order = order.data();
      call.scratch = spare.bytes.data();
    }
    const std::vector<float> whole = run_linear(call, tokens, math, several);
    EXPECT_TRUE(run_linear(call, tokens, math, one) == whole);
    EXPECT_TRUE(run_linear(call, tokens, math, one, 1) == whole);
    EXPECT_TRUE(run_linear(call, tokens, math, several, 18) == whole);

    const std::vector<float> given = input.floats();
    std::vector<float> met(given.size());
    for (int i = 0; i < tokens * width; ++i)
      met[i] = given[(i / width * width) + static_cast<int>(order[i % width])];
    if (kind >= 5 && set != instruction_set::portable) {
      met = round_to_bytes(met, width, std::gcd(coding.group, 128));
    } else if (type == element_type::bf16 && set >= instruction_set::avx512) {
      weight.values = typed_values(type, weight.values).floats();
    }
    // With those roundings the same, only the sums in fp32 differ.
    expect_within(whole, multiply_plainly(met, weight), rounding_of(element_type::f32));
  }
}

TEST_P(CpuKernels, ACodedLinearHasTheNormAndEpilogueOfAPlainOne) {
  const cpu_kernels::runtime host(type, 1, set);
  const cpu_kernels::routines math = cpu_kernels::choose_routines(set, type);
  cpu_kernels::workplace several(3);
  for (int trial = 0; trial < 28; ++trial) {
    const int tokens = pick(1, 40);
    const int width = pick(40, 400);
    const int outputs = trial < 7 ? 700 : pick(30, 100);
    const bool paired = trial % 2 == 0;
    weight_coding coding = random_coding(tested_formats.at(trial % 7 % 5), random);
    coding.coarse_inputs = trial % 7 >= 5;
    const random_coded_weight weight(host,
                                     {nullptr, paired ? 2 * outputs : outputs, width,
                                      paired ? weight_layout::paired_matrix : weight_layout::matrix, coding},
                                     random);
    SCOPED_TRACE(fmt::format("trial {}: {} tokens, {}", trial, tokens, describe(weight.view)));
    typed_values input = noise(tokens * width);
    typed_values residual = noise(tokens * outputs);
    const typed_values vector = noise(std::max(width, weight.view.rows));
    const void* const any = vector.bytes.data();
    linear_call<> call{.input = input.rows(width),
                       .norm = {any, trial % 3 == 0 ? any : nullptr, 1e-5F, trial % 3 == 0, true},
                       .weight = weight.view,
                       .bias = any,
                       .tail = {paired, {{activation::silu}}, {activation::gelu}, residual.rows(outputs)},
                       .output = {nullptr, outputs, type}};
    const std::vector<float> whole = run_linear(call, tokens, math, several);
    EXPECT_TRUE(run_linear(call, tokens, math, several, 3) == whole);
    const plain_weight plain(host, weight);
    call.weight = plain.view;
    expect_within(whole, run_linear(call, tokens, math, several), allowed_beside_plain(coding, rounding()));
  }
}

TEST_P(CpuKernels, CodedExpertsMatchPlainOnesAndThemselvesInAnyBatch) {
  cpu_kernels::runtime host(type, 3, set);
  for (int trial = 0; trial < 14; ++trial) {
    const int tokens = pick(10, 60);
    const int experts = pick(2, 6);
    const int hidden = pick(40, 200);
    const int width = pick(40, 150);
    weight_coding coding = random_coding(tested_formats.at(trial % 7 % 5), random);
    coding.coarse_inputs = trial % 7 >= 5;
    const random_coded_weight gate_up(
        host, {nullptr, 2 * experts * round_up(width, 32), hidden, weight_layout::paired_matrix, coding},
        random);
    const random_coded_weight down(
        host, {nullptr, experts * round_up(hidden, 32), width, weight_layout::matrix, coding}, random);
    SCOPED_TRACE(describe(down.view));
    std::vector<float> routes;
    for (int token = 0; token < tokens; ++token)
      routes.insert(routes.end(), {0, static_cast<float>(pick(1, experts - 1)), 0.25F, 0.75F});
    typed_values input = noise(tokens * hidden);
    typed_values activated = unset(tokens * 2 * width);
    typed_values results = unset(tokens * 2 * hidden);
    const auto run = [&](const weight_view& first_weight, const weight_view& second_weight, int together) {
      typed_values output = unset(tokens * hidden);
      for (int first = 0; first < tokens; first += together) {
        cpu_kernels::apply_experts({.input = input.rows(hidden, first),
                                    .routes = {&routes[first * 4], 4},
                                    .experts = experts,
                                    .width = width,
                                    .function = {activation::silu},
                                    .gate_up = first_weight,
                                    .down = second_weight,
                                    .activated = activated.rows(2 * width),
                                    .results = results.rows(2 * hidden),
                                    .output = output.rows(hidden, first)},
                                   host.begin({{.tokens = std::min(together, tokens - first)}}));
      }
      return output.floats();
    };
    const std::vector<float> whole = run(gate_up.view, down.view, tokens);
    EXPECT_TRUE(run(gate_up.view, down.view, 2) == whole);
    expect_within(whole, run(plain_weight(host, gate_up).view, plain_weight(host, down).view, tokens),
                  allowed_beside_plain(coding, rounding()));
  }
}

TEST_P(CpuKernels, ALookupGivesTheValuesOfACodedRow) {
  cpu_kernels::runtime host(type, 2, set);
  for (int trial = 0; trial < 30; ++trial) {
    const int rows = pick(1, 100);
    const int width = pick(1, 400);
    const random_coded_weight table(
        host,
        {nullptr, rows, width, weight_layout::matrix, random_coding(tested_formats.at(trial % 5), random)},
        random);
    std::vector<int> positions(rows);
    std::iota(positions.begin(), positions.end(), 0);
    batch_view batch{{.tokens = rows}};
    batch.positions = positions.data();
    typed_values output = unset(rows * width);
    cpu_kernels::look_up({table.view, true, output.rows(width)}, host.begin(batch));
    EXPECT_TRUE(output.floats() == typed_values(type, table.values).floats()) << describe(table.view);
  }
}

TEST_P(CpuKernels, RoundedInputsKeepZerosAndWhatIsNotFinite) {
  const cpu_kernels::runtime host(type, 1, set);
  cpu_kernels::workplace one(1);
  for (const weight_format* format : {format_of<int8_format>, format_of<int4_format>}) {
    const weight_coding coding{.format = format, .group = 64, .coarse_inputs = true};
    const random_coded_weight weight(host, {nullptr, 32, 256, weight_layout::matrix, coding}, random);
    std::vector<float> values = noise(12 * 256).floats();
    std::fill_n(values.begin(), 256, 0.0F);
    values[256 + pick(0, 255)] = NAN;
    values[512 + pick(0, 255)] = -INFINITY;
    typed_values input(type, values);
    const std::vector<float> sums =
        run_linear({.input = input.rows(256), .weight = weight.view, .output = {nullptr, 32}}, 12,
                   cpu_kernels::choose_routines(set, type), one);
    for (int i = 0; i < 12 * 32; ++i)
      ASSERT_TRUE(i < 32 ? sums[i] == 0 : std::isfinite(sums[i]) == (i >= 3 * 32)) << i;
  }
}

#ifdef __x86_64__
TEST_P(CpuKernels, IntegerTilesGiveTheBitsOfVectors) {
  if (set != instruction_set::avx512) return;
  const cpu_kernels::runtime host(type, 1, set);
  const cpu_kernels::routines vectors = cpu_kernels::choose_routines(set, type);
  cpu_kernels::routines tiles = vectors;
  tiles.integer_tiles = cpu_kernels::amx::integer_products_on<tile_model>();
  cpu_kernels::workplace several(2);
  int tiled = 0;
  for (int trial = 0; trial < 32; ++trial) {
    const int tokens = trial < 2 ? 130 : pick(9, 80);
    const int width = trial < 2 ? 9024 : (64 * pick(1, 20)) - pick(0, 40);
    const bool paired = trial % 3 == 0;
    const int outputs = pick(1, 40);
    weight_coding coding = random_coding(tested_formats.at(trial % 2), random);
    coding.coarse_inputs = true;
    if (trial < 2) coding.group = 192;
    const random_coded_weight weight(host,
                                     {nullptr, paired ? 2 * outputs : outputs, width,
                                      paired ? weight_layout::paired_matrix : weight_layout::matrix, coding},
                                     random);
    typed_values input = noise(tokens * width);
    const linear_call<> call{
        .input = input.rows(width), .weight = weight.view, .tail = {paired}, .output = {nullptr, outputs}};
    tiled += cpu_kernels::linear_cuts(call, {{{.tokens = tokens}}, tiles, several}).group_rows ==
             cpu_kernels::amx::group_rows;
    EXPECT_TRUE(run_linear(call, tokens, tiles, several) == run_linear(call, tokens, vectors, several))
        << describe(weight.view);
  }
  EXPECT_GT(tiled, 10);
}
#endif

}  // namespace stagecraft::test
