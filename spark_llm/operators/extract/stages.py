"""The steps of one call of `extract` on Spark."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError, RowError
from spark_llm.execution import plan
from spark_llm.execution.cutting import Cut, cut_texts
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Requests, Rows, Runner, Stage
from spark_llm.operators.extract import checking
from spark_llm.operators.extract.recipes import ChunkRecipe, DocumentRecipe, DoubtRecipe, EarlierMergeRecipe
from spark_llm.requests.frames import columns, inputs
from spark_llm.requests.frames.columns import IDENTITY, RECORD
from spark_llm.serving.connectors import Connector
from spark_llm.spark import session_settings
from spark_llm.spark.frames import union
from spark_llm.transport.messages import Transport

_SMALLEST_USUAL_CONTEXT = 2048
_FIRST_ROWS = 32
_DOCUMENT = {**RECORD, "is_stored": "boolean", **checking.INPUTS}
"""The columns that `checking` takes."""
_IN_ORDER = "concat('[', array_join(sort_array(collect_list(struct(number, {} as json))).json, ','), ']')"


@dataclass(frozen=True)
class Chunks:
    rows: Rows
    requests: Requests


class Extraction:
    """Making one reads the input, looks it up in the store, and cuts the long documents."""

    def __init__(self, runner: Runner, df: DataFrame, recipe: DocumentRecipe) -> None:
        self._runner = runner
        self._workspace = runner.workspace
        self._recipe = recipe
        self.rows = runner.read(df, {"answer": recipe})
        self.requests = runner.requests(self.rows)
        self._first_keys = self._some_keys()
        self.wholes = self.requests.frame
        """The requests that go as they are."""
        self.chunks: Chunks | None = None
        if (cut := self._cut()) is not None:
            long = cut.where("number = 0").select(*IDENTITY)
            self.wholes = self._workspace.keep(self.wholes.join(long.hint("merge"), list(IDENTITY), "left_anti"))
            rows = runner.read(cut, {"chunk": ChunkRecipe.of(recipe)}, {"is_later": ~self._is_first})
            self.chunks = Chunks(rows, runner.requests(rows))

    def load_of_wholes(self) -> plan.Load:
        if self.chunks is None:
            return self.requests.load
        return plan.Load.of(*self._workspace.totals(self.wholes, **plan.MEASURES))

    def run(self, max_withheld_rate: float) -> Result:
        """Returns a result whose one new column has the `details` of DocumentRecipe."""
        to_send = self.load_of_wholes().requests + (self.chunks.requests.load.requests if self.chunks else 0)
        self._runner.check_max_requests(to_send)
        if self._first_keys and to_send > 2 * _FIRST_ROWS and max_withheld_rate < 1:
            self._resolve(self._is_first, ~F.col("is_later"))
            self._check_first_rows(max_withheld_rate)
            self._resolve(~self._is_first, F.col("is_later"))
        else:
            self._resolve(None, None)
        chunks = self._answered_chunks()
        records, asked = self._settled(self._documents(chunks), chunks)
        answers = self._runner.as_details(records, self._recipe)
        paid_in_chunks = 0
        if parts := [one.select(*IDENTITY, "part") for one in (chunks, *asked) if one is not None]:
            costs = self._workspace.keep(union(parts).groupBy(*IDENTITY).agg(*columns.costs_of_parts("part")))
            answers = answers.join(costs.hint("merge"), list(IDENTITY), "left")
            answers = answers.select(*IDENTITY, columns.with_costs_of_parts(F.col("answer")).alias("answer"))
            long = costs.join(self.wholes.hint("merge"), list(IDENTITY), "left_anti")
            paid_in_chunks = self._workspace.totals(long, paid="count_if(not all_reused)").paid
        counts = {"withheld_values": "sum(size(coalesce(answer_0.withheld, array())))"}
        return self._runner.attach(self.rows, [answers], rows_without_request=paid_in_chunks, counts=counts)

    def _some_keys(self) -> list[str]:
        """Returns the keys of the documents that go first. They are hashes, so the lowest are a fair sample."""
        if self.requests.load.requests <= 2 * _FIRST_ROWS:
            return []
        lowest = self.requests.frame.select("key").orderBy("key").limit(_FIRST_ROWS)
        return [row.key for row in lowest.collect()]

    @property
    def _is_first(self) -> Column:
        return F.col("key").isin(self._first_keys)

    def _cut(self) -> DataFrame | None:
        """Returns the chunks of the documents that do not fit one request, if there are any."""
        workspace, deployment, recipe = self._workspace, self._runner.deployment, self._recipe
        if not self.requests.load.requests:
            return None
        # A token is at least a byte. If one of these is refused all the same, it is split then.
        surely_fits = min(
            (deployment.info.max_model_len or _SMALLEST_USUAL_CONTEXT) // 2, recipe.chunk_tokens or 1 << 30
        )
        doubtful = self.requests.frame.where(f"octet_length(request) > {surely_fits}")
        load = plan.Load.of(*workspace.totals(doubtful, **plan.MEASURES))
        if not load.requests:
            return None
        with session_settings.tuned(workspace.spark, session_settings.for_requests(load.mean_bytes * load.skew, 1)):
            spread = doubtful.repartition(min(load.requests, deployment.capacity.slots), *IDENTITY)
            chunks = workspace.keep(_chunks_of(spread, recipe, deployment.connector))
            return chunks if workspace.count(chunks) else None

    def _resolve(self, of_wholes: Column | None, of_chunks: Column | None) -> None:
        """Sends the requests that meet these conditions, or all of them."""
        some = self.wholes if of_wholes is None else self.wholes.where(of_wholes)
        self._runner.resolve(self.requests, None if some is self.requests.frame else some)
        if self.chunks:
            requests = self.chunks.requests
            self._runner.resolve(
                requests, None if of_chunks is None else requests.frame.where(of_chunks), counts_as_rows=False
            )

    def _check_first_rows(self, max_withheld_rate: float) -> None:
        """Raises ConfigError if a field is withheld in too many of them, since the rest would be paid for in vain."""
        documents = self._documents(self._answered_chunks(only=self._is_first)).where(self._is_first)
        checked, _ = self._checked(documents)
        lost = [row.lost_fields for row in checked.where("lost_fields is not null").select("lost_fields").collect()]
        names = sorted({name for fields in lost for name in fields})
        counts = {name: sum(name in fields for fields in lost) for name in names}
        if len(lost) >= _FIRST_ROWS // 2 and (
            names := [one for one in names if counts[one] > max_withheld_rate * len(lost)]
        ):
            composed = [*self._recipe.field_schema.composed, *names]
            raise ConfigError(
                f"In {counts[names[0]]} of the first {len(lost)} rows, the text does not support the model's value for "
                f"{names[0]}, so the other rows were not sent. If the model is to word it itself, pass "
                f"composed={composed!r}. If few documents state it, pass max_withheld_rate=1 to go on."
            )

    def _answered_chunks(self, only: Column | None = None) -> DataFrame | None:
        """Returns each chunk with its `details` as `part`."""
        if self.chunks is None:
            return None
        answered = self._runner.answered(self.chunks.rows, self.chunks.requests, "part").drop("json", "bare_json")
        return self._workspace.keep(answered if only is None else answered.where(only))

    def _documents(self, chunks: DataFrame | None) -> DataFrame:
        """Returns each document's unchecked record, with what the check needs beside it."""
        (part,) = self.requests.parts
        records = _with_columns(self._runner.records(self.requests, part))
        if chunks is not None:
            stored = """concat('{"bare_places":', bare_places, ',"stored":', part.value, '}')"""
            failure = "if(part.error is null, null, struct(number, part.error, part.text, part.finish_reason))"
            aggregates = (
                f"{_IN_ORDER.format(stored)} as chunks",
                f"min({failure}) as failed",
                "max(part.origin.call) call",
            )
            long = chunks.groupBy(*IDENTITY).agg(*map(F.expr, aggregates))
            long = long.selectExpr(
                *IDENTITY,
                *("chunks", "call", "true as is_stored", "false as truncated"),
                *("failed.error.kind as error_kind", "failed.error.message as error_message"),
                "if(failed is null, '', failed.text) as text",
                "if(failed is null, 'stop', failed.finish_reason) as finish_reason",
            )
            records = records.unionByName(_with_columns(long))
        named = [f"{part.name(name)} as {name}" for name in (*IDENTITY, "request")]
        texts = self.rows.frame.selectExpr(*named).groupBy(*IDENTITY).agg(F.first("request").alias("request"))
        return records.drop("request").join(texts.hint("merge"), list(IDENTITY)).select(*_DOCUMENT)

    def _checked(self, documents: DataFrame) -> tuple[DataFrame, int]:
        """Returns the checked documents, and how many of them have open questions."""
        workspace = self._workspace
        # No server waits for these batches, so they can be larger than those of requests.
        with session_settings.tuned(workspace.spark, session_settings.for_requests(self.rows.typical_bytes / 16, 1)):
            schema = columns.ddl({**_DOCUMENT, **checking.OUTPUTS})
            checked = workspace.keep(documents.mapInArrow(partial(checking.check_batches, self._recipe), schema))
            return checked, workspace.totals(checked, in_doubt="count_if(size(questions) > 0)").in_doubt

    def _settled(self, documents: DataFrame, chunks: DataFrame | None) -> tuple[DataFrame, Sequence[DataFrame]]:
        """Checks the documents, and asks about their doubts until none is left.

        It returns their records, and each round's questions with their `details` as `part`.
        """
        checked, in_doubt = self._checked(documents)
        finished, asked, earlier = [], [], self._earlier_values(chunks)
        while in_doubt:
            finished.append(checked.where("size(questions) = 0"))
            doubtful = checked.where("size(questions) > 0")
            if earlier is not None:
                known, earlier = earlier, None
            else:
                questions = doubtful.selectExpr(*IDENTITY, "explode(array_distinct(questions)) as json")
                answered = self._runner.ask(
                    Stage(questions, DoubtRecipe.of(self._recipe), "part", counts_as_rows=False)
                )
                asked.append(self._workspace.keep(answered.frame.selectExpr(*IDENTITY, "sha2(json, 256) hash", "part")))
                answers = "to_json(collect_list(struct(hash, part.value, part.error.kind, part.error.message))) answers"
                known = union(asked).groupBy(*IDENTITY).agg(F.expr(answers))
            doubtful = doubtful.drop(known.columns[-1]).join(known.hint("merge"), list(IDENTITY), "left")
            checked, in_doubt = self._checked(doubtful.select(*_DOCUMENT))
        return union([*finished, checked]), asked

    def _earlier_values(self, chunks: DataFrame | None) -> DataFrame | None:
        """Returns the `earlier_value` that release 0.1.0 has merged for each long document, if the store has any."""
        runner, own = self._runner, self._recipe.has_evidence
        recipes = [EarlierMergeRecipe.of(self._recipe, had_evidence=one) for one in (own, not own)]
        if chunks is None or not (stored := [one for one in recipes if runner.store.has_answers(runner.part_of(one))]):
            return None
        merges = chunks.groupBy(*IDENTITY).agg(F.expr(f"{_IN_ORDER.format('part.value')} as json"))
        rows = runner.read(merges, {"merged": stored[0]})
        requests = runner.requests(rows)
        found = runner.joined(rows, [runner.answers(requests, requests.parts[0])])
        return found.select(*(f"c{at}" for at in range(len(IDENTITY))), "answer_0.text").toDF(
            *IDENTITY, "earlier_value"
        )


def _with_columns(frame: DataFrame) -> DataFrame:
    """Gives a frame the columns of a document, of which those that it lacks are null."""
    own = set(frame.columns)
    return frame.selectExpr(
        *(name if name in own else f"cast(null as {kind}) {name}" for name, kind in _DOCUMENT.items())
    )


def _chunks_of(requests: DataFrame, recipe: DocumentRecipe, connector: Connector) -> DataFrame:
    """Returns each chunk's `number`, the Chunk as `json`, and its document's IDENTITY. One that fits has no chunks.

    `bare_json` and `bare_places` are those of the chunk in the form of release 0.1.0.
    """

    def cutter(transport: Transport) -> Cut:
        answerer, encode = recipe.answerer(transport), msgspec.json.Encoder(decimal_format="number").encode

        async def cut(request: list[str]) -> list[str]:
            try:
                cuts = await answerer.cut(inputs.decode(*request))
            except RowError:  # it goes as a whole, and fails there or is split when it is refused
                return []
            # No line break is left in JSON.
            lines = ((chunk, bare, [one.place for one in bare.segments]) for chunk, bare in cuts)
            return [b"\n".join(map(encode, each)).decode() for each in lines]

        return cut

    chunks = cut_texts(requests.selectExpr(*IDENTITY, "array(request) as texts"), cutter, connector)
    lines = [F.split("text", "\n")[at].alias(name) for at, name in enumerate(("json", "bare_json", "bare_places"))]
    return chunks.select(*IDENTITY, "number", *lines)
