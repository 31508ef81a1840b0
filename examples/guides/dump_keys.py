"""Usage: dump_keys.py MODEL TEXT FILE

Saves a transformers model's hidden states and logits under the names that `stagecraft check --against` reads.
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name: str, text: str, path: str) -> None:
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        result = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            ids, output_hidden_states=True
        )
    # The last hidden state has been through the final norm.
    keys = {f"layers.{i}.output": state[0] for i, state in enumerate(result.hidden_states[1:-1])}
    save_file(keys | {"logits": result.logits[0]}, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
