// expect: a stage is empty
// expect: (start)
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list = block<in<"x">, out<"y">>(yield, affine<"x", "y">());
#else
  const auto list = block<in<"x">, out<"y">>(affine<"x", "y">(), yield);
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
