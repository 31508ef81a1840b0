"""Usage: compare_tokenizers.py TEXT_COUNT [FOLDER...]

Encodes and decodes a seeded mix of scripts, emoji, code and white space, and exits non-zero if a result
differs from the reference's: `tokenizers` for tokenizer.json, `sentencepiece` for tokenizer.model, and
transformers for vocab.json. Without folders it takes each pipeline of the tests' fixture. It needs a test
build, whose programs it looks for in $STAGECRAFT_BIN or build/bin.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("STAGECRAFT_BIN", ROOT / "build" / "bin"))
SCRIPTS = [
    (0x00, 0x7F),
    (0x80, 0x24F),  # Latin
    (0x300, 0x52F),  # combining marks, Greek, Cyrillic
    (0x5D0, 0x6FF),  # Hebrew, Arabic
    (0x900, 0x97F),  # Devanagari
    (0xE01, 0xE5B),  # Thai
    (0x1100, 0x11FF),  # Hangul letters
    (0x2000, 0x27BF),  # spaces, punctuation, symbols
    (0x3000, 0x30FF),  # kana
    (0x4E00, 0x9FA5),  # Han
    (0xAC00, 0xD7A3),  # Hangul syllables
    (0xFF00, 0xFFFF),  # full and half widths
    (0x1D400, 0x1D7FF),  # mathematical letters
    (0x1F300, 0x1FAFF),  # emoji
]
SNIPPETS = [
    *(" ", "  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "▁", "'s", "'LL", "3.14159", "1234567", "..."),
    *("👩\u200d🚀", "🇳🇿", "👍🏽", "❤\ufe0f", "e\u0301", "Паром уходит", "渡し船が出る。", "السلام عليكم"),
]


def mixed_texts(count: int, markers: list[str]) -> list[str]:
    generator = random.Random(0)
    files = sorted(Path(json.__file__).parents[1].glob("*.py"))[:40]
    code = "".join(file.read_text() for file in files)

    def part() -> str:
        kind = generator.random()
        if kind < 0.35:
            script = generator.choice(SCRIPTS)
            return "".join(chr(generator.randint(*script)) for _ in range(generator.randint(1, 8)))
        if kind < 0.6:
            start = generator.randrange(len(code))
            text = code[start : start + generator.choice((5, 40, 300))]
            return "".join(filter(str.isalpha, text)) if kind < 0.4 else text
        if kind < 0.65 and markers:
            return generator.choice(markers)
        return generator.choice(SNIPPETS) * generator.choice((1, 1, 1, 1, 2, 3, generator.randrange(200)))

    return ["".join(part() for _ in range(generator.randint(1, 12))) for _ in range(count)]


def reference_results(folder: Path, count: int) -> Iterator[tuple[str, list[int], str]]:
    if not (folder / "tokenizer.json").exists() and (folder / "tokenizer.model").exists():
        pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
        # Only the fixture both squeezes spaces and has pieces for runs of them, which decode differently.
        unwanted = "▁" if pieces.encode("a  a") == pieces.encode("a a") else ""
        for mixed in mixed_texts(count, []):  # It knows no added tokens.
            text = mixed.replace(unwanted, "")
            ids = pieces.encode(text)
            yield text, ids, pieces.decode(ids)
        return
    if (folder / "tokenizer.json").exists():
        reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        reference = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    markers = [token.content for _, token in sorted(reference.get_added_tokens_decoder().items())]
    for text in mixed_texts(count, markers):
        ids = reference.encode(text, add_special_tokens=False).ids
        yield text, ids, reference.decode(ids, skip_special_tokens=False)


def agrees(name: str, folder: Path, count: int) -> bool:
    expected = list(reference_results(folder, count))
    lines = "".join(json.dumps(text) + "\n" for text, _, _ in expected)
    output = subprocess.check_output([BIN / "dump_tokens", folder], input=lines.encode())
    results = [json.loads(line) for line in output.splitlines()]
    wrong_ids = [case[0] for case, ours in zip(expected, results, strict=True) if case[1] != ours[0]]
    wrong_text = [case[0] for case, ours in zip(expected, results, strict=True) if case[2] != ours[1]]
    tokens = sum(len(ids) for _, ids, _ in expected)
    print(
        f"{name}: {count} texts, {tokens} tokens; {len(wrong_ids)} differ in ids, {len(wrong_text)} decoded"
    )
    if wrong_ids or wrong_text:
        print(f"  the shortest: {min(wrong_ids or wrong_text, key=len)!a}")
    return not wrong_ids and not wrong_text


def fixture_folders(parent: Path) -> Iterator[Path]:
    sys.path.append(str(ROOT / "tests" / "text"))
    from make_tokenizer_fixtures import FIXTURES, patched

    fixture = json.loads((FIXTURES / "tokenizers.json").read_text())
    for pipeline in fixture["pipelines"]:
        folder = parent / pipeline["name"]
        folder.mkdir()
        (folder / "tokenizer.json").write_text(
            json.dumps(patched(fixture[pipeline["base"]], pipeline["patch"]))
        )
        yield folder
    for number, case in enumerate(fixture["sentencepiece"]):
        folder = parent / f"sentencepiece_{number}"
        folder.mkdir()
        (folder / "tokenizer.model").write_bytes(
            (FIXTURES / "tokenizer.model").read_bytes() + bytes(case["tail"])
        )
        yield folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = list(map(Path, sys.argv[2:])) or fixture_folders(Path(scratch))
        results = [agrees(folder.name, folder, int(sys.argv[1])) for folder in folders]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
