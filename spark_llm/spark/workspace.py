"""How a call runs its own queries, and where it keeps their results while it lasts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from pyspark import StorageLevel
from pyspark.sql import DataFrame, Row, SparkSession

from spark_llm.errors import ConfigError
from spark_llm.spark import executor_copies, session_settings, spark_internals
from spark_llm.spark.executors import read_settings
from spark_llm.spark.spark_internals import is_connect

SMALL_BYTES = 32 << 20
_TINY_BYTES = 2 << 20
_PARTITIONS = "spark.sql.shuffle.partitions"
_NOT_ADAPTIVE = {"spark.sql.adaptive.enabled": "false"}


def _no_place(frame: DataFrame) -> AbstractContextManager[DataFrame]:
    raise ConfigError(
        "This platform keeps no DataFrames, so the call needs a folder for its work. Pass checkpoint=, such as "
        "'/Volumes/catalog/schema/volume/run-1'."
    )


class Workspace:
    """Adaptive execution runs a job for each shuffle. That pays on a large table, and only slows a small one."""

    def __init__(self, spark: SparkSession, held: ExitStack) -> None:
        self.spark = spark
        self.cluster = read_settings(spark)
        self.elsewhere: Callable[[DataFrame], AbstractContextManager[DataFrame]] = _no_place
        """Where copies go on a platform that keeps none on its executors."""
        # A second copy of what was paid for outlasts the loss of an executor.
        self.paid_for = StorageLevel.DISK_ONLY if self.cluster.manager == "local" else StorageLevel.DISK_ONLY_2
        self.has_many_rounds = False
        self._held = held
        self._size = 0
        self._partitions: int | None = None
        held.enter_context(session_settings.tuned(spark, session_settings.for_planning(spark)))

    def fit_to(self, size: int, slots: int) -> None:
        """Chooses the settings for the call's own queries.

        `size` is the bytes that some of the call's queries will move. The largest counts.
        """
        size = self._size = max(size, self._size)
        self._partitions = None
        if size < SMALL_BYTES and not is_connect(self.spark):
            usual = str(self.spark.conf.get(_PARTITIONS))  # Databricks has "auto"
            self._partitions = min(slots, int(usual) if usual.isdigit() else 200)

    def expect_many_rounds(self) -> None:
        if is_connect(self.spark) and self.spark.version.startswith("3.") and self.elsewhere is _no_place:
            raise ConfigError(
                "On Spark Connect before Spark 4, this call needs a folder for its work. Pass checkpoint=."
            )
        self.has_many_rounds = True

    def keep(
        self, frame: DataFrame, level: StorageLevel = StorageLevel.DISK_ONLY, *, is_users_query: bool = False
    ) -> DataFrame:
        """Returns a copy that is made at its first use, and lasts until the call ends.

        The user's own query is planned under the user's own settings.
        """
        if is_users_query:
            return self._held.enter_context(executor_copies.kept(frame, level, self.elsewhere))
        return self._held.enter_context(self.kept(frame, level))

    @contextmanager
    def kept(self, frame: DataFrame, level: StorageLevel = StorageLevel.DISK_ONLY) -> Iterator[DataFrame]:
        """Yields a copy that lasts until the `with` block ends."""
        with ExitStack() as held:
            with self.planning():
                copy = held.enter_context(executor_copies.kept(frame, level, self.elsewhere))
            yield copy

    def keep_across_rounds(self, frame: DataFrame) -> DataFrame:
        """Returns a copy of what one round hands to the next.

        In a classic session, what a lost executor held is computed again. Under Connect the plan would grow with each
        round, so the copy has no lineage, and goes to the checkpoint or else to two executors.
        """
        frame = frame.coalesce(self._partitions) if self._partitions else frame  # each union adds partitions
        if not is_connect(self.spark):
            return self.keep(frame, self.paid_for)
        if self.elsewhere is not _no_place:
            return self._held.enter_context(self.elsewhere(frame))
        copy = executor_copies.detached_if_possible(frame, self.paid_for)
        return self._held.enter_context(_no_place(frame)) if copy is frame else copy

    def planned(self, frame: DataFrame) -> DataFrame:
        """Plans a frame for an action that follows, so that in a small call it takes one job."""
        if self._partitions is None:
            return frame
        with self.planning():
            planned: DataFrame = spark_internals.as_frame(frame, *spark_internals.planned_rows(frame))
        return planned

    def collect(self, frame: DataFrame) -> list[Row]:
        return self.planned(frame).collect()

    def count(self, frame: DataFrame) -> int:
        """Counts the rows of a kept frame."""
        return int(self.totals(frame, rows="count(*)").rows)

    def totals(self, frame: DataFrame, **aggregates: str) -> Row:
        """Aggregates over all of a kept frame, given in SQL."""
        query = frame.selectExpr(*(f"{expression} as {name}" for name, expression in aggregates.items()))
        if not is_connect(self.spark):
            with session_settings.tuned(self.spark, {**_NOT_ADAPTIVE, **self._for_its_size}):
                spark_internals.plan_now(query)
        return query.collect()[0]

    def planning(self) -> AbstractContextManager[None]:
        """Returns a context with the settings for our own queries.

        It lasts only while a plan is made, since other threads share the session.
        """
        settings = {**_NOT_ADAPTIVE, _PARTITIONS: str(self._partitions)} if self._partitions else {}
        return session_settings.tuned(self.spark, {**settings, **self._for_its_size})

    @property
    def _for_its_size(self) -> dict[str, str]:
        """The settings for a tiny call. Generating code for a whole stage takes longer than a few thousand rows do."""
        return {"spark.sql.codegen.wholeStage": "false"} if self._partitions and self._size < _TINY_BYTES else {}
