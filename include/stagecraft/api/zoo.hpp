#pragma once

#include "stagecraft/api/family.hpp"
#include "stagecraft/models/aquila.hpp"
#include "stagecraft/models/baichuan.hpp"
#include "stagecraft/models/bloom.hpp"
#include "stagecraft/models/falcon.hpp"
#include "stagecraft/models/gemma2.hpp"
#include "stagecraft/models/gemma3.hpp"
#include "stagecraft/models/gemma3_text.hpp"
#include "stagecraft/models/gpt2.hpp"
#include "stagecraft/models/gpt_bigcode.hpp"
#include "stagecraft/models/gpt_neox.hpp"
#include "stagecraft/models/gptj.hpp"
#include "stagecraft/models/llama.hpp"
#include "stagecraft/models/mistral.hpp"
#include "stagecraft/models/mixtral.hpp"
#include "stagecraft/models/mpt.hpp"
#include "stagecraft/models/opt.hpp"
#include "stagecraft/models/phi3.hpp"
#include "stagecraft/models/qwen2.hpp"
#include "stagecraft/models/qwen3.hpp"
#include "stagecraft/models/qwen3_moe.hpp"
#include "stagecraft/models/smollm3.hpp"

namespace stagecraft {

/// Every family that ships.
using zoo =
    family_list<aquila, baichuan, bloom, falcon, gemma2, gemma3, gemma3_text, gpt2, gpt_bigcode, gpt_neox,
                gptj, llama, mistral, mixtral, mpt, opt, phi3, qwen2, qwen3, qwen3_moe, smollm3>;

}  // namespace stagecraft
