// Times masks, constrained decoding, the server and programs. The model has random weights, a shape's layers
// and the folder's tokenizer, and runs on the GPU if there is one.
// Usage: benchmark_applications masks|formats|serving|streams|programs SHAPE TOKENIZER_FOLDER
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../examples/cli/server/openai.hpp"
#include "../examples/cli/shapes.hpp"
#include "stagecraft/api/formats.hpp"
#include "stagecraft/api/load.hpp"
#include "stagecraft/program/model_backend.hpp"
#include "stagecraft/program/program.hpp"
#include "support/http_client.hpp"

namespace {

using namespace stagecraft;
using cli::json;
using loader = std::function<language_model(const engine_options&)>;

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Takes the two in turn, three times.
std::pair<double, double> best_seconds(const std::function<void()>& first,
                                       const std::function<void()>& second) {
  std::pair best(HUGE_VAL, HUGE_VAL);
  for (int run = 0; run < 3; ++run)
    best = {std::min(best.first, seconds_of(first)), std::min(best.second, seconds_of(second))};
  return best;
}

const char* const people = R"({"type": "array", "minItems": 20, "items": {"type": "object", "properties": {
    "name": {"type": "string", "maxLength": 60}, "age": {"type": "integer", "minimum": 0, "maximum": 130},
    "born": {"type": "string", "format": "date"}, "tags": {"type": "array", "items": {"enum": ["new", "old"]}}},
    "required": ["name", "age", "born", "tags"]}})";

void time_masks(const loader& load) {
  const language_model llm = load({});
  std::optional<format_compiler> formats;
  fmt::print("index of {} tokens: {:.0f} ms\n", llm.info().vocab_size,
             1e3 * seconds_of([&] { formats.emplace(llm); }));
  const json person = json::parse(R"({"name": "Ada Quist, who keeps the lighthouse at Utsira", "age": 36,
                                      "born": "1988-04-17", "tags": ["new", "old"]})");
  const std::string list = json(std::vector<json>(20, person)).dump();
  std::string words;
  while (words.size() < 900) words += "the keeper of the lighthouse ";
  const auto time = [&](const char* name, const std::string& text,
                        const std::function<format_compiler::format()>& compile) {
    format_compiler::format format;
    fmt::print("{}: compiled in {:.2f} ms", name, 1e3 * seconds_of([&] { format = compile(); }));
    for (const char* pass : {"first", "second"}) {
      const auto place = format->start();
      std::vector<double> times;
      for (const token_id token : llm.vocabulary().encode(text, false))
        times.push_back(1e6 * seconds_of([&] { place->take(token); }));
      fmt::print("; {} text {:.2f} us a token, at most {:.0f}", pass,
                 std::reduce(times.begin(), times.end()) / times.size(), std::ranges::max(times));
    }
    fmt::print("\n");
  };
  time("schema", list, [&] { return formats->json_schema(json::parse(people)); });
  time("any JSON", list, [&] { return formats->json_schema(true); });
  time("[a-z ]+", words, [&] { return formats->regex("[a-z ]+"); });
  time("[a-z ]{0,1000}", words, [&] { return formats->regex("[a-z ]{0,1000}"); });
}

std::vector<std::string> numbered_prompts(int count) {
  std::vector<std::string> prompts(count);
  for (int i = 0; i < count; ++i) prompts[i] = fmt::format("{} people came", i);
  return prompts;
}

void time_formats(const loader& load) {
  language_model llm = load({});
  const generate_options plain{
      .max_tokens = llm.info().backend == "cuda" ? 256 : 32, .temperature = 1, .seed = 1};
  generate_options held = plain;
  held.format = format_compiler(llm).json_schema(json::parse(people));
  for (const int batch : {1, 8, 64}) {
    const auto prompts = numbered_prompts(batch);
    const auto [without, with] =
        best_seconds([&] { llm.generate_batch(prompts, plain); }, [&] { llm.generate_batch(prompts, held); });
    fmt::print("batch {}: {:.3f} ms a step, {:.3f} with a schema: {:+.1f}%; the GPU's target is under 5%\n",
               batch, 1e3 * without / plain.max_tokens, 1e3 * with / plain.max_tokens,
               100 * ((with / without) - 1));
  }
}

/// A server on a free port of loopback.
class local_server {
 public:
  explicit local_server(language_model& llm) : service_(cli::make_openai_service(llm, "random", "")) {}
  local_server(const local_server&) = delete;
  local_server& operator=(const local_server&) = delete;
  ~local_server() { server_.stop(); }

  std::list<test::http_client> open_streams(const std::vector<std::string>& prompts, int tokens) {
    std::list<test::http_client> clients;
    for (const std::string& prompt : prompts) {
      const json body{{"prompt", prompt}, {"max_tokens", tokens}, {"seed", 1}, {"stream", true}};
      clients.emplace_back(server_.port()).post("/v1/completions", body.dump());
    }
    return clients;
  }

 private:
  std::unique_ptr<cli::http_service> service_;
  cli::http_server server_{*service_, {.port = 0, .timeout = std::chrono::minutes(10)}};
  std::future<void> running_ = std::async(std::launch::async, [this] { server_.run(); });
};

void read_to_end(test::http_client& client) {
  require(client.receive().body.ends_with("[DONE]\n\n"), "a stream failed");
}

void time_serving(const loader& load) {
  language_model llm = load({});
  local_server server(llm);
  const auto prompts = numbered_prompts(256);
  const int tokens = llm.info().backend == "cuda" ? 512 : 16;
  const auto [inside, served] =
      best_seconds([&] { llm.generate_batch(prompts, {.max_tokens = tokens, .temperature = 1, .seed = 1}); },
                   [&] {
                     std::list<test::http_client> clients = server.open_streams(prompts, tokens);
                     std::vector<std::future<void>> readers;
                     for (test::http_client& client : clients)
                       readers.push_back(std::async(std::launch::async, read_to_end, std::ref(client)));
                     for (std::future<void>& reader : readers) reader.get();
                   });
  fmt::print("256 streams: {:.0f} tokens/s in process, {:.0f} served: {:.1f}%; the GPU's target is 95%\n",
             256 * tokens / inside, 256 * tokens / served, 100 * inside / served);
}

void measure_streams(const loader& load) {
  const auto peak_mebibytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return static_cast<double>(usage.ru_maxrss) / 1024;
  };
  language_model llm = load({});
  local_server server(llm);
  const auto prompts = numbered_prompts(1000);
  llm.generate_batch(prompts, {.max_tokens = 16, .temperature = 1});  // It touches the cache and the arena.
  const double before = peak_mebibytes();
  std::list<test::http_client> clients = server.open_streams(prompts, 16);
  while (llm.stats().requests == 0) std::this_thread::yield();
  while (llm.stats().requests > 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  fmt::print("1,000 streams that nobody reads: peak memory {:.0f} MiB, {:.0f} without them\n",
             peak_mebibytes(), before);
  std::ranges::for_each(clients, read_to_end);
}

void time_programs(const loader& load) {
  std::map<bool, std::vector<std::string>> texts;
  std::map<bool, double> seconds;
  for (const bool caches : {true, false}) {
    language_model llm = load({.prefix_caching = caches});
    model_backend backend(llm);
    std::string prefix;
    while (llm.encode(prefix).size() < 1000) prefix += " the light";
    const program ask({"q"}, [&](program_state& s) { s += prefix + argument("q") + gen("a"); });
    std::vector<program_arguments> batch(64);
    for (std::size_t i = 0; i < batch.size(); ++i) batch[i]["q"] = fmt::format(" {:02}?", i);
    const reply_settings settings{.max_tokens = 16, .temperature = 0, .ignore_eos = true};
    seconds[caches] = seconds_of([&] {
      for (const program_result& result : ask.compile(backend).run_batch(batch, settings))
        texts[caches].push_back(result.text());
    });
    fmt::print("cache {}: {:.2f} s, {} tokens computed\n", caches ? "on" : "off", seconds[caches],
               llm.stats().computed_tokens);
    if (!caches) continue;
    const auto interpreted = ask.run_batch(backend, batch, settings);
    require(std::ranges::equal(interpreted, texts[true], {}, &program_result::text),
            "interpreting changes the text");
  }
  require(texts[true] == texts[false], "the cache changes the text");
  fmt::print("{:.1f} times as fast; the CPU's target is 10\n", seconds[false] / seconds[true]);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(const loader&)> parts{{"masks", time_masks},
                                                             {"formats", time_formats},
                                                             {"serving", time_serving},
                                                             {"streams", measure_streams},
                                                             {"programs", time_programs}};
  require(argc == 4 && parts.contains(argv[1]) && cli::shapes().contains(argv[2]),
          "usage: {} masks|formats|serving|streams|programs SHAPE TOKENIZER_FOLDER", argv[0]);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  parts.at(argv[1])([&](const engine_options& options) {
    tokenizer vocabulary = tokenizer::from_folder(argv[3]);
    json shape = cli::shapes().at(argv[2]);
    shape["vocab_size"] = (vocabulary.size() + 127) / 128 * 128;
    // It has no end token, so every request runs to its limit.
    return language_model(load_random(config::from_text(shape.dump(), argv[2])).take_model(),
                          std::move(vocabulary), {}, options);
  });
} catch (const std::exception& problem) {
  fmt::print(stderr, "{}\n", problem.what());
  return 1;
}
