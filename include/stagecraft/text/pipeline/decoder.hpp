#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/byte_alphabet.hpp"
#include "stagecraft/text/pipeline/settings.hpp"

namespace stagecraft::detail::tokenizing {

/// Turns a token's spelling into the bytes that it stands for.
class decoder {
 public:
  explicit decoder(const json* settings) {
    std::size_t steps = 0;
    for_each_step(settings, "decoders", [&](const std::string& type, const json& /*step*/) {
      require(type == "ByteLevel", "the decoder \"{}\" is not supported", type);
      ++steps;
    });
    require(steps == 1, "the decoder should be one \"ByteLevel\" step, got {} steps", steps);
  }

  void append(std::string& bytes, std::string_view spelling) const { append_(bytes, spelling); }

 private:
  void (*append_)(std::string&, std::string_view) = append_spelled_bytes;
};

}  // namespace stagecraft::detail::tokenizing
