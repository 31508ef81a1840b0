#!/usr/bin/env bash
# Usage: try.sh archive|git|specialised BUILD_FOLDER HAS_CUDA
set -euo pipefail
way=$1 build=$2 has_cuda=$3
root=$(realpath "$(dirname "$0")/../..")
model=$root/tests/fixtures/llama
prompt="Once upon a time"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

expected=$("$build/bin/stagecraft" generate --model "$model" --backend cpu --prompt "$prompt" --max-tokens 12)
[[ -n $expected ]]

expect_text() {
  diff <(echo "$expected") <("$@")
}

build_project() {
  cmake -S project -B project/build -G Ninja "$@"
  cmake --build project/build --parallel 1
}

case $way in
  archive)
    cpack --config "$build/CPackConfig.cmake" -B .
    tar -xf stagecraft-*.tar.gz --one-top-level=prefix --strip-components=1
    expect_text prefix/bin/stagecraft generate --model "$model" --backend cpu --prompt "$prompt" --max-tokens 12
    cp -r "$root/tests/package/installed" project
    cp "$root/tests/package/text.cpp" project
    build_project -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_CXX_COMPILER=g++ -DHAS_CUDA="$has_cuda"
    expect_text project/build/forwards "$model" "$prompt"
    expect_text project/build/backwards "$model" "$prompt"
    g++ -std=c++20 -Iprefix/include project/text.cpp "$root/tests/package/fetched/main.cpp" -o plain \
      -lfmt -lpcre2-8 -lutf8proc -lcurl -lcrypto
    expect_text ./plain "$model" "$prompt"
    ;;
  git)
    mkdir origin
    cp -r "$root"/{.cmake,CMakeLists.txt,include} origin
    git -C origin init --quiet --initial-branch main
    git -C origin add --all
    git -C origin -c user.name=test -c user.email=test@example.invalid commit --quiet --message stagecraft
    cp -r "$root/tests/package/fetched" project
    cp "$root/tests/package/text.cpp" project
    build_project -DORIGIN="file://$work/origin" -DCMAKE_CXX_COMPILER=clang++
    expect_text project/build/app "$model" "$prompt"
    ;;
  specialised)
    cmake --install "$build" --prefix prefix >/dev/null
    prefix/bin/stagecraft specialize --model "$model" --backend cpu --out project
    build_project -DCMAKE_BUILD_TYPE=None
    expect_text project/build/generate "$model" "$prompt" 12
    if ldd project/build/generate | grep -Ev 'linux-vdso|ld-linux|/lib(c|m|stdc\+\+|gcc_s)\.so'; then exit 1; fi
    cp -r "$model" other
    sed -i 's/"num_hidden_layers": 2/"num_hidden_layers": 1/' other/config.json
    if project/build/generate other "$prompt" 2>refusal; then exit 1; fi
    grep 'num_hidden_layers is 1; this program was built for 2' refusal
    ;;
esac
