// expect: a key is left over
// expect: spare
// expect: constant
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list = block<in<"x">, out<"y">>(constant<"spare">(), affine<"x", "y">());
#else
  const auto list = block<in<"x">, out<"y">>(constant<"spare">(), sum<"x", "spare", "y">());
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
