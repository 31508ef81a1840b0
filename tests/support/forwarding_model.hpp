#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "stagecraft/engine/model.hpp"

namespace stagecraft::test {

/// Passes every call to another model. Override the calls that you want to watch.
class forwarding_model : public model {
 public:
  explicit forwarding_model(std::unique_ptr<model> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] const model_info& info() const override { return inner_->info(); }
  void submit(std::span<const chunk> chunks) override { inner_->submit(chunks); }
  void draw(std::span<const std::uint32_t* const> masks) override { inner_->draw(masks); }
  std::vector<output_result> wait() override { return inner_->wait(); }
  [[nodiscard]] const token_logprob* top(int output) const override { return inner_->top(output); }
  std::vector<float> logits(int first, int count) override { return inner_->logits(first, count); }
  void copy_page(int from, int to) override { inner_->copy_page(from, to); }
  std::vector<tapped_key> trace(const chunk& part, std::span<const tap> taps) override {
    return inner_->trace(part, taps);
  }

 private:
  std::unique_ptr<model> inner_;
};

}  // namespace stagecraft::test
