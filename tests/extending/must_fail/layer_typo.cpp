// expect: a missing key is read
// first lines: midle
#include "stagecraft/stagecraft.hpp"

using namespace stagecraft;

auto layer(const llama_config& c, const weights& w) {
  return block<in<"hidden">, out<"output">>(
      self_attention<"hidden", "middle">(c, w, rotary<"qkv", "rotated">(c.rope)),
      rms_norm<"middle", "normed">(w["norm"], c.rms_norm_eps),
#ifdef FAULT
      add<"midle", "normed", "output">());
#else
      add<"middle", "normed", "output">());
#endif
}

struct mine : llama {
  static auto operations(const llama_config& c) { return llama_decoder(c, layer); }
};

language_model load_mine() { return load<mine, cpu>("folder"); }
