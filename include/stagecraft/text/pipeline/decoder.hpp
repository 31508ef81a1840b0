#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/byte_alphabet.hpp"
#include "stagecraft/text/pipeline/metaspace.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// Turns tokens' spellings into text. It takes only pipelines that can do so a token at a time: steps that
/// respell a token, then one that reads bytes, then "Fuse", and then a "Strip" of the text's start.
class decoder {
 public:
  [[gnu::cold]] explicit decoder(const json* settings) {
    require(settings != nullptr, "a tokenizer without a decoder is not supported");
    std::string_view previous;
    for (const json* options : steps_of(settings, "decoders")) {
      const std::string_view type = string_at(*options, "type");
      const bool fused = previous == "Fuse" || previous == "ByteLevel";
      const bool respelling = previous.empty() || previous == "Replace" || previous == "Metaspace";
      add(type, *options);
      require(type == "Strip" ? fused : respelling || (type == "Fuse" && previous != "Strip"),
              R"(the decoder "{}" {}{} is not supported)", type, previous.empty() ? "as the first" : "after ",
              previous);
      previous = type;
    }
  }

  /// `at_start` says that no token came before. The bytes may end inside a character.
  void append(std::string& bytes, std::string_view spelling, bool at_start) const {
    std::string respelled;
    for (const replacement& each : replacements_) {
      if (spelling.find(each.from) != std::string_view::npos)
        spelling = respelled = each.apply(spelling, at_start);
    }
    if (is_byte_level_) return append_spelled_bytes(bytes, spelling);
    unsigned char byte = 0;
    if (falls_back_ && spelling.size() == 6 && spelling.starts_with("<0x") && spelling.back() == '>' &&
        std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5]) {
      bytes += static_cast<char>(byte);
    } else {
      bytes += spelling;
    }
  }

  /// Removes the bytes and returns them as valid UTF-8. With `more_may_follow`, a character cut short at the
  /// end stays in `bytes`.
  std::string take_text(std::string& bytes, bool more_may_follow) const {
    return utf8::take_repaired(bytes, more_may_follow, /*mark_each_byte=*/falls_back_);
  }

  /// Drops from a whole text what encoding put in front of it.
  void strip(std::string& text) const {
    std::size_t size = 0;
    for (std::uint64_t i = 0; i < strip_count_ && std::string_view(text).substr(size).starts_with(stripped_);
         ++i)
      size += stripped_.size();
    text.erase(0, size);
  }

 private:
  struct replacement {
    std::string from, to;
    bool deletes_at_start = false;

    std::string apply(std::string_view spelling, bool at_start) const {
      std::string result;
      for (std::size_t at = 0; (at = spelling.find(from)) != std::string_view::npos;) {
        result.append(spelling.substr(0, at)).append(at_start && deletes_at_start ? std::string_view() : to);
        spelling.remove_prefix(at + from.size());
      }
      return result.append(spelling);
    }
  };

  [[gnu::cold]] void add(std::string_view type, const json& options) {
    if (type == "Replace") {
      replacement& added = replacements_.emplace_back();
      added.from = string_or_empty(object_at(options, "pattern"), "String");
      added.to = string_at(options, "content");
      require(!added.from.empty(), R"(the decoder "Replace" is supported only with a "String" pattern)");
    } else if (type == "Metaspace") {
      const metaspace spaces(options);
      replacements_.emplace_back() = {spaces.mark, " ", spaces.prefixes_first};
    } else if (type == "Strip") {
      stripped_ = string_at(options, "content");
      strip_count_ = member(options, "start", json::value_t::number_unsigned).get<std::uint64_t>();
      require(!stripped_.empty(), R"(the "content" of "Strip" is empty)");
      require(member(options, "stop", json::value_t::number_unsigned).get<std::uint64_t>() == 0,
              R"(the "Strip" setting "stop" is not supported)");
    } else if (type == "ByteLevel") {
      is_byte_level_ = true;
    } else if (type == "ByteFallback") {
      falls_back_ = true;
    } else {
      require(type == "Fuse", "the decoder \"{}\" is not supported", type);
    }
  }

  std::vector<replacement> replacements_;
  std::string stripped_;
  std::uint64_t strip_count_ = 0;
  bool is_byte_level_ = false;
  bool falls_back_ = false;
};

}  // namespace stagecraft::detail::tokenizing
