"""A lazy UDF's side of the answer stores: each row is answered and counted once, however often Spark evaluates it."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
from pyspark import TaskContext

from spark_llm.errors import RowError
from spark_llm.execution.partition import AnswersRows, query_of
from spark_llm.operators.udf.answer_store import MESSAGE_BYTES, StoreOwner, ensure_store
from spark_llm.requests.answer import Answer
from spark_llm.requests.frames.fixed_texts import not_a_template
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import names_in_braces
from spark_llm.serving.executor.host.executor import find_process
from spark_llm.transport.driver_link import (
    DriverLink,
    EvaluationPlan,
    EvaluationStart,
    Message,
    Peer,
    Recall,
    Recalled,
    Record,
    StoreOffer,
    StoreReply,
)

_SECONDS_FOR_A_REPLY = 60


@dataclass(frozen=True)
class Use:
    """One use of a UDF in a query. Its evaluations share their answers."""

    name: str
    owner: StoreOwner | None
    """None where there are no stores."""
    stores_answers: bool = True
    """Without it, the stores get only the hashes by which a row is counted once."""
    is_in_sql: bool = False
    """SQL has one name for all uses of a function."""


class _Repeat(NamedTuple):
    """A row, or its Answer, that another evaluation counts."""

    row: Any


class MarkingRepeats:
    """Answers the rows that `Replay.recalled` gives."""

    def __init__(self, answering: AnswersRows) -> None:
        self.width = answering.width
        self._answering = answering

    async def answer(self, rows: Sequence[Any]) -> list[Answer]:
        if _Repeat not in map(type, rows):
            return await self._answering.answer(rows)
        answers = await self._answering.answer([row.row if isinstance(row, _Repeat) else row for row in rows])
        return [
            dataclasses.replace(answer, is_repeat=isinstance(row, _Repeat))
            for row, answer in zip(rows, answers, strict=True)
        ]


class Replay:
    def __init__(self, recipe: Recipe, use: Use, decode: Callable[[Any], list[Any]]) -> None:
        self.new_rows = self.repeated_rows = 0
        self.may_stop_early = True
        """Whether Spark may want only the first answers. It is known once the first rows have been recalled."""
        self._recipe = recipe
        self._use = use
        self._decode = decode
        self._stores: list[DriverLink | None] = []
        """A key belongs to one of them. One that has not answered is None."""
        self._scope = self._evaluation = self._prefix = ""
        self._waiting: deque[tuple[bytes, Recalled]] = deque()
        self._draws: Counter[bytes] = Counter()

    def recalled(self, batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
        """Yields the rows, with its Answer in place of each that has one already."""
        for number, rows in enumerate(batches):
            if number == 0 and (context := TaskContext.get()):
                self._begin(context)
            if not self._stores:
                yield rows
                continue
            keys = [self._key(row) for row in rows]
            found = self._ask([(key,) for key in keys], self._recall)
            self.new_rows += sum(one is not None and not one.is_repeat for one in found)
            self.repeated_rows += sum(one is not None and one.is_repeat for one in found)
            known = [one or Recalled() for one in found]
            self._waiting.extend(zip(keys, known, strict=True))
            rows = [self._decoded(one.answer) if one.answer else row for row, one in zip(rows, known, strict=True)]
            yield [_Repeat(row) if one.is_repeat else row for row, one in zip(rows, known, strict=True)]

    def adapter_of(self, row: Any) -> str:
        """Returns the adapter of a row that `recalled` has given, or "" if it has none or will not be sent."""
        row = row.row if isinstance(row, _Repeat) else row
        try:
            return "" if isinstance(row, Answer) else str(self._recipe.model_of(self._decode(row)) or "")
        except (RowError, RecursionError):
            return ""

    def recorded(self, answers: list[Answer]) -> list[Answer]:
        """Records the new answers. Where another task has recorded one first, that one is returned."""
        if not self._stores:
            return answers
        answers = list(answers)
        entries = {}
        for at, answer in enumerate(answers):
            key, known = self._waiting.popleft()
            if known.answer:
                answers[at] = dataclasses.replace(answer, is_cached=not known.is_payer)
            elif self._use.stores_answers:
                encoded = self._encoded(answer)
                if len(encoded) < MESSAGE_BYTES:
                    entries[at] = key, encoded, not answer.is_cached
        found = self._ask(list(entries.values()), lambda some: Record(self._scope, some))
        for at, earlier in zip(entries, found, strict=True):
            if earlier and earlier.answer:
                answers[at] = dataclasses.replace(self._decoded(earlier.answer), is_cached=answers[at].is_cached)
        return answers

    def _begin(self, context: TaskContext) -> None:
        """Finds the query's stores, if Spark may evaluate its UDFs twice."""
        use = self._use
        query = query_of(context)
        stage = context.stageId()
        if (owner := use.owner) is None:
            return
        plan: EvaluationPlan | None = EvaluationPlan(f"query {query}", query is not None, [], run=stage, place=stage)
        if owner.link:
            names = [] if use.is_in_sql else list(names_in_braces(self._recipe.options.get("system") or ""))
            plan = owner.link.ask(EvaluationStart(query, stage, use.name, names), EvaluationPlan, _SECONDS_FOR_A_REPLY)
        self.may_stop_early = plan is None or plan.may_stop_early
        if plan and plan.column:
            raise not_a_template("system", plan.column)
        if not (plan and plan.may_repeat):
            return
        stores = plan.stores
        if not stores and (own := ensure_store(owner, find_process(), plan.scope)):
            stores = [own]
            if owner.link:
                stores = owner.link.ask(StoreOffer(plan.scope, own), list[Peer]) or []
        self._scope = plan.scope
        self._stores = [owner.link_to(store) for store in stores]
        if stores:
            position = self._position_in_task(context)
            # Under a coalesce, a task calls one UDF several times.
            self._evaluation = f"{plan.run} {0 if plan.is_alone else position}"
            self._prefix = use.name
            if not self._recipe.is_repeatable:  # each use and each row is a draw of its own
                self._prefix += f" {plan.place if use.is_in_sql else ''} {context.partitionId()} {position}"

    def _position_in_task(self, context: TaskContext) -> int:
        """Counts the evaluations that this task began before this one. Each gets its rows from the one before it."""
        self._evaluation = secrets.token_hex(8)
        for position in itertools.count():
            key = _digest(f"{self._use.name} task {context.taskAttemptId()} {position}")
            (found,) = self._ask([(key,)], self._recall)
            if not (found and found.is_repeat):
                break
        return position

    def _key(self, row: Any) -> bytes:
        try:
            text = row if isinstance(row, str) else repr(self._decode(row))
        except (RowError, RecursionError) as error:  # it fails before it is sent, and so do all with this error
            text = repr(error)
        key = _digest(f"{self._prefix}\n{text}")
        if self._recipe.is_repeatable:
            return key
        self._draws[key] += 1
        return key + str(self._draws[key]).encode()

    def _recall(self, entries: list[Any]) -> Recall:
        shows_reuse = bool(self._recipe.options.get("details"))
        return Recall(self._scope, self._evaluation, [key for (key,) in entries], counts_payers=shows_reuse)

    def _ask(self, entries: Sequence[Any], message_of: Callable[[list[Any]], Message]) -> list[Recalled | None]:
        """Sends each entry, which begins with its key, to that key's store. None stands for a store that is lost."""
        by_store: defaultdict[int, list[int]] = defaultdict(list)
        found: list[Recalled | None] = [None] * len(entries)
        for at, entry in enumerate(entries):
            by_store[int.from_bytes(entry[0][:4], "big") % len(self._stores)].append(at)
        for number, waiting in by_store.items():
            while waiting and (store := self._stores[number]):
                sizes = np.cumsum([_bytes_in_message(entries[at]) for at in waiting])
                some = [entries[at] for at in waiting[: 1 + np.searchsorted(sizes, MESSAGE_BYTES)]]
                reply = store.ask(message_of(some), StoreReply, _SECONDS_FOR_A_REPLY) or StoreReply()
                for at, one in zip(waiting, reply.found, strict=False):
                    found[at] = one
                waiting = waiting[len(reply.found) :]
                if not reply.found:
                    self._stores[number] = None
        return found

    def _encoded(self, answer: Answer) -> bytes:
        value = answer.value
        if self._recipe.stored_as == "vector":
            value = None if value is None else value.tobytes()
        elif self._recipe.schema:
            value = None  # its text keeps the types that MessagePack would lose
        return msgspec.msgpack.encode(dataclasses.replace(answer, value=value, is_cached=True, is_repeat=False))

    def _decoded(self, encoded: bytes) -> Answer:
        answer = Answer(**msgspec.msgpack.decode(encoded))
        if self._recipe.stored_as == "vector" and answer.value is not None:
            answer.value = np.frombuffer(answer.value, np.float32)
        elif self._recipe.schema and (answer.text is not None or answer.extras) and not answer.error_kind:
            answer.value = self._recipe.typed_value(answer)
        return answer


def _bytes_in_message(entry: Sequence[Any]) -> int:
    """Estimates the size of an entry, which is a key alone or a key with its encoded answer."""
    answer_bytes = len(entry[1]) if len(entry) > 1 else 0
    return 64 + answer_bytes


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]
