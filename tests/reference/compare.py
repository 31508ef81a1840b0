"""Compares stagecraft with transformers on the same files, and exits non-zero if it is out of tolerance.

compare.py text MODEL BACKEND...   greedy text for ten prompts, and the logits of one of them
compare.py shapes BACKEND...       the logits of random weights at real shapes

A BACKEND is native, the GPU in bfloat16 or float16, or the CPU as in cpu_float32 or avx2_bfloat16. It needs
torch, transformers and a test build, whose programs it looks for in $STAGECRAFT_BIN or build/bin.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, logging

BIN = Path(os.environ.get("STAGECRAFT_BIN", Path(__file__).parents[2] / "build" / "bin"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEW_TOKENS = 64
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    'def fibonacci(n):\n    """Return the n-th Fibonacci number."""\n',
    "Q: Why is the sky blue?\nA:",
    "1, 1, 2, 3, 5, 8, 13,",
    "Dear Professor Okafor,\n\nI am writing to ask",
    "El niño comió una manzana y después",
    "東京は日本の首都です。 Tokyo 😊 is",
    "A",
    "An exception is raised when the interpreter detects an error. " * 22 + "In short, the statement",
]


def stagecraft(*arguments):
    return subprocess.run(
        [BIN / "stagecraft", *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def type_of(backend: str) -> str:
    return "float32" if backend == "native" else backend.rpartition("_")[2]


def flags_of(backend: str) -> list[str]:
    if backend == "native":
        return ["--backend", "native"]
    where = backend.rpartition("_")[0]
    forced = [] if where in ("", "cpu") else ["--instructions", where]
    return ["--backend", "cpu" if where else "cuda", "--dtype", type_of(backend), *forced]


def reference(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).eval()


def logits_of(model, ids):
    return model(torch.tensor([ids], device=DEVICE)).logits[0].float().cpu().numpy()


def rms(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def check_logits(label, folder, ids, exact, backend):
    """Returns whether prefill and decode are in tolerance, and the largest error that is."""
    with tempfile.NamedTemporaryFile() as file:
        command = [BIN / "dump_logits", folder, backend, file.name]
        subprocess.run(command, input=" ".join(map(str, ids)), text=True, check=True)
        ours = np.fromfile(file.name, dtype=np.float32).reshape(2, *exact.shape)
    if type_of(backend) == "float32":
        errors, limit = [float(np.abs(part - exact).max()) for part in ours], 1e-4 * float(np.ptp(exact))
        largest, measure = limit, "largest error; 1e-4 of the range is"
    else:
        theirs = logits_of(reference(folder, getattr(torch, type_of(backend))), ids) - exact
        errors, limit = [rms(part - exact) for part in ours], 1.5 * rms(theirs)
        largest, measure = float(np.abs(theirs).max()), "rms error; 1.5 times transformers' is"
    same = np.array_equal(*ours)
    passed = same and all(error <= limit for error in errors)
    verdict = "ok" if passed else "FAILED"
    print(f"{label} {backend}: {errors[0]:.2e} {measure} {limit:.2e}; same bits in decode: {same}: {verdict}")
    return passed, largest


def greedy(folder, backend):
    flags = flags_of(backend)
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)
        file.flush()
        flags += ["--model", folder, "--prompts", file.name, "--max-tokens", str(NEW_TOKENS), "--ignore-eos"]
        return [json.loads(line) for line in stagecraft("generate", *flags).split("\n") if line]


def text(name, *backends):
    folder = (
        name
        if Path(name).is_dir()
        else snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"], ignore_patterns=["*/*"])
    )
    tokenizer, model = Tokenizer.from_file(f"{folder}/tokenizer.json"), reference(folder, torch.float32)
    model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=DEVICE)
        expected.append(model.generate(ids, attention_mask=torch.ones_like(ids))[0, len(prompt) :].tolist())
    longest = prompts[-1] + expected[-1]
    passed = True
    for backend in backends:
        within, noise = check_logits(Path(name).name, folder, longest, logits_of(model, longest), backend)
        results = greedy(folder, backend)
        equal = sum(result["token_ids"] == ids for result, ids in zip(results, expected, strict=True))
        # In 16 bits a near tie may go the other way, so each token is judged in the text that came before it.
        gap = 0.0
        for result, prompt in zip(results, prompts, strict=True):
            within &= result["prompt_token_ids"] == prompt
            rows = logits_of(model, prompt + result["token_ids"])[len(prompt) - 1 : -1]
            gap = max(gap, float((rows.max(-1) - rows[range(NEW_TOKENS), result["token_ids"]]).max()))
        within &= equal == len(PROMPTS) if type_of(backend) == "float32" else gap <= noise
        print(
            f"  {equal} of {len(PROMPTS)} texts equal fp32's; the worst token is {gap:.3f} below fp32's best",
            end="",
        )
        print(f" (allowed: {noise:.3f}): {'ok' if within else 'FAILED'}")
        print(f"  {PROMPTS[3]!r} -> {results[3]['text'][:110]!r}")
        passed &= within
    return passed


def shapes(*backends):
    configs = {"gpt2": AutoConfig.for_model("gpt2")}
    for name in ("smollm2-135m", "qwen3-0.6b", "llama-3.2-1b", "llama-3.1-8b"):
        report = json.loads(stagecraft("inspect", "--json", "--shape", name))
        settings = report["config"]
        settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 500000.0}
        del settings["rope_type"], settings["rope_theta"]
        if name.startswith("llama"):
            scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            settings["rope_parameters"] |= {
                "rope_type": "llama3",
                "original_max_position_embeddings": 8192,
                **scaling,
            }
        if name == "llama-3.1-8b":
            name, settings["num_hidden_layers"] = "llama-3.1-8b (4 layers)", 4
        configs[name] = AutoConfig.for_model(report["family"], **settings)
    passed = True
    for name, config in configs.items():
        torch.manual_seed(0)
        ids = torch.randint(config.vocab_size, (300,)).tolist()
        with tempfile.TemporaryDirectory() as folder:
            with torch.device(DEVICE):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            exact = logits_of(reference(folder, torch.float32), ids)
            for backend in backends:
                passed &= check_logits(name, folder, ids, exact, backend)[0]
    return passed


if __name__ == "__main__":
    jobs = {"text": text, "shapes": shapes}
    if len(sys.argv) < 3 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with torch.no_grad():
        sys.exit(0 if jobs[sys.argv[1]](*sys.argv[2:]) else 1)
