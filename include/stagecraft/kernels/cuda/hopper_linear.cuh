#pragma once

#include <concepts>
#include <cstdint>

#include "stagecraft/kernels/cuda/box_output.cuh"
#include "stagecraft/kernels/cuda/chunk_reader.cuh"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/linear_block.cuh"

/// A linear for many tokens on wgmma. Two warps keep a ring of chunks full through the copy engine, and one
/// or two warp groups multiply them, each for 64 rows of the weight. They add in the order of `linear_few`.
namespace stagecraft::cuda_kernels {

struct linear_maps {
  CUtensorMap codes;  ///< A row is a tile of 16, and a box one chunk of each of a block's tiles.
  CUtensorMap records;
  CUtensorMap inputs;
  CUtensorMap residual;
  CUtensorMap output;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// The blocks of a split have each summed one slice. Each owns some of the tokens, and adds all the blocks'
/// sums for those to the first of its `totals`, in order.
template <int Split, int Tokens>
__device__ void exchange_slices(const linear_block<Tokens, false>& block, int round,
                                const float (&sums)[Tokens / 8][4], float (&totals)[Tokens / 8][4]) {
  constexpr int owned = ceil_div(Tokens / 8, Split);  // Groups of eight tokens.
  constexpr int warp_vectors = Split * owned * warp_size;
  const bool owns = block.rank() * owned < Tokens / 8;
  float4* const inbox =  // [warp][block][group][lane]
      reinterpret_cast<float4*>(block.inbox()) + (thread_index() / warp_size * warp_vectors) + lane_index();
  if (round > 0) block.added().wait((round - 1) & 1);
  if (thread_index() == 0) block.received().arrive_expecting(owns ? block.tiling.inbox_bytes : 0);
#pragma unroll
  for (int group = 0; group < Tokens / 8; ++group) {
    cluster::send(group / owned, inbox + (block.rank() * owned * warp_size), group % owned * warp_size,
                  sums[group], block.received());
  }
  block.received().wait(round & 1);
#pragma unroll
  for (int i = 0; i < Split * owned; ++i) {
    const float4 part = inbox[i * warp_size];
    float (&total)[4] = totals[i % owned];
    total[0] += part.x;
    total[1] += part.y;
    total[2] += part.z;
    total[3] += part.w;
  }
  if ((round + 1) * Split == gpu_layout::slices) return;
  __syncwarp();
  cluster::arrive(cluster::address_in(lane_index() % Split, block.added().address()), lane_index() < Split);
}

template <class T, class Formats, int Tokens, bool Runs, class Tail>
__device__ void multiply_tiles(const linear_block<Tokens, Runs>& block, const chunk_access& access, int warp,
                               const linear_call<Tail>& call) {
  const int group = warp / warp_group::warps;
  chunk_reader<T, Formats, Tokens, Runs> reader(block, access, warp);
  int phase = 0;
  block.each_tile([&](const auto& place) {
    float totals[Tokens / 8][4] = {};
    float sums[Tokens / 8][4];
    chunk_operands weights;
    [[maybe_unused]] int round = 0;
    wait_for_inputs();
    if constexpr (in_fp8<Formats>)
      prefetch_near(fp8_rows{call.input, block.tiling.tokens}.scales() +
                    min(place.tokens.first + (lane_index() * 4), block.tiling.tokens - 1));
    reader.open(weights);
    // With FP8 inputs, each slice is scaled or, if whole rows share a scale, only their total.
    [[maybe_unused]] const bool scales_slices = access.record_step > 0;
    [[maybe_unused]] float2 scales{};
    block.each_slice([&](int first, int end, bool more) {
      if constexpr (in_fp8<Formats>) scales = reader.scales();
      reader.multiply(sums, weights, end - first, more);
      if constexpr (in_fp8<Formats>) {
        if (scales_slices) scale_by_row(sums, scales);
      }
      if constexpr (linear_block<Tokens, Runs>::may_split) {
        if (block.split() == 2) return exchange_slices<2>(block, round++, sums, totals);
        if (block.split() == 4) return exchange_slices<4>(block, round++, sums, totals);
        if (block.split() == 8) return exchange_slices<8>(block, round++, sums, totals);
      }
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
    });
    const tile_site site = block.site_of(place, group);
    if (site.count <= 0) return;
    if constexpr (in_fp8<Formats>) {
      if (!scales_slices) scale_by_row(totals, scales);
      scale_by_token(totals, {call.input, block.tiling.tokens}, site.first_token);
    }
    if (Runs || !std::same_as<Tail, epilogue<>> || block.tiling.tail == tail_kind::other)
      return store_tile<T>(call, totals, site);
    block.staging_ready(group).wait(phase);
    phase ^= 1;
    box_output<T, Tokens, Tail>(call, block.tiling, site).stage(totals);
    if (is_elected()) block.staged(group).arrive();
  });
}

/// One warp fills each group's staging memory with its residual, and later sends the result from there.
template <int Tokens>
__device__ void move_boxes(const linear_block<Tokens, false>& block, const linear_maps& maps,
                           bool has_residual) {
  const linear_tiling& tiling = block.tiling;
  prefetch_map(maps.output);
  if (has_residual) prefetch_map(maps.residual);
  int phase = 0;
  block.each_tile([&](const auto& place) {
    if (block.site_of(place, 0).count <= 0) return;
    wait_for_inputs();
#pragma unroll 1
    for (int group = 0; group < tiling.groups; ++group) {
      if (is_elected())
        fetch_residual(has_residual ? &maps.residual : nullptr, tiling, block.site_of(place, group),
                       block.staging_ready(group));
    }
#pragma unroll 1
    for (int group = 0; group < tiling.groups; ++group) {
      const tile_site site = block.site_of(place, group);
      block.staged(group).wait(phase);
      if (is_elected()) send_result(maps.output, tiling, site);
    }
    phase ^= 1;
    finish_box_stores();
  });
}

#endif

/// A narrow kernel is bounded to 128 registers, so that two blocks of one group can share a processor. That
/// leaves none for a user's tail beside coded weights.
template <class Formats, int Tokens, class Tail>
inline constexpr int hopper_linear_bound =
    tile_choice::is_narrow(Tokens) && (is_plain<Formats> || std::same_as<Tail, epilogue<>>) ? 512 : 384;

/// Empty, and so without static shared memory, unless it is compiled for sm_90a.
template <class T, class Formats, int Tokens, class Tail, bool Runs>
__global__ __launch_bounds__((hopper_linear_bound<Formats, Tokens, Tail>), 1) void hopper_linear_kernel(
    [[maybe_unused]] const __grid_constant__ linear_maps maps,
    [[maybe_unused]] const __grid_constant__ linear_call<Tail> call,
    [[maybe_unused]] const __grid_constant__ linear_tiling tiling,
    [[maybe_unused]] const __grid_constant__ chunk_access access) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ typename linear_block<Tokens, Runs>::barrier_words words;
  const linear_block<Tokens, Runs> block(tiling, words);
  const int warp = warp_index();
  if (warp >= block.warps()) {
    if constexpr (!tile_choice::is_narrow(Tokens)) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == block.warps()) block.template fetch_weights<!is_plain<Formats>>(maps.codes, maps.records);
    if (warp == block.warps() + 1) block.fetch_inputs(maps.inputs);
    if constexpr (!Runs) {
      if (warp == block.warps() + 2 && tiling.tail != tail_kind::other)
        move_boxes(block, maps, call.tail.residual.width > 0);
    }
  } else {
    if constexpr (!tile_choice::is_narrow(Tokens)) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_tiles<T, Formats>(block, access, warp, call);
  }
#endif
}

template <class T, class Tail, bool Runs, class Formats>
auto hopper_linear_for(Formats /*formats*/, int /*format*/, int width) {
  if (width == 32) return &hopper_linear_kernel<T, Formats, 32, Tail, Runs>;
  return width == 64 ? &hopper_linear_kernel<T, Formats, 64, Tail, Runs>
                     : &hopper_linear_kernel<T, Formats, 128, Tail, Runs>;
}

/// A branch among formats costs up to a fifth of the speed, so only experts, to compile faster, have one.
template <class T, class Tail, bool Runs, class First, class Second, class... Rest>
  requires(!Runs)
auto hopper_linear_for(format_list<First, Second, Rest...> /*formats*/, int format, int width) {
  if constexpr (can_hold<T, First>) {
    if (format == 0) return hopper_linear_for<T, Tail, Runs>(format_list<First>{}, 0, width);
  }
  return hopper_linear_for<T, Tail, Runs>(format_list<Second, Rest...>{}, format - 1, width);
}

/// Whether the kernel was built for this GPU.
template <class T, class Tail>
bool has_hopper_linear(launcher& queue) {
  return queue.attributes_of(hopper_linear_for<T, Tail, false>(plain_weights{}, 0, 128)).sharedSizeBytes > 0;
}

template <class Tail>
linear_maps map_linear(const linear_call<Tail>& call, const linear_tiling& tiling) {
  using namespace gpu_layout;
  const chunk_form& form = tiling.form;
  const auto map_part = [&](int first, int end, int box_bytes) {
    return map_boxes({static_cast<const std::byte*>(call.weight.data) + first, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                      ceil_div(call.weight.rows, tile_rows), (end - first) / 8, form.tile_bytes,
                      tiling.groups * warp_group::warps, box_bytes / 8, CU_TENSOR_MAP_SWIZZLE_NONE});
  };
  linear_maps maps{
      map_part(0, form.first_record, tiling.code_bytes),
      form.record_bytes > 0 ? map_part(form.first_record, form.tile_bytes, form.record_bytes) : CUtensorMap{},
      map_boxes({call.input.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, tiling.tokens, call.input.width,
                 std::int64_t{call.input.width} * 2, tiling.width / (tiling.pairs ? 2 : 1), chunk_columns,
                 CU_TENSOR_MAP_SWIZZLE_128B}),
      {},
      {}};
  if (tiling.tail != tail_kind::other) {
    maps.output = map_output(call.output, tiling);
    if (call.tail.residual.width > 0) maps.residual = map_output(call.tail.residual, tiling);
  }
  return maps;
}

template <class T, class Formats = plain_weights, bool Runs = false, class Tail>
void launch_hopper_linear(const linear_call<Tail>& call, const linear_tiling& tiling, launcher& queue) {
  const chunk_access access(Formats{}, call.weight);
  require(tile_choice::is_narrow(tiling.width) || tiling.stages >= 3,
          "linear: a wide tile needs three stages, not {}", tiling.stages);
  queue.launch(
      hopper_linear_for<T, Tail, Runs>(Formats{}, access.format, tiling.width),
      {dim3(tiling.blocks), (tiling.groups + 1) * warp_group::threads, tiling.shared_bytes(), tiling.cluster},
      map_linear(call, tiling), call, tiling, access);
}

}  // namespace stagecraft::cuda_kernels
