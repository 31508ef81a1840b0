#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/tokenizer.hpp"
#include "support/files.hpp"

namespace stagecraft::test {

inline const std::filesystem::path text_fixtures = STAGECRAFT_SOURCE_DIR "/tests/text/fixtures";
inline const std::filesystem::path shared_data = STAGECRAFT_SHARED_DIR "/data";

/// What make_tokenizer_fixtures.py wrote.
inline const nlohmann::json& tokenizer_fixture() {
  static const auto fixture = nlohmann::json::parse(read_file(text_fixtures / "tokenizers.json"));
  return fixture;
}

/// A temporary folder holding one of the fixture's two `tokenizer.json` under a JSON merge patch.
class tokenizer_folder : public temporary_folder {
 public:
  explicit tokenizer_folder(const nlohmann::json& patch = nlohmann::json::object(),
                            const std::string& base = "base") {
    nlohmann::json file = tokenizer_fixture()[base];
    file.merge_patch(patch);
    write("tokenizer.json", file.dump(1));
  }

  void write(std::string_view name, std::string_view contents) const { write_file(path() / name, contents); }
};

/// The tokenizer of one of the fixture's pipelines.
inline tokenizer pipeline_named(std::string_view name) {
  for (const nlohmann::json& pipeline : tokenizer_fixture()["pipelines"]) {
    if (pipeline["name"].get<std::string>() != name) continue;
    const tokenizer_folder folder(pipeline["patch"], pipeline["base"]);
    folder.write("tokenizer_config.json", pipeline["config"].dump());
    return tokenizer::from_folder(folder.path());
  }
  fail("the fixture has no pipeline named {}", name);
}

}  // namespace stagecraft::test
