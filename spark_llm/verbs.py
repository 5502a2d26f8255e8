"""The verbs that a ServerManager and an Endpoint share."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast
from weakref import WeakKeyDictionary

from spark_llm.errors import first_line, unwrap
from spark_llm.stats import CallReport, Stats

if TYPE_CHECKING:
    from openai import OpenAI
    from pyspark.sql import Column, DataFrame
    from typing_extensions import Unpack

    from spark_llm.execution.task import Task
    from spark_llm.operators.estimate.estimate import Estimate
    from spark_llm.operators.matching.compared import Paired
    from spark_llm.operators.summarize.task import Columns
    from spark_llm.operators.udf.function import LLMFunction
    from spark_llm.requests.options import BatchOptions, CommonOptions, EmbedOptions, TextOptions
    from spark_llm.serving.driver.backends import Backend

Location = str | os.PathLike[str] | None
Self = TypeVar("Self", bound="Verbs")
Method = TypeVar("Method", bound=Callable[..., Any])


class _OfThisThread(threading.local):
    """Kept apart from the managers, which are pickled into tasks."""

    def __init__(self) -> None:
        self.last_calls: WeakKeyDictionary[Verbs, CallReport] = WeakKeyDictionary()


_of_this_thread = _OfThisThread()


def _runs_at_once(verb: Method) -> Method:
    """Has a verb begin a new `last_call`, so that one which is refused does not leave the report of another."""

    @wraps(verb)
    def call(self: Verbs, *arguments: Any, **options: Any) -> Any:
        self._record(CallReport(verb=verb.__name__))
        return verb(self, *arguments, **options)

    return cast(Method, call)


class Verbs:
    """Each operator is imported on first use, since pandas and pyspark.sql take a second to load."""

    _backend: Backend

    def udf(self, template: str | None = None, **options: Unpack[TextOptions]) -> LLMFunction:
        """Returns a function of columns that gives a column of answers, whenever Spark evaluates it.

        `template` names the columns that make the prompt. Without one, the function's argument is the prompt, or an
        array of chat messages. docs/api.md lists the options.

            df.withColumn("answer", llm.udf("Summarise: {review}", max_tokens=64)())
        """
        from spark_llm.operators.udf.function import udf

        return udf(self._backend, template, options)

    def embed_udf(self, **options: Unpack[EmbedOptions]) -> LLMFunction:
        """Returns a function from a column of texts to a lazy `array<float>` column.

        Example: `df.withColumn("vector", llm.embed_udf()("text"))`
        """
        from spark_llm.operators.udf.function import embed_udf

        return embed_udf(self._backend, options)

    def score_udf(self, **options: Unpack[CommonOptions]) -> LLMFunction:
        """Returns a function from a query column and a document column to a lazy column of relevance scores.

        Example: `df.withColumn("score", llm.score_udf()("query", "document"))`
        """
        from spark_llm.operators.udf.function import score_udf

        return score_udf(self._backend, options)

    @_runs_at_once
    def generate(
        self,
        df: DataFrame,
        template: str,
        *,
        output: str = "answer",
        checkpoint: Location = None,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[TextOptions],
    ) -> DataFrame:
        """Runs now and returns `df` with the answers to `template` in the column `output`. Equal rows are sent once.

        With `checkpoint`, answers are committed there about every `checkpoint_interval` seconds, and the same
        call later goes on from them. The result is kept there too; without, it lives in the executors' storage.
        A call that needs more than `max_requests` requests raises before it sends them. With `retry_errors`, the
        failures in the checkpoint are asked about again.

            llm.generate(df, "Summarise: {review}", checkpoint="s3a://bucket/summaries")
        """
        from spark_llm.operators.generate import Generate

        task = Generate(template=template, output=output, options=options)
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def with_columns(
        self,
        df: DataFrame,
        columns: Mapping[str, LLMFunction],
        checkpoint: Location = None,
        *,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
    ) -> DataFrame:
        """Runs now and returns `df` with a column for each UDF, in one pass. It saves and resumes as `generate` does.

        The GPU reads a long field once if every template begins with it:

            llm.with_columns(df, {"summary": llm.udf("{doc}\\nSummarise."), "mood": llm.udf("{doc}\\nMood?")})
        """
        from spark_llm.operators.with_columns import WithColumns

        task = WithColumns(columns=columns, connector=self._backend.connector)
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def embed(
        self,
        df: DataFrame,
        template: str,
        output: str = "embedding",
        checkpoint: Location = None,
        dimensions: int | None = None,
        *,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[CommonOptions],
    ) -> DataFrame:
        """Runs now and returns `df` with the embedding of `template` in the `array<float>` column `output`.

        `dimensions` asks for shorter vectors. It saves and resumes as `generate` does.

            llm.embed(df, "{title}: {body}")
        """
        from spark_llm.operators.embed import Embed

        task = Embed(template=template, output=output, options={**options, "dimensions": dimensions})
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def extract(
        self,
        df: DataFrame,
        template: str,
        schema: Any,
        *,
        output: str = "fields",
        instruction: str | None = None,
        evidence: bool = False,
        composed: Sequence[str] | None = None,
        min_probability: float | None = None,
        max_withheld_rate: float = 0.9,
        chunk_tokens: int | None = None,
        checkpoint: Location = None,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Any,
    ) -> DataFrame:
        """Runs now and returns `df` with the fields of `schema` that each row's text states, however long it is.

        A value is null unless the text supports it, or its field is `composed`. So is one that is less likely than
        `min_probability`. With `evidence`, a column `<output>_evidence` has each value's quote and place, and whether
        it was kept. The call stops if a field is withheld in more than `max_withheld_rate` of its first rows.

            llm.extract(df, "{invoice}", "vendor string COMMENT 'who issued it', total double", evidence=True)
        """
        from spark_llm.operators.extract.task import Extract

        task = Extract(
            template=template,
            output=output,
            instruction=instruction,
            evidence=evidence,
            composed=composed,
            min_probability=min_probability,
            max_withheld_rate=max_withheld_rate,
            chunk_tokens=chunk_tokens,
            options={**options, "schema": schema},
        )
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def classify(
        self,
        df: DataFrame,
        template: str,
        labels: Sequence[str] | Mapping[str, str],
        output: str = "label",
        agreement: float | None = None,
        confidence: float = 0.95,
        features: Column | str | None = None,
        *,
        calibrate: bool | DataFrame = False,
        checkpoint: Location = None,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[TextOptions],
    ) -> DataFrame:
        """Runs now and returns `df` with one of `labels` for each row. The verb tells the model the labels.

        With `agreement`, a cheap classifier decides the rows that it is sure of. With probability `confidence`, at
        least that share of the rows get the label that the model would have given. The classifier reads the
        template's fields, or the column of embeddings that `features` names.

        `calibrate` takes out the model's leaning towards some labels. Pass True, or about 30 rows with the template's
        columns and the right answer in a column `label`.

            llm.classify(df, "{ticket}", {"billing": "charges and refunds", "bug": "it is broken"}, agreement=0.95)
        """
        from spark_llm.operators.labels.classify import Classify

        task = Classify(
            template=template,
            labels=labels,
            output=output,
            agreement=agreement,
            calibrate=calibrate,
            confidence=confidence,
            features=features,
            options=options,
        )
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def filter(
        self,
        df: DataFrame,
        question: str,
        recall: float | None = None,
        precision: float | None = None,
        confidence: float = 0.95,
        *,
        features: Column | str | None = None,
        calibrate: bool | DataFrame = False,
        probability: str | None = None,
        threshold: float = 0.5,
        checkpoint: Location = None,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[TextOptions],
    ) -> DataFrame:
        """Runs now and returns the rows of `df` for which the model answers the template `question` with yes.

        With targets, a cheap classifier takes the clear cases. With probability `confidence`, the result has at least
        `recall` of the rows that the model would keep, and the model would keep at least `precision` of the result.

        A row is kept if its probability of yes is at least `threshold`, and `probability` names a new column for
        that. `calibrate` is as in `classify`, with True or False in the column `label`.

            llm.filter(df, "{review}\\n\\nDoes this review mention a safety risk?", recall=0.95, precision=0.9)
        """
        from spark_llm.operators.labels.filter import Filter

        task = Filter(
            template=question,
            recall=recall,
            precision=precision,
            calibrate=calibrate,
            probability=probability,
            threshold=threshold,
            confidence=confidence,
            features=features,
            options=options,
        )
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def join(
        self,
        left: DataFrame,
        right: DataFrame,
        question: str,
        *,
        recall: float | None = None,
        candidates: int | None = None,
        features: Paired | None = None,
        on: Paired | list[Paired] | None = None,
        how: Literal["inner", "left"] = "inner",
        confidence: float = 0.95,
        calibrate: bool | DataFrame = False,
        probability: str | None = None,
        threshold: float = 0.5,
        best: bool = False,
        trial: bool = True,
        checkpoint: Location = None,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[TextOptions],
    ) -> DataFrame:
        """Runs now and returns the pairs of rows, as structs `left` and `right`, for which `question` gets a yes.

        Each left row's `candidates` are its nearest right rows, by the letters of the question's fields or by the
        embeddings in `features`. `on` names columns that must be equal. With `recall`, the model gets only some of
        the candidates, and with probability `confidence` the result has that share of those that it would accept.
        `best=True` gives a left row at most one match. Labelled pairs in `calibrate` decide whom to believe.

            llm.join(shop_a, shop_b, "A: {left.title}\\nB: {right.name}\\nAre A and B the same product?", recall=0.95)
        """
        from spark_llm.operators.matching.join import Join

        task = Join(
            right=right,
            template=question,
            recall=recall,
            candidates=candidates,
            features=features,
            on=on,
            how=how,
            confidence=confidence,
            calibrate=calibrate,
            probability=probability,
            threshold=threshold,
            best=best,
            trial=trial,
            options=options,
        )
        return self._run(task, left, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def deduplicate(
        self,
        df: DataFrame,
        question: str,
        *,
        output: str = "group",
        recall: float | None = None,
        candidates: int | None = None,
        features: Column | str | None = None,
        on: Columns = None,
        confidence: float = 0.95,
        calibrate: bool | DataFrame = False,
        threshold: float = 0.5,
        trial: bool = True,
        checkpoint: Location = None,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[TextOptions],
    ) -> DataFrame:
        """Runs now and returns `df` with a column `output`, which is equal for rows that are the same thing.

        It finds pairs as `join` does, and merges two groups only if nearly all answers across them are a yes.

            same = "A: {left.title}\\nB: {right.title}\\nAre A and B the same product?"
            llm.deduplicate(products, same, recall=0.95).dropDuplicates(["group"])
        """
        from spark_llm.operators.matching.deduplicate import Deduplicate

        task = Deduplicate(
            template=question,
            output=output,
            recall=recall,
            candidates=candidates,
            features=features,
            on=on,
            confidence=confidence,
            calibrate=calibrate,
            threshold=threshold,
            trial=trial,
            options=options,
        )
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def summarize(
        self,
        df: DataFrame,
        template: str,
        instruction: str,
        by: Columns = None,
        output: str = "summary",
        order_by: Columns = None,
        chunk_tokens: int | None = None,
        *,
        checkpoint: Location = None,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[TextOptions],
    ) -> DataFrame:
        """Runs now and returns the columns of `by` with one answer to `instruction` for each group, however large.

        `template` gives each row's text, and `order_by` their order. A request holds at most `chunk_tokens` of text,
        by default what the context has room for.

            llm.summarize(df, "{review}", "List the main complaints.", by="product")
        """
        from spark_llm.operators.summarize.task import Summarize

        task = Summarize(
            template=template,
            instruction=instruction,
            by=by,
            output=output,
            order_by=order_by,
            chunk_tokens=chunk_tokens,
            options=options,
        )
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def batch(
        self,
        df: DataFrame,
        checkpoint: Location = None,
        *,
        checkpoint_interval: float = 180.0,
        max_requests: int | None = None,
        retry_errors: bool = False,
        **options: Unpack[BatchOptions],
    ) -> DataFrame:
        """Runs requests in OpenAI's batch format now, and returns `id`, `custom_id`, `response` and `error` for each.

        `df` has the lines in a column `value`, or the columns `custom_id`, `url` and `body`. `response.body` is JSON.

            llm.batch(spark.read.text("requests.jsonl"))
        """
        from spark_llm.operators.batch.task import Batch

        task = Batch(options=options)
        return self._run(task, df, checkpoint, checkpoint_interval, max_requests, retry_errors)

    @_runs_at_once
    def chunk(self, df: DataFrame, column: Column | str, *, tokens: int | None = None, overlap: int = 0) -> DataFrame:
        """Runs now and returns a row for each piece of `column`, with the other columns and a struct `chunk`.

        That has the piece's `text`, `index`, `start` and `end`, and its `page` where `df` has `page_starts`. A piece
        has at most `tokens` of the model's tokens, by default what its context holds, and repeats up to `overlap`.

            llm.embed(llm.chunk(documents, "text", tokens=400, overlap=40), "{chunk.text}")
        """
        from spark_llm.operators.documents.chunk import chunk

        return chunk(self._backend, df, column, tokens, overlap, self._record)

    @_runs_at_once
    def estimate(
        self,
        df: DataFrame | None = None,
        template: str | Mapping[str, LLMFunction] | None = None,
        *,
        verb: str | None = None,
        checkpoint: Location = None,
        rows: int | None = None,
        servers: int | None = None,
        price_per_gpu_hour: float | None = None,
        **arguments: Any,
    ) -> Estimate:
        """Returns what a verb would cost with these arguments. One server answers a sample, at a bounded cost.

        Without `verb`, that is the one which the arguments fit. With `checkpoint`, only what that lacks is priced.
        `rows` takes `df` for a sample of a table of that size, and `servers` prices the job on so many.

            print(llm.estimate(df.limit(200), "Summarise: {review}", rows=50_000_000, servers=80, price_per_gpu_hour=3))
        """
        from spark_llm.operators.estimate.estimate import Job, estimate_call

        job = Job(rows, servers, price_per_gpu_hour)
        given = {"df": df, "template": template, "checkpoint": checkpoint, **arguments}
        return estimate_call(self._backend, verb, given, job, self._record)

    def openai_client(self, **options: Any) -> OpenAI:
        """Returns a client for calls of your own; `options` go to `openai.OpenAI`. Close it when done.

        For a ServerManager it works only inside a Spark task, and reaches that executor's server.

            with llm.openai_client() as client:
                client.chat.completions.create(model=model, messages=messages)
        """
        import openai

        address = self._backend.connector.address()
        if address.is_local:
            # Newer releases of openai are built on a fork of httpx, and take only its transports.
            library = importlib.import_module(openai.DefaultHttpxClient.__mro__[1].__module__.split(".")[0])
            transport = library.HTTPTransport(uds=address.socket)
            options.setdefault("http_client", openai.DefaultHttpxClient(transport=transport, trust_env=False))
        if address.api_version:
            options = {
                "default_query": {"api-version": address.api_version},
                "default_headers": address.headers,
                **options,
            }
        return openai.OpenAI(base_url=address.url + "/v1" * address.has_v1, api_key=address.key() or "none", **options)

    def stats(self) -> Stats:
        """Returns the rows, tokens, retries and errors so far, as in `llm.stats().completion_tokens`."""
        monitor = self._backend.monitor(fresh=True)
        monitor.progress.update(now=True)
        return monitor.stats()

    @property
    def last_call(self) -> CallReport | None:
        """What this thread's last call has done and cost, even if it raised. None before the first.

        Example: `llm.last_call.gpu_seconds`, `llm.last_call.failed.show()` or `llm.last_call.to_dict()`
        """
        return _of_this_thread.last_calls.get(self)

    def _record(self, report: CallReport) -> None:
        _of_this_thread.last_calls[self] = report

    def _run(
        self,
        task: Task,
        df: DataFrame,
        checkpoint: Location,
        interval: float,
        max_requests: int | None,
        retry_errors: bool,
    ) -> DataFrame:
        from spark_llm.execution.task import call_settings

        settings = call_settings(checkpoint, interval, max_requests, retry_errors)
        return task.call(self._backend, df, settings, self._record).judged()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if ours := unwrap(error):
            raise ours from None
        if error and "UNRESOLVED_COLUMN" in (cause := first_line(error)) and hasattr(error, "add_note"):
            error.add_note(f"\n{cause}")  # Spark's own line is far above, before its plan
        if error is None:
            for rate in self._backend.monitor().error_rates.of_unfinished_stages():
                rate.check()
