#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/tensor_names.hpp"
#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/core/weight.hpp"

namespace stagecraft {

/// Reads the weights that a plan asked for, in pieces and on several threads, so that loading needs only a
/// few small buffers.
class weight_loader {
 public:
  static constexpr std::size_t piece_bytes = std::size_t{4} << 20U;

  weight_loader(const tensor_source& source, tensor_names names) : source_(source), names_(names) {}

  /// How many of `threads` are worth using.
  static int threads_for(std::uint64_t bytes, int threads) {
    return static_cast<int>(std::clamp<std::uint64_t>(bytes / piece_bytes, 1, std::min(threads, 8)));
  }

  /// Throws, naming the tensor, if it is missing.
  [[nodiscard]] element_type stored_type(const std::string& name) const {
    return source_.info(names_.find(source_, name)).type;
  }

  /// Throws, naming the tensor, if one is missing or has another shape. Reads no data.
  void check(const weight_request& request) const {
    for (const weight_part& part : request.parts) {
      const std::vector<std::int64_t> expected = request.stored_shape(part);
      const std::string name = names_.find(source_, part.name);
      const std::vector<std::int64_t> shape = source_.info(name).shape;
      require(shape == expected, "tensor {} has shape [{}]; the config implies [{}]", name,
              fmt::join(shape, ", "), fmt::join(expected, ", "));
    }
  }

  /// Each thread calls `make_sink()`, and then for each piece reads into `sink.buffer()`, which holds
  /// `piece_bytes`, and calls `sink.store(piece)`. A piece has up to `usual_bytes`, unless one row has more.
  void load(const std::vector<std::pair<weight_request, weight_view>>& wanted, int threads,
            const observer& events, const auto& make_sink, std::size_t usual_bytes = piece_bytes) const {
    std::vector<job> jobs;
    for (const auto& [request, target] : wanted) cut(request, target, usual_bytes, jobs);
    std::uint64_t total_bytes = 0;
    for (const job& next : jobs) total_bytes += next.bytes;

    std::atomic<std::size_t> next_job = 0;
    std::atomic<std::uint64_t> done_bytes = 0;
    const auto work = [&](const observer& listener) {
      try {
        auto sink = make_sink();
        for (std::size_t i = next_job++; i < jobs.size(); i = next_job++) {
          source_.read(jobs[i].name, jobs[i].offset, {sink.buffer(), jobs[i].bytes});
          sink.store(jobs[i].piece);
          if (const std::uint64_t done = done_bytes += jobs[i].bytes; done < total_bytes)
            listener.report({"weights", done, total_bytes});
        }
      } catch (...) {
        next_job = jobs.size();
        throw;
      }
    };
    std::vector<std::future<void>> helpers;
    for (int i = 1; i < threads_for(total_bytes, threads); ++i)
      helpers.push_back(std::async(std::launch::async, work, observer{}));
    work(events);
    for (auto& helper : helpers) helper.get();
    events.report({"weights", total_bytes, total_bytes});
  }

 private:
  struct job {
    std::string name;
    std::uint64_t offset;
    std::size_t bytes;
    weight_piece piece;
  };

  void cut(const weight_request& request, const weight_view& target, std::size_t usual_bytes,
           std::vector<job>& jobs) const {
    int first_row = 0;
    for (const weight_part& part : request.parts) {
      const std::string name = names_.find(source_, part.name);
      const element_type type = source_.info(name).type;
      const int lines = request.transposed ? request.columns : part.rows;
      const int line_length = request.transposed ? part.rows : request.columns;
      const std::size_t line_bytes = line_length * size_of(type);
      require(line_bytes <= piece_bytes, "tensor {} has rows of {} bytes; the limit is {}", name, line_bytes,
              piece_bytes);
      const int piece_lines = std::max(1, static_cast<int>(usual_bytes / line_bytes));
      for (int line = 0; line < lines; line += piece_lines) {
        const int count = std::min(piece_lines, lines - line);
        jobs.push_back({name,
                        line * line_bytes,
                        count * line_bytes,
                        {target, first_row + (request.transposed ? 0 : line), request.transposed ? line : 0,
                         count, line_length, request.transposed, type}});
      }
      first_row += part.rows;
    }
  }

  const tensor_source& source_;
  tensor_names names_;
};

}  // namespace stagecraft
