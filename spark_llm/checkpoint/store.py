"""One call's use of a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.checkpoint import descriptions, lookup, placement
from spark_llm.checkpoint.commits import Commits
from spark_llm.checkpoint.descriptions import Use
from spark_llm.checkpoint.executor_store import Store
from spark_llm.checkpoint.folder import FORMAT, TASK_NAME_LENGTH, TEMPORARY, WEEK, Folder, new_name, stamp
from spark_llm.checkpoint.legacy import older_formats
from spark_llm.display import counted
from spark_llm.errors import ConfigError, SparkLLMError, first_line
from spark_llm.log import logger
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import RECORD
from spark_llm.requests.frames.parts import Part, RowValues
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.driver.backends import Deployment
from spark_llm.spark import executor_copies, file_system
from spark_llm.spark.frames import union
from spark_llm.spark.workspace import Workspace
from spark_llm.transport.messages import SIMULATED

_MOST_WRITERS_FOR_THE_PROOF = 64
_OPEN = "-open-"
_FOR_COPIES = {
    # A reader takes thousands of rows at once, but never more than a row group, whose size counts after compression.
    "compression": "none",
    "parquet.enable.dictionary": "false",
    "parquet.block.size": str(8 << 20),
    "parquet.page.size.row.check.min": "1",
    "parquet.page.size.row.check.max": "64",
    # A copy has all of the user's columns. A file system that Hadoop has cached would not see the mask.
    "fs.permissions.umask-mode": "077",
    "fs.file.impl.disable.cache": "true",
    "fs.hdfs.impl.disable.cache": "true",
}


@dataclass(frozen=True)
class Place:
    """Where and how a call keeps its answers."""

    path: str
    interval: float
    is_unasked: bool = False
    retry_errors: bool = False


class _Task:
    """What a call knows of one task of the checkpoint."""

    def __init__(self, folder: Folder, part: Part, deployment: Deployment) -> None:
        self.part = part
        self.commits = Commits(folder, part.task)
        self.use = Use.new(folder, part.recipe, deployment)
        self.earlier_uses = Use.all_of(folder, part.task)
        self.real_uses = [use for use in self.earlier_uses if use.variant != SIMULATED]
        self.open_calls = {name.rpartition("-")[2]: name for name in folder.in_task(part.task) if _OPEN in name}
        """By call, the folder which says that no call has returned its answers."""
        self.is_recorded = False

    def has_answers_of(self, entry: str) -> bool:
        """Returns whether this is a stage of that entry, and has served it before. Two entries may share a stage."""
        has_served = any(use.entry in ("", entry) for use in self.earlier_uses)
        return self.use.entry == entry and has_served and bool(self.commits.live)

    @property
    def trusts_older_formats(self) -> bool:
        """Whether this call may reuse their answers.

        They have no conditions, and are taken to have those of the first call that met them.
        """
        return self.use.variant == SIMULATED or not self.real_uses or self.real_uses[0].variant == self.use.variant


class CheckpointStore(Store):
    keeps_notes = True

    def __init__(
        self, workspace: Workspace, call: str, place: Place, deployment: Deployment, about: Mapping[str, Any]
    ) -> None:
        super().__init__(workspace, call)
        self.interval = place.interval
        # In a checkpoint that the user has not asked for, whatever refused a row may have been mended since.
        self._retries_errors = place.retry_errors or place.is_unasked
        self._deployment = deployment
        self._about = about
        if (problem := deployment.info.identity_problem) and not place.is_unasked:
            raise ConfigError(
                f"A checkpoint must know which weights answer, and those of {deployment.info.model} could not be "
                f"identified: {problem}. Call stop() and start() to try again, or copy the model to a local disk."
            )
        self._folder = Folder(workspace.spark, place.path)
        if place.is_unasked and not deployment.knows_its_weights and self._folder.tasks():
            logger.warning("The server does not say which weights it has, so an earlier run's answers are dropped.")
            self._folder.remove(f"spark-llm-format-{FORMAT}")
            self._folder = Folder(workspace.spark, place.path)
        self._may_be_overwritten = placement.checked(self._folder)
        self._older = older_formats.OlderFormats(self._folder, deployment)
        self._tasks: dict[str, _Task] = {}
        self._explained: set[str] = set()
        self._sources: defaultdict[Part, list[older_formats.Source]] = defaultdict(list)
        self._committed: defaultdict[Part, list[str]] = defaultdict(list)
        workspace.elsewhere = self._kept

    def earlier_identity(self, recipe: Recipe) -> str | None:
        return descriptions.earlier_identity(self._folder, recipe, self._deployment.info)

    def earlier_keys(self, part: Part, values: RowValues) -> Column | None:
        self._sources[part] = self._older.sources(part.recipe) if self._task(part).trusts_older_formats else []
        keys = [self._older.key(source, values, part.recipe) for source in self._sources[part]]
        if part.recipe.earlier_key_fields and self._task(part).commits.live:
            keyed = inputs.request(part.recipe, [*map(inputs.named, part.recipe.earlier_key_fields)], values.options)
            keys.append(F.sha2(F.concat(F.lit(part.task), keyed), 256))
        return F.array(*keys) if keys else None

    def has_answers(self, part: Part) -> bool:
        # A task that has some is listed and forgotten with the call from now on.
        return bool(Commits(self._folder, part.task).live and self._task(part))

    def lookup(self, part: Part, wanted: DataFrame, count: int) -> DataFrame | None:
        task, found = self._task(part), []
        if task.commits.live:
            stored = task.commits.read(task.commits.live).drop("file")
            found.append(lookup.only_wanted(stored, wanted.select("key"), count))
        earlier = [self._older.read(source, part.recipe) for source in self._sources[part]]
        earlier += [stored] if part.recipe.earlier_key_fields and task.commits.live else []
        for number, records in enumerate(earlier):
            keys = wanted.selectExpr("key as new_key", "max_tokens as new_limit", f"earlier_keys[{number}] as key")
            old = lookup.only_wanted(records, keys.select("key"), count)
            old = old.join(keys.distinct().hint("merge"), "key")
            old = old.withColumns({"key": F.col("new_key"), "max_tokens": F.coalesce("max_tokens", "new_limit")})
            found.append(older_formats.without_parts_for_wholes(old.select(*RECORD, "commit"), part.recipe))
        if not found:
            return None
        self._check_source(task)
        best = lookup.best_records(wanted, union(found), part.recipe, self._deployment.info)
        return best.where("error_kind is null") if self._retries_errors else best

    def _check_source(self, task: _Task) -> None:
        model = self._deployment.info.model
        if self._deployment.unverified_urls and task.real_uses and task.real_uses[-1].source != task.use.source:
            raise ConfigError(
                f"The checkpoint {self._folder.path} has answers from a model named {model!r} at another URL, and this "
                "server does not say which weights it has. If it is another model, name it: Endpoint(..., "
                f"weights='any name'). If it is the same, pass weights={model!r}."
            )

    def explain(self, parts: Sequence[Part], requests: int) -> None:
        own = [task.use.entry for task in self._tasks.values()]
        for part in parts:
            task = self._task(part)
            has_answers = any(other.has_answers_of(task.use.entry) for other in self._tasks.values())
            is_new = not (has_answers or self._sources[part] or task.use.entry in self._explained)
            self._explained.add(task.use.entry)
            if not is_new:
                continue
            likest = descriptions.how_it_differs(self._folder, self._described(part), own)
            has_older = any(self._folder.tasks(format) for format in older_formats.FORMATS)
            if likest or (has_older and not self._folder.tasks()):
                logger.warning(
                    "This call starts a new task in the checkpoint, and has %s to send. It differs from %s.",
                    counted(requests, "request"),
                    likest or "the tasks that an earlier release left there, which do not record how",
                )

    def prepare(self, parts: Sequence[Part]) -> None:
        is_local = self._workspace.cluster.manager == "local"
        writers = 1 if is_local else min(self._deployment.capacity.slots, _MOST_WRITERS_FOR_THE_PROOF)
        for part in parts:
            self._record_use(task := self._task(part), writers)
            if self._call not in task.open_calls:
                name = task.open_calls[self._call] = f"{new_name()}{_OPEN}{self._call}"
                self._folder.write(self._workspace.spark.range(1, numPartitions=1), self._in_task(task, name))

    def holding(self, records: DataFrame) -> AbstractContextManager[DataFrame]:
        return self._workspace.kept(records)

    def commit(self, part: Part, records: DataFrame, count: int) -> None:
        self._committed[part].append(self._task(part).commits.write(records, count))

    def committed(self, part: Part) -> list[DataFrame]:
        return [self._task(part).commits.read(names)] if (names := self._committed[part]) else []

    def secure(self, result: DataFrame) -> DataFrame:
        """Copies the result into the checkpoint. The copy goes when the program ends, or a week after a kill."""
        for name in self._folder.names_in(TEMPORARY):
            if name < stamp(WEEK):
                self._folder.remove(f"{TEMPORARY}/{name}")
        try:
            copy = self._copy(self._workspace.planned(result), place := f"{TEMPORARY}/{new_name()}")
        except (SparkLLMError, AnalysisException) as error:  # a read-only folder, a type that Parquet lacks
            logger.warning("The result is kept on the executors, so write it out soon. %s", first_line(error))
            return super().secure(result)
        file_system.remove_at_exit(self._folder.spark, self._folder.path_of(place))
        # An overwrite of the folder above deletes the copy before it reads the result. Connect keeps no second copy.
        return executor_copies.cached(copy) if self._may_be_overwritten else copy

    def open_calls(self) -> set[str]:
        return {self._call, *(call for task in self._tasks.values() for call in task.open_calls)}

    def settle(self, calls: Collection[str]) -> None:
        for task in self._tasks.values():
            for call in task.open_calls.keys() & {self._call, *calls}:
                self._folder.remove(self._in_task(task, task.open_calls[call]))

    def with_notes(self, part: Part, rows: DataFrame, count: int) -> DataFrame:
        commits = self._task(part).commits
        if not commits.live:
            return super().with_notes(part, rows, count)
        rows = rows.withColumn("note_key", self._key_of_note(part))
        stored = lookup.only_wanted(commits.read(commits.live), rows.select("note_key"), count)
        least = F.expr("min(double(get_json_object(extras, '$.note'))) as note")
        notes = stored.groupBy(F.col("key").alias("note_key")).agg(least)
        return rows.join(notes.hint("merge"), "note_key", "left").drop("note_key")

    def add_notes(self, part: Part, notes: DataFrame) -> None:
        """Commits notes.

        A note is a record that has only a key and `extras`, so that it is merged and forgotten with the answers.
        """
        given = {"key": self._key_of_note(part), "extras": F.to_json(F.struct("note"))}
        records = notes.select(*(given.get(name, F.lit(None)).cast(kind).alias(name) for name, kind in RECORD.items()))
        with self._workspace.kept(records) as kept:
            try:
                self._task(part).commits.write(kept, self._workspace.count(kept))
            except SparkLLMError as error:  # a folder that is read-only can still serve a call that sends nothing
                logger.warning("A later call will not know what this one has decided. %s", first_line(error))

    def _key_of_note(self, part: Part) -> Column:
        return F.sha2(F.concat_ws(" ", F.lit("note"), F.lit(self._task(part).use.variant), "subject"), 256)

    def _in_task(self, task: _Task, name: str) -> str:
        return f"{self._folder.of_task(task.part.task)}/{name}"

    def close(self) -> None:
        for task in self._tasks.values():
            with suppress(Exception):  # a folder that is read-only can still serve a call that sends nothing
                if task.commits.live or self._sources[task.part]:
                    self._record_use(task, 1)
                task.commits.merge_small_ones()

    def _task(self, part: Part) -> _Task:
        if part.task not in self._tasks:
            self._tasks[part.task] = _Task(self._folder, part, self._deployment)
        return self._tasks[part.task]

    def _described(self, part: Part) -> dict[str, str | None]:
        return descriptions.described(part.recipe, self._deployment, self._about)

    def _record_use(self, task: _Task, writers: int) -> None:
        if task.is_recorded:
            return
        older = [source.task[:TASK_NAME_LENGTH] for source in self._sources[task.part] if source.has_same_options]
        described = {**self._described(task.part), descriptions.OLDER_TASKS: " ".join(older)}
        descriptions.record(self._folder, task.part.task, task.use, described, writers)
        task.is_recorded = True
        # The last but one stays too, since a call that runs beside this one may be checking that it is there.
        of_other_entries = {use.entry: use for use in task.earlier_uses if use.entry != task.use.entry}
        needed = {*task.real_uses[:1], *task.real_uses[-1:], *of_other_entries.values()}
        for use in set(task.earlier_uses[:-1]) - needed:
            self._folder.remove(self._in_task(task, str(use)))

    @contextmanager
    def _kept(self, frame: DataFrame) -> Iterator[DataFrame]:
        place = f"{TEMPORARY}/{new_name()}"
        try:
            yield self._copy(frame, place)
        finally:
            self._folder.remove(place)

    def _copy(self, frame: DataFrame, place: str) -> DataFrame:
        self._folder.write(frame, place, **_FOR_COPIES)
        return self._folder.spark.read.schema(frame.schema).parquet(self._folder.path_of(place))
