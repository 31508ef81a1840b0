// A family composed from operations, with an activation of its own, run on a Llama checkpoint. Compiled by
// nvcc, it runs on the GPU with the activation inside the gate's matrix kernel.
// Usage: example_own_model FOLDER_OR_NAME
#include <cmath>
#include <exception>
#include <iostream>

#include "stagecraft/stagecraft.hpp"

using namespace stagecraft;

struct clipped_swiglu {
  STAGECRAFT_HOST_DEVICE float operator()(float gate, float up) const {
    return fminf(gate / (1 + expf(-gate)), 1000) * up;
  }
};

auto layer(const llama_config& c, const weights& w) {
  const head_shape heads = c.attention;
  return block<in<"hidden">, out<"output">>(
      rms_norm<"hidden", "normed">(w["input_layernorm"], c.rms_norm_eps),
      linear<"normed", "qkv">(
          w["self_attn"],
          {{"q_proj", heads.query_width()}, {"k_proj", heads.kv_width()}, {"v_proj", heads.kv_width()}}),
      rotary<"qkv", "rotated">(c.rope), attention<"rotated", "attended">(heads),
      linear<"attended", "mixed">(w["self_attn.o_proj"], c.hidden_size), add<"hidden", "mixed", "middle">(),
      yield, rms_norm<"middle", "scaled">(w["post_attention_layernorm"], c.rms_norm_eps),
      linear<"scaled", "gate_up">(w["mlp"],
                                  {{"gate_proj", c.intermediate_size}, {"up_proj", c.intermediate_size}}),
      pair_wise<"gate_up", "gated", clipped_swiglu>(),
      linear<"gated", "down">(w["mlp.down_proj"], c.hidden_size), add<"middle", "down", "output">());
}

/// Takes Llama's `model_type` and the names of its tensors.
struct clipped_llama : llama {
  static llama_config read(const config& file) {
    require_setting(file, "attention_bias", false);
    require_setting(file, "mlp_bias", false);
    return llama::read(file);
  }
  static auto operations(const llama_config& c) { return llama_decoder(c, layer); }
};

int main(int argc, char** argv) try {
  auto llm = load<clipped_llama>(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");
  std::cout << llm.generate("The capital of France is", {.max_tokens = 32}).text << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
