#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "stagecraft/engine/rank_commands.hpp"
#include "stagecraft/parallel/communicator.hpp"
#include "stagecraft/parallel/rank_grid.hpp"

namespace stagecraft::detail {

/// A rank other than 0, which has no engine. It makes on its share of the model the calls that rank 0 sends.
class following_rank {
 public:
  following_rank(model& share, communicator& ranks, const rank_grid& grid)
      : share_(share), ranks_(ranks), grid_(grid) {}

  /// Until rank 0 destroys its model.
  void serve() {
    for (bool more = true; more;) {
      packet_reader call(ranks_.receive(0, topic::control));
      const communicator::working busy(ranks_);
      more = obey(call);
    }
  }

 private:
  bool obey(packet_reader& call) {
    received_lists lists(call);
    switch (call.get<rank_command>()) {
      case rank_command::submit:
        submit(lists.chunks());
        break;
      case rank_command::draw: {
        std::vector<const std::uint32_t*> masks(call.get<std::size_t>());
        for (const std::uint32_t*& mask : masks) mask = lists.mask();
        share_.draw(masks);
        break;
      }
      case rank_command::wait:
        share_.wait();
        break;
      case rank_command::logits: {
        const int first = call.get<int>();
        ranks_.send(0, topic::logits, packet_writer().put_list(share_.logits(first, call.get<int>())).take());
        break;
      }
      case rank_command::copy_page: {
        const int from = call.get<int>();
        share_.copy_page(from, call.get<int>());
        break;
      }
      case rank_command::stop:
        return false;
    }
    return true;
  }

  /// A pipeline's stage finishes each micro-batch before it takes the next.
  void submit(std::span<const chunk> chunks) {
    share_.submit(chunks);
    if (grid_.stages == 1) return;
    const std::vector<output_result> results = share_.wait();
    if (grid_.rank != grid_.reporter()) return;
    const bool lists = std::ranges::any_of(
        chunks, [](const chunk& part) { return part.logprobs > 0 || part.target_logprobs > 0; });
    packet_writer report;
    report.put_list(results);
    for (int output = 0; output < std::ssize(results); ++output)
      report.put_list(std::span(share_.top(output), lists ? most_top_logprobs : 0));
    ranks_.send(0, topic::results, report.take());
  }

  model& share_;
  communicator& ranks_;
  rank_grid grid_;
};

}  // namespace stagecraft::detail
