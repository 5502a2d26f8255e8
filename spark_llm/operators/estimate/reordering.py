"""An order of a template's paragraphs in which the prefix cache holds more of each prompt."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.display import Table
from spark_llm.requests.template import Template

WORTH_A_CHANGE = 0.1
# The cache holds whole blocks of about 16 tokens, so half of one is computed for each row in any order.
_TOKENS_NEVER_CACHED = 8
# The distinct values are counted roughly, so a field that has nearly one for each row is taken never to repeat.
_OFTEN_REPEATED = 0.8


@dataclass(frozen=True)
class Cheaper(Table):
    template: str
    """The same paragraphs in another order. Answers can change with it, so it is never applied unasked."""
    saving: float
    """The share of the computed prompt tokens that it spares."""
    agreement: float
    """The share of the compared rows to which both orders gave the same answer."""
    interval: tuple[float, float]
    """An exact 95% interval for that."""
    rows: int
    """Those that were compared."""

    @classmethod
    def of(cls, template: str, saving: float, agreeing: int, rows: int) -> Cheaper:
        from scipy.stats import binomtest  # it takes half a second to load

        low, high = binomtest(agreeing, rows).proportion_ci()
        return cls(template, saving, agreeing / rows, (float(low), float(high)), rows)

    def _table(self) -> list[tuple[str, str]]:
        low, high = self.interval
        return [
            ("prompt tokens spared", f"{self.saving:.0%}"),
            ("same answer", f"{self.agreement:.0%} of {self.rows:,} rows ({low:.0%} to {high:.0%})"),
            ("template", repr(self.template)),
        ]


class Repetition:
    """How often the values of a template's fields repeat among some requests."""

    def __init__(self, requests: DataFrame, fields: Sequence[str]) -> None:
        self._requests = requests
        self._values = {name: F.get_json_object("request", f"$.v{at}") for at, name in enumerate(fields)}
        each = [
            F.struct(F.avg(F.octet_length(value)), F.approx_count_distinct(value)) for value in self._values.values()
        ]
        self._count, *measures = requests.agg(F.count("*"), *each).collect()[0]
        self.sizes: dict[str, float] = {name: one[0] or 0.0 for name, one in zip(fields, measures, strict=True)}
        """The mean bytes of each field."""
        self._new_shares = {name: self._new_share(one[1]) for name, one in zip(fields, measures, strict=True)}

    def gain_at_the_front(self, fields: Sequence[str]) -> float:
        """Returns the bytes of a row that would be cached if the prompt began with these fields."""
        return sum(map(self.sizes.__getitem__, fields)) * (1 - max(map(self._new_shares.__getitem__, fields)))

    def new_shares(self, fields: Sequence[str]) -> list[float]:
        """Returns for each field the share of the rows whose prompt is new up to its end, in this order of them."""
        if len(fields) == 1:
            return [1.0]
        values = [self._values[name] for name in fields]
        starts = [F.approx_count_distinct(F.xxhash64(*values[:end])) for end in range(1, len(values) + 1)]
        return list(map(self._new_share, self._requests.agg(*starts).collect()[0]))

    def _new_share(self, distinct: int) -> float:
        share: float = distinct / self._count
        return share if share < _OFTEN_REPEATED else 1.0


def reordered(template: str, repetition: Repetition) -> str | None:
    """Returns the template with its fixed paragraphs first, then those that repeat, or None if it is in that order.

    Without a blank line, each line is a paragraph. A last one that ends in a colon, such as "Answer:", stays last.
    """
    body = template.strip()
    separator = "\n\n" if re.search(r"\n\s*\n", body) else "\n"
    paragraphs: list[str] = []
    for piece in re.split(r"\r?\n\s*\n" if separator == "\n\n" else r"\r?\n", body):
        if paragraphs and _is_unfinished(paragraphs[-1]):
            paragraphs[-1] += separator + piece
        else:
            paragraphs.append(piece)
    cue = [paragraphs.pop()] if paragraphs[-1].endswith(":") else []

    def gain(paragraph: str) -> float:
        fields = Template.parse(paragraph).fields
        return repetition.gain_at_the_front(fields) if fields else float("inf")

    in_order = sorted(paragraphs, key=gain, reverse=True)
    return None if in_order == paragraphs else separator.join([*in_order, *cue])


def _is_unfinished(paragraph: str) -> bool:
    """Returns whether a paragraph must stay with the next: it is a heading, or has opened a tag or a quotation."""
    is_quoting = any(paragraph.count(marks) % 2 for marks in ("```", '"""', "'''"))
    has_open_tag = any(f"</{name}>" not in paragraph for name in re.findall(r"^\s*<(\w+)[^>\n]*>", paragraph, re.M))
    is_heading = paragraph.rstrip().endswith(":") or re.fullmatch(r"#+ [^\n{]*", paragraph.strip())
    return bool(is_quoting or has_open_tag or is_heading)


def computed_tokens(template: Template, new_shares: Sequence[float], tokens: Mapping[str, float]) -> float:
    """Returns the prompt tokens that an ideal cache leaves to compute for a row.

    `tokens` has those of each text of the template, and the mean of each field under its name in braces.
    """
    total, new_share = float(_TOKENS_NEVER_CACHED), 0.0
    for part in template.parts:
        if isinstance(part, int):
            new_share = max(new_share, new_shares[part])
        total += new_share * tokens[piece_name(template, part)]
    return total


def piece_name(template: Template, part: str | int) -> str:
    return part if isinstance(part, str) else f"{{{template.fields[part]}}}"


def best_first_field(template: Template, repetition: Repetition, new_shares: Sequence[float]) -> tuple[str, float]:
    """Returns the later field that would gain most at the front, and the share of the values' text that it spares."""
    sizes = [repetition.sizes[name] for name in template.fields]
    now = sum(size * share for size, share in zip(sizes, new_shares, strict=True))
    best = max(template.fields[1:], key=lambda name: repetition.gain_at_the_front([name]))
    then = sum(sizes) - repetition.gain_at_the_front([best])
    return best, (now - then) / max(1.0, sum(sizes))
