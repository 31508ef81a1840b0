#pragma once

#include <cub/block/block_scan.cuh>

#include "stagecraft/kernels/cuda/thread.cuh"

/// The attributes of a kernel whose blocks form teams. A lone block gets as many registers as it likes.
#if __CUDA_ARCH__ >= 900
#define STAGECRAFT_TEAM_BOUNDS(TUNING) \
  __cluster_dims__(TUNING::blocks, 1, 1) __launch_bounds__(TUNING::threads, TUNING::resident)
#else
#define STAGECRAFT_TEAM_BOUNDS(TUNING) __launch_bounds__(TUNING::threads, 1)
#endif

namespace stagecraft::cuda_kernels {

/// The threads that share one piece of work: a cluster of `Blocks` blocks, or, before Hopper, the first of
/// them alone. All its threads must call each member that is not static.
template <int Blocks, int Threads, int Bins>
class team {
 public:
#if __CUDA_ARCH__ >= 900
  static constexpr int blocks = Blocks;
#else
  static constexpr int blocks = 1;
#endif
  static constexpr int threads = blocks * Threads;
  static constexpr int warps = threads / warp_size;
  static constexpr int bins = Bins;
  static constexpr int bins_each = Bins / Threads;
  using wide = unsigned long long;
  using scan = cub::BlockScan<float, Threads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct alignas(sizeof(unsigned) * bins_each) bin_run {
    unsigned counts[bins_each];
  };

  /// In shared memory. Exchanges alternate between two copies, so that each needs one barrier.
  struct storage {
    uint4 partials[2][Threads / warp_size];
    bin_run histograms[2][Threads];
    typename scan::TempStorage scanning;
  };

  struct running_sums {
    float through[bins_each];  ///< Up to and with each of the thread's own bins.
    float total;
  };

  /// Which piece of work, in a grid of `Blocks` blocks for each.
  __device__ static int index() { return static_cast<int>(blockIdx.x / Blocks); }
  /// Such a block must return at once.
  __device__ static bool is_spare() { return blockIdx.x % Blocks >= blocks; }
  __device__ static int member() {
    return (static_cast<int>(blockIdx.x % blocks) * Threads) + thread_index();
  }

  __device__ explicit team(storage& shared) : shared_(shared) {}
  team(const team&) = delete;
  team& operator=(const team&) = delete;
  /// Keeps the block's shared memory until no other reads it.
  __device__ ~team() { synchronise(); }

  /// The largest of each component.
  __device__ uint3 largest(uint3 value) {
    return reduce(value, [](uint3 own) {
      return uint3{__reduce_max_sync(all_lanes, own.x), __reduce_max_sync(all_lanes, own.y),
                   __reduce_max_sync(all_lanes, own.z)};
    });
  }

  __device__ wide largest(wide value) {
    return reduce(value, [](wide own) {
      const unsigned high = __reduce_max_sync(all_lanes, static_cast<unsigned>(own >> 32U));
      return (wide{high} << 32U) |
             __reduce_max_sync(all_lanes, own >> 32U == high ? static_cast<unsigned>(own) : 0U);
    });
  }

  __device__ wide sum(wide value) {
    return reduce(value, [](wide own) {
#pragma unroll
      for (int distance = warp_size / 2; distance > 0; distance /= 2)
        own += __shfl_xor_sync(all_lanes, own, distance);
      return own;
    });
  }

  /// Calls `fill(count)`, which calls `count(bin)` for each item, and sums `weight(bin)` over the team's
  /// items.
  __device__ running_sums accumulate(auto fill, auto weight) {
    bin_run* own = shared_.histograms[histograms_++ % 2];
    own[thread_index()] = {};
    __syncthreads();
    fill([counts = reinterpret_cast<unsigned*>(own)](unsigned bin) { atomicAdd(counts + bin, 1); });
    synchronise();
    bin_run merged{};
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      const bin_run run = *in_block(own + thread_index(), block);
#pragma unroll
      for (int i = 0; i < bins_each; ++i) merged.counts[i] += run.counts[i];
    }
    running_sums sums{};
#pragma unroll
    for (int i = 0; i < bins_each; ++i)
      sums.through[i] = static_cast<float>(merged.counts[i]) * weight(own_bin(i));
    scan(shared_.scanning).InclusiveSum(sums.through, sums.through, sums.total);
    return sums;
  }

  /// The number of bins for which `holds(sum through it, bin)`.
  __device__ int count_bins(const running_sums& sums, auto holds) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < bins_each; ++i) count += __syncthreads_count(holds(sums.through[i], own_bin(i)));
    return count;
  }

 private:
  static constexpr int block_warps = Threads / warp_size;

  __device__ static int own_bin(int i) { return (thread_index() * bins_each) + i; }

  /// Afterwards each block can read what the others wrote to their own shared memory. A barrier that ordered
  /// global memory too would cost a fence over the whole GPU.
  __device__ static void synchronise() {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;"
        "barrier.cluster.arrive.relaxed;"
        "barrier.cluster.wait;" ::
            : "memory");
#else
    __syncthreads();
#endif
  }

  template <class T>
  __device__ static const T* in_block(T* own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
    return static_cast<const T*>(__cluster_map_shared_rank(own, block));
#else
    return own;
#endif
  }

  /// `across_warp` gives every lane the result for its warp, to which a zero adds nothing.
  template <class T>
  __device__ T reduce(T value, auto across_warp) {
    uint4* partials = shared_.partials[reductions_++ % 2];
    value = across_warp(value);
    if (lane_index() == 0) *reinterpret_cast<T*>(partials + (thread_index() / warp_size)) = value;
    synchronise();
    constexpr int rounds = ceil_div(warps, warp_size);
    T gathered[rounds];
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int warp = (round * warp_size) + lane_index();
      gathered[round] =
          warp < warps
              ? *reinterpret_cast<const T*>(in_block(partials + (warp % block_warps), warp / block_warps))
              : T{};
    }
    value = T{};
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const T result = across_warp(gathered[round]);
      if (lane_index() == round) value = result;
    }
    return across_warp(value);
  }

  storage& shared_;
  unsigned reductions_ = 0;
  unsigned histograms_ = 0;
};

}  // namespace stagecraft::cuda_kernels
