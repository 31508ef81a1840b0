#pragma once

#include <gmock/gmock.h>

#include "stagecraft/core/error.hpp"

namespace stagecraft::test {

/// Matches a callable that throws an `error` whose message holds every one of `texts`.
template <class... Texts>
auto fails_with(const Texts&... texts) {
  return testing::ThrowsMessage<error>(testing::AllOf(testing::HasSubstr(texts)...));
}

}  // namespace stagecraft::test
