"""The replies of OpenAI's API, as far as we read them. A server may leave out any field that has its default value."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, TypeVar

import msgspec

from spark_llm.transport.messages import (
    Failure,
)

Item = TypeVar("Item")
NonEmpty = Annotated[list[Item], msgspec.Meta(min_length=1)]
_TOO_LONG = re.compile(
    r"maximum (context|model) length|max_model_len|input_tokens|too (long|large)|longer than|too many (input )?tokens"
    r"|context.length.exceeded|exceed\w* (\w+ |model's ){0,4}(context|number of tokens|token limit)"
    r"|larger than the max context|must have less than \d+ tokens|tokens` must be <=",
    re.I,
)
_CODE_OF_TOO_LONG = re.compile(
    rb'(?<!\\)"(code|type)": ?"(context_length_exceeded|exceed_context_size_error|string_above_max_length)"'
)
_NO_SUCH_MODEL = re.compile(rb"does not exist|model_not_found|DeploymentNotFound")
WHOLE_ANSWER = (
    "stop",
    "stop_sequence",
    "eos",
    "eos_token",
    "end_turn",
    "complete",
    "tool_calls",
    "tool_use",
    "function_call",
)
"""The finish reasons that are known to mean a whole answer. Any other leaves it in doubt."""
_AT_THE_LIMIT = ("length", "max_tokens")
_GAVE_UP = ("abort", "error", "insufficient_system_resource")
_FILTERED = re.compile(r"content_filter|safety|recitation|blocklist|prohibited|guardrail|refusal", re.I)
GAVE_UP = "the server gave up on the request before the answer's end"


class Usage(msgspec.Struct):
    prompt_tokens: Any = None
    completion_tokens: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    """These two are the names on /v1/responses."""

    def __post_init__(self) -> None:
        self.prompt_tokens = _count(self.input_tokens if self.prompt_tokens is None else self.prompt_tokens)
        self.completion_tokens = _count(
            self.output_tokens if self.completion_tokens is None else self.completion_tokens
        )


class Part(msgspec.Struct):
    text: str = ""


class Message(msgspec.Struct):
    content: str | list[Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The name that vLLM used before 0.12, and that other servers still use."""
    refusal: str | None = None
    tool_calls: list[Any] | None = None

    @property
    def text(self) -> str | None:
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content


class Token(msgspec.Struct):
    token: str = ""
    logprob: float = 0.0
    top_logprobs: list[Token] = []


class Logprobs(msgspec.Struct, omit_defaults=True):
    content: list[Token] | None = None
    """The chat route's form."""
    top_logprobs: list[dict[str, float] | None] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None

    def of_each_token(self) -> list[dict[str, Any]]:
        pairs = zip(self.tokens or (), self.token_logprobs or (), strict=False)
        given = [(one.token, one.logprob) for one in self.content] if self.content else pairs
        return [{"token": token, "logprob": logprob} for token, logprob in given]

    def of_first_token(self) -> dict[str, float]:
        if self.content:
            return {one.token: one.logprob for one in (self.content[0], *self.content[0].top_logprobs)}
        return (self.top_logprobs and self.top_logprobs[0]) or {}


class Choice(msgspec.Struct):
    index: int = 0
    message: Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        reason = (self.finish_reason or "").lower()
        if reason in _GAVE_UP:
            raise ValueError(GAVE_UP)
        if reason in _AT_THE_LIMIT:
            self.finish_reason = "length"
        if self.message is None and self.text is None:
            if is_whole(reason):
                raise ValueError("a choice has no message")
            self.message = Message()  # the reason says why there is none


class Completion(msgspec.Struct):
    choices: NonEmpty[Choice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


class Entry(msgspec.Struct):
    index: int = 0
    embedding: bytes | list[float | None] | None = None
    score: float | None = None


class Pooled(msgspec.Struct):
    data: NonEmpty[Entry]
    usage: Usage | None = None


class Response(msgspec.Struct):
    output: list[msgspec.Raw]
    status: str | None = None

    def __post_init__(self) -> None:
        if self.status in ("failed", "cancelled"):
            raise ValueError(GAVE_UP)


class Results(msgspec.Struct):
    results: list[msgspec.Raw]


class Images(msgspec.Struct):
    data: NonEmpty[msgspec.Raw]


class Video(msgspec.Struct):
    id: str


class Tokenized(msgspec.Struct):
    count: int
    tokens: list[int]


class Detokenized(msgspec.Struct):
    prompt: str


def decode(body: bytes, form: type[Item]) -> Item:
    return msgspec.json.decode(body, type=form, strict=False)


def is_whole(finish_reason: str | None) -> bool:
    """Returns whether a finish reason means a whole answer. Some servers give no reason unless an answer ends early."""
    return not finish_reason or finish_reason.lower() in WHOLE_ANSWER


def is_filtered(finish_reason: str | None) -> bool:
    return bool(_FILTERED.search(finish_reason or ""))


def has_choices(body: bytes) -> bool:
    """Returns whether a reply is whole JSON with at least one choice, whatever is in that."""
    try:
        found = json.loads(body.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return isinstance(found, dict) and isinstance(found.get("choices"), list) and bool(found["choices"])


def is_lost_route(status: int | Failure, body: bytes) -> bool:
    """Returns whether a reply is a gateway's that has no route.

    A 404 that is not about the model is a gateway's, which may have lost its route only for a moment.
    """
    return status == 404 and not _NO_SUCH_MODEL.search(body)


def says_too_long(body: bytes, reason: str) -> bool:
    """Returns whether a refusal says that the prompt is too long.

    `reason` is the message in `body`. The rest of a body may quote the row, so only its code and type count.
    """
    return bool(_TOO_LONG.search(reason) or _CODE_OF_TOO_LONG.search(body))


def _count(value: Any) -> int | None:
    """Reads a count of tokens, or returns None.

    Some gateways give counts as strings. A count that cannot be read is no reason to lose the answer.
    """
    try:
        count = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return count if 0 <= count < 2**31 else None
