#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <future>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "stagecraft/api/parallel.hpp"
#include "stagecraft/parallel/thread_transport.hpp"
#include "support/backends.hpp"
#include "support/random_model.hpp"
#include "support/stepwise.hpp"

namespace stagecraft::test {

using rank_loader = std::function<std::optional<language_model>(const parallel_options&)>;
using model_user = std::function<void(language_model&)>;

/// Runs a job with a thread for each rank, and gives rank 0's model to `use`. Returns each rank's error.
inline std::vector<std::string> errors_of_job(parallel_options split, const rank_loader& load,
                                              const model_user& use = {}, int ranks = 0) {
  std::vector<std::future<std::string>> running;
  for (const auto& own : thread_transport::make(ranks > 0 ? ranks : split.tensor * split.pipeline)) {
    split.ranks = own;
    running.push_back(std::async(std::launch::async, [&, split]() -> std::string {
      try {
        std::optional<language_model> llm = load(split);
        EXPECT_EQ(llm.has_value(), split.ranks->rank() == 0);
        if (llm && use) use(*llm);
        return {};
      } catch (const error& problem) {
        return problem.what();
      }
    }));
  }
  std::vector<std::string> errors(running.size());
  std::ranges::transform(running, errors.begin(), [](auto& rank) { return rank.get(); });
  return errors;
}

inline void run_job(const parallel_options& split, const rank_loader& load, const model_user& use) {
  EXPECT_THAT(errors_of_job(split, load, use), testing::Each(""));
}

/// Small limits, and one thread.
inline load_options rank_options(const std::string& backend = "cpu_float32") {
  load_options options = options_for(backend);
  options.max_sequences = 8;
  options.max_batch_tokens = 128;
  options.threads = 1;
  options.load_tokenizer = false;
  return options;
}

inline rank_loader fixture_loader(const std::string& family, const load_options& options = rank_options()) {
  return [=](const parallel_options& split) {
    return load_parallel(fixture_folder(family).string(), split, options);
  };
}

/// Within 1e-4 of the logits' range.
inline void expect_close(const std::vector<float>& got, const std::vector<float>& expected) {
  ASSERT_EQ(got.size(), expected.size());
  const auto [low, high] = std::ranges::minmax(expected);
  const auto is_close = [&, range = high - low](float a, float b) {
    return std::abs(a - b) <= 1e-4F * range;
  };
  const auto [a, b] = std::ranges::mismatch(got, expected, is_close);
  EXPECT_TRUE(a == got.end()) << *a << " for " << *b << " at " << a - got.begin();
}

/// In fewer bits, the error against fp32 is at most 1.5 times one device's. It is the median over `rows`,
/// since rounding can give a token another expert on either side.
inline void expect_like_one_device(const std::vector<float>& got, const std::vector<float>& alone,
                                   const std::vector<float>& exact, std::size_t rows) {
  const auto error_of = [&, width = exact.size() / rows](std::span<const float> all) {
    std::vector<double> errors(rows);
    for (std::size_t i = 0; i < rows; ++i)
      errors[i] = rms_difference(all.subspan(i * width, width), std::span(exact).subspan(i * width, width));
    EXPECT_THAT(errors, testing::Each(testing::Ge(0.0)));  // NaN is not.
    std::ranges::sort(errors);
    return errors[rows / 2];
  };
  ASSERT_EQ(got.size(), exact.size());
  EXPECT_LE(error_of(got), 1.5 * error_of(alone));
}

/// Three sequences in ragged steps of up to `longest_chunk` tokens each. The first is `ids`; the others are
/// its starts, and get its very bits if the model `is_invariant`. Returns its logits.
inline std::vector<float> ragged_logits(model& runner, const std::vector<token_id>& ids, int longest_chunk,
                                        bool is_invariant = true) {
  std::mt19937 random(longest_chunk);
  const auto all =
      stepwise_logits(runner, {ids, {ids.begin(), ids.begin() + (std::ssize(ids) / 3)}, {ids.front()}},
                      [&] { return 1 + static_cast<int>(random() % longest_chunk); });
  for (const std::vector<float>& other : all)
    EXPECT_TRUE(!is_invariant || std::equal(other.begin(), other.end(), all[0].begin()));
  return all[0];
}

/// The same for a job on threads, which decodes and then takes prompts.
inline void expect_like_one_device(const random_model& made, const parallel_options& split,
                                   const load_options& options) {
  const std::vector<float> exact = load_weights(made.file, made.tensors, rank_options()).logits(made.ids);
  const std::vector<float> alone = load_weights(made.file, made.tensors, options).logits(made.ids);
  run_job(
      split,
      [&](const parallel_options& own) { return load_parallel(made.file, made.tensors, own, options); },
      [&](language_model& llm) {
        const std::unique_ptr<model> runner = std::move(llm).take_model();
        for (const int longest_chunk : {1, 40})
          expect_like_one_device(ragged_logits(*runner, made.ids, longest_chunk), alone, exact,
                                 made.ids.size());
      });
}

/// A fixture's logits, held to what transformers gave: as `expect_close` in fp32, and in 16 bits to 1.5 times
/// its own error.
inline void expect_fixture_logits(language_model& llm, const std::string& family, int longest_chunk = 40) {
  const model_info info = llm.info();
  const std::vector<float> all =
      ragged_logits(*std::move(llm).take_model(), expected_ints(family, "token_ids"), longest_chunk);
  std::vector<float> got;
  for (const std::ptrdiff_t position : expected_ints(family, "positions"))
    got.insert(got.end(), all.begin() + (position * info.vocab_size),
               all.begin() + ((position + 1) * info.vocab_size));
  const std::vector<float> expected = expected_floats(family, "logits");
  if (info.type == element_type::f32) return expect_close(got, expected);
  EXPECT_LE(rms_difference(got, expected),
            1.5 * expected_floats(family, fmt::format("error_{}", name_of(info.type)))[0]);
}

}  // namespace stagecraft::test
