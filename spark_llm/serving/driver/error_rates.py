"""A lazy UDF's error rate. Sorting puts bad rows together, so only a whole stage can be judged."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from spark_llm.spark.query_plans import QueryFacts, StageFacts
from spark_llm.stats import ErrorRate
from spark_llm.transport.driver_link import TaskEnd

# Far more than there are tasks running at once.
_ENTRIES_KEPT = 100_000


@dataclass
class _Stage:
    """The reports of a stage's UDFs. A task's reports come in the same order every time."""

    facts: StageFacts
    is_cut_short: bool
    """Whether a limit may leave some partitions out. Those that did run then say nothing of the table."""
    columns: defaultdict[tuple[str, int], dict[tuple[int, int], TaskEnd]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    has_raised: bool = False

    def add(self, task: TaskEnd, order: int) -> list[tuple[str, int]]:
        """Returns the columns that are complete with this report, which is number `order` of its call in its task."""
        if self.facts.calls_each_udf_once:
            self.columns[column := (task.call, order)][task.partition, 0] = task
            return [column] if 0 < self.facts.partitions <= len(self.columns[column]) else []
        self.columns[task.use, 0][task.partition, order] = task
        is_complete = sum(map(len, self.columns.values())) >= sum(self.facts.udf_partitions)
        return list(self.columns) if is_complete else []

    def rate(self, column: tuple[str, int]) -> ErrorRate:
        """Leaves out an evaluation whose rows another has had: after a filter they may be just the failed ones."""
        tasks = list(self.columns[column].values())
        if not (self.facts.calls_each_udf_once and any(task.new_rows for task in tasks)):
            tasks = [task for task in tasks if task.new_rows or not task.repeated_rows]
        return sum((task.rate for task in tasks), ErrorRate())


class ErrorRates:
    def __init__(self, query: Callable[[int | None], QueryFacts], stage: Callable[[int], StageFacts]) -> None:
        self._query = query
        self._stage = stage
        self._stages: dict[tuple[int | None, int], _Stage] = {}
        self._reports: dict[tuple[str, int], int] = {}
        self._passed_in: dict[tuple[str, int | None], int | None] = {}
        """By call and DataFrame, the query in which its rows were judged and passed."""
        self._lock = threading.Lock()

    def of_stage(self, task: TaskEnd) -> ErrorRate:
        """Returns a rate that is too high once the stage's last task has reported it, and else an empty one."""
        query, facts = self._query(task.query), self._stage(task.stage)
        with self._lock:
            # When it is collected again, Spark may skip the stage that had all the rows, and run only the later one.
            if self._passed_in.get((task.call, query.identity), task.query) != task.query:
                task = replace(task, rate=ErrorRate(), new_rows=0)
            order = self._reports[task.call, task.attempt] = self._reports.get((task.call, task.attempt), 0) + 1
            is_cut_short = query.has_limit or facts.tasks < facts.partitions
            stage = self._stages.setdefault((task.query, facts.rdd), _Stage(facts, is_cut_short))
            for entries in (self._reports, self._stages, self._passed_in):
                _drop_oldest(entries)
            complete = stage.add(task, order)
            for column in complete:
                # A rate that is too high stays, so that Spark's retry of this task fails as well.
                if (rate := stage.rate(column)).is_too_high:
                    stage.has_raised = True
                    self._passed_in.pop((task.call, query.identity), None)
                    return rate
            for column in complete:
                for ended in stage.columns.pop(column).values():
                    if ended.new_rows and query.identity is not None:
                        self._passed_in[ended.call, query.identity] = task.query
            if not stage.columns:
                self._stages.pop((task.query, facts.rdd), None)
            return ErrorRate()

    def of_unfinished_stages(self) -> list[ErrorRate]:
        """Returns the error rates of the stages that nobody has judged.

        A stage's last report may never come, as when a union or a coalesce has someone else's UDF in it too.
        """
        with self._lock:
            stages, self._stages = self._stages.values(), {}
        unjudged = [stage for stage in stages if not (stage.is_cut_short or stage.has_raised)]
        return [stage.rate(column) for stage in unjudged for column in stage.columns]


def _drop_oldest(entries: dict[Any, Any]) -> None:
    if len(entries) > _ENTRIES_KEPT:
        del entries[next(iter(entries))]
