"""Writes fixtures/tokenizers.json: two small vocabularies in many pipelines, with the references' results.

Needs tokenizers, transformers, sentencepiece and protobuf. The output is committed, so the tests need none.
"""

import io
import itertools
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer, sentencepiece_model_pb2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

Json = dict[str, Any]
FIXTURES = Path(__file__).parent / "fixtures"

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
    "▁the ▁ (a|b)...?! «$5+½» мир, 1234567。<unk> <0x41>",
    "<mark>the<mark> the <mark><mark>",
    "l" * 150 + "a" * 149 + " " * 70 + "theferryleftthe" * 9,
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BLOOM_PATTERN = " ?[^(\\s|[.,!?…。\uff0c、।\u06d4،])]+"
BEHAVIORS = ("Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext")


def byte_level(use_regex: bool = True, add_prefix_space: bool = False) -> Json:
    flags = {"add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def split(pattern: Json, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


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
        "bloom": (steps(split({"Regex": BLOOM_PATTERN}), byte_level(False)), {}),
        "falcon": (
            steps(
                {"type": "Punctuation", "behavior": "Contiguous"},
                byte_level(),
                {"type": "Digits", "individual_digits": False},
                split({"Regex": "[0-9][0-9][0-9]"}),
            ),
            {},
        ),
        "punctuation": (steps({"type": "Punctuation"}, byte_level(False)), {}),
        **{
            f"{behavior}_{invert}": (
                steps(split({"Regex": "[ .l]"}, behavior, invert), byte_level(False)),
                {},
            )
            for behavior in BEHAVIORS
            for invert in (False, True)
        },
        "replaced": ({"normalizer": replace({"Regex": r"\A +|l+|e\z"}, "-")}, {}),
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


def train_pieces() -> Any:
    """A SentencePiece model with Llama's settings, a user-defined piece and pieces whose scores tie."""
    stored = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[2:5] * 3 + TEXTS[10:13]),
        model_writer=stored,
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_by_whitespace=False,
        user_defined_symbols=["<mark>"],
        minloglevel=2,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(stored.getvalue())
    known = {piece.piece for piece in model.pieces}
    for run in ("▁▁", "▁▁▁", "▁▁▁▁▁", "ll", "lll", "lllll"):
        if run not in known:
            model.pieces.add(piece=run)
    for piece in model.pieces:
        if len(piece.piece) > 1 and set(piece.piece) in ({"▁"}, {"l"}):
            piece.score = -1e9
    return model


def as_tokenizer_json(model: Any) -> Json:
    """The same vocabulary with Llama 2's pipeline."""
    vocabulary = {piece.piece: id_ for id_, piece in enumerate(model.pieces)}
    cuts = [[token[:at], token[at:]] for token in vocabulary for at in range(1, len(token))]
    merges = [cut for cut in cuts if cut[0] in vocabulary and cut[1] in vocabulary]
    flags = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {
        "added_tokens": [{"id": i} | added(c, "special") for i, c in enumerate(("<unk>", "<s>", "</s>"))],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace({"String": " "}, "▁")],
        },
        "post_processor": surround("<s> A", {"<s>": 1}),
        "decoder": {
            "type": "Sequence",
            "decoders": [replace({"String": "▁"}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges} | flags,
    }


def piece_variants(base: Json) -> dict[str, tuple[Json, Json]]:
    """As `variants`, for the vocabulary of pieces."""

    def metaspace(**settings: Any) -> Json:
        step = {"type": "Metaspace", "replacement": "▁"} | settings
        return {"normalizer": None, "pre_tokenizer": step}

    def both_ways(**settings: Any) -> Json:
        patch = metaspace(**settings)
        return patch | {"decoder": patch["pre_tokenizer"] | {"decoders": None}}

    normalized = [token | {"normalized": True} for token in base["added_tokens"]]
    mark = {"id": 3} | added("<mark>", "normalized")
    patches = {
        "llama2": {},
        "llama2_normalized_tokens": {"added_tokens": normalized},
        "phi3": {"added_tokens": [token | {"rstrip": True} for token in base["added_tokens"]]},
        "mistral": metaspace(prepend_scheme="first", split=False) | {"added_tokens": [*normalized, mark]},
        "gemma": {
            "normalizer": replace({"String": " "}, "▁") | {"normalizers": None},
            "pre_tokenizer": split({"String": " "}, "MergedWithPrevious"),
            "decoder": {"decoders": base["decoder"]["decoders"][:3]},
        },
        "metaspace_old_spelling": both_ways(add_prefix_space=True),
        "metaspace_never": both_ways(prepend_scheme="never"),
        "metaspace_after_a_cut": {"normalizer": None}
        | steps(split({"String": "e"}), metaspace(prepend_scheme="first")["pre_tokenizer"]),
        "unknown_unfused": {"model": {"byte_fallback": False, "fuse_unk": False}},
    }
    return {name: (patch, {}) for name, patch in patches.items()}


def sentencepiece_cases(model: Any) -> list[Json]:
    """A message appended to a protobuf overrides its fields, so each case is the file and a short tail."""
    cases = []
    for prefix, squeeze in ((True, False), (False, False), (True, True), (False, True)):
        rules = {"add_dummy_prefix": prefix, "remove_extra_whitespaces": squeeze}
        tail = sentencepiece_model_pb2.ModelProto(normalizer_spec=rules).SerializeToString()
        reference = SentencePieceProcessor(model_proto=model.SerializeToString() + tail)
        ids = reference.encode(TEXTS)
        cases.append({"tail": list(tail), "ids": ids, "decoded": reference.decode(ids[2] + ids[6])})
    return cases


def split_file_cases(base: Json) -> list[Json]:
    """What transformers makes of vocab.json and merges.txt beside these other files."""
    opt = {"add_bos_token": True, "bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>"}
    size = len(base["model"]["vocab"])
    folders: list[Json] = [
        {"config.json": {"model_type": "gpt2"}},
        {"config.json": {"model_type": "gpt_neox"}},
        {"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"} | opt},
        {"tokenizer_config.json": {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}},
        {
            "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True},
            "special_tokens_map.json": {"eos_token": "<|im_end|>"},
            "added_tokens.json": {"<|im_end|>": size + 1, "<left>": size},
        },
    ]
    cases = []
    for files in folders:
        merges = "".join(f"{left} {right}\n" for left, right in base["model"]["merges"])
        texts = {name: json.dumps(content) for name, content in files.items()}
        reference = load_files(
            texts | {"vocab.json": json.dumps(base["model"]["vocab"]), "merges.txt": merges}
        )
        ids = [reference.encode(text) for text in TEXTS]
        decoded = reference.decode(ids[8] + ids[9], skip_special_tokens=True)
        cases.append({"files": files, "ids": ids, "size": len(reference), "decoded": decoded})
    return cases


def patched(target: Json, patch: Json) -> Json:
    result = dict(target)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = patched(result.get(key) or {}, value)
        else:
            result[key] = value
    return result


def load_files(files: dict[str, str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        return AutoTokenizer.from_pretrained(folder)


def load(tokenizer_json: Json, config: Json) -> Any:
    return load_files(
        {"tokenizer.json": json.dumps(tokenizer_json), "tokenizer_config.json": json.dumps(config)}
    )


def main() -> None:
    base = train()
    pieces = train_pieces()
    (FIXTURES / "tokenizer.model").write_bytes(pieces.SerializeToString())
    bases = {"base": base, "pieces": as_tokenizer_json(pieces)}
    chosen = [("base", *item) for item in variants(base).items()]
    chosen += [("pieces", *item) for item in piece_variants(bases["pieces"]).items()]
    pipelines = []
    long_runs = []
    for base_name, name, (patch, settings) in chosen:
        config = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
        reference = load(patched(bases[base_name], patch), config)
        ids = [reference.encode(text) for text in TEXTS]
        for unit in "Z\nl " if name in ("qwen", "llama2") else "":
            runs = [[id_, len(list(run))] for id_, run in itertools.groupby(reference.encode(unit * 131072))]
            long_runs.append({"name": name, "unit": unit, "runs": runs})
        # `tokenizers` fails to skip a special token that normalizing respells, so those go first.
        respelled = (0, 1, 2) if name == "llama2_normalized_tokens" else ()
        marked = [id_ for id_ in ids[8] + ids[9] if id_ not in respelled]
        pipelines.append(
            {
                "name": name,
                "base": base_name,
                "patch": patch,
                "config": config,
                "size": max(reference.get_vocab().values()) + 1,
                "ids": ids,
                "bare_ids": reference.encode(TEXTS[2], add_special_tokens=False),
                "decoded": reference.decode(marked, skip_special_tokens=True),
                "decoded_with_special": reference.decode(ids[8] + ids[9]),
            }
        )

    reference = load(base, {"tokenizer_class": "PreTrainedTokenizerFast"})
    generator = random.Random(0)
    noise = [[generator.randrange(limit) for _ in range(40)] for limit in (256, 256, 256, 600, 600, 600)]
    noise_cases = [{"ids": ids, "text": reference.decode(ids, skip_special_tokens=True)} for ids in noise]

    reference = SentencePieceProcessor(model_proto=pieces.SerializeToString())
    noise = [[generator.choice((4, 132, 228)) + generator.randrange(64) for _ in range(60)] for _ in range(6)]
    piece_noise = [{"ids": [100, *ids], "text": reference.decode([100, *ids])} for ids in noise]

    fixture = bases | {
        "texts": TEXTS,
        "noise": noise_cases,
        "piece_noise": piece_noise,
        "sentencepiece": sentencepiece_cases(pieces),
        "split_files": split_file_cases(base),
        "long_runs": long_runs,
        "pipelines": pipelines,
    }
    text = json.dumps(fixture, separators=(",", ":")).replace('{"name":', '\n{"name":')
    (FIXTURES / "tokenizers.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
