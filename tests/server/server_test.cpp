#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <list>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>

#include "cli/server/json_screen.hpp"
#include "cli/server/openai.hpp"
#include "stagecraft/engine/ngram_lookup.hpp"
#include "stagecraft/text/reply_parser.hpp"
#include "support/http_client.hpp"
#include "support/talker.hpp"

namespace server_test {

using namespace stagecraft;
using namespace stagecraft::test;
using namespace std::chrono_literals;
using nlohmann::json;
using testing::HasSubstr;

constexpr const char* completions = "/v1/completions";
constexpr const char* chats = "/v1/chat/completions";
constexpr const char* endless =
    R"({"prompt": "a", "max_tokens": 1000000, "ignore_eos": true, "stream": true})";
constexpr const char* tools = R"("tools": [{"type": "function", "function": {"name": "add", "parameters":
    {"$defs": {"n": {"enum": [1, 2]}}, "properties": {"x": {"$ref": "#/$defs/n"}}, "required": ["x"]}}}])";

/// A server on a scripted model whose steps can be held back.
class Server : public testing::Test {
 protected:
  void start(cli::http_options options = {}, const std::string& key = "", const engine_options& engine = {}) {
    rig.emplace(engine, 2, 16000);
    rig->script->on_submit = [this](std::span<const chunk>) {
      if (fails) throw std::runtime_error("the device is lost");
      eventually([&] { return !is_held; });
    };
    service = cli::make_openai_service(rig->llm, "org/tiny", key);
    options.port = 0;
    port = server.emplace(*service, options).port();
    running = std::async(std::launch::async, [this] { server->run(); });
  }

  void TearDown() override {
    is_held = false;
    server->stop();
    server->stop();
    running.wait();
  }

  [[nodiscard]] http_response post(const char* path, const std::string& body) const {
    return http_client(port).post(path, body).receive();
  }
  [[nodiscard]] http_response get(const char* path) const { return http_client(port).get(path).receive(); }

  static std::string chat_with(const std::string& members) {
    return R"({"messages": [{"role": "user", "content": "Hi"}], )" + members + "}";
  }

  [[nodiscard]] json choice(const char* path, const std::string& body) const {
    const http_response response = post(path, body);
    EXPECT_EQ(response.status, 200) << response.body;
    return response.json()["choices"][0];
  }

  static void expect_error(const http_response& response, int status, const std::string& message) {
    EXPECT_EQ(response.status, status) << response.body;
    const json error = response.json()["error"];
    EXPECT_THAT(error.value("message", ""), HasSubstr(message));
    EXPECT_TRUE(error.contains("type") && error.contains("param") && error.contains("code"));
  }

  [[nodiscard]] bool comes_to(int requests) const {
    return eventually([&] { return rig->llm.stats().requests == requests; });
  }

  std::atomic<bool> is_held = false;
  std::atomic<bool> fails = false;
  std::optional<talker> rig;
  std::unique_ptr<cli::http_service> service;
  std::optional<cli::http_server> server;
  std::future<void> running;
  int port = 0;
};

TEST_F(Server, CompletionsAreTheEnginesStreamedOrNot) {
  start();
  const std::string body = R"({"prompt": ["one", [5, 6]], "n": 2, "seed": 7, "max_tokens": 30, "stop": "in")";
  http_client client(port);
  const json whole = client.post(completions, body + "}").receive().json();
  auto events =
      client.post(completions, body + R"(, "stream": true, "stream_options": {"include_usage": true}})")
          .receive()
          .events();
  ASSERT_THAT(events, testing::Contains("[DONE]"));
  events.pop_back();
  EXPECT_EQ(json::parse(events.back())["usage"], whole["usage"]);
  std::vector<std::string> streamed(4);
  for (const std::string& event : events) {
    const json parsed = json::parse(event);
    for (const json& one : parsed["choices"]) streamed.at(one["index"]) += one["text"];
  }
  const auto results =
      rig->llm.generate_batch(std::vector{rig->llm.encode("one"), std::vector{5, 6}},
                              {.max_tokens = 30, .temperature = 1, .seed = 7, .n = 2, .stop = {"in"}});
  for (int i = 0; i < 4; ++i) {
    const completion& expected = results[i / 2].samples[i % 2];
    EXPECT_EQ(whole["choices"][i], (json{{"index", i},
                                         {"text", expected.text},
                                         {"logprobs", nullptr},
                                         {"finish_reason", name_of(expected.finish)}}));
    EXPECT_EQ(streamed[i], expected.text);
  }
  EXPECT_EQ(whole["usage"]["completion_tokens"],
            results[0].usage.completion_tokens + results[1].usage.completion_tokens);
}

TEST_F(Server, EchoScoresThePrompt) {
  start();
  const json scored =
      choice(completions, R"({"prompt": "the é stage", "echo": true, "logprobs": 1, "max_tokens": 0})");
  EXPECT_EQ(scored["text"], "the é stage");
  json expected = rig->llm.score("the é stage").logprobs;
  expected.insert(expected.begin(), nullptr);
  EXPECT_EQ(scored["logprobs"]["token_logprobs"], expected);
  EXPECT_EQ(scored["logprobs"]["tokens"], (json{"th", "e", " ", "bytes:\\xc3", "bytes:\\xa9", " stage"}));
  EXPECT_EQ(scored["logprobs"]["text_offset"].back(), 5);
}

TEST_F(Server, LogProbabilitiesAreFinite) {
  start();
  rig->script->script = [](std::span<const token_id>) {
    std::vector<float> logits(talker::vocabulary, -INFINITY);
    logits[40] = 1;
    logits[41] = -1e30F;
    return logits;
  };
  const std::string settings = R"("temperature": 0.01, "top_p": 0.3, "max_tokens": 2, )";
  const json scores =
      choice(completions, "{" + settings + R"("logprobs": 5, "echo": true, "prompt": [1, 2]})")["logprobs"];
  EXPECT_EQ(scores["token_logprobs"], (json{nullptr, -9999, 0, 0}));
  const json listed =
      choice(chats, chat_with(settings + R"("logprobs": true, "top_logprobs": 5)"))["logprobs"]["content"];
  EXPECT_EQ(listed[1]["top_logprobs"][1]["logprob"], -9999);
}

TEST_F(Server, ChatSplitsReasoningAndCalls) {
  start();
  rig->says(
      "<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"x\": "
      "1}}\n</tool_call>");
  const json whole = choice(chats, chat_with(tools));
  EXPECT_EQ(whole["finish_reason"], "tool_calls");
  EXPECT_EQ(whole["message"]["reasoning_content"], "Hm.");
  EXPECT_EQ(whole["message"]["content"], "Sure.");
  EXPECT_EQ(whole["message"]["tool_calls"][0]["function"],
            (json{{"name", "add"}, {"arguments", R"({"x":1})"}}));
  const std::string stream = post(chats, chat_with(std::string(tools) + R"(, "stream": true)")).body;
  EXPECT_THAT(stream, HasSubstr(R"("function":{"name":"add","arguments":"{\"x\":1}"},"index":0)"));
  EXPECT_THAT(stream, testing::Not(HasSubstr("<")));
  EXPECT_THAT(
      choice(chats, chat_with(std::string(tools) + R"(, "tool_choice": "none")"))["message"]["content"]
          .dump(),
      HasSubstr("<tool_call>"));

  const json history{{"messages", json::array({whole["message"]})}, {"max_tokens", 1}};
  const auto prompt =
      rig->llm.encode("<|im_start|>assistant\nSure.{\"x\": 1}<|im_end|>\n<|im_start|>assistant\n");
  EXPECT_EQ(post(chats, history.dump()).json()["usage"]["prompt_tokens"], prompt.size());
}

TEST_F(Server, FormatsAndDemandedCallsHoldNoise) {
  start();
  const json call =
      choice(chats, chat_with(std::string(tools) + R"(, "tool_choice": "required", "seed": 1)"));
  EXPECT_THAT(call["message"]["tool_calls"][0]["function"]["arguments"],
              testing::AnyOf(R"({"x":1})", R"({"x":2})"));
  const json flag = choice(
      chats,
      chat_with(
          R"("response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}})"));
  EXPECT_THAT(flag["message"]["content"], testing::AnyOf("true", "false"));
  const json cut =
      choice(completions, R"({"prompt": "a", "max_tokens": 1, "response_format": {"type": "json_object"}})");
  EXPECT_EQ(std::pair(cut["text"], cut["finish_reason"]), std::pair(json("{"), json("length")));
}

TEST_F(Server, BadRequestsAreRefusedByNameWhileAnotherStreams) {
  start({.max_body_bytes = 1 << 20});
  is_held = true;
  http_client other(port);
  other.post(completions, R"({"prompt": "a", "max_tokens": 40, "ignore_eos": true, "stream": true})");
  ASSERT_TRUE(comes_to(1));
  json crowded;
  for (int i = 0; i < 3000; ++i) crowded[std::to_string(i)] = 0;
  const auto schema = [](const std::string& text) {
    return R"("response_format": {"type": "json_schema", "json_schema": {"schema": )" + text + "}}";
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("logprobs": true, "top_logprobs": 1000000)", "top_logprobs"},
      {R"("logit_bias": {"305": 1})", "logit_bias"},
      {R"("logit_bias": {"": 1})", "logit_bias"},
      {R"("temperature": "hot")", "temperature"},
      {R"("temperature": -1)", "temperature"},
      {R"("max_tokens": 1e30)", "max_tokens"},
      {R"("max_tokens": 0)", "max_tokens"},
      {R"("n": 1000000000)", "n must be"},
      {R"("stream": 1)", "stream"},
      {R"("stop": [""])", "stop"},
      {R"("stop": )" + json(std::vector<std::string>(5000, "a")).dump(), "stop"},
      {R"("audio": {})", "audio is not supported"},
      {R"("modalities": ["text", "audio"])", "modalities"},
      {R"("response_format": {"type": "json_schema", "json_schema": {"type": "array"}})", "json_schema.type"},
      {R"("messages": [{"role": "assistant", "function_call": {}}])", "messages[0].function_call"},
      {R"("tool_choice": "required")", "tool_choice"},
      {R"("messages": [{"role": "user", "content": [{"type": "image_url"}]}])", "messages[0].content.type"},
      {R"("messages": [7])", "messages[0]"},
      {R"("messages": [])", "no messages"},
      {R"("messages": [{"role": "user", "content": ")" + std::string(20000, '#') + "\"}]",
       "context of 16000"},
      {R"("metadata": )" + std::string(100000, '['), "nests deeper"},
      {R"("metadata": )" + crowded.dump(), "more than 2048 members"},
      {"\"user\": \"\xFF\"", "ill-formed UTF-8"},
      {"}", "malformed"},
      {schema(R"({"not": {}})"), "\"not\""},
      {schema(R"({"$ref": "#"})"), "no text"},
      {R"("response_format": {"type": "regex", "regex": "((a?){9999}){9999}"})", "the format is too"}};
  for (const auto& [members, message] : cases) expect_error(post(chats, chat_with(members)), 400, message);
  EXPECT_EQ(post(chats, chat_with(cases[1].first)).json()["error"]["param"], "logit_bias");
  const json echoed{{"prompt", std::string(1000, '#')}, {"echo", true}, {"logprobs", 20}, {"n", 256}};
  expect_error(post(completions, echoed.dump()), 400, "echo asks for more");
  expect_error(post(completions, "[]"), 400, "must be an object");
  expect_error(post(completions, "{}"), 400, "prompt is missing");
  expect_error(post(completions, R"({"prompt": [305]})"), 400, "prompt");
  expect_error(post(completions, R"({"prompt": ["a", "b"], "n": 200})"), 400, "256 choices");
  expect_error(post(completions, R"({"prompt": "a", "model": "other"})"), 404, "other");
  expect_error(post(completions, std::string(2 << 20, ' ')), 413, "1048576");
  expect_error(http_client(port)
                   .send("POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n200000\r\n")
                   .receive(),
               413, "1048576");
  expect_error(http_client(port).get("/health", "A: " + std::string(40000, 'a') + "\r\n").receive(), 431,
               "header");
  expect_error(http_client(port).send("\x16\x03 hello\r\n\r\n").receive(), 400, "not valid HTTP");
  expect_error(get("/v2"), 404, "/v2");
  expect_error(get(completions), 405, "POST");
  is_held = false;
  EXPECT_EQ(other.receive().events().back(), "[DONE]");
  EXPECT_EQ(post(chats, chat_with(R"("max_tokens": 1)")).status, 200);
}

TEST_F(Server, TakesWhatOpenAiTakes) {
  start();
  const std::string greedy = rig->llm.generate("a", {.max_tokens = 16}).text;
  const json several = post(completions, R"({"prompt": "a", "temperature": 0, "n": 3})").json()["choices"];
  ASSERT_EQ(several.size(), 3);
  for (const json& one : several) EXPECT_EQ(one["text"], greedy);

  const json any =
      choice(chats, chat_with(R"("modalities": ["text"], "prompt_cache_retention": "24h", "max_tokens": 1,
      "response_format": {"type": "json_schema", "json_schema": {"name": "any"}}, "logprobs": true)"));
  EXPECT_EQ(any["message"], (json{{"role", "assistant"}, {"content", "{"}, {"refusal", nullptr}}));
  EXPECT_TRUE(any["logprobs"].contains("refusal"));

  const auto prompt_tokens = [&](const std::string& members) {
    const std::string body = R"({"max_tokens": 1, "messages": [{"role": "assistant", )" + members + "}]}";
    return post(chats, body).json().at("usage")["prompt_tokens"];
  };
  const json said = prompt_tokens(R"("content": "No, never.")");
  EXPECT_EQ(prompt_tokens(R"("content": [{"type": "refusal", "refusal": "No, never."}])"), said);
  EXPECT_EQ(prompt_tokens(R"("content": null, "refusal": "No, never.")"), said);

  const json too_long{{"prompt", std::vector(16000, 1)}};
  EXPECT_EQ(post(completions, too_long.dump()).json()["error"]["code"], "context_length_exceeded");
  EXPECT_EQ(post(completions, R"({"prompt": []})").json()["error"]["code"], nullptr);
}

TEST_F(Server, OnlyAllowedToolsAreCalledAndTheirIdsSuitMistral) {
  start();
  const auto allowing = [&](const std::string& mode, const std::string& name) {
    const auto tool = [](const std::string& own) {
      return json{{"type", "function"}, {"function", {{"name", own}}}};
    };
    json body = json::parse(chat_with(R"("tool_choice": {"type": "allowed_tools"})"));
    body["tools"] = {tool("f"), tool("g")};
    body["tool_choice"]["allowed_tools"] = {{"mode", mode}, {"tools", json::array({tool(name)})}};
    return choice(chats, body.dump())["message"]["tool_calls"];
  };
  rig->says(R"(<tool_call>{"name": "f"}</tool_call>)");
  EXPECT_EQ(allowing("auto", "g"), nullptr);
  const json call = allowing("auto", "f")[0];
  const json demanded = allowing("required", "g")[0];
  EXPECT_EQ(call["function"]["name"], "f");
  EXPECT_EQ(demanded["function"]["name"], "g");
  EXPECT_THAT(call["id"].get<std::string>(), testing::MatchesRegex("[a-zA-Z0-9]{9}"));
  EXPECT_NE(call["id"], demanded["id"]);
}

TEST_F(Server, SendsTheHeadersThatHttpDemands) {
  using testing::Contains;
  start({}, "secret");
  const char* key = "Authorization: bearer  secret\r\n";
  http_client client(port);
  const http_response head = client.send("HEAD /health HTTP/1.1\r\n\r\n").receive(false);
  const http_response whole = client.get("/health").receive();
  EXPECT_EQ(std::pair(head.status, whole.status), std::pair(200, 200));
  EXPECT_THAT(head.headers, Contains(fmt::format("Content-Length: {}", whole.body.size())));
  EXPECT_THAT(
      whole.headers,
      Contains(testing::MatchesRegex("Date: [A-Z][a-z]{2}, [0-9]{2} [A-Z][a-z]{2} [0-9]{4} [0-9:]{8} GMT")));
  EXPECT_THAT(client.get("/metrics").receive().headers, Contains("WWW-Authenticate: Bearer"));
  EXPECT_THAT(client.get(chats, key).receive().headers, Contains("Allow: POST"));
  EXPECT_THAT(client.post(completions, R"({"prompt": "a", "stream": true})", key).receive().headers,
              testing::IsSupersetOf({"Content-Type: text/event-stream", "X-Accel-Buffering: no"}));
}

TEST_F(Server, ATemplatesRefusalReachesTheClientWithoutItsPath) {
  start();
  write_file(rig->folder / "chat_template.jinja", "{{ raise_exception('and/or') }}");
  const http_response response = post(chats, chat_with(R"("n": 1)"));
  expect_error(response, 400, "messages: chat_template.jinja: ");
  EXPECT_THAT(response.body, HasSubstr("and/or"));
}

TEST_F(Server, MetricsCountGuesses) {
  start({}, "", {.speculation = {.drafts = ngram_lookup()}});
  rig->llm.generate("a", {.max_tokens = 40, .biases = {{5, 100}}});
  const speculation_counts counts = rig->llm.stats().speculation;
  EXPECT_GT(counts.accepted_tokens, 0);
  const std::string text = get("/metrics").body;
  EXPECT_THAT(text, HasSubstr(fmt::format("\nstagecraft_drafted_tokens_total {}\n", counts.drafted_tokens)));
  EXPECT_THAT(text,
              HasSubstr(fmt::format("\nstagecraft_accepted_tokens_total {}\n", counts.accepted_tokens)));
}

TEST_F(Server, ARequestWhoseClientLeavesIsAborted) {
  start();
  const auto is_clear = [&] { return comes_to(0) && rig->llm.stats().used_pages == 0; };
  const auto has_aborted = [&](int count) {
    return eventually([&] {
      return get("/metrics").body.find(fmt::format("\"abort\"}} {}\n", count)) != std::string::npos;
    });
  };
  http_client(port).post(completions, endless).await();
  EXPECT_TRUE(is_clear() && has_aborted(1));
  {
    http_client waiting(port);
    waiting.post(completions, R"({"prompt": "a", "max_tokens": 1000000, "ignore_eos": true})");
    ASSERT_TRUE(comes_to(1));
  }
  EXPECT_TRUE(is_clear() && has_aborted(2));
  {
    http_client hog(port);  // It takes every place in the batch.
    hog.post(completions, R"({"prompt": "a", "max_tokens": 1000000, "ignore_eos": true, "n": 16})");
    ASSERT_TRUE(comes_to(1));
    {
      http_client queued(port);
      queued.post(completions, endless);
      ASSERT_TRUE(eventually([&] { return rig->llm.stats().requests == 2 && rig->llm.stats().waiting > 0; }));
    }
    EXPECT_TRUE(comes_to(1) && has_aborted(3));
  }
  EXPECT_TRUE(is_clear() && has_aborted(4));
}

TEST_F(Server, AFullQueueAndTooManyConnectionsGet503) {
  start({.max_connections = 3}, "", {.max_requests = 2});
  is_held = true;
  std::list<http_client> clients;
  for (int i = 0; i < 2; ++i) clients.emplace_back(port).post(completions, R"({"prompt": "a"})");
  ASSERT_TRUE(comes_to(2));
  http_client third(port);
  expect_error(third.post(completions, R"({"prompt": "a"})").receive(), 503, "queue is full");
  expect_error(get("/health"), 503, "too many connections");
  is_held = false;
  for (http_client& client : clients) EXPECT_EQ(client.receive().status, 200);
}

TEST_F(Server, AStalledUploadTimesOut) {
  start({.timeout = 500ms});
  http_client header(port);
  http_client body(port);
  header.send("POST /v1/comp");
  body.send("POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");
  expect_error(header.receive(), 408, "too long");
  expect_error(body.receive(), 408, "too long");
}

TEST_F(Server, AClientThatDoesNotReadDelaysNobodyAndLosesNothing) {
  start({.timeout = 10min});
  http_client slow(port, 1024);
  slow.post(
          completions,
          R"({"prompt": "a", "n": 16, "max_tokens": 600, "ignore_eos": true, "stream": true, "logprobs": 20})")
      .await();
  EXPECT_EQ(post(completions, R"({"prompt": "b"})").status, 200);
  ASSERT_TRUE(comes_to(0));
  std::size_t tokens = 0;
  for (const std::string& event : slow.receive().events()) {
    if (event != "[DONE]") tokens += json::parse(event)["choices"][0]["logprobs"]["tokens"].size();
  }
  EXPECT_EQ(tokens, 16 * 600);
}

TEST_F(Server, TakesPipelinedAndChunkedRequestsAndSendsContinue) {
  start();
  http_client client(port);
  client.post(completions, R"({"prompt": "a"})").get("/v1/models").get("/v1/models/org%2Ftiny");
  EXPECT_EQ(client.receive().json()["object"], "text_completion");
  EXPECT_EQ(client.receive().json()["data"][0]["id"], "org/tiny");
  EXPECT_EQ(client.receive().json()["id"], "org/tiny");
  client.send("POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n");
  EXPECT_EQ(client.receive().status, 100);
  EXPECT_EQ(client.send("a\r\n{\"prompt\":\r\n4\r\n\"a\"}\r\n0\r\n\r\n").receive().status, 200);
}

TEST_F(Server, SmallChunkedBodiesReserveNoRoom) {
  start();
  std::list<http_client> clients;
  for (int i = 0; i < 40; ++i)
    clients.emplace_back(port).send("POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
  EXPECT_EQ(get("/health").status, 200);
  for (http_client& client : clients)
    EXPECT_EQ(client.send("e\r\n{\"prompt\":\"a\"}\r\n0\r\n\r\n").receive().status, 200);
}

TEST_F(Server, CostlyScoresAndFormatsAreTheClientsFault) {
  start();
  expect_error(post(completions, R"({"prompt": "a", "n": 256, "logprobs": 20, "max_tokens": 400})"), 400,
               "logprobs with n");
  expect_error(
      post(completions,
           R"({"prompt": "a", "response_format": {"type": "regex", "regex": "#{5}((a?){9999}){9999}"}})"),
      400, "the format is too");
}

TEST_F(Server, AToolsDataAndEmptyArgumentsStayAsTheyAre) {
  start();
  const json call =
      choice(chats, R"({"tool_choice": "required", "tools": [{"type": "function", "function": {"name": "f",
      "parameters": {"properties": {"x": {"const": {"$ref": "#/x"}}}, "required": ["x"]}}}],
      "messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": ""}}]}]})");
  EXPECT_EQ(call["message"]["tool_calls"][0]["function"]["arguments"], R"({"x":{"$ref":"#/x"}})");
}

TEST(JsonScreen, GivesWhatThePlainParserGives) {
  for (const char* text :
       {"3", R"({"b": [1, -2.5, {}, [], null], "a": {"c": "é"}, "b": {"d": true}})", "[[[]]]"})
    EXPECT_EQ(cli::parse_screened(text).dump(), cli::json::parse(text).dump());
}

TEST_F(Server, AKeyGuardsAllButHealth) {
  start({}, "secret");
  EXPECT_EQ(get("/health").status, 200);
  expect_error(get("/metrics"), 401, "API key");
  expect_error(http_client(port).post(completions, "{}", "Authorization: Bearer secreT\r\n").receive(), 401,
               "API key");
  EXPECT_EQ(http_client(port).get("/v1/models", "Authorization: Bearer secret\r\n").receive().status, 200);
}

TEST_F(Server, WithoutAKeyItRefusesWebPages) {
  start();
  expect_error(http_client(port).post(completions, R"({"prompt": "a"})", "Origin: null\r\n").receive(), 403,
               "web pages");
}

TEST_F(Server, HealthFailsWithTheEngineAndStreamsAreTold) {
  start();
  http_client streaming(port);
  streaming.post(completions, endless).await();
  EXPECT_EQ(get("/health").status, 200);
  fails = true;
  EXPECT_THAT(streaming.receive().events().back(), HasSubstr("the device is lost"));
  expect_error(get("/health"), 503, "the device is lost");
  expect_error(post(completions, R"({"prompt": "a"})"), 503, "the device is lost");
}

TEST_F(Server, StoppingLetsRequestsFinishAndTakesNoMore) {
  start({.drain_time = 10min});
  is_held = true;
  const http_client idle(port);
  http_client busy(port);
  busy.post(completions, R"({"prompt": "a"})");
  ASSERT_TRUE(comes_to(1));
  server->stop();
  EXPECT_TRUE(eventually([&] { return !http_client(port).is_connected; }));
  is_held = false;
  EXPECT_EQ(busy.receive().status, 200);
  EXPECT_EQ(running.wait_for(1min), std::future_status::ready);
}

TEST_F(Server, StoppingCutsWhatOutlastsTheDrain) {
  start({.drain_time = 10ms});
  is_held = true;
  http_client busy(port);
  busy.post(completions, endless);
  ASSERT_TRUE(comes_to(1));
  server->stop();
  EXPECT_EQ(running.wait_for(1min), std::future_status::ready);
  is_held = false;
  EXPECT_TRUE(comes_to(0));
}

reply_parts parse(const std::string& text, bool is_reasoning = false) {
  return reply_parser({"f"}, is_reasoning).push(text, true);
}

TEST(ReplyParser, ReadsQwenAndLlamaAndLeavesTheRestAsContent) {
  const std::string call =
      "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"b\": 1, \"a\": 2}}\n</tool_call>";
  const tool_call read{"f", R"({"b":1,"a":2})"};
  EXPECT_EQ(parse(call + "\n" + call), (reply_parts{"", "", {read, read}}));
  EXPECT_EQ(parse(R"( {"name": "f", "parameters": {"b": 1, "a": 2}})"), (reply_parts{"", "", {read}}));
  EXPECT_EQ(parse("a > b\n</think>\n\nYes ", true), (reply_parts{"a > b", "Yes ", {}}));
  EXPECT_EQ(parse("<think>\ncut"), (reply_parts{"cut", "", {}}));
  for (const std::string text :
       {R"({"name": "g"})", "<tool_call>{\"name\": </tool_call>", "<tool_call>{", " a <think> <tool", "<thi"})
    EXPECT_EQ(parse(text), (reply_parts{"", text, {}}));
}

RC_GTEST_PROP(ReplyParser, GivesTheSamePartsHoweverTheTextIsCut, (std::uint64_t seed)) {
  std::mt19937_64 random(seed);
  const std::vector<std::string> words{
      "<think>", "</think>", "<tool_call>", "</tool_call>", R"({"name": "f"})", "<", "\n", " ", "a"};
  for (int round = 0; round < 30; ++round) {
    std::string text;
    for (auto count = random() % 9; count-- > 0;) text += words[random() % words.size()];
    const bool is_reasoning = random() % 4 == 0;
    reply_parser parser({"f"}, is_reasoning);
    reply_parts all;
    for (std::size_t at = 0, size = 0; at <= text.size(); at += size) {
      size = 1 + (random() % 6);
      const reply_parts next = parser.push(text.substr(at, size), at + size > text.size());
      all.reasoning += next.reasoning;
      all.content += next.content;
      all.calls.insert(all.calls.end(), next.calls.begin(), next.calls.end());
    }
    RC_LOG() << text << '\n';
    RC_ASSERT(all == parse(text, is_reasoning));
  }
}

}  // namespace server_test
