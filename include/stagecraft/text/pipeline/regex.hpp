#pragma once

#ifndef PCRE2_CODE_UNIT_WIDTH
#define PCRE2_CODE_UNIT_WIDTH 8
#endif
#include <pcre2.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <string_view>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/regex_dialect.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// A compiled pattern of `tokenizer.json`. Threads may share it, each with its own `scratch`.
class regex {
  struct release {
    void operator()(pcre2_code_8* code) const { pcre2_code_free_8(code); }
    void operator()(pcre2_match_data_8* data) const { pcre2_match_data_free_8(data); }
    void operator()(pcre2_match_context_8* context) const { pcre2_match_context_free_8(context); }
  };

 public:
  struct match {
    std::size_t begin = 0;
    std::size_t end = std::string_view::npos;  ///< As it is before the first match.
  };

  struct scratch {
    std::unique_ptr<pcre2_match_data_8, release> data{pcre2_match_data_create_8(1, nullptr)};
    std::unique_ptr<pcre2_match_context_8, release> context{pcre2_match_context_create_8(nullptr)};

    scratch() {
      if (!data || !context) throw std::bad_alloc();
      // Giving back a run of spaces costs a step a space, which passes the default limit at 10 MB.
      pcre2_set_match_limit_8(context.get(), UINT32_MAX);
    }
  };

  static regex from_pattern(std::string_view pattern) {
    return {regex_dialect::to_pcre2(pattern), PCRE2_UCP | PCRE2_MULTILINE, pattern};
  }

  static regex from_literal(std::string_view text) { return {text, PCRE2_LITERAL, text}; }

  /// The "pattern" of a step's settings.
  static regex from_settings(const json& settings) {
    const json& pattern = object_at(settings, "pattern");
    return find(pattern, "String") != nullptr ? from_literal(string_at(pattern, "String"))
                                              : from_pattern(string_at(pattern, "Regex"));
  }

  /// Moves `last` on to the next match in valid `text`, if there is one. As in Oniguruma, an empty match
  /// right behind another does not count.
  bool next(std::string_view text, match& last, scratch& memory) const {
    if (last.end == text.size()) return false;
    auto found = search(text, last.end == std::string_view::npos ? 0 : last.end, memory);
    if (found && found->end == last.end)
      found = search(text, last.end + utf8::first(text.substr(last.end)).size, memory);
    if (found) last = *found;
    return found.has_value();
  }

  std::string replace(std::string_view text, std::string_view content, scratch& memory) const {
    std::string result;
    std::size_t done = 0;
    for (match found; next(text, found, memory); done = found.end)
      result.append(text.substr(done, found.begin - done)).append(content);
    result.append(text.substr(done));
    return result;
  }

 private:
  std::optional<match> search(std::string_view text, std::size_t from, scratch& memory) const {
    const auto run = [&](auto matcher, std::uint32_t options) {
      return matcher(code_.get(), code_units(text), text.size(), from, options | PCRE2_NO_UTF_CHECK,
                     memory.data.get(), memory.context.get());
    };
    int status = is_machine_code_ ? run(pcre2_jit_match_8, 0) : PCRE2_ERROR_JIT_STACKLIMIT;
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = run(pcre2_match_8, PCRE2_NO_JIT);  // Uses the heap.
    if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (status < 0) fail("the tokenizer's pattern failed on this text: {}", describe(status));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer_8(memory.data.get());
    return match{.begin = bounds[0], .end = bounds[1]};
  }

  regex(std::string_view source, std::uint32_t options, std::string_view as_written) {
    int status = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(
        pcre2_compile_8(code_units(source), source.size(), options | PCRE2_UTF, &status, &offset, nullptr));
    if (!code_) fail("the pattern \"{}\" does not compile: {}", as_written, describe(status));
    is_machine_code_ = pcre2_jit_compile_8(code_.get(), PCRE2_JIT_COMPLETE) == 0;
  }

  static PCRE2_SPTR8 code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR8>(text.data()); }

  static std::string describe(int status) {
    std::array<char, 256> message{};
    pcre2_get_error_message_8(status, reinterpret_cast<PCRE2_UCHAR8*>(message.data()), message.size());
    return message.data();
  }

  std::unique_ptr<pcre2_code_8, release> code_;
  bool is_machine_code_ = false;
};

}  // namespace stagecraft::detail::tokenizing
