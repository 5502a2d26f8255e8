"""Sorts requests into kinds that differ in nothing but their text, and proves that a kind's rows may share one."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from spark_llm.serving.vllm import versions
from spark_llm.serving.vllm.chat_frame import Frame, find_frame
from spark_llm.transport.http import Attempt
from spark_llm.transport.messages import CHAT, COMPLETIONS, Request, ServerInfo
from spark_llm.transport.replies import Completion, decode

Post = Callable[[Request], Awaitable[Attempt]]

# A batch returns with its slowest row, and holds all its places until then.
SHORT_ANSWER_TOKENS = 32
ROWS_BEFORE_BATCHING = 64
TEMPLATE_FIELDS = ("chat_template_kwargs", "chat_template")
_LONGEST_HOLD = 3.0
# The row that is checked waits its turn in the server, which would run empty if the others waited long for it.
_HOLD_FOR_A_CHECK = 0.25
_ROWS_BETWEEN_CHECKS = 500
_KINDS_KEPT = 1024
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 300.0
# The fields that mean the same on both routes.
_SHARED_FIELDS = {
    *("model", "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "logit_bias", "user"),
    *("response_format", "logprobs", "top_logprobs", "logprob_token_ids", "allowed_token_ids"),
    *("return_token_ids", "return_tokens_as_token_ids", "messages", *TEMPLATE_FIELDS),
}
_NOT_A_REPLY_OF_VLLM = (ValueError, LookupError, TypeError)
_encode = msgspec.json.encode


class Kinds:
    def __init__(self, post: Post, info: ServerInfo) -> None:
        self._post = post
        self._info = info
        self._kinds: dict[bytes, Kind] = {}

    def classify(self, request: Request) -> tuple[Kind, Any]:
        """Returns a request's kind, and its own prompt as a text or as token ids."""
        body = msgspec.json.decode(request.body)
        prompt = body["messages"].pop()["content"] if request.path == CHAT else body.pop("prompt")
        key = _encode([body, isinstance(prompt, str)])
        if (kind := self._kinds.pop(key, None)) is None:
            kind = Kind(request.path, body, self._post, self._info)
            if not isinstance(prompt, str):  # a step in the scoring of labels
                kind.note([1] * ROWS_BEFORE_BATCHING)
            if len(self._kinds) >= _KINDS_KEPT:
                del self._kinds[next(iter(self._kinds))]
        self._kinds[key] = kind
        if not kind.has_short_answers and body.get("max_tokens", math.inf) <= SHORT_ANSWER_TOKENS:
            kind.note([body["max_tokens"]])
        return kind, prompt


class Kind:
    """A chat is shared once we can render it, and one real row has shown the server's tokens to be ours."""

    def __init__(self, path: str, body: dict[str, Any], post: Post, info: ServerInfo) -> None:
        self.path, self.body = path, body
        self.has_short_answers = False
        self.frame: Frame | None = None
        self.why_unshared = _why_never(path, body, info.version)
        """A key of `stats.WHY_UNSHARED`."""
        self.is_proven = path != CHAT and not self.why_unshared
        self._post = post
        self._info = info
        self._lengths: deque[int] = deque(maxlen=2 * ROWS_BEFORE_BATCHING)
        self._search: asyncio.Task[None] | None = None
        self._search_at = math.inf if self.why_unshared else 0.0
        self._pause = _FIRST_PAUSE
        self._hold_until: float | None = None
        self._rows_until_check = 0
        self._is_being_checked = False

    def note(self, lengths: list[int]) -> None:
        self._lengths.extend(lengths)
        self.has_short_answers = (
            len(self._lengths) >= ROWS_BEFORE_BATCHING and max(self._lengths) <= SHORT_ANSWER_TOKENS
        )

    async def prove(self) -> None:
        """Waits for the proof that this kind's rows may share a request.

        The first rows wait a moment, or each question about the frame would queue behind hundreds of them.
        """
        self._hold_until = self._hold_until or time.monotonic() + _LONGEST_HOLD
        while not self.is_proven:
            now = time.monotonic()
            if self.frame is None and self._search is None and now >= self._search_at:
                self._search = asyncio.create_task(self._find_frame())
            is_near = self.why_unshared == "unshared.no_reply" and self._search_at < now + 2 * _FIRST_PAUSE
            if not (self._search or self._is_being_checked or is_near) or now > self._hold_until:
                return
            await asyncio.sleep(0.01)

    def takes(self, prompt: Any) -> bool:
        return self.is_proven and (self.path != CHAT or Frame.takes(prompt))

    def is_due_for_a_check(self, prompt: Any) -> bool:
        self._rows_until_check -= 1
        return self._rows_until_check < 0 and bool(self.frame) and not self._is_being_checked and Frame.takes(prompt)

    async def checked(self, post: Post, request: Request, text: str) -> Attempt:
        """Sends the row by the chat route, and compares the tokens that the model saw with ours."""
        frame, self._is_being_checked = self.frame, True
        self._hold_until = min(self._hold_until or 0, time.monotonic() + _HOLD_FOR_A_CHECK)
        assert frame
        try:
            body = _encode({**msgspec.json.decode(request.body), "return_token_ids": True})
            attempt = await post(replace(request, body=body))
            if attempt.status != 200:
                return attempt
            try:
                is_right = await frame.tokens(text, self._ask) == decode(attempt.body, Completion).prompt_token_ids
            except _NOT_A_REPLY_OF_VLLM:
                self._try_later("unshared.no_reply")
                return attempt
            if is_right:
                self.is_proven, self.why_unshared = True, None
                self._rows_until_check, self._pause = _ROWS_BETWEEN_CHECKS, _FIRST_PAUSE
            else:  # a template can hold the date, so a frame that was right may become wrong
                self._try_later("unshared.template")
            return attempt
        finally:
            self._is_being_checked = False

    def _try_later(self, why: str) -> None:
        self.frame, self.is_proven, self.why_unshared = None, False, why
        self._search_at, self._rows_until_check = time.monotonic() + self._pause, 0
        self._pause = min(_LONGEST_PAUSE, 4 * self._pause)

    async def _find_frame(self) -> None:
        chat = {name: self.body[name] for name in ("messages", *TEMPLATE_FIELDS) if name in self.body}
        try:
            if (frame := await find_frame(chat, self._info.weights, self._ask)) is None:
                self._try_later("unshared.template")
            elif "response_format" in self.body and not await self._keeps_schemas(frame):
                self.why_unshared, self._search_at = "unshared.schema", math.inf
            else:
                self.frame, self.why_unshared = frame, None
        except _NOT_A_REPLY_OF_VLLM:
            self._try_later("unshared.no_reply")
        finally:
            self._search = None

    async def _keeps_schemas(self, frame: Frame) -> bool:
        """Returns whether a shared request obeys a schema.

        Equal tokens do not prove equal answers, so a shared request must be seen to obey a schema.
        """
        probe = {"prompt": frame.prompts(["Hi"]), "add_special_tokens": False}
        reply = await self._ask(COMPLETIONS, {**probe, **versions.constraint_probe(self._info.version)})
        return versions.PROBE_KEY in reply["choices"][0]["text"]

    async def _ask(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        attempt = await self._post(Request(path, _encode({"model": self.body["model"], **body}), 60))
        return dict(msgspec.json.decode(attempt.body))


def _why_never(path: str, body: dict[str, Any], version: str | None) -> str | None:
    loses_schema = "response_format" in body and not versions.has(version, "json_schema_in_completions")
    if not versions.has(version, "return_token_ids") or (path == CHAT and loses_schema):
        return "unshared.version"
    return None if body.keys() <= _SHARED_FIELDS else "unshared.option"
