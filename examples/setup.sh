# Sourced from the repository's root by the scripts that build it.

build_packages=(
  ca-certificates cmake g++ ninja-build pkg-config
  libboost-dev libcli11-dev libcurl4-openssl-dev libeigen3-dev libfmt-dev libpcre2-dev libprotozero-dev
  libssl-dev libutf8proc-dev nlohmann-json3-dev
)
test_packages=(clang git libdlpack-dev libgmock-dev libgtest-dev libopenmpi-dev librapidcheck-dev openmpi-bin)

# Usage: install_packages PACKAGE...
# Installs those that are missing. Without apt it only names them.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt here; make sure that you have the equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}" >&2
  # One unreachable source fails the update, though the others may hold all that is needed.
  "${as_root[@]}" apt-get update --quiet >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install --quiet --yes --no-install-recommends "${missing[@]}" >&2
}

# Usage: build TARGET [CMAKE_OPTION...]
# Builds in build/. Whether to use CUDA, and which families to build, is decided afresh on every call.
build() {
  local target=$1 jobs memory_jobs
  shift
  # A compiler process may take 4 GiB.
  jobs=$(nproc)
  memory_jobs=$(awk '/^MemTotal:/ { print int($2 / 4e6) }' /proc/meminfo)
  if ((jobs > memory_jobs)); then jobs=$((memory_jobs > 1 ? memory_jobs : 1)); fi
  cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -USTAGECRAFT_CUDA -USTAGECRAFT_FAMILIES "$@" >&2
  cmake --build build --target "$target" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$jobs}" >&2
}
