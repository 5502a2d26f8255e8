"""Counts, in Spark, how often each column is right. Only counts reach the driver."""

from __future__ import annotations

import itertools
import operator
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as F

from spark_llm import limits
from spark_llm.errors import ConfigError, unwrapping
from spark_llm.execution.task import check_frame
from spark_llm.operators.evaluate import comparison, statistics
from spark_llm.operators.evaluate.comparison import Typed
from spark_llm.operators.evaluate.report import Confusion, Evaluation
from spark_llm.spark import executor_copies


def evaluate(df: DataFrame, truth: str, predicted: str | Sequence[str]) -> Evaluation:
    """Compares one column, or several, with the column `truth`. Rows without a truth are left out.

    It takes labels, booleans, numbers, structs field by field, and `details` structs. A row that failed earns nothing.

        report = spark_llm.evaluate(labelled, truth="intent", predicted=["short_prompt", "long_prompt"])
        report.accuracy["short_prompt"], report.mistakes.show()
    """
    check_frame(df)
    names = list(dict.fromkeys(predicted)) if isinstance(predicted, list | tuple) else [predicted]
    if not names:
        raise ConfigError("predicted must name at least one column.")
    wanted = Typed.of(df, truth, "truth")
    given = [Typed.of(df, name, "predicted") for name in names]
    for one in given:
        comparison.verdicts(df, wanted, one)
        wanted = comparison.without_blanks(wanted, one)
    # The compared columns go into the copy, which forgets the aliases that they may have been named by.
    private = [f"_spark_llm_{secrets.token_hex(6)}" for _ in range(1 + len(given))]
    with_private_names = list(zip((wanted, *given), private, strict=True))
    compared = df.select("*", *(one.column.alias(name) for one, name in with_private_names))
    wanted, *given = (replace(one, column=F.col(name)) for one, name in with_private_names)
    with unwrapping():
        copy = executor_copies.detached_if_possible(compared)  # a lazy UDF must answer each row once
        _check_truths(copy, wanted, given)
        verdicts = {one.name: comparison.verdicts(copy, wanted, one) for one in given}
        report = _counted(copy, wanted, given, verdicts)
    return replace(report, mistakes=report.mistakes.drop(*private))


def _check_truths(df: DataFrame, truth: Typed, given: Sequence[Typed]) -> None:
    """Raises ConfigError for a truth that cannot be read, which would count against the model."""
    found = [comparison.unreadable_truth(truth, one) for one in given]
    messages = [message for message in found if message is not None]
    if not messages:
        return
    first_message = df.agg(F.min(F.coalesce(*messages))).collect()[0][0]
    if first_message:
        raise ConfigError(
            f"{first_message} Convert the truth first, as with to_date(truth, 'dd/MM/yyyy'), or write it as in 1234.5, "
            "2026-01-31 or true."
        )


def _counted(df: DataFrame, truth: Typed, given: Sequence[Typed], verdicts: dict[str, dict[str, Column]]) -> Evaluation:
    has_truth = truth.column.isNotNull()
    right = {name: F.size(F.filter(F.array(*each.values()), lambda one: one)) for name, each in verdicts.items()}

    def count(condition: Column) -> Column:
        return F.count_if(has_truth & condition)

    by_field = F.array(*(F.array(*map(count, each.values())) for each in verdicts.values()))
    failed = F.array(*(count(one.column.isNull()) for one in given))
    totals = df.agg(F.count("*"), F.count_if(has_truth), by_field, failed).collect()[0]
    all_rows, rows, field_counts, failed_counts = totals
    if not rows:
        raise ConfigError(f"No row has a value in {truth.name}, so there is nothing to compare with.")
    fields = {
        name: {field: count / rows for field, count in zip(each, counts, strict=True)}
        for (name, each), counts in zip(verdicts.items(), field_counts, strict=True)
    }
    accuracy = {name: sum(counts) / rows / len(counts) for name, counts in zip(verdicts, field_counts, strict=True)}
    confusion: dict[str, Confusion] = {}
    for predicted in given:
        if label_pairs := _confusion(df.where(has_truth), truth, predicted):
            confusion[predicted.name] = label_pairs
    is_wrong = reduce(operator.or_, (right[name] < len(each) for name, each in verdicts.items()))
    return Evaluation(
        rows=rows,
        rows_without_truth=all_rows - rows,
        accuracy=accuracy,
        intervals={name: statistics.interval(share, rows) for name, share in accuracy.items()},
        field_accuracy={name: {} if "" in each else each for name, each in fields.items()},
        precision={name: _shares(confusion.get(name, {}), side=1) for name in verdicts},
        recall={name: _shares(confusion.get(name, {}), side=0) for name in verdicts},
        p_values=_p_values(df.where(has_truth), right),
        mistakes=df.where(has_truth & is_wrong),
        confusion=confusion,
        failed_rows=dict(zip(verdicts, failed_counts, strict=True)),
    )


def _p_values(rows: DataFrame, right: dict[str, Column]) -> dict[tuple[str, str], float]:
    """Returns a p-value for each two columns, from how many more right fields each row has in one."""
    pairs = list(itertools.combinations(right, 2))
    if not pairs:
        return {}
    differences = rows.select(F.posexplode(F.array(*(right[first] - right[second] for first, second in pairs))))
    counts = differences.where("col != 0").groupBy("pos", "col").count().collect()
    return {
        pair: statistics.p_value({difference: count for at, difference, count in counts if at == number})
        for number, pair in enumerate(pairs)
    }


def _confusion(rows: DataFrame, truth: Typed, predicted: Typed) -> Confusion | None:
    """Counts each pair of a true and a predicted label.

    Returns None where the truth is no label, or has too many values.
    """
    if not truth.is_label:
        return None
    left, right = comparison.of_one_type(truth, predicted)
    is_mixed = isinstance(left.kind, types.BooleanType) != isinstance(right.kind, types.BooleanType)
    key = left.column.cast("double") if is_mixed else left.column
    guess = right.column.cast("double") if is_mixed else right.column
    pairs = rows.select(truth.trimmed().column.alias("truth"), key.alias("key"), guess.alias("guess"))
    labels = pairs.groupBy("key").agg(F.min("truth").alias("label")).selectExpr("key as known", "label")
    if labels.limit(limits.LABELS + 1).count() > limits.LABELS:
        return None
    named = pairs.join(labels.selectExpr("known as own", "label as own_label"), F.expr("key <=> own"))
    counts = named.join(labels, F.expr("guess = known"), "left").groupBy("own_label", "label").count()
    return {(row[0], row[1]): row[2] for row in counts.collect()}


def _shares(confusion: Confusion, side: int) -> dict[Any, float | None]:
    """Returns for each label the share of its rows, on that side of the pair, that are right."""
    totals = Counter[Any]()
    for pair, count in confusion.items():
        totals[pair[side]] += count
    labels = sorted({truth for truth, _ in confusion})
    return {label: confusion.get((label, label), 0) / totals[label] if totals[label] else None for label in labels}
