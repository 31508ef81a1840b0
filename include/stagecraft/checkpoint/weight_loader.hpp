#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/tensor_names.hpp"
#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/checkpoint/weight_rows.hpp"
#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/core/weight.hpp"

namespace stagecraft {

/// Reads the weights that a plan asked for, in pieces and on several threads, so that loading needs only a
/// few small buffers.
class weight_loader {
 public:
  static constexpr std::size_t piece_bytes = std::size_t{4} << 20U;
  /// The most columns of 16-bit values whose least band fits in a piece, with its codes.
  static constexpr int widest_coded_row = 40960;
  static constexpr int widest_coded_f32_row = 24576;

  weight_loader(const tensor_source& source, tensor_names names) : source_(source), names_(names) {}

  /// How many of `threads` are worth using.
  static int threads_for(std::uint64_t bytes, int threads) {
    return static_cast<int>(std::clamp<std::uint64_t>(bytes / piece_bytes, 1, std::min(threads, 8)));
  }

  /// Throws, naming the tensor, if one is missing or has another shape. Reads no data.
  void check(const weight_request& request) const {
    for (const weight_part& part : request.parts) {
      std::vector<std::int64_t> expected = request.stored_shape(part);
      if (request.transposed != detail::is_stored_transposed(source_, names_, request))
        std::ranges::reverse(expected);
      const std::string name = names_.find(source_, part.name);
      const std::vector<std::int64_t> shape = source_.info(name).shape;
      require(shape == expected, "tensor {} has shape [{}]; the config implies [{}]", name,
              fmt::join(shape, ", "), fmt::join(expected, ", "));
    }
  }

  /// Each thread calls `make_sink()`, and then for each piece reads into `sink.buffer()`, which holds
  /// `piece_bytes`, and calls `sink.store(piece)`. A piece has up to `usual_bytes`, unless one row has more.
  /// A coded weight comes as `weight_band`s instead.
  void load(const std::vector<std::pair<weight_request, weight_view>>& wanted, int threads,
            const observer& events, const auto& make_sink, std::size_t usual_bytes = piece_bytes) const {
    std::vector<job> jobs;
    std::deque<detail::weight_rows> all_rows;
    for (const auto& [request, target] : wanted) {
      const detail::weight_rows& rows = all_rows.emplace_back(source_, names_, request);
      if (target.coding.format != nullptr) {
        cut_bands(rows, target, usual_bytes, jobs);
      } else {
        cut_pieces(rows, target, rows.transposed(), usual_bytes, jobs);
      }
    }
    std::uint64_t total_bytes = 0;
    for (const job& next : jobs) total_bytes += next.bytes;

    std::atomic<std::size_t> next_job = 0;
    std::atomic<std::uint64_t> done_bytes = 0;
    const auto work = [&](const observer& listener) {
      try {
        auto sink = make_sink();
        for (std::size_t i = next_job++; i < jobs.size(); i = next_job++) {
          run(jobs[i], sink);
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
  /// A piece of one run, or a band.
  struct job {
    const detail::weight_rows* rows;
    std::size_t bytes;
    const detail::row_run* run = nullptr;
    int first_line = 0;
    weight_piece piece = {};
    weight_band band = {};
  };

  static void cut_pieces(const detail::weight_rows& rows, const weight_view& target, bool transposed,
                         std::size_t usual_bytes, std::vector<job>& jobs) {
    for (const detail::row_run& run : rows.runs()) {
      const int line_length = rows.line_length(run);
      const std::size_t line_bytes = line_length * size_of(run.type);
      require(line_bytes <= piece_bytes, "tensor {} has rows of {} bytes; the limit is {}", run.name,
              line_bytes, piece_bytes);
      const int piece_lines = std::max(1, static_cast<int>(usual_bytes / line_bytes));
      const int lines = transposed ? target.columns : run.rows;
      for (int line = 0; line < lines; line += piece_lines) {
        const int count = std::min(piece_lines, lines - line);
        jobs.push_back({&rows,
                        count * line_bytes,
                        &run,
                        line,
                        {target, run.placed + (transposed ? 0 : line), transposed ? line : 0, count,
                         line_length, transposed, run.type}});
      }
    }
  }

  static void cut_bands(const detail::weight_rows& rows, const weight_view& target, std::size_t usual_bytes,
                        std::vector<job>& jobs) {
    weight_band band{target, 0, 0, rows.common_type()};
    band.count = weight_band::row_multiple / band.halves();
    const std::size_t least_bytes = band.value_bytes() + band.codes().bytes();
    require(least_bytes <= piece_bytes, "tensor {} has rows of {} {} values, too many to code", rows.name(),
            target.columns, name_of(band.type));
    const int step = band.count * std::max(1, static_cast<int>(usual_bytes / least_bytes));
    for (const int end = target.rows / band.halves(); band.first_row < end; band.first_row += step) {
      band.count = std::min(step, end - band.first_row);
      jobs.push_back({.rows = &rows, .bytes = band.bytes(), .band = band});
    }
  }

  static void read_band(const detail::weight_rows& rows, const weight_band& band, std::byte* to) {
    for (int own = 0; own < band.rows(); own += band.count) {
      if (band.target.coding.stored) {
        rows.read_codes(band.row_of(own), band.codes().placed_at(to).part(own, band.count));
      } else {
        rows.read_values(band.row_of(own), band.count, band.type,
                         to + (size_of(band.type) * own * band.target.columns));
      }
    }
  }

  static void run(const job& next, auto& sink) {
    if (next.run == nullptr) {
      read_band(*next.rows, next.band, sink.buffer());
      return sink.store(next.band);
    }
    next.rows->read_lines(*next.run, next.first_line, next.piece.lines, sink.buffer());
    sink.store(next.piece);
  }

  const tensor_source& source_;
  tensor_names names_;
};

}  // namespace stagecraft
