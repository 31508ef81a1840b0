#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/engine/request.hpp"

namespace stagecraft {

enum class chat_role : std::uint8_t { system, user, assistant };

constexpr std::string_view name_of(chat_role role) {
  if (role == chat_role::system) return "system";
  return role == chat_role::user ? "user" : "assistant";
}

/// What stands around a message.
struct role_marks {
  std::string prefix;
  std::string suffix;
};

/// A program's text so far. Only the marks of its roles may spell special tokens.
struct program_prompt {
  std::string text;
  std::vector<bool> is_plain;  ///< For each byte.

  void append(std::string_view piece, bool is_mark) {
    text += piece;
    is_plain.resize(text.size(), !is_mark);
  }
};

/// What programs run against. Any thread may call it.
class program_backend {
 public:
  /// Takes the text or the failure, once, on any thread. A call that throws does not use it.
  using answer = std::function<void(std::string, std::exception_ptr)>;

  program_backend() = default;
  program_backend(const program_backend&) = delete;
  program_backend& operator=(const program_backend&) = delete;
  virtual ~program_backend() = default;

  virtual void generate(const program_prompt& prompt, generate_options options, answer give) = 0;
  /// Answers with the choice that follows the prompt best.
  virtual void select(const program_prompt& prompt, const std::vector<std::string>& choices, answer give) = 0;
  /// The first role's prefix holds any default system message.
  virtual role_marks marks(chat_role role, bool is_first) = 0;
  /// Does some of the work, if that is left to those who wait for it. False if they should sleep.
  virtual bool help() { return false; }
};

}  // namespace stagecraft
