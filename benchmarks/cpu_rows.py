"""The cpu back end beside ik_llama.cpp and transformers, with equal threads."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch_peers
from cpu_peer import Peer, write_gguf
from program import PROGRAM, stagecraft, streamed_elements
from startup import write_checkpoint

SHAPES = ["smollm2-135m", "qwen3-0.6b", "llama-3.2-1b"]


@dataclass(frozen=True)
class Work:
    name: str
    sequences: int
    prompt: int
    new: int
    runs: int
    target: str


PREFILL = Work("prefill", 1, 512, 2, 3, "1.3x or 90%")
DECODE = Work("decode", 1, 64, 32, 3, "1.15x or 92%")
WORKS = [
    PREFILL,
    Work("decode-16", 16, 64, 32, 1, "1.6x"),
    DECODE,
    Work("decode-4096", 1, 4064, 32, 1, "1.2x"),
]


@dataclass(frozen=True)
class Quantised:
    """Our formats and the peer's. Bytes are for one weight, with its share of scales and zeros."""

    name: str
    head: str
    peer: str
    weight_bytes: float
    head_bytes: float


INT8_BYTES, INT4_BYTES = 1 + 2 / 128, 0.5 + 3 / 64
QUANTISED = [
    Quantised("int8", "int8", "Q8_0", INT8_BYTES, INT8_BYTES),
    Quantised("int4", "int8", "Q4_0", INT4_BYTES, INT8_BYTES),
]


@dataclass(frozen=True)
class Machine:
    threads: int
    bytes_per_second: float
    flops: float

    def limit(self, work: Work, outline: dict[str, Any], formats: Quantised | None = None) -> float:
        """Tokens a second, if a step cost only its products or only its reads, whichever take longer."""
        config, weights = outline["config"], streamed_elements(outline)
        cached = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        group = config["num_attention_heads"] // config["num_key_value_heads"]
        head = config["vocab_size"] * config["hidden_size"]
        layers = weights - head
        if work is PREFILL:
            return float(self.flops / (2 * layers + cached * group * work.prompt))
        keys = work.sequences * cached * (work.prompt + work.new / 2)
        stored = layers * formats.weight_bytes + head * formats.head_bytes if formats else 2 * weights
        reads = (stored + 2 * keys) / self.bytes_per_second
        products = 2 * (work.sequences * weights + keys * group) / self.flops
        return float(work.sequences / max(reads, products))


def our_rate(work: Work, shape: str, threads: int, *options: str) -> float:
    sizes = {"batch": work.sequences, "prompt-tokens": work.prompt, "max-tokens": work.new, "runs": work.runs}
    flags = [f"--{name}={value}" for name, value in sizes.items()]
    report = stagecraft("bench", shape, "--backend=cpu", f"--threads={threads}", *flags, *options)
    return float(report["prefill_tokens_per_s" if work.name == PREFILL.name else "decode_tokens_per_s"])


def beside(ours: float, theirs: float) -> str:
    return f"  peer {theirs:8.1f}  {ours / theirs:5.2f}x"


def run_to_exit(command: list[str]) -> tuple[float, int]:
    """Seconds, and peak resident bytes. The system's own count for a child would include its parent's."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = 1024 * int(found[1])
            time.sleep(0.002)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak


def startup_rows(
    shape: str, outline: dict[str, Any], folder: Path, peer: Peer | None, threads: int
) -> Iterator[str]:
    write_checkpoint(folder, outline, "cpu")
    ours = [
        str(PROGRAM),
        "generate",
        f"--model={folder}",
        "--backend=cpu",
        f"--threads={threads}",
        "--ignore-eos",
    ]
    commands = {"ours": [*ours, "--prompt=a", "--max-tokens=1"]}
    if peer is not None:
        commands["peer"] = peer.one_token_command(repack=True)
        commands["peer without repacking"] = peer.one_token_command(repack=False)
    rounds = [{name: run_to_exit(command)[0] for name, command in commands.items()} for _ in range(3)]
    times = "  ".join(f"{name} {min(each[name] for each in rounds):.2f} s" for name in commands)
    yield f"{'startup ' + shape:<26} {times}  target: no slower"

    memory = outline["memory"]
    # No token has more than four letters, so at least 512 are cached.
    peak = run_to_exit([*ours, "--prompt=" + "z" * 2048, "--max-tokens=8"])[1]
    allowed = (
        1.1 * memory["weight_bytes"] + 512 * memory["cache_bytes"] / memory["cache_tokens"] + 100 * 2**20
    )
    yield f"{'memory ' + shape:<26} ours {peak / 2**20:.0f} MiB  target {allowed / 2**20:.0f}"


def quantised_rows(
    formats: Quantised, shape: str, outline: dict[str, Any], peer: Peer | None, machine: Machine
) -> Iterator[str]:
    """The best of three rounds, in turns with the peer."""
    flags = [f"--quantize={formats.name}", f"--quantize-head={formats.head}"]
    rival = peer.quantized(formats.peer) if peer is not None else None
    works, ours, theirs = (PREFILL, DECODE), [], []
    for _ in range(3):
        ours.append([our_rate(replace(work, runs=1), shape, machine.threads, *flags) for work in works])
        if rival is not None:
            theirs.append(rival.rates_of_one(PREFILL.prompt, DECODE.prompt, DECODE.new))
    for index, work in enumerate(works):
        best = max(rates[index] for rates in ours)
        line = f"{f'{formats.name}-{work.name} {shape}':<26} ours {best:8.1f}"
        if theirs:
            line += beside(best, max(rates[index] for rates in theirs))
        if work is DECODE:
            limit = machine.limit(work, outline, formats)
            line += f"  limit {limit:8.1f}  {best / limit:4.0%}"
        yield f"{line}  target {1.5 if work is PREFILL else 1.1}x of {formats.peer}"


def shape_rows(shape: str, wanted: str, machine: Machine, folder: Path) -> Iterator[str]:
    outline = stagecraft("inspect", shape)
    works = [work for work in WORKS if re.search(wanted, f"{work.name} {shape}")]
    starts = re.search(wanted, f"startup memory {shape}")
    quantised = [
        each
        for each in QUANTISED
        if any(re.search(wanted, f"{each.name}-{work.name} {shape}") for work in (PREFILL, DECODE))
    ]
    peer = None
    if (programs := os.environ.get("IK_LLAMA_BIN")) and (works or starts or quantised):
        peer = Peer(Path(programs).resolve(), folder / "model.gguf", machine.threads)
        write_gguf(peer.model, outline)
    for work in works:
        ours, limit = our_rate(work, shape, machine.threads), machine.limit(work, outline)
        line = f"{work.name + ' ' + shape:<26} ours {ours:8.1f}"
        if peer is not None:
            theirs = peer.rates(work.sequences, work.prompt, work.new, work.runs)[0 if work is PREFILL else 1]
            line += beside(ours, theirs)
        yield f"{line}  limit {limit:8.1f}  {ours / limit:4.0%}  target {work.target}"
    for formats in quantised:
        yield from quantised_rows(formats, shape, outline, peer, machine)
    if re.search(wanted, name := f"transformers {shape}"):
        model, ours, theirs = torch_peers.random_model(outline, "cpu"), 0.0, 0.0
        for _ in range(3):
            theirs = max(theirs, torch_peers.transformers_prefill_rate(model, PREFILL.prompt))
            ours = max(ours, our_rate(PREFILL, shape, machine.threads))
        yield f"{name:<26} ours {ours:8.1f}{beside(ours, theirs)}  target 2x on 16 cores with AMX"
    if starts:
        yield from startup_rows(shape, outline, folder, peer, machine.threads)


def cpu_rows(wanted: str) -> Iterator[str]:
    threads = int(os.environ.get("STAGECRAFT_THREADS", len(os.sched_getaffinity(0))))
    torch.set_num_threads(threads)
    machine = Machine(threads, torch_peers.read_bytes_per_second("cpu"), torch_peers.cpu_bf16_flops())
    rates = (
        f"reads {machine.bytes_per_second / 1e9:.0f} GB/s, multiplies at {machine.flops / 1e9:.0f} GFLOP/s"
    )
    yield f"{threads} threads; PyTorch {rates}"
    if "IK_LLAMA_BIN" not in os.environ:
        yield "To time the peer too, set IK_LLAMA_BIN to the folder of ik_llama.cpp's programs."
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            yield from shape_rows(shape, wanted, machine, Path(folder))
    if re.search(wanted, name := f"scaling {SHAPES[0]}"):
        for count in sorted({threads, *(1 << power for power in range(threads.bit_length()))}):
            prefill, decode = (our_rate(work, SHAPES[0], count) for work in (PREFILL, DECODE))
            yield f"{name:<26} {count:3} threads  prefill {prefill:8.1f}  decode {decode:6.1f}"
