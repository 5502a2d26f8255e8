"""The retry policy: sends a request until its reply is final, and tells a row's fault from the server's."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace
from tenacity import AsyncRetrying, retry_if_result, wait_random_exponential

from spark_llm.transport.http import Attempt
from spark_llm.transport.limiter import Limiter
from spark_llm.transport.messages import Failure, Reply, Request
from spark_llm.transport.replies import is_lost_route

ATTEMPTS = 5
ATTEMPTS_WHEN_FLAKY = 20
ATTEMPTS_WHEN_TIMED_OUT = 3
# A poison row is one that crashes the server. A request that was running during two crashes is resent in a group
# of 16, after three it is resent alone, and a fourth proves it to be the cause. Halving the group step by step
# would cost a restart, minutes on a GPU, for each step.
_CAP_AFTER_CRASHES = {2: 16, 3: 1}
POISON_CRASHES = 4
_OVERLOADED = (429, 503, Failure.OUT_OF_FILES)
# A limit on tokens lets a trivial request through, so that test cannot pin a 429 on the row.
_NEVER_THE_ROWS_FAULT = (Failure.NOT_SENT, Failure.OUT_OF_FILES, 429)
_RATE_LIMIT_PATIENCE = 5


class Upstream(Protocol):
    """The server, or servers, behind a dispatcher."""

    @property
    def patience(self) -> float:
        """The seconds without any success after which `give_up` is called."""

    async def ready(self) -> int:
        """Waits until requests can be sent, and returns a number that changes at each crash."""

    async def post(self, request: Request) -> Attempt: ...

    async def crashed_since(self, generation: int) -> bool: ...

    def trivial(self) -> Request: ...

    def give_up(self, reason: str) -> None:
        """Restarts the server, or raises ServerLostError."""


@dataclass
class _History:
    last: Attempt
    failures: int = 0
    crashes: int = 0


class Dispatcher:
    def __init__(self, upstream: Upstream, limiter: Limiter, counts: Counter[str], back_off: float = 0.2) -> None:
        self.limiter = limiter
        self.answered = 0
        self.poison_rows = 0
        self._upstream = upstream
        self._counts = counts
        self._jitter = wait_random_exponential(multiplier=back_off, max=25 * back_off)
        self._failing_since: float | None = None
        self._flaky_until = 0.0
        self._poison: dict[bytes, int | None] = {}
        self._probe: asyncio.Task[Attempt] | None = None

    async def send(self, request: Request) -> Reply:
        if self._poison and (digest := _digest(request)) in self._poison:
            if self._poison[digest] == request.sender.stage:
                return _POISON_REPLY
            # The fault may have been the server's, so a later stage gives the row one more try, alone.
            del self._poison[digest]
            history = _History(Attempt(Failure.CRASHED, b""), crashes=POISON_CRASHES - 2)
        else:
            attempt = await self._attempt(request, None, is_retry=False)
            if _is_final(attempt):
                return Reply(attempt.status, attempt.body)
            history = _History(attempt)
        # Tenacity stays off the path of a request that succeeds, where it would add half again in CPU.
        retrying = AsyncRetrying(
            retry=retry_if_result(lambda reply: reply is None),
            wait=lambda state: history.last.retry_after + self._jitter(state),
        )
        steps = 0

        async def step() -> Reply | None:
            nonlocal steps
            steps += 1
            if steps > 1 and (reply := await self._retry(request, history)):
                return reply
            return await self._verdict(request, history)

        reply: Reply | None = await retrying(step)
        assert reply is not None
        return reply

    def is_poison(self, request: Request) -> bool:
        return bool(self._poison) and _digest(request) in self._poison

    def note_poison(self, request: Request) -> None:
        """Remembers that the request has been shown to crash a server, this one or another."""
        self._poison[_digest(request)] = request.sender.stage

    async def _attempt(self, request: Request, cap: int | None, *, is_retry: bool) -> Attempt:
        size = len(request.body)
        await self.limiter.enter(size, cap, first=is_retry)
        try:
            generation = await self._upstream.ready()
            attempt = await self._upstream.post(replace(request, may_share=False) if is_retry else request)
            if _is_final(attempt):
                self.answered += 1
                self._failing_since = None
                self.limiter.grow()
            elif attempt.status in _OVERLOADED and not await self._upstream.crashed_since(generation):
                # A request that is refused again and again says little about the server's load.
                if not is_retry:
                    self.limiter.shrink()
            # The place is kept until a crash is known, or the next request would be blamed for it.
            elif await self._upstream.crashed_since(generation):
                self._failing_since = None
                return attempt if attempt.status == Failure.NOT_SENT else Attempt(Failure.CRASHED, b"")
            return attempt
        finally:
            self.limiter.leave(size, cap)

    async def _retry(self, request: Request, history: _History) -> Reply | None:
        self._counts["retries"] += 1
        cap = _CAP_AFTER_CRASHES.get(history.crashes)
        history.last = await self._attempt(request, cap, is_retry=True)
        if not _is_final(history.last):
            return None
        if history.failures:
            self._flaky_until = time.monotonic() + 60
        return Reply(history.last.status, history.last.body)

    async def _verdict(self, request: Request, history: _History) -> Reply | None:
        """Returns the reply that makes the last failure the row's own, or None to try again."""
        status = history.last.status
        if status == Failure.CRASHED:
            history.crashes += 1
            if history.crashes < POISON_CRASHES:
                return None
            self.note_poison(request)
            self.poison_rows += 1
            return _POISON_REPLY
        if status in _NEVER_THE_ROWS_FAULT:
            self._note_outage(history.last)
            return None
        history.failures += 1
        if history.failures < self._attempts_allowed(status):
            return None
        # Only a failure between two signs of life counts: the first could be the end of an outage.
        if await self._server_works():
            if reply := await self._retry(request, history):
                return reply
            if history.last.status not in (Failure.CRASHED, *_NEVER_THE_ROWS_FAULT) and await self._server_works():
                return Reply(history.last.status, history.last.body)
            if history.last.status == Failure.CRASHED:
                return await self._verdict(request, history)
        history.failures = 0
        return None

    def _attempts_allowed(self, status: int | Failure) -> int:
        if status == Failure.TIMED_OUT:
            return ATTEMPTS_WHEN_TIMED_OUT - 1
        flaky = status in _OVERLOADED or time.monotonic() < self._flaky_until
        return (ATTEMPTS_WHEN_FLAKY if flaky else ATTEMPTS) - 1

    async def _server_works(self) -> bool:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._attempt(self._upstream.trivial(), None, is_retry=True))
            self._probe.add_done_callback(lambda task: task.cancelled() or task.exception())
        attempt = await asyncio.shield(self._probe)
        if not _is_final(attempt):
            self._note_outage(attempt)
        return _is_final(attempt)

    def _note_outage(self, attempt: Attempt) -> None:
        now = time.monotonic()
        patience = self._upstream.patience * (_RATE_LIMIT_PATIENCE if attempt.status == 429 else 1)
        self._failing_since = self._failing_since or now
        if now - self._failing_since > patience + attempt.retry_after:
            self._failing_since = None
            # A 429 can be the reply to a row, which the server's words may quote.
            reason = "HTTP 429" if attempt.status == 429 else Reply(attempt.status, attempt.body).reason
            self._upstream.give_up(f"no request succeeded for {patience:g} s: {reason}")


_POISON_REPLY = Reply(Failure.POISON_ROW, b"The server crashed or hung each time it got this row, the last time alone.")


def _is_final(attempt: Attempt) -> bool:
    status = attempt.status
    if status == Failure.UNREADABLE:
        return True
    return (
        isinstance(status, int)
        and status < 500
        and status not in (408, 429)
        and not is_lost_route(status, attempt.body)
    )


def _digest(request: Request) -> bytes:
    return hashlib.sha256(request.body).digest()
