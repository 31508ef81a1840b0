// expect: only borrow an outer key
// expect: negate
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list = choose(true, block<in<"x">, out<"y">>(negate_in_place<"x", "y">()),
                           block<in<"x">, out<"y">>(affine<"x", "y">()));
#else
  const auto list = choose(true, block<in<"x">, out<"y">>(affine<"x", "y">(-1)),
                           block<in<"x">, out<"y">>(affine<"x", "y">()));
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
