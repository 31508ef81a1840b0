"""Each weight format on the GPU: one sequence beside the peer, and what it costs batches and prompts."""

from collections.abc import Iterator
from typing import Any

import torch
import torch_peers
from program import stagecraft

FORMATS = {
    "default": [],
    "plain": ["--pack-weights=off"],
    "packed": ["--pack-weights=on"],
    "heavy tails": ["--pack-weights=on", "--heavy-tails"],
    "fp8": ["--quantize=fp8"],
    "fp8 inputs": ["--quantize=fp8", "--quantize-inputs=on"],
    "int8": ["--quantize=int8"],
    "int4": ["--quantize=int4"],
}
# One sequence, as a multiple of the speed of compiled PyTorch in bf16.
TARGETS = {
    "llama-3.2-1b": {"default": 1.45, "packed": 1.45, "heavy tails": 1.45, "fp8": 1.8, "int4": 2.2},
    "llama-3.1-8b": {"default": 1.4, "packed": 1.4, "heavy tails": 1.4, "fp8": 1.9, "int4": 3.0},
}
# Published for the 8B shape in FP8 on an H100, with 128 tokens in and 128 out. It was not run here.
TENSORRT_LLM_TOKENS_PER_S = 28_300


def bench(shape: str, batch: int, prompt: int, tokens: int, *flags: str, runs: int = 3) -> dict[str, Any]:
    sizes = [f"--batch={batch}", f"--prompt-tokens={prompt}", f"--max-tokens={tokens}", f"--runs={runs}"]
    return stagecraft("bench", shape, "--backend=cuda", *sizes, *flags)


def format_rows(wanted: str) -> Iterator[str]:
    for shape, targets in TARGETS.items():
        if wanted not in f"formats {shape}":
            continue
        peer_ms = torch_peers.compiled_step_ms(stagecraft("inspect", shape)["config"], 1, 1, 256)
        torch.cuda.empty_cache()
        for name, flags in FORMATS.items():
            one_ms = 1e3 / bench(shape, 1, 128, 128, *flags)["decode_tokens_per_s"]
            many = bench(shape, 64, 32, 24, *flags)
            prompt = bench(shape, 1, 2048, 2, *flags, runs=5)
            target = f" (target {targets[name]}x)" if name in targets else ""
            yield (
                f"{shape} {name:<12} {one_ms:.3f} ms, {peer_ms / one_ms:.2f}x the peer{target};"
                f" batch 64 {64e3 / many['decode_tokens_per_s']:.2f} ms;"
                f" 2048 prompt tokens {2048e3 / prompt['prefill_tokens_per_s']:.1f} ms"
            )
    if wanted in "formats throughput":
        for setting, flags in {
            "an INT8 head": ["--quantize-head=int8"],
            "an FP8 cache": ["--fp8-cache"],
        }.items():
            report = bench(
                "llama-3.1-8b",
                1024,
                128,
                128,
                *FORMATS["fp8 inputs"],
                "--max-batch-tokens=8192",
                *flags,
                runs=1,
            )
            rate = f"{report['output_tokens_per_s']:.0f} output tokens/s"
            yield f"llama-3.1-8b fp8 inputs and {setting}: {rate}, target {TENSORRT_LLM_TOKENS_PER_S}"
