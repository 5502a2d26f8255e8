"""What a running query's plan and stages say about its UDFs. All of it lies below PySpark's public API."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_RUNS_A_PANDAS_UDF = "ArrowEvalPython"


@dataclass(frozen=True)
class QueryFacts:
    identity: int | None = None
    """Equal when one DataFrame is collected twice. Spark then skips the stages whose output it still has."""
    may_repeat: bool = True
    """Whether a UDF may get the same rows twice."""
    has_limit: bool = False


@dataclass(frozen=True)
class StageFacts:
    job: int
    rdd: int
    """`show` and `take` compute one RDD in several stages, each on some of its partitions."""
    partitions: int
    tasks: int
    first_udf: int
    """The RDD of the first pandas UDF in it."""
    udf_partitions: tuple[int, ...] = ()
    """For each pandas UDF in it, how often it is called. Under a coalesce or a union that is not once a task."""

    @property
    def calls_each_udf_once(self) -> bool:
        return all(count == self.partitions for count in self.udf_partitions)


def query_facts(spark: Any, query: int) -> QueryFacts:
    """Reads the plan of the query with this execution id. One that has ended, or cannot be read, may repeat."""
    with suppress(Exception):
        execution = _execution(spark, query)
        uses: Counter[object] = Counter()
        is_sampled = False
        has_limit = False
        for node, name, is_below_a_sort in _physical_nodes(execution.sparkPlan()):
            has_limit |= name.endswith("Limit")
            if name == _RUNS_A_PANDAS_UDF:
                is_sampled |= is_below_a_sort
                # Spark copies a UDF into a filter under the same id. SQL's users write the same call twice.
                for udf in _each(node.udfs()):
                    uses.update([udf.resultId().id(), re.sub(r"#\d+", "", udf.toString())])
        may_repeat = is_sampled or not uses or max(uses.values()) > 1
        return QueryFacts(execution.id(), may_repeat, has_limit)
    return QueryFacts()


def stage_facts(spark: Any, stage: int) -> StageFacts | None:
    """Reads a stage from the scheduler. Returns None once its jobs have ended, or where that cannot be read."""
    with suppress(Exception):
        found = _scheduled(spark, stage).get()
        of_udfs = [
            info
            for info in _each(found.latestInfo().rddInfos())
            if info.scope().isDefined() and info.scope().get().name() == _RUNS_A_PANDAS_UDF
        ]
        # One step of the plan makes two RDDs, which share its scope.
        udfs = {info.scope().get().id(): info.numPartitions() for info in of_udfs}
        rdd = found.rdd().id()
        tasks = found.latestInfo().numTasks()
        first = min((info.id() for info in of_udfs), default=rdd)
        return StageFacts(found.firstJobId(), rdd, found.numPartitions(), tasks, first, tuple(udfs.values()))
    return None


def is_running(spark: Any, query: int | None, stage: int) -> bool:
    """Returns whether the query, or the job of one of its stages, still runs."""
    with suppress(Exception):
        return (query is not None and _execution(spark, query) is not None) or _scheduled(spark, stage).isDefined()
    return False


def columns_beside(spark: Any, query: int, function: str) -> list[str]:
    """Returns the columns that the function of this name could have read where the query calls it."""
    columns: list[str] = []
    with suppress(Exception):
        nodes = [_execution(spark, query).analyzed()]
        for node in nodes:
            children = _each(node.children())
            nodes += [*children, *_each(node.innerChildren())]
            if f"{function}(" in node.expressions().mkString(" "):
                columns += [name for child in children for name in child.schema().fieldNames()]
    return columns


def _execution(spark: Any, query: int) -> Any:
    return spark._jvm.org.apache.spark.sql.execution.SQLExecution.getQueryExecution(query)


def _scheduled(spark: Any, stage: int) -> Any:
    return spark.sparkContext._jsc.sc().dagScheduler().stageIdToStage().get(stage)


def _physical_nodes(root: Any) -> Iterator[tuple[Any, str, bool]]:
    """Yields each node, also of subqueries and caches, with its name and whether a sort samples its rows."""
    waiting = [(root, False)]
    while waiting:
        node, is_below_a_sort = waiting.pop()
        name = node.nodeName()
        yield node, name, is_below_a_sort
        if name == "Sort":
            is_below_a_sort |= getattr(node, "global")()
        elif name == "Exchange":
            is_below_a_sort |= "Range" in node.outputPartitioning().getClass().getName()
        if name == "AdaptiveSparkPlan":
            below = [node.inputPlan()]
        else:
            below = [*_each(node.children()), *_each(node.innerChildren())]
        waiting += [(child, is_below_a_sort) for child in below]


def _each(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]
