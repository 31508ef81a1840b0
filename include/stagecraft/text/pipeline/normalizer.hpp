#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/normal_form.hpp"
#include "stagecraft/text/pipeline/settings.hpp"

namespace stagecraft::detail::tokenizing {

/// Rewrites text before it is cut into words.
class normalizer {
 public:
  explicit normalizer(const json* settings) {
    for_each_step(settings, "normalizers",
                  [&](const std::string& type, const json& /*step*/) { steps_.push_back(read_step(type)); });
  }

  /// The result views either `text`, which must be valid UTF-8, or `storage`.
  std::string_view apply(std::string_view text, std::string& storage) const {
    for (const step& rewrite : steps_) text = storage = rewrite(text);
    return text;
  }

 private:
  using step = std::function<std::string(std::string_view)>;

  static step read_step(const std::string& type) {
    if (type == "NFC") return normal_form{.compatibility = false, .composed = true};
    if (type == "NFD") return normal_form{.compatibility = false, .composed = false};
    if (type == "NFKC") return normal_form{.compatibility = true, .composed = true};
    if (type == "NFKD") return normal_form{.compatibility = true, .composed = false};
    fail("the normalizer \"{}\" is not supported", type);
  }

  std::vector<step> steps_;
};

}  // namespace stagecraft::detail::tokenizing
