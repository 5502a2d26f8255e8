"""Renders a chat on our side, exactly as the server's chat route would, so that rows can share a request.

The server is asked once how it renders a placeholder. What stands before and after it is the frame.
"""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from spark_llm.transport.messages import DETOKENIZE, TOKENIZE

Ask = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
_PLACEHOLDER = "Placeholder7"
_PROBES = (
    "Plain words, 12345.",
    "  spaces around  ",
    "\n\nlines\r\n\tand a tab\n",
    '"It\'s" {{ x }} & <3 \\ %s',
    "Za\u017c\xf3\u0142\u0107 e\u0301 \u65e5\u672c\u8a9e \u0935\u093e\u0915\u094d\u092f \U0001f642\xa0\ufb01",
)
# A special token, or a word that some chat templates act on.
_MAY_BE_SPECIAL = re.compile(r"<[^\s<>]{1,40}>|\[/?[A-Za-z_]+\]|/(no_?)?think")


@dataclass(frozen=True)
class Frame:
    before: str
    after: str
    strips: bool = False
    """Whether the template trims the text."""
    tokenizer: Any = None
    """With one, prompts go as token ids, which the server need not tokenise."""
    head: tuple[int, ...] = ()
    """The tokens ahead of `before`, up to a special token, which no text after it can change."""
    tail: tuple[int, ...] = ()
    """Likewise, the tokens that follow `after`."""

    @staticmethod
    def takes(text: str) -> bool:
        return bool(text.strip()) and not _MAY_BE_SPECIAL.search(text)

    def prompts(self, texts: list[str]) -> list[Any]:
        whole = [self.before + (text.strip() if self.strips else text) + self.after for text in texts]
        if self.tokenizer is None:
            return whole
        # From tokenizers 0.20 on there is a call that leaves out the offsets.
        encode = getattr(self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch)
        return [[*self.head, *one.ids, *self.tail] for one in encode(whole, add_special_tokens=False)]

    async def tokens(self, text: str, ask: Ask) -> list[int]:
        """Returns what the model would see."""
        (prompt,) = self.prompts([text])
        return list(
            prompt
            if self.tokenizer
            else (await ask(TOKENIZE, {"prompt": prompt, "add_special_tokens": False}))["tokens"]
        )

    def with_tokenizer(self, tokenizer: Any) -> Frame:
        specials = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        cut = max([0, *(self.before.rfind(special) for special in specials)])
        head = tokenizer.encode(self.before[:cut], add_special_tokens=False).ids
        end = min([len(self.after), *(self.after.find(one) + len(one) for one in specials if one in self.after)])
        closing, whole = (
            tokenizer.encode(text, add_special_tokens=False).ids for text in (self.after[:end], self.after)
        )
        tail = whole[len(closing) :]
        return Frame(self.before[cut:], self.after[:end], self.strips, tokenizer, tuple(head), tuple(tail))


async def find_frame(chat: dict[str, Any], weights: str | None, ask: Ask) -> Frame | None:
    """Finds what the chat template puts round a row's text.

    `chat` holds the messages ahead of the row's, and the template's arguments. None if no frame fits.
    """

    async def rendered(text: str) -> list[int]:
        messages = [*chat["messages"], {"role": "user", "content": text}]
        return list((await ask(TOKENIZE, {**chat, "messages": messages}))["tokens"])

    parts = (await ask(DETOKENIZE, {"tokens": await rendered(_PLACEHOLDER)}))["prompt"].split(_PLACEHOLDER)
    if len(parts) != 2:
        return None
    wanted = await asyncio.gather(*map(rendered, _PROBES))
    frames = [Frame(parts[0], parts[1], strips) for strips in (False, True)]
    if tokenizer := await asyncio.to_thread(load_tokenizer, weights or ""):
        frames = [*(frame.with_tokenizer(tokenizer) for frame in frames), *frames]
    for frame in frames:
        if await asyncio.gather(*(frame.tokens(text, ask) for text in _PROBES)) == wanted:
            return frame
    return None


def _tokenizer_file(weights: str) -> str:
    """Returns the path of tokenizer.json, in the model's folder or the hub's cache. The file may not be there."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(weights):
        return f"{weights}/tokenizer.json"
    return str(try_to_load_from_cache(weights, "tokenizer.json"))


def special_tokens(weights: str) -> list[str]:
    """Returns the tokenizer's special tokens, or none if its file is not on this host."""
    with suppress(Exception), open(_tokenizer_file(weights), "rb") as file:
        added = msgspec.json.decode(file.read(), type=dict[str, msgspec.Raw])["added_tokens"]
        return [token["content"] for token in msgspec.json.decode(added) if token["special"]]
    return []


@lru_cache(1)
def load_tokenizer(weights: str) -> Any:
    """Loads the model's tokenizer, or returns None if its file is not on this host. A wrong one fails the probes."""
    with suppress(Exception):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(_tokenizer_file(weights))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    return None
