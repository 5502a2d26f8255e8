"""Sends rows with short answers many to a request. vLLM's HTTP front end is one Python process, and a request
costs it five times what a prompt does.

This sits below the cache, the limiter and the retries, so all of those still work row by row.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from spark_llm.serving.executor.routing.window import MOST_WINDOWS
from spark_llm.serving.request_kinds import SHORT_ANSWER_TOKENS, TEMPLATE_FIELDS, Kind, Kinds
from spark_llm.transport.http import Attempt
from spark_llm.transport.limiter import Limiter, connections_allowed
from spark_llm.transport.messages import CHAT, COMPLETIONS, Request, ServerInfo
from spark_llm.transport.replies import Completion, decode

_MOST_ROWS = 256
_REQUESTS_A_WINDOW = 4
_GATHER_SECONDS = 0.01
_LONGEST_BODY = 32 << 10
# The window grows to the rows that are answered in a second, as a mean over this time.
_PACE_SECONDS = 4
# Below this pace a step is long, and the usual window has time to be refilled.
_LEAST_ROWS_A_SECOND = 500
_encode = msgspec.json.encode


@dataclass(slots=True)
class _Row:
    request: Request
    prompt: Any
    outcome: asyncio.Future[Attempt | None]
    """None sends the row on its own."""


class Batcher:
    def __init__(
        self,
        post: Callable[[Request], Awaitable[Attempt]],
        info: ServerInfo,
        counts: Counter[str],
        limiter: Limiter | None = None,
    ) -> None:
        """Prepares to send through `post`.

        The `limiter` is widened while rows share requests: a full server ends hundreds of them in one step.
        """
        self._post = post
        self._info = info
        self._counts = counts
        self._limiter = limiter
        self._window = info.window
        self._widest = connections_allowed(MOST_WINDOWS * info.window) if limiter else info.window
        self._is_on = info.window >= 2 * _REQUESTS_A_WINDOW and info.version is not None
        self._kinds = Kinds(post, info)
        self._waiting: dict[Kind, list[_Row]] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self._answered: deque[tuple[float, int]] = deque()

    async def post(self, request: Request) -> Attempt:
        if not (request.may_share and self._is_on and len(request.body) < _LONGEST_BODY):
            self._adjust_window()
            return await self._post(request)
        kind, prompt = self._kinds.classify(request)
        if not kind.has_short_answers:
            return await self._alone(kind, request)
        if not kind.is_proven:
            await kind.prove()
        if kind.is_due_for_a_check(prompt):
            return await kind.checked(partial(self._alone, kind), request, prompt)
        if not kind.takes(prompt):
            if kind.why_unshared:
                self._counts[kind.why_unshared] += 1
            return await self._alone(kind, request)
        loop, rows = asyncio.get_running_loop(), self._waiting.setdefault(kind, [])
        rows.append(row := _Row(request, prompt, loop.create_future()))
        if len(rows) >= min(_MOST_ROWS, self._window // _REQUESTS_A_WINDOW):
            self._flush(kind, rows)
        elif len(rows) == 1:
            loop.call_later(_GATHER_SECONDS, self._flush, kind, rows)
        return await row.outcome or await self._alone(kind, request)

    async def _alone(self, kind: Kind, request: Request) -> Attempt:
        self._adjust_window()
        attempt = await self._post(request)
        if attempt.status == 200:
            reply = decode(attempt.body, Completion)
            message, tokens = reply.choices[0].message, reply.usage and reply.usage.completion_tokens
            # Only the chat route would part reasoning from the answer.
            is_plain = not (message and (message.reasoning or message.reasoning_content))
            kind.note([tokens if tokens and is_plain else SHORT_ANSWER_TOKENS + 1])
        return attempt

    def _adjust_window(self) -> None:
        while self._answered and self._answered[0][0] < time.monotonic() - _PACE_SECONDS:
            self._answered.popleft()
        a_second = sum(rows for _, rows in self._answered) // _PACE_SECONDS
        wanted = min(self._widest, a_second) if a_second >= _LEAST_ROWS_A_SECOND else 0
        if self._limiter and (window := max(self._info.window, wanted)) != self._window:
            self._window = window
            self._limiter.resize(window)

    def _flush(self, kind: Kind, rows: list[_Row]) -> None:
        if rows is self._waiting.get(kind):
            del self._waiting[kind]
            task = asyncio.create_task(self._send(kind, rows))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
            # A cancelled job's rows leave the server's queue, unless another job's are in their batch.
            cancel = partial(asyncio.get_running_loop().call_later, 0.1, _cancel_if_unwanted, task, rows)
            rows[-1].outcome.add_done_callback(lambda last: last.cancelled() and cancel())

    async def _send(self, kind: Kind, rows: list[_Row]) -> None:
        outcomes: list[Attempt | None] = [None] * len(rows)
        try:
            outcomes = await self._outcomes(kind, rows)
        finally:
            for row, outcome in zip(rows, outcomes, strict=True):
                if not row.outcome.done():
                    row.outcome.set_result(outcome)
            self._adjust_window()

    async def _outcomes(self, kind: Kind, rows: list[_Row]) -> list[Attempt | None]:
        prompts, body = [row.prompt for row in rows], dict(kind.body)
        if kind.path == CHAT:
            if kind.frame is None:
                return [None] * len(rows)
            prompts = await asyncio.to_thread(kind.frame.prompts, prompts)
            body = {
                name: value
                for name, value in body.items()
                if name not in ("messages", "top_logprobs", *TEMPLATE_FIELDS)
            }
            body.update(
                add_special_tokens=False, logprobs=kind.body.get("top_logprobs") if body.get("logprobs") else None
            )
        # The reply's usage is the whole batch's, so each row's tokens are counted from their ids.
        body["return_token_ids"] = isinstance(prompts[0], str) or body["max_tokens"] != 1
        context = self._info.max_model_len or 1 << 30
        fitting = [at for at, one in enumerate(prompts) if isinstance(one, str) or len(one) < context]
        outcomes: list[Attempt | None] = [None] * len(rows)
        if not fitting:
            return outcomes
        batch = Request(
            COMPLETIONS, _encode({**body, "prompt": [prompts[at] for at in fitting]}), rows[0].request.timeout
        )
        attempt = await self._post(batch)
        if attempt.status != 200:
            self._answered.clear()
            # A refusal costs no GPU time, and each row finds out alone whether it was the cause.
            is_refusal = isinstance(attempt.status, int) and attempt.status < 500 and attempt.status != 429
            return outcomes if is_refusal else [attempt] * len(rows)
        lengths = []
        for choice in decode(attempt.body, Completion).choices:
            at = fitting[choice.index]
            seen = choice.prompt_token_ids or prompts[at]
            lengths.append(1 if choice.token_ids is None else len(choice.token_ids))
            said = {"message": {"content": choice.text}} if kind.path == CHAT else {"text": choice.text}
            reply = {
                "choices": [{**said, "finish_reason": choice.finish_reason, "logprobs": choice.logprobs}],
                "usage": {"prompt_tokens": len(seen), "completion_tokens": lengths[-1]},
                "prompt_token_ids": seen if kind.body.get("return_token_ids") else None,
            }
            outcomes[at] = Attempt(200, _encode(reply))
        kind.note(lengths)
        self._answered.append((time.monotonic(), len(lengths)))
        return outcomes


def _cancel_if_unwanted(task: asyncio.Task[None], rows: list[_Row]) -> None:
    if all(row.outcome.cancelled() for row in rows):
        task.cancel()
