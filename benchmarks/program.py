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
    """The weights that one decode step must read: all but an embedding table that is not the head too."""
    settings = outline["config"]
    table = 0 if settings["tie_word_embeddings"] else settings["vocab_size"] * settings["hidden_size"]
    return int(outline["memory"]["weight_bytes"] // 2 - table)
