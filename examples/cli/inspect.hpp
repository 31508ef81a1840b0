#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "model_flags.hpp"

namespace cli {

/// Neighbouring stages that are alike, as a model's layers are, become one entry with a count.
inline json describe_stages(const std::vector<stagecraft::lowered_stage>& stages) {
  json all = json::array();
  for (auto stage = stages.begin(); stage != stages.end();) {
    const auto next = std::find_if(stage, stages.end(), [&](const auto& other) { return other != *stage; });
    json groups = json::array();
    std::size_t kernels = 0;
    for (const stagecraft::lowered_group& group : *stage) {
      groups.push_back({{"ops", group.name}, {"kernels", group.kernels}, {"on_host", group.on_host}});
      kernels += group.kernels.size();
    }
    all.push_back({{"first_stage", stage - stages.begin()},
                   {"count", next - stage},
                   {"kernel_count", kernels},
                   {"groups", groups}});
    stage = next;
  }
  return all;
}

/// The keys of a decoding step, up to the end of the first layer and after the last. A key lives from one
/// group to another, counted through all stages.
inline json describe_keys(const std::vector<stagecraft::stored_key>& keys) {
  json all = json::array();
  for (const stagecraft::stored_key& key : keys) {
    if (key.layer > 0) continue;
    all.push_back({{"key", key.name},
                   {"op", key.op},
                   {"layer", key.layer},
                   {"width", key.values.width},
                   {"dtype", name_of(key.values.type)},
                   {"first_group", key.group},
                   {"last_group", key.readers.empty() ? key.group : key.readers.back()}});
  }
  return all;
}

/// A decoding step, with a node for each group and an edge for each key.
inline std::string as_graphviz(const stagecraft::model_outline& outline) {
  std::string text = "digraph model {\n  node [shape=box];\n";
  int index = 0;
  for (std::size_t stage = 0; stage < outline.decode.size(); ++stage) {
    text += fmt::format("  subgraph cluster_{0} {{\n    label=\"stage {0}\";\n", stage);
    for (const stagecraft::lowered_group& group : outline.decode[stage])
      text += fmt::format("    g{} [label={}{}];\n", index++, json(group.name).dump(),
                          group.on_host ? ", style=dashed" : "");
    text += "  }\n";
  }
  for (const stagecraft::stored_key& key : outline.decode_keys) {
    for (const int reader : key.readers)
      text += fmt::format("  g{} -> g{} [label={}];\n", key.group, reader, json(key.name).dump());
  }
  return text + "}\n";
}

inline json describe(const stagecraft::model_outline& outline) {
  const stagecraft::model_info& info = outline.info;
  return {{"family", info.family},
          {"config", outline.settings},
          {"dtype",
           {{"config", name_of(outline.stored_type)},
            {"cuda", name_of(info.type)},
            {"cpu", name_of(outline.stored_type)},
            {"native", "float32"}}},
          {"formats", info.formats},
          {"stages",
           {{"decode", describe_stages(outline.decode)}, {"prefill", describe_stages(outline.prefill)}}},
          {"keys", describe_keys(outline.decode_keys)},
          {"implementations", info.ops.implementations},
          {"memory",
           {{"weight_bytes", info.memory.weight_bytes},
            {"arena_bytes", info.memory.arena_bytes},
            {"other_bytes", info.memory.other_bytes},
            {"cache_bytes", info.memory.cache_bytes},
            {"cache_tokens", info.limits.pages * info.limits.page_tokens},
            {"total_bytes", info.memory.total()},
            {"host_bytes", outline.on_host.total()}}}};
}

inline std::string as_text(const json& report) {
  const auto plain = [](const json& value) {
    return value.is_string() ? value.get<std::string>() : value.dump();
  };
  std::string text = fmt::format("family: {}\n", plain(report["family"]));
  const auto add_section = [&](const char* title, const json& section) {
    text += fmt::format("\n{}\n", title);
    for (const auto& item : section.items())
      text += fmt::format("  {:<26}{}\n", item.key(), plain(item.value()));
  };
  add_section("config", report["config"]);
  add_section("number format", report["dtype"]);
  if (!report["formats"].empty()) {
    text += fmt::format("  {:<26}{}\n", "matrices on the GPU",
                        fmt::join(report["formats"].get<std::vector<std::string>>(), ", "));
  }
  add_section("memory on the GPU", report["memory"]);
  for (const auto& regime : report["stages"].items()) {
    text += fmt::format("\n{} on the GPU\n", regime.key());
    for (const json& stage : regime.value()) {
      const int first = stage["first_stage"];
      const int count = stage["count"];
      const std::string which = count == 1 ? fmt::format("stage {}", first)
                                           : fmt::format("stages {} to {}, each", first, first + count - 1);
      text += fmt::format("  {}: {} kernel{}\n", which, plain(stage["kernel_count"]),
                          stage["kernel_count"] == 1 ? "" : "s");
      for (const json& group : stage["groups"]) {
        const auto kernels = group["kernels"].get<std::vector<std::string>>();
        text += fmt::format("    {:<32}-> {}{}{}\n", plain(group["ops"]), fmt::join(kernels, ", "),
                            kernels.empty() ? "(nothing to do)" : "",
                            group["on_host"] == true ? " (native twin, on the host)" : "");
      }
    }
  }
  text += "\nstored keys in decode, with the first layer's\n";
  for (const json& key : report["keys"]) {
    text += fmt::format("  {:<26}{:>7} {:<10}groups {} to {}\n", plain(key["key"]), plain(key["width"]),
                        plain(key["dtype"]), plain(key["first_group"]), plain(key["last_group"]));
  }
  return text;
}

struct inspect_command {
  model_flags model;
  bool as_json = false;
  bool as_dot = false;

  explicit inspect_command(CLI::App& app) {
    CLI::App& command = *app.add_subcommand(
        "inspect", "Show a model's config, stages, kernels, keys and memory; needs only config.json");
    model.add_model_or_shape(command);
    command.add_flag("--graphviz", as_dot, "Print a decoding step for dot")
        ->excludes(command.add_flag("--json", as_json, "Print JSON"));
    model.add_limits(command);
    command.callback([this] {
      const stagecraft::model_outline outline = stagecraft::inspect(model.config(), model.options);
      if (as_dot) return print(as_graphviz(outline));
      const json report = describe(outline);
      print(as_json ? report.dump() + '\n' : as_text(report));
    });
  }
};

}  // namespace cli
