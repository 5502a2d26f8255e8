"""Scores whole labels. Constrained decoding picks token by token, and can spell its way into a wrong one."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from spark_llm.errors import ConfigError
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer, Refused, incomplete
from spark_llm.requests.text.correction import Correction
from spark_llm.requests.text.label_search import LabelSearch, LabelTree, Tokens
from spark_llm.serving.vllm import versions
from spark_llm.transport.messages import CHAT, COMPLETIONS, DETOKENIZE, TOKENIZE
from spark_llm.transport.replies import Completion, Detokenized, Tokenized

_MOST_TOKEN_IDS = 128
_MOST_TOP_LOGPROBS = 20
# The likeliest token's log-probability lies between these. Anything else is a logit, as under logprobs_mode.
_LEAST_TOP_LOGPROB, _MOST_LOGPROB = -25.0, 1e-3
_CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


@dataclass
class _Row:
    prompt: dict[str, Any]
    model: str
    has_media: bool
    may_share: bool
    context: list[int] | None = None
    answer: Answer = field(default_factory=lambda: Answer(None, None, None, "stop", 0, 0, is_cached=True))


class LabelScorer:
    def __init__(self, answerer: Answerer, correction: Correction | None) -> None:
        self._correction = correction
        self._answerer = answerer
        self._version = answerer.info.version
        self._labels = list(answerer.options.get("choices") or ())
        extra_body = answerer.options.get("extra_body") or {}
        self._body = {name: value for name, value in extra_body.items() if not name.startswith("chat_template")}
        self._body.update(max_tokens=1, temperature=0, return_tokens_as_token_ids=True)
        self._trees: dict[str | None, LabelTree] = {}
        self._gives_logits = answerer.info.gives_logits
        is_refused = "logprob_token_ids" in answerer.info.refused_fields
        self._takes_token_ids = versions.has(self._version, "logprob_token_ids") and not is_refused
        self._tokenizing = asyncio.Lock()

    async def score(self, prompt: dict[str, Any], model: str, *, has_media: bool, may_share: bool) -> Answer:
        """Returns the likeliest label, with the probabilities of all.

        `prompt` holds the fields of a request that make up its prompt. Tokens are counted over all the steps.
        """
        # A word that follows plain text begins with a space; one that opens a chat turn does not.
        lead = None if has_media else " " if "prompt" in prompt and not prompt["prompt"][-1:].isspace() else ""
        tree = self._trees.get(lead) or await self._tree(lead)
        row, search = _Row(prompt, model, has_media, may_share), LabelSearch(tree, self._correction)
        while (stem := search.next_stem()) is not None:
            search.record(stem, await self._step(row, stem, tree))
        answer, shares = row.answer, dict(zip(self._labels, search.probabilities(), strict=True))
        sizes = search.group_sizes()
        answer.extras = {"probabilities": shares, "group_sizes": sizes if max(sizes) > 1 else []}
        answer.value = answer.text = max(shares, key=shares.__getitem__)
        return answer

    async def _step(self, row: _Row, stem: Tokens, tree: LabelTree) -> dict[int, float]:
        wanted = tree.next_tokens[stem]
        prompt = await self._prompt(row, stem)
        if not stem and len(tree.next_tokens) > 1 and prompt is row.prompt and not row.has_media:
            prompt = {**prompt, "return_token_ids": True}
        # Logits of one step compare as they are. Those of several are first scaled by each step's likeliest tokens.
        must_scale = self._gives_logits and len(tree.next_tokens) > 1
        by_id = self._takes_token_ids and len(wanted) <= _MOST_TOKEN_IDS and not must_scale
        # Older versions give only the likeliest tokens, and the one that they chose among those allowed.
        count, asked = (1, "logprob_token_ids") if by_id else (_MOST_TOP_LOGPROBS, "allowed_token_ids")
        route, logprobs = (
            (CHAT, {"logprobs": True, "top_logprobs": count})
            if "messages" in prompt
            else (COMPLETIONS, {"logprobs": count})
        )
        body = {**self._body, "model": row.model, asked: wanted, **logprobs, **prompt}
        try:
            reply, reused = await self._answerer.post(route, body, Completion, may_share=row.may_share or route != CHAT)
        except Refused as refusal:
            # Someone else's server does not say whether it uses speculative decoding.
            if not by_id or refusal.status != 500 or versions.has(self._version, "token_ids_beside_speculation"):
                raise
            self._takes_token_ids = False
            return await self._step(row, stem, tree)

        choice, answer = reply.choices[0], row.answer
        row.context = row.context or (None if stem else reply.prompt_token_ids or choice.prompt_token_ids)
        answer.is_cached &= reused
        answer.prompt_tokens = (answer.prompt_tokens or 0) + ((reply.usage and reply.usage.prompt_tokens) or 0)
        answer.completion_tokens = (answer.completion_tokens or 0) + 1
        given = choice.logprobs.of_first_token() if choice.logprobs else {}
        found = {token: given[name] for token in wanted if (name := f"token_id:{token}") in given}
        if not found or (by_id and len(found) < len(wanted)):
            raise incomplete("a label's log-probability")
        if not self._gives_logits and not _LEAST_TOP_LOGPROB <= max(given.values()) <= _MOST_LOGPROB:
            self._gives_logits = True
        if self._gives_logits and not must_scale and len(tree.next_tokens) > 1:
            return await self._step(row, stem, tree)
        scale = _log_of_sum(given.values()) if self._gives_logits else 0.0
        below_all = min(given.values()) - math.log(2)
        return {token: found.get(token, below_all) - scale for token in wanted}

    async def _prompt(self, row: _Row, stem: Tokens) -> dict[str, Any]:
        """Returns the row's prompt and then the stem.

        All of a row's steps share the prompt's place in the prefix cache.
        """
        if not stem and (row.has_media or versions.has(self._version, "return_token_ids")):
            return row.prompt
        if row.has_media:  # token ids cannot hold an image
            body = {"model": row.model, "tokens": stem}
            text = (await self._answerer.post(DETOKENIZE, body, Detokenized))[0].prompt.lstrip()
            messages = [*row.prompt["messages"], {"role": "assistant", "content": text}]
            return {**row.prompt, **_CONTINUE, "messages": messages}
        row.context = row.context or await self._tokens({"model": row.model, **row.prompt})
        return {"prompt": [*row.context, *stem]}

    async def _tree(self, lead: str | None) -> LabelTree:
        async with self._tokenizing:
            if lead not in self._trees:
                tokens = await asyncio.gather(*(self._label_tokens(label, lead) for label in self._labels))
                if len(set(tokens)) < len(tokens) or not all(tokens):
                    raise ConfigError("The model's tokenizer cannot tell the choices apart. Reword them.")
                self._trees[lead] = LabelTree(tokens)
        return self._trees[lead]

    async def _label_tokens(self, label: str, lead: str | None) -> Tokens:
        """Returns a label's tokens.

        Without a `lead`, they are read from a chat in which the assistant begins with the label.
        """
        if lead is None:
            turn = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
            said = {"role": "assistant", "content": [{"type": "text", "text": label}]}
            before = await self._tokens({"messages": [turn]})
            whole = await self._tokens({"messages": [turn, said], **_CONTINUE})
            if whole[: len(before)] == before:
                return tuple(whole[len(before) :])
        return tuple(await self._tokens({"prompt": (lead or "") + label, "add_special_tokens": False}))

    async def _tokens(self, body: dict[str, Any]) -> list[int]:
        return (await self._answerer.post(TOKENIZE, {"model": self._answerer.info.model, **body}, Tokenized))[0].tokens


def _log_of_sum(logs: Collection[float]) -> float:
    top = max(logs)
    return top + math.log(sum(math.exp(one - top) for one in logs))
