#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <vector>

#include "stagecraft/api/load.hpp"
#include "stagecraft/checkpoint/safetensors_file.hpp"
#include "support/backends.hpp"
#include "support/errors.hpp"

/// The tiny Llama, and what transformers gives for it with each change.
namespace stagecraft::test {

inline std::filesystem::path change_file(const std::string& name) {
  return std::filesystem::path(STAGECRAFT_SOURCE_DIR) / "tests/extending/fixtures" / name;
}

inline std::vector<float> recorded(const std::string& name) {
  return read_floats(*open_safetensors(change_file("expected.safetensors")), name);
}

inline std::vector<token_id> recorded_ids() {
  const std::vector<float> ids = recorded("ids");
  return {ids.begin(), ids.end()};
}

inline config granite_settings() {
  auto settings = nlohmann::json::parse(read_file(fixture_folder("llama") / "config.json"));
  settings.update(nlohmann::json::parse(read_file(change_file("granite.json"))));
  return config::from_text(settings.dump(), "granite");
}

/// In fp32, within 1e-4 of the logits' range; in bf16, within 1.5 times transformers' own error.
inline void expect_recorded_logits(language_model& llm, const std::string& change) {
  const forward_result all = llm.forward(recorded_ids());
  std::vector<float> found;
  for (int position = 0; position < std::ssize(all.positions); position += 16)
    std::ranges::copy(all.logits_at(position), std::back_inserter(found));
  const std::vector<float> expected = recorded(change);
  ASSERT_EQ(found.size(), expected.size());
  if (llm.info().type == element_type::bf16) {
    EXPECT_LE(rms_difference(found, expected),
              1.5 * rms_difference(recorded(change + ".bfloat16"), expected));
    return;
  }
  const auto [least, most] = std::ranges::minmax(expected);
  for (std::size_t i = 0; i < found.size(); ++i)
    ASSERT_NEAR(found[i], expected[i], 1e-4 * (most - least)) << i;
}

/// Samples, beams, shared prefixes, odd chunks and preemption must all give what a plain pass gives.
inline void expect_engine_carries_state(load_options options) {
  language_model plain = load_folder<llama>(fixture_folder("llama"), options);
  options.cache_tokens = 384;
  options.max_batch_tokens = 37;
  language_model crowded = load_folder<llama>(fixture_folder("llama"), options);
  const std::vector<token_id> ids = recorded_ids();
  std::vector<std::vector<token_id>> prompts;
  for (const int length : std::vector{150, 130, 64, 63, 1})
    prompts.emplace_back(ids.begin(), ids.begin() + length);
  generate_options sampled{.max_tokens = 70, .temperature = 1, .seed = 3};
  sampled.ignore_eos = true;
  sampled.logprobs = 0;
  sampled.n = 2;
  generate_options beams{.max_tokens = 6};
  beams.logprobs = 0;
  beams.beam_width = 3;
  int cached = 0;
  for (const generate_options& settings : std::vector{sampled, beams}) {
    for (const generation& result : crowded.generate_batch(prompts, settings)) {
      cached += result.usage.cached_tokens;
      for (const completion& one : result.samples) {
        std::vector<token_id> whole = result.prompt_token_ids;
        whole.insert(whole.end(), one.token_ids.begin(), one.token_ids.end());
        const std::vector<float> expected = plain.score(whole).logprobs;
        ASSERT_EQ(one.logprobs.size(), one.token_ids.size());
        for (std::size_t i = 0; i < one.logprobs.size(); ++i)
          ASSERT_NEAR(one.logprobs[i].logprob, expected[result.prompt_token_ids.size() - 1 + i], 1e-5) << i;
      }
    }
  }
  EXPECT_GT(cached, 0);
  EXPECT_GT(crowded.stats().preemptions, 0U);
}

/// Notes the groups that a model runs.
struct group_log final : profiler {
  std::vector<std::string> names;

  void push(const std::string& name) override { names.push_back(name); }
  void pop() noexcept override {}
  [[nodiscard]] auto count(const std::string& name) const { return std::ranges::count(names, name); }
};

class OnBackend : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string problem = problem_with(GetParam()); !problem.empty()) GTEST_SKIP() << problem;
    options.events.on_warning = [this](std::string_view text) { warnings.emplace_back(text); };
    options.engine.background = false;
    options.threads = 2;
  }

  [[nodiscard]] language_model load_llama() const {
    return load_folder<llama>(fixture_folder("llama"), options);
  }
  [[nodiscard]] bool on_twin() const { return GetParam() == "native"; }

  load_options options = options_for(GetParam());
  std::vector<std::string> warnings;
};

inline auto backend_name() {
  return [](const testing::TestParamInfo<std::string>& info) { return info.param; };
}

}  // namespace stagecraft::test
