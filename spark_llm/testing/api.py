"""vLLM's inference routes, with its statuses and shapes. A contract test holds them to the real thing."""

from __future__ import annotations

import argparse
import array
import asyncio
import base64
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from spark_llm.testing import front_end, model
from spark_llm.testing.front_end import FrontEnd
from spark_llm.testing.gpu import Gpu

Json = dict[str, Any]
_TOKENS_A_TURN = 2
_TOKENS_AN_IMAGE = 64
_LEAST_TO_CONTINUE = 256
_RESTS_KEPT = 2048
_USERS_TURN = "<user> " * _TOKENS_A_TURN


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        self.status = status
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


def prompts_of(body: Json) -> list[Any]:
    prompts = body.get("prompt") or []
    return [prompts] if prompts and (isinstance(prompts, str) or isinstance(prompts[0], int)) else prompts


def _as_chat_tokens(logprobs: Json) -> list[Json]:
    if "tokens" in logprobs:
        return [
            {"token": token, "logprob": value}
            for token, value in zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
        ]
    top = [{"token": token, "logprob": value} for token, value in logprobs["top_logprobs"][0].items()]
    return [{**top[0], "top_logprobs": top}]


@dataclass
class _Prompt:
    form: str
    words: list[Any]
    """Or token ids."""
    text: str
    """What the model answers to."""


class Api:
    def __init__(self, gpu: Gpu, front: FrontEnd, names: list[str], options: argparse.Namespace) -> None:
        self._gpu = gpu
        self._front = front
        self._names = names
        self._words: dict[int, str] = {}
        self._rests: dict[int, tuple[str, int]] = {}
        """The rest of each answer that was cut, and its tokens, by a hash of the prompt and of what was said."""
        self._labels: Json = json.loads(options.sim_labels.read_text()) if options.sim_labels else {}
        self._things: Json = json.loads(options.sim_things.read_text()) if options.sim_things else {}
        self._wrong_share: float = options.sim_wrong_share
        self._context: int = options.max_model_len
        self._has_chat_template = options.sim_kind != "base"
        self._has_reasoning_parser = bool(options.reasoning_parser)
        self._has_tool_parser = bool(options.tool_call_parser)
        self._gives_logits = options.logprobs_mode.endswith("logits")

    async def chat(self, body: Json) -> Json:
        prompt = _Prompt("chat", *self._read_messages(body))
        tool_choice = body.get("tool_choice", "auto" if self._has_tool_parser else "none")
        calls_a_tool = body.get("tools") and tool_choice != "none"
        if calls_a_tool and not self._has_tool_parser:
            raise Refusal(400, "Tools need --enable-auto-tool-choice and --tool-call-parser.")
        choices, usage = await self._complete(body, [prompt], default_tokens=None)
        for choice in choices:
            text, thought, ids = choice.pop("text"), None, choice.pop("prompt_token_ids", None)
            if "think" in model.directives(prompt.text):
                thought, text = "Thinking it over.", None if choice["finish_reason"] == "length" else text
            choice["message"] = {"role": "assistant", "content": text, "reasoning": thought}
            if calls_a_tool and choice["finish_reason"] == "stop" and "say" not in model.directives(prompt.text):
                choice["message"].update(content=None, tool_calls=[model.tool_call(prompt.text, body)])
                choice["finish_reason"] = "tool_calls"
            if logprobs := choice.get("logprobs"):
                choice["logprobs"] = {"content": _as_chat_tokens(logprobs)}
        return self._reply("chat.completion", body, choices=choices, usage=usage, prompt_token_ids=ids)

    async def completions(self, body: Json) -> Json:
        if not (given := prompts_of(body)):
            raise Refusal(400, "The prompt is missing or empty.", "prompt")
        is_rendered = body.get("add_special_tokens") is False
        prompts = [
            _Prompt("text", one.split(), one.rpartition(_USERS_TURN)[2] if is_rendered else one)
            if isinstance(one, str)
            else _Prompt("ids", one, "token")
            for one in given
        ]
        choices, usage = await self._complete(body, prompts, default_tokens=16)
        return self._reply("text_completion", body, choices=choices, usage=usage)

    async def tokenize(self, body: Json) -> Json:
        await self._front.work(front_end.TOKENIZE)
        words = self._read_messages(body)[0] if "messages" in body else body["prompt"].split()
        ids = model.token_ids(words)
        self._words.update(zip(ids, words, strict=True))
        return {"count": len(words), "max_model_len": self._context, "tokens": ids}

    async def detokenize(self, body: Json) -> Json:
        return {"prompt": " ".join(self._words.get(token, "?") for token in body["tokens"])}

    async def embeddings(self, body: Json) -> Json:
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        usage, data = await self._pool(body, texts), []
        for index, text in enumerate(texts):
            vector: Any = model.embedding(text, body.get("dimensions") or 384)
            if body.get("encoding_format") == "base64":
                vector = base64.b64encode(array.array("f", vector)).decode()
            data.append({"index": index, "object": "embedding", "embedding": vector})
        return self._reply("list", body, data=data, usage=usage)

    async def score(self, body: Json) -> Json:
        pairs = list(zip(body["text_1"], body["text_2"], strict=True))
        usage = await self._pool(body, [" ".join(pair) for pair in pairs])
        data = [{"index": i, "object": "score", "score": model.similarity(*pair)} for i, pair in enumerate(pairs)]
        return self._reply("list", body, data=data, usage=usage)

    def _reply(self, kind: str, body: Json, **fields: Any) -> Json:
        return {"id": "sim", "object": kind, "created": 0, "model": body.get("model") or self._names[0], **fields}

    def _check(self, body: Json, prompt_tokens: int) -> None:
        if body.get("model") and body["model"] not in self._names:
            raise Refusal(404, f"The model `{body['model']}` does not exist.", "model")
        if (body.get("temperature") or 0) < 0:
            raise Refusal(400, "temperature is below 0.", "temperature")
        if (body.get("max_tokens") or 0) > self._context:
            raise Refusal(400, f"max_tokens={body['max_tokens']} is above max_model_len={self._context}.", "max_tokens")
        if prompt_tokens >= self._context:
            message = f"The maximum context length is {self._context} tokens, and the prompt is longer."
            raise Refusal(400, message, "input_tokens")

    def _read_messages(self, body: Json) -> tuple[list[str], str]:
        if not self._has_chat_template:
            raise Refusal(400, "This model has no chat template.")
        words, text = [], ""
        for message in body["messages"]:
            content = message["content"]
            if content is None:
                raise Refusal(400, "A message has no content.")
            parts = [{"text": content}] if isinstance(content, str) else content
            text = " ".join(part["text"] for part in parts if "text" in part)
            words += [f"<{message['role']}>"] * _TOKENS_A_TURN + text.split()
            words += ["<image>"] * _TOKENS_AN_IMAGE * sum("image_url" in part for part in parts)
        return words, text

    async def _complete(
        self, body: Json, prompts: list[_Prompt], default_tokens: int | None
    ) -> tuple[list[Json], Json]:
        self._check(body, max(len(prompt.words) for prompt in prompts))
        read, each = sum(len(one.words) for one in prompts), [body]
        if (count := body.get("n") or 1) > 1:
            if body.get("temperature") == 0:
                raise Refusal(400, "n must be 1 when the temperature is 0.", "n")
            each = [{**body, "seed": None if body.get("seed") is None else body["seed"] + at} for at in range(count)]
        answers = [self._answer(one, prompt, default_tokens) for prompt in prompts for one in each]
        prompts = [prompt for prompt in prompts for _ in each]
        sequences = [(prompt, tokens) for prompt, (_, tokens) in zip(prompts, answers, strict=True)]
        scored = bool(body.get("logprobs"))
        costs = [front_end.prompt_seconds(one.form, len(one.words), tokens, scored) for one, tokens in sequences]
        await self._front.work(front_end.REQUEST + sum(costs))
        pending = [self._gpu.compute(one.words, tokens) for one, tokens in sequences]
        await (pending[0] if len(pending) == 1 else asyncio.gather(*pending))
        written = sum(tokens for _, tokens in sequences)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return [{"index": index, **choice} for index, (choice, _) in enumerate(answers)], usage

    def _answer(self, body: Json, prompt: _Prompt, default_tokens: int | None) -> tuple[Json, int]:
        allowed = min(body.get("max_tokens") or default_tokens or self._context, self._context - len(prompt.words))
        # vLLM holds a constraint back until the reasoning ends, and only its chat route knows that there is none.
        is_unconstrained = self._has_reasoning_parser and prompt.form != "chat" and "</think>" not in prompt.text
        text = model.say(prompt.text, {**body, "response_format": None} if is_unconstrained else body)
        wanted = int(model.directives(prompt.text).get("tokens") or len(text.split()))
        scores_labels = body.get("logprob_token_ids") or body.get("allowed_token_ids")
        if prompt.form == "ids" and body.get("add_special_tokens") is False and not scores_labels:
            text, wanted = self._rest_of(prompt.words)
        tokens = max(1, min(wanted, allowed))
        text, rest = model.first_words(text, tokens)
        if wanted > allowed >= _LEAST_TO_CONTINUE:
            self._remember(prompt, text, (rest, wanted - tokens))
        choice: Json = {"text": text, "finish_reason": "length" if wanted > allowed else "stop"}
        if body.get("logprobs") is not None and body["logprobs"] is not False and not scores_labels:
            said = re.findall(r"\s*\S+", text)
            logprobs = [model.log_probability([at], token) for at, token in enumerate(model.token_ids(said))]
            choice["logprobs"] = {"tokens": said, "token_logprobs": logprobs}
        if body.get("return_token_ids") or scores_labels:
            ids = prompt.words if prompt.form == "ids" else model.token_ids(prompt.words)
            if body.get("return_token_ids"):
                choice.update(prompt_token_ids=ids, token_ids=[0] * tokens)
            if body.get("logprobs") and scores_labels:
                prompt.words = ids  # so that later steps, which send ids, find it in the prefix cache
                known = next((self._labels[line] for line in prompt.text.split("\n\n") if line in self._labels), "")
                if self._things and not known:
                    known = model.are_the_same(prompt.text, self._things, self._wrong_share)
                shares = known if isinstance(known, dict) else {known: 0.99}
                given = dict(zip(model.token_ids(list(shares)), map(math.log, shares.values()), strict=True))
                asked = scores_labels
                scores = {one: given.get(one, model.log_probability(ids, one)) for one in asked}
                offset = 20 if self._gives_logits else 0
                choice["logprobs"] = {"top_logprobs": [{f"token_id:{one}": scores[one] + offset for one in asked}]}
        return choice, tokens

    def _remember(self, prompt: _Prompt, said: str, rest: tuple[str, int]) -> None:
        ids = prompt.words if prompt.form == "ids" else model.token_ids(prompt.words)
        self._rests[hash((*ids, *model.token_ids(said.split())))] = rest
        if len(self._rests) > _RESTS_KEPT:
            del self._rests[next(iter(self._rests))]

    def _rest_of(self, ids: list[int]) -> tuple[str, int]:
        if (rest := self._rests.get(hash(tuple(ids)))) is None:
            raise Refusal(400, "The simulated model continues only an answer that it has cut.")
        return rest

    async def _pool(self, body: Json, texts: list[str]) -> Json:
        prompts = [text.split()[: body.get("truncate_prompt_tokens")] for text in texts]
        self._check(body, max(map(len, prompts)) - 1)  # no room is needed for an answer
        costs = [front_end.prompt_seconds("text", len(words), 0, False) for words in prompts]
        await self._front.work(front_end.REQUEST + sum(costs))
        await asyncio.gather(*(self._gpu.compute(words, 1) for words in prompts))
        return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts)))
