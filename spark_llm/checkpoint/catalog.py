"""`spark_llm.Checkpoint`: a look into a checkpoint."""

from __future__ import annotations

import os

from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from spark_llm.checkpoint import descriptions
from spark_llm.checkpoint.commits import Commits
from spark_llm.checkpoint.descriptions import Use
from spark_llm.checkpoint.folder import FORMAT, Folder
from spark_llm.checkpoint.legacy import older_formats
from spark_llm.errors import ConfigError, SparkLLMError
from spark_llm.requests.frames.columns import IS_SKIPPED, ddl
from spark_llm.spark.file_system import files_under
from spark_llm.spark.frames import union

_FORMATS = (*older_formats.FORMATS, FORMAT)
_COUNTED = "key string, draw bigint, value string, text string, vector array<float>, error_kind string"
_STAMP = "yyyyMMdd'T'HHmmssX"


class Checkpoint:
    """The tasks in a checkpoint's folder. A task is one model, template and set of options.

    saved = spark_llm.Checkpoint(spark, "s3a://bucket/summaries")
    saved.tasks().show()
    saved.forget("13c782f513a532ad")
    """

    def __init__(self, spark: SparkSession, path: str | os.PathLike[str]) -> None:
        if not hasattr(spark, "createDataFrame"):
            raise ConfigError(f"The first argument must be a SparkSession, not {type(spark).__name__}.")
        self._spark = spark
        self._path = os.fspath(path)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._path}>"

    def tasks(self) -> DataFrame:
        """Returns a row for each task, the last used first, as in `saved.tasks().show()`.

        The columns are `task`, `verb`, `model`, `commit`, `template`, `options`, `engine_args`, `last_used`, `answers`
        and `errors`. A task that only an earlier release has used has no description.
        """
        folder = self._opened()
        entries = descriptions.entries(folder)
        places = [folder.of_task(task, format) for format in older_formats.FORMATS for task in folder.tasks(format)]
        places += [f"{folder.of_task(task)}/{name}" for task in folder.tasks() for name in Commits(folder, task).live]
        stamps = [(name, entry.last_use.time[:15]) for name, entry in entries.items()]
        frames = [
            self._spark.createDataFrame(stamps, "task string, stamp string").selectExpr("*", "0 answers", "0 errors")
        ]
        if places:
            members = [(task, name) for name, entry in entries.items() for task in entry.tasks]
            requests = _by_request(folder.read(places, _COUNTED))
            requests = requests.join(self._spark.createDataFrame(members, "task string, entry string"), "task", "left")
            # A commit to a shared stage does not say which of its entries was used.
            stamp = "if(entry is null, stamp, null) as stamp"
            frames.append(requests.selectExpr("coalesce(entry, task) as task", stamp, "answers", "errors"))
        last_used = F.to_timestamp(F.concat(F.max("stamp"), F.lit("Z")), _STAMP).alias("last_used")
        counts = union(frames).groupBy("task").agg(last_used, *(F.sum(one).alias(one) for one in ("answers", "errors")))
        described = self._spark.createDataFrame([], f"task string, {ddl(descriptions.COLUMNS)}")
        if entries:
            described = descriptions.read(folder, entries).distinct()
        tasks = described.join(counts, "task", "right").orderBy(F.desc("last_used"), "task")
        # So that it still shows after `forget`.
        return self._spark.createDataFrame(tasks.collect(), tasks.schema)

    def forget(self, task: str | Row) -> None:
        """Deletes a task's answers. `task` is its name or its row, as in `saved.forget(saved.tasks().first())`."""
        folder = self._opened()
        name = task.task if isinstance(task, Row) else task
        entries = descriptions.entries(folder)
        members = entries[name].tasks if name in entries else set()
        # A summary's parts can be the task of a plain `generate` too, whose answers must stay.
        shared = (members & entries.keys()) - {name}
        tasks = {name, *members} - shared
        places: list[str] = []
        for one in tasks:
            places += [folder.of_task(one, format) for format in _FORMATS if one in folder.tasks(format)]
        for one in shared:
            places += [f"{folder.of_task(one)}/{use}" for use in Use.all_of(folder, one) if use.entry == name]
        if not places:
            raise ConfigError(f"The checkpoint {self._path} has no task {name!r}. tasks() lists those that it has.")
        older_tasks = {older for one in tasks for older in descriptions.older_tasks(folder, one)}
        for older in older_tasks - tasks:
            places += [folder.of_task(older, format) for format in older_formats.FORMATS if folder.has(older, format)]
        for place in places:
            folder.remove(place)
            if files_under(self._spark, folder.path_of(place)):
                raise SparkLLMError(f"{folder.path_of(place)} cannot be deleted. Check its rights.")

    def _opened(self) -> Folder:
        return Folder(self._spark, self._path)


def _by_request(records: DataFrame) -> DataFrame:
    """Returns a row for each stored request, with its task.

    A request counts once, and as an error only if it has no answer.
    """
    place = r"'spark-llm-format-[0-9]+/([0-9a-f]+)/([0-9T]{15})[^/]*(/[^/]+){1,2}$'"
    where = f"regexp_extract(file, {place}, 1) as task", f"regexp_extract(file, {place}, 2) as stamp"
    requests = records.where(f"not {IS_SKIPPED}").selectExpr("*", *where).groupBy("task", "key", "draw")
    found = requests.agg(
        F.expr("nullif(max(stamp), '') as stamp"), F.expr("int(bool_or(error_kind is null)) as answers")
    )
    return found.selectExpr("task", "stamp", "answers", "1 - answers as errors")
