"""Times out the requests to one server, and leaves out the time that they spend in a queue that moves."""

from __future__ import annotations

import asyncio
import math
import sys
import time
from dataclasses import dataclass
from types import TracebackType
from typing import Any

_CHECK_SECONDS = 0.1
# Requests that are sent closer together than this may arrive in any order.
_SECONDS_OF_DISORDER = 0.25


@dataclass(eq=False, slots=True)
class Clock:
    """Raises asyncio.TimeoutError from its `with` block once `timeout` has passed since `started_at`."""

    clocks: RequestClocks
    timeout: float
    task: asyncio.Task[Any]
    sent_at: float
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
        self._running: dict[Clock, None] = {}
        """The oldest comes first."""
        self._oldest_answered = math.inf
        """When the oldest request was sent that has been answered since the last check."""
        self._is_check_due = False

    def start(self, timeout: float) -> Clock:
        task = asyncio.current_task()
        assert task
        now = time.monotonic()
        clock = Clock(self, timeout, task, sent_at=now, started_at=now)
        self._running[clock] = None
        self._check_later()
        return clock

    def note_answer(self, sent_at: float) -> None:
        """Takes note that a request which was sent at this time has been answered, for this process or another."""
        self._oldest_answered = min(self._oldest_answered, sent_at)

    def stop(self, clock: Clock) -> None:
        del self._running[clock]

    def _check_later(self) -> None:
        if self._running and not self._is_check_due:
            self._is_check_due = True
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        """Restarts the clocks of requests that may still be queued, and cancels requests that have run out of time."""
        now = time.monotonic()
        begun = len(self._running) * (1 - self.waiting_share)
        for position, clock in enumerate(self._running):
            if clock.sent_at > self._oldest_answered - _SECONDS_OF_DISORDER or position >= begun:
                clock.started_at = now
            elif now - clock.started_at > clock.timeout and not clock.has_run_out:
                clock.has_run_out = True
                clock.task.cancel()
        self._oldest_answered = math.inf
        self._is_check_due = False
        self._check_later()
