#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <list>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "support/files.hpp"
#include "support/http_client.hpp"
#include "support/quantized_fixtures.hpp"

namespace cli_test {

using namespace stagecraft::test;
using nlohmann::json;
using testing::HasSubstr;

struct outcome {
  int status;
  std::string out;
  std::string err;
};

class Cli : public testing::Test {
 protected:
  [[nodiscard]] outcome run(const std::string& arguments, const std::string& input = "") const {
    write_file(folder / "in", input);
    const std::string command = fmt::format("cd '{}' && HF_HUB_OFFLINE=1 {} '{}' {} <in >out 2>err",
                                            folder.path().string(), launcher, STAGECRAFT_CLI, arguments);
    const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
    return {WEXITSTATUS(status), read_file(folder / "out"), read_file(folder / "err")};
  }
  [[nodiscard]] json run_json(const std::string& arguments, const std::string& input = "") const {
    const outcome result = run(arguments, input);
    EXPECT_EQ(result.status, 0) << result.err;
    return json::parse(result.out);
  }
  void expect_failure(const std::string& arguments, const std::string& message) const {
    const outcome result = run(arguments);
    EXPECT_NE(result.status, 0);
    EXPECT_EQ(result.out, "");
    EXPECT_THAT(result.err, HasSubstr(message));
  }

  temporary_folder folder;
  std::string launcher;
  std::string model = fmt::format(" --model '{}'", fixture_folder("gpt2").string());
};

TEST_F(Cli, GenerateStreamsWhatItReportsAsJson) {
  const std::string command =
      "generate --prompt 'the cat' --max-tokens 9 --temperature 0.5 --seed 1 --ignore-eos" + model;
  const json result = run_json(command + " --json");
  EXPECT_EQ(result["token_ids"].size(), 9);
  EXPECT_EQ(result["finish_reason"], "length");
  EXPECT_EQ(result["prompt_token_ids"], run_json("tokenize" + model, "the cat"));
  EXPECT_EQ(run(command).out, result["text"].get<std::string>() + "\n");
}

TEST_F(Cli, GenerateGivesSamplesAndStopsAtAString) {
  const std::string command =
      "generate --prompt 'the cat' --temperature 3 --ignore-eos --max-tokens 40" + model;
  const json both = run_json(command + " --seed 1 -n 2 --logprobs 3");
  const json second = run_json(command + " --seed 2 --json");
  EXPECT_EQ(both["samples"][1]["text"], second["text"]);
  EXPECT_EQ(both["logprobs"][39]["top"].size(), 3);
  const std::string text = second["text"];
  const std::size_t letter = text.find_first_of("abcdefghijklmnopqrstuvwxyz");
  const json stopped = run_json(command + " --seed 2 --json --stop " + text.at(letter));
  EXPECT_EQ(stopped["text"], text.substr(0, letter));
  EXPECT_EQ(stopped["finish_reason"], "stop");
  expect_failure(command + " --memory-limit 1KiB", "memory_limit");
}

TEST_F(Cli, SpeculationIsCountedAndChangesNoOutput) {
  const std::string command =
      "generate --prompt 'the cat' --max-tokens 40 --temperature 0.5 --seed 1 --ignore-eos --json" + model;
  const std::string draft = fmt::format(" --draft-model '{}'", fixture_folder("gpt2").string());
  const json plain = run_json(command);
  EXPECT_EQ(run_json(command + " --draft-lookup"), plain);
  EXPECT_EQ(run_json(command + draft + " --draft-cost 0"), plain);
  const json timed = run_json("bench --prompt-tokens 4 --max-tokens 9 --runs 2 --json --max-guesses 3" +
                              model + draft + " --draft-cost 0");
  EXPECT_EQ(timed["drafted_tokens"], 2 * 2 * 3);
  EXPECT_EQ(timed["accepted_tokens"], 2 * 2 * 3);
  expect_failure(command + draft + " --draft-lookup", "excludes");
  expect_failure(command + " --max-guesses 3", "--draft-lookup or --draft-model");
  expect_failure(command + " --draft-lookup --max-guesses 0", "--max-guesses: Value 0 not in range");
}

TEST_F(Cli, InspectShowsKeysTwinsAndAGraph) {
  const json report = run_json("inspect --json --exclude-ops attention,cuda_add" + model);
  EXPECT_EQ(report["stages"]["decode"][1]["groups"][1],
            (json{{"ops", "attention"},
                  {"kernels", {"to_host", "heads", "attention", "from_host"}},
                  {"on_host", true}}));
  // Two embeddings, and then their sum, which the first layer's residual reads last.
  EXPECT_EQ(report["keys"][2]["key"], "embedded");
  EXPECT_EQ(report["keys"][2]["first_group"], 2);
  EXPECT_EQ(report["keys"][2]["last_group"], 6);
  EXPECT_THAT(run("inspect --exclude-ops attention" + model).out, HasSubstr("native twin, on the host"));
  EXPECT_THAT(run("inspect --exclude-ops atention" + model).err, HasSubstr("\"atention\""));
  EXPECT_THAT(run("inspect --graphviz" + model).out, HasSubstr(R"(g2 -> g3 [label="embedded"])"));
}

TEST_F(Cli, CheckComparesWithTheTwinOrADump) {
  EXPECT_THAT(run("check --backend cpu --dtype float32" + model).out, HasSubstr("keys are within 0.001"));
  expect_failure("check --backend cpu --dtype bfloat16 --tolerance 1e-5" + model,
                 "embedding writes \"words\"");
  EXPECT_EQ(run("check --backend native --prompt 'the cat' --save keys" + model).status, 0);
  EXPECT_THAT(run("check --backend cpu --prompt 'the cat' --against keys" + model).out,
              HasSubstr("all 3 keys"));
  expect_failure("check --prompt 'the cat and more' --against keys" + model, "layers.0.output has shape");
}

TEST_F(Cli, BenchWritesAProfile) {
  const outcome result = run("bench --prompt-tokens 4 --max-tokens 3 --runs 1 --profile trace" + model);
  EXPECT_THAT(result.err, HasSubstr("layer_norm+linear+element_wise"));
  EXPECT_EQ(json::parse(read_file(folder / "trace"))["traceEvents"][0]["name"], "embedding");
}

TEST_F(Cli, BenchDecodesAWholeBatchOfShortPromptsTogether) {
  EXPECT_EQ(run("bench --batch 12 --prompt-tokens 4 --max-tokens 20 --runs 1 --profile trace" + model).status,
            0);
  const json trace = json::parse(read_file(folder / "trace"));
  const auto is_whole_batch = [](const json& event) {
    return event["name"] == "embedding" && event["args"]["tokens"] == 12;
  };
  EXPECT_GT(std::ranges::count_if(trace["traceEvents"], is_whole_batch), 0);
}

TEST_F(Cli, SpecializeOverwritesNothing) {
  write_file(folder / "project/main.cpp", "mine");
  expect_failure("specialize --out project" + model, "project is in the way");
  EXPECT_EQ(read_file(folder / "project/main.cpp"), "mine");
}

TEST_F(Cli, SpecializeNamesOnlyTheFormatsInUse) {
  const auto written = [&](const std::string& out, const std::string& flags) {
    EXPECT_EQ(run("specialize --backend cuda --out " + out + flags).status, 0);
    return read_file(folder / out / "model.hpp") + read_file(folder / out / "main.cpp");
  };
  EXPECT_THAT(written("plain", model), testing::Not(HasSubstr("format")));
  EXPECT_THAT(written("stored", fmt::format(" --model '{}'", quantized_folder("gptq_ordered").string())),
              HasSubstr("format_list<stagecraft::int4_format>"));
  EXPECT_THAT(written("made", model + " --quantize int4"),
              testing::AllOf(HasSubstr("format_list<stagecraft::int4_format, stagecraft::int8_format>"),
                             HasSubstr("quantize.weights = stagecraft::format_of<stagecraft::int4_format>")));
}

TEST_F(Cli, AnAdapterChangesTheScore) {
  const std::string adapter = fmt::format(" --adapter '{}'", adapter_folder("gpt2-transposed").string());
  EXPECT_NE(run_json("score --json" + model + adapter, "the cat sat")["perplexity"],
            run_json("score --json" + model, "the cat sat")["perplexity"]);
  expect_failure("generate --prompt a --adapter absent" + model, "absent/adapter_config.json");
}

TEST_F(Cli, GenerateRunsAFileInOrder) {
  write_file(folder / "p.jsonl",
             "\xEF\xBB\xBF{\"prompt\": \"one\"}\r\n\r\n{\"id\": 2, \"prompt\": \"two, longer\"}");
  const std::string command = "generate --max-tokens 5 --backend cpu --json" + model;
  EXPECT_EQ(run(command + " --prompts p.jsonl").out,
            run(command + " --prompt one").out + run(command + " --prompt 'two, longer'").out);
  write_file(folder / "p.jsonl", "{\"prompt\": \"one\"}\n{\"text\": \"two\"}\n");
  expect_failure(command + " --prompts p.jsonl", "line 2: prompt is missing");
  write_file(folder / "p.jsonl", "\n{\"prompt\": \"one\", \"max_tokens\": 2}\n");
  expect_failure(command + " --prompts p.jsonl", "line 2: max_tokens");
  write_file(folder / "p.jsonl", "[\n{\"prompt\": \"one\"}\n]");
  expect_failure(command + " --prompts p.jsonl", "line 1 starts an array");
  write_file(folder / "p.jsonl", "\r\n");
  EXPECT_THAT(run(command + " --prompts p.jsonl").err, HasSubstr("p.jsonl has no prompts"));
}

TEST_F(Cli, TokenizeRendersAChatWithItsGenerationPrompt) {
  write_file(folder / "m/tokenizer.json", read_file(fixture_folder("gpt2") / "tokenizer.json"));
  write_file(folder / "m/chat_template.jinja",
             "{% for m in messages %}{{ m.role }}: {{ m.content }}; {% endfor %}{% if add_generation_prompt "
             "%}go{% endif %}");
  EXPECT_EQ(run_json("tokenize --chat --model m", R"([{"role": "user", "content": "hi"}])"),
            run_json("tokenize --model m", "user: hi; go"));
}

TEST_F(Cli, ChatRepliesToEachLineAndRemembersUntilCleared) {
  std::filesystem::copy(fixture_folder("llama"), folder / "m");
  write_file(folder / "m/chat_template.jinja", "{% for m in messages %}{{ m.content }};{% endfor %}");
  const auto complete = [&](const std::string& prompt) {
    write_file(folder / "p.jsonl", json{{"prompt", prompt}}.dump());
    return run_json("generate --max-tokens 4 --model m --prompts p.jsonl")["text"].get<std::string>();
  };
  const std::string first = complete("be;one;");
  EXPECT_EQ(
      run("chat --system be --max-tokens 4 --model m", "\xEF\xBB\xBFone\n\n \t\r\ntwo\r\n/clear\none").out,
      fmt::format("{0}\n{1}\n{0}\n", first, complete("be;one;" + first + ";two;")));
  std::filesystem::remove(folder / "m/chat_template.jinja");
  expect_failure("chat --model m", "no chat template");
}

/// `stagecraft serve` on a free port, with few descriptors.
class server_process {
 public:
  server_process(const temporary_folder& folder, const std::string& flags,
                 const std::string& launcher = "ulimit -n 64 && exec")
      : log_(folder / "log") {
    write_file(log_, "");
    std::string command =
        fmt::format("{} '{}' serve --port 0 {} >'{}' 2>&1", launcher, STAGECRAFT_CLI, flags, log_.string());
    std::string shell = "sh";
    std::string flag = "-c";
    const std::array<char*, 4> arguments{shell.data(), flag.data(), command.data(), nullptr};
    stagecraft::require(posix_spawnp(&id_, "sh", nullptr, nullptr, arguments.data(), environ) == 0,
                        "no shell");
  }
  server_process(const server_process&) = delete;
  server_process& operator=(const server_process&) = delete;
  ~server_process() {
    if (id_ != 0) end(SIGKILL);
  }

  [[nodiscard]] std::string log() const { return read_file(log_); }

  [[nodiscard]] int port() const {
    stagecraft::require(eventually([&] { return log().ends_with("/v1\n"); }), "it says: {}", log());
    return std::stoi(log().substr(log().rfind(':') + 1));
  }

  /// Its wait status.
  int end(int signal) {
    int status = -1;
    kill(id_, signal);
    waitpid(std::exchange(id_, 0), &status, 0);
    return status;
  }

 private:
  std::filesystem::path log_;
  pid_t id_ = 0;
};

TEST_F(Cli, ServeSurvivesALackOfDescriptorsAndDrainsOnSigterm) {
  server_process server(folder, fmt::format("--backend cpu --threads 1 --drain 600 --model '{}'",
                                            fixture_folder("llama").string()));
  const int port = server.port();
  EXPECT_THAT(server.log(), HasSubstr("http://127.0.0.1:"));
  std::list<http_client> clients;
  for (int i = 0; i < 100; ++i)
    clients.emplace_back(port).post("/v1/completions", R"({"prompt": "private"})");
  for (; !clients.empty(); clients.pop_front()) EXPECT_EQ(clients.front().receive().status, 200);

  http_client streaming(port);
  streaming
      .post("/v1/completions", R"({"prompt": "a", "max_tokens": 60, "ignore_eos": true, "stream": true})")
      .await();
  EXPECT_EQ(server.end(SIGTERM), 0);
  EXPECT_EQ(streaming.receive().events().back(), "[DONE]");
  EXPECT_THAT(server.log(), testing::Not(HasSubstr("private")));
}

class CliRanks : public Cli {
 protected:
  void SetUp() override {
#ifdef STAGECRAFT_MPIRUN
    mpirun = STAGECRAFT_MPIRUN;
#endif
    if (mpirun.empty()) GTEST_SKIP() << "this build has no MPI";
  }

  /// Serves a request on two ranks, sends a signal to one of them, and gives the job's wait status.
  int serve_and_signal(int rank, int signal) {
    const std::string notes_its_id = fmt::format(
        R"(sh -c 'echo $$ >"{}/$OMPI_COMM_WORLD_RANK" && exec "$0" "$@"')", folder.path().string());
    server_process server(folder, "--backend cpu --tensor-parallel 2 --patience 3" + model,
                          fmt::format("exec {} -n 2 {}", mpirun, notes_its_id));
    EXPECT_EQ(http_client(server.port()).post("/v1/completions", R"({"prompt": "a"})").receive().status, 200);
    kill(std::stoi(read_file(folder / std::to_string(rank))), signal);
    return server.end(0);
  }

  std::string mpirun;
};

TEST_F(CliRanks, GenerateGivesTheTextOfOneProcess) {
  const std::string command =
      "generate --prompt 'the cat' --backend cpu --dtype float32 --max-tokens 20 --json" + model;
  const json alone = run_json(command);
  expect_failure(command + " --tensor-parallel 2", "need 2 ranks, and there are 1");
  launcher = mpirun + " -n 4";
  EXPECT_EQ(run_json(command + " --tensor-parallel 2 --pipeline-parallel 2 --overlap"), alone);
  expect_failure(command + " --tensor-parallel 4", "2 attention heads, which do not divide among 4");
}

TEST_F(CliRanks, ServeEndsWithRankZeroOrWithAnyFailure) {
  EXPECT_EQ(serve_and_signal(0, SIGTERM), 0);
  EXPECT_NE(serve_and_signal(1, SIGKILL), 0);
  EXPECT_NE(serve_and_signal(1, SIGSTOP), 0);
  EXPECT_THAT(read_file(folder / "log"), HasSubstr("rank 1 has died or stopped"));
}

TEST_F(Cli, ScoreGivesALogProbabilityForEachLaterToken) {
  const json result = run_json("score --json" + model, "the cat sat");
  ASSERT_EQ(result["logprobs"].size() + 1, result["token_ids"].size());
  double mean = 0;
  for (const double logprob : result["logprobs"])
    mean += logprob / static_cast<double>(result["logprobs"].size());
  EXPECT_NEAR(std::log(result["perplexity"].get<double>()), -mean, 1e-6);
}

TEST_F(Cli, InspectNeedsOnlyAConfig) {
  write_file(folder / "m/config.json",
             R"({"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128})");
  const json report = run_json("inspect --json --model m");
  EXPECT_EQ(report["config"]["head_dim"], 128);
  EXPECT_EQ(report["dtype"],
            (json{{"config", "float32"}, {"cuda", "bfloat16"}, {"cpu", "float32"}, {"native", "float32"}}));
  EXPECT_EQ(report["stages"]["decode"][1]["count"], 32);
  EXPECT_EQ(report["stages"]["decode"][1]["kernel_count"], 5);
  EXPECT_THAT(run("inspect --model m").out, HasSubstr("stages 1 to 32, each: 5 kernels"));
}

TEST_F(Cli, BenchReportsBothRates) {
  const json report = run_json("bench --prompt-tokens 8 --max-tokens 4 --batch 2 --threads 1 --json" + model);
  EXPECT_GT(report["prefill_tokens_per_s"], 0);
  EXPECT_GT(report["decode_tokens_per_s"], 0);
}

TEST_F(Cli, FailuresGoToStderrWithTheirCause) {
  expect_failure("generate --prompt a --model ./nowhere", "nowhere");
  expect_failure("generate" + model, "--prompt");
  expect_failure("generate --prompt a --backend tpu" + model, "tpu");
  expect_failure("generate --prompt a --temperature -1" + model, "temperature");
  expect_failure("bench --shape gpt-5", "gpt-5");
}

}  // namespace cli_test
