"""Usage: write_seeds.py TARGET FOLDER

Fills FOLDER with valid inputs for a fuzz target to start from.
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]


def template() -> Iterator[bytes]:
    for snippet in json.loads((TESTS / "text/fixtures/chats.json").read_text())["snippets"]:
        yield snippet["template"].encode()
    for file in sorted(TESTS.parent.parent.glob("shared/data/templates/*.jinja")):
        yield file.read_bytes()


def formats() -> Iterator[bytes]:
    for case in json.loads((TESTS / "text/fixtures/schemas.json").read_text())["cases"]:
        yield json.dumps(case["schema"]).encode()
    yield rb"^(?:[^a-f\d]|\x41+?|(?<n>\u00e9.){2,5})*\s$"


def safetensors() -> Iterator[bytes]:
    for dtype, size in (("F32", 24), ("BF16", 12), ("F4", 3), ("NEW", 1)):
        entries = {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, size]},
            "b": {"dtype": "F16", "shape": [], "data_offsets": [size, size + 2]},
        }
        header = json.dumps(entries).encode()
        yield struct.pack("<Q", len(header)) + header + bytes(size + 2)


def quantized() -> Iterator[bytes]:
    """One small module of each layout, after its settings."""
    for file in sorted(TESTS.glob("checkpoint/fixtures/quantized/*/model.safetensors")):
        settings = json.loads((file.parent / "config.json").read_text())["quantization_config"]
        stored = file.read_bytes()
        start = 8 + struct.unpack_from("<Q", stored)[0]
        entries = json.loads(stored[8:start])
        module = next(name for name in entries if "scale" in name).rpartition(".")[0]
        kept = {name: entry for name, entry in entries.items() if name.startswith(module + ".")}
        tensors = {name: [entry["dtype"], entry["shape"]] for name, entry in kept.items()}
        # Only these tensors' values have to be right.
        offsets = [kept[name]["data_offsets"] for name in sorted(kept) if name.endswith(("shape", "g_idx"))]
        data = b"".join(stored[start + first : start + end] for first, end in offsets)
        text = json.dumps({"quantization_config": settings, "tensors": tensors}, separators=(",", ":"))
        yield text.encode() + b"\0" + data


def pickle() -> Iterator[bytes]:
    for file in sorted(TESTS.glob("checkpoint/fixtures/torch/*.bin")):
        yield file.read_bytes()


def main() -> None:
    folder = Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    sources = {
        "template": template,
        "safetensors": safetensors,
        "quantized": quantized,
        "pickle": pickle,
        "format": formats,
    }
    for number, seed in enumerate(sources[sys.argv[1]]()):
        (folder / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main()
