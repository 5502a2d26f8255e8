"""A checkpoint's folders, and reading and writing Parquet in them. The package's docstring has the layout."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession

from spark_llm.errors import ConfigError, SparkLLMError, first_line, unwrap
from spark_llm.spark import file_system

FORMAT = 3
TEMPORARY = "spark-llm-temporary"
OF_A_COMMAND = ".spark-llm-checkpoint"
"""The suffix of the checkpoint that the command line keeps beside its output."""
TASK_NAME_LENGTH = 16
WEEK = 7 * 24 * 3600
_FORMAT_FOLDER = re.compile(r"spark-llm-format-(\d+)")
_KNOWN_FAULTS = re.compile(
    r"No space left on device|Disk quota exceeded|Permission denied|Operation not permitted|Mkdirs failed"
    r"|Read-only file system|Access ?Denied|No FileSystem for scheme[^\n]*|[Nn]ot a directory"
)


def stamp(seconds_ago: float = 0) -> str:
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime(time.time() - seconds_ago))


def new_name() -> str:
    """Returns a new name, which sorts by the time at which it was made."""
    return f"{stamp()}.{time.time_ns() // 1000 % 10**6:06}-{secrets.token_hex(4)}"


class Folder:
    def __init__(self, spark: SparkSession, path: str) -> None:
        """Refuses a folder that is not ours. It writes nothing, and lists each folder at most once."""
        if not path.strip() or re.search(r"[*?\[\]{}\\]", path):
            raise ConfigError(
                f"checkpoint={path!r} is empty, or has one of * ? [ ] {{ }} \\, which Spark reads as a pattern."
            )
        self.spark = spark
        self.path = path.rstrip("/")
        self._listing = file_system.Listing(spark, self.path)
        self._names: dict[str, list[str]] = {}
        matches = [_FORMAT_FOLDER.fullmatch(name) for name in self.names_in("")]
        self.formats = sorted(int(found[1]) for found in matches if found)
        if max(self.formats, default=0) > FORMAT:
            raise ConfigError(
                f"The checkpoint {self.path} has format {max(self.formats)}, and this release reads up to format "
                f"{FORMAT}. Upgrade spark-llm-batch, or use another folder. Nothing was changed."
            )
        if not self.formats and set(self.names_in("")) - {TEMPORARY}:
            with self.explaining("read"):
                others = [file for file in file_system.files_under(spark, self.path) or () if TEMPORARY not in file]
            if others:
                raise ConfigError(
                    f"checkpoint={self.path} holds something else, such as {unquote(others[0])}. "
                    "Use a new or empty folder. Nothing was changed."
                )

    @property
    def has_hadoop_access(self) -> bool:
        """Whether single files can be read and written, and not only tables."""
        return self._listing.has_hadoop_access

    def names_in(self, folder: str) -> list[str]:
        """Lists a folder, without hidden names. `folder` is a path within the checkpoint, as all that follow are."""
        if folder not in self._names:
            with self.explaining("read"):
                self._names[folder] = [name for name in self._listing.names_in(folder) if name[0] not in "._"]
        return self._names[folder]

    def tasks(self, format: int = FORMAT) -> list[str]:
        return self.names_in(f"spark-llm-format-{format}") if format in self.formats else []

    def of_task(self, task: str, format: int = FORMAT) -> str:
        return f"spark-llm-format-{format}/{task[:TASK_NAME_LENGTH]}"

    def has(self, task: str, format: int = FORMAT) -> bool:
        return task[:TASK_NAME_LENGTH] in self.tasks(format)

    def in_task(self, task: str) -> list[str]:
        """Returns the names of a task's commits and descriptions."""
        return self.names_in(self.of_task(task)) if self.has(task) else []

    def read(self, folders: Sequence[str], schema: str, *, is_strict: bool = False) -> DataFrame:
        """Reads the Parquet files of these folders, with each row's `file`.

        Unless it is strict, it passes over what is damaged or gone.
        """
        lenient = str(not is_strict).lower()
        options = {"ignoreCorruptFiles": lenient, "ignoreMissingFiles": lenient, "pathGlobFilter": "*.parquet"}
        # Hadoop's own checksums are files of their own, which a copy or an object store does not have.
        options.update({"recursiveFileLookup": "true", "parquet.page.verify-checksum.enabled": "true"})
        with self.explaining("read"):
            stored = self.spark.read.schema(schema).options(**options).parquet(*map(self.path_of, folders))
            return stored.selectExpr("*", "_metadata.file_path as file")

    def write(self, frame: DataFrame, folder: str, **options: str) -> None:
        """Writes a frame as Parquet.

        Each write has a folder of its own, so that no two jobs share Hadoop's _temporary.
        """
        with self.explaining("written"):
            frame.write.options(**options).parquet(self.path_of(folder))

    def remove(self, folder: str) -> None:
        file_system.remove(self.spark, self.path_of(folder))

    def path_of(self, folder: str) -> str:
        return f"{self.path}/{folder}"

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            found = _KNOWN_FAULTS.search(str(error))
            if unwrap(error) or not (found or verb == "read" or "TASK_WRITE_FAILED" in str(error)):
                raise
            raise SparkLLMError(
                f"The checkpoint {self.path} cannot be {verb}: {found[0] if found else first_line(error)}. What it "
                "holds is safe. Free some space or correct the path and its rights, then make the same call again."
            ) from error
