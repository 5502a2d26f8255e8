"""Sends requests and commits their answers.

Python workers cannot use Hadoop's connectors, so only a Spark job can commit. With a checkpoint, each commit takes
the next slice of every partition. The following one is already queued, so a task's slot is refilled as it ends.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyspark.sql import DataFrame

from spark_llm.checkpoint.executor_store import Store
from spark_llm.errors import ERRORS_BY_NAME, SparkLLMError
from spark_llm.execution import plan
from spark_llm.execution.records import FAILURE, to_records
from spark_llm.requests.conditions import Conditions
from spark_llm.requests.frames import columns
from spark_llm.requests.frames.parts import Part
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.driver.backends import Capacity, Deployment
from spark_llm.serving.driver.monitor import Monitor
from spark_llm.spark import session_settings
from spark_llm.spark.jobs import Background
from spark_llm.spark.workspace import Workspace
from spark_llm.stats import CALL_FAILED

# One commit is being answered and one waits. With the one being written, a kill loses under two intervals of work.
_BEING_ANSWERED = 2
_SHARE_OF_INTERVAL = 0.5
_GROWTH = 4
# A commit ends with its slowest request, so it must be large enough to keep its servers full until then.
_WINDOWS_AMONG_OTHERS = 2
_WINDOWS_ALONE = 4
_MOST_FOR_UNEVEN_ANSWERS = 8
_SECONDS_TO_HAND_IN = 20
_POSITION = f"monotonically_increasing_id() & {(1 << 33) - 1} as position"


@dataclass
class Sent:
    """What a call has sent so far."""

    requests: int = 0
    cached: int = 0
    """Those that an executor's cache answered. Their tokens are left out."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    squared_completion_tokens: float = 0.0

    @property
    def unevenness(self) -> float:
        """How unequal the answers' lengths are. It is 1 where all are equally long."""
        if not self.completion_tokens:
            return 1.0
        return max(1.0, self.squared_completion_tokens * (self.requests - self.cached) / self.completion_tokens**2)


def commit_size(capacity: Capacity, interval: float, speed: float | None, last: int, unevenness: float) -> int:
    """Returns the number of requests in the next commit. `speed` is in requests a second.

    Commits become rarer than the interval where a server would otherwise not be full.
    """
    windows = _WINDOWS_AMONG_OTHERS if capacity.slots > capacity.servers else _WINDOWS_ALONE
    least = capacity.servers * capacity.window * windows * min(_MOST_FOR_UNEVEN_ANSWERS, round(unevenness**2))
    if speed is None:  # what a GPU would do in a fraction of the interval
        return max(least, round(capacity.servers * capacity.sequences * min(8, interval / 20)))
    return max(least, min(_GROWTH * last, round(speed * interval * _SHARE_OF_INTERVAL)))


@dataclass
class _Commit:
    size: int
    is_answered: threading.Event = field(default_factory=threading.Event)
    failure: SparkLLMError | None = None


class Sending:
    def __init__(self, workspace: Workspace, store: Store, deployment: Deployment, monitor: Monitor, call: str) -> None:
        self.sent = Sent()
        self._workspace = workspace
        self._store = store
        self._deployment = deployment
        self._monitor = monitor
        self._call = call
        self._adding = threading.Lock()

    def send(self, requests: DataFrame, load: plan.Load, parts: Sequence[Part], *, may_use_cache: bool) -> None:
        """Sends the requests, and commits their answers.

        Where it fails with a checkpoint, it first commits the answers that have come.
        """
        recipes = [part.recipe if may_use_cache else part.recipe.without_cache() for part in parts]
        capacity, interval = self._deployment.capacity, self._store.interval
        tasks = plan.task_count(load, capacity)
        if interval:  # each commit is a round of tasks of its own
            tasks = min(tasks, capacity.slots)
        settings = session_settings.for_requests(load.mean_bytes * load.skew, tasks)
        commits: dict[Future[Any], _Commit] = {}
        with (
            session_settings.tuned(self._workspace.spark, settings),
            self._monitor.progress.towards(load.requests, self._call),
            Background(self._workspace.spark, "answer the rows") as jobs,
        ):
            try:
                ordered = plan.in_prefix_order(requests, tasks, parts if self._deployment.info.adapters else ())
                self._run_commits(ordered, load, tasks, partial(self._commit, parts, recipes), jobs, commits)
            except BaseException:
                self._monitor.heartbeats.end_call(self._call)
                if interval and self._deployment.connector.link:
                    wait(commits, _SECONDS_TO_HAND_IN)
                raise
        # The tasks that the driver has ended report the base class.
        if failures := [commit.failure for commit in commits.values() if commit.failure]:
            raise min(failures, key=lambda failure: type(failure) is SparkLLMError)

    def _run_commits(
        self,
        ordered: DataFrame,
        load: plan.Load,
        tasks: int,
        run_commit: Callable[[DataFrame, _Commit], None],
        jobs: Background,
        commits: dict[Future[Any], _Commit],
    ) -> None:
        capacity, interval = self._deployment.capacity, self._store.interval or math.inf
        size = commit_size(capacity, interval, None, 0, self.sent.unevenness)
        is_one_commit = self._store.interval is None or load.requests < 1.25 * size
        length = 1
        if not is_one_commit:
            ordered = self._workspace.keep(ordered.selectExpr("*", _POSITION))
            length = self._workspace.totals(ordered, last="max(position)").last + 1
        open_ones: dict[Future[Any], _Commit] = {}
        marks = deque([(time.monotonic(), 0)], maxlen=_BEING_ANSWERED + 3)
        start = answered = 0
        has_failed = False
        while open_ones or (start < length and not has_failed):
            unanswered = [commit for commit in open_ones.values() if not commit.is_answered.is_set()]
            done = start * tasks - sum(commit.size for commit in unanswered)
            if start < length and done > answered:
                marks.append((time.monotonic(), answered := done))
                speed = (answered - marks[0][1]) / (marks[-1][0] - marks[0][0])
                size = commit_size(capacity, interval, speed, size, self.sent.unevenness)
            if start < length and not has_failed and len(unanswered) < _BEING_ANSWERED:
                step = math.ceil(size / tasks)
                end = length if length - start < 1.25 * step else start + step
                some = ordered if is_one_commit else ordered.where(f"position >= {start} and position < {end}")
                commit, start = _Commit((end - start) * tasks), end
                future = jobs.submit(partial(run_commit, some.drop("position"), commit))
                open_ones[future] = commits[future] = commit
            for future in wait(open_ones, 0.1).done:  # the wait also has Spark queue the commits in order
                future.result()
                del open_ones[future]
            is_heard_to_fail = CALL_FAILED in self._monitor.counts.by_call.get(self._call, {})
            if not has_failed and (is_heard_to_fail or any(commit.failure for commit in commits.values())):
                has_failed = True
                self._monitor.heartbeats.end_call(self._call)
        if has_failed and not any(commit.failure for commit in commits.values()):
            raise SparkLLMError("A task failed, and its executor was lost before it said why. Make the call again.")

    def _commit(self, parts: Sequence[Part], recipes: Sequence[Recipe], requests: DataFrame, commit: _Commit) -> None:
        deployment, return_partial_on_error = self._deployment, self._store.interval is not None
        with_conditions = [(recipe, Conditions(recipe, deployment.info)) for recipe in recipes]
        answer = partial(to_records, with_conditions, deployment.connector, self._call, return_partial_on_error)
        with self._store.holding(requests.mapInPandas(answer, f"part int, {columns.ddl(columns.RECORD)}")) as records:
            found = self._workspace.totals(
                records,
                by_part=f"array({', '.join(f'count_if(part = {part.number})' for part in parts)})",
                cached="count_if(is_cached)",
                prompt="sum(if(is_cached, 0, prompt_tokens))",
                completion="sum(if(is_cached, 0, completion_tokens))",
                squares="sum(if(is_cached, 0, pow(completion_tokens, 2)))",
                failures=f"collect_set(if(part = {FAILURE}, array(error_kind, error_message), null))",
            )
            with self._adding:
                self.sent.requests += sum(found.by_part)
                self.sent.cached += found.cached
                self.sent.prompt_tokens += found.prompt or 0
                self.sent.completion_tokens += found.completion or 0
                self.sent.squared_completion_tokens += found.squares or 0
            if found.failures:
                kind, message = min(found.failures, key=lambda failure: failure[0] == SparkLLMError.__name__)
                commit.failure = ERRORS_BY_NAME[kind](message)
            commit.is_answered.set()
            for part, count in zip(parts, found.by_part, strict=True):
                if count:
                    self._store.commit(part, records.where(f"part = {part.number}").drop("part"), count)
