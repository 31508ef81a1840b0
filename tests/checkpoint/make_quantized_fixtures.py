"""Writes fixtures/quantized/: a tiny model in each published layout, packed by its makers' own code.

Needs torch, transformers, accelerate and compressed-tensors, and auto-gptq and autoawq, for which
`pip install --no-deps` is enough. The output is committed, so the tests need none of them.

The makers' code also dequantises, and transformers runs the result. Every tensor in expected.safetensors
is F32: `token_ids`, their `logits`, and the root-mean-square `error_bfloat16` and `error_float16` of runs
in those types. `checksums.json` has the CRC-32 of each dequantised matrix, in fp32 and without -0.
"""

import importlib
import importlib.util
import json
import shutil
import sys
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors.compressors.naive_quantized import NaiveQuantizationCompressor
from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

FIXTURES = Path(__file__).parent / "fixtures" / "quantized"
VOCABULARY_SIZE = 16
SEQUENCE_LENGTH = 40

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]
# From a module's name, its [outputs, inputs] and the config: its tensors and the values they stand for.
Packer = Callable[[str, torch.Tensor, Settings], tuple[Tensors, torch.Tensor] | None]

LLAMA: Settings = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
}
WIDER = LLAMA | {"intermediate_size": 128}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2}
GPT2: Settings = {
    "model_type": "gpt2",
    "n_embd": 64,
    "n_head": 2,
    "n_inner": 64,
    "n_layer": 1,
    "n_positions": 64,
}


def makers_module(name: str) -> Any:
    """Imports one module without running its packages, which need a GPU and an older transformers."""
    top, *rest = name.split(".")
    folder = Path(sys.modules[top].__path__[0] if top in sys.modules else package_folder(top))
    for depth in range(len(rest)):
        package = types.ModuleType(".".join([top, *rest[:depth]]))
        package.__path__ = [str(folder.joinpath(*rest[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name)
    return Path(spec.origin).parent


def column_groups(name: str, columns: int, size: int, shuffled: bool) -> torch.Tensor:
    """Modules that share an input share its order, as they do after calibration."""
    kinds = ("self_attn.", "o_proj", "down_proj")
    generator = torch.Generator().manual_seed(sum(kind in name for kind in kinds) + columns * ("mlp" in name))
    return (torch.randperm(columns, generator=generator) if shuffled else torch.arange(columns)) // size


def rounded_linear(
    weight: torch.Tensor, groups: torch.Tensor, bits: int, symmetric: bool
) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """A linear whose values lie on a grid, and that grid's scales and zeros as [outputs, groups]."""
    grouped = weight[:, groups.argsort()].unflatten(1, (int(groups.max()) + 1, -1))
    high = grouped.abs().amax(2) if symmetric else grouped.amax(2)
    low = -high if symmetric else grouped.amin(2)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(*weight.T.shape, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def pack_gptq(name: str, weight: torch.Tensor, settings: Settings) -> tuple[Tensors, torch.Tensor]:
    rows, columns = weight.shape
    bits, size = settings["bits"], settings["group_size"]
    groups = column_groups(name, columns, size if size > 0 else columns, settings["desc_act"])
    module = makers_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, size, columns, rows, bias=False
    )
    module.pack(*rounded_linear(weight, groups, bits, settings["sym"]), groups.int())
    tensors = module.state_dict() | {"scales": module.scales.half(), "bias": torch.zeros(rows).half()}
    if settings.get("checkpoint_format") == "gptq_v2":  # As GPTQModel converts.
        tensors["qzeros"] = tensors["qzeros"] + (0x11111111 if bits == 4 else 0x01010101)
    return tensors, module(torch.eye(columns)).T


def pack_awq(name: str, weight: torch.Tensor, settings: Settings) -> tuple[Tensors, torch.Tensor]:
    size = settings["group_size"]
    linear, scales, zeros = rounded_linear(
        weight, column_groups(name, weight.shape[1], size, False), 4, False
    )
    gemm = makers_module("awq.modules.linear.gemm")
    module = gemm.WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
    values = gemm.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, size)
    return module.state_dict(), values.T


def pack_fp8(
    name: str, weight: torch.Tensor, settings: Settings, scale: str = "weight_scale"
) -> tuple[Tensors, torch.Tensor] | None:
    if name in settings.get("ignored_layers", []):
        return None
    by_row = settings["quant_method"] == "fbgemm_fp8"
    block = (1, weight.shape[1]) if by_row else settings.get("weight_block_size")
    owner = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    codes, scales = Fp8Quantize(owner).convert({"m.weight": weight}).values()
    tensors = {"weight": codes, scale: scales if block else scales.reshape(())}
    if settings.get("activation_scheme") == "static":
        tensors["input_scale"] = torch.tensor(0.02)
    if "kv_cache_scheme" in settings and name.endswith("k_proj"):
        tensors["k_scale"] = torch.tensor(0.03)
    return tensors, Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)


def pack_compressed(
    name: str, weight: torch.Tensor, settings: Settings
) -> tuple[Tensors, torch.Tensor] | None:
    if any(match_name(name, pattern) for pattern in settings["ignore"]):
        return None
    groups = list(settings["config_groups"].values())
    named = [group for group in groups if any(match_name(name, target) for target in group["targets"])]
    options = dict((named or groups)[0]["weights"])
    reorders = options.pop("actorder", None) == "group"
    args = QuantizationArgs(**options)
    rows, columns = weight.shape
    height, width = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size or columns,
    )
    g_idx = column_groups(name, columns, width, reorders)
    # The package no longer takes `weight_g_idx`. Until then it sorted the columns by it, as is done here.
    order = g_idx.argsort(stable=True)
    blocks = weight[:, order].reshape(rows // height, height, -1, width)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    if args.strategy == "tensor":
        scale, zero = scale.reshape(1), zero.reshape(1)
    packs = settings["format"] == "pack-quantized"
    compressor = PackedQuantizationCompressor if packs else NaiveQuantizationCompressor
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    plain = {"weight": weight[:, order], "weight_scale": scale.bfloat16().float(), "weight_zero_point": zero}
    tensors = compressor.compress(plain, scheme)
    values = compressor.decompress(tensors, scheme)["weight"][:, order.argsort()]
    if reorders:
        codes = unpack_from_int32(tensors["weight_packed"], args.num_bits, weight.shape)
        tensors["weight_packed"] = pack_to_int32(codes[:, order.argsort()], args.num_bits)
        tensors["weight_g_idx"] = g_idx.int()
    return tensors | {"weight_scale": scale.bfloat16()}, values


@dataclass(frozen=True)
class Fixture:
    pack: Packer
    quantization: Settings
    model: Settings
    dtype: torch.dtype
    is_older: bool = False  # With quantize_config.json and pytorch_model.bin.


def gptq(model: Settings = LLAMA, is_older: bool = False, **changes: Any) -> Fixture:
    settings = {"bits": 4, "group_size": 32, "sym": True, "desc_act": False} | changes
    method = {} if is_older else {"quant_method": "gptq"}
    return Fixture(pack_gptq, settings | method, model, torch.float16, is_older)


def awq(model: Settings, size: int) -> Fixture:
    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM", "zero_point": True}
    return Fixture(pack_awq, settings, model, torch.float16)


def fp8(pack: Packer = pack_fp8, **changes: Any) -> Fixture:
    return Fixture(pack, {"quant_method": "fp8"} | changes, LLAMA, torch.bfloat16)


def compressed(layout: str, groups: dict[str, Settings], ignore: tuple[str, ...] = ()) -> Fixture:
    listed = [{"targets": [target], "weights": weights} for target, weights in groups.items()]
    settings = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {f"group_{i}": group for i, group in enumerate(listed)},
        "ignore": ["lm_head", *ignore],
    }
    return Fixture(pack_compressed, settings, LLAMA, torch.bfloat16)


def scheme(bits: int, strategy: str, **more: Any) -> Settings:
    return {"num_bits": bits, "type": "int", "symmetric": True, "strategy": strategy} | more


LAYOUTS = {
    "gptq": gptq(),
    "gptq_ordered": gptq(is_older=True, sym=False, desc_act=True),
    "gptq_v2": gptq(bits=8, group_size=-1, sym=False, checkpoint_format="gptq_v2"),
    "gptq_gpt2": gptq(GPT2),
    "awq": awq(WIDER, 64),
    "awq_experts": awq(MIXTRAL, 32),
    "fp8_tensor": fp8(
        activation_scheme="static",
        kv_cache_scheme="static",
        ignored_layers=["model.layers.0.self_attn.o_proj"],
    ),
    "fp8_block": fp8(partial(pack_fp8, scale="weight_scale_inv"), fmt="e4m3", weight_block_size=[32, 32]),
    "fp8_channel": fp8(quant_method="fbgemm_fp8"),
    "pack": compressed(
        "pack-quantized",
        {
            "Linear": scheme(4, "group", group_size=32),
            r"re:.*\.(o|down)_proj$": scheme(8, "channel", symmetric=False),
        },
        ignore=("re:.*[k]_proj",),
    ),
    "pack_ordered": compressed(
        "pack-quantized", {"Linear": scheme(4, "group", group_size=32, symmetric=False, actorder="group")}
    ),
    "float": compressed(
        "float-quantized",
        {
            "Linear": scheme(8, "channel", type="float"),
            "re:.*mlp.*": scheme(8, "block", type="float", block_structure=[32, 32]),
            "re:.*o_proj": scheme(8, "tensor", type="float"),
        },
    ),
    "int": compressed(
        "int-quantized",
        {
            "Linear": scheme(8, "channel"),
            "re:.*mlp.*": scheme(8, "group", group_size=32, symmetric=False),
            "re:.*o_proj": scheme(4, "group", group_size=32),
        },
    ),
}


def write_plain(fixture: Fixture, folder: Path) -> None:
    """Weights large enough that each part of the model has a visible share in the logits."""
    config = AutoConfig.for_model(**fixture.model, vocab_size=VOCABULARY_SIZE, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            parameter.normal_(0.0, 1.2 * parameter.shape[1] ** -0.5)
        elif name.endswith(".bias"):
            parameter.normal_(0.0, 0.1)
        else:
            parameter.uniform_(0.5, 1.5)
    model.to(fixture.dtype).save_pretrained(folder)


def write_expected(plain: Path, folder: Path) -> None:
    token_ids = torch.randint(1, VOCABULARY_SIZE, (SEQUENCE_LENGTH,))

    def logits(dtype: torch.dtype) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(plain, dtype=dtype, attn_implementation="eager")
        return model.eval()(token_ids[None]).logits[0].float()

    expected = {"token_ids": token_ids.float(), "logits": logits(torch.float32)}
    for name, dtype in {"bfloat16": torch.bfloat16, "float16": torch.float16}.items():
        expected[f"error_{name}"] = (logits(dtype) - expected["logits"]).square().mean().sqrt().reshape(1)
    save_file(expected, folder / "expected.safetensors")


def write_fixture(fixture: Fixture, plain: Path, folder: Path) -> None:
    write_plain(fixture, plain)
    values = load_file(plain / "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in values.items()}
    checksums = {}
    for name, weight in stored.copy().items():
        module = name.removesuffix(".weight")
        if weight.dim() != 2 or module.endswith(("embed_tokens", "wte", "wpe", ".gate")):
            continue
        is_conv = fixture.model is GPT2
        packed = fixture.pack(module, (weight.T if is_conv else weight).float(), fixture.quantization)
        if packed is None:
            continue
        del stored[name]
        stored = {f"{module}.{key}": tensor.contiguous() for key, tensor in packed[0].items()} | stored
        values[name] = (packed[1].T if is_conv else packed[1]).contiguous()
        checksums[name] = zlib.crc32((packed[1] + 0.0).contiguous().numpy().tobytes())
    save_file({name: tensor.float() for name, tensor in values.items()}, plain / "model.safetensors")

    folder.mkdir(parents=True)
    config = json.loads((plain / "config.json").read_text())
    files = {"config.json": config, "checksums.json": checksums}
    if fixture.is_older:
        files["quantize_config.json"] = fixture.quantization
        torch.save(stored, folder / "pytorch_model.bin")
    else:
        config["quantization_config"] = fixture.quantization
        save_file(stored, folder / "model.safetensors")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content) + "\n")
    write_expected(plain, folder)


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    torch.set_grad_enabled(False)
    for name, fixture in LAYOUTS.items():
        torch.manual_seed(0)
        with TemporaryDirectory() as plain:
            write_fixture(fixture, Path(plain), FIXTURES / name)


if __name__ == "__main__":
    main()
