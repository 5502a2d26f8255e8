"""From a row's values to the fields of a request."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from spark_llm.errors import RowError
from spark_llm.requests.options import OPTIONS
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template, filled
from spark_llm.requests.text import media
from spark_llm.requests.text.message_parts import restored_parts
from spark_llm.schema.json_text import as_text
from spark_llm.serving.vllm.markers import Markers

_SPEAKERS = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


@dataclass(slots=True)
class Row:
    texts: list[str]
    """What truncation may shorten: the template's values, or the messages' texts."""
    options: dict[str, Any]
    images: list[dict[str, Any]]
    messages: list[dict[str, Any]] | None = None
    shots: Sequence[tuple[str, str]] | None = None
    """In place of the recipe's."""
    samples: Sequence[Any] = ()
    """Those that it has already."""
    places_to_draw: list[int] | None = None
    """Of the samples that it still needs. None until it has been asked about."""

    @property
    def has_parts(self) -> bool:
        """Whether there may be more than text in the prompt."""
        return bool(self.images) or any(isinstance(turn.get("content"), list) for turn in self.messages or ())


def read_row(recipe: Recipe, values: list[Any]) -> Row | None:
    """Reads a row's values. Returns None for a row that is skipped, which gets a null answer and no request."""
    if not values:
        return None
    count, domains = len(recipe.fields), recipe.options.get("allowed_media_domains") or ()
    fields, names, images = values[:count], recipe.fields, []
    if recipe.image_columns:
        images = media.image_parts(recipe.images_in(values), domains)
        fields, names = [*fields, images or None], (*names, "images")
    if (given := filled(fields, names, recipe.options.get("null_as"))) is None:
        return None
    options = {}
    for name, value in zip(recipe.per_row, values[count:], strict=False):
        if value is not None:
            value = float(value) if isinstance(value, Decimal) else value
            if not OPTIONS[name].rule[0](value):
                raise RowError("bad_input", f"The row's {name} must be {OPTIONS[name].rule[1]}.")
            options[name] = value
    # With floats in place of a row's exact decimals.
    samples = json.loads(as_text(values[-1]["samples"])) if len(values) > count + len(recipe.option_columns) else ()
    if _is_conversation(recipe.template, given):
        messages = [_message(entry, domains) for entry in given[0]]
        if not messages:
            raise RowError("bad_input", "The array of chat messages is empty.")
        return Row(
            [text for message in messages for text in _texts_of(message)], options, images, messages, samples=samples
        )
    return Row([as_text(value) for value in given[:count]], options, images, samples=samples)


def prompt_size(recipe: Recipe, row: Row, texts: list[str]) -> int:
    """Counts the characters of text in the row's prompt, without rendering it."""
    system = row.options.get("system", recipe.options.get("system")) or ""
    if row.messages is not None:
        own = sum(map(len, texts)) + sum(len(str(turn)) for turn in row.messages if not _texts_of(turn))
    else:
        own = recipe.template.size(texts) if recipe.template else len(texts[0])
    return len(system) + recipe.characters_of_shots + own


def prompt_fields(recipe: Recipe, row: Row, texts: list[str], chat: bool, markers: Markers) -> dict[str, Any]:
    """Returns the fields of a request that hold the row's prompt.

    The markup of the template and of a fixed system prompt is the program's own. That of a value is escaped.
    """
    system = markers.escape(row.options["system"]) if "system" in row.options else recipe.options.get("system")
    examples = recipe.shots if row.shots is None else row.shots
    if row.messages is None:
        if not chat:
            text = recipe.text(texts) if recipe.is_whole_prompt else recipe.text(texts, markers)
            shots = [f"{prompt}\n{answer}" for prompt, answer in examples]
            return {"prompt": "\n\n".join([*filter(None, [system]), *shots, text])}
        turns: list[dict[str, Any]] = [{"role": "user", "content": recipe.text(texts, markers)}]
    elif not chat:
        raise RowError("bad_input", "Chat messages need chat=True and a model with a chat template.")
    else:
        contents = iter(texts)
        turns = [markers.escape_message(_with_texts(turn, contents)) for turn in row.messages]
    if row.images:
        content = turns[-1].get("content") or []
        words = [{"type": "text", "text": content}] if isinstance(content, str) else content
        turns[-1] = {**turns[-1], "content": [*row.images, *words]}
    # A row's own system message takes the place of the job's: templates allow one, at the start.
    head = [turns.pop(0)] if turns[0]["role"] == "system" else []
    if system and not head:
        head = [{"role": "system", "content": system}]
    for prompt, answer in examples:
        shot = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        head += map(markers.escape_message, shot)
    return {"messages": head + turns}


def as_transcript(messages: Sequence[dict[str, Any]]) -> str:
    """Returns a chat for a person to read. A lone message of the user's is just its text."""

    def said(content: Any) -> str:
        if not isinstance(content, list):
            return str(content or "")
        return "\n".join(part["text"] if _is_text_part(part) else "(media)" for part in content)

    if len(messages) == 1:
        return said(messages[0].get("content"))
    return "\n".join(f"[{message['role']}] {said(message.get('content'))}" for message in messages)


def _is_conversation(template: Template | None, fields: list[Any]) -> bool:
    if template is None:
        return isinstance(fields[0], list)
    if not template.is_bare_field or not isinstance(fields[0], list):
        return False
    # An array of employees has roles too, but no content. One of payments has `from` and `value`, but no speakers.
    entries = (_from_sharegpt(entry) for entry in fields[0] if isinstance(entry, dict))
    return any({"role", "content"} <= entry.keys() for entry in entries)


def _from_sharegpt(entry: dict[str, Any]) -> dict[str, Any]:
    role = _SPEAKERS.get(str(entry.get("from")).lower()) if "value" in entry and not entry.get("role") else None
    return {"role": role, "content": entry["value"]} if role else entry


def _texts_of(message: dict[str, Any]) -> list[str]:
    """Returns what truncation may shorten. A system message holds instructions, which stay whole."""
    content = None if message["role"] == "system" else message.get("content")
    if isinstance(content, list):
        return [part["text"] for part in content if _is_text_part(part)]
    return [content] if isinstance(content, str) else []


def _with_texts(message: dict[str, Any], texts: Iterator[str]) -> dict[str, Any]:
    if not _texts_of(message):
        return message
    if isinstance(message["content"], str):
        return {**message, "content": next(texts)}
    parts = [{**part, "text": next(texts)} if _is_text_part(part) else part for part in message["content"]]
    return {**message, "content": parts}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _message(entry: Any, domains: Sequence[str]) -> dict[str, Any]:
    if not isinstance(entry, dict) or not isinstance((entry := _from_sharegpt(entry)).get("role"), str):
        raise RowError(
            "bad_input",
            "An array must hold chat messages: each with a role and a content, or with a value that is `from` human, "
            "gpt or system. To use it as text, give a template with words of its own.",
        )
    message: dict[str, Any] = _without_nulls(entry)
    if "content" in message:
        message["content"] = restored_parts(message["content"])
    content = message.get("content")
    if content is None and "tool_calls" not in message:
        raise RowError("bad_input", "A chat message has no content.")
    for part in content if isinstance(content, list) else [content]:
        media.check_part(part, domains)
    return message


def _without_nulls(value: Any) -> Any:
    """Leaves out the fields that are null. An array of structs gives every element every field."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
