"""The option `n`: several answers to a row, as one Answer. A later call can add to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from spark_llm.errors import RowError
from spark_llm.requests.answer import ERROR, Answer
from spark_llm.schema.structured import OutputSchema, Shape

Sample = Mapping[str, Any]
"""As it is stored. Under a schema its value is read from its text, which keeps the types that JSON would lose."""

_TEXTS = ("text", "reasoning", "finish_reason")


def shape(extras: Mapping[str, Shape]) -> Shape:
    return Shape("array", item=Shape("struct", {**dict.fromkeys(_TEXTS, Shape("string")), "error": ERROR, **extras}))


def of(answer: Answer, schema: OutputSchema | None) -> Sample:
    texts = {name: getattr(answer, name) for name in _TEXTS}
    return {**texts, "error": answer.error, "value": None if schema else answer.value, **(answer.extras or {})}


def values(samples: Sequence[Sample], schema: OutputSchema | None) -> list[Any]:
    return [_value(sample, schema) for sample in samples]


def _value(sample: Sample, schema: OutputSchema | None) -> Any:
    try:
        return schema.parse(sample["text"]) if schema and not sample["error"] else sample["value"]
    except RowError:  # a validator that is newer than the sample
        return None


def places_to_draw(known: Sequence[Sample], count: int, *, redraws: bool) -> list[int]:
    """Returns those of the first `count` places that have no sample, or with `redraws` a failed one."""
    return [place for place in range(count) if place >= len(known) or (redraws and known[place]["error"])]


def together(samples: Sequence[Sample], count: int, schema: OutputSchema | None, *, needs_all: bool) -> Answer:
    """Returns one Answer for a row's samples.

    A sample that failed is a null in its place. The row fails if all did, or with `needs_all` if any did. A checkpoint
    may have brought more than the `count` that were asked for, and those are kept.
    """
    is_cut = any(sample["finish_reason"] == "length" for sample in samples[:count])
    answer = Answer(values(samples, schema), finish_reason="length" if is_cut else "stop", extras={"samples": samples})
    errors = [sample["error"] for sample in samples[:count] if sample["error"]]
    return answer.fail(RowError(**errors[0])) if errors and (needs_all or len(errors) == len(samples)) else answer
