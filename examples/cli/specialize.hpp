#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "model_flags.hpp"

namespace cli {

inline constexpr std::string_view specialised_model = R"(#pragma once

#include "stagecraft/api/specialised.hpp"
#include "stagecraft/models/{family}.hpp"

struct fixed_shape {{
  static constexpr int head_dim = {head_dim};
  static constexpr auto dtype = stagecraft::element_type::{dtype};
{formats}  static constexpr stagecraft::shape_field fields[] = {{
{fields}  }};
}};

struct fixed_model : stagecraft::specialised<stagecraft::{family}, fixed_shape> {{}};
)";

inline constexpr std::string_view specialised_main = R"(#include <exception>
#include <iostream>
#include <string>

#include "stagecraft/api/load.hpp"

int main(int argc, char** argv) try {{
  stagecraft::require(argc == 3 || argc == 4, "usage: {{}} FOLDER PROMPT [MAX_TOKENS]", argv[0]);
  stagecraft::load_options options;
{options}  auto llm = stagecraft::load_folder(argv[1], options);
  llm.generate(argv[2], {{.max_tokens = argc == 4 ? std::stoi(argv[3]) : 64,
                         .on_text = [](std::string_view text) {{ std::cout << text << std::flush; }}}});
  std::cout << '\n';
}} catch (const std::exception& problem) {{
  std::cerr << problem.what() << '\n';
  return 1;
}}
)";

inline constexpr std::string_view specialised_project = R"(cmake_minimum_required(VERSION 3.22)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")
{cuda_settings}project(generate {languages})

set(STAGECRAFT_STATIC ON CACHE BOOL "")
find_package(stagecraft 0.1 REQUIRED COMPONENTS text HINTS [==[{prefix}]==])
stagecraft_add_catalogue(model FAMILIES fixed_model HEADERS model.hpp BACKENDS {backend})

add_executable(generate main.cpp)
target_link_libraries(generate PRIVATE model stagecraft::text)
target_link_options(generate PRIVATE $<$<CONFIG:Release>:-s>)
)";

inline constexpr std::string_view specialised_cuda =
    R"(set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")
# Hopper. For another GPU, name its own, such as 80 or 89.
set(STAGECRAFT_CUDA_ARCHITECTURES 90a-real CACHE STRING "")
)";

struct specialize_command {
  model_flags model;
  std::string backend = "cpu";
  std::filesystem::path folder;

  explicit specialize_command(CLI::App& app) {
    CLI::App& command =
        *app.add_subcommand("specialize", "Write a CMake project that builds one model's program");
    model.add_model_or_shape(command);
    command.add_option("--backend", backend)->check(CLI::IsMember({"cpu", "cuda"}))->capture_default_str();
    model.add_quantize(command);
    command.add_option("--out", folder, "A new or empty folder")->required();
    command.callback([this] { run(); });
  }

  /// Empty for plain weights.
  static std::string formats_line(const stagecraft::model_outline& outline) {
    std::set<std::string_view> names(outline.info.formats.begin(), outline.info.formats.end());
    for (const auto& [name, matrix] : outline.quantized) names.insert(matrix.coded.coding.format->name);
    names.erase(stagecraft::packed_format::name);  // A packed head gains 2%, for far more kernels to compile.
    if (names.empty()) return "";
    return fmt::format("  using formats = stagecraft::format_list<stagecraft::{}_format>;\n",
                       fmt::join(names, "_format, stagecraft::"));
  }

  [[nodiscard]] std::string option_lines() const {
    const auto line = [](std::string_view field, const stagecraft::weight_format* format) -> std::string {
      if (format == nullptr) return "";
      return fmt::format("  options.quantize.{} = stagecraft::format_of<stagecraft::{}_format>;\n", field,
                         format->name);
    };
    return line("weights", model.options.quantize.weights) + line("head", model.options.quantize.head);
  }

  void run() const {
    using stagecraft::element_type;
    const stagecraft::model_outline outline = stagecraft::inspect(model.config(), model.options);
    std::string fields;
    for (const auto& field : outline.settings.items())
      fields +=
          fmt::format("      {{{}, {}}},\n", json(field.key()).dump(), json(field.value().dump()).dump());
    const std::string_view half = outline.stored_type == element_type::bf16 ? "bf16" : "f16";
    const bool on_gpu = backend == "cuda";

    stagecraft::require(!exists(folder) || (is_directory(folder) && is_empty(folder)),
                        "{} is in the way; name a new or empty folder", folder.string());
    create_directories(folder);
    write_file(folder / "model.hpp",
               fmt::format(specialised_model, fmt::arg("family", outline.info.family),
                           fmt::arg("head_dim", outline.settings.at("head_dim").dump()),
                           fmt::arg("dtype", outline.stored_type == element_type::f32 ? "f32" : half),
                           fmt::arg("formats", formats_line(outline)), fmt::arg("fields", fields)));
    write_file(folder / "main.cpp", fmt::format(specialised_main, fmt::arg("options", option_lines())));
    const auto prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
    write_file(folder / "CMakeLists.txt",
               fmt::format(specialised_project, fmt::arg("cuda_settings", on_gpu ? specialised_cuda : ""),
                           fmt::arg("languages", on_gpu ? "CXX CUDA" : "CXX"),
                           fmt::arg("prefix", prefix.string()), fmt::arg("backend", backend)));
    print(fmt::format("Wrote {}. In it, run: cmake -B build -G Ninja && cmake --build build\n",
                      folder.string()));
  }
};

}  // namespace cli
