// expect: a missing key is read
// expect: nromed
// expect: sum
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list = block<in<"x">, out<"y">>(affine<"x", "normed">(), sum<"x", "nromed", "y">());
#else
  const auto list = block<in<"x">, out<"y">>(affine<"x", "normed">(), sum<"x", "normed", "y">());
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
