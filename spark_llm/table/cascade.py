"""The steps of a cascade over a table: draw rows at random, ask the model, train, and guess at the rest.

Every row has a place between 0 and 1, from a hash, so a resumed call draws the same rows. Training takes rows from
the top and testing from the bottom. A prompt that is asked is asked for all of its rows at once.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame, Window, types
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm.cascade import classifier, sample_sizes
from spark_llm.errors import ConfigError, first_line
from spark_llm.rows.text_recipe import TextRecipe
from spark_llm.stats import ErrorRate
from spark_llm.table import inputs, plan
from spark_llm.table.columns import column_type
from spark_llm.table.runner import Runner

# The table's own columns stay beside these, since options and templates name them.
ANSWER, PLACE, GUESS, MARGIN = (f"_spark_llm_{name}" for name in ("answer", "place", "guess", "margin"))
_INPUT, _LOWEST, _HIGHEST = (f"_spark_llm_{name}" for name in ("input", "lowest", "highest"))
_LONGEST_TEXT = 4000


def every_row_answered(runner: Runner, df: DataFrame, recipe: TextRecipe) -> DataFrame:
    detailed = dataclasses.replace(recipe, options={**recipe.options, "details": True})
    return _decided_by("model", runner.answer(df, {ANSWER: detailed}))


def _decided_by(who: str, answered: DataFrame) -> DataFrame:
    return answered.withColumn(ANSWER, F.col(ANSWER).withField("decided_by", F.lit(who)))


class Cascade:
    def __init__(self, runner: Runner, df: DataFrame, recipe: TextRecipe, features: Column | str | None) -> None:
        self.labels = list(recipe.options.get("choices") or ())
        self.trained_on = self.tested_on = 0.0
        """Shares of the rows."""
        self._runner = runner
        self._limit = recipe.options.get("max_error_rate")
        self._recipe = dataclasses.replace(recipe, options={**recipe.options, "details": True, "max_error_rate": 1})
        self._rows = runner.keep(_placed(df, recipe, features))
        self._answered: list[DataFrame] = []
        self._classifier: classifier.Classifier | None = None
        self.rows: int = self._rows.where(F.col(PLACE).isNotNull()).count()
        """Those that have a prompt."""

    @property
    def truth(self) -> Column:
        """The number of the model's label. Null where it failed."""
        return F.call_function("array_position", F.array(*map(F.lit, self.labels)), F.col(ANSWER)["value"]) - 1

    def train(self, judge: classifier.Judge, enough: Callable[[classifier.Array], bool] | None = None) -> None:
        """Doubles the sample while that pays. For a label that is rare, `enough` says when there are examples."""
        size = sample_sizes.first_training_rows(self.rows)
        while True:
            self._ask(size / self.rows, self.tested_on)
            sample = plan.union(self._answered).where(F.col(PLACE) >= 1 - self.trained_on)
            found = sorted(
                sample.select(PLACE, _INPUT, self.truth.alias("truth")).dropna().collect(), key=lambda row: row[0]
            )
            values, labels = _readable([row[1] for row in found], [row[2] for row in found])
            self._classifier, share = classifier.trained(values, labels, judge, is_balanced=enough is not None)
            if not sample_sizes.doubling_pays(size, self.rows, share if enough is None or enough(labels) else 1):
                return
            size *= 2

    def test(self, rows: float) -> DataFrame:
        """About this many of the other rows, with the model's answers and the classifier's guesses."""
        self._ask(self.trained_on, min(rows / self.rows, 1 - self.trained_on))
        return self._runner.keep(self._guessed(plan.union(self._answered).where(F.col(PLACE) < self.tested_on)))

    def finish(self, is_sure: Column | None, guess: Column | None = None) -> tuple[DataFrame, int]:
        """Every row with its ANSWER, and how many the classifier decided. The model gets all the others."""
        rest, frames, decided = self._rows.where(~self._was_asked), [], 0
        if is_sure is not None:
            is_sure = F.coalesce(is_sure & F.col(PLACE).isNotNull(), F.lit(False))
            rest = self._runner.keep(self._guessed(rest))
            label = F.array(*map(F.lit, self.labels))[F.col(GUESS) if guess is None else guess]
            answer = F.from_json(F.lit("{}"), column_type(self._recipe)).withField("value", label)  # type: ignore[arg-type]
            sure = rest.where(is_sure).withColumn(ANSWER, answer).drop(*_OURS)
            frames.append(_decided_by("classifier", self._runner.detached(sure)))
            rest, decided = rest.where(~is_sure), frames[0].count()
            self._runner.add_counts({"rows": decided, "classifier_rows": decided})
        if not (self._answered and rest.isEmpty()):
            self._answered.append(self._runner.answer(rest.drop(GUESS, MARGIN), {ANSWER: self._recipe}))
        frames += [_decided_by("model", frame.drop(*_OURS)) for frame in self._answered]
        done = reduce(lambda first, second: first.union(second), frames)
        if self._limit is not None:
            kind = F.col(ANSWER)["error"]["kind"]
            rows, errors, example = done.agg(F.count(ANSWER), F.count(kind), F.min(kind)).collect()[0]
            ErrorRate(self._limit, rows, errors, example or "").check()
        return done, decided

    @property
    def _was_asked(self) -> Column:
        was_asked = (F.col(_HIGHEST) >= 1 - self.trained_on) | (F.col(_LOWEST) < self.tested_on)
        return F.coalesce(was_asked, F.lit(False))

    def _ask(self, trained_on: float, tested_on: float) -> None:
        before = self._was_asked
        self.trained_on, self.tested_on = trained_on, tested_on
        self._answered.append(self._runner.answer(self._rows.where(self._was_asked & ~before), {ANSWER: self._recipe}))

    def _guessed(self, rows: DataFrame) -> DataFrame:
        model = self._classifier
        assert model

        def guess(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
            for batch in batches:
                labels, margins = model.guess(batch.tolist() if batch.dtype == object else _texts(batch))
                yield pd.DataFrame({"guess": labels, "margin": margins})

        udf = pandas_udf(guess, "guess int, margin double").asNondeterministic()  # type: ignore[call-overload]
        both = F.col(GUESS)
        guessed = rows.withColumn(GUESS, udf(_INPUT)).withColumn(MARGIN, F.nanvl(both["margin"], F.lit(None)))
        return guessed.withColumn(GUESS, both["guess"])


_OURS = (PLACE, GUESS, MARGIN, _INPUT, _LOWEST, _HIGHEST)


def _texts(batch: pd.Series[Any]) -> list[str | None]:
    return [text if isinstance(text, str) else None for text in batch.tolist()]


def _readable(values: list[Any], labels: list[int]) -> tuple[list[Any], classifier.Array]:
    if values and not isinstance(values[0], str):
        vectors, width = [np.array(one, np.float32) for one in values], Counter(map(len, values)).most_common(1)[0][0]
        kept = [at for at, one in enumerate(vectors) if len(one) == width > 0 and np.isfinite(one).all()]
        values, labels = [vectors[at] for at in kept], [labels[at] for at in kept]
    return values, np.array(labels, int)


def _placed(df: DataFrame, recipe: TextRecipe, features: Column | str | None) -> DataFrame:
    """PLACE is null for a row that has no prompt."""
    plan.keyed(df, [plan.Part(0, recipe)])  # names a missing column
    if len({name.lower() for name in df.columns}) < len(df.columns):
        raise ConfigError("Two columns of the DataFrame have the same name. Rename one.")
    fields, where = plan.field_columns(df, recipe), recipe.options.get("where")
    has_prompt = F.lit(True) if where is None else inputs.condition(where)
    for field in () if "null_as" in recipe.options else fields:
        has_prompt &= field.isNotNull()
    prompt = F.when(has_prompt, F.xxhash64(inputs.request(recipe, fields, recipe.option_columns)))
    # Equal prompts are numbered, so that each row is drawn by itself, in an order that follows from the rows alone.
    whole_row = F.xxhash64(inputs.to_json([F.col("*")]))
    rows = df.select(
        "*", _classifier_input(df, recipe, features).alias(_INPUT), prompt.alias(PLACE), whole_row.alias(GUESS)
    )
    equal = Window.partitionBy(F.coalesce(PLACE, GUESS))
    drawn = F.xxhash64(PLACE, F.row_number().over(equal.orderBy(GUESS)))
    rows = rows.withColumn(MARGIN, F.when(F.col(PLACE).isNotNull(), F.shiftrightunsigned(drawn, 11) / 2.0**53))
    ends = F.min(MARGIN).over(equal).alias(_LOWEST), F.max(MARGIN).over(equal).alias(_HIGHEST)
    return rows.select("*", *ends).drop(PLACE, GUESS).withColumnRenamed(MARGIN, PLACE)


def _classifier_input(df: DataFrame, recipe: TextRecipe, features: Column | str | None) -> Column:
    if features is None:
        if not recipe.fields or recipe.image_columns:
            raise ConfigError("The classifier cannot read images. Pass features= a column of their embeddings.")
        text = F.concat_ws("\n", *(field.cast("string") for field in plan.field_columns(df, recipe)))
        # Going through Java's strings replaces bytes that are not UTF-8, which pandas would refuse.
        return F.regexp_replace(F.substring(text, 1, _LONGEST_TEXT), "^", " ")
    column = inputs.column_of(df, features, "features")
    try:
        kind = df.select(column).schema[0].dataType
    except Exception as error:
        raise ConfigError(f"features names no column: {first_line(error)}") from None
    if not (isinstance(kind, types.ArrayType) and isinstance(kind.elementType, types.NumericType)):
        raise ConfigError(f"features must be an array of numbers, as llm.embed() gives, not {kind.simpleString()}.")
    return column.cast("array<float>")
