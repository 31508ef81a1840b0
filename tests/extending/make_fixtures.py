"""Records what transformers gives for the tiny Llama with each change that the guides make."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import GraniteConfig, GraniteForCausalLM, LlamaForCausalLM

HERE = Path(__file__).parent
LLAMA = HERE.parent / "fixtures" / "llama"
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.08,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}


def llama():
    return LlamaForCausalLM.from_pretrained(LLAMA, dtype=torch.float32, attn_implementation="eager")


def convolved(filters):
    model = llama()
    for layer, weight in zip(model.model.layers, filters, strict=True):
        layer.register_forward_hook(
            lambda _, __, x, w=weight: (
                x + functional.conv1d(functional.pad(x.mT, (3, 0)), w, groups=len(w)).mT
            )
        )
    return model


def with_linear_mlp(weight):
    model = llama()
    model.model.layers[1].post_attention_layernorm = torch.nn.Identity()
    model.model.layers[1].mlp = torch.nn.Linear(*weight.shape, bias=False)
    model.model.layers[1].mlp.weight.data = weight
    return model


def with_hard_swish():
    model = llama()
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.Hardswish()
    return model


def with_short_memory(length, recent):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    seen = (key <= query) & ((key < 4) | (query - key < recent))
    mask = torch.zeros(1, 1, length, length).masked_fill(~seen, -torch.inf)
    model = llama()
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"attention_mask": mask}), with_kwargs=True
    )
    return model


def granite():
    settings = json.loads((LLAMA / "config.json").read_text()) | MULTIPLIERS
    del settings["model_type"]
    model = GraniteForCausalLM(GraniteConfig(**settings)).float().eval()
    model.load_state_dict(llama().state_dict())
    return model


def main():
    torch.manual_seed(5)
    torch.set_grad_enabled(False)
    ids = torch.randint(1, 301, (1, 150))
    filters = [0.4 * torch.randn(96, 1, 4) for _ in range(2)]
    mlp = 0.1 * torch.randn(96, 96)
    models = {
        "plain": llama(),
        "convolved": convolved(filters),
        "linear_mlp": with_linear_mlp(mlp),
        "hard_swish": with_hard_swish(),
        "short_memory": with_short_memory(150, 20),
        "granite": granite(),
    }
    expected = {"ids": ids[0].float()}
    for name, model in models.items():
        expected[name] = model(ids).logits[0, ::16].clone()
        rounded = model.bfloat16()
        if name == "convolved":
            rounded = convolved([weight.bfloat16() for weight in filters]).bfloat16()
        # The cast rounds the rotary frequencies too, which loading in bfloat16 does not.
        rounded.model.rotary_emb = llama().model.rotary_emb
        expected[f"{name}.bfloat16"] = rounded(ids).logits[0, ::16].float().clone()
    folder = HERE / "fixtures"
    folder.mkdir(exist_ok=True)
    save_file(expected, folder / "expected.safetensors")
    save_file({f"conv.{i}.weight": w for i, w in enumerate(filters)}, folder / "convolution.safetensors")
    save_file({"mlp.weight": mlp}, folder / "mlp.safetensors")
    (folder / "granite.json").write_text(json.dumps(MULTIPLIERS | {"model_type": "granite"}) + "\n")


if __name__ == "__main__":
    main()
