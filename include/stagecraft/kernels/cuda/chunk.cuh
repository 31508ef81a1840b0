#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/thread.cuh"

/// A chunk of 16 x 64 weights: where it is stored, and which of its values a lane holds.
namespace stagecraft::cuda_kernels {

/// A lane's part of a chunk: for each 16 columns, the first operand of a product.
using chunk_operands = uint4[4];

/// A kernel is compiled for plain weights, or for a list of formats among which it branches.
using plain_weights = format_list<>;
struct plain_format {};

template <class Formats>
inline constexpr bool is_plain = std::is_same_v<Formats, plain_weights>;

struct stored_chunk {
  const std::byte* codes;
  const std::byte* record;
};

/// What a kernel needs to know of a weight's chunks.
struct chunk_access : gpu_layout::chunk_form {
  int format = 0;                    ///< Its place in the kernel's list.
  const std::byte* spare = nullptr;  ///< Of `packed_format`.

  template <class Formats>
  chunk_access(Formats /*formats*/, const weight_view& weight) : chunk_form(weight) {
    if (weight.coding.format == nullptr) return;
    const auto is_own = [&](const weight_format* built) { return built->name == weight.coding.format->name; };
    format = static_cast<int>(std::ranges::find_if(Formats::all, is_own) - Formats::all.begin());
    require(format < static_cast<int>(Formats::all.size()), "cuda: this kernel was not built for {} weights",
            weight.coding.format->name);
    spare = static_cast<const std::byte*>(weight.data) + bytes_of(weight.rows);
  }

  template <class Formats>
  [[nodiscard]] __device__ int code_bytes_in() const {
    return is_plain<Formats> ? gpu_layout::chunk_bytes : code_bytes;
  }

  [[nodiscard]] __device__ stored_chunk find(const void* weight, std::int64_t tile, int chunk) const {
    const std::byte* const start = static_cast<const std::byte*>(weight) + (tile * tile_bytes);
    return {start + (chunk * code_bytes), start + first_record + (chunk * record_step)};
  }
};

/// Register `index` of a lane's 16. It holds two neighbouring columns of one row.
struct operand_site {
  int index;

  [[nodiscard]] __device__ std::uint32_t& in(uint4* all) const {
    uint4& step = all[index / 4];
    return index % 4 < 2 ? (index % 2 == 0 ? step.x : step.y) : (index % 2 == 0 ? step.z : step.w);
  }
  [[nodiscard]] __device__ int row() const { return (lane_index() / 4) + (index % 2 * 8); }
  [[nodiscard]] __device__ int column() const { return (index / 2 * 8) + (lane_index() % 4 * 2); }
};

/// Codes lie as [vector][lane] of 16 bytes.
template <int Words>
__device__ void load_words(const std::byte* codes, std::uint32_t* words) {
#pragma unroll
  for (int i = 0; i < Words; i += 4) {
    const uint4 vector = reinterpret_cast<const uint4*>(codes)[(i / 4 * warp_size) + lane_index()];
    words[i] = vector.x;
    words[i + 1] = vector.y;
    words[i + 2] = vector.z;
    words[i + 3] = vector.w;
  }
}

/// A lane's share of a chunk of any format, on its way to being operands. It is one type, so that a kernel
/// can share its products among formats: ptxas gives each wgmma in the code registers of its own.
using chunk_words = std::uint32_t[16];

}  // namespace stagecraft::cuda_kernels
