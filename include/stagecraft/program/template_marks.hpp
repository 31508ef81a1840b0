#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <vector>

#include "stagecraft/program/backend.hpp"
#include "stagecraft/text/chat_template.hpp"

namespace stagecraft {

/// Finds what a template writes around a role's messages, by rendering short conversations.
inline role_marks marks_of(const chat_template& layout, chat_role role, bool is_first) {
  // The text before, between and after the contents.
  const auto joints = [&](std::initializer_list<const char*> roles, bool asks_for_reply) {
    const std::string content = "\xEE\x80\x80";  // U+E000, which is for private use.
    auto messages = nlohmann::ordered_json::array();
    for (const char* name : roles) messages.push_back({{"role", name}, {"content", content}});
    std::string text = layout.render(messages, {.add_generation_prompt = asks_for_reply});
    std::vector<std::string> parts;
    for (std::size_t at = 0; (at = text.find(content)) != std::string::npos;
         text.erase(0, at + content.size()))
      parts.push_back(text.substr(0, at));
    require(parts.size() == roles.size(), "the chat template does not write each message once");
    parts.push_back(text);
    return parts;
  };
  // A joint is one role's suffix and the next one's prefix. A template may close a last message with more.
  const auto suffix_in = [](const std::string& joint, std::string last) {
    while (!joint.starts_with(last)) last.erase(last.rfind('<') == std::string::npos ? 0 : last.rfind('<'));
    return last;
  };
  require(is_first ? role != chat_role::assistant : role != chat_role::system, "the {} role cannot {}",
          name_of(role), is_first ? "come first" : "follow another");
  const std::vector<std::string> turns = joints({"user", "assistant", "user"}, true);
  const std::string user_suffix = suffix_in(turns[3], joints({"user"}, false)[1]);
  const std::string assistant_suffix = suffix_in(turns[2], joints({"user", "assistant"}, false)[2]);
  const std::string user_prefix = turns[2].substr(assistant_suffix.size());
  if (role == chat_role::user) return {is_first ? turns[0] : user_prefix, user_suffix};
  if (role == chat_role::assistant) return {turns[3].substr(user_suffix.size()), assistant_suffix};
  const std::vector<std::string> opening = joints({"system", "user"}, true);
  require(opening[1].ends_with(user_prefix), "the chat template gives a system message no turn of its own");
  return {opening[0], opening[1].substr(0, opening[1].size() - user_prefix.size())};
}

}  // namespace stagecraft
