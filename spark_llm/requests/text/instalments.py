"""Asks vLLM for a long answer in instalments, so that one which loops can be ended early.

Each instalment is a raw completion of the prompt and the answer so far, which the prefix cache holds.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from spark_llm.requests.answerer import Answerer, Refused
from spark_llm.transport.messages import COMPLETIONS, TOKENIZE
from spark_llm.transport.replies import Completion, Tokenized, Usage

TOKENS = 512
"""Of each instalment after the first."""
_MOST_TAKEN_BACK = 128
_OF_THE_PROMPT = ("messages", "prompt", "chat_template", "chat_template_kwargs")
# These act alike on a token, whether it is in the prompt or in the answer. A grammar and most penalties do not.
_OF_SAMPLING = (
    *("model", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", "user", "seed"),
    *("stop", "stop_token_ids", "ignore_eos", "cache_salt", "priority"),
)


def can_continue(body: Mapping[str, Any]) -> bool:
    """Returns whether a request gives the same answer in instalments as in one piece."""
    draws_by_a_seed = "seed" in body and body.get("temperature") != 0
    return not draws_by_a_seed and body.keys() <= {*_OF_THE_PROMPT, *_OF_SAMPLING}


def _without_open_end(text: str) -> str:
    """Returns the text up to its last word if it ends in white space, whose tokens depend on what follows.

    Some tokenizers join punctuation to the line breaks after it, so that goes too. The model writes it all again.
    """
    if not text[-1:].isspace():
        return text
    for end in range(len(text), max(0, len(text) - _MOST_TAKEN_BACK), -1):
        if unicodedata.category(text[end - 1])[0] in "LMN":  # a letter, its mark, or a digit
            return text[:end]
    return text


@dataclass
class Instalments:
    """An answer so far. It begins as a first reply that has reached its limit."""

    text: str
    tokens: int
    is_cached: bool
    finish_reason: str | None = "length"
    prompt_tokens_again: int = 0
    """Those that the later instalments have sent."""

    async def go_on(
        self, server: Answerer, body: Mapping[str, Any], most: int, is_loop: Callable[[str, int], bool], reusable: bool
    ) -> bool:
        """Adds to the answer until it ends, loops or has `most` tokens. Returns False if it cannot be continued."""
        sampling = {name: body[name] for name in _OF_SAMPLING if name in body}
        try:
            prompt = await _tokenize(server, {name: body[name] for name in _OF_THE_PROMPT if name in body})
            while self.finish_reason == "length" and not is_loop(self.text, self.tokens):
                if server.markers.is_in(self.text):  # it would be read back as a special token
                    return False
                kept = _without_open_end(self.text)
                so_far = prompt + await _tokenize(server, {"prompt": kept, "add_special_tokens": False})
                room = min(TOKENS, most - self.tokens, (server.info.max_model_len or 2**31) - len(so_far))
                if room <= 0:
                    break
                request = {**sampling, "prompt": so_far, "add_special_tokens": False, "max_tokens": room}
                reply, is_cached = await server.post(COMPLETIONS, request, Completion, reusable=reusable)
                self.text = kept
                self._add(reply, is_cached, room)
                # After tokens that have no text, the next request is this one again, and must not get this reply.
                reusable = reusable and _without_open_end(self.text) != kept
                self._end_at_stop(body.get("stop") or ())
        except Refused as refusal:
            if refusal.status not in (400, 404, 405):  # a gateway may offer only the chat route
                raise
            return False
        return True

    def _add(self, reply: Completion, is_cached: bool, room: int) -> None:
        usage = reply.usage or Usage()
        self.text += reply.choices[0].text or ""
        self.finish_reason = reply.choices[0].finish_reason
        self.tokens += usage.completion_tokens or room
        self.prompt_tokens_again += usage.prompt_tokens or 0
        self.is_cached &= is_cached

    def _end_at_stop(self, stop: str | list[str] | tuple[str, ...]) -> None:
        """Cuts the answer at a stop text that lies across two instalments, where the server cannot see it."""
        places = [self.text.find(one) for one in ([stop] if isinstance(stop, str) else stop) if one in self.text]
        if places:
            self.text = self.text[: min(places)]
            self.finish_reason = "stop"


async def _tokenize(server: Answerer, fields: Mapping[str, Any]) -> list[int]:
    reply, _ = await server.post(TOKENIZE, {"model": server.info.model, **fields}, Tokenized)
    return reply.tokens
