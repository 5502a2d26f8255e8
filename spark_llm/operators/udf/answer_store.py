"""An executor's answer store: a small process that holds answers on its disk while a query needs them.

Spark evaluates a UDF twice to filter or sort by its result, perhaps on two executors. With the first evaluation's
answers, the second costs nothing, is not counted, and cannot contradict the first.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from spark_llm.serving.executor.host.executor import Executor
from spark_llm.transport.driver_link import (
    MAX_LINE,
    DriverLink,
    Message,
    NeededScopes,
    Peer,
    Recall,
    Recalled,
    Record,
    StorePoll,
    StoreReply,
)
from spark_llm.transport.link_server import LinkServer

MOST_BYTES = 2 << 30
MESSAGE_BYTES = MAX_LINE // 4
_POLL_SECONDS = 0.5
_IDLE_SECONDS = 10
_SECONDS_TO_START = 60
_SILENCE_OF_A_LOST_DRIVER = 60
# Without a link to the driver, nothing says when a query has ended.
_SECONDS_WITHOUT_A_LINK = 1800
_QUERIES_WITHOUT_A_LINK = 16
_TABLES = """
    pragma journal_mode = off;
    create table answers (key blob unique, owner text, answer blob, payments int default 0);
    create table payers (key blob, evaluation text, named int, primary key (key, evaluation));
"""


@dataclass(frozen=True)
class StoreOwner:
    """The manager or endpoint that a store works for."""

    name: str
    secret: bytes = field(repr=False)
    link: DriverLink | None
    stop_note: str | None
    """The executor's note that tells of `stop()`."""

    def link_to(self, store: Peer) -> DriverLink:
        return DriverLink(store.host, store.port, self.secret, self.name)


class QueryAnswers:
    """One query's answers. Without a name, SQLite makes a file that no folder lists, and that goes with the process."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("", check_same_thread=False)
        self.database.executescript(_TABLES)
        self.used_at = time.monotonic()
        self.bytes = 0

    def recall(self, message: Recall) -> list[Recalled]:
        found: list[Recalled] = []
        size = 0
        for key in message.keys:
            stored = self._run("select owner, answer, payments from answers where key = ?", key).fetchone()
            owner, answer, payments = stored or (message.evaluation, None, 0)
            size += len(answer or b"") + 24
            if found and size > MESSAGE_BYTES:
                break
            if stored is None:
                self._run("insert into answers (key, owner) values (?, ?)", key, owner)
            is_repeat = owner != message.evaluation
            is_payer = False
            if is_repeat and answer and message.counts_payers:
                is_payer = self._name_a_payer(key, message.evaluation, payments)
            found.append(Recalled(answer, is_repeat, is_payer))
        return found

    def record(self, message: Record) -> list[Recalled]:
        found: list[Recalled] = []
        size = 0
        for key, answer, was_paid in message.entries:
            (earlier,) = self._run("select answer from answers where key = ?", key).fetchone() or (None,)
            size += len(earlier or b"") + 24
            if found and size > MESSAGE_BYTES:
                break
            change = "answer = coalesce(answer, ?), payments = payments + ?"
            self._run(f"update answers set {change} where key = ?", answer, was_paid, key)
            if not earlier:
                self.bytes += len(answer)
            found.append(Recalled(answer=earlier))
        return found

    def drop_older_half(self) -> None:
        """Drops answers and keeps their keys, so that their rows are asked about again but still count once."""
        middle = "select (min(rowid) + max(rowid)) / 2 from answers where answer is not null"
        self._run(f"update answers set answer = null where rowid <= ({middle})")
        (self.bytes,) = self._run("select coalesce(sum(length(answer)), 0) from answers").fetchone()

    def _name_a_payer(self, key: bytes, evaluation: str, payments: int) -> bool:
        row = self._run("select named from payers where key = ? and evaluation = ?", key, evaluation).fetchone()
        named = row[0] if row else 0
        if named < payments:
            self._run("replace into payers values (?, ?, ?)", key, evaluation, named + 1)
        return named < payments

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self.database.execute(statement, values)


class AnswerStore:
    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.queries: dict[str, QueryAnswers] = {}
        self._most_bytes = most_bytes
        self._lock = threading.Lock()

    def receive(self, message: Message) -> StoreReply:
        """Recalls or records answers.

        The reply is empty if the disk is full, which costs only the second evaluation.
        """
        assert isinstance(message, Recall | Record)
        with self._lock, suppress(sqlite3.Error):
            query = self.queries[message.scope] = self.queries.get(message.scope) or QueryAnswers()
            query.used_at = time.monotonic()
            with query.database:
                reply = query.recall(message) if isinstance(message, Recall) else query.record(message)
            if sum(one.bytes for one in self.queries.values()) > self._most_bytes:
                largest = max(self.queries.values(), key=lambda one: one.bytes)
                with largest.database:
                    largest.drop_older_half()
            return StoreReply(reply)
        return StoreReply()

    def drop(self, scopes: set[str]) -> None:
        with self._lock:
            for scope in scopes:
                self.queries.pop(scope).database.close()

    def recently_used(self) -> list[str]:
        with self._lock:
            latest = sorted(self.queries, key=lambda scope: self.queries[scope].used_at)[-_QUERIES_WITHOUT_A_LINK:]
            return [one for one in latest if time.monotonic() - self.queries[one].used_at < _SECONDS_WITHOUT_A_LINK]


def ensure_store(owner: StoreOwner, executor: Executor, scope: str) -> Peer | None:
    """Returns this executor's store, which it starts if need be. None where the platform allows none."""
    if executor.scratch is None:
        return None
    try:
        host = owner.link.own_address() if owner.link else "127.0.0.1"
        with Path(executor.scratch, f"spark-llm-answers-{owner.name}").open("a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            note.seek(0)
            if port := note.read():
                store = Peer(host, int(port))
                if _opens(owner, store, scope):
                    return store
            store = Peer(host, _start(owner, executor, host))
            note.truncate(0)
            note.write(str(store.port))
            return store if _opens(owner, store, scope) else None
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _opens(owner: StoreOwner, store: Peer, scope: str) -> bool:
    """Opens the scope in a store, and returns whether the store replied."""
    return owner.link_to(store).ask(Recall(scope, "", []), StoreReply) is not None


def _start(owner: StoreOwner, executor: Executor, host: str) -> int:
    """Starts a store, and returns its port."""
    # With --py-files, spark_llm is on this worker's path and nowhere else.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    started = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", f"from {__name__} import main; main()"],
        input=pickle.dumps((owner, executor, host)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": path, "SQLITE_TMPDIR": executor.scratch or ""},
        start_new_session=True,  # Spark kills its workers freely
        timeout=_SECONDS_TO_START,
        check=True,
    )
    return int(started.stdout)


def main() -> None:
    """Prints its port, and goes on in a child of its own while it is needed."""
    owner, executor, host = pickle.load(sys.stdin.buffer)
    store = AnswerStore()
    server = LinkServer(host, 0, owner.secret, {owner.name: store.receive})
    print(server.server_address[1], flush=True)
    if os.fork():
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    _wait_until_unneeded(store, owner, executor)


def _wait_until_unneeded(store: AnswerStore, owner: StoreOwner, executor: Executor) -> None:
    needed_at = heard_at = time.monotonic()
    while executor.is_alive() and not (owner.stop_note and executor.read_note(owner.stop_note) is not None):
        scopes = list(store.queries)
        if owner.link is None:
            store.drop(set(scopes) - set(store.recently_used()))
        elif reply := owner.link.ask(StorePoll(scopes), NeededScopes):
            if reply.is_stopped:
                return
            store.drop(set(scopes) - set(reply.scopes))
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > _SILENCE_OF_A_LOST_DRIVER:
            return
        if store.queries:
            needed_at = time.monotonic()
        elif time.monotonic() - needed_at > _IDLE_SECONDS:
            return
        time.sleep(_POLL_SECONDS)
