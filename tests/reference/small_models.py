"""Makes trained checkpoints that are small enough to carry to a machine with no network, for compare.py.

small_models.py cut-gpt2 FOLDER      GPT-2's first two layers and first 4096 tokens, in float16
small_models.py train-llama FOLDER   a Llama trained for a minute on Python's language reference
"""

import json
import sys
import time
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

VOCABULARY = 4096


def save(folder, model, tokenizer):
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    for config in (model.config, model.generation_config):
        config.bos_token_id = config.eos_token_id = None
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def cut_gpt2(folder):
    name = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(name, n_layer=2, dtype=torch.float16)
    model.resize_token_embeddings(VOCABULARY)
    bpe = json.loads(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())["model"]
    vocabulary = {token: index for token, index in bpe["vocab"].items() if index < VOCABULARY}
    merges = [tuple(pair) for pair in bpe["merges"] if "".join(pair) in vocabulary]
    save(folder, model, Tokenizer(models.BPE(vocabulary, merges)))


def train_llama(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = "\n".join(dict.fromkeys(topics.values()))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=1024, initial_alphabet=alphabet, show_progress=False)
    )
    ids = torch.tensor(tokenizer.encode(text).ids, device=device)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(), num_hidden_layers=4, attention_dropout=0.1, **sizes
    )
    model = AutoModelForCausalLM.from_config(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    windows, deadline = ids.unfold(0, 640, 1), time.monotonic() + 60
    while time.monotonic() < deadline:
        batch = windows[torch.randint(len(windows), (4,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"trained on {len(ids)} tokens to a loss of {loss.item():.2f}")
    save(folder, model.to(torch.bfloat16), tokenizer)


if __name__ == "__main__":
    jobs = {"cut-gpt2": cut_gpt2, "train-llama": train_llama}
    if len(sys.argv) != 3 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]](sys.argv[2])
