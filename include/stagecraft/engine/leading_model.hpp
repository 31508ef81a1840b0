#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "stagecraft/engine/packed_batch.hpp"
#include "stagecraft/engine/rank_commands.hpp"
#include "stagecraft/parallel/communicator.hpp"
#include "stagecraft/parallel/rank_grid.hpp"

namespace stagecraft::detail {

/// The model that rank 0's engine sees. It checks each call, sends it to the other ranks, and makes it on its
/// own share. In a pipeline, the queued steps are the micro-batches, and the last stage sends their results.
class leading_model final : public model {
 public:
  /// `agreed` has limits that every rank can keep.
  leading_model(std::unique_ptr<communicator> ranks, const rank_grid& grid, std::unique_ptr<model> share,
                model_info agreed)
      : ranks_(std::move(ranks)), grid_(grid), share_(std::move(share)), info_(std::move(agreed)) {
    info_.stages = grid.stages;
    if (is_pipeline()) info_.queue_depth = grid.stages;
  }

  ~leading_model() override {
    try {
      tell(command(rank_command::stop));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the others know of the failure
    }
  }

  [[nodiscard]] const model_info& info() const override { return info_; }

  void submit(std::span<const chunk> chunks) override {
    require(queued_ < info_.queue_depth, "step: the queue is full; wait for a step first");
    newest_ = checker_.measure(chunks, info_);
    if (!is_pipeline()) checker_.follow(newest_.outputs);
    packet_writer call = command(rank_command::submit);
    put_chunks(call, chunks, info_);
    together([&] {
      tell(std::move(call));
      share_->submit(chunks);
      if (is_pipeline()) share_->wait();
    });
    ++queued_;
  }

  void draw(std::span<const std::uint32_t* const> masks) override {
    require(info_.feeds_back(), "this model takes no late masks");
    packet_writer call = command(rank_command::draw);
    call.put(masks.size());
    for (const std::uint32_t* mask : masks) put_mask(call, mask, info_.vocab_size);
    together([&] {
      tell(std::move(call));
      share_->draw(masks);
    });
  }

  std::vector<output_result> wait() override {
    require(queued_ > 0, "step: none is queued");
    --queued_;
    std::vector<output_result> results;
    together([&] {
      if (!is_pipeline()) tell(command(rank_command::wait));
      results = is_pipeline() ? take_report() : share_->wait();
    });
    return results;
  }

  [[nodiscard]] const token_logprob* top(int output) const override {
    return is_pipeline() ? top_.at(output).data() : share_->top(output);
  }

  std::vector<float> logits(int first, int count) override {
    require_outputs(first, count, newest_);
    std::vector<float> rows;
    together([&] {
      if (!is_pipeline()) return static_cast<void>(rows = share_->logits(first, count));
      ranks_->send(grid_.reporter(), topic::control,
                   command(rank_command::logits).put(first).put(count).take());
      rows = packet_reader(ranks_->receive(grid_.reporter(), topic::logits)).get_list<std::vector<float>>();
    });
    return rows;
  }

  void copy_page(int from, int to) override {
    require_page(from, info_);
    require_page(to, info_);
    together([&] {
      tell(command(rank_command::copy_page).put(from).put(to));
      share_->copy_page(from, to);
    });
  }

  std::vector<tapped_key> trace(const chunk& part, std::span<const tap> taps) override {
    require(taps.empty(), "keys cannot be tapped in a model that runs on several ranks");
    require(queued_ == 0, "trace: a step is queued");
    std::vector<tapped_key> keys{{"logits", "", -1, info_.vocab_size, {}}};
    for (const chunk& piece : traced_pieces(part, std::min(info_.limits.outputs, info_.limits.scored))) {
      submit({&piece, 1});
      wait();
      const std::vector<float> values = logits(0, piece.outputs);
      keys.front().values.insert(keys.front().values.end(), values.begin(), values.end());
    }
    return keys;
  }

 private:
  [[nodiscard]] bool is_pipeline() const { return grid_.stages > 1; }

  static packet_writer command(rank_command kind) { return packet_writer().put(kind); }
  void tell(packet_writer call) { ranks_->send(ranks_->others(), topic::control, call.take()); }

  /// Once the others have been told, an error leaves the ranks out of step, so it ends the job.
  void together(const auto& work) {
    ranks_->or_fail([&] {
      const communicator::working busy(*ranks_);
      work();
      ranks_->note_progress();  // An abandoned transfer may end without an error.
    });
  }

  std::vector<output_result> take_report() {
    packet_reader report(ranks_->receive(grid_.reporter(), topic::results));
    auto results = report.get_list<std::vector<output_result>>();
    top_.resize(results.size());
    for (std::vector<token_logprob>& list : top_) list = report.get_list<std::vector<token_logprob>>();
    return results;
  }

  std::unique_ptr<communicator> ranks_;  ///< First, since the share's transfers use it.
  rank_grid grid_;
  std::unique_ptr<model> share_;
  model_info info_;
  batch_packer checker_;
  batch_shape newest_;
  std::vector<std::vector<token_logprob>> top_;
  int queued_ = 0;
};

}  // namespace stagecraft::detail
