#!/usr/bin/env bash
# Usage: examples/quickstart.sh [PROMPT]
# Installs what the build needs, builds build/bin/stagecraft, downloads a small model and streams its text.
set -euo pipefail
cd "$(dirname "$0")/.."
source examples/setup.sh

install_packages "${build_packages[@]}"

options=(-DSTAGECRAFT_TESTS=OFF)
if [[ $(nvidia-smi --list-gpus 2>/dev/null) != GPU* ]]; then
  echo "Found no NVIDIA GPU; building for the CPU only." >&2
  options+=(-DSTAGECRAFT_CUDA=OFF)
else
  echo "Building only the llama and gpt2 families, to save minutes; tests/run.sh builds them all." >&2
  options+=("-DSTAGECRAFT_FAMILIES=llama;gpt2")
fi
build stagecraft_cli "${options[@]}"

# tokenize fetches only a model's small files, which shows whether it can be had.
model=HuggingFaceTB/SmolLM2-135M-Instruct
if ! build/bin/stagecraft tokenize --model $model <<<"test" >/dev/null; then
  echo "$model is not available; using openai-community/gpt2." >&2
  model=openai-community/gpt2
fi

set -x
build/bin/stagecraft generate --model $model --prompt "${1:-The three most important ideas in computing are}" \
  --max-tokens 64
