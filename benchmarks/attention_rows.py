"""The attention kernels' times, beside cuDNN's in the same run."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch
import torch_peers

# As a multiple of cuDNN's speed.
TARGETS = {
    "decode head=128 1x1024": 1.3,
    "decode head=128 1x32768": 1.05,
    "decode head=128 16x1024": 1.05,
    "decode head=128 64x4096": 1.0,
    "prefill head=64 4x4096": 1.0,
    "prefill head=128 16x1024": 1.0,
    "prefill head=128 4x4096": 1.0,
    "prefill head=128 1x16384": 1.0,
}
PEAK_TFLOPS = 989  # The H100's dense bf16 rate on its data sheet.


def attention_rows(programs: Path) -> Iterator[str]:
    """`programs` is the folder that holds benchmark_attention."""
    output = subprocess.run([programs / "benchmark_attention"], check=True, stdout=subprocess.PIPE, text=True)
    bandwidth = torch_peers.read_bytes_per_second("cuda") / 1e9
    peers: dict[str, float] = {}
    for line in output.stdout.splitlines():
        result = json.loads(line)
        name, ours = result["name"], result["microseconds"]
        prefill, work = name.startswith("prefill"), re.sub(" (faster form|unchained)", "", name)
        limit = f"of {PEAK_TFLOPS} TFLOP/s" if prefill else f"of {bandwidth:.0f} GB/s"
        row = f"attention {name:<38} ours {ours:7.1f} us  {result['rate']:4} {limit}"
        if work[-1].isdigit():  # cuDNN is not timed with a variant.
            if work not in peers:
                peers[work] = torch_peers.cudnn_attention_us(prefill, *map(int, re.findall(r"\d+", work)))
            row += f"  cuDNN {peers[work]:7.1f} us {peers[work] / ours:.2f}x"
        yield row + (f"  target {TARGETS[work]}x" if work in TARGETS else "")
    torch.cuda.empty_cache()
