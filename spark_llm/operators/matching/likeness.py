"""How alike the letters of a pair's two texts are."""

from __future__ import annotations

from functools import partial

from pyspark.sql import DataFrame

from spark_llm.operators.matching.search import search_cells
from spark_llm.operators.matching.search.letters import KINDS
from spark_llm.operators.matching.search.search_cells import TEXTS
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.requests.frames import columns
from spark_llm.spark import session_settings
from spark_llm.spark.workspace import Workspace

PAIR = ["left_item", "right_item"]


def items_of(pairs: DataFrame, *others: str) -> DataFrame:
    """Returns a row for each end of each pair."""
    return pairs.selectExpr("explode(array(left_item, right_item)) as item", *others)


def with_texts(search: Search, pairs: DataFrame) -> DataFrame:
    """Adds TEXTS, the `weight` of a pair in pairs of rows, and whether it `is_whole`, which is without a null field."""
    own = pairs.columns
    for key, text, side in zip(PAIR, TEXTS, (search.left, search.right), strict=True):
        of_item = [f"item as {key}", f"double(rows) as rows_{key}", f"is_whole as is_whole_{key}"]
        pairs = pairs.join(side.items.selectExpr(*of_item, f"binary(text) as {text}").hint("merge"), key)
    weight, is_whole = "rows_left_item * rows_right_item", "is_whole_left_item and is_whole_right_item"
    return pairs.selectExpr(*own, f"{weight} as weight", f"{is_whole} as is_whole", *TEXTS)


def with_cosines(workspace: Workspace, search: Search, pairs: DataFrame) -> DataFrame:
    """Returns a kept frame, in which the columns TEXTS are replaced by their cosine for each of KINDS."""
    schema = columns.ddl({**dict(pairs.drop(*TEXTS).dtypes), **dict.fromkeys(KINDS, "float")})
    measure = partial(search_cells.cosines, search.weights)
    with session_settings.tuned(workspace.spark, search.small_batches):
        return workspace.keep(pairs.mapInArrow(measure, schema))
