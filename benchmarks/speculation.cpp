// Times speculation with a published chat model, on the GPU if there is one. See docs/speculation.md.
// Usage: benchmark_speculation steps|editing|writing MODEL [lookup|wrong|DRAFT_MODEL] [TEMPERATURE]
// STAGECRAFT_THREADS sets the threads. With one on the CPU, times are the process's own, which other programs
// disturb less.
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <fstream>
#include <memory>
#include <numeric>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/api/chat.hpp"
#include "stagecraft/stagecraft.hpp"

namespace {

using namespace stagecraft;
using ids = std::vector<token_id>;

load_options benchmark_options() {
  const char* threads = std::getenv("STAGECRAFT_THREADS");
  return {.max_context = 1024, .max_sequences = 1, .threads = threads != nullptr ? std::stoi(threads) : 0};
}

double seconds_now(const model_info& info) {
  static const bool one_thread = benchmark_options().threads == 1;
  if (one_thread && info.backend != "cuda") return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

/// Steps with and without guesses in turn, each from `submit` to `wait`.
void time_steps(model& source) {
  constexpr int context = 256;
  ids text(context + 8);
  std::iota(text.begin(), text.end(), 1000);
  std::vector<int> pages(source.info().limits.pages);
  std::iota(pages.begin(), pages.end(), 0);
  const auto time = [&](int start, int count, int outputs) {
    const chunk part{.ids = std::span(text).subspan(start, count),
                     .start = start,
                     .pages = pages,
                     .outputs = outputs,
                     .guesses = outputs - 1};
    const double before = seconds_now(source.info());
    source.submit({&part, 1});
    source.wait();
    return seconds_now(source.info()) - before;
  };
  time(0, context, 1);
  for (const int guesses : {1, 2, 4, 7}) {
    std::vector<double> plain(51);
    std::vector<double> ratios;
    for (double& seconds : plain) {
      seconds = time(context, 1, 1);
      ratios.push_back(time(context, 1 + guesses, 1 + guesses) / seconds);
    }
    fmt::print("checking {} guesses costs {:.3f} plain steps of {:.2f} ms{}\n", guesses, median(ratios),
               1e3 * median(plain), guesses == 4 ? "; the target is 1.15" : "");
  }
}

/// The worst case: it always has guesses, and text never holds them.
struct wrong_drafter final : drafter {
  void propose(std::span<draft> drafts) override {
    for (draft& one : drafts) one.guesses.assign(one.most, 3);
  }
};

/// Lets one drafter serve several engines in turn.
struct lent_drafter final : drafter {
  explicit lent_drafter(drafter& lender) : own(lender) {}
  void propose(std::span<draft> drafts) override { own.propose(drafts); }
  void forget(std::uint64_t sequence) noexcept override { own.forget(sequence); }
  [[nodiscard]] double cost() const override { return own.cost(); }

  drafter& own;
};

std::unique_ptr<drafter> make_drafter(const std::string& name, const language_model& llm) {
  if (name == "wrong") return std::make_unique<wrong_drafter>();
  const drafter_maker make =
      name == "lookup" ? ngram_lookup() : draft_model([&] { return load(name, benchmark_options()); });
  return make(llm.info(), [&](token_id token) { return llm.vocabulary().bytes_of(token, false); });
}

/// Whether any ten tokens in a row come twice.
bool loops(const ids& tokens) {
  std::set<ids> seen;
  for (auto first = tokens.begin(); tokens.end() - first >= 10; ++first) {
    if (!seen.emplace(first, first + 10).second) return true;
  }
  return false;
}

struct timed_reply {
  ids tokens;
  double seconds = 0;  ///< With the prompt's.
  speculation_counts counts;
};

/// Both sides run on the same copy of the weights, since two may differ in speed.
timed_reply time_reply(std::unique_ptr<model>& source, const ids& end_tokens, drafter* guesser,
                       const ids& prompt, const generate_options& options) {
  engine_options settings{.background = false};
  if (guesser != nullptr)
    settings.speculation.drafts = [=](const auto&...) { return std::make_unique<lent_drafter>(*guesser); };
  engine llm(std::move(source), end_tokens, settings);
  const double before = seconds_now(llm.info());
  timed_reply reply{llm.generate(prompt, options).token_ids, seconds_now(llm.info()) - before,
                    llm.stats().speculation};
  source = std::move(llm).take_model();
  return reply;
}

void time_task(language_model llm, const std::string& task, const std::string& drafts, float temperature) {
  std::ifstream file(STAGECRAFT_SOURCE_DIR "/benchmarks/speculation_prompts.json");
  const nlohmann::json texts = nlohmann::json::parse(file).at(task);
  std::vector<ids> prompts;
  for (const auto& text : texts)
    prompts.push_back(chat_prompt(llm, message("user", text.get<std::string>())));
  const generate_options options{
      .max_tokens = task == "editing" ? 128 : 64, .temperature = temperature, .seed = 1};
  const std::unique_ptr<drafter> guesser = make_drafter(drafts, llm);
  const ids end_tokens = llm.end_tokens();
  std::unique_ptr<model> source = std::move(llm).take_model();
  const auto time = [&](const ids& prompt, bool guesses) {
    return time_reply(source, end_tokens, guesses ? guesser.get() : nullptr, prompt, options);
  };
  time(prompts[0], true);

  double plain_seconds = 0;
  std::size_t tokens = 0;
  timed_reply total;
  std::vector<double> ratios;
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    timed_reply fast = time(prompts[i], i % 2 == 0);
    timed_reply plain = time(prompts[i], i % 2 != 0);
    if (i % 2 != 0) std::swap(fast, plain);
    require(fast.tokens == plain.tokens, "prompt {}: speculation changed the output", i + 1);
    fmt::print(stderr, "prompt {}: {} tokens, {} of {} guesses accepted, {:.2f}x{}\n", i + 1,
               plain.tokens.size(), fast.counts.accepted_tokens, fast.counts.drafted_tokens,
               plain.seconds / fast.seconds, loops(plain.tokens) ? "; it loops, and is left out" : "");
    if (loops(plain.tokens)) continue;
    ratios.push_back(plain.seconds / fast.seconds);
    plain_seconds += plain.seconds;
    tokens += plain.tokens.size();
    total.seconds += fast.seconds;
    total.counts.drafted_tokens += fast.counts.drafted_tokens;
    total.counts.accepted_tokens += fast.counts.accepted_tokens;
  }
  require(!ratios.empty(), "every output loops");
  fmt::print(
      "{}, {}: {} prompts gave the same {} tokens; {} of {} guesses accepted; {:.2f} s against {:.2f} s, "
      "{:.3f}x; the median prompt {:.3f}x\n",
      task, drafts, ratios.size(), tokens, total.counts.accepted_tokens, total.counts.drafted_tokens,
      total.seconds, plain_seconds, plain_seconds / total.seconds, median(ratios));
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string part = argc > 1 ? argv[1] : "";
  require(argc >= 3 && argc <= 5 && (part == "steps" || part == "editing" || part == "writing"),
          "usage: {} steps|editing|writing MODEL [lookup|wrong|DRAFT_MODEL] [TEMPERATURE]", argv[0]);
  language_model llm = load(argv[2], benchmark_options());
  fmt::print("{} on {}, {}\n", argv[2], llm.info().backend, name_of(llm.info().type));
  if (part == "steps") {
    time_steps(*std::move(llm).take_model());
  } else {
    time_task(std::move(llm), part, argc > 3 ? argv[3] : "lookup", argc > 4 ? std::stof(argv[4]) : 0);
  }
} catch (const std::exception& problem) {
  fmt::print(stderr, "{}\n", problem.what());
  return 1;
}
