"""`summarize`: one answer for each group. A large group is answered in parts, which are combined in a tree."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.display import counted
from spark_llm.errors import ROW_ERROR_KINDS, ConfigError, leaving_task
from spark_llm.execution.outcome import Outcome, Result
from spark_llm.execution.runner import Checksum, Runner, Stage, Tally
from spark_llm.execution.task import (
    ColumnNames,
    Preview,
    Priced,
    Task,
    argument,
    check_chunk_tokens,
    check_new_column,
    chunk_tokens_argument,
    output_argument,
)
from spark_llm.operators.summarize import chunks
from spark_llm.operators.summarize.recipes import OF_A_PART, OF_ANSWERS, FinalRecipe, PartRecipe, bare_shots
from spark_llm.requests.frames import columns, inputs
from spark_llm.requests.frames.fixed_texts import refuse_fields_in
from spark_llm.requests.options import OF_FREE_ANSWERS, OPTIONS, Flag, TextOptions, is_column, names_of
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.requests.text.generation import USUAL_TOKENS
from spark_llm.requests.text.packing import CONTEXT_IF_UNKNOWN, LEAST_CHUNK_TOKENS, SEPARATOR
from spark_llm.requests.text_recipes import check_together, parse_template, text_recipe
from spark_llm.serving.connectors import Connector
from spark_llm.serving.driver.backends import Defaults
from spark_llm.spark import jobs, session_settings
from spark_llm.spark.frames import union
from spark_llm.stats import row_failure

Columns = Column | str | Sequence[Column | str] | None

_WHOLE_PROMPT = Template.parse("{prompt}")
_MUST_SHRINK_TO = 0.75


@dataclass(frozen=True, kw_only=True)
class Summarize(Task):
    """Write one `summary` for each group of rows."""

    verb = "summarize"
    keeps_failed_rows = False
    option_names = names_of(TextOptions, but=("images", "truncate", *OF_FREE_ANSWERS))

    instruction: str = argument(Flag(str, "What to do with each group's texts.", "TEXT"))
    by: Columns = argument(Flag(list, "The columns that make a group. Default: one group.", "A,B"), None)
    output: str = output_argument("summary")
    order_by: Columns = argument(Flag(list, "The order within a group. Default: the input's.", "A,B"), None)
    chunk_tokens: int | None = chunk_tokens_argument()

    def check(self) -> None:
        parse_template(self.template, self.options)
        check_together(self.options)
        if not isinstance(self.instruction, str) or not self.instruction.strip():
            raise ConfigError("instruction must say what to do with the texts, such as 'List the main complaints.'")
        check_chunk_tokens(self.chunk_tokens)
        for name, value in self.options.items():
            if OPTIONS[name].per_row and is_column(value):
                raise ConfigError(f"{name} cannot be a Column here, since a request holds many rows.")

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        """Returns the recipe of a row's text. Those of the requests follow from it."""
        refuse_fields_in("instruction", self.instruction, df.columns)
        _listed(df, self.order_by, "order_by")
        check_new_column(self.output, df.select(*_listed(df, self.by, "by")).columns)
        return {self.output: text_recipe(parse_template(self.template, self.options), self.options, defaults)}

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        tree = _Tree(self, runner, df, recipes[self.output])
        failures = [tree.refused]
        wholes = []
        parts = []
        level = tree.level(tree.texts, None)
        while level.part_count:
            wholes.append(level.wholes)
            answered = runner.workspace.keep(tree.answered(level.parts, tree.for_parts(level.wording)))
            parts.append(answered)
            failures.append(answered.where("answer.error is not null").selectExpr("group", "answer.error"))
            texts = tree.without(failures[-1], answered.selectExpr("group", "order", "answer.value as text"))
            level = tree.level(texts, level)
            failures += level.failures
        answers = tree.answered(union([*wholes, level.wholes]), tree.final)
        return tree.finish(answers, union(failures), parts)

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        tree = _Tree(self, runner, df, recipes[self.output])
        level = tree.level(tree.texts, None)
        stages = (level.wholes, tree.final), (level.parts, tree.for_parts(level.wording))
        requests = [runner.requests(runner.read(prompts, {"answer": recipe})) for prompts, recipe in stages]
        # A group with a new part needs a new answer, and each level has at most a third of the chunks of the last.
        new_parts = requests[1].load.requests
        return Priced(tree.seen.rows, requests, min(new_parts, level.split_groups) + math.floor(new_parts / 6))

    def preview(self, df: DataFrame, recipe: Recipe, count: int, characters: int) -> Preview:
        characters //= 2  # the instruction must show too
        by = _listed(df, self.by, "by")
        order_by = _listed(df, self.order_by, "order_by")
        rows = chunks.with_group(chunks.texts(df, recipe, by, order_by))
        place = "row_number() over (partition by group order by order, text) as place"
        starts = rows.where("text is not null").selectExpr("group", f"left(text, {characters + 1}) text", place)
        in_order = F.expr("sort_array(collect_list(struct(place, text))).text as texts")
        first = starts.where(f"place <= {characters}").groupBy("group").agg(in_order)
        texts = [SEPARATOR.join(row.texts) for row in first.orderBy("group").take(count)]
        shown = [text if len(text) <= characters else f"{text[:characters]} ..." for text in texts]
        size = f"{counted(rows.select('group').distinct().count(), 'group')} of {counted(df.count(), 'row')}"
        headline = f"{size} would be written to {{output}}."
        headline += " The first prompts, which are cut into parts if they are too long:"
        return Preview(headline, [f"{text}\n\n{self.instruction}" for text in shown])

    def respelt(self, tables: Sequence[ColumnNames]) -> Task:
        """Respells the columns, and has rows keep the input's order within a group."""
        task = super().respelt(tables)
        (table,) = tables
        assert isinstance(task, Summarize)
        by = [table.column(str(name)) for name in _as_list(self.by)]
        order_by = [table.column(str(name)) for name in _as_list(self.order_by)]
        return replace(task, by=by, order_by=[*order_by, table.position])

    def kept_columns(self, columns: Sequence[str]) -> Sequence[str]:
        return list(map(str, _as_list(self.by)))

    @property
    def about(self) -> dict[str, Any]:
        return {"verb": self.verb, "template": self.template, "options": {"instruction": self.instruction}}


def _as_list(given: Columns) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _listed(df: DataFrame, given: Columns, argument: str) -> list[Column]:
    listed = [inputs.column_of(df, one, argument) for one in _as_list(given)]
    for column in listed:
        inputs.check_resolves(df, column, f"{argument} takes columns or their names, without desc(). It has one")
    return listed


@dataclass(frozen=True)
class _Level:
    wholes: DataFrame
    """The `group`, `order` and `prompt` of each group that fits one chunk."""
    parts: DataFrame
    """The same for each chunk of the other groups."""
    wording: str
    part_count: int
    split_groups: int
    sizes: DataFrame
    """The `chunks` and `bytes` of each `group` that has parts."""
    failures: Sequence[DataFrame]
    """The `group` and `error` of those whose partial answers have not got shorter, if there are any."""


class _Tree:
    """One call's groups, on their way to one chunk each."""

    def __init__(self, task: Summarize, runner: Runner, df: DataFrame, recipe: Recipe) -> None:
        self._task = task
        self._runner = runner
        self._workspace = runner.workspace
        options = {name: value for name, value in recipe.options.items() if name != "where"}
        endings = f"\n\n{task.instruction}", OF_ANSWERS + task.instruction
        final = recipe.as_a(FinalRecipe, options={**options, "details": True}, template=_WHOLE_PROMPT, endings=endings)
        self.final = final.with_wording(endings[0])
        self._shots = recipe.shots
        self._budget = self._chunk_tokens()
        self.final = replace(self.final, of_parts=self.for_parts(OF_A_PART + task.instruction))
        by = _listed(df, task.by, "by")
        self._names = df.select(*by).columns
        texts = chunks.texts(df, recipe, by, _listed(df, task.order_by, "order_by"))
        self._rows = self._workspace.keep(chunks.with_group(texts), is_users_query=True)
        kinds = ", ".join(f"count_if(error.kind = '{kind}')" for kind in ROW_ERROR_KINDS)
        found = self._workspace.totals(
            self._rows,
            rows="count(*)",
            hashes="sum(hash)",
            size="sum(coalesce(octet_length(text), 0) + 100)",
            kinds=f"array({kinds})",
            example="min(error)",
        )
        if found.example and task.options.get("on_error") == "raise":
            raise row_failure(*found.example)
        self._size = found.size or 0
        self.seen = Checksum(found.rows, found.hashes or 0)
        self._counts = Counter(
            {f"error.{kind}": count for kind, count in zip(ROW_ERROR_KINDS, found.kinds, strict=True)}
        )
        self._refused_rows = self._counts["rows"] = self._counts.total()
        self.refused = self._rows.where("error is not null").select("group", "error")
        self._workspace.fit_to(self._size, runner.deployment.capacity.slots)
        self.texts = self._rows.where("text is not null").select("group", "order", "text")
        if self._refused_rows:
            self.texts = self.without(self.refused, self.texts)

    def without(self, failures: DataFrame, texts: DataFrame) -> DataFrame:
        """Leaves out the groups that lack a part, so that nothing more is paid for them."""
        return texts.join(failures.hint("merge"), "group", "left_anti")

    def level(self, texts: DataFrame, below: _Level | None) -> _Level:
        workspace = self._workspace
        segments = chunks.segments(texts, self._budget)
        settings = session_settings.for_requests(min(self._size, chunks.segment_bytes(self._budget)) / 64, 1)
        with session_settings.tuned(workspace.spark, settings):
            packed = workspace.keep(chunks.chunks(segments, self._budget, self._runner.deployment.connector))
            split_ones = packed.where("not is_whole").groupBy("group")
            sizes = split_ones.agg(F.expr("count(*) as chunks"), F.expr("sum(octet_length(text)) as bytes"))
            sizes = workspace.keep(_with_stuck_groups(sizes, below))
            count, split, stuck = workspace.totals(
                sizes,
                count="coalesce(sum(if(error is null, chunks, 0)), 0)",
                split="count_if(error is null)",
                stuck="count(error)",
            )
        failures = [sizes.where("error is not null").select("group", "error")] if stuck else []
        if failures:
            packed = self.without(failures[0], packed)

        def prompts(some: str, wording: str) -> DataFrame:
            return packed.where(some).select("group", "order", F.concat("text", F.lit(wording)).alias("prompt"))

        for_wholes = (OF_ANSWERS if below else "\n\n") + self._task.instruction
        for_parts = (OF_ANSWERS if below else OF_A_PART) + self._task.instruction
        wholes = prompts("is_whole", for_wholes)
        parts = prompts("not is_whole", for_parts)
        return _Level(wholes, parts, for_parts, count, split, sizes, failures)

    def for_parts(self, wording: str) -> PartRecipe:
        """Returns the recipe for partial answers. The user's limit and shape are those of the final answer alone."""
        options = {name: value for name, value in self.final.options.items() if name not in ("choices", "max_tokens")}
        # An answer in JSON, or a label, is no example of a partial answer.
        shots = () if self.final.schema or "choices" in self.final.options else self._shots
        return self.final.as_a(
            PartRecipe,
            schema=None,
            options=options,
            shots=shots,
            chunk_tokens=self._budget,
            wording=wording,
            stage_of=replace(self.final, of_parts=None),
        ).with_wording(wording)

    def answered(self, prompts: DataFrame, recipe: Recipe) -> DataFrame:
        """Returns each chunk's `group`, `order` and `answer`."""
        answered = self._runner.ask(Stage(prompts, recipe, "answer"))
        self._counts["rows"] += answered.rows
        return answered.frame.select("group", "order", "answer")

    def finish(self, answers: DataFrame, failures: DataFrame, parts: Sequence[DataFrame]) -> Result:
        """Returns the call's result. `parts` has the answers for each level's chunks."""
        failed = self._runner.failure(self.final, F.min("error"), F.col("group"))
        failures = failures.groupBy("group").agg(failed.alias("answer"))
        answers = answers.select("group", "answer").unionByName(failures)
        if parts and self._task.options.get("details"):
            costs = union(parts).groupBy("group").agg(*columns.costs_of_parts("answer"))
            # A group that failed in a part has made no request of its own.
            is_free = F.expr("answer.reused or (answer.origin.subject <=> group and all_reused is not null)")
            answer = columns.with_costs_of_parts(F.col("answer").withField("reused", is_free))
            answers = answers.join(costs.hint("merge"), "group", "left").select("group", answer.alias("answer"))
        aggregates = "first(keys) as keys", "count(*) as weight", "sum(hash) as hash", "count(text) > 0 as has_text"
        each = self._rows.groupBy("group").agg(*map(F.expr, aggregates))
        keys = [f"keys.k{at} as c{at}" for at in range(len(self._names))]
        done = each.join(answers.hint("merge"), "group", "left")
        done = done.selectExpr(
            *keys, "answer as answer_0", "weight", "hash", "has_text and answer is null as is_missing"
        )
        new = {self._task.output: (self._runner.part_of(self.final), self._task.options)}
        return self._runner.finish(done, self._names, new, self.seen, self._tally)

    def _tally(self, outcomes: Sequence[Outcome]) -> Tally:
        """Counts a request as a row, and also a row that failed before it became one."""
        counts = outcomes[0].counts.copy()
        del counts["rows"], counts["skipped"]
        return Tally(counts | self._counts, self._refused_rows)

    def _chunk_tokens(self) -> int:
        """Returns the most tokens of text in one chunk.

        A change here cuts other chunks, and so has every stored summary paid for again.
        """
        bare = replace(self.final, shots=bare_shots(self.final))
        measure = partial(_measure, self._runner.deployment.connector, bare, OF_ANSWERS + self._task.instruction)
        context, fixed = jobs.run_tasks(self._workspace.spark, measure, 1, "measure the instruction")[0]
        assumed_context = context or CONTEXT_IF_UNKNOWN
        answer = self.final.options.get("max_tokens") or min(USUAL_TOKENS, assumed_context // 8)
        room = assumed_context - fixed - answer - 8
        given = self._task.chunk_tokens
        budget: int = given if given and not context else min(room, given or room)
        if budget < LEAST_CHUNK_TOKENS or not fixed:
            raise ConfigError(
                f"The instruction and an answer of {answer:,} tokens leave no room for text in a context of "
                f"{assumed_context:,}. Lower max_tokens, or raise max_model_len or chunk_tokens."
            )
        return budget


def _with_stuck_groups(sizes: DataFrame, below: _Level | None) -> DataFrame:
    """Adds an `error` for each group whose partial answers are no fewer than its chunks were, and hardly shorter."""
    message = (
        "The partial answers do not get shorter: those for %s chunks fill %s chunks. Ask for a short answer in the "
        "instruction, or raise chunk_tokens."
    )
    if below is None:
        return sizes.selectExpr("*", "cast(null as struct<kind: string, message: string>) as error")
    before = below.sizes.selectExpr("group", "chunks as chunks_before", "bytes as bytes_before")
    is_stuck = F.expr(f"chunks >= chunks_before and bytes > {_MUST_SHRINK_TO} * bytes_before")
    said = F.format_string(message, "chunks_before", "chunks")
    error = F.when(is_stuck, F.struct(F.lit("invalid_output").alias("kind"), said.alias("message")))
    return sizes.join(before.hint("merge"), "group").select("group", "chunks", "bytes", error.alias("error"))


def _measure(connector: Connector, recipe: Recipe, wording: str) -> tuple[int | None, int]:
    """Returns the context, and the tokens of a prompt without any text: 0 if even that is too long."""

    async def ask() -> tuple[int | None, int]:
        async with connector.open() as transport:
            context = transport.info.max_model_len
            cost = await recipe.answerer(transport).cost([wording])
            tokens = cost[0] if cost else 0
            return context, tokens

    with leaving_task():
        return asyncio.run(ask())
