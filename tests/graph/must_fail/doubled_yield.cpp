// expect: a stage is empty
// expect: affine
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list = block<in<"x">, out<"y">>(affine<"x", "z">(), yield, yield, sum<"x", "z", "y">());
#else
  const auto list = block<in<"x">, out<"y">>(affine<"x", "z">(), yield, sum<"x", "z", "y">());
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
