"""Admission to a server: how many requests, and how many bytes, may be in flight."""

from __future__ import annotations

import asyncio
import math
import resource
from collections import deque

import psutil

MAX_BYTES = 128 << 20
_SPARE_FILES = 24
# While a smaller share of the requests is refused, the limit stays up.
_TOLERATED_REFUSALS = 0.03


def connections_allowed(wanted: int) -> int:
    """Returns how many of the wanted requests can be in flight, each of which is an open file.

    Raises the limit where it can, else lives within it.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    used: int = psutil.Process().num_fds() + _SPARE_FILES
    if soft != resource.RLIM_INFINITY and soft < wanted + used:
        soft = wanted + used if hard == resource.RLIM_INFINITY else min(hard, 2 * wanted + used)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return max(1, min(wanted, soft - used))
    return wanted


class Limiter:
    """First come, first served. The limit falls by one for each refusal, and creeps up again with each answer.

    `cap` is the most requests that may be in flight together with the one that asks, itself included.
    """

    def __init__(self, ceiling: int) -> None:
        self.in_flight = 0
        self._ceiling = ceiling
        self._limit = math.inf
        self._fitting = math.inf
        self._bytes = 0
        self._caps: list[int] = []
        self._waiting: deque[tuple[asyncio.Future[None], int, int | None]] = deque()

    @property
    def places(self) -> int:
        """The most requests that may be in flight now."""
        return int(min(self._ceiling, self._limit, self._fitting))

    @property
    def room(self) -> int:
        """The places that no request has or waits for. It is negative if more wait than could enter."""
        return self.places - self.in_flight - len(self._waiting)

    async def enter(self, size: int, cap: int | None = None, *, first: bool = False) -> None:
        if not self._waiting and self._fits(size, cap):
            self._take(size, cap)
            return
        turn = asyncio.get_running_loop().create_future()
        if first:
            self._waiting.appendleft((turn, size, cap))
        else:
            self._waiting.append((turn, size, cap))
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._admit()
            else:
                self.leave(size, cap)
            raise

    def leave(self, size: int, cap: int | None = None) -> None:
        self.in_flight -= 1
        self._bytes -= size
        if cap is not None:
            self._caps.remove(cap)
        self._admit()

    def resize(self, ceiling: int) -> None:
        self._ceiling = ceiling
        self._admit()

    def fit(self, requests: float) -> None:
        """Bounds the places by what keeps the server full, where that is known to be less than the ceiling."""
        self._fitting = requests
        self._admit()

    def shrink(self) -> None:
        self._limit = max(1.0, min(self._limit, self._ceiling, self._fitting) - 1)

    def grow(self) -> None:
        if self._limit < self._ceiling:
            self._limit += max(1 / self._limit, _TOLERATED_REFUSALS)

    def _fits(self, size: int, cap: int | None) -> bool:
        after = self.in_flight + 1
        return (
            after <= self._ceiling
            and after <= self._limit
            and after <= self._fitting
            and (after == 1 or self._bytes + size <= MAX_BYTES)
            and (cap is None or after <= cap)
            and (not self._caps or after <= min(self._caps))
        )

    def _take(self, size: int, cap: int | None) -> None:
        self.in_flight += 1
        self._bytes += size
        if cap is not None:
            self._caps.append(cap)

    def _admit(self) -> None:
        while self._waiting:
            turn, size, cap = self._waiting[0]
            if not turn.cancelled():
                if not self._fits(size, cap):
                    return
                self._take(size, cap)
                turn.set_result(None)
            self._waiting.popleft()
