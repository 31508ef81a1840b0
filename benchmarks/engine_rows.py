"""The engine's rows of the GPU report: batches, prefill, many requests, and load."""

import subprocess
from collections.abc import Iterator
from typing import Any

import torch
import torch_peers
from program import PROGRAM, stagecraft

SHAPES = ["qwen3-0.6b", "llama-3.2-1b", "llama-3.1-8b"]
# Batch, the context that the steps average, new tokens, and each shape's target as a multiple of the peer.
STEPS = {"batch 8": (8, 256, 64, [1.5, 1.2, 1.1]), "batch 64": (64, 1024, 96, [1.15, 1.15, 1.1])}
PREFILL_TARGETS = [1.1, 1.05, 1.0]
THROUGHPUT_TARGETS = [120_000, 130_000, 31_400]
# llama.cpp's CUDA back end on an H100, for the same 256 requests. It was recorded, not run here.
LLAMA_CPP_THROUGHPUT = [27_884, 31_266, 15_698]


def shape_rows(wanted: str, index: int) -> Iterator[str]:
    shape = SHAPES[index]

    def ours(batch: int, prompt_tokens: int, max_tokens: int) -> dict[str, Any]:
        sizes = {"--batch": batch, "--prompt-tokens": prompt_tokens, "--max-tokens": max_tokens, "--runs": 3}
        return stagecraft(
            "bench", shape, "--backend=cuda", *(f"{flag}={size}" for flag, size in sizes.items())
        )

    def compare(name: str, ours_ms: float, sizes: tuple[int, int, int], target: float) -> str:
        peer_ms = torch_peers.compiled_step_ms(stagecraft("inspect", shape)["config"], *sizes)
        torch.cuda.empty_cache()
        times = f"ours {ours_ms:7.3f} ms  peer {peer_ms:7.3f} ms"
        return f"{name:<22} {times}  {peer_ms / ours_ms:5.2f}x  target {target}x"

    for label, (batch, context, tokens, targets) in STEPS.items():
        if wanted in "engine " + (name := f"{label} {shape}"):
            rate = ours(batch, context - tokens // 2, tokens)["decode_tokens_per_s"]
            yield compare(name, 1e3 * batch / rate, (batch, 1, context), targets[index])
    if wanted in "engine " + (name := f"prefill {shape}"):
        rate = ours(1, 2048, 2)["prefill_tokens_per_s"]
        yield compare(name, 2048e3 / rate, (1, 2048, 2048), PREFILL_TARGETS[index])
    if wanted in "engine " + (name := f"requests {shape}"):
        rate = ours(256, 128, 128)["total_tokens_per_s"]
        recorded = f"{rate / LLAMA_CPP_THROUGHPUT[index]:.2f}x llama.cpp's recorded figure"
        yield f"{name:<22} {rate:.0f} tokens/s  target {THROUGHPUT_TARGETS[index]}; {recorded}"


def engine_rows(wanted: str) -> Iterator[str]:
    for index in range(len(SHAPES)):
        yield from shape_rows(wanted, index)
    for part in ("steps", "busy", "scheduling", "overload"):
        if wanted in f"load {part}":
            command = [str(PROGRAM.parent / "benchmark_engine"), part, "llama-3.2-1b"]
            yield subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.rstrip()
