"""However many small calls come, and whenever, a checkpoint keeps every row and at most three copies of it."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spark_llm.checkpoint import commits
from spark_llm.checkpoint.commits import Commits
from tests.laws import law

DAY = 24 * 3600


class Frame:
    """The rows of some commits. It answers the one query that a merge runs on them."""

    def __init__(self, by_commit):
        self.by_commit = by_commit

    def selectExpr(self, *columns):
        return self

    drop = groupBy = agg = coalesce = selectExpr

    def collect(self):
        return [Counted(name=name, rows=len(rows)) for name, rows in self.by_commit.items()]


class Counted(SimpleNamespace):
    def __getitem__(self, name):
        return self.rows


class Disk:
    """Stands in for a Folder."""

    spark = None
    has_hadoop_access = True

    def __init__(self):
        self.commits, self.lists = {}, {}

    def of_task(self, task):
        return task

    def in_task(self, task):
        return sorted(self.commits)

    def path_of(self, place):
        return place

    def read(self, places, schema, is_strict):
        return Frame({name: self.commits[name] for name in (place.split("/")[1] for place in places)})

    def write(self, frame, place, **options):
        self.commits[place.split("/")[1]] = [row for rows in frame.by_commit.values() for row in rows]

    def remove(self, place):
        del self.commits[place.split("/")[1]]


@law(15)
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 90), st.sampled_from([60, 3600, DAY])), max_size=4))
@example([(600, 16, 60)])
def test_no_row_is_lost_or_kept_more_than_three_times(periods):
    """A period has a number of calls, the rows of each, and the seconds between them."""
    disk, clock, written = Disk(), SimpleNamespace(now=10**9), 0

    def new_name():
        clock.now += 1
        return f"{clock.now}-suffix"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commits, "new_name", new_name)
        patch.setattr(commits, "stamp", lambda seconds_ago: str(clock.now - seconds_ago))
        patch.setattr(commits.spark_internals, "read_small_file", lambda spark, path: disk.lists[path])
        patch.setattr(commits.spark_internals, "write_small_file", lambda spark, *entry: disk.lists.update([entry]))
        for calls, rows, pause in periods:
            for _ in range(calls):
                clock.now += pause
                task = Commits(disk, "task")
                assert sum(len(disk.commits[name]) for name in task.live) == written
                assert len(task.live) < 40
                task.write(Frame({"new": range(written, written + rows)}), rows)
                written += rows
                task.merge_small_ones()
                assert sum(map(len, disk.commits.values())) <= 3 * written
    copies = Counter(row for rows in disk.commits.values() for row in rows)
    assert sorted(copies) == list(range(written))
    assert max(copies.values(), default=0) <= 3


def test_a_copy_that_somebody_made_of_a_commit_is_no_commit():
    disk, name = Disk(), "20260101T000000.000000-0a1b2c3d-commit-12"
    disk.commits = {name + ending: [] for ending in ("", ".bak", " copy", " (1)")}
    assert Commits(disk, "task").live == [name]
