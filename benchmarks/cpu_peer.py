"""ik_llama.cpp, timed through its own benchmark programs on random weights."""

import json
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

# The fastest settings found: weights repacked at load, and a cache in bf16.
CACHE = ["-ctk", "bf16", "-ctv", "bf16"]
TUNED = ["-rtr", *CACHE]


def tensor_shapes(family: str, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate": (mlp, hidden),
        "ffn_up": (mlp, hidden),
        "ffn_down": (hidden, mlp),
    }
    if family == "qwen3":
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    tables = ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(tables, (config["vocab_size"], hidden))
    shapes["output_norm"] = (hidden,)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_gguf(path: Path, outline: dict[str, Any]) -> None:
    import gguf  # Only those who have the peer need it.

    config = outline["config"]
    writer = gguf.GGUFWriter(path, outline["family"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    shapes = tensor_shapes(outline["family"], config)
    noise = np.random.default_rng(0).standard_normal(1_000_003, dtype=np.float32) * 0.02
    pool = np.resize((noise.view(np.uint32) >> 16).astype(np.uint16), max(map(np.prod, shapes.values())))
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            raw = pool[: np.prod(shape)].reshape(shape).view(np.uint8)
            writer.add_tensor(f"{name}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@dataclass(frozen=True)
class Peer:
    programs: Path
    model: Path
    threads: int

    def rates(self, sequences: int, prompt: int, new: int, runs: int) -> tuple[float, float]:
        """The best prefill and decode of `runs`, in tokens a second."""
        command = [str(self.programs / "llama-batched-bench"), "-m", str(self.model), *TUNED]
        command += ["-t", str(self.threads), "-c", str(sequences * (prompt + new))]
        command += ["-npp", str(prompt), "-ntg", str(new), "-npl", ",".join([str(sequences)] * runs)]
        text = subprocess.run(
            command,
            check=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=self.model.parent,
        ).stdout
        rows = [line.split("|") for line in text.splitlines() if line.startswith("|")][2:]
        return max(float(row[6]) for row in rows), max(float(row[8]) for row in rows)

    def quantized(self, kind: str) -> "Peer":
        """With its own choice for the head: beside Q4_0, that is Q6_K if the rows are multiples of 256."""
        model = self.model.with_stem("quantized")
        command = [
            str(self.programs / "llama-quantize"),
            str(self.model),
            str(model),
            kind,
            str(self.threads),
        ]
        subprocess.run(command, check=True, capture_output=True)
        return replace(self, model=model)

    def rates_of_one(self, prefill: int, prompt: int, new: int) -> tuple[float, float]:
        """One run of `prefill` tokens, and one that decodes `new` after `prompt`, in tokens a second."""
        command = [str(self.programs / "llama-bench"), "-m", str(self.model), "-t", str(self.threads), *CACHE]
        command += [
            "-rtr",
            "1",
            "-p",
            str(prefill),
            "-n",
            "0",
            "-gp",
            f"{prompt},{new}",
            "-r",
            "1",
            "-o",
            "json",
        ]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        first, second = json.loads(text[text.index("[\n") :])
        return float(first["avg_ts"]), float(second["avg_ts"])

    def one_token_command(self, *, repack: bool) -> list[str]:
        command = [str(self.programs / "llama-bench"), "-m", str(self.model), "-t", str(self.threads)]
        return [*command, "-p", "1", "-n", "0", "-r", "1", "-w", "0", "-rtr", str(int(repack))]
