"""Records how transformers rotates one head under each kind of scaling, into rotary_cases.json."""

import json
from pathlib import Path

import torch
from transformers import GPTNeoXConfig
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gptj import modeling_gptj as gptj

HEAD = 32
POSITIONS = [0, 1, 63, 200]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
LONG = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 256,
    "short_factor": [1 + i / 16 for i in range(16)],
    "long_factor": [2.0 + i for i in range(16)],
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Each has the length of its sequence, whose last position is recorded too.
CASES = [
    ({"rope_type": "default"}, 2048),
    ({"rope_type": "default", "partial_rotary_factor": 0.25}, 2048),
    ({"rope_type": "linear", "factor": 4.0}, 5000),
    ({"rope_type": "dynamic", "factor": 4.0}, 2048),
    ({"rope_type": "dynamic", "factor": 4.0}, 2049),
    ({"rope_type": "dynamic", "factor": 2.0, "partial_rotary_factor": 0.5}, 4000),
    (YARN, 2048),
    (YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}, 2048),
    (YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, 300),
    (YARN | {"attention_factor": 1.5}, 300),
    (LLAMA3 | {"original_max_position_embeddings": 256}, 2048),
    (LONG, 256),
    (LONG, 257),
    (LONG | {"factor": 4.0}, 2048),
]


def case(settings, positions, rotated, interleaved=False):
    rows = [[round(value, 6) for value in row] for row in rotated.tolist()]
    return {"config": settings, "interleaved": interleaved, "positions": positions, "rotated": rows}


head = torch.sin(torch.arange(1, HEAD + 1, dtype=torch.float32))
cases = []
for rope, length in CASES:
    parameters = {"rope_theta": 5000.0, "partial_rotary_factor": 1.0} | rope
    settings = {"max_position_embeddings": 2048, "rope_parameters": parameters}
    config = GPTNeoXConfig(hidden_size=HEAD, num_attention_heads=1, **json.loads(json.dumps(settings)))
    positions = [*POSITIONS, length - 1]
    heads = head.expand(1, 1, len(positions), HEAD)
    cos, sin = neox.GPTNeoXRotaryEmbedding(config)(heads, torch.tensor([positions]))
    cases.append(case(settings, positions, neox.apply_rotary_pos_emb(heads, heads, cos, sin)[0][0, 0]))

sin, cos = gptj.create_sinusoidal_positions(256, HEAD // 2)[None, POSITIONS].chunk(2, -1)
heads = head.expand(1, len(POSITIONS), 1, HEAD)
turned = torch.cat(
    [gptj.apply_rotary_pos_emb(heads[..., : HEAD // 2], sin, cos), heads[..., HEAD // 2 :]], -1
)
cases.append(
    case({"max_position_embeddings": 256, "partial_rotary_factor": 0.5}, POSITIONS, turned[0, :, 0], True)
)
Path(__file__).with_name("rotary_cases.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
