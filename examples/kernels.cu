// Attention and sampling on a program's own buffers and stream, with no model. Five tokens are rotated,
// cached and attended within a window; then each one's output serves as the logits of 128 tokens.
#include <cuda_runtime.h>
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include <cmath>
#include <exception>
#include <iostream>
#include <vector>

#include "stagecraft/kernels/cuda/attention.cuh"
#include "stagecraft/kernels/cuda/sampler.cuh"

using namespace stagecraft;
template <class T>
using on_gpu = thrust::device_vector<T>;

int main() try {
  constexpr int tokens = 5;
  const head_shape shape{.heads = 2, .kv_heads = 1, .head_size = 64};
  const batch_limits limits{.sequences = 1, .pages = 1, .page_tokens = 16};

  std::vector<__half> numbers(tokens * shape.qkv_width());
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = 3 * std::sin(static_cast<float>(i * i));
  on_gpu<__half> qkv(numbers);
  on_gpu<__half> attended(tokens * shape.query_width());
  on_gpu<__half> keys(limits.page_tokens * shape.kv_width());
  on_gpu<__half> values(keys.size());
  on_gpu<float> partials(gpu_layout::attention_partials(shape, limits));
  on_gpu<unsigned> counters(gpu_layout::attention_counters(shape, limits));
  const rotation_table table(shape.head_size, 10000);
  const on_gpu<float> frequencies(table.frequencies());

  // One sequence, in page 0.
  const on_gpu<int> positions{0, 1, 2, 3, 4};
  const on_gpu<int> first_token{0, tokens};
  const on_gpu<int> zeros(tokens);
  batch_view batch{{.tokens = tokens, .sequences = 1, .longest_chunk = tokens, .longest_context = tokens}};
  batch.positions = positions.data().get();
  batch.first_token = first_token.data().get();
  batch.sequence_of = batch.first_page = batch.pages = zeros.data().get();

  const on_gpu<sampling_request> requests(tokens, {{.temperature = 0.7F, .seed = 1, .top_k = 5}, 0});
  on_gpu<token_id> drawn(tokens);
  const auto stream = cuda_kernels::make_stream();

  cuda_kernels::launcher queue(stream.get());
  const tensor input{qkv.data().get(), shape.qkv_width(), element_type::f16};
  const tensor output{attended.data().get(), shape.query_width(), element_type::f16};
  const kv_cache_view cache{keys.data().get(), values.data().get(), shape.kv_heads, shape.head_size,
                            limits.page_tokens};
  cuda_kernels::transform_heads<__half>(
      {input, shape, {.rotary = table.view(frequencies.data().get())}, cache, input}, batch, queue);
  cuda_kernels::attend<__half, 64>(
      attention_call<sliding_window>{input, shape, cache, output, sliding_window(3), 0, partials.data().get(),
                                     counters.data().get()},
      batch, queue);
  cuda_kernels::sample_tokens(sampling_call<__half>{.logits = {attended.data().get(), tokens, output.width},
                                                    .requests = requests.data().get(),
                                                    .tokens = drawn.data().get()},
                              stream.get());

  cuda_kernels::check(cudaStreamSynchronize(stream.get()), "running");
  for (const token_id token : thrust::host_vector<token_id>(drawn)) std::cout << token << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
