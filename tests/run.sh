#!/usr/bin/env bash
# Usage: tests/run.sh [CTEST_OPTION...]     for example: tests/run.sh -R '^graph\.'
# Installs what the build needs, builds everything in build/ and runs the tests. Those that need a GPU or
# nvcc are listed at the end as skipped when there is none.
set -euo pipefail
cd "$(dirname "$0")/.."
source examples/setup.sh

install_packages "${build_packages[@]}" "${test_packages[@]}"
build all -DSTAGECRAFT_TESTS=ON
ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error "$@"
