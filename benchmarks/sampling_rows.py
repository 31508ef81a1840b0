"""The sampler's times, beside PyTorch's sort in the same run and FlashInfer's recorded figures."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch
import torch_peers
from torch import Tensor

# Microseconds by method and batch, from 128,256 logits of randn * 3 on an H100.
FLASHINFER = {
    "top-p": {1: 44, 16: 70, 256: 265},
    "top-k+top-p": {1: 68, 16: 130, 256: 397},
    "unfiltered": {1: 45, 16: 45, 256: 91},
}
TARGETS = {"top-p": {1: 22, 16: 35, 256: 130}, "top-k+top-p": {1: 34, 16: 65, 256: 200}}
SORTED_TOP_K = {"top-p": 0, "top-k+top-p": 50}


def sample_by_sorting(logits: Tensor, top_k: int) -> Tensor:
    ordered, order = logits.sort(descending=True)
    if top_k:
        ordered, order = ordered[:, :top_k], order[:, :top_k]
    probs = ordered.softmax(-1)
    probs = probs.masked_fill(probs.cumsum(-1) - probs >= 0.9, 0)
    return order.gather(1, (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True))


def sorting_us(method: str, batch: int, vocabulary: int, deviation: float) -> float:
    logits = torch.randn(batch, vocabulary, device="cuda") * deviation
    return 1e3 * torch_peers.graph_ms(lambda: sample_by_sorting(logits, SORTED_TOP_K[method]))


def sampling_rows(programs: Path) -> Iterator[str]:
    """`programs` is the folder that holds benchmark_sampling."""
    output = subprocess.run([programs / "benchmark_sampling"], check=True, stdout=subprocess.PIPE, text=True)
    bandwidth = torch_peers.read_bytes_per_second("cuda")
    for line in output.stdout.splitlines():
        result = json.loads(line)
        name, ours = result["name"], result["microseconds"]
        method, batch_text, vocabulary_text, deviation_text = re.split(r" randn\*| |(?<=\d)x", name)
        batch, vocabulary, deviation = int(batch_text), int(vocabulary_text), float(deviation_text)
        row = f"sampling {name:<35} ours {ours:6.1f} us  limit {4e6 * batch * vocabulary / bandwidth:5.1f} us"
        if method in SORTED_TOP_K:
            peer = sorting_us(method, batch, vocabulary, deviation)
            row += f"  sort {peer:6.0f} us {peer / ours:5.1f}x"
        if (vocabulary, deviation) == (128256, 3):
            if recorded := FLASHINFER.get(method, {}).get(batch):
                row += f"  FlashInfer, not in this run, {recorded} us {recorded / ours:.1f}x"
            if target := TARGETS.get(method, {}).get(batch):
                row += f"  target {target} us"
        yield row
