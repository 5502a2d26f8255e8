"""A recipe's correction of its labels, on records. They are stored uncorrected, so that any correction can use them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import msgspec
import pyarrow as pa
from pyspark.sql import DataFrame

from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.correction import Correction
from spark_llm.requests.text.recipe import TextRecipe


def usable(records: DataFrame, recipe: Recipe) -> DataFrame:
    """Leaves out those whose probabilities do not settle the corrected label."""
    return _mapped(records, recipe, _usable)


def corrected(records: DataFrame, recipe: Recipe) -> DataFrame:
    """Applies the recipe's correction to each record's `value` and probabilities.

    `text` stays the model's own label.
    """
    return _mapped(records, recipe, _corrected)


def _mapped(
    records: DataFrame,
    recipe: Recipe,
    change: Callable[[Correction, Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]],
) -> DataFrame:
    if not isinstance(recipe, TextRecipe) or recipe.correction is None:
        return records
    return records.mapInArrow(partial(change, recipe.correction), records.schema)


def _usable(correction: Correction, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        pairs = zip(batch["value"].to_pylist(), batch["extras"].to_pylist(), strict=True)
        kept = [value is None or correction.can_use(msgspec.json.decode(extras or "{}")) for value, extras in pairs]
        yield batch.filter(pa.array(kept, pa.bool_()))


def _corrected(correction: Correction, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        values, extras = batch["value"].to_pylist(), batch["extras"].to_pylist()
        for at, value in enumerate(values):
            if value is not None:
                values[at], shares = correction.applied(msgspec.json.decode(extras[at])["probabilities"])
                extras[at] = msgspec.json.encode({"probabilities": shares}).decode()
        changed = {"value": values, "extras": extras}
        columns = [
            pa.array(changed[one.name], one.type) if one.name in changed else batch[one.name] for one in batch.schema
        ]
        yield pa.RecordBatch.from_arrays(columns, schema=batch.schema)
