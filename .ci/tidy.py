"""Runs clang-tidy on the files named on the command line, from the repository's root.

Most of its time goes to parsing the same library headers, so files are joined into few translation units.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CUDA_SUFFIXES = (".cu", ".cuh")

FLAGS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Iinclude",
    "-Itests",
    "-Iexamples",
    "-isystem/usr/include/eigen3",
    '-DSTAGECRAFT_SOURCE_DIR="."',
    '-DSTAGECRAFT_SHARED_DIR="."',
    '-DSTAGECRAFT_CLI="stagecraft"',
]


def cuda_root() -> Path | None:
    nvcc = shutil.which("nvcc")
    return Path(nvcc).resolve().parents[1] if nvcc else None


def mpi_flags() -> list[str]:
    if shutil.which("mpicxx") is None:
        return []
    folders = subprocess.run(["mpicxx", "--showme:incdirs"], capture_output=True, text=True, check=True)
    return [f"-isystem{folder}" for folder in folders.stdout.split()]


def flags_for(file: Path) -> list[str]:
    root = cuda_root()
    flags = (
        FLAGS + mpi_flags() + ([f"-isystem{root}/include", f"-isystem{root}/include/cccl"] if root else [])
    )
    if file.suffix not in CUDA_SUFFIXES:
        return [*flags, "-xc++"]
    # The host pass parses device code too, except what tests __CUDA_ARCH__.
    return [*flags, "-xcuda", f"--cuda-path={root}", "--cuda-host-only", "-Wno-unknown-cuda-version"]


def batch_name(file: Path) -> str:
    """Files of one name share a translation unit: all library headers, each folder's tests, the program."""
    language = "CUDA" if file.suffix in CUDA_SUFFIXES else "C++"
    if file.suffix in (".hpp", ".cuh") and file.parts[0] == "include":
        return f"include ({language})"
    if file.parts[0] == "tests" and (file.stem.endswith("_test") or file.suffix in (".hpp", ".cuh")):
        return f"tests/{file.parts[1]} ({language})"
    if file.parent.name != "modules" and file.parts[:2] in (("examples", "cli"), ("examples", "guides")):
        return f"examples/{file.parts[1]} ({language})"
    return str(file)


def tidy(files: list[Path]) -> str:
    """Returns the findings, or nothing for a clean batch."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        for file in files:
            unit.write(f'#include "{file.resolve()}"  // NOLINT(bugprone-suspicious-include)\n')
        unit.flush()
        command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", unit.name, "--"]
        result = subprocess.run(command + flags_for(files[0]), capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return ""
    # Files that compile apart may still clash when joined, by giving two private helpers one name.
    if "[clang-diagnostic-error]" in result.stdout and len(files) > 1 and files[0].parts[0] == "tests":
        half = len(files) // 2
        return tidy(files[:half]) + tidy(files[half:])
    return result.stdout or result.stderr or f"clang-tidy exited with {result.returncode}\n"


def report(name: str, files: list[Path]) -> bool:
    start = time.monotonic()
    findings = tidy(files)
    print(f"{findings}{name}: {'FAILED' if findings else 'ok'}, {time.monotonic() - start:.0f} s", flush=True)
    return not findings


def main() -> int:
    batches: defaultdict[str, list[Path]] = defaultdict(list)
    for file in map(Path, sorted(sys.argv[1:])):
        if file.suffix in CUDA_SUFFIXES and cuda_root() is None:
            print(f"{file}: skipped, as there is no nvcc")
        else:
            batches[batch_name(file)].append(file)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(report, batches.keys(), batches.values()))) else 1


if __name__ == "__main__":
    sys.exit(main())
