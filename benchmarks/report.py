"""Times stagecraft through its program, beside a peer. Run it through run.sh."""

import argparse
from collections.abc import Iterator

import torch
import torch_peers
import transformers
from attention_rows import attention_rows
from cpu_rows import cpu_rows
from engine_rows import engine_rows
from format_rows import format_rows
from program import PROGRAM, stagecraft, streamed_elements
from sampling_rows import sampling_rows
from startup import startup_rows
from zoo_rows import zoo_rows

# Batch-1 decode, as a multiple of compiled PyTorch's speed.
GPU_TARGETS = {"smollm2-135m": 2, "qwen3-0.6b": 1.7, "llama-3.2-1b": 1.45, "llama-3.1-8b": 1.4}


def row(name: str, ours_ms: float, peer_ms: float, limit_ms: float) -> str:
    times = f"ours {ours_ms:7.3f} ms  peer {peer_ms:7.3f} ms"
    return f"{name:<22} {times}  {peer_ms / ours_ms:5.2f}x  limit {limit_ms:7.3f} ms"


def context_row(shape: str, bandwidth: float) -> str:
    """How much slower decode is over the last 64 tokens up to 4096 than up to 256."""
    settings = stagecraft("inspect", shape)["config"]
    flags = ["--backend", "cuda", "--max-tokens", "64", "--runs", "3", "--prompt-tokens"]
    short, long = (stagecraft("bench", shape, *flags, str(context - 64)) for context in (256, 4096))
    extra_us = 1e6 / long["decode_tokens_per_s"] - 1e6 / short["decode_tokens_per_s"]
    layer_bytes = 4 * (4096 - 256) * settings["num_key_value_heads"] * settings["head_dim"]
    allowed_us = settings["num_hidden_layers"] * (1.5e6 * layer_bytes / bandwidth + 2)
    return f"context {shape:<14} {extra_us:4.0f} us a token more at 4096 than at 256; target {allowed_us:.0f}"


def gpu_rows(wanted: str) -> Iterator[str]:
    bandwidth = torch_peers.read_bytes_per_second("cuda")
    yield f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.0f} GB/s; peer: PyTorch {torch.__version__}"
    for shape, target in GPU_TARGETS.items():
        if wanted not in (name := f"decode {shape}"):
            continue
        outline = stagecraft("inspect", shape)
        peer_ms = torch_peers.compiled_step_ms(outline["config"], batch=1, tokens=1, context=256)
        torch.cuda.empty_cache()
        ours = stagecraft(
            "bench", shape, "--backend", "cuda", "--prompt-tokens", "128", "--max-tokens", "128"
        )
        whole = peer_ms * ours["output_tokens_per_s"] / 1e3
        figures = row(
            name, 1e3 / ours["decode_tokens_per_s"], peer_ms, 2e3 * streamed_elements(outline) / bandwidth
        )
        yield f"{figures}  target {target}x; with the prompt's time too {whole:.2f}x"
    yield from engine_rows(wanted)
    yield from format_rows(wanted)
    if wanted in "attention":
        yield from attention_rows(PROGRAM.parent)
    if wanted in "sampling":
        yield from sampling_rows(PROGRAM.parent)
    yield from (context_row(shape, bandwidth) for shape in GPU_TARGETS if wanted in f"context {shape}")
    yield from startup_rows(wanted)
    yield from zoo_rows(wanted, bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh")
    parser.add_argument("part", choices=["gpu", "cpu"])
    parser.add_argument("filter", nargs="?", default="")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for line in (gpu_rows if arguments.part == "gpu" else cpu_rows)(arguments.filter):
            print(line, flush=True)


if __name__ == "__main__":
    main()
