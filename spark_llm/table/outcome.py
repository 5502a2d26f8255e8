"""What became of a call's rows, and whether the call may return them. The one place where that is judged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from spark_llm.display import counted
from spark_llm.errors import ROW_ERROR_KINDS, InferenceError, without_quotation
from spark_llm.rows.options import Options
from spark_llm.stats import ErrorRate, row_failure


@dataclass(frozen=True)
class Outcome:
    """Of one column. A row is skipped, guessed by a cascade's classifier, or asked; one that is asked may fail."""

    counts: Counter[str]
    """Under the names that `Stats` has."""
    asked: ErrorRate
    asked_now: ErrorRate
    """Without the rows that a checkpoint answered."""
    example: tuple[str, str] | None

    @staticmethod
    def aggregates(answer: str, has_guesses: bool) -> str:
        """In SQL, over a column of `details`."""
        is_asked = f"{answer}.decided_by = 'model'" if has_guesses else f"{answer} is not null"
        conditions = {
            "skipped": f"{answer} is null",
            "asked": is_asked,
            "asked_now": f"{is_asked} and not {answer}.reused",
            "failed_now": f"{answer}.error is not null and not {answer}.reused",
            "ended_early": f"{answer}.finish_reason = 'length'",
            "truncated": f"{answer}.truncated",
            **{kind: f"{answer}.error.kind = '{kind}'" for kind in ROW_ERROR_KINDS},
        }
        counts = ", ".join(f"count_if({condition}) as {name}" for name, condition in conditions.items())
        return f"struct(count(*) as rows, {counts}, min({answer}.error) as example)"

    @classmethod
    def of(cls, found: Row, options: Options) -> Outcome:
        errors = {f"error.{kind}": found[kind] for kind in ROW_ERROR_KINDS if found[kind]}
        counts = Counter({**errors, "rows": found.rows, "skipped": found.skipped, "truncated": found.truncated})
        counts.update(cut_off=found.ended_early, classifier_rows=found.rows - found.skipped - found.asked)
        example = found.example and (found.example.kind, found.example.message)
        asked = ErrorRate(options.get("max_error_rate"), found.asked, sum(errors.values()), ": ".join(example or ()))
        return cls(counts, asked, replace(asked, rows=found.asked_now, errors=found.failed_now), example)

    def check(self, options: Options, *, needs_every_row: bool) -> None:
        """With `needs_every_row`, a failed row would not show in the result, so the user must have said what to do."""
        if self.example is None:
            return
        if options.get("on_error") == "raise":
            raise row_failure(*self.example)
        if needs_every_row and "on_error" not in options and "max_error_rate" not in options:
            kind, message = self.example
            raise InferenceError(
                f"{counted(self.asked.errors, 'row')} got no answer. One failed with {kind}: "
                f"{without_quotation(message)}\nThis error's `result` has what was decided, and its `failed` has those "
                "rows. To leave them out without an error, pass on_error='null' or max_error_rate=."
            )
        # Stored answers must not hide a night on which every row failed, nor a second try a table that was too bad.
        self.asked_now.check()
        self.asked.check()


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

    def table(self, where: Column | None = None, new: Mapping[str, Column] | None = None) -> DataFrame:
        """The user's rows with the new columns: by default each one's value, or its details if they were asked for."""
        if new is None:
            new = {
                name: F.col(f"answer_{number}" if options.get("details") else f"answer_{number}.value")
                for number, (name, options) in enumerate(self.columns.items())
            }
        rows = self.rows if where is None else self.rows.where(where)
        return rows.select(*(f"c{at}" for at in range(len(self.names))), *new.values()).toDF(*self.names, *new)

    def judged(self) -> DataFrame:
        """What the call returns. If too many rows have failed, the InferenceError carries it."""
        shown = self.table() if self.shown is None else self.shown
        try:
            for options, outcome in zip(self.columns.values(), self.outcomes, strict=True):
                outcome.check(options, needs_every_row=self.needs_every_row)
        except InferenceError as error:
            first_error = F.coalesce(*(f"answer_{number}.error" for number in range(len(self.columns))))
            name = "error"
            while name in map(str.lower, self.names):
                name = f"_{name}"
            error.result, error.failed = shown, self.table(first_error.isNotNull(), {name: first_error})
            raise
        return shown
