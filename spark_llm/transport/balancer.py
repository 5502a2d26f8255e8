"""Servers that someone else runs: the least loaded one gets the request, and one that fails gets few for a while."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from spark_llm.errors import ServerLostError
from spark_llm.transport.http import Attempt, Connection
from spark_llm.transport.messages import Address, Failure, Request

PATIENCE = 120.0
UNREACHED = (
    "Check that the server is up, and that the executors can reach it. On serverless Databricks they cannot reach the "
    "internet, so use classic compute there."
)
_COOLDOWN = 2.0
# These cost nothing and may be one URL's fault alone, so the next URL is tried at once.
_TRY_NEXT_URL = (Failure.NOT_SENT, 401, 403, 404, 405)


class _Member:
    def __init__(self, address: Address) -> None:
        self.connection = Connection(address)
        self.in_flight = 0
        self.cooldown_ends = 0.0
        self.failing = False
        self.check: asyncio.Future[bool] | None = None

    def load(self, now: float) -> tuple[bool, bool, int]:
        """Returns a sort key that is lowest for the server that should get the next request."""
        # A server that fails quickly looks idle, so it gets one request at a time until one succeeds.
        in_cooldown = self.failing and (now < self.cooldown_ends or self.in_flight > 0)
        in_long_cooldown = in_cooldown and self.cooldown_ends > now + _COOLDOWN
        return in_cooldown, in_long_cooldown, self.in_flight


class Balancer:
    def __init__(self, addresses: Sequence[Address], trivial: Request, check: Callable[[Address], bool] | None) -> None:
        """Connects to the URLs.

        Among several URLs, each gets rows once `check` has reached it. That raises if it has other weights.
        """
        self._check = check
        self.patience = PATIENCE
        self._members = [_Member(address) for address in addresses]
        self._trivial = trivial
        self._was_reached = False

    async def ready(self) -> int:
        return 0

    async def post(self, request: Request) -> Attempt:
        now = time.monotonic()
        for member in sorted(self._members, key=lambda member: member.load(now)):
            member.in_flight += 1
            try:
                attempt = await self._post_to(member, request)
            finally:
                member.in_flight -= 1
            if attempt.status != Failure.NOT_SENT:
                self._was_reached = True
            member.failing = attempt.status not in (200, 400, 413, 422)
            if member.failing:
                member.cooldown_ends = time.monotonic() + _COOLDOWN
                if attempt.status == Failure.NOT_SENT:
                    member.cooldown_ends += 5 * _COOLDOWN
            if attempt.status not in _TRY_NEXT_URL:
                break
        return attempt

    async def _post_to(self, member: _Member, request: Request) -> Attempt:
        address = member.connection.address
        if self._check and len(self._members) > 1:
            member.check = member.check or asyncio.ensure_future(asyncio.to_thread(self._check, address))
            if not await asyncio.shield(member.check):
                member.check = None
                return Attempt(Failure.NOT_SENT, f"{address.url} does not list its models.".encode())
        attempt = await member.connection.post(request)
        if attempt.status == Failure.NOT_SENT:  # it may come back with other weights
            member.check = None
        return attempt

    def take_oldest_answer(self) -> float | None:
        """Returns the age in seconds of the oldest request that has been answered since the last call."""
        sent_at = min(member.connection.oldest_answered for member in self._members)
        for member in self._members:
            member.connection.oldest_answered = math.inf
        return None if sent_at == math.inf else time.monotonic() - sent_at

    def note_answer_elsewhere(self, age: float) -> None:
        """Notes that another task's request of this age was answered, so newer ones of ours may still be waiting."""
        for member in self._members:
            member.connection.clocks.note_answer(time.monotonic() - age)

    async def crashed_since(self, generation: int) -> bool:
        return False

    def trivial(self) -> Request:
        return self._trivial

    def give_up(self, reason: str) -> None:
        urls = ", ".join(member.connection.address.url for member in self._members)
        fix = "Check that the server is up, then run the job again." if self._was_reached else UNREACHED
        raise ServerLostError(f"{urls}: {reason}. {fix}")

    async def close(self) -> None:
        for member in self._members:
            await member.connection.close()
