"""From the text of a reply to the row's value. A reply that holds none, or only a part of one, is an error."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from spark_llm.errors import RowError
from spark_llm.requests.answer import Answer
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text import tool_calls
from spark_llm.transport import replies
from spark_llm.transport.messages import ServerInfo
from spark_llm.transport.replies import Message

_DECORATION = " \t\r\n\"'`*\u201c\u201d"
_FULL_STOPS = ".!\u3002\uff01"
_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}


class ValueReader:
    def __init__(self, recipe: Recipe, info: ServerInfo) -> None:
        self._schema = recipe.schema
        self._labels = recipe.options.get("choices")
        self._options = recipe.options
        self._info = info
        self._tools = tool_calls.CallChecker(recipe.options)

    def of(self, answer: Answer, message: Message, users_limit: int | None) -> Any:
        """Raises RowError. `users_limit` is the row's max_tokens, at which plain text may be cut."""
        text, is_cut = answer.text or "", answer.finish_reason == "length"
        if not (is_cut or replies.is_whole(answer.finish_reason)):
            raise _ended_early(answer.finish_reason or "")
        if "tools" in self._options:
            if is_cut:  # half a call would pass for text
                raise self._cut_off("The answer was cut off", answer, users_limit)
            if not (message.tool_calls or text.strip()):
                self._check_empty(answer, message, users_limit)
            calls = tool_calls.calls_in(message.tool_calls or ())
            self._tools.check(calls)
            return {"text": text or None, "tool_calls": calls}
        if not text.strip():
            self._check_empty(answer, message, users_limit)
        try:
            value = self._schema.parse(text) if self._schema else self._label(text) if self._labels else text
        except RowError:
            if not is_cut:
                raise
        else:
            # JSON that parses is whole, unless it is a bare number.
            is_whole = not text[-1:].isdigit() if self._schema else _reached(answer, users_limit)
            if is_whole or not is_cut:
                return value
        raise self._cut_off("The answer was cut off", answer, users_limit)

    def _check_empty(self, answer: Answer, message: Message, users_limit: int | None) -> None:
        """Raises RowError for an empty text, if the model gave something else in its place."""
        if message.tool_calls:
            raise RowError("invalid_output", "The model called a tool, and gave no answer. Pass the tools as tools=.")
        if message.refusal:
            raise RowError("invalid_output", "The model refused to answer.")
        if answer.finish_reason == "length" and answer.reasoning:
            raise self._cut_off("The model was still thinking", answer, users_limit)
        # Some servers hide the reasoning. A token that shows has at least one character.
        if answer.finish_reason == "length" and len(answer.text or "") < (answer.completion_tokens or 1):
            raise self._cut_off("The reply had no text yet, as when the model is still thinking,", answer, users_limit)
        if answer.reasoning:
            raise RowError("invalid_output", "The model gave reasoning, and no answer after it.")
        if message.content is None:
            raise RowError("invalid_output", "The reply has no content.")

    def _label(self, text: str) -> str:
        labels = self._labels or ()
        if self._info.version is None and text.strip() not in labels:
            with suppress(ValueError, KeyError, TypeError):
                text = str(json.loads(text)["label"])
        if text.strip() in labels:
            return text.strip()
        # A server may ignore the constraint. The less of a label is passed over, the more labels stay apart.
        for signs in (_DECORATION, _DECORATION + _FULL_STOPS):
            alike = [label for label in labels if label.casefold() == text.strip(signs).casefold()]
            if len(alike) == 1:
                return alike[0]
        raise RowError("invalid_output", "The answer is not one of the choices.")

    def _cut_off(self, what: str, answer: Answer, users_limit: int | None) -> RowError:
        context = self._info.max_model_len
        if _reached(answer, users_limit):
            return RowError("cut_off", f"{what} at max_tokens. Raise max_tokens.")
        if context and answer.tokens >= context:
            fix = "Shorten the prompt, or raise max_model_len."
            return RowError("cut_off", f"{what} at the end of the model's context of {context:,} tokens. {fix}")
        after = f" after {answer.completion_tokens:,} tokens" if answer.completion_tokens else ""
        if users_limit:
            return RowError("cut_off", f"{what}{after}, by a limit of the server's that is below max_tokens.")
        return RowError("cut_off", f"{what}{after}. Pass max_tokens: a larger one, or one at which it may be cut.")


def _ended_early(reason: str) -> RowError:
    if replies.is_filtered(reason):
        return RowError("bad_input", "The server's content filter stopped the answer.")
    return RowError("cut_off", f"The answer may be only a part of one: the server ended it for {reason[:80]!r}.")


def _reached(answer: Answer, limit: int | None) -> bool:
    """Returns whether it was this limit that cut the answer, and not the context or the server."""
    return limit is not None and (answer.completion_tokens or limit) >= limit


def has_closing_tag(text: str) -> bool:
    return any(closing in text for closing in _TAGS.values())


def opens_with_tag(text: str) -> bool:
    return text.lstrip().startswith(tuple(_TAGS))


def split_inline(text: str, is_open: bool) -> tuple[str | None, str]:
    """Returns reasoning and answer, where the server has no parser to part them.

    `is_open` says that the chat template has opened the tag, so that only its end shows.
    """
    for opening, closing in _TAGS.items():
        if text.lstrip().startswith(opening) or (is_open and closing in text):
            thought, _, answer = text.partition(closing)
            return thought.strip().removeprefix(opening).strip(), answer.lstrip()
    return None, text
