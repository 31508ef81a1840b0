#pragma once

#include <unistd.h>

#include <array>
#include <cstdint>
#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#endif

namespace stagecraft {

/// What the `cpu` back end computes with, from the slowest to the fastest.
enum class instruction_set : std::uint8_t {
  portable,  ///< The compiler's own 128-bit vectors: NEON on Arm, SSE2 on x86.
  avx2,      ///< With FMA and F16C.
  avx512,    ///< With BF16 and VNNI.
  amx,
};

inline constexpr std::array instruction_sets{instruction_set::portable, instruction_set::avx2,
                                             instruction_set::avx512, instruction_set::amx};

constexpr std::string_view name_of(instruction_set set) {
  constexpr std::array names{"portable", "avx2", "avx512", "amx"};
  return names.at(static_cast<std::size_t>(set));
}

/// Whether this processor and its system can run `set`. Asking about AMX also asks Linux to let the process
/// use it.
inline bool can_run(instruction_set set) {
  if (set == instruction_set::portable) return true;
#ifdef __x86_64__
  // The compilers' own check does not know every feature in every version.
  const auto cpuid = [](unsigned leaf) {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(leaf, 0, words.data(), &words[1], &words[2], &words[3]);
    return words;
  };
  if (set == instruction_set::avx2)
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (cpuid(1)[2] & bit_F16C) != 0;
  if (set == instruction_set::avx512) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
  }
  constexpr unsigned tiles = (1U << 24U) | (1U << 22U) | (1U << 25U);  // With BF16 and INT8.
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  return can_run(instruction_set::avx512) && (cpuid(7)[3] & tiles) == tiles &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

inline instruction_set best_instruction_set() {
  auto set = instruction_sets.rbegin();
  while (!can_run(*set)) ++set;
  return *set;
}

/// Of one core; 0 or less if the system does not say.
inline int second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return static_cast<int>(sysconf(_SC_LEVEL2_CACHE_SIZE));
#else
  return 0;
#endif
}

}  // namespace stagecraft
