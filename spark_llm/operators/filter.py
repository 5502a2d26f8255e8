"""`filter`: the rows for which the answer is yes. With targets, a cheap classifier takes the clear cases."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.cascade import sample_sizes, thresholds
from spark_llm.cascade.classifier import Array
from spark_llm.display import counted
from spark_llm.driver.backends import Backend
from spark_llm.errors import ConfigError, InferenceError, without_quotation
from spark_llm.log import logger
from spark_llm.operators.arguments import Location, check_frame, check_share, open_runner, refuse_options, text_recipe
from spark_llm.rows.text_recipe import TextRecipe
from spark_llm.table.cascade import ANSWER, GUESS, MARGIN, PLACE, Cascade, every_row_answered

_NO, _YES = "No", "Yes"
_EXAMPLES_OF_EACH = 20


def filter_rows(
    backend: Backend,
    df: DataFrame,
    question: str,
    recall: float | None,
    precision: float | None,
    confidence: float,
    features: Column | str | None,
    checkpoint: Location,
    interval: float,
    options: Mapping[str, Any],
) -> DataFrame:
    check_frame(df)
    refuse_options("filter", options, "choices", "schema", "details")
    check_share("recall", recall)
    check_share("precision", precision)
    check_share("confidence", confidence, may_be_whole=False)
    targets = _Targets(recall or 1, precision or 1, confidence)
    if features is not None and recall is None and precision is None:
        raise ConfigError("features is for the classifier, which only recall= or precision= turns on.")
    recipe = as_question(text_recipe(question, {**options, "choices": [_NO, _YES]}, backend.defaults(df.sparkSession)))

    is_told = options.get("on_error") is not None or options.get("max_error_rate") is not None
    if not is_told:  # the error below carries the rows
        recipe = dataclasses.replace(recipe, options={**recipe.options, "max_error_rate": 1})

    with open_runner(df, backend, checkpoint, interval) as runner:
        if targets.recall == targets.precision == 1:
            done = every_row_answered(runner, df, recipe)
        else:
            done = _within_targets(Cascade(runner, df, recipe, features), targets)
    kept = done.where(F.col(ANSWER)["value"] == _YES).drop(ANSWER)
    if count := sum(count for name, count in runner.counts.items() if name.startswith("error.")):
        if is_told:
            logger.warning("The result leaves out %s that got no answer.", counted(count, "row"))
            return kept
        failed = done.withColumn(ANSWER, F.col(ANSWER)["error"]).where(F.col(ANSWER).isNotNull())
        kind, message = failed.select(ANSWER).collect()[0][0]
        error = InferenceError(
            f"{counted(count, 'row')} got no answer. One failed with {kind}: {without_quotation(message)}\n"
            "This error's `result` has the rows with a yes, and its `failed` has those rows. To leave them out "
            "without an error, pass on_error='null' or max_error_rate=."
        )
        error.result, error.failed = kept, failed.withColumnRenamed(ANSWER, "error")
        raise error
    return kept


def as_question(recipe: TextRecipe) -> TextRecipe:
    return recipe.between("", f"\n\nAnswer {_YES} or {_NO}.")


@dataclasses.dataclass(frozen=True)
class _Targets:
    recall: float
    precision: float
    confidence: float

    @property
    def risk(self) -> float:
        """For each of the two."""
        return (1 - self.confidence) / ((self.recall < 1) + (self.precision < 1))

    @property
    def positives(self) -> int:
        """To be drawn for the test. Twice the least, so that one odd row does not set a threshold."""
        strictest = min(1 - target for target in (self.recall, self.precision) if target < 1)
        return 2 * thresholds.draws_needed(strictest, self.risk)

    def share_sent(self, guesses: Array, margins: Array, labels: Array) -> float:
        scores, found = np.where(guesses == 1, margins, -margins), int(labels.sum())
        if not 0 < found < len(labels):
            return 1.0
        low = np.quantile(scores[labels == 1], (1 - self.recall) / 3) if self.recall < 1 else -math.inf
        false_share = min(1, found * (1 - self.precision) / 3 / (len(labels) - found))
        high = np.quantile(scores[labels == 0], 1 - false_share) if self.precision < 1 else math.inf
        return float(np.mean((scores >= low) & (scores <= high)))


def _has_both_labels(labels: np.ndarray) -> bool:
    return bool(np.bincount(labels, minlength=2).min() >= _EXAMPLES_OF_EACH)


def _within_targets(cascade: Cascade, targets: _Targets) -> DataFrame:
    wanted, rows = targets.positives, cascade.rows
    if rows < 2 * (wanted + sample_sizes.first_training_rows(rows)):
        logger.info("The table is too small for a classifier to save calls, so the model gets every row.")
        return cascade.finish(None)[0]
    cascade.train(targets.share_sent, _has_both_labels)

    score, size = (
        F.when(F.col(GUESS) == 1, F.col(MARGIN)).otherwise(-F.col(MARGIN)).alias("score"),
        max(2.0 * wanted, cascade.trained_on * rows / 2),
    )
    while True:
        sample = cascade.test(size).select(PLACE, score, (cascade.truth == 1).alias("is_yes"))
        positives = sample.where("is_yes").orderBy(PLACE).take(wanted)
        if len(positives) == wanted:
            break
        if cascade.tested_on >= 1 - cascade.trained_on:
            logger.info("Too few rows are a yes for a classifier to be tested, so the model got every row.")
            return cascade.finish(None)[0]
        size *= min(8, 1.15 * wanted / max(1, len(positives)))

    # A row without a score goes to the model: it is never dropped, and never accepted.
    low, high = -math.inf, math.inf
    if targets.recall < 1:
        scores = [math.inf if row.score is None else row.score for row in positives]
        low = thresholds.drop_below(scores, targets.recall, targets.risk)
    if targets.precision < 1:
        drawn = sample.where((F.col(PLACE) <= positives[-1][0]) & ~F.coalesce("is_yes", F.lit(False))).dropna(
            subset="score"
        )
        aims = targets.recall, targets.precision, targets.risk
        highest = drawn.orderBy(F.desc("score")).take(max(1, thresholds.most_false_positives(wanted, *aims) + 1))
        high = thresholds.accept_above([row.score for row in highest], wanted, *aims)
    done, decided = cascade.finish((score < low) | (score > high), (score >= low).cast("int"))
    logger.info(
        "%s", f"The classifier decided {decided:,} of {rows:,} rows, which avoided {decided / rows:.0%} of the calls."
    )
    return done
