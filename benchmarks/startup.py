"""The time from starting the program to its first text, and the GPU memory that it then holds."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch_peers import random_model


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


def measure_startup(program: Path, outline: dict[str, Any]) -> str:
    seconds, used = [], 0
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), outline)
        flags = [
            "--model",
            folder,
            "--backend",
            "cuda",
            "--prompt",
            "hello",
            "--max-tokens",
            "300",
            "--ignore-eos",
        ]
        for _ in range(3):
            free = torch.cuda.mem_get_info()[0]
            start = time.perf_counter()
            with subprocess.Popen([str(program), "generate", *flags], stdout=subprocess.PIPE) as process:
                if process.stdout is None or not process.stdout.read(1):
                    raise RuntimeError("stagecraft printed nothing")
                seconds.append(time.perf_counter() - start)
                while process.poll() is None:
                    used = max(used, free - torch.cuda.mem_get_info()[0])
                    time.sleep(0.02)
    memory = outline["memory"]
    extra = (used - memory["weight_bytes"] - memory["cache_bytes"]) / 2**20
    return (
        f"startup llama-3.2-1b   first token after {statistics.median(seconds):.2f} s, target 2 s;"
        f" {extra:.0f} MiB beside the weights and cache, target 1024"
    )
