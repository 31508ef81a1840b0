#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/api/language_model.hpp"
#include "support/files.hpp"
#include "support/scripted_model.hpp"

namespace stagecraft::test {

inline constexpr const char* chat_markup =
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor "
    "%}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

/// A scripted model with a byte-level tokenizer and a chat template. Its logits are noise until `says`.
class talker {
 public:
  static constexpr token_id turn_start = 301;
  static constexpr token_id turn_end = 302;
  static constexpr int vocabulary = 305;  ///< The last two have no token.

  explicit talker(const engine_options& options = {}, int depth = 2, int context = 1024)
      : script(new scripted_model({256, 16, 64, 1024, 16}, depth, context, vocabulary)),
        llm(std::unique_ptr<model>(script), write_folder(folder), {turn_end}, options, folder.path()) {
    script->script = noise;
  }

  static std::vector<float> noise(std::span<const token_id> text) {
    std::uint64_t hash = 0;
    for (const token_id id : text) hash = (hash * 31) + id + 1;
    std::vector<float> logits(vocabulary);
    for (float& logit : logits) logit = static_cast<float>((hash = mix_bits(hash + 1)) % 100000) / 25000;
    return logits;
  }

  /// From now on the assistant's turn is `reply`. No request may be under way.
  void says(const std::string& reply) const {
    std::vector<token_id> ids = llm.encode("assistant\n");
    for (const token_id id : llm.encode(reply)) ids.push_back(id);
    script->script = [ids](std::span<const token_id> text) {
      const std::size_t made = std::find(text.rbegin(), text.rend(), turn_start) - text.rbegin();
      std::vector<float> logits(vocabulary);
      logits[made < ids.size() ? ids[made] : turn_end] = 100;
      return logits;
    };
  }

  temporary_folder folder;
  scripted_model* script;
  language_model llm;

 private:
  static tokenizer write_folder(const temporary_folder& into) {
    write_file(into / "tokenizer.json", read_file(fixture_folder("llama") / "tokenizer.json"));
    write_file(into / "tokenizer_config.json",
               R"({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})");
    write_file(into / "chat_template.jinja", chat_markup);
    return tokenizer::from_folder(into.path());
  }
};

}  // namespace stagecraft::test
