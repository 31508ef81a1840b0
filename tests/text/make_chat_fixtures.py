"""Writes fixtures/chats.json: what transformers renders from chat templates.

Usage: make_chat_fixtures.py TEMPLATE_FOLDER, a folder of published *.jinja files. Their text is not ours to
keep, so only a hash of each rendering is stored. Needs transformers and jinja2.
"""

import json
import sys
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from make_tokenizer_fixtures import load

Json = dict[str, Any]
FIXTURES = Path(__file__).parent / "fixtures"

SYSTEM = {"role": "system", "content": "  Be brief. /no_think\n"}
QUESTION = {"role": "user", "content": " Wann fährt die Fähre? \"7 < 8\" & '😊'\n"}
ANSWER = {"role": "assistant", "content": "<think>\nTimetable.\n</think>\n\nAt 6:45. "}
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": '{"time": "6:45"}'}
PARAMETERS = {"z": {"type": "string", "enum": ["é<", "b"]}, "a": {"type": "number", "minimum": 0.5}, "e": {}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": 'Line\n"two"', "parameters": PARAMETERS}}
    for name in ("timetable", "weather")
]


def calling(*names: str, content: str | None = "") -> Json:
    functions = [{"name": name, "arguments": {"z": "é<", "port": "Kiel"}} for name in names]
    calls = [{"id": "call00001", "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def chat(*messages: Json, prompt: bool = True, tools: list[Json] | None = None, **variables: object) -> Json:
    variables = {"date_string": "02 Mar 2025"} | variables
    return {"messages": messages, "add_generation_prompt": prompt, "tools": tools, "variables": variables}


CHATS = [
    chat(QUESTION),
    chat(SYSTEM, QUESTION),
    chat(QUESTION, QUESTION),
    chat(QUESTION, ANSWER, prompt=False),
    chat(QUESTION, ANSWER, QUESTION, enable_thinking=False),
    chat(SYSTEM, QUESTION, ANSWER | {"reasoning_content": "\nHm.\n"}, QUESTION, ANSWER, prompt=False),
    chat(QUESTION, ANSWER | {"reasoning": "Hm.", "tool_calls": None}, prompt=False),
    chat(QUESTION, tools=TOOLS),
    chat(SYSTEM, QUESTION, calling("timetable"), RESULT, ANSWER, QUESTION, tools=TOOLS),
    chat(QUESTION, calling("timetable", "weather"), RESULT, RESULT, tools=TOOLS),
    chat(QUESTION, calling("timetable", content=None), RESULT, tools=TOOLS, tools_in_user_message=False),
    chat(QUESTION, calling("search"), RESULT, builtin_tools=["search", "code_interpreter", "maths"]),
    chat(QUESTION, calling("weather"), RESULT | {"content": {"dry": True, "wind": [1.0, None, "it's"]}}),
]

THINKING = calling("timetable", content=None) | {"reasoning": "Hm."}
SNIPPET_CHAT = chat(SYSTEM, QUESTION, THINKING, tools=TOOLS, small={"z": "é<", "a": 1})
SNIPPETS = [
    # White space.
    "a\n  {% if true %}\n  b\n  {% endif %}\n c {# note #}\n  {# note #}\n\t{{ 1 }}\nd\n\n",
    " {% if true -%} \n a \n {%- endif %} {%+ if true +%}\n b {{- ' c ' -}} \n"
    "{% endif %}\n  {%+ set x = 1 %}",
    "a\r\n{% if true %}\r\n{{ 'b\r\nc' }}{% endif %}\r{#- note -#} { } {{ {'k': {'j': 1}} }}{",
    "{% if true %}\n  {% if true %}\n\u3000{% endif %}  {% endif %}.",
    # Literals and printing.
    r"""{{ 'a\n\t\\\'\x41\u00e9\U0001F60A\101\0\q' "b\"" }}""",
    "{{ none }} {{ True }} {{ false }} {{ 1.0 }} {{ 1e16 }} {{ 1e15 }} {{ 2.5e-5 }} {{ 0.0001 }} {{ -0.0 }}",
    r"""{{ [1, 'a', (2,), (), (1, 2), {'k': none, 3: 4, 'k': 5}, "it's", '\'"', '\n\x7f\xa0é\u200d😊'] }}""",
    "{{ missing }}|{{ missing ~ 1 }}|{{ 1 if false }}|{{ messages[9] }}|{{ none.x }}|{{ missing | length }}",
    # Operators.
    "{{ 1 + 2 * 3 - 4 }} {{ 7 // 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} "
    "{{ 1 / 4 }} {{ 1.5 * 2 + true }}",
    "{{ 'a' ~ 2 * 3 ~ none }} {{ 'ab' * 2 }} {{ 2 * 'c' }} {{ [1] + [2] }} {{ 5 // -1 }} {{ 1 - 2 - 3 }}",
    "{{ 0 or 'x' }} {{ 1 and [] }} {{ not 1 == 2 and not none }} "
    "{{ 1 if 0 else 2 if 0 else 3 }} {{ '' or 0 }}",
    "{{ 1 < 2 }} {{ 2 <= 2 }} {{ 'b' > 'ab' }} {{ 1.5 >= 2 }} {{ 1 == 1.0 }} {{ [1] == (1,) }} {{ x == y }}",
    "{{ {'a': 1, 'b': 2} == {'b': 2, 'a': 1} }} {{ 'é' in 'aéb' }} {{ 'z' not in small }} {{ 1 in missing }}",
    "{{ 'aéb😊'[1] }} {{ 'aéb😊'[::-1] }} {{ 'abcdef'[-4:-1:2] }} {{ [1, 2, 3][5:] }} {{ [1, 2, 3][-9:9] }}",
    "{{ [[1, 2]].0.1 }} {{ 'abcdef'[4:1:-2] }} {{ small.items is defined }} {{ small['keys'] is defined }}",
    # Statements.
    "{% for m in messages if m.role != 'user' %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}"
    "{{ loop.revindex0 }}{{ loop.length }}{{ loop.first }}{{ loop.last }}{{ loop.previtem is defined }}"
    "{{ (loop.nextitem or m).role }} {% endfor %}",
    "{% set x = 1 %}{% for i in range(3) %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for i in range(9, 0, -2) %}{% if i == 7 %}{% continue %}{% elif i == 3 %}"
    "{% break %}{% endif %}{{ i }}"
    "{% else %}none{% endfor %}{% for i in [] %}{% else %}empty{% endfor %}",
    "{% for i in [1] %}{% break %}{% else %}else{% endfor %}",
    "{% set ns = namespace(n=0) %}{% for c in 'aé' %}{% for k, v in small.items() %}{% set ns.n = ns.n + 1 %}"
    "{{ c }}{{ k }}{{ v }}{% endfor %}{{ loop.index }}{% endfor %}{{ ns.n }}{{ ns.other }}",
    "{% set a, b = 'x y'.split() %}{% set c %} {{ b }}{{ a }} {% endset %}{{ c | trim }}"
    "{% generation %}!{% endgeneration %}",
    "{% macro down(n, mark='-') %}{{ n }}{{ mark }}{{ late }}{% if n %}{{ down(n - 1, mark=mark ~ '+') }}"
    "{% endif %}{% endmacro %}{% set late = '.' %}{{ down(2) }}{{ down(0, missing) | length }}",
    # Methods.
    r"{{ [' a\x1c'.strip(), 'xxaxy'.lstrip('x'), 'xxaxy'.rstrip('yx'), "
    "'a,b,,c'.split(','), ''.split(',')] }}",
    "{{ [' a  b c '.split(), ' a  b c '.split(none, 1), "
    "'a,b,c'.split(',', 1), 'aaa'.replace('a', 'bb', 2)] }}",
    "{{ 'abc'.startswith(('x', 'ab')) }} {{ 'abc'.endswith('bc') }} "
    "{{ 'a'.endswith('ba') }} {{ '-'.join('ab') }}",
    "{{ 'éA b'.upper() }} {{ 'ÉA b'.lower() }} {{ 'éA b'.capitalize() }} {{ 'éA b_c'.title() }}",
    "{{ small.get('a') }} {{ small.get('q') }} {{ small.get('q', 2) }} {{ small.keys() | list }}"
    "{{ small.copy().values() | list }}",
    "{{ messages[2].content is defined }} {{ messages[2].thinking }} {{ messages[2].reasoning_content }}",
    # Filters and tests.
    "{{ small | tojson }} {{ tools | tojson(indent=2) | safe }} "
    "{{ [[], (1,), {1: true}] | tojson(indent='\t') }}",
    r"{{ {'b': 'é😊\b\f\x01\x7f/', 'a': 1e100} | tojson(true, separators=(',', ':'), sort_keys=true) }}",
    r"{{ '\x01\x7f\u2028' | tojson }} {{ {'b': 1, 'C': 2, 'a': 3} | dictsort }} {{ small | items | list }}",
    "{{ messages | selectattr('role', 'in', ['user', 'system']) | map(attribute='role') | join(', ') }}"
    "{{ messages | rejectattr('content') | list | count }} "
    "{{ tools | map(attribute='function.name') | list | last }}",
    "{{ range(6) | select('odd') | list }} {{ [0, 1, ''] | reject | list }} "
    "{{ ['a '] | map('trim') | first }}"
    "{{ 'yes' if [] | select else 'no' }} {{ messages | map(attribute='q', default=1) | list }}",
    "{{ missing | default('a') }} {{ '' | default('b') }} {{ '' | d('c', true) }} {{ none | default('d') }}",
    "{{ 'aB' | upper }} {{ 'aB' | lower }} {{ 'aB' | capitalize }} "
    "{{ 'ab' | reverse }} {{ [1, 2] | reverse | list }}"
    "{{ 12 | string | replace('1', 'x') }} {{ 'é😊' | length }} {{ [] | first }}",
    "{% for x in [missing, none, true, 0, 1.0, 'a', [1], small, small.keys()] %}"
    "{{ [x is defined, x is undefined,"
    "x is none, x is boolean, x is true, x is false, x is integer, x is float, x is number, x is string,"
    "x is mapping, x is iterable, x is sequence, x is not eq 1, x is ne(0)] }}{% endfor %}{{ 2 is even }}",
    "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ documents }}{{ strftime_now('%Y') | length }}",
]


def fnv1a(data: bytes) -> int:
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state


def main() -> None:
    base = json.loads((FIXTURES / "tokenizers.json").read_text())["base"]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    reference = load(base, config)

    def render(source: str, case: Json) -> str:
        options = {"tools": case["tools"], "add_generation_prompt": case["add_generation_prompt"]}
        messages = list(case["messages"])
        return reference.apply_chat_template(
            messages, chat_template=source, tokenize=False, **options, **case["variables"]
        )

    def checksum(source: str, case: Json) -> int | None:
        try:
            return fnv1a(render(source, case).encode())
        except (TemplateError, TypeError):
            return None

    published = {
        file.name: [checksum(file.read_text(), case) for case in CHATS]
        for file in sorted(Path(sys.argv[1]).glob("*.jinja"))
    }
    snippets = [{"template": source, "text": render(source, SNIPPET_CHAT)} for source in SNIPPETS]
    fixture = {"config": config, "chats": CHATS, "published": published}
    text = json.dumps(fixture | {"snippet_chat": SNIPPET_CHAT, "snippets": snippets}, separators=(",", ":"))
    for key in ('{"messages":', '{"template":'):
        text = text.replace(key, "\n" + key)
    (FIXTURES / "chats.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
