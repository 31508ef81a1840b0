#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/normal_form.hpp"
#include "stagecraft/text/pipeline/regex.hpp"
#include "stagecraft/text/pipeline/settings.hpp"

namespace stagecraft::detail::tokenizing {

/// Rewrites text before it is cut into words.
class normalizer {
 public:
  [[gnu::cold]] explicit normalizer(const json* settings) {
    for (const json* options : steps_of(settings, "normalizers")) {
      const std::string_view type = string_at(*options, "type");
      step& added = steps_.emplace_back();
      if (type == "Prepend") {
        added.content = string_at(*options, "prepend");
      } else if (type == "Replace") {
        added.pattern = regex::from_settings(*options);
        added.content = string_at(*options, "content");
      } else {
        require(type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD",
                "the normalizer \"{}\" is not supported", type);
        added.form = {.compatibility = type[2] == 'K', .composed = type.back() == 'C'};
      }
    }
  }

  /// The result views either `text`, which must be valid UTF-8, or `storage`.
  std::string_view apply(std::string_view text, std::string& storage, regex::scratch& memory) const {
    for (const step& each : steps_) {
      if (text.empty()) break;
      text = storage = each.form      ? (*each.form)(text)
                       : each.pattern ? each.pattern->replace(text, each.content, memory)
                                      : std::string(each.content).append(text);
    }
    return text;
  }

 private:
  struct step {
    std::optional<normal_form> form;
    std::optional<regex> pattern;
    std::string content;  // Replaces the pattern's matches or, without one, goes in front.
  };

  std::vector<step> steps_;
};

}  // namespace stagecraft::detail::tokenizing
