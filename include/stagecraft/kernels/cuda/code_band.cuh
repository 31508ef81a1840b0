#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "stagecraft/kernels/cuda/unpack.cuh"

/// Kernels that turn a band of a weight into chunks, as `unpack_chunk` reads them. A block is one warp.
namespace stagecraft::cuda_kernels {

/// A band on the device, with the room for its codes.
struct device_band {
  weight_band band;
  const void* values;
  coded_rows codes;
  chunk_access access;

  [[nodiscard]] __device__ float value(std::int64_t index) const {
    if (band.type == element_type::f32) return static_cast<const float*>(values)[index];
    if (band.type == element_type::f16) return static_cast<const __half*>(values)[index];
    return static_cast<const __nv_bfloat16*>(values)[index];
  }
};

/// The grid is [rows][groups].
template <class Format>
__global__ __launch_bounds__(warp_size) void quantize_kernel(const __grid_constant__ device_band from) {
  const coded_rows row = from.codes.part(static_cast<int>(blockIdx.x), 1);
  const auto group = static_cast<int>(blockIdx.y);
  const int first = (group * row.group) + lane_index();
  const int end = min((group + 1) * row.group, row.columns);
  const std::int64_t start = std::int64_t{blockIdx.x} * row.columns;
  float low = 0;
  float high = 0;
  for (int column = first; column < end; column += warp_size) {
    low = fminf(low, from.value(start + column));
    high = fmaxf(high, from.value(start + column));
  }
  for (int distance = 1; distance < warp_size; distance *= 2) {
    low = fminf(low, __shfl_xor_sync(all_lanes, low, distance));
    high = fmaxf(high, __shfl_xor_sync(all_lanes, high, distance));
  }
  const group_fit<Format> fit(low, high);
  for (int column = first; column < end; column += warp_size)
    row.codes[column] = fit.code_of(from.value(start + column));
  if (lane_index() > 0) return;
  row.scales[group] = fit.scale;
  row.zeros[group] = fit.zero;
}

/// The chunk of a block in a grid of [tiles][chunks].
class band_chunk {
 public:
  __device__ explicit band_chunk(const device_band& from)
      : from_(from), each_(gpu_layout::tile_rows / from.band.halves()) {}

  /// The band's row that a row of the chunk is, or -1.
  [[nodiscard]] __device__ int row_of(int row) const {
    const int within = (static_cast<int>(blockIdx.x) * each_) + (row % each_);
    return within < from_.band.count ? (row / each_ * from_.band.count) + within : -1;
  }
  [[nodiscard]] __device__ static int column_of(int column) {
    return (static_cast<int>(blockIdx.y) * gpu_layout::chunk_columns) + column;
  }

  /// Where the band has one of the two values of a register, or -1.
  [[nodiscard]] __device__ int index_of(const operand_site& site, int half) const {
    const int row = row_of(site.row());
    const int column = column_of(site.column() + half);
    return row < 0 || column >= from_.codes.columns ? -1 : (row * from_.codes.columns) + column;
  }

  [[nodiscard]] __device__ std::int64_t tile() const { return (from_.band.first_row / each_) + blockIdx.x; }
  [[nodiscard]] __device__ std::byte* codes() const { return const_cast<std::byte*>(stored().codes); }
  [[nodiscard]] __device__ std::byte* record() const { return const_cast<std::byte*>(stored().record); }

 private:
  [[nodiscard]] __device__ stored_chunk stored() const {
    return from_.access.find(from_.band.target.data, tile(), static_cast<int>(blockIdx.y));
  }

  const device_band& from_;
  int each_;
};

template <int Words>
__device__ void store_words(const std::uint32_t (&words)[Words], void* chunk) {
#pragma unroll
  for (int i = 0; i < Words; i += 4)
    static_cast<uint4*>(chunk)[(i / 4 * warp_size) + lane_index()] = {words[i], words[i + 1], words[i + 2],
                                                                      words[i + 3]};
}

template <class T, class Format>
__global__ __launch_bounds__(warp_size) void arrange_kernel(const __grid_constant__ device_band from) {
  using decoder = chunk_decoder<T, Format>;
  const band_chunk chunk(from);
  std::uint32_t words[Format::bits] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const operand_site site{i / 2};
    const int index = chunk.index_of(site, i % 2);
    if (index >= 0)
      words[decoder::word_of(site)] |= std::uint32_t{from.codes.codes[index]}
                                       << (decoder::shift_of(site) + (i % 2 * 16));
  }
  store_words(words, chunk.codes());
  if (from.access.record_step == 0 && blockIdx.y > 0) return;

  const int half = lane_index() / gpu_layout::tile_rows;
  const int own = lane_index() % gpu_layout::tile_rows;
  const int row = chunk.row_of(own);
  const int column = band_chunk::column_of(half * weight_coding::group_multiple);
  if (row < 0 || column >= from.codes.columns || (half == 1 && from.access.half_step == 0)) return;
  const int group = (row * from.codes.groups()) + (column / from.codes.group);
  T* const planes =
      reinterpret_cast<T*>(chunk.record() + (half * from.access.half_step)) + (own % 8 * 2) + (own / 8);
  const float scale = from.codes.scales[group];
  planes[0] = decoder::stored_scale(scale, own / 8);
  if (from.access.has_second)
    planes[gpu_layout::tile_rows] = decoder::stored_second(scale, from.codes.zeros[group], own / 8);
}

/// The start of the window that holds the most values.
__device__ inline std::uint32_t best_window(const int (&counts)[packed_chunk::sizes]) {
  int best = 0;
  for (int base = lane_index(); base + packed_chunk::window <= packed_chunk::sizes; base += warp_size) {
    int inside = 0;
    for (int i = 0; i < packed_chunk::window; ++i) inside += counts[base + i];
    best = max(best, (inside * packed_chunk::sizes) + base);
  }
  return __reduce_max_sync(all_lanes, best) % packed_chunk::sizes;
}

template <class T>
__global__ __launch_bounds__(warp_size) void pack_losslessly_kernel(
    const __grid_constant__ device_band from) {
  using decoder = chunk_decoder<T, packed_format>;
  __shared__ int counts[packed_chunk::sizes];
  __shared__ int escapes;
  const band_chunk chunk(from);
  for (int i = lane_index(); i < packed_chunk::sizes; i += warp_size) counts[i] = 0;
  if (lane_index() == 0) escapes = 0;
  __syncwarp();
  int values[32];  // -1 for padding.
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int index = values[i] = chunk.index_of({i / 2}, i % 2);
    if (index < 0) continue;
    values[i] = from.band.type == element_type::bf16 ? static_cast<const std::uint16_t*>(from.values)[index]
                                                     : pack<T>(from.value(index), 0);
    atomicAdd(&counts[packed_chunk::size_of(values[i])], 1);
  }
  __syncwarp();
  const std::uint32_t base = best_window(counts);

  auto* const record = reinterpret_cast<std::uint16_t*>(chunk.record());
  std::uint32_t words[packed_format::bits] = {};
  std::uint32_t spare[4] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (values[i] < 0) continue;
    const operand_site site{i / 2};
    const int word = decoder::word_of(site);
    const int shift = 8 * decoder::byte_of(site, i % 2);
    const std::uint32_t size = packed_chunk::size_of(values[i]);
    const std::uint32_t place = (size - base) % packed_chunk::window;
    const std::uint32_t flips = size ^ (base + place);
    words[word] |= (values[i] & 0xffU) << shift;
    words[decoder::low_words + (word / 2)] |=
        decoder::folded((((values[i] >> 8) & 0x80U) | place) << shift, word);
    spare[word / 2] |= decoder::folded(flips << shift, word);
    if (flips == 0) continue;
    if (const int before = atomicAdd(&escapes, 1); before < packed_chunk::most_escapes)
      record[1 + before] = decoder::entry(site, i % 2, flips);
  }
  store_words(words, chunk.codes());
  __syncwarp();
  if (lane_index() == 0) record[0] = (min(escapes, packed_chunk::most_escapes + 1) << 8) | base;
  if (escapes <= packed_chunk::most_escapes) return;
  const std::int64_t place = (chunk.tile() * gridDim.y) + blockIdx.y;
  if (lane_index() == 0) {
    record[1] = 0;
    reinterpret_cast<std::uint32_t*>(record)[1] = place;
  }
  store_words(spare, const_cast<std::byte*>(from.access.spare) + (place * packed_chunk::spare_bytes));
}

template <class T, class Format>
void launch_coding(const device_band& from, cudaStream_t stream) {
  const auto launch = [&](void (*kernel)(device_band), int rows, int columns) {
    const cudaLaunchConfig_t config{dim3(rows, columns), warp_size, 0, stream, nullptr, 0};
    check(cudaLaunchKernelEx(&config, kernel, from), "coding a weight");
  };
  const int tiles = ceil_div(from.band.count, gpu_layout::tile_rows / from.band.halves());
  const int chunks = gpu_layout::chunks_of(from.codes.columns);
  if constexpr (std::is_same_v<Format, packed_format>) {
    launch(&pack_losslessly_kernel<__nv_bfloat16>, tiles, chunks);
  } else {
    if (!from.band.target.coding.stored)
      launch(&quantize_kernel<Format>, from.codes.rows, from.codes.groups());
    launch(&arrange_kernel<T, Format>, tiles, chunks);
  }
}

template <class T, class... Formats>
auto coding_for(format_list<Formats...> /*formats*/, int index) {
  return std::array<void (*)(const device_band&, cudaStream_t), sizeof...(Formats)>{
      &launch_coding<T, Formats>...}
      .at(index);
}

/// Stores a band in its weight, which must start as zeros. `source` is on the device, with room for the
/// codes.
template <class Backend>
void code_band(const weight_band& band, void* source, element_type type, cudaStream_t stream) {
  const typename Backend::formats formats;
  const device_band from{band, source,
                         band.codes().placed_at(static_cast<std::byte*>(source) + band.value_bytes()),
                         chunk_access(formats, band.target)};
  for_type<Backend>(type, [&]<class T>(T) { return coding_for<T>(formats, from.access.format); })(from,
                                                                                                  stream);
}

}  // namespace stagecraft::cuda_kernels
