"""`calibrate=`: asks about a text without content, or about the user's labelled rows, and finds a correction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from spark_llm import limits
from spark_llm.errors import ConfigError, InferenceError, without_quotation
from spark_llm.execution import plan
from spark_llm.execution.runner import Runner, Stage
from spark_llm.log import logger
from spark_llm.operators.labels.cascade.targets import Array
from spark_llm.requests.frames import inputs
from spark_llm.requests.options import Options
from spark_llm.requests.template import Template
from spark_llm.requests.text.correction import LEAST_PROBABILITY, Correction
from spark_llm.requests.text.recipe import TextRecipe

_WITHOUT_CONTENT = "N/A"
_LEAST_ROWS = 10


def check(calibrate: bool | DataFrame, recipe: TextRecipe, synonyms: Mapping[str, str]) -> None:
    if isinstance(calibrate, bool):
        if calibrate and recipe.option_columns:
            raise ConfigError(
                "calibrate=True asks about a text without content, which cannot stand for images or for an option "
                "that is a column. Pass a DataFrame of labelled rows as calibrate=."
            )
        return
    try:
        plan.check_columns(calibrate, _for_calibrating(recipe))
        calibrate, label = _labelled(calibrate), truth(calibrate, recipe, synonyms)
    except ConfigError as error:
        raise ConfigError(f"calibrate= needs the template's columns and `label`. {error}") from None
    found = [row[0] for row in calibrate.select(label).take(limits.CALIBRATION_ROWS + 1)]
    if not _LEAST_ROWS <= len(found) <= limits.CALIBRATION_ROWS:
        raise ConfigError(f"calibrate= takes from {_LEAST_ROWS} to {limits.CALIBRATION_ROWS:,} labelled rows. Try 30.")
    labels = recipe.options.get("choices") or ()
    if unknown := [label for label in found if label not in labels]:
        listed = ", ".join(labels[:20])
        raise ConfigError(f"A row of calibrate= has the label {str(unknown[0])[:80]!r}, which is not one of: {listed}.")
    present = set(found)
    if absent := [label for label in labels if label not in present]:
        raise ConfigError(
            f"No row of calibrate= has the label {absent[0]!r}, so the correction would rule it out. Add such rows, "
            "or pass calibrate=True."
        )


def correction(
    runner: Runner, calibrate: bool | DataFrame, recipe: TextRecipe, synonyms: Mapping[str, str]
) -> Correction | None:
    """Returns the correction of the labels' probabilities, or None where none was asked for or it does not help."""
    if calibrate is False:
        return None
    from spark_llm.operators.labels import calibration  # SciPy takes half a second to load

    rows, asking = rows_to_ask(runner.workspace.spark, calibrate, recipe)
    answered = runner.ask(Stage(rows, asking, counts_as_rows=False)).frame
    if calibrate is True:
        found = calibration.from_empty_texts(_answers(runner, answered, F.lit(""))[0])
        return Correction(found.scale, found.biases.tolist())
    logs, names = _answers(runner, answered, truth(answered, recipe, synonyms))
    labels = list(recipe.options.get("choices") or ())
    trial = calibration.from_labelled_rows(logs, np.array([labels.index(name) for name in names]))
    logger.info(
        "Of %d labelled rows, the model gets %d right, and %d with a correction fitted to the others. %s",
        *(len(names), trial.right_without, trial.right_with),
        "The correction is applied." if trial.helps else "The correction does not help, and is left out.",
    )
    return Correction(trial.calibration.scale, trial.calibration.biases.tolist()) if trial.helps else None


def rows_to_ask(spark: SparkSession, calibrate: bool | DataFrame, recipe: TextRecipe) -> tuple[DataFrame, TextRecipe]:
    asking = _for_calibrating(recipe)
    if not isinstance(calibrate, bool):
        return _labelled(calibrate), asking
    assert recipe.template
    names = tuple(f"field_{at}" for at in range(len(recipe.fields)))
    rows = spark.range(1, numPartitions=1).select(*(F.lit(_WITHOUT_CONTENT).alias(name) for name in names))
    return rows, replace(asking, template=Template(recipe.template.parts, names))


def _for_calibrating(recipe: TextRecipe) -> TextRecipe:
    options: Options = {**recipe.options}
    options.pop("where", None)
    return replace(recipe, options=options, correction=Correction())


def _as_typed(rows: DataFrame) -> Column:
    """Returns each row's label without the white space round it."""
    label = inputs.column_of(rows, "label", "It").cast("string")
    return F.regexp_replace(label, r"^[\s\p{Z}]+|[\s\p{Z}]+$", "")


def _labelled(rows: DataFrame) -> DataFrame:
    """Leaves out the rows that nobody has labelled."""
    return rows.where(_as_typed(rows) != "")


def truth(labelled: DataFrame, recipe: TextRecipe, synonyms: Mapping[str, str]) -> Column:
    """Returns each row's label as the call spells it. Its case counts only where two labels differ in that alone."""
    labels, given = recipe.options.get("choices") or (), _as_typed(labelled)
    uses = Counter(label.strip().lower() for label in labels)
    spellings = {**synonyms, **{label.strip().lower(): label for label in labels if uses[label.strip().lower()] == 1}}
    if not spellings:
        return given
    known = F.map_from_arrays(*(F.array(*map(F.lit, texts)) for texts in (spellings, spellings.values())))
    return F.coalesce(F.try_element_at(known, F.lower(given)), given)


def unanswered(error: Row | None) -> InferenceError:
    """Returns the error for a labelled row that has failed, or was skipped."""
    why = f"{error.kind}: {without_quotation(error.message)}" if error else "Its fields are null."
    return InferenceError(f"A row of calibrate= got no answer. Mend it or leave it out. {why}")


def _answers(runner: Runner, answered: DataFrame, label: Column) -> tuple[Array, list[str]]:
    """Returns the log-probabilities and the right label of each row, in an order that a resumed call finds again."""
    answer = F.col(answered.columns[-1])
    found = runner.workspace.collect(answered.select(F.map_values(answer["probabilities"]), label, answer["error"]))
    if failed := [error for shares, _, error in found if not shares]:
        raise unanswered(failed[0])
    shares, names = zip(*sorted((row[0], row[1]) for row in found), strict=True)
    return np.log(np.maximum(shares, LEAST_PROBABILITY)), list(names)
