#include <cstdlib>

namespace {

/// Makes property tests repeatable. To explore, set RC_PARAMS, as in RC_PARAMS="seed=7 max_success=10000".
[[maybe_unused]] const int seeded = ::setenv("RC_PARAMS", "seed=1", /*replace=*/0);

}  // namespace
