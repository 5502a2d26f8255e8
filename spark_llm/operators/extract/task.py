"""`extract`: the fields that documents of any length state, each traced to its place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.display import counted
from spark_llm.errors import ConfigError
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import (
    Priced,
    Task,
    argument,
    check_chunk_tokens,
    check_new_column,
    check_share,
    chunk_tokens_argument,
    output_argument,
)
from spark_llm.log import logger
from spark_llm.operators.extract import wording
from spark_llm.operators.extract.examples import with_quotes
from spark_llm.operators.extract.fields import FieldSchema
from spark_llm.operators.extract.recipes import DocumentRecipe
from spark_llm.operators.extract.stages import Extraction
from spark_llm.requests.frames.fixed_texts import refuse_fields_in
from spark_llm.requests.options import OF_FREE_ANSWERS, Flag, TextOptions, names_of
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.examples import Wording
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.requests.text_recipes import check_together, example_answers, parse_template, text_recipe
from spark_llm.schema.conversion import output_schema
from spark_llm.serving.driver.backends import Defaults


@dataclass(frozen=True, kw_only=True)
class Extract(Task):
    """Add a column `fields`, with what each row's text states about the fields of --schema."""

    verb = "extract"
    option_names = names_of(TextOptions, but=("choices", "truncate", *OF_FREE_ANSWERS))

    output: str = output_argument("fields")
    instruction: str | None = argument(Flag(str, "More for the model to know, beside the fields.", "TEXT"), None)
    evidence: bool = argument(Flag(bool, "Add a column with the place of each value in the text."), False)
    chunk_tokens: int | None = chunk_tokens_argument()
    composed: Any = argument(Flag(list, "Fields that the model words itself, and that are not checked.", "A,B"), None)
    min_probability: float | None = argument(Flag(float, "Withhold values that are less likely.", "SHARE"), None)
    max_withheld_rate: float = argument(
        Flag(float, "Stop if a field is withheld in a larger share of the first rows. Default: 0.9.", "SHARE"), 0.9
    )

    def check(self) -> None:
        parse_template(self.template, self.options)
        check_together(self.options)
        check_chunk_tokens(self.chunk_tokens)
        check_share("min_probability", None if self.min_probability == 0 else self.min_probability)
        check_share("max_withheld_rate", 0 if self.max_withheld_rate is None else self.max_withheld_rate)
        if "schema" not in self.options:
            raise ConfigError("extract needs schema=, such as \"vendor string COMMENT 'who issued it', total double\".")
        if not isinstance(self.instruction, str | None) or not isinstance(self.evidence, bool):
            raise ConfigError("instruction must be a string, and evidence True or False.")
        if not isinstance(self.composed, str | list | tuple | set | None) or not all(
            isinstance(name, str) for name in self.composed or ()
        ):
            raise ConfigError("composed must be a list of the schema's fields, such as ['summary', 'lines.category'].")

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        check_new_column(self.output, df.columns)
        if self.evidence:
            check_new_column(f"{self.output}_evidence", df.columns)
        refuse_fields_in("instruction", self.instruction, df.columns)
        declared = output_schema(self.options["schema"], defaults.spark)
        template = parse_template(self.template, self.options)
        first = FieldSchema.with_quotes_of_scalars(declared)
        asked = FieldSchema.of(
            declared, [self.composed] if isinstance(self.composed, str) else list(self.composed or ())
        )

        def recipe_for(schema: FieldSchema, worded: Wording, *, has_quotes_in_key: bool) -> TextRecipe:
            around = replace(worded, in_keys=wording.in_keys(first, self.instruction, has_quotes=has_quotes_in_key))
            return text_recipe(template, {**self.options, "schema": schema}, defaults, around)

        def as_sent(schema: FieldSchema, *, has_quotes_in_key: bool) -> TextRecipe:
            recipe = recipe_for(
                first, wording.for_the_model(asked, self.instruction), has_quotes_in_key=has_quotes_in_key
            )
            quoted = with_quotes(self.options.get("examples") or (), template, first, asked)
            answers = example_answers(quoted, schema, recipe.options, defaults)
            shots = tuple((prompt, answer) for (prompt, _), answer in zip(recipe.shots, answers, strict=True))
            return replace(recipe, schema=schema, shots=shots)

        of_a_chunk = wording.in_keys(first, self.instruction, has_quotes=first.has_quotes)
        recipe = as_sent(asked, has_quotes_in_key=False).as_a(
            DocumentRecipe,
            has_evidence=self.evidence,
            min_probability=self.min_probability or None,
            chunk_tokens=self.chunk_tokens,
            of_chunks=as_sent(asked.for_chunks(), has_quotes_in_key=first.has_quotes),
            for_measuring=recipe_for(first.for_chunks(), of_a_chunk, has_quotes_in_key=first.has_quotes),
        )
        return {self.output: recipe}

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        result = self._extraction(runner, df, recipes).run(self.max_withheld_rate)
        if result.counts["withheld_values"]:
            self._report_withheld(runner, result)
        answer = F.col("answer_0")
        new = {self.output: answer.dropFields("withheld") if self.options.get("details") else answer["value"]}
        if self.evidence:
            new[f"{self.output}_evidence"] = answer["evidence"]
        return replace(result, columns={self.output: result.columns["answer"]}, shown=result.table(new=new))

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        extraction = self._extraction(runner, df, recipes)
        requests = extraction.requests
        rows = requests.rows if "where" in self.options else extraction.rows.checksum.rows
        if extraction.chunks is None:
            return Priced(rows, [requests])
        load = extraction.load_of_wholes()
        long = requests.load.requests - load.requests
        short = replace(
            requests, frame=extraction.wholes, load=load, count=requests.count - long, rows=requests.rows - long
        )
        advice = "Where a long document's chunks disagree about a field, a short request more decides it."
        return Priced(rows, [short, extraction.chunks.requests], advice=advice)

    @property
    def about(self) -> dict[str, object]:
        given = {"instruction": self.instruction, "chunk_tokens": self.chunk_tokens}
        return {
            "verb": self.verb,
            "template": self.template,
            "options": {name: one for name, one in given.items() if one},
        }

    def _extraction(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Extraction:
        """Begins the call, under the keys that release 0.1.0 had for `evidence` if the store has answers there."""
        recipe = recipes[self.output]
        assert isinstance(recipe, DocumentRecipe) and recipe.of_chunks
        earlier = replace(recipe, has_evidence_in_key=True, template_in_keys=recipe.of_chunks.template_in_keys)
        may_change = self.evidence or not runner.store.has_answers(runner.part_of(recipe))
        if may_change and runner.store.has_answers(runner.part_of(earlier)):
            recipe = earlier
        return Extraction(runner, df, recipe)

    def _report_withheld(self, runner: Runner, result: Result) -> None:
        by_field = result.rows.selectExpr("explode(answer_0.withheld) as field").groupBy("field").count()
        most = sorted(runner.workspace.collect(by_field), key=lambda row: (-row["count"], row.field))
        logger.warning(
            "%s withheld, for want of support in the text%s: %s. %s "
            "If the model is to word a field itself, name it in composed=.",
            counted(result.counts["withheld_values"], "value"),
            " or of probability" if self.min_probability else "",
            ", ".join(f"{row['count']:,} of {row.field}" for row in most[:5]) + (", and more" if most[5:] else ""),
            f"{self.output}_evidence lists each." if self.evidence else "evidence=True lists each.",
        )
