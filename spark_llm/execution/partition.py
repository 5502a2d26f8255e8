"""What a task does with its partition, for every recipe: rows in, answers out, in order."""

from __future__ import annotations

import asyncio
import gc
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any, Protocol

from pyspark import TaskContext

from spark_llm.errors import leaving_task, without_quotation
from spark_llm.execution.ordered_map import Handler, OrderedMap
from spark_llm.requests.answer import Answer
from spark_llm.requests.frames import inputs
from spark_llm.serving.connectors import Connector
from spark_llm.transport.messages import Transport

_REPORT_DELAY = 0.25
# Beyond the one that fills the server, they hide delays and let rows travel in larger blocks.
WINDOWS_AHEAD = 4
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
UNANSWERED = Answer()
"""For a row that a task leaves when its call cannot go on."""


class AnswersRows(Protocol):
    width: int

    async def answer(self, rows: Sequence[Any]) -> list[Answer]: ...


class _Tally:
    """Gathers a task's counts, and sends them on a few times a second."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._unsent: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, answer: Answer) -> None:
        counts = self._unsent
        if not counts:
            asyncio.get_running_loop().call_later(_REPORT_DELAY, self.send)
        if not answer.is_cached:
            counts["prompt_tokens"] += answer.prompt_tokens or 0
            counts["completion_tokens"] += answer.completion_tokens or 0
        if answer.is_repeat:
            return
        counts["rows"] += 1
        if answer.is_skipped:
            counts["skipped"] += 1
        elif answer.is_cached:
            counts["reused_rows"] += 1
        if answer.finish_reason == "length":
            counts["cut_off"] += 1
        if answer.truncated:
            counts["truncated"] += 1
        for error in answer.failures if answer.error_kind or answer.extras else ():
            counts[f"error.{error['kind']}"] += 1
            self._examples.setdefault(error["kind"], without_quotation(error["message"]))

    def send(self) -> None:
        if self._unsent:
            self._transport.report(dict(self._unsent), dict(self._examples))
            self._unsent.clear()


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Makes garbage collections rare.

    At its defaults the garbage collector spends a third of a short row's time walking the rows in flight.
    """
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        if before[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # else another UDF of this task has raised it
            gc.set_threshold(*before)


def answer_batches(
    answering: Callable[[Transport], AnswersRows],
    connector: Connector,
    call: str,
    batches: Iterable[list[Any]],
    *,
    rows_per_request: int,
    flush: Callable[[], None] | None = None,
    may_stop_early: Callable[[], bool] = lambda: False,
    adapter_of: Callable[[Any], str] | None = None,
) -> Iterator[list[Answer]]:
    """Yields the answers in order. `may_stop_early` is asked after the first batch has been read.

    With `adapter_of`, a batch's rows are sent adapter by adapter, since vLLM runs only a few at a time.
    """
    input_ended: Future[None] = Future()

    @asynccontextmanager
    async def open_handler() -> AsyncIterator[Handler[list[Any], list[Answer]]]:
        async with connector.open(call) as transport:
            answerer, tally, active = answering(transport), _Tally(transport), 0

            async def handle(rows: list[Any]) -> list[Answer]:
                nonlocal active
                active += 1
                answers = await answerer.answer(rows)
                active -= 1
                for one in answers:
                    if one is not UNANSWERED:
                        tally.add(one)
                if not active:  # under a limit, Spark ends the worker as soon as it has its rows
                    tally.send()
                return answers

            def width() -> int:
                return WINDOWS_AHEAD * answerer.width + transport.room_elsewhere

            loop = asyncio.get_running_loop()
            input_ended.add_done_callback(lambda _: loop.call_soon_threadsafe(transport.end_of_input))
            try:
                yield Handler(handle, width, first_width=answerer.width if may_stop_early() else None)
            finally:
                tally.send()

    def groups() -> Iterator[list[list[Any]]]:
        with connector.awaiting_input():
            rows = next(source := iter(batches), None)
        while rows is not None:
            yield [rows[start : start + rows_per_request] for start in range(0, len(rows), rows_per_request)]
            rows = next(source, None)
        input_ended.set_result(None)

    def order(groups: list[list[Any]]) -> Sequence[int]:
        if adapter_of is None or may_stop_early():  # the first rows might then be sent last
            return range(len(groups))
        return sorted(range(len(groups)), key=lambda at: adapter_of(groups[at][0]))

    ordered = OrderedMap(open_handler, inputs.size_of, lambda answers: sum([answer.size for answer in answers]))
    with leaving_task(), _rare_collections(), closing(ordered.run(groups(), flush, order)) as results:
        for batch in results:
            yield [answer for answers in batch for answer in answers]


def query_of(context: TaskContext) -> int | None:
    """Returns the execution id of the task's query. An action on an RDD has none."""
    query = context.getLocalProperty("spark.sql.execution.id")
    return int(query) if query else None
