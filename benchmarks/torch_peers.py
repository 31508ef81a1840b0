"""What PyTorch reaches, with random bf16 weights at real shapes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

Settings = dict[str, Any]
Layer = dict[str, Tensor]


def graph_ms(step: Callable[[], object]) -> float:
    """Median time of one replay of `step` captured as a CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    times: list[float] = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(5):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 5)
    return sorted(times)[3]


def random(*size: int, scale: float = 1.0) -> Tensor:
    return torch.empty(size, device="cuda", dtype=torch.bfloat16).normal_(std=scale)


def compiled_step_ms(settings: Settings, batch: int, tokens: int, context: int) -> float:
    """One step of a lean decoder: fused projections, torch.compile, one CUDA graph and no host work."""
    torch._inductor.config.coordinate_descent_tuning = True
    torch._dynamo.config.recompile_limit = 64
    hidden, mlp, head_size = settings["hidden_size"], settings["intermediate_size"], settings["head_dim"]
    kv_heads = settings["num_key_value_heads"]
    q_width, kv_width = settings["num_attention_heads"] * head_size, kv_heads * head_size
    layers = [
        {
            "norm1": random(hidden),
            "norm2": random(hidden),
            "qkv": random(q_width + 2 * kv_width, hidden, scale=0.02),
            "out": random(hidden, q_width, scale=0.02),
            "gate_up": random(2 * mlp, hidden, scale=0.02),
            "down": random(hidden, mlp, scale=0.02),
        }
        for _ in range(settings["num_hidden_layers"])
    ]
    table, final_norm = random(settings["vocab_size"], hidden, scale=0.02), random(hidden)

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, 1e-5)

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def before_attention(
        x: Tensor, w: Layer, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        batch, tokens, _ = x.shape
        parts = functional.linear(norm(x, w["norm1"]), w["qkv"]).split([q_width, kv_width, kv_width], -1)
        q, k, v = (p.view(batch, tokens, -1, head_size).transpose(1, 2) for p in parts)
        keys.copy_(rotate(k, cos, sin))
        values.copy_(v)
        return rotate(q, cos, sin)

    def after_attention(x: Tensor, attended: Tensor, w: Layer) -> Tensor:
        x = x + functional.linear(attended.transpose(1, 2).flatten(2), w["out"])
        gate, up = functional.linear(norm(x, w["norm2"]), w["gate_up"]).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, w["down"])

    def head(x: Tensor) -> Tensor:
        return functional.linear(norm(x[:, -1], final_norm), table).argmax(-1)

    before, after, last = (
        torch.compile(part, dynamic=False) for part in (before_attention, after_attention, head)
    )
    caches = [[random(batch, kv_heads, context, head_size) for _ in "kv"] for _ in layers]
    ids = torch.randint(settings["vocab_size"], (batch, tokens), device="cuda")
    cos, sin = (random(tokens, head_size // 2, scale=0.7) for _ in "cs")

    def step() -> Tensor:
        x = table[ids]
        for w, (keys, values) in zip(layers, caches, strict=True):
            q = before(x, w, cos, sin, keys[:, :, -tokens:], values[:, :, -tokens:])
            attended = functional.scaled_dot_product_attention(
                q, keys, values, is_causal=tokens > 1, enable_gqa=True
            )
            x = after(x, attended, w)
        return last(x)

    times = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            times.append(graph_ms(step))
    return min(times)


def cudnn_attention_us(prefill: bool, head_size: int, batch: int, length: int) -> float:
    """32 query and 8 KV heads. Decode goes through 32 contiguous caches in turn, to get past the L2."""
    layers = 1 if prefill else 32
    q = random(batch, 32, length if prefill else 1, head_size)
    caches = [[random(batch, 8, length, head_size) for _ in "kv"] for _ in range(layers)]
    attend = functional.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        ms = graph_ms(lambda: [attend(q, *cache, is_causal=prefill, enable_gqa=True) for cache in caches])
    return 1e3 * ms / layers


def best_seconds(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def random_model(outline: dict[str, Any], device: str) -> PreTrainedModel:
    """In bf16. Its weights repeat a pool of noise, which is quicker than drawing each."""
    sizes = {key: value for key, value in outline["config"].items() if not key.startswith("rope")}
    with torch.device(device), no_init_weights():
        config = AutoConfig.for_model(outline["family"], **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        noise = (torch.randn(1_000_003) * 0.02).bfloat16()
    model.tie_weights()
    for weight in model.parameters():
        if weight.dim() > 1:
            for part in weight.data.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)])
    return model


def transformers_prefill_rate(model: PreTrainedModel, tokens: int) -> float:
    """Tokens a second on the CPU, with the logits of the last token alone."""
    prompt = torch.randint(model.config.vocab_size, (1, tokens))
    return tokens / best_seconds(lambda: model(prompt, logits_to_keep=1), "cpu")


def cpu_bf16_flops() -> float:
    """The best of a few large products."""
    squares = [torch.randn(size, size).bfloat16() for size in (1024, 2048, 3072, 4096)]
    return max(
        2 * len(each) ** 3 / best_seconds(partial(torch.nn.functional.linear, each, each), "cpu")
        for each in squares
    )


def read_bytes_per_second(device: str) -> float:
    """The faster of a large sum and a large copy, counting bytes read and written."""
    source = torch.randn(1 << (31 if device == "cuda" else 28), device=device)
    target = torch.empty_like(source)
    copy_seconds = best_seconds(lambda: target.copy_(source), device) / 2
    return float(source.nbytes / min(best_seconds(source.sum, device), copy_seconds))
