#pragma once

#include "stagecraft/api/family.hpp"
#include "stagecraft/models/gpt2.hpp"
#include "stagecraft/models/llama.hpp"
#include "stagecraft/models/qwen3.hpp"

namespace stagecraft {

/// Every family that ships.
using zoo = family_list<llama, qwen3, gpt2>;

}  // namespace stagecraft
