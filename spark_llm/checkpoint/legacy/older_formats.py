"""The answers of formats 1 and 2, as records of today's format. Their files are never changed."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.checkpoint.folder import Folder
from spark_llm.checkpoint.legacy import format_1
from spark_llm.requests.conditions import OPTIONS_OF_SOME_ROWS
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import IS_SKIPPED, RECORD, ddl
from spark_llm.requests.frames.parts import RowValues
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.serving.driver.backends import Deployment
from spark_llm.serving.vllm import markers

FORMATS = (1, 2)
SCHEMA = f"{ddl(RECORD)}, probabilities string"
_IS_CUT = "finish_reason <=> 'length'"
_IS_AT_USERS_LIMIT = "(max_tokens > 0 and coalesce(completion_tokens, max_tokens) >= max_tokens)"


@dataclass(frozen=True)
class Source:
    """A task of an older format that may hold answers for a recipe."""

    format: int
    task: str
    has_same_options: bool = True
    """Those formats had OPTIONS_OF_SOME_ROWS in their keys. Without one of them, only plain answers serve."""


class OlderFormats:
    def __init__(self, folder: Folder, deployment: Deployment) -> None:
        self._folder = folder
        self._deployment = deployment

    def sources(self, current: Recipe) -> list[Source]:
        """Returns the tasks of older formats that may hold answers for the recipe."""
        if (recipe := current.in_older_formats()) is None:
            return []
        given = [name for name in OPTIONS_OF_SOME_ROWS if name in recipe.options]
        subsets = [some for count in range(len(given) + 1) for some in itertools.combinations(given, count)]
        info = self._deployment.info
        model = next(iter(info.identities_with_adapters), info.identity)
        found = [Source(2, recipe.fingerprint(model, some), len(some) == len(given)) for some in subsets]
        if self._folder.tasks(1) and isinstance(recipe, TextRecipe) and recipe.template:
            found.append(Source(1, format_1.fingerprint(recipe, self._deployment, self._model_in_format_1)))
        found = [source for source in found if self._folder.has(source.task, source.format)]
        if any(source.format == 1 for source in found):
            format_1.warn(self._deployment)
        return found

    @cached_property
    def _model_in_format_1(self) -> dict[str, Any]:
        return format_1.model_identity(self._folder.spark, self._deployment)

    def key(self, source: Source, row: RowValues, recipe: Recipe) -> Column:
        """Returns a row's key in an older format. It is null for a row that those releases did not send as it was."""
        is_sound = ~row.keyed.startswith(inputs.IS_REFUSED) & (row.keyed != inputs.NO_VALUES)
        keeps_markup = recipe.options.get("chat") is False and recipe.is_whole_prompt
        if recipe.escapes_markup and not keeps_markup:
            is_sound &= ~row.keyed.rlike(markers.COMMON)
        if source.format == 1:
            return F.when(is_sound, format_1.key(source.task, row, recipe))
        return F.when(is_sound, F.sha2(F.concat(F.lit(source.task), row.keyed), 256))

    def read(self, source: Source, recipe: Recipe) -> DataFrame:
        """Reads an older task's records as RECORD and `commit`.

        In format 1 `max_tokens` is null, since it is in the key.
        """
        stored = self._folder.read([self._folder.of_task(source.task, source.format)], SCHEMA)
        if source.format == 1:
            stored = format_1.sound_answers(stored, recipe)
        stored = stored.where(f"not {IS_SKIPPED}")  # it may have had only some of its fields null
        if not source.has_same_options:
            stored = stored.where("error_kind is null and not truncated")
        changed = {
            "extras": "'{\"probabilities\":' || probabilities || '}'",
            "truncated": "coalesce(truncated, false)",
            # The server's words were the whole message.
            "error_message": "if(error_kind in ('too_long', 'bad_input'), 'The row was refused. The server said: ', '')"
            " || error_message",
        }
        changed.update(recipe.columns_of_older_formats)
        # They sort before today's commits, so that an answer which has been used stays the one that is used.
        return stored.selectExpr(*(f"{changed.get(name, name)} as {name}" for name in RECORD), "' ' || file as commit")


def without_parts_for_wholes(records: DataFrame, recipe: Recipe) -> DataFrame:
    """Leaves out what those releases got wrong. It needs each record's `max_tokens`."""
    if not isinstance(recipe, TextRecipe):
        return records
    wrong = ["error_kind <=> 'cut_off' and max_tokens = 0 and context_limit is null"]  # there is more room now
    if recipe.schema:  # a shared request had dropped the schema
        wrong.append("error_kind <=> 'invalid_output' and startswith(error_message, 'The answer is not JSON')")
    else:
        wrong.append(f"error_kind is null and {_IS_CUT} and (value = '' or not {_IS_AT_USERS_LIMIT})")
    wrong += recipe.faults_of_older_formats
    return records.where(" and ".join(f"not coalesce({condition}, false)" for condition in wrong))
