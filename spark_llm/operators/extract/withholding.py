"""Takes the values that are not kept out of a document's answer, and lists all of them as evidence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spark_llm.errors import RowError
from spark_llm.operators.extract.fields import ROOT, FieldSchema
from spark_llm.operators.extract.support.tracing import Trace, Tree, traces_in
from spark_llm.schema.json_text import as_text
from spark_llm.schema.nodes import Json, non_null, schema_at, takes_null
from spark_llm.schema.structured import Shape

_TEXT, _OFFSET = Shape("string"), Shape("integer")
_ENTRY = {"field": _TEXT, "quote": _TEXT, "column": _TEXT, "start": _OFFSET, "end": _OFFSET}
_ENTRY.update(value=_TEXT, kept=Shape("boolean"), probability=Shape("double"))
EVIDENCE = Shape("array", item=Shape("struct", _ENTRY))


def as_given(tree: Tree) -> Any:
    """Returns the value with all that the model gave."""
    if isinstance(tree, dict):
        return {name: as_given(inner) for name, inner in tree.items()}
    if isinstance(tree, list):
        return [as_given(inner) for inner in tree]
    return tree and tree.value


class Withholding:
    """Goes through a tree once. `value` is what is left, and `error` is set if that lacks a value it must have."""

    def __init__(
        self, tree: Tree, schema: FieldSchema, texts: Sequence[str], columns: Sequence[str], *, is_whole: bool
    ) -> None:
        self._is_whole = is_whole
        self._texts = texts
        self._columns = columns
        self.evidence: list[dict[str, Any]] = []
        self.traces: list[tuple[str, Trace]] = []
        """Each with the name of its field, as `composed` takes it."""
        self.error: RowError | None = None
        may_be_null = takes_null(schema.declared) and schema.shape.kind != "struct"
        self.value = self._kept(tree, schema.declared, schema.shape, "", "", may_go=may_be_null)

    def _kept(self, tree: Tree, node: Json, shape: Shape, path: str, name: str, *, may_go: bool) -> Any:
        """Returns what is kept of a tree. `may_go` says whether the schema lets all of it be left out."""
        if tree is None:  # where a text cannot be null, a blank one is how the model says that there is none
            return "" if self._is_whole and not (may_go or takes_null(node)) and shape.kind == "string" else None
        if may_go and not isinstance(tree, list) and _is_all_withheld(tree):
            error = self.error
            self._kept(tree, node, shape, path, name, may_go=False)
            self.error = error
            return None
        if isinstance(tree, Trace):
            self._list(tree, path, name or ROOT)
            if not tree.is_kept:
                self.error = self.error or _lacks(tree, name or ROOT)
            return tree.value if tree.is_kept else None
        if shape.item is None:
            required, values = non_null(node).get("required", ()), {}
            for key, inner in tree.items():
                child = schema_at(node, key)
                steps = f"{path}.{key}" if path else key, f"{name}.{key}" if name else key
                is_optional = key not in required or takes_null(child)
                values[key] = self._kept(inner, child, shape.fields[key], *steps, may_go=is_optional)
            return values
        if isinstance(tree, dict):
            entries = {
                key: self._kept(
                    inner, schema_at(node, key), shape.item, f"{path}.{key}" if path else key, name, may_go=True
                )
                for key, inner in tree.items()
            }
            return {
                key: value for key, value in entries.items() if value is not None or takes_null(schema_at(node, key))
            }
        items: list[Any] = []
        for item in tree:
            _withhold_composed_remains(item)
            has_value = any(traces_in(item)) and not _is_all_withheld(item)
            # An item that is left out has no number, so that the others' are those of the result.
            step = f"{path}[{len(items) if has_value else ''}]"
            value = self._kept(item, schema_at(node, 0), shape.item, step, name, may_go=True)
            if has_value:
                items.append(value)
        return items

    def _list(self, trace: Trace, path: str, name: str) -> None:
        entry: dict[str, Any] = {"field": path, "quote": trace.quote, "column": None, "start": None, "end": None}
        if trace.place:
            column, start, end = trace.place
            entry.update(quote=self._texts[column][start:end], column=self._columns[column], start=start, end=end)
        self.evidence.append(
            {**entry, "value": as_text(trace.value), "kept": trace.is_kept, "probability": trace.probability}
        )
        self.traces.append((name, trace))


def _is_all_withheld(tree: Tree) -> bool:
    are_kept = [trace.is_kept for _, trace in traces_in(tree)]
    return bool(are_kept) and not any(are_kept)


def _withhold_composed_remains(item: Tree) -> None:
    """Withholds all of a list's item if none of its checked values is kept, since the model has invented the item."""
    traces = [trace for _, trace in traces_in(item)]
    if (checked := [trace for trace in traces if trace.is_checked]) and not any(trace.is_kept for trace in checked):
        for trace in traces:
            trace.is_kept = False


def _lacks(trace: Trace, name: str) -> RowError:
    if trace.supports or not trace.is_checked:
        reason, other_fix = "is less likely than min_probability", "lower that"
    else:
        reason, other_fix = "has no support in the text", f"pass composed=[{name!r}] if the model is to word it itself"
    return RowError(
        "invalid_output",
        f"The model's value for {name} {reason}, and the field cannot be null. Let it be null, or {other_fix}.",
    )
