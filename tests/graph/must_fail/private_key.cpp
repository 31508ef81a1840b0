// expect: a missing key is read
// expect: secret
// expect: sum
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;
using namespace toy;

int main() {
#ifdef FAULT
  const auto list = block<in<"x">, out<"y">>(
      block<in<"x">, out<"z">>(affine<"x", "secret">(), affine<"secret", "z">()), sum<"z", "secret", "y">());
#else
  const auto list = block<in<"x">, out<"y">>(
      block<in<"x">, out<"z", "secret">>(affine<"x", "secret">(), affine<"secret", "z">()),
      sum<"z", "secret", "y">());
#endif
  run(block<in<"x">, out<"y">>(list), values{"x"_key = 1});
}
