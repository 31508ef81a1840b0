#!/usr/bin/env bash
# Usage: tests/fuzz.sh [SECONDS [TARGET...]]     for example: tests/fuzz.sh 60 pickle
# Fuzzes each parser under the address and undefined-behaviour sanitizers, by default for ten minutes. The
# corpus, and any input that fails, stay in build-fuzz/.
set -euo pipefail
cd "$(dirname "$0")/.."
source examples/setup.sh

seconds=${1:-600}
targets=("${@:2}")
((${#targets[@]})) || targets=(safetensors quantized pickle template format)

install_packages "${build_packages[@]}" clang libclang-rt-dev python3
cmake -S . -B build-fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DSTAGECRAFT_FUZZ=ON -DSTAGECRAFT_CUDA=OFF \
  -DSTAGECRAFT_CLI=OFF >&2
for target in "${targets[@]}"; do
  cmake --build build-fuzz --target "fuzz_$target" >&2
  python3 tests/fuzz/write_seeds.py "$target" "build-fuzz/corpus/$target"
  "build-fuzz/bin/fuzz_$target" -max_total_time="$seconds" -max_len=8192 -timeout=60 -print_final_stats=1 \
    -artifact_prefix="build-fuzz/$target-" "build-fuzz/corpus/$target"
done
