#include "stagecraft/kernels/cpu/linear.hpp"

#include "kernels/cpu/cpu_fixture.hpp"
#include "stagecraft/kernels/native/map.hpp"
#include "stagecraft/kernels/native/norm.hpp"

namespace stagecraft::test {

namespace {

/// Stores a row-major matrix in pieces of `lines`, as a checkpoint that holds it or its transpose would.
void store_matrix(const cpu_kernels::runtime& host, const weight_view& target, std::vector<float> values,
                  element_type stored, bool transposed, int lines) {
  const int all_lines = transposed ? target.columns : target.rows;
  const int length = transposed ? target.rows : target.columns;
  if (transposed) {
    const native_kernels::matrix flipped =
        native_kernels::matrix_of({values.data(), target.rows, target.columns}).transpose();
    std::copy_n(flipped.data(), values.size(), values.begin());
  }
  const typed_values file(stored, values);
  for (int line = 0; line < all_lines; line += lines) {
    host.store({target, transposed ? 0 : line, transposed ? line : 0, std::min(lines, all_lines - line),
                length, transposed, stored},
               file.bytes.data() + (size_of(stored) * line * length));
  }
}

template <class Backend, class Call>
void run_on(const Call& call, const typename Backend::step& on) {
  kernel_for(Backend{}, call)(call, on);
}

}  // namespace

TEST_P(CpuKernels, ALinearOfAnyShapeMatchesItsTwinAndItselfInAnyBatch) {
  cpu_kernels::runtime one(type, 1, set);
  cpu_kernels::runtime several(type, 3, set);
  for (int trial = 0; trial < 24; ++trial) {
    // Two trials are large enough for several blocks, slabs and pieces.
    const int tokens = trial < 2 ? 300 - (220 * trial) : pick(1, 70);
    const int width = trial == 1 ? 9001 : (trial % 3 == 0 ? 32 * pick(1, 40) : pick(2, 300));
    const int outputs = trial == 2 ? 1500 : pick(1, 150);
    const bool paired = pick(0, 1) == 1;
    const int rows = paired ? 2 * outputs : outputs;
    SCOPED_TRACE(fmt::format("trial {}: {} x {} x {}", trial, tokens, width, rows));
    typed_values input = noise(tokens * width);
    const std::vector<float> matrix = noise(rows * width, 1 / std::sqrt(static_cast<float>(width))).floats();
    const typed_values norm_weight = noise(width);
    const typed_values norm_bias = noise(width);
    const typed_values bias = noise(rows);
    typed_values residual = noise(tokens * outputs);
    std::vector<std::byte> packed(size_of(type) * round_up(rows, 32) * round_up(width, 32));

    linear_call<> call{
        .weight = {packed.data(), rows, width, paired ? weight_layout::paired_matrix : weight_layout::matrix},
        .bias = pick(0, 1) == 1 ? bias.bytes.data() : nullptr,
        .tail = {paired, {{activation::silu}}, {pick(0, 1) == 1 ? activation::gelu : activation::identity}}};
    if (const int norm = pick(0, 2); norm > 0 && trial != 1)
      call.norm = {norm_weight.bytes.data(), norm == 2 ? norm_bias.bytes.data() : nullptr, 1e-5F, norm == 2,
                   true};
    const bool adds = pick(0, 1) == 1;
    store_matrix(one, call.weight, matrix, pick(0, 1) == 1 ? type : element_type::f32, pick(0, 1) == 1,
                 pick(1, 70));
    const auto run = [&](cpu_kernels::runtime& host, int most_together) {
      typed_values output = unset(tokens * outputs);
      for (int first = 0, count = 0; first < tokens; first += count) {
        count = std::min(tokens - first, most_together == tokens ? tokens : pick(1, most_together));
        call.input = input.rows(width, first);
        call.output = output.rows(outputs, first);
        if (adds) call.tail.residual = residual.rows(outputs, first);
        run_on<cpu>(call, host.begin({{.tokens = count}}));
      }
      return output.floats();
    };
    const std::vector<float> whole = run(several, tokens);
    EXPECT_TRUE(run(one, tokens) == whole);
    EXPECT_TRUE(run(several, 18) == whole);

    const native::step twin{{{.tokens = tokens}}};
    std::vector<float> normed = input.floats();
    const std::vector<float> scales = norm_weight.floats();
    const std::vector<float> shifts = norm_bias.floats();
    if (call.norm.enabled) {
      const norm_settings norm{scales.data(), call.norm.centred ? shifts.data() : nullptr, 1e-5F,
                               call.norm.centred};
      run_on<native>(norm_call{{normed.data(), width}, norm, {normed.data(), width}}, twin);
    }
    const std::vector<float> biases = bias.floats();
    std::vector<float> sums(tokens * rows);
    for (int i = 0; i < tokens * rows; ++i) {
      double sum = call.bias != nullptr ? biases[i % rows] : 0;
      for (int k = 0; k < width; ++k)
        sum += double{normed[(i / rows * width) + k]} * matrix[(i % rows * width) + k];
      sums[i] = static_cast<float>(sum);
    }
    std::vector<float> added = residual.floats();
    std::vector<float> expected(whole.size());
    if (adds) call.tail.residual = {added.data(), outputs};
    run_on<native>(map_call<>{{sums.data(), rows}, call.tail, {expected.data(), outputs}}, twin);
    // Six values in a row are rounded, each by about a third of the bound, and the gate doubles some.
    expect_close(whole, expected, 2);
  }
}

}  // namespace stagecraft::test
