#include "stagecraft/kernels/cpu/experts.hpp"

#include <gmock/gmock.h>

#include "kernels/cpu/cpu_fixture.hpp"
#include "stagecraft/kernels/native/experts.hpp"
#include "support/errors.hpp"

namespace stagecraft::test {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

TEST_P(CpuKernels, RoutesAreTheBestExpertsAndTheirSoftmax) {
  cpu_kernels::runtime host(type, 1, set);
  const auto routes_of = [&](std::vector<float> logits, bool renormalise, bool twin) {
    std::vector<float> routes(4);
    const route_call call{{logits.data(), static_cast<int>(logits.size())}, renormalise, {routes.data(), 4}};
    twin ? native_kernels::route_rows(call, {{{.tokens = 1}}})
         : cpu_kernels::route_rows(call, host.begin({{.tokens = 1}}));
    return routes;
  };
  const std::vector<float> logits{std::log(2.0F), 0, std::log(5.0F), std::log(2.0F)};
  for (const bool twin : {false, true}) {
    EXPECT_THAT(routes_of(logits, false, twin), Pointwise(FloatNear(1e-6F), {2.0F, 0.0F, 0.5F, 0.2F}));
    EXPECT_THAT(routes_of(logits, true, twin), Pointwise(FloatNear(1e-6F), {2.0F, 0.0F, 5.0F / 7, 2.0F / 7}));
    EXPECT_THAT(routes_of({NAN, NAN, NAN}, true, twin),
                ElementsAre(0, 1, testing::IsNan(), testing::IsNan()));
  }
}

TEST_P(CpuKernels, ExpertsOfAnyShapeMatchTheirTwinAndThemselvesInAnyBatch) {
  cpu_kernels::runtime one(type, 1, set);
  cpu_kernels::runtime several(type, 3, set);
  for (int trial = 0; trial < 8; ++trial) {
    // In the first, each expert has several blocks of rows.
    const int tokens = trial == 0 ? 700 : pick(1, 50);
    const int experts = trial == 0 ? 2 : pick(1, 20);
    const int chosen = pick(1, std::min(experts, 4));
    const int hidden = pick(2, 200);
    const int width = pick(1, 150);
    SCOPED_TRACE(
        fmt::format("{} tokens, {} of {} experts of {} x {}", tokens, chosen, experts, hidden, width));
    std::vector<float> routes(tokens * 2 * chosen);
    std::vector<float> logits = noise(tokens * experts).floats();
    const native::step twin{{{.tokens = tokens}}};
    native_kernels::route_rows({{logits.data(), experts}, true, {routes.data(), 2 * chosen}}, twin);

    struct matrix {
      std::vector<float> plain;
      std::vector<std::byte> packed;
      weight_view view;
    };
    const auto make_matrix = [&](int rows, int columns, weight_layout layout) {
      const typed_values values = noise(rows * columns, 1 / std::sqrt(static_cast<float>(columns)));
      matrix made{values.floats(), std::vector<std::byte>(size_of(type) * rows * round_up(columns, 32)), {}};
      made.view = {made.packed.data(), rows, columns, layout};
      one.store({made.view, 0, 0, rows, columns, false, type}, values.bytes.data());
      return made;
    };
    matrix gate_up = make_matrix(2 * experts * round_up(width, 32), hidden, weight_layout::paired_matrix);
    matrix down = make_matrix(experts * round_up(hidden, 32), width, weight_layout::matrix);
    typed_values input = noise(tokens * hidden);
    typed_values activated = unset(tokens * chosen * width);
    typed_values results = unset(tokens * chosen * hidden);
    experts_call call{.experts = experts,
                      .width = width,
                      .function = {activation::silu},
                      .gate_up = gate_up.view,
                      .down = down.view,
                      .activated = activated.rows(chosen * width),
                      .results = results.rows(chosen * hidden)};
    const auto run = [&](cpu_kernels::runtime& host, int most_together) {
      typed_values output = unset(tokens * hidden);
      for (int first = 0, count = 0; first < tokens; first += count) {
        count = std::min(tokens - first, most_together == tokens ? tokens : pick(1, most_together));
        call.input = input.rows(hidden, first);
        call.routes = {&routes[first * 2 * chosen], 2 * chosen};
        call.output = output.rows(hidden, first);
        cpu_kernels::apply_experts(call, host.begin({{.tokens = count}}));
      }
      return output.floats();
    };
    const std::vector<float> whole = run(several, tokens);
    EXPECT_TRUE(run(one, tokens) == whole);
    EXPECT_TRUE(run(several, 9) == whole);

    std::vector<float> wide_input = input.floats();
    std::vector<float> spare(tokens * chosen * width);
    std::vector<float> expected(whole.size());
    experts_call plain = call;
    plain.input = {wide_input.data(), hidden};
    plain.routes = {routes.data(), 2 * chosen};
    plain.gate_up.data = gate_up.plain.data();
    plain.down.data = down.plain.data();
    plain.activated = {spare.data(), chosen * width};
    plain.output = {expected.data(), hidden};
    native_kernels::apply_experts(plain, twin);
    // Five values in a row are rounded, each by about a third of the bound, and the gate doubles some.
    expect_close(whole, expected, 2);

    routes[0] = static_cast<float>(experts);
    EXPECT_THAT([&] { run(one, tokens); }, fails_with("a route names expert"));
  }
}

}  // namespace stagecraft::test
