"""A call's verdict on its failed rows, in the light of what earlier calls with the checkpoint have accepted.

A call that raises accepts nothing, so its retry judges the same rows. A call that returns accepts its failures.
"""

from __future__ import annotations

from dataclasses import replace

from pyspark.sql import DataFrame

from spark_llm.checkpoint.executor_store import Store
from spark_llm.execution.outcome import Outcome
from spark_llm.execution.plan import Part
from spark_llm.requests.options import Options
from spark_llm.spark.workspace import Workspace

# Without max_error_rate, a call fails only if all its rows do.
_NEARLY_ALL = 0.999_999_999


class Verdicts:
    def __init__(self, workspace: Workspace, store: Store) -> None:
        self._workspace = workspace
        self._store = store
        self._calls: set[str] = set()
        self._unaccepted: list[tuple[Part, DataFrame]] = []

    def without_accepted(self, outcome: Outcome, rows: DataFrame, answer: str, part: Part, options: Options) -> Outcome:
        """Takes the failures that an earlier call accepted out of the rates. `rows` has the `details` in `answer`.

        One that was accepted under a looser max_error_rate still counts towards the rate of the whole table.
        """
        self._calls.update(outcome.calls)
        if not (outcome.of_the_table.errors and self._store.keeps_notes):
            return outcome
        limit = float(_NEARLY_ALL if outcome.of_the_table.limit is None else outcome.of_the_table.limit)
        failures = rows.selectExpr(
            f"'accepted ' || {answer}.origin.subject as subject",
            f"{answer}.origin.call is not null as is_open",
            f"{Outcome.failed(answer, options)} as failed",
        ).where("failed > 0")
        failures = self._workspace.keep(self._store.with_notes(part, failures, outcome.of_the_table.errors))
        holds = f"coalesce(note <= {limit!r}d, false)"
        found = self._workspace.totals(
            failures,
            accepted=f"sum(if({holds}, failed, 0))",
            open_rows="count_if(is_open and note is not null)",
            open_failed="sum(if(is_open and note is not null, failed, 0))",
        )
        if found.accepted < outcome.of_the_table.errors:
            notes = failures.where(f"not {holds}").selectExpr("subject", f"{limit!r}d as note").distinct()
            self._unaccepted.append((part, notes))
        table, open_rows, samples = outcome.of_the_table, outcome.of_open_rows, options.get("n") or 1
        open_rows = replace(
            open_rows, rows=open_rows.rows - samples * found.open_rows, errors=open_rows.errors - found.open_failed
        )
        return replace(
            outcome, of_the_table=replace(table, errors=table.errors - found.accepted), of_open_rows=open_rows
        )

    def accept(self) -> None:
        """Records that the call returns its rows."""
        for part, notes in self._unaccepted:
            self._store.add_notes(part, notes)
        self._store.settle(self._calls)
