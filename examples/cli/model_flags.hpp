#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <map>
#include <string>

#include "parallel_flags.hpp"
#include "shapes.hpp"
#include "speculation_flags.hpp"
#include "stagecraft/stagecraft.hpp"
#include "terminal.hpp"

namespace cli {

/// The flags that say which model to use, and how to run it.
class model_flags {
 public:
  stagecraft::load_options options{.events = terminal_observer()};
  bool heavy_tails = false;

  void add_model(CLI::App& command) { model_option(command)->required(); }

  void add_model_or_shape(CLI::App& command) {
    CLI::App* either = command.add_option_group("model");
    model_option(*either);
    either->add_option("--shape", shape_, "A shape with random weights")->check(CLI::IsMember(shapes()));
    either->require_option(1);
  }

  void add_quantize(CLI::App& command) {
    std::map<std::string, const stagecraft::weight_format*> formats;
    for (const stagecraft::weight_format* format : stagecraft::cuda::formats::all) {
      if (!format->is_lossless()) formats.emplace(format->name, format);
    }
    add_choice(command, "--quantize", options.quantize.weights, formats,
               "Round the weights to this format at load");
    add_choice(command, "--quantize-head", options.quantize.head, formats,
               "By default the same, but int8 for int4");
  }

  void add_limits(CLI::App& command) {
    using stagecraft::element_type;
    add_choice<element_type>(
        command, "--dtype", options.type,
        {{"bfloat16", element_type::bf16}, {"float16", element_type::f16}, {"float32", element_type::f32}},
        "The number format; by default the checkpoint's");
    add_quantize(command);
    const std::map<std::string, bool> switches{{"on", true}, {"off", false}};
    add_choice(command, "--quantize-inputs", options.quantize.inputs, switches,
               "Whether products round their inputs to 8 bits too; by default the CPU's do with --quantize");
    command.add_flag("--fp8-cache", options.quantize.fp8_cache, "Round keys and values to FP8; not on cpu");
    add_choice(
        command, "--pack-weights", options.pack_weights, switches,
        "Whether the GPU packs bf16 weights, which loses nothing: faster in decode, slower for prompts");
    command.add_option("--max-context", options.max_context, "The most tokens of prompt and output together");
    command.add_option("--cache-tokens", options.cache_tokens, "The size of the KV cache");
    command
        .add_option("--memory-limit", options.memory_limit,
                    "For everything that the model takes, such as 20GiB")
        ->transform(CLI::AsSizeValue(true));
    command.add_option("--max-batch-tokens", options.max_batch_tokens, "The most tokens in one step")
        ->capture_default_str();
    command
        .add_option("--exclude-ops", options.ops.exclude,
                    "Operations or implementations to run as their native twins, such as attention,rotary")
        ->delimiter(',');
    command.add_flag("!--no-fuse", options.fuse, "Give each operation its own kernels");
    command.add_option("--include-ops", options.ops.include, "The only ones not to")->delimiter(',');
  }

  void add_running(CLI::App& command) {
    using stagecraft::backend_choice;
    add_limits(command);
    add_choice<backend_choice>(
        command, "--backend", options.backend,
        {{"native", backend_choice::native}, {"cpu", backend_choice::cpu}, {"cuda", backend_choice::cuda}},
        "By default the GPU, if there is one");
    command.add_option("--adapter", options.adapter, "The folder of a PEFT LoRA adapter to merge at load");
    command.add_option("--device", options.device, "The GPU's index");
    command.add_option("--threads", options.threads, "By default one for each processor");
    std::map<std::string, stagecraft::instruction_set> sets;
    for (const auto set : stagecraft::instruction_sets) sets.emplace(name_of(set), set);
    add_choice(command, "--instructions", options.instructions, sets,
               "Of cpu; by default the processor's best");
    command.add_flag("--eager", options.eager, "Launch kernels one by one, without CUDA graphs");
    command.add_flag("!--no-prefix-cache", options.engine.prefix_caching, "Compute every prompt afresh");
  }

  [[nodiscard]] bool is_parallel() const { return parallel_.is_on(); }
  void add_parallel(CLI::App& command) { parallel_.add_to(command); }

  void add_speculation(CLI::App& command) { speculation_.add_to(command); }
  [[nodiscard]] bool speculates() const { return speculation_.is_on(); }
  [[nodiscard]] bool has_draft_model() const { return speculation_.has_draft_model(); }

  [[nodiscard]] std::filesystem::path folder(stagecraft::hub_files files) const {
    return stagecraft::find_model(model_, {.files = files, .events = options.events});
  }

  [[nodiscard]] stagecraft::config config() const {
    if (!shape_.empty()) return stagecraft::config::from_text(shapes().at(shape_).dump(), shape_);
    return stagecraft::read_model_config(folder(stagecraft::hub_files::config));
  }

  [[nodiscard]] stagecraft::language_model load() const {
    stagecraft::load_options all = options;
    all.engine.speculation = speculation_.options_beside(options);
    if (!parallel_.is_on())
      return shape_.empty() ? stagecraft::load(model_, all)
                            : stagecraft::load_random(config(), all, heavy_tails);
    if (shape_.empty()) return parallel_.load(all, model_);
    return parallel_.load(
        all, config(), stagecraft::random_weights(stagecraft::inspect(config(), all).weights, heavy_tails));
  }

 private:
  CLI::Option* model_option(CLI::App& command) {
    return command.add_option("--model", model_, "A folder, or a name on the Hugging Face Hub");
  }

  template <class Value>
  static void add_choice(CLI::App& command, const char* flag, auto& target,
                         const std::map<std::string, Value>& choices, const char* help) {
    command
        .add_option_function<std::string>(
            flag, [&target, choices](const std::string& name) { target = choices.at(name); }, help)
        ->check(CLI::IsMember(choices));
  }

  std::string model_;
  std::string shape_;
  speculation_flags speculation_;
  parallel_flags parallel_;
};

}  // namespace cli
