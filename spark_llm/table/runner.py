"""Runs recipes over a whole table: answers each distinct request once, and joins the answers back to every row."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

from pyspark import StorageLevel
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from spark_llm.display import duration
from spark_llm.driver.backends import Backend
from spark_llm.driver.executors import read_settings
from spark_llm.driver.jobs import Background
from spark_llm.errors import ConfigError, SparkLLMError, first_line, unwrap
from spark_llm.log import logger
from spark_llm.rows.answerer import row_failure
from spark_llm.rows.recipe import Recipe
from spark_llm.rows.text_recipe import TextRecipe
from spark_llm.stats import Counts, ErrorRate, Stats
from spark_llm.table import (
    checkpoint_commits,
    checkpoint_format_1,
    checkpoint_lookup,
    columns,
    executor_copies,
    plan,
    session_settings,
)
from spark_llm.table.checkpoint import Checkpoint
from spark_llm.table.columns import IDENTITY
from spark_llm.table.partition import to_records

_CHANGED = (
    "The input gave other rows when Spark had to read it again: it was changed during the call, or it is not the same "
    "each time. Write it to a table of its own first, then make the call on that."
)
_MISSING = (
    "Answers that this call committed cannot be read back from the checkpoint. Check that every node sees the same "
    "folder and that nothing deletes from it, then make the same call again."
)
_TRIES_AT_THE_RESULT = 4
_TOKENS = ("prompt_tokens", "completion_tokens")
_OF_THE_SERVERS = ("retries", "restarts", "prefix_cache_queries", "prefix_cache_hits")


class Runner:
    """One call of a verb. Use it in a `with` block, whose end frees its copies and logs its summary."""

    def __init__(self, spark: SparkSession, backend: Backend, checkpoint: str | None, interval: float) -> None:
        self.counts: Counter[str] = Counter()
        self._spark = spark
        self._backend = backend
        self._path = checkpoint
        self._interval = interval
        self._began = time.monotonic()
        self._cluster = read_settings(spark)
        self._is_local = self._cluster.manager == "local"
        # A second copy of what was paid for outlasts the loss of an executor.
        self._paid_for = StorageLevel.DISK_ONLY if self._is_local else StorageLevel.DISK_ONLY_2
        self._held = ExitStack()
        self.deployment = backend.deployment(spark)
        self._before = Counter(backend.monitor().counts.total)

    def __enter__(self) -> Runner:
        if self._path is None and self._cluster.can_resize:
            logger.warning(
                "This cluster can shrink, and without a checkpoint the answers live only on its executors. "
                "Pass checkpoint=, or write the result out at once."
            )
        self._held.enter_context(session_settings.tuned(self._spark, session_settings.for_planning(self._spark)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._held.close()
        if ours := unwrap(error):
            raise ours from None
        if error is None:
            meanwhile = Counter(self._backend.monitor().counts.total) - self._before
            summary = Stats.from_counts({**self.counts, **{name: meanwhile[name] for name in _OF_THE_SERVERS}})
            self._backend.monitor().rows_of_last_summary = summary.rows
            say = logger.warning if summary.errors else logger.info
            say("Done in %s. %s", duration(time.monotonic() - self._began), summary)

    def keep(self, frame: DataFrame, level: StorageLevel = StorageLevel.DISK_ONLY) -> DataFrame:
        """A copy that lasts until the call ends."""
        return self._held.enter_context(executor_copies.kept(frame, level, self._kept_in_checkpoint))

    def _kept_in_checkpoint(self, frame: DataFrame) -> AbstractContextManager[DataFrame]:
        if self._path is None:
            raise ConfigError(
                "This platform keeps no DataFrames, so the call needs a folder for its work. Pass checkpoint=, such as "
                "'/Volumes/catalog/schema/volume/run-1'."
            )
        return Checkpoint(self._spark, self._path).kept(frame)

    def detached(self, frame: DataFrame) -> DataFrame:
        """A copy that outlasts the call, kept where the results of `answer` are."""
        copy = self._copied(frame, None if self._path is None else Checkpoint(self._spark, self._path), self._paid_for)
        copy.count()  # a copy on the executors is made by the first action
        return copy

    def add_counts(self, counts: Mapping[str, int]) -> None:
        self.counts.update(counts)
        self._backend.monitor().add_counts(Counts(dict(counts)))

    def answer(self, df: DataFrame, recipes: Mapping[str, Recipe]) -> DataFrame:
        """`df` with a column for each recipe, as a copy that needs neither the input nor the servers."""
        saved = None if self._path is None else Checkpoint(self._spark, self._path)
        call = secrets.token_hex(6)
        parts = [self._part(number, recipe, saved) for number, recipe in enumerate(recipes.values())]
        # Read once: rand() or an unordered limit would give other rows the second time.
        rows = self.keep(plan.keyed(df, parts))
        stored = [self._stored(rows, part, saved) if saved else None for part in parts]
        requests = self.keep(plan.with_blocks(plan.without_answered(plan.distinct_requests(rows, parts), stored)))
        load = plan.measure(requests)

        tasks = plan.task_count(load, self.deployment.capacity)
        if saved:  # each commit is a round of tasks of its own
            tasks = min(tasks, self.deployment.capacity.slots)
        settings = session_settings.for_requests(load.mean_bytes * load.skew, tasks)
        with (
            session_settings.tuned(self._spark, settings),
            self._backend.monitor().progress.towards(load.requests, call),
        ):
            new = self._send(requests, tasks, parts, saved, call) if load.requests else []
            found = [[one for one in (*new[at : at + 1], old) if one is not None] for at, old in enumerate(stored)]
            records = [plan.union(frames or [columns.no_records(self._spark)]) for frames in found]
            names = [f"c{index}" for index in range(len(df.columns))]
            result, groups = self._secured(plan.joined(rows, names, parts, records, self.keep), parts, saved)
            self._count(call, groups, load, new)

        if (sum(group.rows for group in groups), sum(group.hashes for group in groups)) != load.checksum:
            raise SparkLLMError(_CHANGED)
        if not all(group.found for group in groups):
            raise SparkLLMError(_MISSING if saved else _CHANGED)
        for part in parts:
            _check_errors(part.recipe, [group for group in groups if group.part == part.number])
        return result.select(*names, *(part.name("answer") for part in parts)).toDF(*df.columns, *recipes)

    def _part(self, number: int, recipe: Recipe, saved: Checkpoint | None) -> plan.Part:
        old_task = None
        if saved and saved.has("", 1) and isinstance(recipe, TextRecipe) and recipe.template:
            old_task = old if saved.has(old := checkpoint_format_1.fingerprint(recipe, self.deployment), 1) else None
        return plan.Part(number, recipe, recipe.fingerprint(self.deployment.info.identity), old_task)

    def _stored(self, rows: DataFrame, part: plan.Part, saved: Checkpoint) -> DataFrame | None:
        task, old_task, context = part.task, part.format_1_task, self.deployment.info.max_model_len
        if not (old_task or saved.has(task)):
            return None
        wanted = self.keep(part.of(rows, *IDENTITY, *["format_1_key"] * bool(old_task)).drop("part").distinct())
        stored = self.keep(checkpoint_lookup.stored_answers(wanted, part.recipe, saved, task, old_task, context))
        if old_task and (count := stored.where("truncated is null").count()):
            checkpoint_format_1.warn(count, self.deployment)
        return stored

    def _send(
        self, requests: DataFrame, tasks: int, parts: list[plan.Part], saved: Checkpoint | None, call: str
    ) -> list[DataFrame]:
        """Each part's new answers, as records."""
        capacity = self.deployment.capacity
        answer = partial(to_records, [part.recipe for part in parts], self.deployment.connector, call)
        schema = f"part int, {columns.RECORD_SCHEMA}"

        def split(records: DataFrame) -> list[DataFrame]:
            return [records.where(F.col("part") == part.number).drop("part") for part in parts]

        ordered = plan.in_prefix_order(requests.where("request is not null").drop("rows"), tasks)
        if saved is None:
            return split(self.keep(ordered.mapInPandas(answer, schema), self._paid_for))
        saved.check_shared(1 if self._is_local else capacity.slots)

        def commit(some: DataFrame, size: int) -> None:
            records = some.mapInPandas(answer, schema)
            with executor_copies.kept(records, instead=saved.kept) if parts[1:] else nullcontext(records) as once:
                for part, own in zip(parts, split(once), strict=True):
                    saved.write(part.task, part.number, own, size)

        with Background(self._spark, "answer the rows") as jobs:
            queue = self.keep(checkpoint_commits.numbered(ordered))
            checkpoint_commits.run_commits(queue, tasks, commit, jobs.submit, capacity, self._interval)
        return [saved.read_new(part.task, part.number) for part in parts]

    def _secured(
        self, result: DataFrame, parts: list[plan.Part], saved: Checkpoint | None
    ) -> tuple[DataFrame, list[Row]]:
        tries = 0
        while True:
            try:
                copy = self._copied(result, saved, self._paid_for)
                return copy, plan.outcomes(copy, parts).collect()
            except Exception as error:
                tries += 1
                if "CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND" not in str(error) or tries == _TRIES_AT_THE_RESULT:
                    raise

    def _copied(self, frame: DataFrame, saved: Checkpoint | None, level: StorageLevel) -> DataFrame:
        if saved:
            try:
                return saved.keep(frame)
            except (SparkLLMError, AnalysisException) as error:  # a read-only folder, a type that Parquet lacks
                logger.warning("The result is kept on the executors, so write it out soon. %s", first_line(error))
        return executor_copies.detached(frame, level)

    def _count(self, call: str, groups: list[Row], load: plan.Load, new: list[DataFrame]) -> None:
        """Tasks count only what they send, twice if Spark runs them again, and not at all if they cannot be heard."""
        monitor = self._backend.monitor(fresh=True)
        heard = Counter(monitor.counts.by_call.get(call))
        true = Counter({name: sum(group[name] or 0 for group in groups) for name in ("rows", "cut_off", "truncated")})
        for group in groups:
            true.update({f"error.{group.error_kind}": group.rows} if group.error_kind else {})
        true["reused_rows"] = true["rows"] - load.requests + min(heard["reused_rows"], load.requests)
        true.update({name: heard[name] for name in _TOKENS})
        if new and heard["rows"] < load.requests:
            for name, tokens in zip(_TOKENS, plan.union(new).agg(*map(F.sum, _TOKENS)).collect()[0], strict=True):
                true[name] = max(true[name], tokens or 0)
        self.counts.update(true)
        examples = {group.error_kind: group.example for group in groups if group.error_kind}
        names = {*true, *heard}.difference(_OF_THE_SERVERS)
        monitor.add_counts(Counts({name: true[name] - heard[name] for name in names}, {}, examples))


def _check_errors(recipe: Recipe, groups: list[Row]) -> None:
    if failed := [group for group in groups if group.error_kind]:
        kind, message = failed[0].error_kind, failed[0].example
        if recipe.options.get("on_error") == "raise":
            raise row_failure(kind, message)
        rows, errors = (
            sum(group.rows for group in some) for some in ([one for one in groups if not one.is_skipped], failed)
        )
        ErrorRate(recipe.options.get("max_error_rate"), rows, errors, f"{kind}: {message}").check()
