"""Where a call's answers and its result are held: on the executors' disks, or in a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

from pyspark.sql import Column, DataFrame

from spark_llm.requests.frames.parts import Part, RowValues
from spark_llm.requests.recipe import Recipe
from spark_llm.spark import executor_copies
from spark_llm.spark.workspace import Workspace


class Store:
    """The executors' disks, which hold only this call's answers. CheckpointStore is the one that lasts."""

    interval: float | None = None
    """Seconds in which to commit about twice. None makes all requests one commit."""
    keeps_notes = False

    def __init__(self, workspace: Workspace, call: str) -> None:
        self._workspace = workspace
        self._call = call
        self._records: defaultdict[Part, list[DataFrame]] = defaultdict(list)

    def earlier_identity(self, recipe: Recipe) -> str | None:
        """Returns the model's identity with its adapters, if an earlier release began the recipe's task under that."""
        return None

    def earlier_keys(self, part: Part, values: RowValues) -> Column | None:
        """Returns an array of the keys under which older formats may hold a row's answer."""
        return None

    def has_answers(self, part: Part) -> bool:
        """Returns whether an earlier call has stored any for the part's task."""
        return False

    def lookup(self, part: Part, wanted: DataFrame, count: int) -> DataFrame | None:
        """Returns one record for each request of `wanted` that an earlier call has answered.

        There are at most `count`.
        """
        return None

    def explain(self, parts: Sequence[Part], requests: int) -> None:
        """Says why there are this many requests to send, if earlier answers might have been expected to serve."""

    def prepare(self, parts: Sequence[Part]) -> None:
        """Comes before requests are sent. Raises if their answers could not be held."""

    def holding(self, records: DataFrame) -> AbstractContextManager[DataFrame]:
        """Returns a copy of new records that lasts at least until they are committed."""
        workspace = self._workspace
        return nullcontext(
            workspace.keep_across_rounds(records)
            if workspace.has_many_rounds
            else workspace.keep(records, workspace.paid_for)
        )

    def commit(self, part: Part, records: DataFrame, count: int) -> None:
        self._records[part].append(records)

    def committed(self, part: Part) -> list[DataFrame]:
        """Returns the records that this call has committed."""
        return self._records[part]

    def secure(self, result: DataFrame) -> DataFrame:
        """Returns a copy that outlasts the call, and needs neither the input nor the servers."""
        with self._workspace.planning():
            return executor_copies.detached(result, self._workspace.paid_for)

    def open_calls(self) -> set[str]:
        """Returns this call, and those earlier ones whose answers no call has returned: they raised or were killed."""
        return {self._call}

    def settle(self, calls: Collection[str]) -> None:
        """Records that this call returns its own answers and those of these calls."""

    def with_notes(self, part: Part, rows: DataFrame, count: int) -> DataFrame:
        """Adds `note` to at most `count` rows: the least number that an earlier call has noted for their `subject`."""
        return rows.selectExpr("*", "double(null) as note")

    def add_notes(self, part: Part, notes: DataFrame) -> None:
        """Keeps the `note` of each `subject` for later calls. Notes are forgotten with the part's answers."""

    def close(self) -> None:
        """Comes after a call that has run to its end."""
