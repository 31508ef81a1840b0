#include "stagecraft/kernels/cpu/logit_row.hpp"

#include <initializer_list>

#include "kernels/cpu/cpu_fixture.hpp"
#include "stagecraft/kernels/native/sampler.hpp"

namespace stagecraft::test {

// In 16 bits, many logits tie.
TEST_P(CpuKernels, ADrawGivesItsTwinsToken) {
  const cpu_kernels::routines math = cpu_kernels::choose_routines(set, type);
  const auto any = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[pick(0, static_cast<int>(choices.size()) - 1)];
  };
  for (int trial = 0; trial < 400; ++trial) {
    const int vocabulary = any({1, 7, 256, 257, 3001, 3001, 20011});
    std::vector<float> logits = noise(vocabulary, any({1e-6F, 1.0F, 3.0F, 30.0F})).floats();
    const float odd = any({0.0F, -0.0F, -INFINITY, -INFINITY, INFINITY, NAN});
    for (int count = any({0, 0, 1, 3, 4 * vocabulary}); count > 0; --count)
      logits[pick(0, vocabulary - 1)] = odd;
    const sampling_request request{
        {any({0.0F, 0.01F, 0.7F, 1.0F, 5.0F}), random(), any({0, 0, 1, 5, 50, 1000}),
         any({1.0F, 0.95F, 0.3F, 1e-4F}), any({0.0F, 0.0F, 0.1F})},
        trial};
    const cpu_kernels::logit_row row(logits, math);
    ASSERT_EQ(native_kernels::draw_from(row, request), native_kernels::draw(logits, request)) << trial;

    if (!(row.largest() > -INFINITY)) continue;
    const token_mass mass(row.largest(), 1);
    const token_id token = pick(0, vocabulary - 1);
    for (const ranked_token::bits floor :
         {ranked_token::bits{0}, ranked_token::make(logits[token], token) + 1}) {
      const auto expected = static_cast<double>(native_kernels::mass_from(logits, floor, mass));
      // Up to 64 roundings in a lane, and the twin drops a fraction of a unit for each token.
      ASSERT_NEAR(static_cast<double>(row.mass_from(floor, mass)), expected,
                  (64 * 0x1p-24 * expected) + vocabulary)
          << trial;
    }
  }
}

}  // namespace stagecraft::test
