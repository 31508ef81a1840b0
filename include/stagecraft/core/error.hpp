#pragma once

#include <stdexcept>

namespace stagecraft {

/// What the library throws. The message names the cause.
class error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace stagecraft
