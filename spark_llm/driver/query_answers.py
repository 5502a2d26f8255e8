"""A query's answers, kept on the driver's disk while it runs.

Spark evaluates a UDF twice to filter or sort by its result, perhaps on two executors. With these, the second
evaluation costs nothing and cannot contradict the first.
"""

from __future__ import annotations

import re
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from spark_llm.transport.driver_link import MAX_LINE, Exchange, Exchanged

MOST_BYTES = 2 << 30
_KEPT_SECONDS = 30


def may_evaluate_twice(plan: str | None) -> bool:
    """A filter copies the UDF's node, and a sort samples its input first. None stands for a plan that is unknown."""
    return plan is None or plan.count("ArrowEvalPython") != 1 or bool(re.search("(ASC|DESC) NULLS", plan))


class _Store:
    def __init__(self) -> None:
        # Without a name, SQLite makes a private file that no folder lists, so it goes with this process.
        self.database = sqlite3.connect("", check_same_thread=False)
        self.database.executescript("pragma journal_mode = off; create table answers (key blob unique, answer blob)")
        self.used_at = time.monotonic()
        self._bytes = 0

    def exchange(self, entries: list[tuple[bytes, bytes | None]]) -> list[bytes | None]:
        self.used_at, run = time.monotonic(), self.database.execute
        answers: list[bytes | None] = []
        size = 0
        with self.database:
            for key, offered in entries:
                known = run("select answer from answers where key = ?", (key,)).fetchone()
                if answers and (size := size + (len(known[0]) if known else 0) + 8) > MAX_LINE // 4:
                    break
                if offered and not known:
                    run("insert into answers values (?, ?)", (key, offered))
                    self._bytes += len(offered) + 100
                answers.append(known and known[0])
            if self._bytes > MOST_BYTES:  # a filter needs only the latest
                run("delete from answers where rowid <= (select (min(rowid) + max(rowid)) / 2 from answers)")
                self._bytes //= 2
        return answers


class QueryAnswers:
    def __init__(self, plan_of: Callable[[int], str | None]) -> None:
        """`plan_of` gives a query's plan while it runs."""
        self._plan_of = plan_of
        self._stores: dict[int | None, _Store] = {}
        self._lock = threading.Lock()

    def exchange(self, message: Exchange) -> Exchanged:
        query = message.query
        if query not in self._stores and not may_evaluate_twice(self._plan(query)):
            return Exchanged()
        with self._lock, suppress(sqlite3.Error):  # a full disk only costs the second evaluation
            if query not in self._stores:
                self._stores[query] = _Store()
                threading.Thread(target=self._drop_when_over, args=(query,), daemon=True).start()
            return Exchanged(self._stores[query].exchange(message.entries))
        return Exchanged()

    def _plan(self, query: int | None) -> str | None:
        return None if query is None else self._plan_of(query)

    def _drop_when_over(self, query: int | None) -> None:
        while time.monotonic() - self._stores[query].used_at < _KEPT_SECONDS or self._plan(query):
            time.sleep(_KEPT_SECONDS / 2)
        with self._lock:
            self._stores.pop(query).database.close()
