#!/usr/bin/env bash
# Usage: benchmarks/run.sh gpu|cpu [FILTER]
# Prints our figure beside the peer's and the hardware's limit, for each row whose name holds FILTER.
# The peers need a python3 with torch and transformers. Set STAGECRAFT_BIN to a folder with the built
# programs to skip the build. docs/cpu.md says how to give the CPU's part its peer.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -z ${STAGECRAFT_BIN:-} ]]; then
  source examples/setup.sh
  install_packages "${build_packages[@]}" "${test_packages[@]}"
  build benchmarks -DSTAGECRAFT_TESTS=ON
  export STAGECRAFT_BIN=$PWD/build/bin
fi
exec python3 benchmarks/report.py "$@"
