"""Checks `stagecraft serve` with other people's clients, against a real model on the CPU.

Usage: check_server.py PROGRAM [openai] [harness] [schemas]
Needs: pip install openai jsonschema rfc3339-validator "lm-eval[api]" torch transformers
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import jsonschema
import openai
import pydantic
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "a key for this check"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@contextlib.contextmanager
def serving(program: str) -> Iterator[str]:
    command = [program, "serve", "--model", MODEL, "--port", "0", "--backend", "cpu", "--dtype", "float32"]
    environment = os.environ | {"STAGECRAFT_API_KEY": KEY}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("serving")).split()[-1]
        finally:
            server.terminate()
    assert server.returncode == 0


def expect_error(kind: type[openai.APIStatusError], call: Callable[[], Any], param: str | None) -> None:
    try:
        call()
    except kind as error:
        assert error.param == param, error
    else:
        raise AssertionError(f"no {kind.__name__}")


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    size: Literal["small", "large"]


class Trip(pydantic.BaseModel):
    to: Place
    days: int | None = pydantic.Field(ge=1, le=30)


def check_openai(client: openai.OpenAI) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    made = reference.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    expected = tokenizer.decode(made, skip_special_tokens=True)

    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    chat = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 40}
    whole = client.chat.completions.create(**chat, logprobs=True, top_logprobs=3)
    type(whole).model_validate(whole.to_dict())
    assert whole.choices[0].message.content == expected
    assert whole.usage.completion_tokens == len(made) == len(whole.choices[0].logprobs.content)
    chunks = list(client.chat.completions.create(**chat, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == expected
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens

    text = {"model": MODEL, "prompt": "Once upon a time", "n": 2, "seed": 3, "stop": ["."], "max_tokens": 24}
    streamed = ["", ""]
    for chunk in client.completions.create(**text, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in client.completions.create(**text).choices]

    chat["max_completion_tokens"] = 200
    trip = client.chat.completions.parse(**chat, response_format=Trip).choices[0].message.parsed
    tools = [openai.pydantic_function_tool(Trip)]
    with client.chat.completions.stream(**chat, tools=tools, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Trip)
    answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Booked."}
    client.chat.completions.create(model=MODEL, messages=[*QUESTION, message, answer], max_tokens=2)

    create = client.chat.completions.create
    expect_error(openai.BadRequestError, lambda: create(**chat, top_p=2), "top_p")
    expect_error(openai.BadRequestError, lambda: create(**chat, stream=True, n=10**6), "n")
    expect_error(openai.NotFoundError, lambda: create(**chat | {"model": "other"}), "model")
    expect_error(openai.AuthenticationError, client.with_options(api_key="wrong").models.list, None)
    print(f"openai {openai.__version__}: {expected!r}, as transformers; {trip!r}")


def check_harness(client: openai.OpenAI) -> None:
    import lm_eval

    questions = {
        "The capital of Japan is": ["Tokyo", "Paris", "a small fishing village"],
        "Water freezes at": ["0 °C", "noon", "one hundred degrees"],
        "def square(x):\n    return": ["x * x", "None", "'héllo 😊'"],
        "Bees make": ["honey", "steel", "very little noise at night"],
    }
    os.environ["OPENAI_API_KEY"] = KEY
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "task.jsonl"
        data.write_text("\n".join(json.dumps({"q": q, "options": o}) for q, o in questions.items()))
        task = {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "q",
            "doc_to_choice": "options",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        }

        def scores(kind: str, arguments: str) -> list[tuple[float, bool]]:
            results = lm_eval.simple_evaluate(kind, arguments, tasks=[dict(task)], device="cpu", batch_size=4)
            return [one for sample in results["samples"]["local"] for one in sample["filtered_resps"]]

        ours = scores("local-completions", f"model={MODEL},base_url={client.base_url}completions")
        theirs = scores("hf", f"pretrained={MODEL},dtype=float32")
    worst = max(abs(a[0] - b[0]) for a, b in zip(ours, theirs, strict=True))
    # Logits agree to 1e-4 of a range of about 40, and a continuation has several tokens.
    assert worst < 4e-3 and [a[1] for a in ours] == [b[1] for b in theirs], (ours, theirs)
    print(f"lm-eval {lm_eval.__version__}: {len(ours)} log-likelihoods within {worst:.1e} of transformers'")


def check_schemas(client: openai.OpenAI) -> None:
    fixture = json.loads((Path(__file__).parents[1] / "text/fixtures/schemas.json").read_text())
    schemas = [case["schema"] for case in fixture["cases"]] + [Trip.model_json_schema()]
    each = -(-1000 // len(schemas))

    def sample(seed: int, schema: Any) -> list[str]:
        wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
        reply = client.completions.create(
            model=MODEL, prompt="JSON:\n", n=each, seed=seed * each, max_tokens=96, extra_body=wanted
        )
        kind = jsonschema.Draft202012Validator
        for choice in reply.choices:
            if choice.finish_reason != "length":
                kind(schema, format_checker=kind.FORMAT_CHECKER).validate(json.loads(choice.text))
        return [choice.finish_reason for choice in reply.choices]

    with ThreadPoolExecutor(8) as pool:
        ends = Counter(end for some in pool.map(sample, range(len(schemas)), schemas) for end in some)
    print(f"{len(schemas)} schemas: {ends['stop']} samples validate, and {ends['length']} were cut")


def main() -> None:
    checks = {"openai": check_openai, "harness": check_harness, "schemas": check_schemas}
    with serving(sys.argv[1]) as url:
        for name in sys.argv[2:] or checks:
            checks[name](openai.OpenAI(base_url=url, api_key=KEY, max_retries=0))


if __name__ == "__main__":
    main()
