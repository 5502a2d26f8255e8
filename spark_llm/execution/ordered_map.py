"""Keeps rows in flight across batches and gives the results back in order."""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0
# Beyond the first width, one item is in flight for each of this many that were started.
_STARTED_FOR_A_PLACE = 4
_ITEMS_A_TURN = 512


@dataclass(frozen=True)
class Handler(Generic[Item, Result]):
    handle: Callable[[Item], Awaitable[Result]]
    width: Callable[[], int]
    """Returns the most items that may be in flight now."""
    first_width: int | None = None
    """For a reader who may stop early, and would have paid for what is in flight. It grows as the run goes on."""


@dataclass(frozen=True)
class Bounds:
    """While one slow row holds back its batch, later batches are read until these are reached."""

    held_items: int = 200_000
    held_bytes: int = 256 << 20
    active_bytes: int = 64 << 20


class _Batch:
    def __init__(self, items: list[Any], sizes: list[int], order: Sequence[int]) -> None:
        self.order = order  # in which the items are started
        self.slots = items  # each item gives way to its result
        self.sizes = sizes
        self.started = 0
        self.unfinished = len(items)
        self.given = 0
        self.is_done = [False] * len(items)

    def ready(self) -> int:
        """Returns where the results that are in order end."""
        try:
            return self.is_done.index(False, self.given)
        except ValueError:
            return len(self.slots)


class OrderedMap(Generic[Item, Result]):
    """Requests run on a thread of their own, so they go on while Spark reads input or takes output.

    Every counter has one writer: the caller's thread counts what comes in, the loop what goes on.
    """

    def __init__(
        self,
        open_handler: Callable[[], AbstractAsyncContextManager[Handler[Item, Result]]],
        item_size: Callable[[Item], int],
        result_size: Callable[[Result], int],
        bounds: Bounds = Bounds(),
    ) -> None:
        self._open_handler = open_handler
        self._item_size = item_size
        self._result_size = result_size
        self._bounds = bounds
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._error: BaseException | None = None
        self._handler: Handler[Item, Result] | None = None
        self._unstarted: deque[_Batch] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._read = self._read_bytes = self._given = self._given_bytes = 0
        self._started = self._started_bytes = self._finished_bytes = self._result_bytes = 0
        self._active = self._width = 0
        self._asked_for_more = self._is_fill_due = False

    def run(
        self,
        batches: Iterable[list[Item]],
        flush: Callable[[], None] | None = None,
        order: Callable[[list[Item]], Sequence[int]] = lambda items: range(len(items)),
    ) -> Generator[list[Result], None, None]:
        """Yields each batch's results, in order.

        With `flush`, a batch comes back in pieces, so that a reader who wants few results can end the run.
        `flush` is called before each wait. `order` gives the places of a batch's items, in the order of their start.
        """
        early = flush is not None
        pause, due = _FIRST_PAUSE, 0.0
        source = iter(batches)
        items = next(source, None)
        if items is None:
            return
        import uvloop  # here, since a Connect client on Windows has none

        loop = uvloop.new_event_loop()
        serving = loop.create_task(self._serve())
        thread = threading.Thread(target=_run_to_end, args=(loop, serving), daemon=True)
        thread.start()
        held: deque[_Batch] = deque()
        exhausted = False
        try:
            while held or not exhausted:
                self._asked_for_more = False
                if self._error:
                    raise self._error
                if items is not None:
                    held.append(_Batch(list(items), [self._item_size(item) for item in items], order(items)))
                    self._read += len(items)
                    self._read_bytes += sum(held[-1].sizes)
                    loop.call_soon_threadsafe(self._add, held[-1])
                    items = None
                elif held and (
                    not held[0].unfinished or (early and time.monotonic() > due and held[0].ready() > held[0].given)
                ):
                    batch, start = held[0], held[0].given
                    end = batch.given = batch.ready()
                    if end == len(batch.slots):
                        held.popleft()
                    self._given += end - start
                    self._given_bytes += sum(batch.sizes[start:end])
                    yield batch.slots[start:end]
                    pause = min(_LONGEST_PAUSE, 1.3 * pause)
                    due = time.monotonic() + pause
                elif not exhausted and (not held or self._wants_more()):
                    items = next(source, None)
                    exhausted = items is None
                else:
                    if flush:
                        flush()
                    with suppress(queue.Empty):
                        self._wake.get(timeout=pause if early else None)
        finally:
            loop.call_soon_threadsafe(serving.cancel)
            thread.join()
            loop.close()

    def _wants_more(self) -> bool:
        bounds = self._bounds
        held_bytes = self._read_bytes - self._finished_bytes + self._result_bytes - self._given_bytes
        return (
            self._handler is not None
            and self._read - self._started < self._width
            and self._read_bytes - self._started_bytes < bounds.active_bytes
            and self._read - self._given < bounds.held_items
            and held_bytes < bounds.held_bytes
        )

    async def _serve(self) -> None:
        try:
            async with self._open_handler() as handler:
                self._handler = handler
                try:
                    self._fill()
                    await asyncio.Event().wait()
                finally:
                    self._handler = None
                    for task in self._tasks:
                        task.cancel()
                    await asyncio.gather(*self._tasks, return_exceptions=True)
        except Exception as error:
            self._fail(error)

    def _add(self, batch: _Batch) -> None:
        if batch.slots:
            self._unstarted.append(batch)
        self._fill()

    def _fill(self) -> None:
        handler, self._is_fill_due = self._handler, False
        if handler is None or self._error:
            return
        self._width = handler.width()
        if handler.first_width:
            self._width = min(self._width, max(handler.first_width, self._started // _STARTED_FOR_A_PLACE))
        while self._active < self._width and (place := self._take()):
            self._tasks.add(task := asyncio.create_task(self._work(handler, place)))
            task.add_done_callback(self._tasks.discard)
        if not self._asked_for_more and self._wants_more():
            self._asked_for_more = True
            self._wake.put(None)

    def _take(self) -> tuple[_Batch, int] | None:
        is_full = self._active and self._started_bytes - self._finished_bytes >= self._bounds.active_bytes
        if is_full or not self._unstarted or self._error or self._handler is None:
            return None
        batch = self._unstarted[0]
        self._active += 1
        self._started += 1
        index = batch.order[batch.started]
        self._started_bytes += batch.sizes[index]
        batch.started += 1
        if batch.started == len(batch.slots):
            self._unstarted.popleft()
        return batch, index

    async def _work(self, handler: Handler[Item, Result], place: tuple[_Batch, int] | None) -> None:
        """Handles one item after another, since a task for each would cost as much as a short row does."""
        while place:
            batch, index = place
            try:
                result = await handler.handle(batch.slots[index])
            except Exception as error:
                self._fail(error)
                return
            self._active -= 1
            self._finished_bytes += batch.sizes[index]
            batch.slots[index], batch.sizes[index] = result, self._result_size(result)
            self._result_bytes += batch.sizes[index]
            batch.is_done[index] = True
            batch.unfinished -= 1
            if not batch.unfinished:
                self._wake.put(None)
            place = self._take() if self._active < self._width else None
            if not self._is_fill_due:
                self._is_fill_due = True
                asyncio.get_running_loop().call_soon(self._fill)
            if self._started % _ITEMS_A_TURN == 0:  # items that need no request would keep the loop to themselves
                await asyncio.sleep(0)

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._wake.put(None)


def _run_to_end(loop: asyncio.AbstractEventLoop, serving: asyncio.Task[None]) -> None:
    loop.run_until_complete(asyncio.wait([serving]))
    if strays := asyncio.all_tasks(loop):
        for task in strays:
            task.cancel()
        loop.run_until_complete(asyncio.wait(strays))
    loop.run_until_complete(loop.shutdown_asyncgens())
