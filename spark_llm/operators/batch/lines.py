"""A line of a batch file, as OpenAI, Azure, Mistral and `vllm run-batch` write one."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from spark_llm import limits
from spark_llm.requests.text.message_parts import restored_parts
from spark_llm.transport.messages import CHAT, COMPLETIONS, EMBEDDINGS, MODERATIONS, RERANK, RESPONSES, SCORE
from spark_llm.transport.routes import BATCH_ROUTES

IS_TOO_LONG = "spark_llm_too_long"
"""The key of a line that stands in for one past the limit."""
TOO_LONG = f"The line has over {limits.LINE_CHARACTERS:,} characters. Split its request, or scale its images down."
_NEVER_SAMPLED = (EMBEDDINGS, SCORE, RERANK, "/v2/rerank", MODERATIONS)
# For a line without a url: the first route of which its body has a field.
_FIELDS_OF_ROUTE = {
    CHAT: ("messages",),
    COMPLETIONS: ("prompt",),
    RERANK: ("query",),
    SCORE: ("text_1", "data_1", "queries"),
    RESPONSES: ("instructions", "max_output_tokens", "tools", "text", "reasoning", "temperature"),
    EMBEDDINGS: ("input",),
}
_HOLDS_A_SCHEMA = ("schema", "parameters", "input_schema", "guided_json", "json")


class Line(NamedTuple):
    custom_id: str | None
    url: str | None = None
    body: str | None = None
    problem: str | None = None
    is_repeatable: bool = True
    sorted_body: str | None = None


def read_line(text: str | bytes, *, was_inferred: bool = False) -> Line:
    """Parses one line of a batch file.

    `was_inferred` says that the line has been through a schema of Spark's, which turns mixed values into text.
    """
    name = None
    try:
        line = msgspec.json.decode(text, type=dict[str, Any])
        name = None if line.get("custom_id") is None else str(line["custom_id"])
        body = msgspec.json.decode(line["body"]) if isinstance(line.get("body"), str) else line.get("body")
        if IS_TOO_LONG in line:
            return Line(name, problem=TOO_LONG)
        if name is None:
            return Line(None, problem="The line has no custom_id.")
        url = _route(line.get("url"), body)
        if str(line.get("method") or "POST").upper() != "POST" or url not in BATCH_ROUTES:
            return Line(name, problem=f"A request must be a POST to one of {', '.join(BATCH_ROUTES)}.")
        if not isinstance(body, dict):
            return Line(name, problem="The body must be a JSON object.")
        if body.get("stream") or (url == RESPONSES and body.get("background")):
            return Line(name, problem="A batch cannot stream, or answer later. Leave stream and background out.")
        messages = body.get("messages")
        if was_inferred and isinstance(messages, list):
            for message in messages:
                if isinstance(message, dict) and "content" in message:
                    message["content"] = restored_parts(message["content"])
        is_repeatable = url in _NEVER_SAMPLED or body.get("temperature") == 0 or body.get("seed") is not None
        return Line(name, url, _as_json(body), None, is_repeatable, _as_json(_sorted(body)))
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        return Line(name, problem=f"The line is not a JSON object: {error}.")


def _as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _route(url: Any, body: Any) -> str | None:
    if url is None and isinstance(body, dict):
        return next((route for route, names in _FIELDS_OF_ROUTE.items() if body.keys() & names), None)
    path = "/" + str(url).strip("/")
    return path if path in BATCH_ROUTES else f"/v1{path}"


def _sorted(value: Any) -> Any:
    """Sorts the keys of every object. A schema stays as it is, since the model writes its fields in that order."""
    if isinstance(value, list):
        return [_sorted(item) for item in value]
    if not isinstance(value, dict) or "properties" in value:
        return value
    return {key: value[key] if key in _HOLDS_A_SCHEMA else _sorted(value[key]) for key in sorted(value)}
