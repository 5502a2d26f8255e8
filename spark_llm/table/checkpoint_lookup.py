"""Finds in a checkpoint the answers that a call can reuse."""

from __future__ import annotations

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from spark_llm.rows.recipe import Recipe
from spark_llm.rows.text_recipe import TextRecipe
from spark_llm.table import checkpoint_format_1
from spark_llm.table.checkpoint import Checkpoint
from spark_llm.table.columns import IDENTITY, is_skipped

# Up to this many requests, their hashes go to every executor, so that the store is filtered and not shuffled.
_BROADCAST_KEYS = 500_000


def stored_answers(
    wanted: DataFrame, recipe: Recipe, saved: Checkpoint, task: str, old_task: str | None, context: int | None
) -> DataFrame:
    """`wanted` has each request's identity, and with `old_task` its key in format 1."""
    count, found = wanted.count(), []
    if saved.has(task):
        found.append(_only_wanted(saved.read(task), wanted.select("key"), count))
    if old_task:
        old = _only_wanted(saved.read(old_task, 1), wanted.select("format_1_key"), count).drop("max_tokens")
        old = checkpoint_format_1.sound_answers(old, recipe).withColumnRenamed("key", "format_1_key")
        found.append(old.join(wanted.drop("draw").distinct().hint("merge"), "format_1_key").drop("format_1_key"))
    stored = found[0].unionByName(found[1]) if found[1:] else found[0]
    if isinstance(recipe, TextRecipe) and not recipe.schema:
        stored = stored.where(~_passes_for_whole())
    # Sampled rows that differ only in max_tokens must not share an answer.
    across_limits = recipe.is_greedy or "max_tokens" not in recipe.per_row
    return _best_answers(wanted.select(*IDENTITY), stored, context, across_limits)


def _passes_for_whole() -> Column:
    """Earlier releases stored as answers those that were empty when cut, or cut by a limit other than the user's."""
    at_users_limit = (F.col("max_tokens") > 0) & (F.coalesce("completion_tokens", "max_tokens") >= F.col("max_tokens"))
    is_cut = (F.col("finish_reason") == "length") & F.col("error_kind").isNull()
    return F.coalesce(is_cut & (~at_users_limit | (F.col("value") == "")), F.lit(False))


def _only_wanted(stored: DataFrame, keys: DataFrame, count: int) -> DataFrame:
    """Of a long history, the few answers that this call may need."""
    if count > _BROADCAST_KEYS:
        return stored
    hashes = keys.select(F.xxhash64(*keys.columns).alias("hash"))
    return stored.join(F.broadcast(hashes), F.xxhash64("key") == F.col("hash"), "left_semi")


def _best_answers(wanted: DataFrame, stored: DataFrame, context: int | None, across_limits: bool) -> DataFrame:
    """One answer for each request that has a valid one, and the same one every time.

    A passing error is tried again, and so is what a longer context would change. With `across_limits`, an answer
    that ended by itself also serves another max_tokens that has room for it.
    """
    # A row that was skipped costs nothing to judge again, and may be one with only some of its fields null.
    is_valid = ~F.coalesce("is_passing", F.lit(False)) & ~is_skipped()
    if context:
        is_valid &= F.coalesce(F.col("context_limit") >= context, F.lit(True))
    is_exact = F.col("stored_limit") == F.col("max_tokens")
    ended = (F.col("finish_reason") == "stop") & ~F.col("truncated")
    fits = F.coalesce("completion_tokens", _tokens("stored_limit")) <= _tokens("max_tokens")
    stored = stored.where(is_valid).withColumnRenamed("max_tokens", "stored_limit")
    found = wanted.join(stored.hint("merge"), ["key", "draw"]).where(is_exact | (ended & fits & F.lit(across_limits)))
    order = Window.partitionBy(*IDENTITY).orderBy(is_exact.desc(), F.col("error_kind").isNotNull(), "file")
    return found.withColumn("rank", F.row_number().over(order)).where("rank = 1").drop("rank", "stored_limit", "file")


def _tokens(limit: str) -> Column:
    return F.when(F.col(limit) == 0, 2**31).otherwise(F.col(limit))
