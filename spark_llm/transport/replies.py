"""The replies of OpenAI's API, as far as we read them, and whether one holds an answer at all."""

from __future__ import annotations

import re
from typing import Annotated, Any, TypeVar

import msgspec

from spark_llm.transport.messages import (
    CHAT,
    COMPLETIONS,
    DETOKENIZE,
    EMBEDDINGS,
    SCORE,
    TOKENIZE,
    Address,
    Failure,
    Reply,
)

Item = TypeVar("Item")
NonEmpty = Annotated[list[Item], msgspec.Meta(min_length=1)]
# OpenAI answers 429 to a request that is larger than the whole rate limit. Waiting cannot help that one.
_ABOVE_THE_RATE_LIMIT = re.compile(rb"request (is )?too large", re.I)
_NO_SUCH_MODEL = re.compile(rb"does not exist|model_not_found|DeploymentNotFound")


class Usage(msgspec.Struct):
    prompt_tokens: Any = None
    completion_tokens: Any = None

    def __post_init__(self) -> None:
        self.prompt_tokens, self.completion_tokens = _count(self.prompt_tokens), _count(self.completion_tokens)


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
    token: str
    logprob: float
    top_logprobs: list[Token] = []


class Logprobs(msgspec.Struct, omit_defaults=True):
    content: list[Token] | None = None
    """The chat route's form."""
    top_logprobs: list[dict[str, float] | None] | None = None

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
        if self.finish_reason in ("abort", "error"):
            raise ValueError("the server gave up on the request before the answer's end")
        if self.message is None and self.text is None:
            raise ValueError("a choice has no message")


class Completion(msgspec.Struct):
    choices: NonEmpty[Choice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


class Entry(msgspec.Struct):
    index: int
    embedding: bytes | list[float | None] | None = None
    score: float | None = None


class Pooled(msgspec.Struct):
    data: NonEmpty[Entry]
    usage: Usage | None = None


class Tokenized(msgspec.Struct):
    count: int
    tokens: list[int]


class Detokenized(msgspec.Struct):
    prompt: str


_FORMS: dict[str, type] = {
    CHAT: Completion,
    COMPLETIONS: Completion,
    EMBEDDINGS: Pooled,
    SCORE: Pooled,
    TOKENIZE: Tokenized,
    DETOKENIZE: Detokenized,
}


def decode(body: bytes, form: type[Item]) -> Item:
    return msgspec.json.decode(body, type=form, strict=False)


def as_received(address: Address, path: str, reply: Reply) -> Reply:
    """The reply with its true status, and with no key in an error's words."""
    reply = _with_true_status(path, reply, address)
    return reply if reply.status == 200 else Reply(reply.status, address.without_key(reply.body))


def _with_true_status(path: str, reply: Reply, address: Address) -> Reply:
    """Proxies and gateways put error pages under HTTP 200, and must not have them taken for answers."""
    if reply.status == 429 and _ABOVE_THE_RATE_LIMIT.search(reply.body):
        return Reply(413, reply.body)
    if reply.status == 200:
        try:
            decode(reply.body, _FORMS[path])
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            is_error_body = reply.body.startswith(b"{") and b'"error"' in reply.body[:40]
            reason = Reply(200, address.without_key(reply.body)).reason if is_error_body else str(error)
            return Reply(Failure.NO_ANSWER, f"The reply holds no answer in the form of OpenAI's API: {reason}".encode())
    return reply


def is_lost_route(status: int | Failure, body: bytes) -> bool:
    """A 404 that is not about the model is a gateway's, which may have lost its route only for a moment."""
    return status == 404 and not _NO_SUCH_MODEL.search(body)


def _count(value: Any) -> int | None:
    """Some gateways give counts as strings. A count that cannot be read is no reason to lose the answer."""
    try:
        count = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return count if 0 <= count < 2**31 else None
