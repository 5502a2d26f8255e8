"""Where a model's reasoning ends and its answer begins."""

from __future__ import annotations

_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}


def has_closing_tag(text: str) -> bool:
    return any(closing in text for closing in _TAGS.values())


def opens_with_tag(text: str) -> bool:
    return text.lstrip().startswith(tuple(_TAGS))


def split_inline(text: str, is_open: bool) -> tuple[str | None, str]:
    """Reasoning and answer, where the server has no parser to part them.

    `is_open` says that the chat template has opened the tag, so that only its end shows.
    """
    for opening, closing in _TAGS.items():
        if text.lstrip().startswith(opening) or (is_open and closing in text):
            thought, _, answer = text.partition(closing)
            return thought.strip().removeprefix(opening).strip(), answer.lstrip()
    return None, text
