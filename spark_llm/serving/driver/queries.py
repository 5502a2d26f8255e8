"""The running queries that have a lazy UDF, and which executors hold each one's answers. No answer comes here."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from spark_llm.spark import query_plans, spark_internals
from spark_llm.spark.executors import stage_size
from spark_llm.spark.query_plans import QueryFacts, StageFacts
from spark_llm.transport.driver_link import EvaluationPlan, EvaluationStart, Peer, StoreOffer

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Each task talks to all of a query's stores.
_MOST_STORES = 16
_SECONDS_TO_GATHER = 1.5
# An iterator over a DataFrame has no running query between its jobs.
_SECONDS_BETWEEN_JOBS = 30
_FACTS_KEPT = 1024


@dataclass
class _Query:
    id: int | None
    stage: int
    wanted_stores: int
    linger: float
    """Seconds for which it is kept after it was last seen to run."""
    stores: list[Peer] = field(default_factory=list)
    has_its_stores: threading.Event = field(default_factory=threading.Event)
    seen_at: float = field(default_factory=time.monotonic)


class Queries:
    def __init__(self, spark: SparkSession | None) -> None:
        self._spark = spark
        self._by_scope: dict[str, _Query] = {}
        self._lock = threading.Lock()
        self.facts_of_query = lru_cache(_FACTS_KEPT)(self._read_query)
        self.facts_of_stage = lru_cache(_FACTS_KEPT)(self._read_stage)
        self._columns_beside = lru_cache(_FACTS_KEPT)(self._read_columns)

    def start(self, message: EvaluationStart) -> EvaluationPlan:
        facts, stage = self.facts_of_query(message.query), self.facts_of_stage(message.stage)
        # An action on an RDD has no query.
        scope = f"job {stage.job}" if message.query is None else f"query {message.query}"
        stores: list[Peer] = []
        if facts.may_repeat:
            with self._lock:
                if scope not in self._by_scope:
                    linger = _SECONDS_BETWEEN_JOBS if facts.identity is None else 0
                    wanted = min(self._executors(), stage.tasks, _MOST_STORES)
                    self._by_scope[scope] = _Query(message.query, message.stage, wanted, linger)
                query = self._by_scope[scope]
                query.stage, query.seen_at = message.stage, time.monotonic()
                stores = query.stores if query.has_its_stores.is_set() else []
        beside = self._columns_beside(message.query, message.function) if message.names else ()
        column = next((name for name in message.names if name.lower() in beside), None)
        is_alone = len(stage.udf_partitions) == 1
        may_stop_early = facts.has_limit or facts.identity is None
        return EvaluationPlan(
            scope, facts.may_repeat, stores, stage.rdd, stage.first_udf, column, is_alone, may_stop_early
        )

    def gather_stores(self, offer: StoreOffer) -> list[Peer]:
        """Waits briefly for the other executors' offers. A key's store follows from the list, so it never changes."""
        with self._lock:
            if (query := self._by_scope.get(offer.scope)) is None:
                return []
            if not query.has_its_stores.is_set() and offer.store not in query.stores:
                query.stores.append(offer.store)
            if len(query.stores) >= query.wanted_stores:
                query.has_its_stores.set()
        query.has_its_stores.wait(_SECONDS_TO_GATHER)
        with self._lock:
            query.has_its_stores.set()
        return query.stores

    def still_needed(self, scopes: list[str]) -> list[str]:
        """Returns those of the scopes whose query may still run, and forgets the others."""
        with self._lock:
            for scope in scopes:
                if query := self._by_scope.get(scope):
                    if query_plans.is_running(self._spark, query.id, query.stage):
                        query.seen_at = time.monotonic()
                    elif time.monotonic() - query.seen_at > query.linger:
                        del self._by_scope[scope]
            return [scope for scope in scopes if scope in self._by_scope]

    def _read_query(self, query: int | None) -> QueryFacts:
        return QueryFacts() if query is None else query_plans.query_facts(self._spark, query)

    def _read_stage(self, stage: int) -> StageFacts:
        if facts := query_plans.stage_facts(self._spark, stage):
            return facts
        tasks = stage_size(self._spark, stage) or 0
        return StageFacts(job=stage, rdd=stage, partitions=tasks, tasks=tasks, first_udf=stage)

    def _read_columns(self, query: int | None, function: str) -> set[str]:
        return set() if query is None else set(map(str.lower, query_plans.columns_beside(self._spark, query, function)))

    def _executors(self) -> int:
        return len(spark_internals.executor_cores(self._spark).keys() - {"driver"})
