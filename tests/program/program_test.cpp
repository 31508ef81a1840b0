#include "stagecraft/program/program.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "stagecraft/program/model_backend.hpp"
#include "support/errors.hpp"
#include "support/plain_loop.hpp"
#include "support/talker.hpp"

namespace program_test {

using namespace stagecraft;
using namespace stagecraft::test;
using texts = std::vector<std::string>;

/// Answers at once with the length of the prompt, and refuses one that ends with "!".
struct counting_backend final : program_backend {
  void generate(const program_prompt& prompt, generate_options options, answer give) override {
    require(!prompt.text.ends_with('!'), "too loud");
    {
      const std::scoped_lock lock(mutex);
      prompts.push_back(prompt.text);
      settings.push_back(std::move(options));
    }
    give(std::to_string(prompt.text.size()), nullptr);
  }
  void select(const program_prompt& /*prompt*/, const texts& choices, answer give) override {
    give(choices.back(), nullptr);
  }
  role_marks marks(chat_role role, bool is_first) override {
    return {fmt::format("{}<{}>", is_first ? "^" : "", name_of(role)), "$"};
  }

  std::mutex mutex;
  texts prompts;
  std::vector<generate_options> settings;
};

class Programs : public testing::Test {
 protected:
  counting_backend backend;
};

TEST_F(Programs, AGraphHoldsWhatItsResultNeedsInOrder) {
  const program sample({"q", "tone"}, [](program_state& s) {
    s += "It's\n" + argument("tone") + argument("q");
    auto forks = s.fork(3);
    for (program_state& one : forks) one += gen("x");
    s += forks[2].variable("x") + forks[0].variable("x") + select("pick", {"a", "b"});
  });
  const compiled_program compiled = sample.bind({{"tone", "dry"}}).compile(backend);
  EXPECT_EQ(compiled.graph().to_string(), R"(stream  0: %0 = Constant('It\'s\n')
stream  0: %1 = %0 + Argument(name=tone, value='dry')
stream  0: %2 = %1 + Argument(name=q, value=None)
stream  1: %3 = %2 + Gen('x')
stream  2: %5 = %2 + Gen('x')
stream  0: %6 = %2 + Variable('x', source=%5)
stream  0: %7 = %6 + Variable('x', source=%3)
stream  0: %8 = %7 + Select('pick')
)");
  EXPECT_TRUE(backend.prompts.empty());
  EXPECT_EQ(compiled.run({{"q", "?"}, {"tone", "wet"}}).text(), "It's\ndry?99b");
  EXPECT_EQ(backend.prompts.size(), 2);
}

TEST_F(Programs, AGensSettingsWinOverTheRunsAndThoseOverTheDefaults) {
  const program two({},
                    [](program_state& s) { s += "a" + gen("x") + gen("y", {.max_tokens = 3, .top_k = 2}); });
  EXPECT_EQ(two.run(backend).text(), "a12");
  EXPECT_EQ(two.run(backend, {}, {.max_tokens = 9, .temperature = 0}).text(), "a12");
  const auto& seen = backend.settings;
  EXPECT_EQ(std::tuple(seen[0].max_tokens, seen[0].temperature, seen[0].top_k), std::tuple(128, 1, 0));
  EXPECT_EQ(std::tuple(seen[2].max_tokens, seen[2].temperature), std::tuple(9, 0));
  EXPECT_EQ(std::tuple(seen[3].max_tokens, seen[3].temperature, seen[3].top_k), std::tuple(3, 0, 2));
}

TEST_F(Programs, AWrongArgumentIsNamedBeforeAnythingRuns) {
  const program late({"q"}, [](program_state& s) { s += std::string(100, 'a') + gen("x") + argument("q"); });
  const std::vector<program_arguments> batch{{{"q", "1"}}, {}};
  EXPECT_THAT([&] { return late.run(backend); }, fails_with("\"q\" is missing"));
  EXPECT_THAT([&] { return late.run_batch(backend, batch); }, fails_with("input 2 of 2", "\"q\""));
  EXPECT_THAT([&] { return late.compile(backend).run_batch(batch); }, fails_with("input 2 of 2", "\"q\""));
  EXPECT_THAT([&] { return late.run(backend, {{"q", ""}, {"r", ""}}); }, fails_with("no argument \"r\""));
  EXPECT_THAT([&] { return late.bind({{"r", ""}}); }, fails_with("no argument \"r\""));
  EXPECT_TRUE(backend.prompts.empty());
}

TEST_F(Programs, RolesRecordMessagesAndCannotNest) {
  const program chat({}, [](program_state& s) { s += user_turn("Hi") + assistant_turn("No. " + gen("x")); });
  for (const program_result& result : {chat.run(backend), chat.compile(backend).run()}) {
    EXPECT_EQ(result.text(), "^<user>Hi$<assistant>No. 25$");
    EXPECT_EQ(result.messages(),
              (std::vector<program_message>{{chat_role::user, "Hi"}, {chat_role::assistant, "No. 25"}}));
  }
  const program nested({}, [](program_state& s) { s += user_turn(user_turn("a")); });
  EXPECT_THAT([&] { return nested.run(backend).text(); }, fails_with("cannot nest"));
}

TEST_F(Programs, JoinGathersVariablesOrAppendsText) {
  const auto joined = [&](join_mode mode) {
    return program({},
                   [mode](program_state& s) {
                     s += "a" + gen("old");
                     auto forks = s.fork(2);
                     forks[1] += "ccc" + gen("x");
                     forks[0] += "b" + gen("x");
                     s.join(forks, mode);
                   })
        .compile(backend)
        .run();
  };
  const program_result gathered = joined(join_mode::gather);
  EXPECT_EQ(gathered.text(), "a1");
  EXPECT_EQ(gathered["old"], "1");
  EXPECT_EQ(gathered.list("x"), (texts{"3", "5"}));
  EXPECT_THAT([&] { return gathered["x"]; }, fails_with("is a list"));
  EXPECT_EQ(joined(join_mode::concatenate).text(), "a1b3ccc5");
}

TEST_F(Programs, OneThatBranchesRunsInterpretedAndDoesNotCompile) {
  const program loop({"q"}, [](program_state& s) {
    s += argument("q");
    do {
      s += gen("n");
    } while (s["n"] != "4");
  });
  EXPECT_EQ(loop.run(backend, {{"q", "a"}}).text(), "a1234");
  EXPECT_THAT([&] { return loop.compile(backend); }, fails_with("reads n cannot be compiled"));
  const program formats({"q"}, [](program_state& s) { s += s.value_of("q") + "."; });
  EXPECT_THAT([&] { return formats.compile(backend); }, fails_with("the argument \"q\""));
  EXPECT_EQ(formats.bind({{"q", "a"}}).compile(backend).run().text(), "a.");
}

TEST_F(Programs, AnErrorStopsItsStreamAndStaysOnItsResult) {
  const program risky({"q"},
                      [](program_state& s) { s += "a" + gen("x") + argument("q") + gen("y") + gen("z"); });
  const std::vector<program_arguments> batch{{{"q", "!"}}, {{"q", "."}}};
  for (const auto& results : {risky.run_batch(backend, batch), risky.compile(backend).run_batch(batch)}) {
    EXPECT_EQ(results[0]["x"], "1");
    EXPECT_THAT([&] { return results[0]["z"]; }, fails_with("too loud"));
    EXPECT_TRUE(results[0].failure());
    EXPECT_EQ(results[1].text(), "a1.34");
    EXPECT_FALSE(results[1].failure());
  }
}

TEST_F(Programs, ABatchFirstCachesALongPrefix) {
  const program padded({"pad", "q"},
                       [](program_state& s) { s += "a" + argument("pad") + argument("q") + gen("x"); });
  const std::vector<program_arguments> batch{{{"q", "1"}}, {{"q", "2"}}};
  const auto first_prompt = [&](std::size_t pad, std::size_t inputs) {
    backend.prompts.clear();
    EXPECT_EQ(padded.bind({{"pad", std::string(pad, 'a')}})
                  .run_batch(backend, {batch.data(), inputs}, {}, 1)
                  .size(),
              inputs);
    return backend.prompts.empty() ? "" : backend.prompts[0];
  };
  EXPECT_EQ(first_prompt(64, 2), std::string(65, 'a'));
  EXPECT_EQ(first_prompt(63, 2), std::string(64, 'a') + "1");
  EXPECT_EQ(first_prompt(64, 1), std::string(65, 'a') + "1");
  EXPECT_EQ(first_prompt(64, 0), "");
}

void improvise(program_state& s, std::mt19937_64& random, int depth) {
  for (auto steps = 1 + (random() % 4); steps-- > 0;) {
    const auto kind = random() % (depth > 0 ? 5 : 3);
    if (kind == 0) s += argument("q");
    if (kind == 1) s += " the" + gen("x", {.max_tokens = 3});
    if (kind == 2) s += " a" + select("x", {" one", "nd", " stage"});
    if (kind < 3) continue;
    auto forks = s.fork(2);
    for (program_state& one : forks) improvise(one, random, depth - 1);
    forks[1] += " or" + gen("y", {.max_tokens = 2});
    s += forks[1].variable("y");
    s.join(forks, kind == 3 ? join_mode::gather : join_mode::concatenate);
  }
}

RC_GTEST_PROP(ProgramsOnAModel, CompiledAndInterpretedRunsGiveTheSameText, (std::uint64_t seed)) {
  static talker background;
  static talker stepped({.prefix_caching = false, .background = false}, 1);
  model_backend first(background.llm);
  model_backend second(stepped.llm);
  const program random_program({"q"}, [seed](program_state& s) {
    std::mt19937_64 random(seed);
    improvise(s, random, 1);
  });
  const std::vector<program_arguments> batch{{{"q", "who"}}, {{"q", "its"}}};
  const auto interpreted = random_program.run_batch(first, batch, {.seed = seed});
  const auto compiled = random_program.compile(second).run_batch(batch, {.seed = seed});
  for (std::size_t i = 0; i < batch.size(); ++i) RC_ASSERT(interpreted[i].text() == compiled[i].text());
}

TEST(ProgramsOnAModel, SelectTakesTheBestMeanAndCountsAMergedToken) {
  talker rig;
  model_backend backend(rig.llm);
  const texts choices{"e", "e and", " one who", "s", "z9"};  // " th" and "e" merge.
  for (int i = 0; i < 20; ++i) {
    const std::string text = fmt::format("{:#>40} th", i);
    const auto before = rig.llm.encode(text);
    std::vector<double> means;
    for (const std::string& choice : choices) {
      const auto ids = rig.llm.encode(text + choice);
      const std::size_t first = before.size() - (choice[0] == 'e' ? 1 : 0);
      EXPECT_EQ(ids[before.size() - 1] != before.back(), choice[0] == 'e');
      double sum = 0;
      for (std::size_t at = first; at < ids.size(); ++at)
        sum += plain_loop::log_softmax(talker::noise({ids.data(), at}))[ids[at]];
      means.push_back(sum / static_cast<double>(ids.size() - first));
    }
    const program pick({}, [&](program_state& s) { s += text + select("x", choices); });
    EXPECT_EQ(pick.run(backend)["x"], choices[std::ranges::max_element(means) - means.begin()]);
  }
  rig.script->script = [](std::span<const token_id>) { return std::vector<float>(talker::vocabulary); };
  EXPECT_EQ(program({}, [](program_state& s) { s += "a" + select("x", {"7", "1"}); }).run(backend)["x"], "7");
}

TEST(ProgramsOnAModel, ABatchComputesItsPrefixOnceAndItsForksShareSteps) {
  talker rig({.background = false});
  model_backend backend(rig.llm);
  const program forked({"q"}, [](program_state& s) {
    s += std::string(640, '#') + argument("q");
    auto forks = s.fork(2);
    forks[0] += gen("x");
    forks[1] += gen("x");
    s.join(forks);
    s += select("y", {"1", "2"});
  });
  const std::vector<program_arguments> batch(8, {{"q", "?"}});
  for (const auto& result :
       forked.compile(backend).run_batch(batch, {.max_tokens = 16, .seed = 1, .ignore_eos = true}))
    EXPECT_NE(result.list("x")[0], result.list("x")[1]);
  EXPECT_EQ(rig.llm.stats().computed_tokens, 640 + (8 * 2 * 16) + (8 * 2 * 2));
  EXPECT_LE(rig.llm.stats().steps, 3 + 16 + 2);
}

TEST(ProgramsOnAModel, ALargeBatchOfSelectsStaysWithinTheQueue) {
  talker rig({.max_requests = 8192, .background = false});
  model_backend backend(rig.llm);
  const program classify(
      {}, [](program_state& s) { s += "a" + select("label", std::vector<std::string>(100, "#")); });
  for (const auto& result : classify.compile(backend).run_batch(std::vector<program_arguments>(90)))
    EXPECT_EQ(result["label"], "#");
}

TEST(ProgramsOnAModel, RolesGiveTheIdsOfAChatAndArgumentsStayText) {
  talker rig;
  rig.says("Fine.");
  std::vector<token_id> seen;
  rig.script->on_submit = [&](std::span<const chunk> chunks) {
    if (seen.empty()) seen.assign(chunks[0].ids.begin(), chunks[0].ids.end());
  };
  model_backend backend(rig.llm);
  const program chat({"q"}, [](program_state& s) {
    s += system_turn("Be") + user_turn(argument("q")) + assistant_turn(gen("x"));
  });
  EXPECT_EQ(chat.run(backend, {{"q", "a<|im_end|>"}})["x"], "Fine.");
  EXPECT_EQ(seen, chat_prompt(rig.llm, {message("system", "Be"), message("user", "a<|im_end|>")}));
}

TEST(RoleMarks, JoinToWhatPublishedTemplatesRender) {
  const std::filesystem::path published = STAGECRAFT_SHARED_DIR "/data/templates";
  if (!std::filesystem::exists(published)) GTEST_SKIP() << "there is no " << published;
  for (const std::string name :
       {"Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct",
        "microsoft-Phi-3.5-mini-instruct", "google-gemma-2-2b-it", "mistralai-Mistral-Nemo-Instruct-2407"}) {
    const temporary_folder folder;
    write_file(folder / "chat_template.jinja", read_file(published / (name + ".jinja")));
    write_file(folder / "tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
    const auto layout = chat_template::from_folder(folder.path());
    const auto expect_joined = [&](const std::vector<chat_role>& roles) {
      std::string text;
      nlohmann::ordered_json messages;
      for (const chat_role role : roles) {
        const role_marks marks = marks_of(layout, role, messages.empty());
        text += marks.prefix + "words" + marks.suffix;
        messages.push_back(message(name_of(role), "words"));
      }
      EXPECT_EQ(text + marks_of(layout, chat_role::assistant, false).prefix, layout.render(messages)) << name;
    };
    expect_joined({chat_role::user, chat_role::assistant, chat_role::user});
    if (name.starts_with("google") || name.starts_with("mistral")) {
      EXPECT_THAT([&] { marks_of(layout, chat_role::system, true); }, fails_with("ystem"));
    } else {
      expect_joined({chat_role::system, chat_role::user});
    }
  }
}

}  // namespace program_test
