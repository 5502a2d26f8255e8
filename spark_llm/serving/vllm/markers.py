"""Markers: text that a model takes for the structure of a chat, such as <|im_end|>.

A server tokenises the chat template and the users' text as one string, so a marker in a value would open or end a
turn. A zero-width space after its first character makes it ordinary text on every route and server.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

_BREAK = "\u200b"
_BAR = "[|\uff5c]"
_NAME = r"[^\s<>]{1,60}"
# Those of the common families, since only vLLM tells us its own.
COMMON = "|".join(
    (
        rf"<{_BAR}{_NAME}>|<{_NAME}{_BAR}>|\[\|\w{{1,30}}\|\]",
        r"\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]|<</?SYS>>|</?s>",
        r"<(?:bos|eos|(?:start|end)_of_\w{1,20}|seed:[be]os|(?:extra_id_|SPECIAL_|reserved_|unused)\d{1,4})>",
    )
)
_IN_BRACKETS = re.compile(rf"<{_NAME}>|\[/?[A-Za-z_]{{2,30}}\]")
# Chat templates expect these in the text of an earlier answer.
_OF_AN_ANSWER = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def of_model(rendered_chat: str, its_tokens: Iterable[str], special_tokens: Iterable[str]) -> tuple[str, ...]:
    """Returns a model's markers that are not common ones, from a sample chat and from the tokenizer."""
    found = {*_IN_BRACKETS.findall(rendered_chat), *filter(_is_markup, its_tokens), *special_tokens}
    return tuple(sorted(marker for marker in found if len(marker.strip()) > 1 and not re.search(COMMON, marker)))


def _is_markup(token: str) -> bool:
    """Letters between two signs. SentencePiece's sign for a space begins ordinary words."""
    has_letters = any(character.isalpha() for character in token[1:-1])
    return has_letters and token[0] != "\u2581" and all(unicodedata.category(token[at])[0] in "PS" for at in (0, -1))


class Markers:
    def __init__(self, of_model: Collection[str]) -> None:
        self._pattern = re.compile("|".join((COMMON, *map(re.escape, of_model))))

    def is_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def escape(self, text: str) -> str:
        return self.escape_pieces([text])[0]

    def escape_pieces(
        self, pieces: Sequence[str], trusted: Collection[int] = (), kept: Collection[str] = ()
    ) -> list[str]:
        """Escapes the markers in pieces that will stand side by side.

        A marker stays if it is in `kept`, or within `trusted` pieces.
        """
        whole = "".join(pieces)
        if not (found := self._pattern.search(whole)):
            return list(pieces)
        ends = list(itertools.accumulate(map(len, pieces)))
        breaks: list[list[int]] = [[] for _ in pieces]
        first = 0
        while found:
            while ends[first] <= found.start():
                first += 1
            last = first
            while ends[last] < found.end():
                last += 1
            if found[0] not in kept and any(at not in trusted for at in range(first, last + 1)):
                breaks[first].append(found.start() + 1 - (ends[first] - len(pieces[first])))
            found = self._pattern.search(whole, found.start() + 1)
        return [
            _BREAK.join(piece[start:end] for start, end in itertools.pairwise([0, *places, len(piece)]))
            for piece, places in zip(pieces, breaks, strict=True)
        ]

    def escape_message(self, message: Any) -> Any:
        """Escapes every text of a chat message, its role and its tool calls included."""
        if not isinstance(message, dict):
            return message
        kept = _OF_AN_ANSWER if message.get("role") == "assistant" else ()
        escaped = self._escape_json(message, kept)
        if isinstance(parts := escaped.get("content"), list):  # a template may join them with nothing between
            texts = [part for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
            for part, text in zip(texts, self.escape_pieces([part["text"] for part in texts], kept=kept), strict=True):
                part["text"] = text
        return escaped

    def _escape_json(self, value: Any, kept: Collection[str]) -> Any:
        if isinstance(value, dict):
            return {key: item if key.endswith("_url") else self._escape_json(item, kept) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_json(item, kept) for item in value]
        return self.escape_pieces([value], kept=kept)[0] if isinstance(value, str) else value

    def unescape(self, answer: str) -> str:
        """Takes the break out of a marker that the model has copied, as it is or as JSON spells it."""
        if _BREAK not in answer and "\\u200b" not in answer:
            return answer

        def mended(found: re.Match[str]) -> str:
            is_marker = self._pattern.match(found[1] + answer[found.end() : found.end() + 100].replace(_BREAK, ""))
            return found[1] if is_marker else found[0]

        return re.sub(rf"(\S)(?:{_BREAK}|\\u200b)", mended, answer)
