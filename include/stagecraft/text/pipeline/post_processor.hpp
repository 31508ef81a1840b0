#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"

namespace stagecraft::detail::tokenizing {

/// The ids, such as BOS, that go around one text.
struct post_processor {
  std::vector<token_id> before;
  std::vector<token_id> after;

  [[gnu::cold]] explicit post_processor(const json* settings) {
    bool has_template = false;
    for (const json* step : steps_of(settings, "processors")) {
      const std::string& type = string_at(*step, "type");
      if (type == "ByteLevel") continue;  // It changes only offsets.
      require(type == "TemplateProcessing", "the post-processor \"{}\" is not supported", type);
      require(!has_template, "a second \"TemplateProcessing\" is not supported");
      has_template = true;
      read_template(*step);
    }
  }

 private:
  void read_template(const json& settings) {
    std::size_t texts = 0;
    for (const json& piece : array_at(settings, "single")) {
      if (find(piece, "Sequence") != nullptr) {
        ++texts;
        continue;
      }
      const std::string& name = string_at(object_at(piece, "SpecialToken"), "id");
      for (const json& id : array_at(object_at(object_at(settings, "special_tokens"), name.c_str()), "ids")) {
        require(id.is_number_unsigned() && id.get<std::uint64_t>() <= max_token_id,
                "the ids of \"{}\" should be integers from 0 to {}", name, max_token_id);
        (texts == 0 ? before : after).push_back(id.get<token_id>());
      }
    }
    require(texts == 1, "\"TemplateProcessing\" should place the text once, not {} times", texts);
  }
};

}  // namespace stagecraft::detail::tokenizing
