"""A lazy UDF's error rate. Sorting puts bad rows together, so only a whole stage can be judged."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from spark_llm.cluster.query_plans import QueryFacts, StageFacts
from spark_llm.stats import ErrorRate
from spark_llm.transport.driver_link import TaskEnd

# Far more than there are tasks running at once.
_ENTRIES_KEPT = 100_000


@dataclass
class _Evaluation:
    """One UDF's run over the partitions of a stage."""

    is_cut_short: bool
    """Whether a limit may leave some partitions out. Those that did run then say nothing of the table."""
    tasks: dict[int, TaskEnd] = field(default_factory=dict)

    @property
    def rate(self) -> ErrorRate:
        """Empty where another evaluation has had all of its rows: after a filter they may be just the failed ones."""
        tasks = self.tasks.values()
        if any(task.repeated_rows for task in tasks) and not any(task.new_rows for task in tasks):
            return ErrorRate()
        return sum((task.rate for task in tasks), ErrorRate())


class ErrorRates:
    def __init__(self, query: Callable[[int | None], QueryFacts], stage: Callable[[int], StageFacts]) -> None:
        self._query = query
        self._stage = stage
        self._evaluations: dict[tuple[str, int | None, int, int], _Evaluation] = {}
        self._too_high: set[tuple[str, int | None, int, int]] = set()
        self._reports: dict[tuple[str, int], int] = {}
        self._passed_in: dict[tuple[str, int | None], int | None] = {}
        """By call and DataFrame, the first query in which its rows were judged and passed."""
        self._lock = threading.Lock()

    def of_stage(self, task: TaskEnd) -> ErrorRate:
        """Empty until the stage's last task has ended."""
        query, stage = self._query(task.query), self._stage(task.stage)
        with self._lock:
            # When it is collected again, Spark may skip the stage that had all the rows, and run only the later one.
            if self._passed_in.get((task.call, query.identity), task.query) != task.query:
                return ErrorRate()
            # A UDF that fills two columns reports twice from each task, in the same order every time.
            column = self._reports[task.call, task.attempt] = self._reports.get((task.call, task.attempt), 0) + 1
            key = task.call, task.query, stage.rdd, column
            is_cut_short = query.has_limit or stage.tasks < stage.partitions
            evaluation = self._evaluations.setdefault(key, _Evaluation(is_cut_short))
            evaluation.tasks[task.partition] = task
            for entries in (self._reports, self._evaluations, self._passed_in):
                _drop_oldest(entries)
            if not 0 < stage.partitions <= len(evaluation.tasks):
                return ErrorRate()
            # A rate that is too high stays, so that Spark's retry of this task fails as well.
            if (rate := evaluation.rate).is_too_high:
                self._too_high.add(key)
                self._passed_in.pop((task.call, query.identity), None)
                return rate
            del self._evaluations[key]
            if (
                query.may_repeat
                and query.identity is not None
                and any(one.new_rows for one in evaluation.tasks.values())
            ):
                self._passed_in[task.call, query.identity] = task.query
            return rate

    def of_unfinished_stages(self) -> list[ErrorRate]:
        """A stage may never have a last task, as when a union runs the UDF in only some of its partitions."""
        with self._lock:
            evaluations, self._evaluations = self._evaluations, {}
            judged, self._too_high = self._too_high, set()
        return [one.rate for key, one in evaluations.items() if key not in judged and not one.is_cut_short]


def _drop_oldest(entries: dict[Any, Any]) -> None:
    if len(entries) > _ENTRIES_KEPT:
        del entries[next(iter(entries))]
