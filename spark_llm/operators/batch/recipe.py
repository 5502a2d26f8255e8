"""Requests in OpenAI's batch format, whose bodies go to the server as they are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from spark_llm import limits
from spark_llm.errors import RowError
from spark_llm.operators.batch.lines import TOO_LONG
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer, Refused
from spark_llm.requests.conditions import STAND_IN, digest
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text import media
from spark_llm.schema.structured import Shape
from spark_llm.serving.vllm.markers import Markers
from spark_llm.serving.vllm.server_probe import trivial_request
from spark_llm.transport.messages import CHAT, RESPONSES, Transport
from spark_llm.transport.replies import Usage, decode

_TEXTS = (
    "instructions",
    "prompt",
    "input",
    "text_1",
    "text_2",
    "data_1",
    "data_2",
    "query",
    "queries",
    "documents",
    "items",
)


@dataclass(frozen=True, repr=False, eq=False)
class RequestRecipe(Recipe):
    """The value is the reply's body. Sampled requests have a null seed, and stay apart."""

    stands_in_for: str | None = None
    """The model that the lines name, where the served one answers in its place."""

    name = "batch"
    key_fields = ("url", "sorted_body", "problem")
    arguments = earlier_key_fields = ("url", "body", "problem")
    result = Shape("string")
    stored_as = "text"
    is_greedy = False
    escapes_markup = True
    columns_of_older_formats: ClassVar[Mapping[str, str]] = {
        "extras": "'{\"status\":' || text || '}'",
        "text": "string(null)",
    }
    most_characters = 2 * limits.LINE_CHARACTERS  # its lines have been held to their own limit

    @property
    def extra_details(self) -> dict[str, Shape]:
        return {"status": Shape("integer")}

    @property
    def conditions(self) -> list[str]:
        return [f"{STAND_IN}{digest(self.stands_in_for)}"] if self.stands_in_for else []

    def model_of(self, values: list[Any]) -> str | None:
        return str(msgspec.json.decode(values[1]).get("model")) if values[1] else None

    @property
    def sql_model_of_row(self) -> str | None:
        return "get_json_object(get_json_object(request, '$.v1'), '$.model')"

    def shown(self, values: list[Any], markers: Markers) -> str | None:
        if values[2]:
            raise RowError("bad_input", values[2])
        return f"POST {values[0]} {values[1]}"

    def answerer(self, transport: Transport) -> Answerer:
        return _RequestAnswerer(self, transport)


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Counted(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None
    status: Any = None


class _RequestAnswerer(Answerer):
    def __init__(self, recipe: RequestRecipe, transport: Transport) -> None:
        super().__init__(recipe.options, transport)
        self._stands_in_for = recipe.stands_in_for

    async def answer(self, rows: Sequence[list[Any]]) -> list[Answer]:
        url, text, problem, seed = rows[0]
        try:
            if problem:
                raise RowError("too_long" if problem == TOO_LONG else "bad_input", problem)
            body = {"model": self.info.model, **msgspec.json.decode(text)}
            if body["model"] in (None, self._stands_in_for):
                body["model"] = self.info.model
            media_fields = ["messages", "input", "prompt"]
            if url != CHAT:
                media_fields.extend(_TEXTS)
            given = [body.get(name) for name in media_fields]
            _check_media(given, self.options.get("allowed_media_domains") or ())
            turns = "input" if url == RESPONSES else "messages"
            if isinstance(body.get(turns), list):
                body[turns] = [self.markers.escape_message(message) for message in body[turns]]
            elif isinstance(body.get(turns), str):
                body[turns] = self.markers.escape(body[turns])
            if url == RESPONSES and isinstance(body.get("instructions"), str):
                body["instructions"] = self.markers.escape(body["instructions"])
            raw, reused = await self.post(url, body, msgspec.Raw, reusable=seed is not None)
        except RowError as error:
            status = error.status if isinstance(error, Refused) and isinstance(error.status, int) else None
            return [Answer(extras={"status": status}).fail(await self.blame(error))]
        counted = decode(bytes(raw), _Counted)
        usage = counted.usage or Usage()
        is_cut = any(choice.finish_reason == "length" for choice in counted.choices)
        answer = Answer(self.markers.unescape(bytes(raw).decode()), extras={"status": 200}, is_cached=reused)
        answer.finish_reason = "length" if is_cut or counted.status == "incomplete" else None
        answer.prompt_tokens = usage.prompt_tokens
        answer.completion_tokens = usage.completion_tokens
        return [answer]

    async def cost(self, values: list[Any]) -> tuple[int, bool] | None:
        if values[2]:
            return 0, False
        body = msgspec.json.decode(values[1])
        text = " ".join(str(body[name]) for name in _TEXTS if name in body)
        tokens = await self.count_tokens({"messages": body["messages"]} if "messages" in body else {"prompt": text})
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
    if isinstance(value, dict):
        for item in value.values():
            _check_media(item, domains)
    elif isinstance(value, list):
        for item in value:
            _check_media(item, domains)
