#pragma once

#include <cstdint>
#include <cstring>
#include <cub/block/block_scan.cuh>

#include "stagecraft/kernels/cuda/thread.cuh"

/// Makes each `BLOCKS` blocks of a kernel a cluster, on GPUs that have them.
#if __CUDA_ARCH__ >= 900
#define STAGECRAFT_TEAM_OF(BLOCKS) __cluster_dims__(BLOCKS, 1, 1)
#else
#define STAGECRAFT_TEAM_OF(BLOCKS)
#endif

namespace stagecraft::cuda_kernels {

/// The threads that share one piece of work: a cluster of `Blocks` blocks, or, before Hopper, the first of
/// them alone. All its threads must call each member that is not static, and all get the same result.
template <int Blocks, int Threads>
class team {
 public:
#if __CUDA_ARCH__ >= 900
  static constexpr int blocks = Blocks;
#else
  static constexpr int blocks = 1;
#endif
  static constexpr int threads = blocks * Threads;
  static constexpr int warps = threads / warp_size;
  static constexpr int bins = Threads;
  using weight = unsigned long long;
  using scan = cub::BlockScan<weight, Threads, cub::BLOCK_SCAN_WARP_SCANS>;

  /// In shared memory. Exchanges alternate between two copies, so that each needs one barrier.
  struct storage {
    uint4 partials[2][warps];
    uint2 histograms[2][bins];
    typename scan::TempStorage scanning;
  };

  /// Weights are added in 32-bit halves, since shared memory has no 64-bit atomic sum.
  struct histogram {
    uint2* counters;

    __device__ void add(int bin, weight amount) const {
      const auto low = static_cast<unsigned>(amount);
      const bool carries = atomicAdd(&counters[bin].x, low) > ~low;
      const unsigned high = static_cast<unsigned>(amount >> 32U) + (carries ? 1 : 0);
      if (high != 0) atomicAdd(&counters[bin].y, high);
    }
  };

  struct running_sum {
    weight through_bin;  ///< Of the bins up to the thread's index in its block.
    weight total;
  };

  /// Which piece of work, in a grid of `Blocks` blocks for each.
  __device__ static int index() { return static_cast<int>(blockIdx.x / Blocks); }
  /// Such a block must return at once.
  __device__ static bool is_spare() { return blockIdx.x % Blocks >= blocks; }
  __device__ static int member() { return (static_cast<int>(blockIdx.x % blocks) * Threads) + thread_index(); }

  /// Waits until the other blocks, and so their shared memory, exist.
  __device__ explicit team(storage& shared) : shared_(shared) { synchronise(); }

  /// `combine` must give one result in any order.
  template <class T>
  __device__ T reduce(T value, auto combine) {
    static_assert(sizeof(T) <= sizeof(uint4));
    uint4* partials = shared_.partials[reductions_++ % 2];
    value = warp_reduce(value, combine);
    if (lane_index() < blocks)
      *reinterpret_cast<T*>(in_block(partials + (member() / warp_size), lane_index())) = value;
    synchronise();
    constexpr int lanes = warps < warp_size ? warps : warp_size;
    const auto partial = [&](int first) {
      return *reinterpret_cast<const T*>(partials + first + (lane_index() % lanes));
    };
    value = partial(0);
#pragma unroll
    for (int first = lanes; first < warps; first += lanes) value = combine(value, partial(first));
    return warp_reduce<lanes>(value, combine);
  }

  __device__ weight sum(weight value) {
    return reduce(value, [](weight a, weight b) { return a + b; });
  }
  __device__ weight largest(weight value) {
    return reduce(value, [](weight a, weight b) { return a > b ? a : b; });
  }

  /// Calls `fill(histogram)`, which returns more weight for `common_bin`, and sums the team's bins. A
  /// reduction must follow before the kernel ends, since other blocks may still be reading this one's.
  __device__ running_sum accumulate(int common_bin, auto fill) {
    const histogram own{shared_.histograms[histograms_++ % 2]};
    own.counters[thread_index()] = {0, 0};
    __syncthreads();
    const weight common = warp_reduce(fill(own), [](weight a, weight b) { return a + b; });
    if (lane_index() == 0) own.add(common_bin, common);
    synchronise();
    weight in_bin = 0;
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      const uint2 halves = *in_block(own.counters + thread_index(), block);
      in_bin += (weight{halves.y} << 32U) | halves.x;
    }
    running_sum result{};
    scan(shared_.scanning).InclusiveSum(in_bin, result.through_bin, result.total);
    return result;
  }

  /// The first bin at which the sum reaches `wanted`, or `bins`.
  __device__ int bin_reaching(const running_sum& sums, weight wanted) const {
    return __syncthreads_count(static_cast<int>(sums.through_bin < wanted));
  }

  /// Whether the sum is exactly `wanted` at the end of some bin.
  __device__ bool lands_on(const running_sum& sums, weight wanted) const {
    return __syncthreads_or(static_cast<int>(sums.through_bin == wanted)) != 0;
  }

 private:
  __device__ static void synchronise() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
    __syncthreads();
#endif
  }

  template <class T>
  __device__ static T* in_block(T* own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
    return static_cast<T*>(__cluster_map_shared_rank(own, block));
#else
    return own;
#endif
  }

  template <int Lanes = warp_size, class T>
  __device__ static T warp_reduce(T value, auto combine) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
      std::uint32_t words[sizeof(T) / 4];
      memcpy(words, &value, sizeof(T));
#pragma unroll
      for (std::uint32_t& word : words) word = __shfl_xor_sync(all_lanes, word, distance);
      T other;
      memcpy(&other, words, sizeof(T));
      value = combine(value, other);
    }
    return value;
  }

  storage& shared_;
  unsigned reductions_ = 0;
  unsigned histograms_ = 0;
};

}  // namespace stagecraft::cuda_kernels
