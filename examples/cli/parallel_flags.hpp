#pragma once

#include <dlfcn.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/api/parallel.hpp"

namespace cli {

/// Thrown on a rank other than 0 once its work is done, to leave the subcommand.
struct rank_finished : std::exception {};

/// The flags that spread a model over the ranks that `mpirun` started.
class parallel_flags {
 public:
  void add_to(CLI::App& command) {
    command.add_option("--tensor-parallel", tensor_, "Under mpirun: how many ranks share each layer")
        ->check(CLI::PositiveNumber);
    command
        .add_option("--pipeline-parallel", pipeline_, "Under mpirun: into how many stages the layers are cut")
        ->check(CLI::PositiveNumber);
    command.add_flag("--spread-experts", split_.spread_experts, "Give each tensor rank whole experts");
    command.add_flag("--overlap", split_.overlap, "Compute half of a batch while the other half is sent");
    command.add_flag("!--no-nccl", uses_nccl_, "Send GPU tensors through the host");
    command
        .add_option_function<int>(
            "--patience", [this](int seconds) { split_.patience = std::chrono::seconds(seconds); },
            "Seconds that a rank may be silent or stall; by default 20")
        ->check(CLI::PositiveNumber);
  }

  [[nodiscard]] bool is_on() const { return tensor_ || pipeline_ || split_.overlap || split_.spread_experts; }

  /// `source` is what `load_parallel` takes first.
  [[nodiscard]] stagecraft::language_model load(const stagecraft::load_options& options,
                                                const auto&... source) const {
    stagecraft::parallel_options split = split_;
    split.tensor = tensor_.value_or(1);
    split.pipeline = pipeline_.value_or(1);
    // An idle server would never meet the error. Once one rank exits, mpirun ends the rest.
    split.on_failure = [](const std::string& cause) {
      std::cerr << "stagecraft: " + cause + '\n';
      std::_Exit(1);
    };
    const bool may_use_gpu = options.backend == stagecraft::backend_choice::automatic ||
                             options.backend == stagecraft::backend_choice::cuda;
    if (uses_nccl_ && may_use_gpu)
      static_cast<void>(plug_in("nccl.so", split));  // Loading warns if it is missed.
    const std::string problem = plug_in("mpi.so", split);
    stagecraft::require(problem.empty(),
                        "several ranks need MPI, and a program built where it is installed: {}", problem);
    std::optional<stagecraft::language_model> llm = stagecraft::load_parallel(source..., split, options);
    if (!llm) throw rank_finished{};
    return *std::move(llm);
  }

 private:
  /// MPI and NCCL are linked by modules, so that the program runs without them. Gives the problem, if any.
  static std::string plug_in(std::string_view name, stagecraft::parallel_options& split) {
    const auto file =
        std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / "lib/stagecraft" / name;
    void* const module = dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL);
    void* const entry = module == nullptr ? nullptr : dlsym(module, "stagecraft_plug_in");
    if (entry == nullptr) return dlerror();
    reinterpret_cast<void (*)(stagecraft::parallel_options&)>(entry)(split);
    return {};
  }

  std::optional<int> tensor_;
  std::optional<int> pipeline_;
  stagecraft::parallel_options split_;
  bool uses_nccl_ = true;
};

}  // namespace cli
