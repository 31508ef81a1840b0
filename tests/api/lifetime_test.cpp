#include <gtest/gtest.h>
#include <malloc.h>

#include <cstddef>
#include <filesystem>
#include <future>
#include <iterator>
#include <string>
#include <vector>

#include "stagecraft/dispatch/host.hpp"
#include "support/backends.hpp"

namespace lifetime_test {

using namespace stagecraft;
using namespace stagecraft::test;

/// What the process holds.
struct holdings {
  static std::ptrdiff_t entries_of(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  std::size_t heap_bytes = mallinfo2().uordblks + mallinfo2().hblkhd;
  std::size_t mapped_bytes = 1024 * detail::number_in("/proc/self/status", "VmData:").value();
  std::ptrdiff_t descriptors = entries_of("/proc/self/fd");
};

TEST(Lifetime, FiftyRoundsOfTwoModelsAtOnceLeaveNothingBehind) {
  load_options options = options_for("cpu");
  options.threads = 2;
  options.cache_tokens = 1 << 16;
  const auto text_of = [&](const char* family) {
    return load_folder(fixture_folder(family), options).generate("a cat", {.max_tokens = 2}).token_ids;
  };
  const std::vector<token_id> of_llama = text_of("llama");
  const std::vector<token_id> of_gpt2 = text_of("gpt2");
  const std::size_t block_bytes = measure_folder(fixture_folder("gpt2"), options).memory.block_bytes();
  const auto run_both = [&] {
    auto other = std::async(std::launch::async, text_of, "gpt2");
    EXPECT_EQ(text_of("llama"), of_llama);
    EXPECT_EQ(other.get(), of_gpt2);
  };
  // The C library keeps stacks and heaps for threads to come.
  for (int round = 0; round < 3; ++round) run_both();
  const holdings before;
  constexpr int rounds = 50;
  for (int round = 0; round < rounds; ++round) run_both();
  const holdings after;
  // The heap's count includes the small blocks that it caches for each thread.
  EXPECT_LT(after.heap_bytes, before.heap_bytes + (rounds * 1024));
  EXPECT_LT(after.mapped_bytes, before.mapped_bytes + (rounds * block_bytes / 10));
  EXPECT_EQ(after.descriptors, before.descriptors);
}

}  // namespace lifetime_test
