#pragma once

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstddef>
#include <future>
#include <iostream>
#include <string>

#include "model_flags.hpp"
#include "stagecraft/api/conversation.hpp"

namespace cli {

/// Notes Ctrl-C while it lives. Otherwise that ends the program.
class interrupt_watch {
 public:
  interrupt_watch() {
    is_interrupted = 0;
    previous_ = std::signal(SIGINT, [](int) { is_interrupted = 1; });
  }
  interrupt_watch(const interrupt_watch&) = delete;
  interrupt_watch& operator=(const interrupt_watch&) = delete;
  ~interrupt_watch() { std::signal(SIGINT, previous_); }

  [[nodiscard]] static bool seen() { return is_interrupted != 0; }

 private:
  static inline volatile std::sig_atomic_t is_interrupted = 0;
  void (*previous_)(int);
};

struct chat_command {
  model_flags model;
  stagecraft::reply_settings settings{.on_text = print};
  std::string system;
  bool thinks = true;

  explicit chat_command(CLI::App& app) {
    CLI::App& command = *app.add_subcommand("chat", "Talk to a model, a line for each turn");
    model.add_model(command);
    command.add_option("--system", system, "The system message");
    command.add_option("--max-tokens", settings.max_tokens, "The most tokens in a reply; by default 2048");
    command.add_option("--temperature", settings.temperature, "0 is greedy; by default the model's");
    command.add_option("--top-k", settings.top_k, "By default the model's");
    command.add_option("--top-p", settings.top_p, "By default the model's");
    command.add_option("--min-p", settings.min_p, "By default the model's");
    command.add_option("--repetition-penalty", settings.repetition_penalty, "By default the model's");
    command.add_option("--seed", settings.seed, "Makes sampling repeatable");
    command.add_flag("!--no-thinking", thinks, "Tell the template that the model should answer at once");
    model.add_running(command);
    model.add_parallel(command);
    model.add_speculation(command);
    command.callback([this] { run(); });
  }

  void run() const {
    stagecraft::language_model llm = model.load();
    check_options(reply_options(llm, settings), llm.info());
    const stagecraft::chat_options options{.variables = thinks ? json() : json{{"enable_thinking", false}}};
    stagecraft::conversation talk(llm, system, options);
    const bool interactive = isatty(STDIN_FILENO) != 0;
    if (interactive) std::cerr << "Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.\n";
    for (std::string line; std::cerr << (interactive ? "> " : ""), std::getline(std::cin, line);) {
      drop_byte_order_mark(line);
      if (line.ends_with('\r')) line.pop_back();
      try {
        if (line == "/clear") {
          talk = stagecraft::conversation(llm, system, options);
        } else if (line.find_first_not_of(" \t") != std::string::npos) {
          reply(talk, line);
        }
      } catch (const stagecraft::error& problem) {
        if (!interactive || llm.problem()) throw;
        std::cerr << "stagecraft: " << problem.what() << '\n';
      }
    }
  }

  void reply(stagecraft::conversation& talk, const std::string& line) const {
    const std::size_t forgotten = talk.forgotten();
    const interrupt_watch watch;
    stagecraft::request_handle handle = talk.say(line, settings);
    while (handle.future().wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      if (interrupt_watch::seen()) handle.abort();
    }
    const stagecraft::finish_reason finish = handle.get().finish;
    print("\n");
    if (finish == stagecraft::finish_reason::length)
      model.options.events.warn("the reply was cut by --max-tokens or the end of the context");
    if (talk.forgotten() > forgotten) {
      model.options.events.warn(fmt::format("the {} oldest messages were dropped to fit the context",
                                            talk.forgotten() - forgotten));
    }
  }
};

}  // namespace cli
