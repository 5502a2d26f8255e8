"""Embeddings and scores: several rows a request, split up again when one of them is refused."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spark_llm import limits
from spark_llm.errors import RowError
from spark_llm.requests import truncation
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer, Refused, check_size, incomplete
from spark_llm.requests.options import request_fields
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import filled
from spark_llm.schema.json_text import as_text
from spark_llm.schema.structured import Shape
from spark_llm.serving.vllm import versions
from spark_llm.transport.messages import EMBEDDINGS, SCORE, Transport
from spark_llm.transport.replies import Entry, Pooled

_NOT_FINITE = "The model gave NaN or infinity. If it runs in float16, set dtype to 'bfloat16' or 'float32'."
# A text with more characters than this for each token of the context is unlikely to fit.
_CHARACTERS_A_TOKEN = 4


class VectorRecipe(Recipe):
    name = "embed"
    arguments = ("text",)
    result = Shape("array", item=Shape("float"))
    stored_as = "vector"
    rows_per_request = 32

    def answerer(self, transport: Transport) -> Answerer:
        return _Embedder(self, transport)


class ScoreRecipe(Recipe):
    name = "score"
    arguments = ("query", "document")
    result = Shape("float")
    rows_per_request = 32

    def answerer(self, transport: Transport) -> Answerer:
        return _Scorer(self, transport)


class _Pooling(Answerer):
    route = ""

    def __init__(self, recipe: Recipe, transport: Transport) -> None:
        super().__init__(recipe.options, transport)
        self.width = max(2, self.info.window // recipe.rows_per_request)
        self._recipe = recipe
        self._truncate_at = self.info.max_model_len if self.options.get("truncate") and self.info.version else None

    def body(self, rows: list[list[str]]) -> dict[str, Any]:
        raise NotImplementedError

    def value(self, entry: Entry) -> Any:
        """Returns a row's value from a reply, or None if any of its numbers is not finite."""
        raise NotImplementedError

    async def answer(self, rows: Sequence[list[Any]]) -> list[Answer]:
        answers = [Answer() for _ in rows]
        sendable = []
        for answer, row in zip(answers, rows, strict=True):
            try:
                if (texts := self._texts(row)) is None:
                    continue
                if self.options.get("truncate"):
                    shorter = truncation.within_size(texts, limits.ROW_CHARACTERS // 8, self._size)
                    answer.truncated, texts = shorter != texts, shorter
                check_size(self._size(texts))
                sendable.append((answer, self._rendered(texts)))
            except RowError as error:
                answer.fail(error)
        # The server counts tokens by request, so only a row that goes alone can be seen to have been cut.
        longest = _CHARACTERS_A_TOKEN * self._truncate_at if self._truncate_at else math.inf
        alone = [[row] for row in sendable if sum(map(len, row[1])) > longest]
        together = [row for row in sendable if sum(map(len, row[1])) <= longest]
        await asyncio.gather(*map(self._fill, filter(None, [together, *alone])))
        return answers

    async def cost(self, values: list[Any]) -> tuple[int, bool] | None:
        if (texts := self._texts(values)) is None:
            return None
        texts = truncation.within_size(texts, limits.ROW_CHARACTERS, self._size)
        tokens = await self.count_tokens({"prompt": " ".join(self._rendered(texts))})
        return (self._truncate_at or 0, True) if tokens > (self.info.max_model_len or math.inf) else (tokens, False)

    async def trivial(self) -> None:
        await self._send([(Answer(), ["Hi"] * len(self._recipe.arguments))], reusable=False)

    def _texts(self, row: list[Any]) -> list[str] | None:
        values = filled(row, self._recipe.fields, self.options.get("null_as")) if row else None
        return values and [as_text(value) for value in values]

    def _size(self, texts: list[str]) -> int:
        return self._recipe.template.size(texts) if self._recipe.template else sum(map(len, texts))

    def _rendered(self, texts: list[str]) -> list[str]:
        return [self._recipe.text(texts)] if self._recipe.template else texts

    async def _fill(self, rows: list[tuple[Answer, list[str]]]) -> None:
        try:
            await self._send(rows)
        except RowError as failure:
            error = await self.blame(failure)
            (answer, texts), characters = rows[0], sum(map(len, rows[0][1]))
            if len(rows) == 1 and error.kind == "too_long" and self.options.get("truncate") and characters >= 64:
                answer.truncated = True  # only vLLM cuts a text itself
                await self._fill([(answer, truncation.shorten(texts, characters // 4))])
            elif len(rows) == 1:
                answer.fail(error)
            else:
                # One at a time rather than by halves: a server may compute the good rows of a bad batch.
                await asyncio.gather(*[self._fill([row]) for row in rows])

    async def _send(self, rows: list[tuple[Answer, list[str]]], *, reusable: bool = True) -> None:
        body = {"model": self.info.model, **self.body([texts for _, texts in rows]), **request_fields(self.options)}
        body.update(self.options.get("extra_body") or {})
        if self._truncate_at and len(rows) == 1:
            body.setdefault("truncate_prompt_tokens", self._truncate_at)
        reply, reused = await self.post(self.route, body, Pooled, reusable=reusable, rows=len(rows))
        entries = {entry.index: entry for entry in reply.data}
        if entries.keys() != set(range(len(rows))):
            raise incomplete("a row's result")
        # Each row gets an even share of the request's tokens.
        share, rest = divmod((reply.usage and reply.usage.prompt_tokens) or 0, len(rows))
        for index, (answer, _) in enumerate(rows):
            answer.is_cached, answer.prompt_tokens = reused, share + (index < rest)
            answer.truncated |= share == self._truncate_at
            if (value := self.value(entries[index])) is None:
                answer.fail(RowError("invalid_output", _NOT_FINITE))
            answer.value = value


class _Embedder(_Pooling):
    route = EMBEDDINGS

    def body(self, rows: list[list[str]]) -> dict[str, Any]:
        body: dict[str, Any] = {"input": [texts[0] for texts in rows]}
        if versions.has(self.info.version, "base64_embeddings"):
            body["encoding_format"] = "base64"
        return body

    def value(self, entry: Entry) -> Any:
        given = entry.embedding
        if not given or (isinstance(given, bytes) and len(given) % 4):
            raise incomplete("a vector")
        vector = np.frombuffer(given, "<f4") if isinstance(given, bytes) else np.array(given, np.float32)
        return vector if np.isfinite(vector).all() else None

    def advice(self, refusal: Refused) -> str:
        if "dimensions" in self.options and refusal.status == 400:
            return "Leave dimensions out, or serve a model that was trained for shorter vectors."
        return "Serve an embedding model, or set engine_args={'runner': 'pooling', 'convert': 'embed'}."


class _Scorer(_Pooling):
    route = SCORE

    def body(self, rows: list[list[str]]) -> dict[str, Any]:
        return {"text_1": [texts[0] for texts in rows], "text_2": [texts[1] for texts in rows]}

    def value(self, entry: Entry) -> float | None:
        return entry.score if entry.score is not None and math.isfinite(entry.score) else None

    def advice(self, refusal: Refused) -> str:
        return "Serve a cross-encoder or an embedding model."
