// expect: this use of the key is not declared
// expect: scale
// expect: peek
#include "stagecraft/graph/executor.hpp"

using namespace stagecraft;

#ifdef FAULT
using inputs = reads<key<"x", int>>;
#else
using inputs = reads<key<"x", int>, key<"scale", int>>;
#endif

struct peek : operation<"peek", inputs, writes<key<"y", int>>> {
  void operator()(auto& state) const { state.set("y"_key, state["x"_key] * state["scale"_key]); }
};

int main() { run(block<in<"x", "scale">, out<"y">>(peek{}), values{"x"_key = 1, "scale"_key = 2}); }
