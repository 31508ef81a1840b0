#pragma once

#include <string>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/text/tokenizer.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft {

/// Decodes a token at a time. Each chunk is whole UTF-8, and the chunks joined equal `tokenizer::decode`
/// of all the ids, with special tokens skipped.
class text_stream {
 public:
  /// `source` must outlive the stream and stay where it is.
  explicit text_stream(const tokenizer& source) : source_(&source) {}
  explicit text_stream(const tokenizer&&) = delete;

  /// The text that this token completes, which may be empty.
  std::string push(token_id id) {
    source_->append_bytes(pending_, id, true);
    return detail::utf8::take_repaired(pending_, true);
  }

  /// U+FFFD if the last character was cut short, else empty. The stream can then start a new text.
  std::string finish() { return detail::utf8::take_repaired(pending_, false); }

 private:
  const tokenizer* source_;
  std::string pending_;
};

}  // namespace stagecraft
