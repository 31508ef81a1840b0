#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "stagecraft/engine/model_drafter.hpp"
#include "stagecraft/engine/packed_batch.hpp"
#include "stagecraft/kernels/native/sampler.hpp"

namespace stagecraft::test {

inline constexpr int scripted_vocabulary = 11;

/// Logits that depend on every token of a text. A text that starts with token 10 three times gets NaN.
inline std::vector<float> scripted_logits(std::span<const token_id> text) {
  std::uint64_t hash = 0;
  for (const token_id id : text) hash = (hash * 31) + id + 1;
  std::vector<float> logits(scripted_vocabulary);
  for (float& logit : logits) logit = static_cast<float>((hash = mix_bits(hash + 1)) % 100000) / 25000;
  if (text.size() > 2 && text[0] == 10 && text[1] == 10 && text[2] == 10) logits[0] = NAN;
  return logits;
}

/// Keeps token ids where a model keeps keys, so a wrong page, position or fed-back token changes its output.
class scripted_model : public model {
 public:
  scripted_model(const batch_limits& limits, int depth, int context = 0, int vocabulary = scripted_vocabulary)
      : info_{.family = "",
              .backend = "",
              .vocab_size = vocabulary,
              .max_context = context > 0 ? context : limits.pages * limits.page_tokens,
              .limits = limits,
              .queue_depth = depth},
        cache_(static_cast<std::size_t>(limits.pages) * limits.page_tokens),
        block_(batch_packer::most_bytes(limits, vocabulary)),
        sampled_(limits.outputs) {}

  /// Comes before each step, and may throw.
  std::function<void(std::span<const chunk>)> on_submit;
  std::function<std::vector<float>(std::span<const token_id>)> script = scripted_logits;

  [[nodiscard]] const model_info& info() const override { return info_; }
  void set_special_length(int length) { info_.special_length = length; }
  [[nodiscard]] token_id cached(int page, int position) const {
    return cache_.at((page * info_.limits.page_tokens) + (position % info_.limits.page_tokens));
  }

  void submit(std::span<const chunk> chunks) override {
    require(std::ssize(queue_) < info_.queue_depth, "too many steps");
    require(batch_.late_masks == 0, "the step before has no masks");
    if (on_submit) on_submit(chunks);
    const batch_shape shape = packer_.measure(chunks, info_);
    packer_.pack(chunks, shape, info_, block_.data(), block_.data());
    step& results = queue_.emplace_back(shape.outputs);
    batch_view& batch = batch_ = batch_packer::view(shape, block_.data());
    batch.history = cache_.data();
    batch.page_tokens = info_.limits.page_tokens;
    batch.sampled = sampled_.data();
    batch.results = results.drawn.data();
    batch.top = results.top.data();
    for (int token = 0; token < batch.tokens; ++token)
      cache_[batch_packer::cells(shape, block_.data())[token]] = batch.id(token);
    logits_.clear();
    for (int output = 0; output < batch.outputs; ++output) {
      std::vector<token_id> text(batch.positions[batch.requests[output].token] + 1);
      for (int position = 0; position < std::ssize(text); ++position)
        text[position] = batch.past_token(output, position);
      const std::vector<float> row = script(text);
      logits_.insert(logits_.end(), row.begin(), row.end());
    }
    if (batch.late_masks == 0) sample();
  }

  void draw(std::span<const std::uint32_t* const> masks) override {
    require(queue_.size() == 1, "an older step is queued");
    batch_packer::pack_masks(masks, batch_, info_, block_.data());
    batch_.late_masks = 0;
    sample();
  }

  std::vector<output_result> wait() override {
    require(queue_.size() > 1 || batch_.late_masks == 0, "the step has no masks");
    waited_ = std::move(queue_.at(0));
    queue_.pop_front();
    return waited_.drawn;
  }

  [[nodiscard]] const token_logprob* top(int output) const override {
    return &waited_.top.at(std::ptrdiff_t{output} * most_top_logprobs);
  }

  std::vector<float> logits(int first, int count) override {
    const auto row = [&](std::ptrdiff_t index) { return logits_.begin() + (index * info_.vocab_size); };
    return {row(first), row(first + count)};
  }

  void copy_page(int from, int to) override {
    const std::ptrdiff_t size = info_.limits.page_tokens;
    std::copy_n(cache_.begin() + (from * size), size, cache_.begin() + (to * size));
  }

  std::vector<tapped_key> trace(const chunk& part, std::span<const tap> /*taps*/) override {
    require(queue_.empty(), "a step is queued");
    submit({&part, 1});
    wait();
    return {{"logits", "", -1, info_.vocab_size, logits_}};
  }

 private:
  struct step {
    explicit step(std::size_t outputs) : drawn(outputs), top(outputs * most_top_logprobs) {}

    std::vector<output_result> drawn;
    std::vector<token_logprob> top;
  };

  void sample() {
    for (int output = 0; output < batch_.outputs; ++output) {
      native_kernels::sample_output({{logits_.data(), info_.vocab_size}}, batch_, output,
                                    [](auto logits) { return native_kernels::logit_row{logits}; });
    }
  }

  model_info info_;
  batch_view batch_;
  std::vector<token_id> cache_;
  std::vector<std::byte> block_;
  std::vector<token_id> sampled_;
  std::vector<float> logits_;
  batch_packer packer_;
  std::deque<step> queue_;
  step waited_{0};
};

/// A scripted model as a draft model that costs nothing.
inline drafter_maker scripted_drafts(const batch_limits& limits,
                                     const decltype(scripted_model::script)& script = scripted_logits) {
  return [=](const model_info& /*target*/, const token_speller& /*spell*/) {
    auto small = std::make_unique<scripted_model>(limits, 1);
    small->script = script;
    return std::make_unique<model_drafter>(std::move(small), 0);
  };
}

}  // namespace stagecraft::test
