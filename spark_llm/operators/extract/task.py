"""`extract`: typed fields from documents of any length, each value traced to its place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import msgspec
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.display import counted
from spark_llm.errors import ConfigError, RowError
from spark_llm.execution import plan
from spark_llm.execution.cutting import Cut, cut_texts
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Requests, Runner, Stage
from spark_llm.execution.task import (
    Priced,
    Task,
    argument,
    check_chunk_tokens,
    check_new_column,
    chunk_tokens_argument,
    output_argument,
)
from spark_llm.log import logger
from spark_llm.operators.extract import wording
from spark_llm.operators.extract.fields import FieldSchema
from spark_llm.operators.extract.recipes import ChunkRecipe, DocumentRecipe, MergeRecipe
from spark_llm.requests.frames import columns, inputs
from spark_llm.requests.frames.columns import IDENTITY
from spark_llm.requests.frames.fixed_texts import refuse_fields_in
from spark_llm.requests.options import OF_FREE_ANSWERS, Flag, TextOptions, names_of
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.examples import Wording
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.requests.text_recipes import check_together, parse_template, text_recipe
from spark_llm.schema.conversion import output_schema
from spark_llm.serving.connectors import Connector
from spark_llm.serving.driver.backends import Defaults
from spark_llm.spark import session_settings
from spark_llm.transport.messages import Transport

_SMALLEST_USUAL_CONTEXT = 2048


@dataclass(frozen=True, kw_only=True)
class Extract(Task):
    """Add a column `fields`, with what each row's text states about the fields of --schema."""

    verb = "extract"
    option_names = names_of(TextOptions, but=("choices", "truncate", *OF_FREE_ANSWERS))

    output: str = output_argument("fields")
    instruction: str | None = argument(Flag(str, "More for the model to know, beside the fields.", "TEXT"), None)
    evidence: bool = argument(Flag(bool, "Add a column with the place of each value in the text."), False)
    chunk_tokens: int | None = chunk_tokens_argument()

    def check(self) -> None:
        parse_template(self.template, self.options)
        check_together(self.options)
        check_chunk_tokens(self.chunk_tokens)
        if "schema" not in self.options:
            raise ConfigError("extract needs schema=, such as \"vendor string COMMENT 'who issued it', total double\".")
        if not isinstance(self.instruction, str | None) or not isinstance(self.evidence, bool):
            raise ConfigError("instruction must be a string, and evidence True or False.")

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        check_new_column(self.output, df.columns)
        if self.evidence:
            check_new_column(f"{self.output}_evidence", df.columns)
        refuse_fields_in("instruction", self.instruction, df.columns)
        declared = output_schema(self.options["schema"], defaults.spark)
        template = parse_template(self.template, self.options)

        def recipe_for(schema: FieldSchema, worded: Callable[[FieldSchema, str | None], Wording]) -> TextRecipe:
            around = replace(worded(schema, self.instruction), in_keys=wording.in_keys(schema, self.instruction))
            return text_recipe(template, {**self.options, "schema": schema}, defaults, around)

        whole = recipe_for(FieldSchema.of(declared, has_quotes=self.evidence), wording.for_the_model)
        of_a_chunk = FieldSchema.of(declared, has_quotes=True).for_chunks()
        recipe = whole.as_a(
            DocumentRecipe,
            has_evidence=self.evidence,
            chunk_tokens=self.chunk_tokens,
            of_chunks=recipe_for(of_a_chunk, wording.for_the_model),
            for_measuring=recipe_for(of_a_chunk, wording.in_keys),
        )
        return {self.output: recipe}

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        requests = runner.requests(rows := runner.read(df, recipes))
        (part,), (wholes, chunks) = requests.parts, self._split(runner, requests)
        runner.resolve(requests, None if chunks is None else wholes)
        answers = runner.answers(requests, part)
        failed_in_chunks = 0
        if chunks is not None:
            assert isinstance(part.recipe, DocumentRecipe)
            of_long_ones, failed_in_chunks = _of_long_documents(runner, chunks, part.recipe)
            answers = answers.unionByName(of_long_ones)
        result = runner.attach(rows, [answers], refused_rows=failed_in_chunks)
        if not self.evidence:
            return result
        _report_evidence(runner, result)
        own = F.col("answer_0" if self.options.get("details") else "answer_0.value")
        return replace(
            result, shown=result.table(new={self.output: own, f"{self.output}_evidence": F.col("answer_0.evidence")})
        )

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        priced = super().priced(runner, df, recipes)
        (requests,), recipe = priced.requests, recipes[self.output]
        wholes, chunks = self._split(runner, requests)
        if chunks is None:
            return priced
        assert isinstance(recipe, DocumentRecipe)
        load = plan.Load.of(*runner.workspace.totals(wholes, **plan.MEASURES))
        long = requests.load.requests - load.requests
        short = replace(requests, frame=wholes, load=load, count=requests.count - long, rows=requests.rows - long)
        of_chunks = runner.requests(runner.read(chunks, {"answer": ChunkRecipe.of(recipe)}))
        advice = "Where a long document's chunks disagree about a field, a short request more decides it."
        return replace(priced, requests=[short, of_chunks], advice=advice)

    @property
    def about(self) -> dict[str, object]:
        given = {"instruction": self.instruction, "evidence": self.evidence, "chunk_tokens": self.chunk_tokens}
        return {
            "verb": self.verb,
            "template": self.template,
            "options": {name: one for name, one in given.items() if one},
        }

    def _split(self, runner: Runner, requests: Requests) -> tuple[DataFrame, DataFrame | None]:
        """Returns the requests that go as they are, and the chunks of the others if there are any."""
        workspace, deployment, recipe = runner.workspace, runner.deployment, requests.parts[0].recipe
        assert isinstance(recipe, DocumentRecipe)
        # A token is at least a byte. If one of these is refused all the same, it is split then.
        surely_fits = min((deployment.info.max_model_len or _SMALLEST_USUAL_CONTEXT) // 2, self.chunk_tokens or 1 << 30)
        doubtful = requests.frame.where(f"octet_length(request) > {surely_fits}")
        load = plan.Load.of(*workspace.totals(doubtful, **plan.MEASURES)) if requests.load.requests else requests.load
        if not load.requests:
            return requests.frame, None
        with session_settings.tuned(workspace.spark, session_settings.for_requests(load.mean_bytes * load.skew, 1)):
            spread = doubtful.repartition(min(load.requests, deployment.capacity.slots), *IDENTITY)
            chunks = workspace.keep(_chunks_of(spread, recipe, deployment.connector))
            if not workspace.totals(chunks, chunks="count(*)").chunks:
                return requests.frame, None
        long = chunks.where("number = 0").select(*IDENTITY)
        return workspace.keep(requests.frame.join(long.hint("merge"), list(IDENTITY), "left_anti")), chunks


def _of_long_documents(runner: Runner, chunks: DataFrame, recipe: DocumentRecipe) -> tuple[DataFrame, int]:
    """Returns each document's IDENTITY and `answer`, and how many have failed in a chunk that was paid for.

    A document with a failed chunk has that chunk's error, and is not merged.
    """
    answered = runner.ask(Stage(chunks, ChunkRecipe.of(recipe), "chunk", counts_as_rows=False)).frame
    in_order = "array_join(sort_array(collect_list(struct(number, chunk.value))).value, ',')"
    aggregates = F.expr(f"concat('[', {in_order}, ']') as json"), F.expr("min(chunk.error) as error")
    each = runner.workspace.keep(answered.groupBy(*IDENTITY).agg(*aggregates, *columns.costs_of_parts("chunk")))
    merged = runner.ask(Stage(each.where("error is null").drop("error"), MergeRecipe.of(recipe), "answer")).frame
    failure = runner.failure(recipe, F.col("error"), F.concat_ws(" ", "key", "draw")).withField("reused", F.lit(True))
    failed = each.where("error is not null").withColumn("answer", failure).drop("error")
    answers = merged.unionByName(failed).select(*IDENTITY, columns.with_costs_of_parts(F.col("answer")).alias("answer"))
    return answers, runner.workspace.totals(each, failed="count_if(error is not null and not all_reused)").failed


def _report_evidence(runner: Runner, result: Result) -> None:
    evidence = "coalesce(answer_0.evidence, array())"
    found = runner.workspace.totals(
        result.rows, given=f"sum(size({evidence}))", absent=f"sum(size(filter({evidence}, one -> one.start is null)))"
    )
    if found.absent:
        logger.warning(
            "%s of %s not found in the text, so those values may be invented. Their offsets are null.",
            *(f"{found.absent:,}", counted(found.given, "quote")),
        )
    else:
        logger.info("%s, all found in the text.", counted(found.given or 0, "quote"))


def _chunks_of(requests: DataFrame, recipe: DocumentRecipe, connector: Connector) -> DataFrame:
    """Returns each chunk's `number`, the Chunk as `json`, and its document's IDENTITY. One that fits has no chunks."""

    def cutter(transport: Transport) -> Cut:
        answerer, encode = recipe.answerer(transport), msgspec.json.Encoder(decimal_format="number").encode

        async def cut(request: list[str]) -> list[str]:
            try:
                return [encode(one).decode() for one in await answerer.chunks(inputs.decode(*request))]
            except RowError:  # it goes as a whole, and fails there or is split when it is refused
                return []

        return cut

    return cut_texts(requests.selectExpr(*IDENTITY, "array(request) as texts"), cutter, connector).withColumnRenamed(
        "text", "json"
    )
