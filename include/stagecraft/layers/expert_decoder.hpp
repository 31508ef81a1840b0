#pragma once

#include <concepts>
#include <string_view>
#include <vector>

#include "stagecraft/layers/windowed_decoder.hpp"
#include "stagecraft/ops/experts.hpp"

namespace stagecraft {

struct expert_config : windowed_config {
  int num_experts = 0;
  int num_experts_per_tok = 0;
  int moe_intermediate_size = 0;
  bool norm_topk_prob = true;
  std::vector<bool> sparse_layers;  ///< The others have a gated MLP.
  std::string_view block_name = "mlp";
  expert_names names;

  /// Every layer is sparse. The numbers stand for absent keys.
  expert_config(const config& file, const llama_config& base, int count, int chosen)
      : windowed_config(base),
        num_experts(read_size(file, file.has("num_experts") ? "num_experts" : "num_local_experts", count,
                              max_experts)),
        num_experts_per_tok(read_size(file, "num_experts_per_tok", chosen, num_experts)),
        moe_intermediate_size(intermediate_size),
        sparse_layers(num_hidden_layers, true) {
    if (num_experts * num_hidden_layers > max_experts_in_all)
      file.reject("num_hidden_layers",
                  fmt::format("few enough for at most {} experts in all", max_experts_in_all));
  }

  void describe(auto& all) const {
    windowed_config::describe(all);
    all["num_experts"] = num_experts;
    all["num_experts_per_tok"] = num_experts_per_tok;
    all["moe_intermediate_size"] = moe_intermediate_size;
    all["norm_topk_prob"] = norm_topk_prob;
    for (int i = 0; i < num_hidden_layers; ++i) {
      if (!sparse_layers[i]) all["mlp_only_layers"].push_back(i);
    }
  }
};

/// Out = In + the weighted sum of the experts that a router picks for x, where x is In normalised. `w` is the
/// layer's weights.
template <fixed_string In, fixed_string Out>
auto expert_mlp(const expert_config& c, const weights& w) {
  const weights own = w[c.block_name];
  return block<in<In>, out<Out>>(
      rms_norm<In, "mlp.normed">(w["post_attention_layernorm"], c.rms_norm_eps),
      linear<"mlp.normed", "mlp.router_logits">(own["gate"], c.num_experts, {.fp32_output = true}),
      route<"mlp.router_logits", "mlp.routes">(c.num_experts_per_tok, c.norm_topk_prob),
      experts<"mlp.normed", "mlp.routes", "mlp.down">(own["experts"], c.num_experts, c.moe_intermediate_size,
                                                      c.hidden_act, c.names),
      add<In, "mlp.down", Out>());
}

/// The base of the families that have an `expert_config`.
struct expert_family : llama_names {
  static auto operations(const std::derived_from<expert_config> auto& c) {
    return windowed_decoder(c, [&](const auto& w, int layer) {
      return choose(c.sparse_layers.at(layer), expert_mlp<"middle", "output">(c, w),
                    gated_mlp<"middle", "output">(c, w));
    });
  }
};

}  // namespace stagecraft
