// expect: a key is used with two types
// expect: bias
// expect: sum
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list = block<in<"x">, out<"y">>(constant<"bias", float>(), sum<"x", "bias", "y">());
#else
  const auto list = block<in<"x">, out<"y">>(constant<"bias", int>(), sum<"x", "bias", "y">());
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
