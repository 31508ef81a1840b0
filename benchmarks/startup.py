"""The time from starting the program to its first text, and the GPU memory that it then holds."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from program import PROGRAM, stagecraft
from torch_peers import random_model

# The target in seconds, and the flags of each row.
STARTS: dict[str, tuple[int, list[list[str]]]] = {
    "llama-3.2-1b": (2, [[]]),
    "llama-3.1-8b": (
        8,
        [["--cache-tokens=131072", flag] for flag in ("--pack-weights=on", "--quantize=int4")],
    ),
}


def write_checkpoint(folder: Path, outline: dict[str, Any], device: str = "cuda") -> None:
    """Random weights, and a tokenizer of full size in which every token is a word."""
    random_model(outline, device).save_pretrained(folder)
    torch.cuda.empty_cache()
    letters = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    words, merges = list(letters), []
    for index in range(outline["config"]["vocab_size"] - len(letters)):
        merges.append([words[index // len(letters)], letters[index % len(letters)]])
        words.append("".join(merges[-1]))
    bytes_step = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {word: index for index, word in enumerate(words)}, "merges": merges}
    (folder / "tokenizer.json").write_text(
        json.dumps({"pre_tokenizer": bytes_step, "decoder": bytes_step, "model": model})
    )


def first_text(command: list[str]) -> tuple[float, int]:
    """Seconds until the program prints, and the most GPU memory that it takes."""
    free, used = torch.cuda.mem_get_info()[0], 0
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        if process.stdout is None or not process.stdout.read(1):
            raise RuntimeError("stagecraft printed nothing")
        seconds = time.perf_counter() - start
        while process.poll() is None:
            used = max(used, free - torch.cuda.mem_get_info()[0])
            time.sleep(0.02)
    return seconds, used


def startup_rows(wanted: str) -> Iterator[str]:
    for shape, (target, settings) in STARTS.items():
        if wanted not in f"startup {shape}":
            continue
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), stagecraft("inspect", shape))
            command = [str(PROGRAM), "generate", f"--model={folder}", "--backend=cuda", "--prompt=hello"]
            for flags in settings:
                memory = stagecraft("inspect", shape, *flags)["memory"]
                runs = [first_text([*command, "--max-tokens=60", "--ignore-eos", *flags]) for _ in range(3)]
                seconds = statistics.median(seconds for seconds, _ in runs)
                extra = max(used for _, used in runs) - memory["weight_bytes"] - memory["cache_bytes"]
                yield (
                    f"startup {' '.join([shape, *flags])}: first token after {seconds:.2f} s,"
                    f" target {target} s; {extra / 2**20:.0f} MiB beside the weights and cache, target 1024"
                )
