"""How tables, times and counts are shown to a person."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

_CELL = ' style="text-align:left;vertical-align:top"'


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (escape("" if cell is None else str(cell)).replace("$", "<span>$</span>") for cell in cells)
        return "<tr>" + "".join(f"<{tag}{_CELL}>{text}</{tag}>" for text in texts) + "</tr>"

    head = f"<thead>{line('th', header)}</thead>" if header else ""
    body = "".join(line("td", row) for row in rows)
    return f"<div><b>{escape(caption)}</b><table>{head}<tbody>{body}</tbody></table></div>"


def svg_line(title: str, points: Sequence[tuple[float, float]]) -> str:
    """Returns a chart of values over seconds, from 0 on both axes. Empty for fewer than two points."""
    if len(points) < 2:
        return ""
    end, top = points[-1][0] or 1, max(value for _, value in points)
    line = " ".join(f"{60 + 400 * at / end:.1f},{100 - 75 * value / (top or 1):.1f}" for at, value in points)
    labels = [
        (60, 14, "start", title),
        (55, 29, "end", f"{top:,.0f}"),
        (55, 100, "end", "0"),
        (460, 114, "end", duration(end)),
    ]
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="{side}">{escape(text)}</text>' for x, y, side, text in labels)
    return (
        f'<svg role="img" width="470" height="120" font-size="12" fill="currentColor">{texts}'
        '<path d="M60 25V100H460" fill="none" stroke="gray"/>'
        f'<polyline points="{line}" fill="none" stroke="#2b7bba" stroke-width="2"/></svg>'
    )


class Table:
    """Prints as one line, and shows as a table in a notebook."""

    def _table(self) -> list[tuple[str, str]]:
        raise NotImplementedError

    def __str__(self) -> str:
        return "; ".join(f"{name}: {value}" for name, value in self._table())

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, (), self._table())


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
