"""A file of labels: JSON, or a label on each line, with any description after a colon."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

import msgspec

from spark_llm.cli.files.text_files import read_text
from spark_llm.errors import ConfigError

_SURE_COLON = re.compile(r":(?:\s|$)")


def read_labels(path: Path) -> list[str] | dict[str, str]:
    text = read_text(path)
    if path.suffix.lower() == ".txt":
        return _from_lines([line.strip() for line in text.splitlines() if line.strip()], path)
    try:
        labels: list[str] | dict[str, str] = msgspec.json.decode(text, type=list[str] | dict[str, str])
    except msgspec.MsgspecError as error:
        raise ConfigError(f"{path} must hold a list of labels, or an object of descriptions: {error}.") from None
    return labels


def _from_lines(lines: list[str], path: Path) -> dict[str, str]:
    """A colon without a space after it may also be a part of the label, as in `topic:billing` or `10:30`."""
    starts = Counter(line.partition(":")[0] for line in dict.fromkeys(lines))
    labels = {}
    for line in lines:
        label, *rest = _SURE_COLON.split(line, maxsplit=1)
        start, colon, end = line.partition(":")
        is_in_label = starts[start] > 1 or (start[-1:].isdigit() and end[:1].isdigit())
        if colon and not rest and not is_in_label:
            if len(end.split()) == 1:
                raise ConfigError(
                    f"In {path}, {line[:80]!r} may be one label, or a label and its description. Put a space after "
                    "the colon for the second, or another colon at the end for the first."
                )
            label, rest = start, [end]
        labels[label.strip()] = "".join(rest).strip()
    return labels
