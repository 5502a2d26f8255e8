"""Times out the requests to one server, and leaves out the time that they spend in a queue that moves."""

from __future__ import annotations

import asyncio
import itertools
import math
import sys
import time
from dataclasses import dataclass
from types import TracebackType
from typing import Any

_CHECK_SECONDS = 0.1


@dataclass(eq=False, slots=True)
class Clock:
    """Raises asyncio.TimeoutError from its `with` block once `timeout` has passed since `started_at`."""

    clocks: RequestClocks
    number: int
    timeout: float
    task: asyncio.Task[Any]
    started_at: float
    has_run_out: bool = False

    def __enter__(self) -> Clock:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        self.clocks.stop(self)
        if self.has_run_out and kind is asyncio.CancelledError:
            if sys.version_info >= (3, 11) and self.task.uncancel():
                return  # someone else has cancelled it too
            raise asyncio.TimeoutError


class RequestClocks:
    """A server takes requests in the order of their arrival, and says nothing when it begins one.

    So a request may still be waiting whenever an older one is answered, and its clock then starts again.
    """

    def __init__(self) -> None:
        self.waiting_share = 0.0
        """The share of the requests that are known to wait while the server works on others. They are the newest."""
        self._numbers = itertools.count()
        self._running: dict[int, Clock] = {}
        self._oldest_answered = math.inf
        self._is_check_due = False

    def start(self, timeout: float) -> Clock:
        task = asyncio.current_task()
        assert task
        clock = Clock(self, next(self._numbers), timeout, task, time.monotonic())
        self._running[clock.number] = clock
        self._check_later()
        return clock

    def note_answer(self, clock: Clock) -> None:
        self._oldest_answered = min(self._oldest_answered, clock.number)

    def stop(self, clock: Clock) -> None:
        del self._running[clock.number]

    def _check_later(self) -> None:
        if self._running and not self._is_check_due:
            self._is_check_due = True
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        now, begun = time.monotonic(), len(self._running) * (1 - self.waiting_share)
        for position, clock in enumerate(self._running.values()):
            if clock.number > self._oldest_answered or position >= begun:
                clock.started_at = now
            elif now - clock.started_at > clock.timeout and not clock.has_run_out:
                clock.has_run_out = True
                clock.task.cancel()
        self._oldest_answered, self._is_check_due = math.inf, False
        self._check_later()
