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

_DIRECTIVE = re.compile(r"\[sim:(\w+)(?:=([^\]]*))?\]")
_SAYING = re.compile(r"\[sim:say\](.*)", re.S)
_EXAMPLES = {"date": "2024-02-29", TIME_PATTERNS["date-time"]: "2024-02-29T12:30:00Z", TIME_PATTERNS["time"]: "12:30"}


def directives(prompt: str) -> dict[str, str]:
    return dict(_DIRECTIVE.findall(prompt)) if "[sim:" in prompt else {}


def token_ids(words: list[str]) -> list[int]:
    return [zlib.crc32(word.encode()) >> 1 for word in words]


def log_probability(context: list[int], token: int) -> float:
    return -1 - zlib.crc32(repr((context, token)).encode()) % 1000 / 100


def say(prompt: str, body: dict[str, Any]) -> str:
    if saying := _SAYING.search(prompt):
        return saying[1]
    constraint = body.get("structured_outputs") or {}
    form = body.get("response_format") or {}
    in_format = form.get("json_schema", {}).get("schema") or form.get("format", {}).get("json_schema")
    if schema := in_format or constraint.get("json") or body.get("guided_json"):
        return json.dumps(instance(schema, prompt))
    if labels := constraint.get("choice"):
        return str(labels[zlib.crc32(prompt.encode()) % len(labels)])
    if body.get("temperature", 1):
        seed = body.get("seed")
        return f"{prompt} #{random.Random(None if seed is None else f'{seed} {prompt}').getrandbits(48):x}"
    return prompt


def are_the_same(prompt: str, things: dict[str, list[Any]], wrong_share: float) -> str:
    """Yes if two of the prompt's lines, such as `A: text`, describe one thing. Which answers are wrong is fixed."""
    described = [thing for line in prompt.split("\n") for thing in things.get(line.partition(": ")[2], ())]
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


def embedding(text: str, dimensions: int) -> list[float]:
    values = [byte - 127.5 for byte in hashlib.shake_128(text.encode()).digest(dimensions)]
    length = math.hypot(*values)
    return [value / length for value in values]


def similarity(query: str, document: str) -> float:
    words = set(query.lower().split())
    return len(words & set(document.lower().split())) / max(1, len(words))
