"""What the merging of a document's chunks has to ask the model, and what the model has answered so far."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from spark_llm.operators.extract.chunking import Chunk
from spark_llm.operators.extract.fields import ROOT, FieldSchema, leaves, spelt
from spark_llm.operators.extract.readings import Reading
from spark_llm.operators.extract.support.excerpt import Place
from spark_llm.operators.extract.support.quotes import plain
from spark_llm.operators.extract.support.tracing import Path, Trace, Tree, traces_in
from spark_llm.schema.json_text import as_text

_RIVALS_AT_ONCE = 4
_LONGEST_RIVAL = 200
_AROUND_A_VALUE = 150
_LONGEST_PASSAGE = 900
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Choice(msgspec.Struct, tag=True):
    """Asks which of some values is a field's. The answer is the number of one."""

    field: str
    description: str | None
    passages: list[str]
    values: list[str]


class Rereading(msgspec.Struct, tag=True):
    """Asks about some passages as about any chunk. The answer is a list of Readings."""

    chunk: Chunk


Question = Choice | Rereading


def essence(value: Any) -> Any:
    """Returns a form that is equal for two scalars that say the same."""
    return plain(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Doubts:
    """A method returns None where it has no answer yet, and adds the question to `unanswered`."""

    schema: FieldSchema
    texts: Sequence[str]
    other_values: Sequence[Any]
    """The row's values beside its texts."""
    answers: Mapping[str, str]
    """By the SHA-256 of each question's JSON."""
    earlier_value: Any = None
    """What release 0.1.0 has merged from the same readings. It paid for its choices, so they stand."""
    unanswered: list[str] = field(default_factory=list)

    def muted(self) -> Doubts:
        """Returns a copy whose questions are not asked, for those that depend on an answer still to come."""
        return replace(self, unanswered=[])

    def choose(self, path: Path, rivals: Sequence[Trace]) -> Trace | None:
        """Returns the one of several different values that is the field's."""
        earlier = essence(dict(leaves(self.earlier_value)).get(path))
        if chosen := next((one for one in rivals if essence(one.value) == earlier), None):
            return chosen
        # A small model leans towards the first one, so that is the likeliest.
        rivals = sorted(rivals, key=lambda one: -(one.probability or 0.0))
        while len(rivals) > 1:
            groups = [rivals[at : at + _RIVALS_AT_ONCE] for at in range(0, len(rivals), _RIVALS_AT_ONCE)]
            rivals = [winner for group in groups if (winner := self._choose_among_few(path, group))]
            if len(rivals) < len(groups):
                return None
        return rivals[0]

    def are_one_item(self, path: Path, first: Tree, second: Tree) -> bool | None:
        """Returns whether two like items at different places are one thing that is mentioned twice.

        They are if the model, with both in view, lists it once.
        """
        if self.earlier_value is not None:
            return False
        places = sorted(self._around(item) for item in (first, second))
        if places[0].overlaps(places[1]):
            places = [places[0]._replace(end=max(place.end for place in places))]
        texts = [
            "\n\n".join(text[place.start : place.end] for place in places if place.column == column)
            for column, text in enumerate(self.texts)
        ]
        if (answer := self._ask(Rereading(Chunk([*texts, *self.other_values], [0] * len(texts))))) is None:
            return None
        each = [
            {(inner, essence(one.value)) for inner, one in traces_in(item) if one.is_kept} for item in (first, second)
        ]
        wanted = each[0] & each[1]
        listed = 0
        for reading in msgspec.json.decode(answer, type=list[Reading]):
            items: dict[Any, set[Any]] = {}
            for inner, value in leaves(self.schema.read(reading.reply).value):
                if inner[: len(path)] == path and len(inner) > len(path):
                    items.setdefault(inner[len(path)], set()).add((inner[len(path) + 1 :], essence(value)))
            listed += sum(wanted <= item for item in items.values())
        return listed == 1

    def _choose_among_few(self, path: Path, rivals: Sequence[Trace]) -> Trace | None:
        by_text = {" ".join(as_text(one.value).split())[:_LONGEST_RIVAL].strip(): one for one in rivals}
        if len(by_text) == 1:
            return rivals[0]
        places = dict.fromkeys(self._around(one) for one in rivals if one.place)
        passages = [self.texts[place.column][place.start : place.end] for place in places]
        answer = self._ask(Choice(spelt(path) or ROOT, self.schema.description_of(path), passages, list(by_text)))
        return None if answer is None else list(by_text.values())[int(answer)]

    def _around(self, tree: Tree) -> Place:
        """Returns the passage round a value, in whole words."""
        places = sorted(trace.place for _, trace in traces_in(tree) if trace.place)
        column, start, _ = max(places, key=lambda place: place.end - place.start)
        near = [one for one in places if one.column == column and abs(one.start - start) < _LONGEST_PASSAGE // 2]
        start, text = near[0].start, self.texts[column]
        end = min(max(one.end for one in near), start + _LONGEST_PASSAGE)
        before, after = text[max(0, start - _AROUND_A_VALUE) : start], text[end : end + _AROUND_A_VALUE]
        if start > _AROUND_A_VALUE:
            before = re.sub(r"\A\S*\s", "", before)
        if end + _AROUND_A_VALUE < len(text):
            after = re.sub(r"\s\S*\Z", "", after)
        return Place(column, start - len(before), end + len(after))

    def _ask(self, question: Question) -> str | None:
        encoded = _encode(question)
        answer = self.answers.get(hashlib.sha256(encoded).hexdigest())
        if answer is None:
            self.unanswered.append(encoded.decode())
        return answer
