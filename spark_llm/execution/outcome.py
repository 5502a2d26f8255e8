"""What became of a call's rows, and whether the call may return them. The one place where that is judged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from spark_llm.checkpoint.executor_store import Store
from spark_llm.display import counted
from spark_llm.errors import ROW_ERROR_KINDS, InferenceError, without_quotation
from spark_llm.requests.frames.parts import Part
from spark_llm.requests.options import Options
from spark_llm.spark.workspace import Workspace
from spark_llm.stats import ErrorRate, row_failure

# Without max_error_rate, a call fails only if all its rows do.
_NEARLY_ALL = 0.999_999_999


@dataclass(frozen=True)
class Outcome:
    """Of one column. A row is skipped, guessed by a cascade's classifier, or asked; one that is asked may fail."""

    counts: Counter[str]
    """Under the names that `Stats` has."""
    failed_rows: int
    example: tuple[str, str] | None
    of_the_table: ErrorRate
    of_open_rows: ErrorRate
    """Of the rows that no earlier call has returned. Stored answers must not hide a night on which those fail."""
    calls: Sequence[str]
    """Those that got the open rows' answers."""

    @staticmethod
    def failed(answer: str, options: Options) -> str:
        """Returns SQL for how much of a row has failed: 0 or 1, or under `n` the number of its failed samples."""
        if samples := options.get("n"):
            return f"if({answer}.error is null, size({_errors(answer, options)}), {samples})"
        return f"int({answer}.error is not null)"

    @classmethod
    def aggregates(cls, answer: str, options: Options, *, has_guesses: bool = False) -> str:
        """Returns SQL for the aggregates over a column of `details` that `of` reads."""
        is_asked = f"{answer}.decided_by = 'model'" if has_guesses else f"{answer} is not null"
        is_open, failed = f"{answer}.origin.call is not null", cls.failed(answer, options)
        conditions = {
            "skipped": f"{answer} is null",
            "asked": is_asked,
            "open": is_open,
            "failed_rows": f"{answer}.error is not null",
            "reused_guesses": f"not ({is_asked}) and {answer}.reused",
            "ended_early": f"{answer}.finish_reason = 'length'",
            "truncated": f"{answer}.truncated",
        }
        measures = {name: f"count_if({condition})" for name, condition in conditions.items()}
        measures.update(rows="count(*)", failed=f"sum({failed})", failed_open=f"sum(if({is_open}, {failed}, 0))")
        measures.update(calls=f"collect_set({answer}.origin.call)", example=f"min({answer}.error)")
        for kind in ROW_ERROR_KINDS:
            measures[kind] = f"count_if({answer}.error.kind = '{kind}')"
            if "n" in options:
                measures[kind] = f"sum(size(filter({_errors(answer, options)}, one -> one.kind = '{kind}')))"
                measures["example"] = f"min(get({_errors(answer, options)}, 0))"
        return f"struct({', '.join(f'{measure} as {name}' for name, measure in measures.items())})"

    @classmethod
    def of(cls, found: Row, options: Options) -> Outcome:
        errors = {f"error.{kind}": found[kind] for kind in ROW_ERROR_KINDS if found[kind]}
        counts = Counter({**errors, "rows": found.rows, "skipped": found.skipped, "truncated": found.truncated})
        counts.update(cut_off=found.ended_early, classifier_rows=found.rows - found.skipped - found.asked)
        counts.update(reused_rows=found.reused_guesses)
        example, samples = found.example and (found.example.kind, found.example.message), options.get("n") or 1
        rate = ErrorRate(options.get("max_error_rate"), example=": ".join(example or ()), counts_samples=samples > 1)
        of_the_table = replace(rate, rows=samples * found.asked, errors=found.failed or 0)
        of_open_rows = replace(rate, rows=samples * found.open, errors=found.failed_open or 0)
        return cls(counts, found.failed_rows, example, of_the_table, of_open_rows, found.calls)

    def check(self, options: Options, *, needs_every_row: bool) -> None:
        """Raises InferenceError if the call may not return its rows.

        With `needs_every_row`, a failed row would not show in the result, so the user must have said what to do.
        """
        if self.example is None:
            return
        if options.get("on_error") == "raise":
            raise row_failure(*self.example)
        if needs_every_row and "on_error" not in options and "max_error_rate" not in options:
            kind, message = self.example
            raise InferenceError(
                f"{counted(self.failed_rows, 'row')} got no answer. One failed with {kind}: "
                f"{without_quotation(message)}\nThis error's `result` has what was decided, and its `failed` has those "
                "rows. To leave them out without an error, pass on_error='null' or max_error_rate=."
            )
        self.of_open_rows.check()
        self.of_the_table.check()


def _errors(answer: str, options: Options) -> str:
    """Returns SQL for an array of the errors of a row's samples, or else of its own. It is never null."""
    own = f"array_compact(array({answer}.error))"
    if "n" not in options:
        return own
    of_samples = f"array_compact({answer}.samples.error)"
    return f"if(size({of_samples}) > 0, {of_samples}, {own})"


@dataclass(frozen=True)
class Result:
    rows: DataFrame
    """The user's columns as c0, c1, ..., and the `details` of each new column as answer_0, answer_1, ..."""
    names: Sequence[str]
    """Of the user's columns."""
    columns: Mapping[str, Options]
    """The new ones."""
    outcomes: Sequence[Outcome]
    shown: DataFrame | None = None
    """What the call returns, where that is not `table()`."""
    needs_every_row: bool = field(default=False, kw_only=True)
    counts: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """The verb's own figures."""

    def table(self, where: Column | None = None, new: Mapping[str, Column] | None = None) -> DataFrame:
        """Returns the user's rows with the new columns: by default each one's value, or its details if they were asked
        for.
        """
        if new is None:
            new = {
                name: F.col(f"answer_{number}" if options.get("details") else f"answer_{number}.value")
                for number, (name, options) in enumerate(self.columns.items())
            }
        rows = self.rows if where is None else self.rows.where(where)
        return rows.select(*(f"c{at}" for at in range(len(self.names))), *new.values()).toDF(*self.names, *new)

    def error(self) -> InferenceError | None:
        """Returns the error that the call must raise because of its failed rows, if there is one."""
        try:
            for options, outcome in zip(self.columns.values(), self.outcomes, strict=True):
                outcome.check(options, needs_every_row=self.needs_every_row)
        except InferenceError as error:
            return error
        return None

    def judged(self) -> DataFrame:
        """Returns what the call returns. If too many rows have failed, the InferenceError carries it."""
        shown = self.table() if self.shown is None else self.shown
        if (error := self.error()) is None:
            return shown
        error.result, error.failed = shown, self.failed()
        raise error

    def failed(self) -> DataFrame:
        """Returns the user's rows that have failed, with the first error of each."""
        errors = [_errors(f"answer_{number}", options) for number, options in enumerate(self.columns.values())]
        first_error = F.expr(f"get(concat({', '.join(errors)}), 0)")
        failed = self.table(first_error.isNotNull(), {_name_for_errors(self.names): first_error})
        has_errors = any(outcome.example for outcome in self.outcomes)
        # An empty frame of its own lets go of the result, which the executors hold for as long as any frame reads it.
        return failed if has_errors else failed.sparkSession.createDataFrame([], failed.schema)


def no_failed_rows(df: DataFrame) -> DataFrame:
    """Returns what `Result.failed` does, for a call that has ended before it had a result."""
    error = F.expr("cast(null as struct<kind: string, message: string>)").alias(_name_for_errors(df.columns))
    return df.sparkSession.createDataFrame([], df.select("*", error).schema)


def _name_for_errors(taken: Sequence[str]) -> str:
    name = "error"
    while name in map(str.lower, taken):
        name = f"_{name}"
    return name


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
