#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "stagecraft/api/generation_config.hpp"
#include "stagecraft/api/language_model.hpp"
#include "stagecraft/api/reply_settings.hpp"
#include "stagecraft/text/chat_template.hpp"

/// Including this header makes `language_model::chat` callable. See docs/chat.md.
namespace stagecraft {

inline nlohmann::ordered_json message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

namespace detail {

/// What a checkpoint says about chatting.
class chat_setup {
 public:
  static constexpr int default_max_tokens = 2048;

  explicit chat_setup(const std::filesystem::path& folder)
      : layout(chat_template::from_folder(folder)), defaults(read_defaults(read_generation_config(folder))) {}

  const chat_template layout;
  const reply_settings defaults;

  static const chat_setup& of(const language_model& llm) {
    llm.require_text();
    model_text& text = *llm.text_;
    require(!text.folder.empty(), "this model was not loaded from a folder, so it has no chat template");
    const std::scoped_lock lock(text.mutex);
    if (!text.chat) text.chat = std::make_shared<chat_setup>(text.folder);
    return *text.chat;
  }

  static generation reply(language_model& llm, const nlohmann::ordered_json& messages,
                          const reply_settings& settings, const chat_options& options);

 private:
  /// As in transformers, the filters count only with `do_sample`, and `top_k` is then 50 unless it is given.
  static reply_settings read_defaults(const config& file) {
    reply_settings read;
    if (file.has("repetition_penalty")) read.repetition_penalty = file.get<float>("repetition_penalty");
    if (file.has("do_sample")) read.temperature = 0.0F;
    if (file.get("do_sample", false)) {
      read.temperature = file.get("temperature", 1.0F);
      read.top_k = file.get("top_k", 50);
      read.top_p = file.get("top_p", 1.0F);
      read.min_p = file.get("min_p", 0.0F);
    }
    tokenizing::naming_file(file.origin(), [&] {
      check_sampling(sampling_of(read.over({})));
      check_sampling(penalties_of(read.over({})));
    });
    return read;
  }
};

}  // namespace detail

/// The model's chat template. It is read from the model's folder on first use, as are the defaults below.
inline const chat_template& chat_template_of(const language_model& llm) {
  return detail::chat_setup::of(llm).layout;
}

/// The sampling settings of the model's `generation_config.json`.
inline const reply_settings& sampling_defaults_of(const language_model& llm) {
  return detail::chat_setup::of(llm).defaults;
}

/// A limit of `wanted`, for a reply that was given none. Rotary scaling that depends on length goes by the
/// limit, so this keeps a short chat short of it, unless that would leave the reply too little room.
inline int default_reply_tokens(const model_info& info, std::size_t prompt_tokens, int wanted) {
  constexpr int least_room = 512;
  const std::int64_t room = info.special_length - static_cast<std::int64_t>(prompt_tokens);
  return room >= least_room && room < wanted ? static_cast<int>(room) : wanted;
}

/// What `chat` asks of the engine for a prompt of some length: `settings`, over the model's defaults.
inline generate_options reply_options(const language_model& llm, const reply_settings& settings = {},
                                      std::size_t prompt_tokens = 0) {
  return settings.over(sampling_defaults_of(llm).over(
      {.max_tokens =
           default_reply_tokens(llm.info(), prompt_tokens, detail::chat_setup::default_max_tokens)}));
}

/// The ids that `chat` continues. `messages` is an array, or one message.
inline std::vector<token_id> chat_prompt(const language_model& llm, const nlohmann::ordered_json& messages,
                                         const chat_options& options = {}) {
  // Compilers differ on whether braces around one message make an array.
  if (messages.is_object()) return chat_prompt(llm, nlohmann::ordered_json::array({messages}), options);
  return chat_template_of(llm).encode(llm.vocabulary(), messages, options);
}

inline generation detail::chat_setup::reply(language_model& llm, const nlohmann::ordered_json& messages,
                                            const reply_settings& settings, const chat_options& options) {
  const std::vector<token_id> prompt = chat_prompt(llm, messages, options);
  return llm.generate(prompt, reply_options(llm, settings, prompt.size()));
}

}  // namespace stagecraft
