"""Which of a checkpoint's records a call may reuse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import RowError, leaving_task
from spark_llm.requests.conditions import KNOWS_OTHER_SERVERS, STAND_IN, Conditions
from spark_llm.requests.frames import corrections
from spark_llm.requests.frames.columns import IDENTITY, RECORD, sample_errors, value_as_json
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text import samples
from spark_llm.requests.text.tool_calls import CallChecker
from spark_llm.transport.messages import ServerInfo
from spark_llm.transport.replies import WHOLE_ANSWER

# Up to this many requests, their hashes go to every executor, so that the store is filtered and not shuffled.
_BROADCAST_KEYS = 500_000


def only_wanted(stored: DataFrame, keys: DataFrame, count: int) -> DataFrame:
    """Cuts a long history down to the records whose key may be among these."""
    if count > _BROADCAST_KEYS:
        return stored
    hashes = keys.selectExpr("xxhash64(*) as hash")
    return stored.join(F.broadcast(hashes), F.expr("xxhash64(key) = hash"), "left_semi")


def is_valid(recipe: Recipe, info: ServerInfo) -> str:
    """Returns a condition in SQL that is true while a record still holds."""
    holding = ", ".join(f"'{condition}'" for condition in Conditions(recipe, info).holding)
    rules = ["not coalesce(is_passing, false)", f"coalesce(forall(conditions, one -> one in ({holding})), true)"]
    if info.max_model_len:
        rules.append(f"coalesce(context_limit >= {info.max_model_len}, true)")
    if not recipe.is_repeatable:  # another draw may do better
        rules.append("not coalesce(error_kind in ('invalid_output', 'cut_off'), false)")
    rules.append(f"(call is not null or not coalesce({_misjudged_by_earlier_releases(recipe)}, false))")
    rules += [f"({need})" for need in recipe.needs_of_records]
    # An error that came about without one of these may not come again.
    musts = [(one, "true") for one in recipe.conditions if one.startswith(STAND_IN)]
    if info.route and not info.version:
        shortens = bool(recipe.options.get("truncate") or recipe.splits_on_refusal)
        musts.append((KNOWS_OTHER_SERVERS, f"error_kind = 'invalid_output' or {shortens}"))
    for condition, concerns in musts:
        rules.append(
            f"(error_kind is null or not ({concerns}) or coalesce(array_contains(conditions, '{condition}'), false))"
        )
    return " and ".join(rules)


def _misjudged_by_earlier_releases(recipe: Recipe) -> str:
    """Returns a condition in SQL for the records that passed a part for a whole, or took fenced JSON for invalid."""
    known = "|".join([*WHOLE_ANSWER, "length", "content_filter", ""])
    wrong = [
        f"error_kind is null and lower(finish_reason) not rlike '^({known})$'",
        "error_kind = 'invalid_output' and contains(text, '```')",
    ]
    if "n" in recipe.options:
        wrong.append(f"""lower(extras) rlike '"finish_reason":"(?!({known})")'""")
    return " or ".join(f"({one})" for one in wrong)


def best_records(wanted: DataFrame, stored: DataFrame, recipe: Recipe, info: ServerInfo) -> DataFrame:
    """Returns one record for each request that has a valid one, and the same one every time.

    An answer that ended by itself also serves another max_tokens that has room for it.
    """
    if "tools" in recipe.options or (recipe.schema and (recipe.schema.pickled_model or recipe.result.has_timestamps)):
        stored = stored.mapInArrow(partial(_checked_again, recipe), stored.schema)
    stored = corrections.usable(stored.where(is_valid(recipe, info)), recipe).withColumnRenamed(
        "max_tokens", "stored_limit"
    )
    serves = "stored_limit = max_tokens"
    # Sampled rows that differ only in max_tokens must not share an answer.
    if "n" not in recipe.options and (recipe.is_greedy or "max_tokens" not in recipe.per_row):
        has_room = "max_tokens = 0 or coalesce(completion_tokens, nullif(stored_limit, 0)) <= max_tokens"
        serves += f" or (finish_reason = 'stop' and not truncated and ({has_room}))"
    requests = wanted.select(*IDENTITY).distinct()
    found = requests.join(stored.hint("merge"), ["key", "draw"]).where(serves)
    order = "stored_limit != max_tokens, error_kind is not null, commit"
    if "n" in recipe.options:  # a later record has the good samples of an earlier one, in their places
        order = f"size({sample_errors('extras')}) desc, size(array_compact({sample_errors('extras')})), {order}"
    ranked = found.selectExpr("*", f"row_number() over (partition by {', '.join(IDENTITY)} order by {order}) as rank")
    return ranked.where("rank = 1").select(*RECORD)


def _checked_again(recipe: Recipe, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Judges stored replies by today's rules. Validators are not in the key, and the text is what was paid for."""
    tools = CallChecker(recipe.options)

    def value_of(text: str, stored: Any) -> Any:
        if recipe.schema:
            return recipe.schema.parse(text)
        tools.check(stored["tool_calls"])
        return stored

    with leaving_task():
        for batch in batches:
            records = batch.to_pylist()
            for record in records:
                if "n" in recipe.options:
                    record.update(_with_checked_samples(record, value_of, recipe))
                elif record["value"] or (recipe.schema and record["text"] and record["error_kind"] == "invalid_output"):
                    record.update(_with_checked_value(record, value_of, recipe))
            yield pa.RecordBatch.from_pylist(records, batch.schema)


def _with_checked_value(record: dict[str, Any], value_of: Callable[[str, Any], Any], recipe: Recipe) -> dict[str, Any]:
    if recipe.schema and not record["text"]:
        return {}
    try:
        value = value_of(record["text"], None if recipe.schema else msgspec.json.decode(record["value"])["v"])
    except RowError as error:
        return {"value": None, "error_kind": error.kind, "error_message": str(error)}
    return {"value": value_as_json(value), "error_kind": None, "error_message": None}


def _with_checked_samples(
    record: dict[str, Any], value_of: Callable[[str, Any], Any], recipe: Recipe
) -> dict[str, Any]:
    if not record["value"]:
        return {}
    extras = msgspec.json.decode(record["extras"])
    for sample in extras["samples"]:
        try:
            if not sample["error"]:
                value_of(sample["text"], sample["value"])
        except RowError as error:
            sample.update(value=None, error={"kind": error.kind, "message": str(error)})
    values = samples.values(extras["samples"], recipe.schema)
    return {"value": value_as_json(values), "extras": msgspec.json.encode(extras).decode()}
