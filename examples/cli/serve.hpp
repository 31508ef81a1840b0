#pragma once

#include <sys/resource.h>

#include <chrono>
#include <iostream>
#include <string>

#include "model_flags.hpp"
#include "server/openai.hpp"

namespace cli {

struct serve_command {
  model_flags model;
  http_options http{.handles_signals = true};
  std::string name;
  std::string api_key;

  explicit serve_command(CLI::App& app) {
    CLI::App& command = *app.add_subcommand("serve", "Serve the OpenAI API");
    model.add_model(command);
    command.add_option("--host", http.host, "The address to listen on")->capture_default_str();
    command.add_option("--port", http.port, "0 takes any that is free")->capture_default_str();
    command.add_option("--api-key", api_key, "What clients must send as their bearer token")
        ->envname("STAGECRAFT_API_KEY");
    command.add_option("--served-model-name", name, "The model's name in the API; by default --model");
    model.options.engine.max_requests = 4096;
    command
        .add_option("--max-requests", model.options.engine.max_requests,
                    "The most samples running or waiting")
        ->capture_default_str();
    command.add_option("--max-sequences", model.options.max_sequences, "The most that run together")
        ->capture_default_str();
    command.add_option("--max-connections", http.max_connections)
        ->capture_default_str()
        ->check(CLI::PositiveNumber);
    command.add_option("--max-body", http.max_body_bytes, "The largest request; by default 8MiB")
        ->transform(CLI::AsSizeValue(true));
    add_seconds(command, "--timeout", http.timeout, "Seconds that a client may stall; by default 30");
    add_seconds(command, "--drain", http.drain_time,
                "Seconds that requests get after SIGTERM; by default 30");
    model.add_running(command);
    model.add_parallel(command);
    model.add_speculation(command);
    command.callback([this, &command] {
      if (name.empty()) name = command.get_option("--model")->as<std::string>();
      stagecraft::require(command.count("--api-key") == 0 || !api_key.empty(), "the API key is empty");
      run();
    });
  }

  static void add_seconds(CLI::App& command, const char* flag, std::chrono::milliseconds& time,
                          const char* help) {
    command
        .add_option_function<int>(
            flag, [&time](int seconds) { time = std::chrono::seconds(seconds); }, help)
        ->check(CLI::PositiveNumber);
  }

  void run() const {
    if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
      files.rlim_cur = files.rlim_max;
      setrlimit(RLIMIT_NOFILE, &files);
    }
    stagecraft::language_model llm = model.load();
    const auto service = make_openai_service(llm, name, api_key);
    http_server server(*service, http);
    if (api_key.empty() && !http.host.starts_with("127.") && http.host != "localhost" && http.host != "::1")
      model.options.events.warn("anyone who can reach this address can use the model; set --api-key");
    const bool is_v6 = http.host.find(':') != std::string::npos;
    std::cerr << fmt::format("serving {} at http://{}:{}/v1\n", name,
                             is_v6 ? "[" + http.host + "]" : http.host, server.port());
    server.run();
  }
};

}  // namespace cli
