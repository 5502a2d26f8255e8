"""Sends rows with short answers many to a request. vLLM's HTTP front end is one Python process, and a request
costs it five times what a prompt does.

This sits below the cache, the limiter and the retries, so all of those still work row by row.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from spark_llm.engine import versions
from spark_llm.engine.chat_frame import Frame, find_frame
from spark_llm.transport.http import Attempt
from spark_llm.transport.messages import CHAT, COMPLETIONS, Request, ServerInfo
from spark_llm.transport.replies import Completion, decode

# A batch returns with its slowest row, and holds all its places until then.
SHORT_ANSWER_TOKENS = 32
ROWS_BEFORE_BATCHING = 64
_MOST_ROWS = 64
_GATHER_SECONDS = 0.01
_LONGEST_HOLD = 3.0
_ROWS_BETWEEN_CHECKS = 500
_KINDS_KEPT = 1024
_LONGEST_BODY = 32 << 10
_TEMPLATE_FIELDS = ("chat_template_kwargs", "chat_template")
# The fields that mean the same on both routes.
_SHARED_FIELDS = {
    *("model", "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "logit_bias", "user"),
    *("response_format", "logprobs", "top_logprobs", "logprob_token_ids", "allowed_token_ids"),
    *("return_token_ids", "return_tokens_as_token_ids", "messages", *_TEMPLATE_FIELDS),
}
_encode = msgspec.json.encode


@dataclass(slots=True)
class _Row:
    request: Request
    prompt: Any
    outcome: asyncio.Future[Attempt | None]
    """None sends the row on its own."""


@dataclass
class _Kind:
    """Requests that differ in nothing but their text."""

    path: str
    body: dict[str, Any]
    lengths: deque[int] = field(default_factory=lambda: deque(maxlen=2 * ROWS_BEFORE_BATCHING))
    has_short_answers: bool = False
    frame: Frame | None = None
    search: asyncio.Task[None] | None = None
    rows_until_check: int = 0
    is_proven: bool = False
    hold_until: float = 0.0
    waiting: list[_Row] = field(default_factory=list)

    @property
    def is_being_proven(self) -> bool:
        is_searching = self.search is not None and not self.search.done()
        return is_searching or (self.frame is not None and not self.is_proven and self.rows_until_check > 0)

    def note(self, lengths: list[int]) -> None:
        self.lengths.extend(lengths)
        self.has_short_answers = len(self.lengths) >= ROWS_BEFORE_BATCHING and max(self.lengths) <= SHORT_ANSWER_TOKENS


class Batcher:
    def __init__(self, post: Callable[[Request], Awaitable[Attempt]], info: ServerInfo) -> None:
        self._post = post
        self._info = info
        self._size = min(_MOST_ROWS, info.window // 4)
        self._is_on = self._size > 1 and info.version is not None and versions.has(info.version, "return_token_ids")
        self._kinds: dict[bytes, _Kind] = {}
        self._sending: set[asyncio.Task[None]] = set()

    async def post(self, request: Request) -> Attempt:
        if not (request.may_share and self._is_on and len(request.body) < _LONGEST_BODY):
            return await self._post(request)
        kind, prompt = self._classify(request)
        if kind.body.get("max_tokens", math.inf) <= SHORT_ANSWER_TOKENS and len(kind.lengths) < ROWS_BEFORE_BATCHING:
            kind.note([kind.body["max_tokens"]])
        if not kind.has_short_answers or not await self._can_share(kind, prompt):
            return await self._alone(kind, request)
        if kind.path == CHAT and kind.rows_until_check <= 0:
            return await self._checked(kind, request, prompt)
        if kind.path == CHAT and not kind.is_proven:
            return await self._alone(kind, request)
        kind.rows_until_check -= 1
        loop = asyncio.get_running_loop()
        kind.waiting.append(row := _Row(request, prompt, loop.create_future()))
        if len(kind.waiting) >= self._size:
            self._flush(kind, kind.waiting)
        elif len(kind.waiting) == 1:
            loop.call_later(_GATHER_SECONDS, self._flush, kind, kind.waiting)
        return await row.outcome or await self._alone(kind, request)

    def _classify(self, request: Request) -> tuple[_Kind, Any]:
        body = msgspec.json.decode(request.body)
        prompt = body["messages"].pop()["content"] if request.path == CHAT else body.pop("prompt")
        key = _encode([body, isinstance(prompt, str)])
        if (kind := self._kinds.pop(key, None)) is None:
            kind = _Kind(request.path, body)
            if not isinstance(prompt, str):  # a step in the scoring of labels
                kind.note([1] * ROWS_BEFORE_BATCHING)
            if len(self._kinds) >= _KINDS_KEPT:
                del self._kinds[next(iter(self._kinds))]
        self._kinds[key] = kind
        return kind, prompt

    async def _can_share(self, kind: _Kind, prompt: Any) -> bool:
        if kind.path != CHAT:
            return kind.body.keys() <= _SHARED_FIELDS
        if kind.search is None:
            kind.search, kind.hold_until = asyncio.create_task(self._find_frame(kind)), time.monotonic() + _LONGEST_HOLD
        # Rows wait a moment, or each question about the frame would queue behind hundreds of them.
        while kind.is_being_proven and time.monotonic() < kind.hold_until:
            await asyncio.sleep(0.03)
        return kind.frame is not None and Frame.takes(prompt)

    async def _find_frame(self, kind: _Kind) -> None:
        body = kind.body
        loses_schema = "response_format" in body and not versions.has(self._info.version, "json_schema_in_completions")
        if body.keys() <= _SHARED_FIELDS and not loses_schema:
            chat = {name: body[name] for name in ("messages", *_TEMPLATE_FIELDS) if name in body}
            try:
                frame = await find_frame(chat, self._info.weights, partial(self._ask, kind))
                if frame and ("response_format" not in body or await self._keeps_schemas(kind, frame)):
                    kind.frame = frame
            except (ValueError, LookupError, TypeError):  # not a reply of vLLM's
                kind.frame = None

    async def _keeps_schemas(self, kind: _Kind, frame: Frame) -> bool:
        """Equal tokens do not prove equal answers, so a shared request must be seen to obey a schema."""
        probe = {"prompt": frame.prompts(["Hi"]), "add_special_tokens": False}
        reply = await self._ask(kind, COMPLETIONS, {**probe, **versions.constraint_probe(self._info.version)})
        return versions.PROBE_KEY in reply["choices"][0]["text"]

    async def _ask(self, kind: _Kind, path: str, body: dict[str, Any]) -> dict[str, Any]:
        attempt = await self._post(Request(path, _encode({"model": kind.body["model"], **body}), 60))
        return dict(msgspec.json.decode(attempt.body))

    async def _alone(self, kind: _Kind, request: Request) -> Attempt:
        attempt = await self._post(request)
        if attempt.status == 200:
            reply = decode(attempt.body, Completion)
            message, tokens = reply.choices[0].message, reply.usage and reply.usage.completion_tokens
            # Only the chat route would part reasoning from the answer.
            is_plain = not (message and (message.reasoning or message.reasoning_content))
            kind.note([tokens if tokens and is_plain else SHORT_ANSWER_TOKENS + 1])
        return attempt

    async def _checked(self, kind: _Kind, request: Request, text: str) -> Attempt:
        """Sends the row by the chat route, and compares the tokens that the model saw with ours."""
        frame, kind.rows_until_check = kind.frame, _ROWS_BETWEEN_CHECKS
        body = _encode({**msgspec.json.decode(request.body), "return_token_ids": True})
        try:
            attempt = await self._alone(kind, request._replace(body=body))
            if frame and attempt.status == 200:
                seen, ours = decode(attempt.body, Completion).prompt_token_ids, None
                with suppress(ValueError, KeyError, TypeError):
                    ours = await frame.tokens(text, partial(self._ask, kind))
                if ours and ours == seen:
                    kind.is_proven = True
                else:  # a template can hold the date, so a frame that was right is looked for again
                    kind.frame, kind.search, kind.is_proven = None, None if kind.is_proven else kind.search, False
            return attempt
        finally:
            kind.rows_until_check *= kind.is_proven

    def _flush(self, kind: _Kind, rows: list[_Row]) -> None:
        if rows is kind.waiting:
            kind.waiting = []
            task = asyncio.create_task(self._send(kind, rows))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
            # A cancelled job's rows leave the server's queue, unless another job's are in their batch.
            cancel = partial(asyncio.get_running_loop().call_later, 0.1, _cancel_if_unwanted, task, rows)
            rows[-1].outcome.add_done_callback(lambda last: last.cancelled() and cancel())

    async def _send(self, kind: _Kind, rows: list[_Row]) -> None:
        outcomes: list[Attempt | None] = [None] * len(rows)
        try:
            outcomes = await self._outcomes(kind, rows)
        finally:
            for row, outcome in zip(rows, outcomes, strict=True):
                if not row.outcome.done():
                    row.outcome.set_result(outcome)

    async def _outcomes(self, kind: _Kind, rows: list[_Row]) -> list[Attempt | None]:
        prompts, body = [row.prompt for row in rows], dict(kind.body)
        if kind.path == CHAT:
            if kind.frame is None:
                return [None] * len(rows)
            prompts = await asyncio.to_thread(kind.frame.prompts, prompts)
            body = {
                name: value
                for name, value in body.items()
                if name not in ("messages", "top_logprobs", *_TEMPLATE_FIELDS)
            }
            body.update(
                add_special_tokens=False, logprobs=kind.body.get("top_logprobs") if body.get("logprobs") else None
            )
        # The reply's usage is the whole batch's, so each row's tokens are counted from their ids.
        body["return_token_ids"] = isinstance(prompts[0], str) or body["max_tokens"] != 1
        fitting = [
            at
            for at, one in enumerate(prompts)
            if isinstance(one, str) or len(one) < (self._info.max_model_len or 1 << 30)
        ]
        outcomes: list[Attempt | None] = [None] * len(rows)
        if not fitting:
            return outcomes
        batch = Request(
            COMPLETIONS, _encode({**body, "prompt": [prompts[at] for at in fitting]}), rows[0].request.timeout
        )
        attempt = await self._post(batch)
        if attempt.status != 200:
            # A refusal costs no GPU time, and each row finds out alone whether it was the cause.
            is_refusal = isinstance(attempt.status, int) and attempt.status < 500 and attempt.status != 429
            return outcomes if is_refusal else [attempt] * len(rows)
        lengths = []
        for choice in decode(attempt.body, Completion).choices:
            at = fitting[choice.index]
            context = choice.prompt_token_ids or prompts[at]
            lengths.append(1 if choice.token_ids is None else len(choice.token_ids))
            said = {"message": {"content": choice.text}} if kind.path == CHAT else {"text": choice.text}
            reply = {
                "choices": [{**said, "finish_reason": choice.finish_reason, "logprobs": choice.logprobs}],
                "usage": {"prompt_tokens": len(context), "completion_tokens": lengths[-1]},
                "prompt_token_ids": context if kind.body.get("return_token_ids") else None,
            }
            outcomes[at] = Attempt(200, _encode(reply))
        kind.note(lengths)
        return outcomes


def _cancel_if_unwanted(task: asyncio.Task[None], rows: list[_Row]) -> None:
    if all(row.outcome.cancelled() for row in rows):
        task.cancel()
