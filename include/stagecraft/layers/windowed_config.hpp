#pragma once

#include <string>
#include <vector>

#include "stagecraft/kernels/common/attention_variants.hpp"
#include "stagecraft/layers/decoder_config.hpp"

namespace stagecraft {

/// A Llama whose layers may each have a window or lack a rotation, and whose heads may have norms.
struct windowed_config : llama_config {
  int sliding_window = 0;  ///< 0 if there is none.
  std::vector<bool> sliding_layers;
  std::vector<bool> rotating_layers;
  bool head_norms = false;
  float attention_scale = 0;  ///< 0 means head_dim ^ -0.5.
  float norm_weight_offset = 0;

  /// Every layer rotates, and none has a window.
  explicit windowed_config(const llama_config& base)
      : llama_config(base),
        sliding_layers(num_hidden_layers, false),
        rotating_layers(num_hidden_layers, true) {}

  /// `fallback` stands for an absent key; a null one means no window.
  static int read_window_size(const config& file, int fallback) {
    return file.is_null("sliding_window") ? 0 : file.size("sliding_window", fallback);
  }

  /// Gives a window of `size`, unless that is 0, to the layers that `layer_types` names or, without it, to
  /// those for which `slides(layer)` holds.
  void read_windows(const config& file, int size, const auto& slides) {
    for (int i = 0; i < num_hidden_layers; ++i) sliding_layers[i] = size > 0 && slides(i);
    sliding_window = size;
    if (file.has("layer_types")) read_layer_types(file);
  }

  /// For a family whose layers cannot differ.
  void read_one_window(const config& file, int size) {
    read_windows(file, size, [](int /*layer*/) { return true; });
    if (sliding_layers != std::vector<bool>(num_hidden_layers, size > 0))
      file.reject("layer_types", "the same sliding_window in every layer");
  }

  /// Qwen's rule: with `use_sliding_window`, the layers from `max_window_layers` on have a window.
  void read_later_windows(const config& file) {
    const int first = file.get("max_window_layers", 28);
    read_windows(file, file.get("use_sliding_window", false) ? read_window_size(file, 4096) : 0,
                 [&](int layer) { return layer >= first; });
  }

  /// For a layer with no window, one longer than any context.
  [[nodiscard]] int window_of(int layer) const {
    return sliding_layers.at(layer) ? sliding_window : stagecraft::sliding_window::unlimited;
  }

  void describe(auto& all) const {
    llama_config::describe(all);
    all["sliding_window"] = nullptr;
    for (int i = 0; i < num_hidden_layers; ++i) {
      if (sliding_layers[i]) all["sliding_window"] = sliding_window;
      if (sliding_layers[i]) all["layers_with_window"].push_back(i);
      if (!rotating_layers[i]) all["layers_without_rotation"].push_back(i);
    }
    all["head_norms"] = head_norms;
    all["attention_scale"] = score_scale(attention, attention_scale);
    all["norm_weight_offset"] = norm_weight_offset;
  }

 private:
  void read_layer_types(const config& file) {
    const auto types = file.get<std::vector<std::string>>("layer_types");
    if (std::ssize(types) != num_hidden_layers)
      file.reject("layer_types", fmt::format("one for each of {} layers", num_hidden_layers));
    for (int i = 0; i < num_hidden_layers; ++i) {
      sliding_layers[i] = types[i] == "sliding_attention";
      if (!sliding_layers[i] && types[i] != "full_attention")
        file.reject("layer_types", "only full_attention and sliding_attention");
      if (sliding_layers[i] && sliding_window == 0)
        file.reject("layer_types", "only full_attention, as no sliding_window is in use");
    }
  }
};

}  // namespace stagecraft
