"""Each family's decode step on the GPU, beside the time to read the weights that it uses."""

import subprocess
from collections.abc import Iterator

from program import stagecraft, streamed_elements

# GPT-J and SmolLM3 have no model of 7B.
DENSE_SHAPES = [
    "aquila-7b",
    "baichuan2-7b",
    "baichuan2-13b",
    "bloom-7b",
    "cerebras-gpt-6.7b",
    "falcon-7b",
    "gemma-2-9b",
    "gemma-3-12b",
    "gpt-j-6b",
    "gpt-neox-20b",
    "llama-3.1-8b",
    "mistral-7b",
    "mpt-7b",
    "opt-13b",
    "phi-3-14b",
    "qwen2.5-7b",
    "qwen3-8b",
    "smollm3-3b",
    "starcoder-7b",
]
# The most that a step may take, as a multiple of that time.
TARGETS = dict.fromkeys(DENSE_SHAPES, 1.2) | {"qwen3-30b-a3b": 1.5}


def zoo_rows(wanted: str, bytes_per_second: float) -> Iterator[str]:
    for shape, target in TARGETS.items():
        if wanted not in (name := f"zoo {shape}"):
            continue
        outline = stagecraft("inspect", shape)
        limit_ms = 2e3 * streamed_elements(outline) / bytes_per_second
        try:
            report = stagecraft("bench", shape, "--backend", "cuda", "--max-tokens", "64", "--runs", "3")
        except subprocess.CalledProcessError:
            yield f"{name:<22} did not run; its error is above"
            continue
        ours_ms = 1e3 / report["decode_tokens_per_s"]
        times = f"ours {ours_ms:7.3f} ms  limit {limit_ms:7.3f} ms"
        yield f"{name:<22} {times}  {ours_ms / limit_ms:4.2f} times the limit  target {target}"
