#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/dispatch/op_choices.hpp"

namespace stagecraft::detail {

/// Applies a model's edits while its list is lowered. The operations of an edit are not edited.
class edit_sites {
 public:
  explicit edit_sites(std::span<const model_edit> edits) : edits_(edits), applied_(edits.size()) {}

  /// Whether an edit needs a key stored.
  [[nodiscard]] bool need(std::string_view key, int layer) const {
    return !inside_ && std::ranges::any_of(edits_, [&](const model_edit& edit) {
      return covers(edit, layer) && (edit.key == key || std::ranges::count(edit.inputs, key) > 0);
    });
  }

  /// Notes a key that is read or written.
  void note(std::string_view key, const tensor& values) {
    if (!edits_.empty() && !inside_) keys_[key] = values;
  }

  /// A layer has only the keys that it reads or writes itself.
  void forget() { keys_.clear(); }

  [[nodiscard]] bool inside() const { return inside_; }

  /// What takes the place of a key that has just been written.
  [[gnu::cold]] tensor apply(plan_builder& plan, std::string_view key, int layer, tensor values) {
    if (inside_) return values;
    note(key, values);
    for (std::size_t i = 0; i < edits_.size(); ++i) {
      const model_edit& edit = edits_[i];
      if (edit.key != key || !covers(edit, layer)) continue;
      std::vector<tensor> inputs;
      inputs.reserve(edit.inputs.size());
      for (const std::string_view name : edit.inputs) inputs.push_back(find(name, key, layer));
      inside_ = true;
      const tensor edited = edit.lower(plan, layer, inputs);
      inside_ = false;
      // A dropped operation has no width, but it had one in the survey.
      require(values.width == 0 || edited.width == 0 ||
                  (edited.width == values.width && edited.type == values.type && edited.rows == values.rows),
              "the edit of \"{}\" in layer {} gives rows of {} {}; the model's have {} {}", key, layer,
              edited.width, name_of(edited.type), values.width, name_of(values.type));
      note(key, values = edited);
      applied_[i].push_back(layer);
    }
    return values;
  }

  [[gnu::cold]] void require_all_applied() const {
    for (std::size_t i = 0; i < edits_.size(); ++i) {
      for (const int layer : edits_[i].layers) {
        require(std::ranges::count(applied_[i], layer) > 0, "layer {} writes no key \"{}\" to edit", layer,
                edits_[i].key);
      }
      require(!applied_[i].empty(), "no operation writes a key \"{}\" to edit", edits_[i].key);
    }
  }

 private:
  static bool covers(const model_edit& edit, int layer) {
    return edit.layers.empty() || std::ranges::count(edit.layers, layer) > 0;
  }

  [[nodiscard]] tensor find(std::string_view input, std::string_view key, int layer) const {
    if (const auto found = keys_.find(input); found != keys_.end()) return found->second;
    std::vector<std::string_view> known;
    known.reserve(keys_.size());
    for (const auto& [name, values] : keys_) known.push_back(name);
    fail(R"(the edit of "{}" reads "{}", but by then layer {} has only {})", key, input, layer,
         fmt::join(known, ", "));
  }

  std::span<const model_edit> edits_;
  std::vector<std::vector<int>> applied_;  ///< The layers of each edit so far.
  std::map<std::string_view, tensor> keys_;
  bool inside_ = false;
};

}  // namespace stagecraft::detail
