"""Writes fixtures/tokenizers.json: one small vocabulary in many pipelines, with transformers' results.

Needs tokenizers and transformers. The output is committed, so the tests need neither.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

Json = dict[str, Any]

TEXTS = [
    "",
    " ",
    "The ferry left the harbour at 6:45, and they'll say it's late. I'M SURE WE'VE TIME",
    "  two  spaces,\ttabs\t\tand a  12345678 number \n\n  \r\n end  ",
    "for (int i = 0; i < 1024; ++i) {\n    total += i * 0.5;\n}\n",
    "café cafe\u0301 \u212b a\u0307\u0323 \u1112\u1161\u11ab \uac00\u11a7 ﬁn ①²٣ \u0958",
    "Паром уходит 渡し船が出る نعم 😊👩\u200d🚀",
    "a\u180e\u180e b\x85\x85c\xa0 d\u3000\u3000e\x1c\x1c f\x00\x04g",
    "<s>the</s><|im_start|>user\nthe<|im_end|><|im_<|im_end|>",
    "the  <left>  the  <right>  the <both> \u3000<both>the",
    "word, swords word_ éword word9 (word) <a><a><b> <a><b",
    "aaaaaaa lllll ZZZZZ harbour unreachable",
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(use_regex: bool = True, add_prefix_space: bool = False) -> Json:
    flags = {"add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def split(pattern: Json, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def steps(*inner: Json) -> Json:
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(inner)}}


def added(content: str, *flags: str) -> Json:
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"content": content} | {name: name in flags for name in names}


def surround(single: str, ids: dict[str, int]) -> Json:
    pieces = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if name == "A"
        else {"SpecialToken": {"id": name, "type_id": 0}}
        for name in single.split()
    ]
    tokens = {name: {"id": name, "ids": [id_], "tokens": [name]} for name, id_ in ids.items()}
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}


def train() -> Json:
    """Merges are learned across word edges, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=560, initial_alphabet=alphabet, show_progress=False)
    windows = [text[start : start + 4] for text in TEXTS for start in range(len(text))]
    tokenizer.train_from_iterator(windows, trainer)
    base = json.loads(tokenizer.to_str())
    vocabulary = base["model"]["vocab"]
    vocabulary["Ġunreachable"] = len(vocabulary)
    controls = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    base["added_tokens"] = [{"id": len(vocabulary) + i} | added(c, "special") for i, c in enumerate(controls)]
    base["pre_tokenizer"] = byte_level()
    return base


def variants(base: Json) -> dict[str, tuple[Json, Json]]:
    """By name, a JSON merge patch for tokenizer.json, and tokenizer_config.json."""
    size = len(base["model"]["vocab"])
    ends = {"<s>": size, "</s>": size + 1}
    llama3_words = steps(split({"Regex": LLAMA3_PATTERN}), byte_level(use_regex=False))
    qwen_words = steps(split({"Regex": LLAMA3_PATTERN.replace("{1,3}", "")}), byte_level(use_regex=False))
    flagged = [
        added("<left>", "lstrip"),
        added("<right>", "rstrip", "special"),
        added("<both>", "lstrip", "rstrip"),
        added("word", "single_word"),
        added("<a>"),
        added("<a><b>"),
        added("cafe\u0301", "normalized"),
        added("<|im_end|>", "normalized", "special"),
        added("  ", "normalized"),
    ]
    without_z = {token: None for token in base["model"]["vocab"] if "Z" in token}
    kept_merges = [pair for pair in base["model"]["merges"] if "Z" not in "".join(pair)]
    missing = {"vocab": without_z, "merges": kept_merges}
    return {
        "gpt2": ({"post_processor": byte_level()}, {}),
        "merges_as_strings": (
            {"model": {"merges": [" ".join(pair) for pair in base["model"]["merges"]]}},
            {},
        ),
        "smollm2": (steps({"type": "Digits", "individual_digits": True}, byte_level()), {}),
        "digit_runs": (steps({"type": "Digits", "individual_digits": False}, byte_level(False, True)), {}),
        "llama3": (
            llama3_words
            | {
                "model": {"ignore_merges": True},
                "post_processor": {"type": "Sequence", "processors": [byte_level(), surround("<s> A", ends)]},
            },
            {"bos_token": "<s>", "add_bos_token": False},
        ),
        "bos_and_eos": ({"post_processor": surround("<s> A </s>", ends)}, {}),
        "qwen": (qwen_words | {"normalizer": {"type": "NFC"}}, {}),
        "nfkc": ({"normalizer": {"type": "NFKC"}}, {}),
        "nfd": ({"normalizer": {"type": "NFD"}}, {}),
        "nfkd": ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKD"}]}}, {}),
        "matches_kept": (steps(split({"Regex": r"[^\S\n]?\p{L}+"}, "Removed", True), byte_level(False)), {}),
        "literal_removed": (steps(split({"String": "."}, "Removed"), byte_level(False)), {}),
        "empty_matches": (steps(split({"Regex": r"\d*"}), byte_level(False)), {}),
        "token_flags": (
            {
                "normalizer": {"type": "NFC"},
                "added_tokens": [{"id": size + i} | t for i, t in enumerate(flagged)],
            },
            {},
        ),
        "bytes_dropped": ({"model": missing, "added_tokens": []}, {}),
        "bytes_unknown": ({"model": missing | {"unk_token": "?", "fuse_unk": True}, "added_tokens": []}, {}),
        "configured_prefix_space": (
            {},
            {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
            | dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<s>"),
        ),
        "configured_split": ({}, {"split_special_tokens": True}),
        "configured_tokens": (
            {},
            {
                "added_tokens_decoder": {
                    str(size + 3): added("<|im_end|>"),
                    str(size + 4): added("<left>", "lstrip", "special"),
                },
                "pad_token": "<right>",
                "additional_special_tokens": ["<both>", "<s>"],
            },
        ),
    }


def patched(target: Json, patch: Json) -> Json:
    result = dict(target)
    for key, value in patch.items():
        if value is None:
            del result[key]
        elif isinstance(value, dict):
            result[key] = patched(result.get(key) or {}, value)
        else:
            result[key] = value
    return result


def load(tokenizer_json: Json, config: Json) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer_json))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        return AutoTokenizer.from_pretrained(folder)


def main() -> None:
    base = train()
    pipelines = []
    for name, (patch, settings) in variants(base).items():
        config = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
        reference = load(patched(base, patch), config)
        ids = [reference.encode(text) for text in TEXTS]
        pipelines.append(
            {
                "name": name,
                "patch": patch,
                "config": config,
                "size": max(reference.get_vocab().values()) + 1,
                "ids": ids,
                "bare_ids": reference.encode(TEXTS[2], add_special_tokens=False),
                "decoded": reference.decode(ids[8] + ids[9], skip_special_tokens=True),
                "decoded_with_special": reference.decode(ids[8] + ids[9]),
            }
        )

    reference = load(base, {"tokenizer_class": "PreTrainedTokenizerFast"})
    generator = random.Random(0)
    noise = [[generator.randrange(limit) for _ in range(40)] for limit in (256, 256, 256, 600, 600, 600)]
    noise_cases = [{"ids": ids, "text": reference.decode(ids, skip_special_tokens=True)} for ids in noise]

    fixture = {"base": base, "texts": TEXTS, "noise": noise_cases, "pipelines": pipelines}
    text = json.dumps(fixture, separators=(",", ":")).replace('{"name":', '\n{"name":')
    (Path(__file__).parent / "fixtures" / "tokenizers.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
