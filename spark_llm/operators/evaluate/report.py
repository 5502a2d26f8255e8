"""What `evaluate` returns, and how it is shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

from spark_llm.display import counted, html_table
from spark_llm.operators.evaluate.statistics import RISK

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Confusion = Mapping[tuple[Any, Any], int]
_LABELS_SHOWN = 20
_CHARACTERS_SHOWN = 20
_CELL = 34
_MARGIN = 150


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Each dict is by the name of a predicted column."""

    rows: int
    """The number of rows that have a truth."""
    rows_without_truth: int
    accuracy: dict[str, float]
    """For structs, the share of fields that are right."""
    intervals: dict[str, tuple[float, float]]
    field_accuracy: dict[str, dict[str, float]]
    precision: dict[str, dict[Any, float | None]]
    """By label. None for one that was never predicted."""
    recall: dict[str, dict[Any, float | None]]
    p_values: dict[tuple[str, str], float]
    """For each two columns, how often chance alone would give such a difference."""
    mistakes: DataFrame
    confusion: dict[str, Confusion] = field(default_factory=dict)
    """Rows by their truth and their prediction. That is None where it is null, or no label of the truth's."""
    failed_rows: dict[str, int] = field(default_factory=dict)
    """The number of rows that have a truth and no prediction."""

    def __repr__(self) -> str:
        rows = [_HEADER, *self._rows()]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<div>{escape(note)}</div>" for note in self._notes())
        pictures = "".join(_picture(name, counts) for name, counts in self.confusion.items())
        table = html_table("Evaluation", _HEADER, self._rows())
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}{pictures}</div>'

    def _rows(self) -> list[tuple[str, ...]]:
        rows = []
        for name, share in self.accuracy.items():
            rows.append((name, f"{share:.1%}", "{:.1%} to {:.1%}".format(*self.intervals[name])))
            worst = sorted(self.field_accuracy[name].items(), key=lambda item: item[1])[:_LABELS_SHOWN]
            rows += [(f"  {field}", f"{right:.1%}", "") for field, right in worst]
        return list(rows)

    def _notes(self) -> list[str]:
        left_out = f", and {self.rows_without_truth:,} without a truth left out" if self.rows_without_truth else ""
        notes = [f"{counted(self.rows, 'row')}{left_out}."]
        for name, failed in self.failed_rows.items():
            if failed:
                notes.append(f"In {name}, {counted(failed, 'row')} failed or had no answer, and earned nothing.")
        for (first, second), p in self.p_values.items():
            verdict = "more than chance" if p < RISK else "within chance"
            notes.append(f"The difference between {first} and {second} is {verdict} (p = {p:.2g}).")
        return notes


_HEADER = ("column", "accuracy", f"{1 - RISK:.0%} interval")


def _picture(name: str, counts: Confusion) -> str:
    """Draws a row for each of the commonest labels, whose cells are darker the more of its rows they hold."""
    totals = Counter[Any]()
    for (truth, _), count in counts.items():
        totals[truth] += count
    labels = [label for label, _ in totals.most_common(_LABELS_SHOWN)]
    cells = Counter[tuple[Any, Any]]()
    for (truth, predicted), count in counts.items():
        cells[truth, predicted if predicted in labels else None] += count

    def text(label: Any) -> str:
        words = "(null or other)" if label is None else str(label)
        if len(words) > _CHARACTERS_SHOWN:
            words = words[:_CHARACTERS_SHOWN] + "..."
        return escape(words)

    parts = [f'<text x="0" y="12" font-weight="bold">{escape(name)}: truth down, prediction across</text>']
    for across, predicted in enumerate([*labels, None]):
        x = _MARGIN + across * _CELL
        parts.append(
            f'<text transform="translate({x + _CELL // 2} {_MARGIN - 6}) rotate(-60)">{text(predicted)}</text>'
        )
        for down, truth in enumerate(labels):
            y = _MARGIN + down * _CELL
            count = cells[truth, predicted]
            colour = "#2b7bba" if truth == predicted else "#d9730d"
            strength = 0.05 + 0.65 * count / totals[truth]
            box = f'x="{x}" y="{y}" width="{_CELL - 1}" height="{_CELL - 1}"'
            parts.append(f'<rect {box} fill="{colour}" opacity="{strength:.2f}"/>')
            parts.append(f'<text x="{x + _CELL // 2}" y="{y + 21}" text-anchor="middle">{count or ""}</text>')
    for down, truth in enumerate(labels):
        parts.append(
            f'<text x="{_MARGIN - 6}" y="{_MARGIN + down * _CELL + 21}" text-anchor="end">{text(truth)}</text>'
        )
    width = _MARGIN + (len(labels) + 4) * _CELL
    height = _MARGIN + len(labels) * _CELL
    size = f'width="{max(400, width)}" height="{height}"'
    return f'<svg role="img" {size} font-size="11" fill="currentColor">{"".join(parts)}</svg>'
