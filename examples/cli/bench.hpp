#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "model_flags.hpp"
#include "stagecraft/api/op_profile.hpp"

namespace cli {

struct bench_command {
  model_flags model;
  int prompt_tokens = 128;
  int max_tokens = 128;
  int batch = 1;
  int requests = 0;
  int runs = 5;
  float temperature = 0;
  bool as_json = false;
  std::string trace_file;

  explicit bench_command(CLI::App& app) {
    CLI::App& command =
        *app.add_subcommand("bench", "Time prefill and decode, on random prompts and ignoring end tokens");
    model.add_model_or_shape(command);
    command.add_option("--prompt-tokens", prompt_tokens)
        ->check(CLI::Range(1, 1 << 24))
        ->capture_default_str();
    command.add_option("--max-tokens", max_tokens)->check(CLI::Range(2, 1 << 24))->capture_default_str();
    command.add_option("--batch", batch, "Sequences that run together")
        ->check(CLI::Range(1, 2048))
        ->capture_default_str();
    command.add_option("--requests", requests, "By default one batch")->check(CLI::Range(1, 1 << 20));
    command.add_option("--runs", runs, "The median is reported, after one run to warm up")
        ->check(CLI::Range(1, 1000))
        ->capture_default_str();
    command.add_option("--temperature", temperature)->capture_default_str();
    command.add_flag("--heavy-tails", model.heavy_tails,
                     "Spread a shape's exponents as those of trained weights are");
    command.add_flag("--json", as_json, "Print JSON");
    command.add_option(
        "--profile", trace_file,
        "Time each group of operations alone: a table on stderr, and a Perfetto trace in this file");
    model.add_running(command);
    model.add_parallel(command);
    model.add_speculation(command);
    command.callback([this] { run(); });
  }

  /// Prefill lasts until a whole batch has its first tokens. Decode is timed from then until a sequence ends,
  /// so that every step has the whole batch; or to the very end, if that leaves too few steps.
  struct timing {
    double prefill_seconds = 0;
    double decode_seconds = 0;
    double decode_tokens = 0;
    double seconds = 0;
  };

  timing time_once(stagecraft::language_model& llm, std::mt19937& random) const {
    std::vector prompts(requests, std::vector<stagecraft::token_id>(prompt_tokens));
    std::uniform_int_distribution<stagecraft::token_id> any_token(0, llm.info().vocab_size - 1);
    for (auto& prompt : prompts) std::ranges::generate(prompt, [&] { return any_token(random); });
    timing result;
    const auto start = std::chrono::steady_clock::now();
    const auto seconds = [&] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
    std::vector<int> made(requests);
    int started = 0;
    int ended = 0;
    bool steady = true;
    const auto on_token = [&](std::size_t index, stagecraft::token_id /*token*/) {
      if (result.prefill_seconds > 0 && (ended == 0 || !steady)) {
        ++result.decode_tokens;
        result.decode_seconds = seconds() - result.prefill_seconds;
      }
      if (++made[index] == max_tokens) ++ended;
      if (made[index] > 1 || ++started != std::min(batch, requests)) return;
      result.prefill_seconds = seconds();
      steady = made.front() + 8 < max_tokens;
    };
    llm.generate_batch(
        prompts,
        {.max_tokens = max_tokens, .temperature = temperature, .ignore_eos = true, .on_token = on_token});
    result.seconds = seconds();
    return result;
  }

  void run() {
    stagecraft::load_options& options = model.options;
    options.load_tokenizer = model.has_draft_model();  // To compare the two vocabularies.
    options.max_sequences = batch;
    if (requests == 0) requests = batch;
    if (options.max_context == 0) options.max_context = prompt_tokens + max_tokens;
    stagecraft::require(options.max_context >= prompt_tokens + max_tokens,
                        "--max-context must hold the prompt and the output");
    // The scheduler admits a sequence only if half a page stays free for each that runs.
    const auto cache_tokens = std::int64_t{batch} * (stagecraft::round_up(options.max_context, 64) + 32);
    if (options.cache_tokens == 0)
      options.cache_tokens = static_cast<int>(std::min<std::int64_t>(cache_tokens, 1 << 30));
    stagecraft::op_profile profile;
    if (!trace_file.empty()) options.ranges = &profile;
    stagecraft::language_model llm = model.load();

    std::mt19937 random(batch);
    time_once(llm, random);
    profile.clear();
    const stagecraft::speculation_counts warm = llm.stats().speculation;
    std::vector<timing> timings(runs);
    for (timing& one : timings) one = time_once(llm, random);
    if (!trace_file.empty()) {
      std::cerr << profile.table();
      write_file(trace_file, profile.trace());
    }
    const auto median = [&](auto rate) {
      std::ranges::sort(timings, {}, rate);
      return rate(timings[timings.size() / 2]);
    };
    const double prefill = median(
        [&](const timing& t) { return 1.0 * std::min(batch, requests) * prompt_tokens / t.prefill_seconds; });
    const double decode = median([](const timing& t) { return t.decode_tokens / t.decode_seconds; });
    const double output = median([&](const timing& t) { return 1.0 * requests * max_tokens / t.seconds; });
    const stagecraft::model_info& info = llm.info();
    json report{{"backend", info.backend},
                {"dtype", name_of(info.type)},
                {"prefill_tokens_per_s", prefill},
                {"decode_tokens_per_s", decode},
                {"output_tokens_per_s", output},
                {"total_tokens_per_s", output * (prompt_tokens + max_tokens) / max_tokens}};
    if (model.speculates()) {
      report["drafted_tokens"] = llm.stats().speculation.drafted_tokens - warm.drafted_tokens;
      report["accepted_tokens"] = llm.stats().speculation.accepted_tokens - warm.accepted_tokens;
      options.events.warn(
          fmt::format("{} of {} guesses were accepted; on random prompts that says nothing of text",
                      report["accepted_tokens"].dump(), report["drafted_tokens"].dump()));
    }
    print(as_json ? report.dump() + '\n'
                  : fmt::format("{}, {}: prefill {:.0f} tokens/s, decode {:.1f} tokens/s\n", info.backend,
                                name_of(info.type), prefill, decode));
  }
};

}  // namespace cli
