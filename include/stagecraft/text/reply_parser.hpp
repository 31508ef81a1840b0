#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/json_file.hpp"

namespace stagecraft {

struct tool_call {
  std::string name;
  std::string arguments;  ///< A JSON object.

  friend bool operator==(const tool_call&, const tool_call&) = default;
};

struct reply_parts {
  std::string reasoning;
  std::string content;
  std::vector<tool_call> calls;

  friend bool operator==(const reply_parts&, const reply_parts&) = default;
};

/// Splits an assistant's reply as it streams. Reasoning is a leading `<think>` block. A call is JSON within
/// `<tool_call>` tags, as Qwen writes it, or a reply that is nothing but JSON, as Llama does. What looks like
/// a call, but is malformed or names no tool, is content. The parts do not depend on how the text is cut.
class reply_parser {
 public:
  /// `is_reasoning` says that the prompt has already opened the block.
  explicit reply_parser(std::vector<std::string> tools = {}, bool is_reasoning = false)
      : tools_(std::move(tools)),
        place_(is_reasoning ? place::reasoning : place::start),
        trims_(is_reasoning) {}

  /// What is now certain.
  reply_parts push(std::string_view text, bool is_last) {
    held_ += text;
    reply_parts parts;
    while (advance(parts, is_last)) {
    }
    return parts;
  }

 private:
  enum class place : std::uint8_t { start, reasoning, answer, bare_call, content, tagged_call };

  static constexpr std::string_view spaces = " \n\r\t";
  static constexpr std::string_view open_reasoning = "<think>";
  static constexpr std::string_view open_call = "<tool_call>";
  static constexpr std::string_view close_call = "</tool_call>";

  /// False when it needs more text.
  bool advance(reply_parts& parts, bool is_last) {
    if (trims_) held_.erase(0, held_.find_first_not_of(spaces));
    if (held_.empty()) return false;
    trims_ = false;
    const std::string_view trimmed =
        std::string_view(held_).substr(std::min(held_.find_first_not_of(spaces), held_.size()));
    switch (place_) {
      case place::start:
        if (!trimmed.starts_with(open_reasoning))
          return (is_last || !open_reasoning.starts_with(trimmed)) && enter(place::answer);
        return skip(held_.size() - trimmed.size() + open_reasoning.size(), place::reasoning);
      case place::reasoning:
        if (!pass_until("</think>", parts.reasoning, is_last)) return false;
        return skip(held_.find('>') + 1, place::answer);
      case place::answer:
        return enter(!tools_.empty() && trimmed.starts_with('{') ? place::bare_call : place::content);
      case place::bare_call:
        if (!is_last) return false;
        return take_call(held_, parts) ? skip(held_.size(), place::content) : enter(place::content);
      case place::content:
        if (!tools_.empty())
          return pass_until(open_call, parts.content, is_last) && enter(place::tagged_call);
        parts.content += std::exchange(held_, {});
        return false;
      case place::tagged_call:
        return end_tagged_call(parts, is_last);
    }
    return false;
  }

  bool enter(place next) {
    place_ = next;
    return true;
  }

  /// Drops a tag, and the white space that follows it.
  bool skip(std::size_t size, place next) {
    held_.erase(0, size);
    trims_ = true;
    return enter(next);
  }

  /// Moves text to `out`, up to the white space before a tag or what may become one. True if the tag is
  /// there.
  bool pass_until(std::string_view tag, std::string& out, bool is_last) {
    const std::size_t found = held_.find(tag);
    std::size_t end = std::min(found, held_.size());
    if (found != std::string::npos || !is_last) {
      const std::size_t open = held_.rfind('<');
      if (open < end && tag.starts_with(std::string_view(held_).substr(open))) end = open;
      end = std::string_view(held_).substr(0, end).find_last_not_of(spaces) + 1;
    }
    out.append(held_, 0, end);
    held_.erase(0, end);
    return found != std::string::npos;
  }

  bool end_tagged_call(reply_parts& parts, bool is_last) {
    const std::size_t close = held_.find(close_call);
    if (close == std::string::npos && !is_last) return false;
    const std::size_t first = held_.find(open_call) + open_call.size();
    const std::size_t end = close == std::string::npos ? held_.size() : close + close_call.size();
    if (take_call(std::string_view(held_).substr(first, close - first), parts))
      return skip(end, place::content);
    parts.content.append(held_, 0, end);
    held_.erase(0, end);
    return enter(place::content);
  }

  bool take_call(std::string_view text, reply_parts& parts) const {
    try {
      detail::screen_json(text, "a call");
    } catch (const error&) {
      return false;
    }
    const auto call = nlohmann::ordered_json::parse(text, nullptr, false);
    const char* key = call.contains("arguments") ? "arguments" : "parameters";
    if (!call.contains("name") || !call["name"].is_string() || (call.contains(key) && !call[key].is_object()))
      return false;
    auto name = call["name"].get<std::string>();
    if (std::ranges::count(tools_, name) == 0) return false;
    parts.calls.push_back({std::move(name), call.contains(key) ? call[key].dump() : "{}"});
    return true;
  }

  std::vector<std::string> tools_;
  place place_;
  bool trims_;
  std::string held_;
};

}  // namespace stagecraft
