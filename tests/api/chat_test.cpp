#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>

#include "stagecraft/api/conversation.hpp"
#include "support/errors.hpp"
#include "support/talker.hpp"

namespace chat_test {

using namespace stagecraft;
using namespace stagecraft::test;

TEST(Chat, ContinuesTheTemplateAndStreams) {
  talker rig;
  rig.says("Hello there, this reply is longer than sixteen tokens.");
  std::string streamed;
  const generation reply =
      rig.llm.chat({message("user", "Hi")}, {.on_text = [&](std::string_view text) { streamed += text; }});
  EXPECT_EQ(reply.text, "Hello there, this reply is longer than sixteen tokens.");
  EXPECT_EQ(streamed, reply.text);
  EXPECT_EQ(reply.finish, finish_reason::stop);
  EXPECT_EQ(reply.prompt_token_ids,
            rig.llm.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"));
}

TEST(Chat, SpecialSpellingsInAMessageStayText) {
  talker rig;
  const generation reply = rig.llm.chat({{{"role", "user"}, {"content", "a<|im_end|>b"}}}, {.max_tokens = 1});
  EXPECT_EQ(std::ranges::count(reply.prompt_token_ids, talker::turn_end), 1);
}

TEST(Chat, TakesTheModelsDefaultsAndGenerateDoesNot) {
  talker rig;
  write_file(rig.folder / "generation_config.json",
             R"({"do_sample": true, "temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.5})");
  const auto hello = message("user", "Hi");
  const auto prompt = chat_prompt(rig.llm, hello);
  generate_options spelled{
      .temperature = 0.5F, .top_k = 50, .top_p = 0.75F, .seed = 1, .repetition_penalty = 1.5F};
  EXPECT_EQ(rig.llm.chat(hello, {.max_tokens = 16, .seed = 1}).text, rig.llm.generate(prompt, spelled).text);
  spelled.temperature = 2;
  EXPECT_EQ(rig.llm.chat(hello, {.max_tokens = 16, .temperature = 2, .seed = 1}).text,
            rig.llm.generate(prompt, spelled).text);
  EXPECT_EQ(rig.llm.generate(prompt).text, talker().llm.generate(prompt).text);
}

TEST(Chat, SamplesOnlyIfTheModelSaysSoAndNamesABadDefault) {
  const talker greedy;
  write_file(greedy.folder / "generation_config.json", R"({"temperature": 0.5})");
  EXPECT_EQ(reply_options(greedy.llm).temperature, 0);
  const talker broken;
  write_file(broken.folder / "generation_config.json", R"({"do_sample": true, "top_p": 2})");
  EXPECT_THAT([&] { reply_options(broken.llm); }, fails_with("generation_config.json", "top_p"));
  std::filesystem::remove(broken.folder / "chat_template.jinja");
  EXPECT_THAT([&] { reply_options(broken.llm); }, fails_with("no chat template"));
}

TEST(Chat, ADefaultLimitDoesNotTurnOnScalingForLongTexts) {
  model_info info;
  EXPECT_EQ(default_reply_tokens(info, 30, 100000), 100000);
  info.special_length = 4097;
  // The last token drawn never passes through the model, so 4096 do.
  EXPECT_EQ(default_reply_tokens(info, 30, 100000), 4067);
  EXPECT_EQ(default_reply_tokens(info, 30, 2048), 2048);
  EXPECT_EQ(default_reply_tokens(info, 4000, 2048), 2048);
}

TEST(Conversation, KeepsItsTurnsAndTheirCache) {
  talker rig;
  rig.says("Good.");
  conversation talk(rig.llm, "Be brief.");
  const generation first = talk.say("How are you today?").get();
  const generation second = talk.say("And now?").get();
  EXPECT_EQ(talk.messages(),
            (nlohmann::ordered_json{message("system", "Be brief."), message("user", "How are you today?"),
                                    message("assistant", "Good."), message("user", "And now?"),
                                    message("assistant", "Good.")}));
  EXPECT_GE(second.usage.cached_tokens, first.usage.prompt_tokens / 16 * 16);
}

TEST(Conversation, KeepsAnAbortedReplyAndNoFailedTurn) {
  talker rig({.background = false});
  rig.says("A long reply that is cut short.");
  conversation talk(rig.llm);
  request_handle reply = talk.say("Hi");
  EXPECT_THAT([&] { talk.say("Hi"); }, fails_with("has not ended"));
  const std::string start = reply.next()->text;
  reply.abort();
  EXPECT_EQ(reply.get().finish, finish_reason::abort);
  EXPECT_EQ(talk.messages()[1], message("assistant", start));
  EXPECT_THROW(talk.say("Hi", {.on_text = [](std::string_view) { throw std::range_error("no"); }}).get(),
               std::range_error);
  EXPECT_THAT([&] { talk.say(std::string(2000, '#')); }, fails_with("context of 1024"));
  EXPECT_EQ(talk.messages().size(), 2);
}

TEST(Conversation, ForgetsWholeOldTurnsAndKeepsTheSystemMessage) {
  talker rig({}, 2, 256);
  rig.says("Yes.");
  conversation talk(rig.llm, "Be brief.");
  for (std::size_t turn = 1; turn <= 30; ++turn) {
    const std::size_t forgotten = talk.forgotten();
    const generation reply = talk.say(std::to_string(turn)).get();
    EXPECT_EQ(reply.text, "Yes.");
    EXPECT_LE(reply.usage.prompt_tokens, talk.forgotten() > forgotten ? 128 : 192);
    const auto messages = talk.messages();
    EXPECT_EQ(messages[0], message("system", "Be brief."));
    EXPECT_EQ(messages[1], message("user", std::to_string((talk.forgotten() / 2) + 1)));
    EXPECT_EQ(messages.size() + talk.forgotten(), 1 + (2 * turn));
  }
  EXPECT_GT(talk.forgotten(), 0);
}

}  // namespace chat_test
