#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/float_conversion.hpp"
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
          read(jobs[i], sink.buffer());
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
    std::uint64_t first;  ///< In elements.
    std::size_t bytes;
    weight_piece piece;
    bool unit_length;
  };

  /// Lines of a tensor that stay together.
  struct run {
    int stored;
    int placed;
    int lines;
  };

  static std::vector<run> runs_of(const weight_request& request, const weight_part& part) {
    const auto [skipped, kv_heads, head_size, unit_length] = part.arrangement;
    require(!request.transposed || part.arrangement == row_arrangement{},
            "tensor {} is transposed, so its rows cannot be rearranged", part.name);
    if (kv_heads == 0) return {{skipped, 0, request.transposed ? request.columns : part.rows}};
    const int queries = (part.rows / kv_heads) - (2 * head_size);
    require(head_size > 0 && queries > 0 && part.rows % kv_heads == 0,
            "tensor {} has {} rows, which are not {} groups of heads of {}", part.name, part.rows, kv_heads,
            head_size);
    std::vector<run> runs(3 * static_cast<std::size_t>(kv_heads));
    for (int i = 0, stored = skipped; i < 3 * kv_heads; stored += runs[i++].lines) {
      const int lines = i % 3 == 0 ? queries : head_size;
      const int start = i % 3 == 0 ? 0 : kv_heads * (queries + (i % 3 == 2 ? head_size : 0));
      runs[i] = {stored, start + (i / 3 * lines), lines};
    }
    return runs;
  }

  void cut(const weight_request& request, const weight_view& target, std::size_t usual_bytes,
           std::vector<job>& jobs) const {
    int first_row = 0;
    for (const weight_part& part : request.parts) {
      const std::string name = names_.find(source_, part.name);
      const bool unit_length = part.arrangement.unit_length;
      const element_type type = unit_length ? element_type::f32 : source_.info(name).type;
      const int line_length = request.transposed ? part.rows : request.columns;
      const std::size_t line_bytes = line_length * size_of(type);
      require(line_bytes <= piece_bytes, "tensor {} has rows of {} bytes; the limit is {}", name, line_bytes,
              piece_bytes);
      const int piece_lines = std::max(1, static_cast<int>(usual_bytes / line_bytes));
      for (const auto [stored, placed, lines] : runs_of(request, part)) {
        for (int line = 0; line < lines; line += piece_lines) {
          const int count = std::min(piece_lines, lines - line);
          jobs.push_back({name,
                          static_cast<std::uint64_t>(stored + line) * line_length,
                          count * line_bytes,
                          {target, first_row + (request.transposed ? 0 : placed + line),
                           request.transposed ? line : 0, count, line_length, request.transposed, type},
                          unit_length});
        }
      }
      first_row += round_up(part.rows, request.part_multiple);
    }
  }

  void read(const job& next, std::byte* buffer) const {
    if (!next.unit_length)
      return source_.read(next.name, next.first * size_of(next.piece.type), {buffer, next.bytes});
    std::vector<float> values =
        detail::read_as_floats(source_, next.name, next.first, next.bytes / sizeof(float));
    const int width = next.piece.line_length;
    for (float* row = values.data(); row != values.data() + values.size(); row += width) {
      double squares = 0;
      for (int i = 0; i < width; ++i) squares += double{row[i]} * row[i];
      const auto length = static_cast<float>(std::max(std::sqrt(squares), 1e-12));  // As in PyTorch.
      for (int i = 0; i < width; ++i) row[i] /= length;
    }
    std::memcpy(buffer, values.data(), next.bytes);
  }

  const tensor_source& source_;
  tensor_names names_;
};

}  // namespace stagecraft
