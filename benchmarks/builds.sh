#!/usr/bin/env bash
# Usage: benchmarks/builds.sh cpu|cuda [budgets|specialised|activation]
# Times the builds that users make, and a user's activation. It needs build/bin/stagecraft.
set -euo pipefail
backend=$1 part=${2:-all}
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

compiler=(g++)
if [[ $backend == cuda ]]; then compiler=(nvcc -x cu "-gencode=arch=compute_90a,code=sm_90a"); fi
read -ra flags <<<"-std=c++20 -O2 -DNDEBUG $(pkg-config --cflags eigen3)"
compiler+=("${flags[@]}" "-I$root/include" "-I$root/examples")

# Usage: timed LABEL COMMAND...
timed() {
  python3 -c '
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[2:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{sys.argv[1]}: {time.monotonic() - start:.0f} s; {used.ru_utime + used.ru_stime:.0f} s of one core;",
      f"{used.ru_maxrss / 2**20:.1f} GiB")' "$@"
}

if [[ $part == all || $part == budgets ]]; then
  timed "load<llama>" "${compiler[@]}" -c "$root/tests/package/text.cpp"
  if [[ $backend == cpu ]]; then
    timed "bare load" "${compiler[@]}" -c "$root/examples/generate.cpp"
    timed "only the graph" "${compiler[@]}" -c "$root/examples/operation_list.cpp"
  fi
fi
if [[ $part == all || $part == specialised ]]; then
  "$root/build/bin/stagecraft" specialize --shape llama-3.2-1b --backend "$backend" --out fixed >/dev/null
  timed "specialised llama-3.2-1b" sh -c 'cmake -S fixed -B fixed/build -G Ninja && cmake --build fixed/build -j 2'
  du --apparent-size --block-size=KiB fixed/build/generate
fi
if [[ $part == all || $part == activation ]]; then
  "${compiler[@]}" "$root/benchmarks/own_activation.cpp" -o own_activation -lfmt -lpcre2-8 -lutf8proc
  for shape in smollm2-135m llama-3.2-1b; do ./own_activation $shape; done
fi
