#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <istream>
#include <string>
#include <string_view>

#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/require.hpp"

/// Results go to stdout; progress and warnings to stderr.
namespace cli {

inline void print(std::string_view text) {
  stagecraft::require(static_cast<bool>(std::cout << text << std::flush), "cannot write to stdout");
}

inline void write_file(const std::filesystem::path& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  stagecraft::require(static_cast<bool>(file << text << std::flush), "cannot write {}", path.string());
}

inline constexpr std::size_t max_input_bytes = std::size_t{1} << 30U;

/// Some editors start a file with one.
inline void drop_byte_order_mark(std::string& text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
}

/// All of a stream, without a byte-order mark.
inline std::string read_all(std::istream& input, std::string_view name) {
  std::string text;
  for (std::string piece(1U << 16U, '\0'); input;) {
    input.read(piece.data(), std::ssize(piece));
    text.append(piece, 0, input.gcount());
    stagecraft::require(text.size() <= max_input_bytes, "{} is larger than the limit of {} bytes", name,
                        max_input_bytes);
  }
  stagecraft::require(input.eof(), "cannot read {}", name);
  drop_byte_order_mark(text);
  return text;
}

/// Shows work that lasts: as a bar on a terminal, else as a line every few seconds.
class progress_bar {
 public:
  void operator()(const stagecraft::progress& state) {
    draw(state.label, state.done_bytes, state.total_bytes, 1000000, " MB");
  }

  /// Counts are shown in multiples of `scale`. A `total` of 0 is unknown.
  void draw(std::string_view label, std::uint64_t count, std::uint64_t total, std::uint64_t scale = 1,
            std::string_view unit = "") {
    const auto now = std::chrono::steady_clock::now();
    if (label != label_) {
      label_ = label;
      next_draw_ = now + std::chrono::milliseconds(300);
    }
    const bool done = count == total && total > 0;
    if (done ? !drawn_ : now < next_draw_) return;
    next_draw_ = now + std::chrono::milliseconds(terminal_ ? 100 : 5000);
    drawn_ = !done;
    constexpr std::size_t width = 30;
    const std::size_t filled = total == 0 ? 0 : std::min(width, count * width / total);
    std::cerr << fmt::format("{} [{:<{}}] {} / {}{}{}", label_, std::string(filled, '#'), width,
                             count / scale, total / scale, unit, terminal_ && !done ? '\r' : '\n');
  }

 private:
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  std::string label_;
  std::chrono::steady_clock::time_point next_draw_;
  bool drawn_ = false;
};

inline stagecraft::observer terminal_observer() {
  return {[](std::string_view warning) { std::cerr << "warning: " << warning << '\n'; }, progress_bar()};
}

}  // namespace cli
