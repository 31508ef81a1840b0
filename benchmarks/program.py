"""Runs the stagecraft program on a shape with random weights."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

PROGRAM = Path(os.environ["STAGECRAFT_BIN"]) / "stagecraft"


def stagecraft(command: str, shape: str, *flags: str) -> dict[str, Any]:
    output = subprocess.run(
        [PROGRAM, command, "--shape", shape, "--json", *flags], check=True, stdout=subprocess.PIPE
    )
    return dict(json.loads(output.stdout))


def streamed_elements(outline: dict[str, Any]) -> int:
    """The weights that one decode step must read: not the tables that it looks up, nor idle experts."""
    settings = outline["config"]
    unread_rows = 0 if settings["tie_word_embeddings"] else settings["vocab_size"]
    if outline["family"] in ("gpt2", "gpt_bigcode", "opt"):
        unread_rows += settings["max_position_embeddings"]
    if "num_experts" in settings:
        layers = settings["num_hidden_layers"] - len(settings.get("mlp_only_layers", []))
        idle = settings["num_experts"] - settings["num_experts_per_tok"]
        unread_rows += layers * idle * 3 * settings["moe_intermediate_size"]
    return int(outline["memory"]["weight_bytes"] // 2 - unread_rows * settings["hidden_size"])
