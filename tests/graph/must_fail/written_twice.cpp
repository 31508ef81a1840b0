// expect: a live key is written twice
// expect: logits
// expect: constant
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list =
      block<in<"x">, out<"y">>(affine<"x", "logits">(), constant<"logits">(), affine<"logits", "y">());
#else
  const auto list = block<in<"x">, out<"y">>(affine<"x", "logits">(), negate_in_place<"logits", "logits">(),
                                             affine<"logits", "y">());
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
