"""A task's commits. Small ones are merged, so that a night's call does not open a file for each earlier night."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from pyspark.sql import DataFrame

from spark_llm.checkpoint.folder import WEEK, Folder, new_name, stamp
from spark_llm.requests.frames.columns import RECORD, ddl
from spark_llm.spark import spark_internals

SCHEMA = f"{ddl(RECORD)}, commit string"
_ROWS_A_FILE = 500_000
_SMALL_ROWS = 100_000
# Up to 32 folders, Spark lists them without a job.
_SMALL_ONES_WORTH_MERGING = 16
_MOST_COPIES = 3
_REPLACES = "_replaces"
_END_OF_LIST = "end"


class Commits:
    """A commit's name is its time, a suffix, `commit` or `merged`, and the number of its rows."""

    def __init__(self, folder: Folder, task: str) -> None:
        self._folder = folder
        self._place = folder.of_task(task)
        names = [name for name in folder.in_task(task) if _is_commit(name)]
        self._sources: dict[str, set[str]] = {}
        """For each live merged commit, the commits that it replaces and that are still there."""
        replaced: set[str] = set()
        for name in reversed(names):
            if "-merged-" in name and name not in replaced:
                self._sources[name] = set(self._replaced(name)) & set(names)
                replaced |= self._sources[name]
        self.live = [name for name in names if name not in replaced]
        """Those that were there when the call began."""

    def read(self, names: list[str], *, is_strict: bool = False) -> DataFrame:
        return self._folder.read([f"{self._place}/{name}" for name in names], SCHEMA, is_strict=is_strict)

    def write(self, records: DataFrame, count: int) -> str:
        name = f"{new_name()}-commit-{count}"
        self._write(records.selectExpr(*RECORD, f"'{name}' as commit"), name, count)
        return name

    def merge_small_ones(self) -> None:
        """Merges commits that have been copied equally often, so that no row is on the disk more than three times.

        What was merged stays for a week, since another call may be reading it.
        """
        if not self._folder.has_hadoop_access:
            return
        for name, sources in self._sources.items():
            if name < stamp(WEEK):
                for source in sources:
                    self._folder.remove(f"{self._place}/{source}")
                sources.clear()
        for copies in range(1, _MOST_COPIES):
            small = [name for name in self.live if _rows(name) < _SMALL_ROWS and self._copies(name) == copies]
            if len(small) >= _SMALL_ONES_WORTH_MERGING:
                self._merge(small)

    def _copies(self, name: str) -> int:
        """Returns how often a live commit's rows are on the disk."""
        return 1 + math.ceil(sum(map(_rows, self._sources.get(name, ()))) / max(1, _rows(name)))

    def _merge(self, names: list[str]) -> None:
        # A file that cannot be read now may be readable later, so it is left as it is.
        found = self.read(names).selectExpr("split_part(file, '/', -2) as name", "hash(*) as hash")
        counts = found.groupBy("name").agg({"hash": "min", "*": "count"}).collect()
        whole = [row.name for row in counts if row["count(1)"] == _rows(row.name)]
        if len(whole) < 2:
            return
        count = sum(map(_rows, whole))
        merged = f"{new_name()}-merged-{count}"
        self._write(self.read(whole, is_strict=True).drop("file"), merged, count)
        earlier = [source for name in whole for source in self._sources.get(name, ())]
        listed = "\n".join([*whole, *earlier, _END_OF_LIST])
        spark_internals.write_small_file(self._folder.spark, self._list_of(merged), listed)

    def _write(self, records: DataFrame, name: str, count: int) -> None:
        in_few_files = records.coalesce(count // _ROWS_A_FILE + 1)
        self._folder.write(in_few_files, f"{self._place}/{name}", **{"parquet.block.size": str(32 << 20)})

    def _replaced(self, merged: str) -> list[str]:
        """Returns the commits that a merged one replaces.

        Without its list, a merged commit is read beside its sources, which only takes longer.
        """
        if self._folder.has_hadoop_access:
            with suppress(Exception):
                *names, last = spark_internals.read_small_file(self._folder.spark, self._list_of(merged)).split("\n")
                return names if last == _END_OF_LIST else []
        return []

    def _list_of(self, merged: str) -> str:
        return self._folder.path_of(f"{self._place}/{merged}/{_REPLACES}")


def _is_commit(name: str) -> bool:
    return bool(re.fullmatch(r"[^-]+-[^-]+-(?:commit|merged)-[0-9]+", name))


def _rows(commit: str) -> int:
    """Returns the number of rows that a commit's name ends in."""
    return int(commit.rpartition("-")[2])
