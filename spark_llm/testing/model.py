"""What the simulated model says. A token is a word, and an answer repeats its prompt."""

from __future__ import annotations

import hashlib
import json
import math
import random
import re
import zlib
from typing import Any

from spark_llm.schema.grammar import TIME_PATTERNS
from spark_llm.schema.nodes import non_null, or_null, takes_null

_DIRECTIVE = re.compile(r"\[sim:(\w+)(?:=([^\]]*))?\]")
_SAYING = re.compile(r"\[sim:say\](.*)", re.S)
_EXTRACTING = "give JSON with"
_NUMBER, _DATE = re.compile(r"(?<![\d.,-])\d{1,2}(?![\d-]|[.,]\d)"), re.compile(r"\d{4}-\d\d-\d\d")
_EXAMPLES = {"date": "2024-02-29", TIME_PATTERNS["date-time"]: "2024-02-29T12:30:00Z", TIME_PATTERNS["time"]: "12:30"}


def directives(prompt: str) -> dict[str, str]:
    return dict(_DIRECTIVE.findall(prompt)) if "[sim:" in prompt else {}


def token_ids(words: list[str]) -> list[int]:
    return [zlib.crc32(word.encode()) >> 1 for word in words]


def first_words(text: str, count: int) -> tuple[str, str]:
    """Cuts a text after so many words, and returns both parts."""
    pieces = text.split(maxsplit=count)
    if len(pieces) <= count:
        return text, ""
    start = text[: -len(pieces[-1])].rstrip()
    return start, text[len(start) :]


def log_probability(context: list[int], token: int) -> float:
    return -1 - zlib.crc32(repr((context, token)).encode()) % 1000 / 100


def say(prompt: str, body: dict[str, Any]) -> str:
    if saying := _SAYING.search(prompt):
        return saying[1]
    constraint = body.get("structured_outputs") or {}
    form = body.get("response_format") or {}
    in_format = form.get("json_schema", {}).get("schema") or form.get("format", {}).get("json_schema")
    if schema := in_format or constraint.get("json") or body.get("guided_json"):
        document, _, request = prompt.rpartition("\n\n")
        return json.dumps(stated(schema, document) if _EXTRACTING in request else instance(schema, prompt))
    if labels := constraint.get("choice"):
        return str(labels[zlib.crc32(prompt.encode()) % len(labels)])
    if body.get("temperature", 1):
        seed = body.get("seed")
        return f"{prompt} #{random.Random(None if seed is None else f'{seed} {prompt}').getrandbits(48):x}"
    return prompt


def are_the_same(prompt: str, things: dict[str, list[Any]], wrong_share: float) -> str:
    """Yes if two of the prompt's lines, such as `A: text`, describe one thing. Which answers are wrong is fixed.

    Among lines such as `Option 1: text`, it picks the first that describes the same thing as another line, or else 0.
    """
    described, options = [], {}
    for name, _, text in (line.partition(": ") for line in prompt.split("\n") if ": " in line):
        if name.startswith("Option "):
            options[name.removeprefix("Option ")] = things.get(text, [text])
        else:
            described += things.get(text, [text])
    if options:
        return next((number for number, own in options.items() if set(own) & set(described)), "0")
    is_wrong = int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:4], "big") < wrong_share * 2**32
    return "Yes" if (len(set(described)) < len(described)) != is_wrong else "No"


def tool_call(prompt: str, body: dict[str, Any]) -> dict[str, Any]:
    """Returns a call of the tool that the request names, or else of the first."""
    functions, choice = [tool["function"] for tool in body["tools"]], body.get("tool_choice")
    function = next(
        one for one in functions if not isinstance(choice, dict) or one["name"] == choice["function"]["name"]
    )
    arguments = json.dumps(instance(function.get("parameters") or {"type": "object"}, prompt))
    return {"id": "call", "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def instance(schema: dict[str, Any], prompt: str) -> Any:
    """Returns a value that fits the schema, as far as its types, enums and bounds go."""
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return instance(options[0], prompt)
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return values[0]
    kind = schema.get("type")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {name: instance(part, prompt) for name, part in schema.get("properties", {}).items()}
    if kind == "array":
        return [instance(schema.get("items", {}), prompt)] * max(1, schema.get("minItems", 1))
    if kind in ("integer", "number"):
        return min(max(1, schema.get("minimum", 1)), schema.get("maximum", math.inf))
    if kind == "string":
        return _EXAMPLES.get(schema.get("format") or schema.get("pattern", ""), prompt[: schema.get("maxLength")])
    return True if kind == "boolean" else None


def stated(schema: dict[str, Any], document: str) -> Any:
    """Returns a value that a document supports: its first words, its first small number or its first date.

    Where it has none, a field is null if it may be, and a list is empty.
    """
    main = non_null(schema)
    if properties := main.get("properties"):
        value = {name: stated(part, document) for name, part in properties.items()}
        for name in properties:
            own = value.get(name.removesuffix("_quote"), "")
            if name.endswith("_quote") and (own is None or type(own) is int or _DATE.match(str(own))):
                value[name] = None if own is None else str(own)[:10]
        return value
    if "items" in main:
        item = stated(or_null(main["items"]), document)
        return [] if item is None else [item]
    value = instance(main, " ".join(document.split()[:4]))
    if "enum" in main or not (type(value) is int or value in _EXAMPLES.values()):
        return value
    if found := (_NUMBER if type(value) is int else _DATE).search(document):
        return int(found[0]) if type(value) is int else found[0] + ("T00:00" if "T" in value else "")
    return None if takes_null(schema) else value


def embedding(text: str, dimensions: int) -> list[float]:
    values = [byte - 127.5 for byte in hashlib.shake_128(text.encode()).digest(dimensions)]
    length = math.hypot(*values)
    return [value / length for value in values]


def similarity(query: str, document: str) -> float:
    words = set(query.lower().split())
    return len(words & set(document.lower().split())) / max(1, len(words))
