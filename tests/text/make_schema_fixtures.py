"""Records which values the jsonschema package accepts for each schema, in fixtures/schemas.json.

Every value is tried on every schema. They are written as a format writes them, with properties in the
schemas' order; `narrower` marks the schemas whose formats leave out some valid values by design.
"""

import json
from pathlib import Path

import jsonschema

INTEGER = {"type": "integer"}
TEXT = {"type": "string", "maxLength": 12}


def record(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


EXACT = [
    True,
    {"type": ["null", "boolean"]},
    INTEGER,
    {"type": "number"},
    {"type": "integer", "minimum": -12, "exclusiveMaximum": 130},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 7},
    {"type": "number", "minimum": -1.5, "maximum": -0.001},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": '^(a|é|"|\\n)+\\d?$'},
    {"enum": [None, 7, "a"]},
    {"type": "string", "enum": ["ab", 'a"', 7]},
    {"const": "é"},
    {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [INTEGER, TEXT], "items": False, "minItems": 1},
    {"type": "array", "prefixItems": [INTEGER], "items": {"type": "number"}, "minItems": 3, "maxItems": 5},
    {"type": "array", "maxItems": 0},
    record(a=INTEGER, b=TEXT, c={"type": "boolean"}),
    record(a=INTEGER, b=TEXT, c={"type": "boolean"}) | {"required": ["b"]},
    record(a={"anyOf": [{"$ref": "#"}, {"type": "null"}]}) | {"required": ["a"]},
    {"type": "object", "additionalProperties": INTEGER},
    {"anyOf": [{"allOf": [INTEGER]}, {"oneOf": [TEXT]}], "title": "either"},
    {
        "$defs": {"a/b": {"type": "array", "items": {"$ref": "#/$defs/a~1b"}, "maxItems": 2}},
        "$ref": "#/$defs/a~1b",
    },
    *({"type": "string", "format": name} for name in ["date", "time", "date-time", "uuid", "ipv4"]),
]
NARROWER = [
    {"type": "object", "properties": {"a": INTEGER}, "required": ["a", "b"]},
    {"type": "string", "pattern": "b"},
    {"type": "string", "format": "email"},
]
VALUES = [
    *[None, True, False, 0, 7, 8, -1, -12, -13, 99, 129, 130, 0.25, 0.26, 6.999, 7.5, -1.5, -1.51, -0.001],
    *["", "a", "b", "ab", 'a"', "é", "aé😊", "abcd", "a\na7", "a77", "\\\t\x01", "ann@example.org"],
    *["2024-02-29", "2023-02-29", "1900-02-29", "2000-02-29", "2023-04-31", "23:59:59Z", "24:00:00Z"],
    *["2023-12-31T01:02:03.5+01:00", "123e4567-e89b-12d3-a456-426614174000", "10.0.0.255", "10.0.0.256"],
    *[[], [1], [1, 2], [1, "a"], [1, "a", 2], [1, 2, 3.5], ["a"], [[], [[]]], [[], [], []]],
    *[{}, {"a": 1}, {"b": "x"}, {"c": True}, {"a": 1, "c": False}, {"a": 1, "b": "x", "c": True}, {"d": 1}],
    *[{"a": "x"}, {"a": None}, {"a": {"a": {"a": None}}}, {"a": {"a": {}}}, {"a": 1, "b": 2}],
]


def main():
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    assert {"time", "date-time"} <= set(checker.checkers), "pip install rfc3339-validator"
    cases = []
    for schema in EXACT + NARROWER:
        validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
        valid = [index for index, value in enumerate(VALUES) if validator.is_valid(value)]
        cases.append(json.dumps({"schema": schema, "narrower": schema in NARROWER, "valid": valid}))
    rows = ",\n".join(cases)
    path = Path(__file__).parent / "fixtures" / "schemas.json"
    path.write_text(f'{{"values": {json.dumps(VALUES)},\n"cases": [\n{rows}\n]}}\n')


if __name__ == "__main__":
    main()
