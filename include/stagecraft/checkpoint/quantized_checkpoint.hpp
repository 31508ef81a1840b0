#pragma once

#include <algorithm>
#include <exception>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/coded_source.hpp"
#include "stagecraft/checkpoint/quantized_layouts.hpp"

namespace stagecraft {

/// A checkpoint in which each module that GPTQ, AWQ, FP8 or compressed-tensors has quantised is one tensor,
/// `weight`, of [outputs, inputs]. The tensors say which modules those are, and the config how to read them.
class quantized_checkpoint final : public detail::coded_source {
 public:
  /// `file` is the model's config. `base` must outlive this object.
  [[gnu::cold]] quantized_checkpoint(const tensor_source& base, const config& file)
      : coded_source(base), reader_(base) {
    using detail::quant_method;
    const detail::quantization settings(file);
    if (settings.method == quant_method::none) return;
    const bool is_transposed = settings.method == quant_method::gptq || settings.method == quant_method::awq;
    for (const std::string& name : base.names()) {
      const std::size_t dot = name.rfind('.');
      if (dot == std::string::npos) continue;
      const std::string module = name.substr(0, dot);
      const std::string_view child = std::string_view(name).substr(dot + 1);
      if (is_for_activations(child)) hidden_.insert(name);
      require(settings.method != quant_method::awq || child != "scales" || base.contains(module + ".qweight"),
              "tensor {} scales an activation, which is not implemented", name);
      if (is_transposed ? child == "qweight"
                        : child == "weight_packed" || child == "weight_scale" || child == "weight_scale_inv")
        add(settings, module);
    }
  }

  [[gnu::cold]] [[nodiscard]] std::vector<std::string> names() const override {
    std::set<std::string> all;
    for (const auto& [name, matrix] : matrices_) all.insert(name);
    for (const std::string& name : base_.names()) {
      if (!hidden_.contains(name)) all.insert(name);
    }
    return {all.begin(), all.end()};
  }

  [[nodiscard]] bool contains(const std::string& name) const override {
    return matrices_.contains(name) || (!hidden_.contains(name) && base_.contains(name));
  }

 private:
  /// Activations and the cache are not quantised here, so their scales have no use.
  [[gnu::cold]] static bool is_for_activations(std::string_view child) {
    for (const std::string_view owner : {"input", "output", "activation", "q", "k", "v", "kv", "prob"}) {
      const std::string_view rest = child.starts_with(owner) ? child.substr(owner.size()) : "";
      if (rest == "_scale" || rest == "_zero_point" || rest == "_scale_ub") return true;
    }
    return false;
  }

  /// Takes the first scheme that fits the tensors, starting with the one that targets the module.
  [[gnu::cold]] void add(const detail::quantization& settings, const std::string& module) {
    const std::string name = module + ".weight";
    if (matrices_.contains(name)) return;
    require(!settings.schemes.empty(), "tensor {} is quantised, but the config has no scheme for weights",
            name);
    const detail::quant_scheme* const targeted = settings.scheme_of(module);
    std::exception_ptr first_problem;
    const auto fits = [&](const detail::quant_scheme& scheme) {
      try {
        matrices_.emplace(name, detail::layout_finder::find(base_, settings, scheme, module));
        return true;
      } catch (const error&) {
        if (!first_problem) first_problem = std::current_exception();
        return false;
      }
    };
    if (!(targeted != nullptr && fits(*targeted)) && std::ranges::none_of(settings.schemes, fits))
      std::rethrow_exception(first_problem);
    for (const char* child : {".qweight", ".qzeros", ".scales", ".g_idx", ".weight_packed", ".weight_shape",
                              ".weight_scale", ".weight_scale_inv", ".weight_zero_point", ".weight_g_idx"}) {
      if (base_.contains(module + child)) hidden_.insert(module + child);
    }
  }

  [[nodiscard]] const detail::coded_matrix* find(const std::string& name) const override {
    const auto found = matrices_.find(name);
    return found == matrices_.end() ? nullptr : &found->second;
  }

  void fill(const std::string& name, const detail::coded_matrix& /*matrix*/, int first_row, int first_column,
            const coded_rows& to) const override {
    matrices_.at(name).read(reader_, first_row, first_column, to);
  }

  std::map<std::string, detail::quantized_matrix> matrices_;
  std::set<std::string> hidden_;
  detail::grid_reader reader_;
};

}  // namespace stagecraft
