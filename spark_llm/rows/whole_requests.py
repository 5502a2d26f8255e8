"""Requests in OpenAI's batch format, whose bodies go to the server as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from spark_llm import limits
from spark_llm.engine.markers import Markers
from spark_llm.engine.server_probe import trivial_request
from spark_llm.errors import RowError
from spark_llm.rows.answer import Answer
from spark_llm.rows.answerer import Answerer, Refused
from spark_llm.rows.recipe import Recipe
from spark_llm.rows.text import media
from spark_llm.rows.text.message_parts import restored_parts
from spark_llm.rows.typed.structured import Shape
from spark_llm.transport.messages import CHAT, EMBEDDINGS, Transport
from spark_llm.transport.replies import Usage, decode
from spark_llm.transport.routes import OPENAI_ROUTES

IS_TOO_LONG = "spark_llm_too_long"
"""The key of a line that stands in for one past the limit."""
_TOO_LONG = f"The line has over {limits.LINE_CHARACTERS:,} characters. Split its request, or scale its images down."


class Line(NamedTuple):
    custom_id: str | None
    url: str | None = None
    body: str | None = None
    problem: str | None = None
    is_repeatable: bool = True


def read_line(text: str | bytes, *, was_inferred: bool = False) -> Line:
    """`was_inferred` says that the line has been through a schema of Spark's, which turns mixed values into text."""
    name = None
    try:
        line = msgspec.json.decode(text, type=dict[str, Any])
        name = None if line.get("custom_id") is None else str(line["custom_id"])
        url, body = line.get("url"), line.get("body")
        body = msgspec.json.decode(body) if isinstance(body, str) else body
        if IS_TOO_LONG in line:
            return Line(name, problem=_TOO_LONG)
        if name is None:
            return Line(None, problem="The line has no custom_id.")
        if str(line.get("method") or "POST").upper() != "POST" or url not in OPENAI_ROUTES:
            return Line(name, problem=f"A request must be a POST to one of {', '.join(OPENAI_ROUTES)}.")
        if not isinstance(body, dict):
            return Line(name, problem="The body must be a JSON object.")
        if body.get("stream"):
            return Line(name, problem="A batch cannot stream. Leave stream out.")
        messages = body.get("messages")
        for message in messages if was_inferred and isinstance(messages, list) else ():
            if isinstance(message, dict) and "content" in message:
                message["content"] = restored_parts(message["content"])
        is_repeatable = url == EMBEDDINGS or body.get("temperature") == 0 or body.get("seed") is not None
        return Line(name, url, msgspec.json.encode(body).decode(), None, is_repeatable)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        return Line(name, problem=f"The line is not a JSON object: {error}.")


class RequestRecipe(Recipe):
    """The value is the reply's body. Sampled requests have a null seed, and stay apart."""

    name = "batch"
    arguments = ("url", "body", "problem")
    result = Shape("string")
    stored_as = "text"
    is_greedy = False
    most_characters = 2 * limits.LINE_CHARACTERS  # its lines have been held to their own limit

    @property
    def extra_details(self) -> dict[str, Shape]:
        return {"status": Shape("integer")}

    def model_of(self, values: list[Any]) -> str | None:
        return str(msgspec.json.decode(values[1]).get("model")) if values[1] else None

    def shown(self, values: list[Any], markers: Markers) -> str | None:
        if values[2]:
            raise RowError("bad_input", values[2])
        return f"POST {values[0]} {values[1]}"

    def answerer(self, transport: Transport) -> Answerer:
        return _RequestAnswerer(self.options, transport)


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Counted(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None


class _RequestAnswerer(Answerer):
    async def answer(self, rows: Sequence[list[Any]]) -> list[Answer]:
        url, text, problem, seed = rows[0]
        try:
            if problem:
                raise RowError("too_long" if problem == _TOO_LONG else "bad_input", problem)
            body = {"model": self.info.model, **msgspec.json.decode(text)}
            _check_media(
                [body.get(name) for name in ("messages", "input", "prompt")],
                self.options.get("allowed_media_domains") or (),
            )
            if isinstance(body.get("messages"), list):
                body["messages"] = [self.markers.escape_message(message) for message in body["messages"]]
            raw, reused = await self.post(url, body, msgspec.Raw, reusable=seed is not None)
        except RowError as error:
            status = error.status if isinstance(error, Refused) and isinstance(error.status, int) else None
            return [Answer(extras={"status": status}).fail(await self.blame(error))]
        counted = decode(bytes(raw), _Counted)
        usage, is_cut = counted.usage or Usage(), any(choice.finish_reason == "length" for choice in counted.choices)
        answer = Answer(self.markers.unescape(bytes(raw).decode()), extras={"status": 200}, is_cached=reused)
        answer.finish_reason = "length" if is_cut else None
        answer.prompt_tokens, answer.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        return [answer]

    async def cost(self, values: list[Any]) -> tuple[int, bool] | None:
        if values[2]:
            return 0, False
        body = msgspec.json.decode(values[1])
        text = body.get("prompt", body.get("input"))
        tokens = await self.count_tokens(
            {"messages": body["messages"]} if "messages" in body else {"prompt": str(text)}
        )
        return (0, True) if tokens >= (self.info.max_model_len or math.inf) else (tokens, False)

    async def trivial(self) -> None:
        request = trivial_request(self.info.model, self.info.route or CHAT)
        body = {
            name: value
            for name, value in msgspec.json.decode(request.body).items()
            if name not in self.info.refused_fields
        }
        await self.post(request.path, body, msgspec.Raw, reusable=False)


def _check_media(value: Any, domains: Sequence[str]) -> None:
    media.check_part(value, domains)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_media(item, domains)
