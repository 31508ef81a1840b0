// expect: a missing key is read
// expect: hidden
#include "../toy_ops.hpp"
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;

int main() {
#ifdef FAULT
  const values input{"hiden"_key = 1};
#else
  const values input{"hidden"_key = 1};
#endif
  run(block<in<"hidden">, out<"y">>(toy::affine<"hidden", "y">()), input);
}
