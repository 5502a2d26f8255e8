"""`classify`: a label for every row, from the model or, within a promise of agreement, from a cheap classifier."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from spark_llm.cascade import sample_sizes, thresholds
from spark_llm.cascade.classifier import Array
from spark_llm.driver.backends import Backend
from spark_llm.errors import ConfigError
from spark_llm.log import logger
from spark_llm.operators.arguments import Location, check_frame, check_share, open_runner, refuse_options, text_recipe
from spark_llm.rows.text_recipe import TextRecipe
from spark_llm.table.cascade import ANSWER, GUESS, MARGIN, Cascade, every_row_answered
from spark_llm.table.fixed_texts import refuse_fields_in

_LABELS_SHOWN = 30
# If the two samples would be more of the table than this, there is too little left to gain.
_MOST_SAMPLED = 0.6


def classify(
    backend: Backend,
    df: DataFrame,
    template: str,
    labels: Sequence[str] | Mapping[str, str],
    output: str,
    agreement: float | None,
    confidence: float,
    features: Column | str | None,
    checkpoint: Location,
    interval: float,
    options: Mapping[str, Any],
) -> DataFrame:
    check_frame(df, output)
    refuse_options("classify", options, "choices", "schema")
    check_share("agreement", agreement)
    check_share("confidence", confidence, may_be_whole=False)
    if isinstance(labels, str) or not isinstance(labels, Sequence | Mapping):
        raise ConfigError("labels must be a list, or a dict from each label to its description.")
    if features is not None and agreement is None:
        raise ConfigError("features is for the classifier, which only agreement= turns on. Pass agreement=0.95.")
    recipe = text_recipe(template, {**options, "choices": list(labels) or [""]}, backend.defaults(df.sparkSession))
    for label, description in labels.items() if isinstance(labels, Mapping) else ():
        refuse_fields_in(f"The description of {label!r}", description, df.columns)
    recipe = with_labels(recipe, labels)

    with open_runner(df, backend, checkpoint, interval) as runner:
        if agreement in (None, 1):
            done = every_row_answered(runner, df, recipe)
        else:
            done = _within_agreement(Cascade(runner, df, recipe, features), 1 - (agreement or 0), 1 - confidence)
    answer = F.col(ANSWER) if options.get("details") else F.col(ANSWER)["value"]
    return done.withColumn(ANSWER, answer).withColumnRenamed(ANSWER, output)


def with_labels(recipe: TextRecipe, labels: Sequence[str] | Mapping[str, str]) -> TextRecipe:
    """They come before the row's text, so that the prefix cache holds them."""
    described = labels if isinstance(labels, Mapping) else {}
    lines = "".join(f"- {label}: {described[label]}\n" if described.get(label) else f"- {label}\n" for label in labels)
    return recipe.between(f"Choose the label that fits best:\n{lines}\n", "\n\nAnswer with the label alone.")


def _within_agreement(cascade: Cascade, error_rate: float, risk: float) -> DataFrame:
    rows, tested = cascade.rows, sample_sizes.test_rows(cascade.rows, error_rate, risk)
    if tested + sample_sizes.first_training_rows(rows) > _MOST_SAMPLED * rows:
        logger.info("The table is too small for a classifier to save calls, so the model gets every row.")
        return cascade.finish(None)[0]
    cascade.train(partial(_share_sent, error_rate))
    sample = cascade.test(tested).select(cascade.truth.alias("truth"), GUESS, MARGIN).collect()
    wrong = [margin for truth, guess, margin in sample if truth != guess and margin is not None]
    # The training rows have the model's own labels, so the others may use their share of the errors.
    threshold = thresholds.keep_above(wrong, len(sample), error_rate / (1 - cascade.trained_on), risk)
    done, decided = cascade.finish(F.col(MARGIN) > threshold if threshold < math.inf else None)
    logger.info(
        "%s",
        f"The classifier decided {decided:,} of {rows:,} rows, which avoided {decided / rows:.0%} of the calls. With "
        f"confidence {1 - risk:g}, at least {100 * (1 - error_rate):g}% of the rows have the model's label.",
    )
    _report_labels(cascade, sample, threshold)
    return done


def _share_sent(error_rate: float, guesses: Array, margins: Array, labels: Array) -> float:
    wrong, allowed = np.sort(margins[guesses != labels])[::-1], int(0.75 * error_rate * len(labels))
    return float(np.mean(margins <= wrong[allowed])) if allowed < len(wrong) else 0.0


def _report_labels(cascade: Cascade, sample: list[Row], threshold: float) -> None:
    judged = [
        (cascade.labels[truth], margin is not None and margin > threshold and guess != truth)
        for truth, guess, margin in sample
        if truth is not None
    ]
    seen, lost = Counter(label for label, _ in judged), Counter(label for label, is_lost in judged if is_lost)
    worst_first = sorted(seen, key=lambda label: (-lost[label] / seen[label], label))
    listed = ", ".join(f"{label} {seen[label] - lost[label]}/{seen[label]}" for label in worst_first[:_LABELS_SHOWN])
    logger.info("Agreement in the test sample, lowest first: %s%s.", listed, ", ..." * (len(seen) > _LABELS_SHOWN))
    if unused := [label for label in cascade.labels if label not in seen]:
        # One label for every row is more often a fault of the prompt or the model than a fact about the table.
        say = logger.warning if len(seen) == 1 else logger.info
        say("The model gave no row of the test sample these labels: %s.", ", ".join(unused[:_LABELS_SHOWN]))
    if vanishing := [label for label in worst_first if lost[label] >= max(2, seen[label] / 2)]:
        logger.warning(
            "The classifier gives another label to half or more of the sampled rows that the model calls %s. The "
            "promise covers the table, and not each label. Raise agreement, or find those rows with filter(recall=).",
            ", ".join(map(repr, vanishing[:_LABELS_SHOWN])),
        )
