#!/usr/bin/env bash
# Usage: tests/sanitize.sh gpu|host
# gpu:  runs GPU tests under each of compute-sanitizer's tools, after tests/run.sh has built them. Set
#       STAGECRAFT_BIN if the programs are not in build/bin.
# host: builds the engine's tests, with their soak, and runs them under the address and thread sanitizers.
set -euo pipefail
cd "$(dirname "$0")/.."
bin=${STAGECRAFT_BIN:-build/bin}

if [[ ${1:-gpu} == host ]]; then
  cmake --build build --target sanitized_engine_address sanitized_engine_thread
  "$bin/sanitized_engine_address" --gtest_brief=1
  # An exception's count of owners is in libstdc++, where the sanitizer cannot see it order the last release.
  echo 'race:std::__exception_ptr::exception_ptr::_M_release' >build/thread_suppressions.txt
  TSAN_OPTIONS=suppressions=build/thread_suppressions.txt exec setarch --addr-no-randomize "$bin/sanitized_engine_thread" --gtest_brief=1
fi

# Usage: check TOOL COMMAND...
check() {
  local output status=0
  output=$(compute-sanitizer --error-exitcode 1 --tool "$@" 2>&1) || status=$?
  if ((status)); then head -n 40 <<<"$output"; fi
  echo "$1: $(tail -n 1 <<<"$output")"
  return "$status"
}

jobs=()
models=("$bin/test_models" --gtest_filter='*Prefill*llama_bf*:*Scores*gpt2_float16:*Decode*qwen3_bf*:*Decode*qwen3_moe_bf*')
check memcheck "${models[@]}" &
jobs+=($!)
check synccheck --num-cuda-barriers 512 "${models[@]}" &
jobs+=($!)
check memcheck "$bin/test_kernels" --gtest_filter='GpuAttention.*:*GpuLinear*:*GpuExperts*:-*Segments*:*Past32*' &
jobs+=($!)
check memcheck "$bin/test_api" --gtest_filter='*Requests.[BT]*float16:*ACachedPrefix*float16' &
jobs+=($!)
check memcheck "$bin/test_kernels" --gtest_filter='*GpuFormats*/packed:*GpuFormats*/int4_zeros_96:GpuFp8Inputs.*:GpuOrder.*' &
jobs+=($!)
# racecheck is too slow for more than a few steps.
check racecheck "$bin/test_kernels" --gtest_filter='GpuAttention.Small:*GpuExperts*/100x2of8' &
jobs+=($!)
for model in llama qwen3 gpt2 "llama --quantize int4 --fp8-cache" "qwen3 --pack-weights on"; do
  read -r -a model_flags <<<"tests/fixtures/$model"
  generate=("$bin/stagecraft" generate --backend cuda --model "${model_flags[@]}" --max-tokens 3
    --temperature 1 --top-p 0.9 --prompt "the cat sat on the mat today")
  check racecheck "${generate[@]}" &
  jobs+=($!)
  # initcheck does not see what the GEMM stores through the copy engine, so these steps are too small for it.
  # It would also report the unused rows of an FP8 cache, which attention reads on purpose.
  if [[ $model == *--fp8-cache ]]; then continue; fi
  check initcheck "${generate[@]}" --max-batch-tokens 8 &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
