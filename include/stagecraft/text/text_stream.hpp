#pragma once

#include <string>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/text/tokenizer.hpp"

namespace stagecraft {

/// Decodes what follows a prompt, a token at a time. Each chunk is whole UTF-8, and the chunks joined equal
/// `tokenizer::decode_continuation` of all the ids.
class text_stream {
 public:
  /// `source` must outlive the stream and stay where it is.
  explicit text_stream(const tokenizer& source) : source_(&source) {}
  explicit text_stream(const tokenizer&&) = delete;

  /// The text that this token completes, which may be empty.
  std::string push(token_id id) {
    source_->decoder_.append(pending_, source_->spelling_of(id, true), false);
    return source_->decoder_.take_text(pending_, true);
  }

  /// U+FFFD if the last character was cut short, else empty. The stream can then start a new text.
  std::string finish() { return source_->decoder_.take_text(pending_, false); }

 private:
  const tokenizer* source_;
  std::string pending_;
};

}  // namespace stagecraft
