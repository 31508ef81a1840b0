"""Writes fixtures/: files that torch.save wrote, and PEFT adapters for the tiny models with PEFT's results.

Needs torch, transformers and peft. The output is committed, so the tests need none of them.
"""

import shutil
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = Path(__file__).parents[1] / "fixtures"
PROMPT = [5, 80, 200, 33, 7, 150]

# Each adapter's name begins with its model's.
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama-plain": {"target_modules": ["q_proj", "v_proj", "down_proj"]},
    "llama-patterns": {
        "target_modules": ["k_proj", "up_proj"],
        "use_rslora": True,
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {"1.mlp.up_proj": 1, "^model.layers.0.self_attn.k_proj": 9},
        "bias": "lora_only",
        "modules_to_save": ["model.norm"],
    },
    "qwen3-embeddings": {"target_modules": ["embed_tokens"]},
    "qwen3-head": {"target_modules": ["lm_head"]},
    "gpt2-transposed": {"target_modules": ["c_proj"]},
}


def write_torch_files() -> None:
    folder = FIXTURES / "torch"
    folder.mkdir(parents=True)
    state = torch.nn.BatchNorm1d(2).state_dict()  # It has `_metadata`, and a count in 64 bits.
    block = torch.randn(4, 3, 5)
    state.update(
        block=block,
        tied=block,
        view=block[2],
        permuted=block.permute(2, 0, 1)[1::2],
        repeated=torch.randn(3).half().expand(2, 3),
        brain=torch.randn(3, 7).bfloat16().T,
        scalar=torch.tensor(2.5),
        empty=torch.zeros(0, 4),
        parameter=torch.nn.Parameter(torch.randn(1, 3)),
        mask=torch.ones(3, dtype=torch.bool),
    )
    floats = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
    save_file(
        {name: t.detach().contiguous().clone() for name, t in floats.items()}, folder / "expected.safetensors"
    )
    state.update(step=-(2**40), notes=[0.5, None, "text"])
    torch.save(state, folder / "zip.bin")
    torch.save(dict(state), folder / "protocol4.bin", pickle_protocol=4)
    torch.save(state, folder / "legacy.bin", _use_new_zipfile_serialization=False)

    # The same archive with every size and offset in the form that those past 4 GiB take.
    source = zipfile.ZipFile(folder / "zip.bin")
    with mock.patch("zipfile.ZIP64_LIMIT", -1), zipfile.ZipFile(folder / "zip64.bin", "w") as wide:
        for name in source.namelist():
            wide.writestr(zipfile.ZipInfo(name), source.read(name))


def write_adapter(name: str, settings: dict[str, Any]) -> None:
    folder = FIXTURES / name

    def base(dtype: Any) -> Any:
        return AutoModelForCausalLM.from_pretrained(MODELS / name.partition("-")[0], dtype=dtype)

    model = get_peft_model(base(torch.float32), LoraConfig(r=2, lora_alpha=3, **settings))
    # Multiples of 2^-10 make every sum exact, so that a merged weight's bits do not depend on the order.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randint(-200, 201, parameter.shape) / 1024 - parameter.data % 2**-10
    model.peft_config["default"].base_model_name_or_path = name.partition("-")[0]  # Not a path.
    model.save_pretrained(folder, safe_serialization=name != "gpt2-transposed", save_embedding_layers=False)
    (folder / "README.md").unlink()

    loaded = PeftModel.from_pretrained(base(torch.float32), folder)
    expected = {"logits": loaded(torch.tensor([PROMPT])).logits[0, -1].detach()}
    if name in ("llama-plain", "gpt2-transposed"):
        merged = PeftModel.from_pretrained(base("auto"), folder).merge_and_unload().state_dict()
        key = (
            "model.layers.1.self_attn.v_proj.weight"
            if "llama" in name
            else "transformer.h.1.attn.c_proj.weight"
        )
        expected[key] = merged[key][:8].clone()
    save_file(expected, folder / "expected.safetensors")


def main() -> None:
    for name in ("torch", *ADAPTERS):
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
    torch.manual_seed(0)
    write_torch_files()
    for name, settings in ADAPTERS.items():
        write_adapter(name, settings)


if __name__ == "__main__":
    main()
