"""Asks a language model about a row, and reads its reply."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from spark_llm import limits
from spark_llm.errors import InferenceError, RowError
from spark_llm.requests import truncation
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer, Refused, check_size, incomplete
from spark_llm.requests.options import OF_FREE_ANSWERS, request_fields
from spark_llm.requests.template import Template
from spark_llm.requests.text import instalments, loops, samples, tool_calls
from spark_llm.requests.text.labels import LabelScorer
from spark_llm.requests.text.prompts import Row, as_transcript, prompt_fields, prompt_size, read_row
from spark_llm.requests.text.values import ValueReader, has_closing_tag, opens_with_tag, split_inline
from spark_llm.schema import lenient_json
from spark_llm.schema.strict import StrictSchema
from spark_llm.serving.vllm import versions
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.transport.messages import (
    CHAT,
    COMPLETIONS,
    DETOKENIZE,
    EMBEDDINGS,
    SCORE,
    TOKENIZE,
    Transport,
)
from spark_llm.transport.replies import Choice, Completion, Detokenized, Message, Tokenized, Usage

if TYPE_CHECKING:
    from spark_llm.requests.text.recipe import TextRecipe

USUAL_TOKENS = 1024
"""Enough for most answers."""
# How versions before 0.32 give the prompt's length when it is the answer that does not fit.
_PROMPT_TOKENS = re.compile(r"(\d+) (?:in the (?:messages|prompt)|input tokens)")
_NO_TOOL_PARSER = re.compile(r"tool.call.parser")
_BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAFElEQVR42mP8"
    "zwABTAyjjFEGyQwAzx8Bf7QK4E8AAAAASUVORK5CYII="
)


class TextAnswerer(Answerer):
    def __init__(self, recipe: TextRecipe, transport: Transport) -> None:
        super().__init__(recipe.options, transport)
        info = self.info
        if info.route in (EMBEDDINGS, SCORE):
            verb = "embed() or embed_udf" if info.route == EMBEDDINGS else "score_udf"
            raise InferenceError(f"{info.model} does not generate text. Use {verb}(), or serve a chat model.")
        if recipe.schema:
            recipe.schema.load_validators()
        self._recipe = recipe
        self._values = ValueReader(recipe, info)
        self._chat = recipe.needs_chat or ("chat" not in self.options and info.route != COMPLETIONS)
        self._thinks = recipe.thinks
        is_optional = recipe.thinking is Thinking.OPTIONAL
        self._opens_reasoning = recipe.thinking.is_forced or (self._thinks and is_optional)
        self._may_think = self._thinks or recipe.thinking.is_forced or (is_optional and bool(recipe.schema))
        self._greedy = recipe.is_greedy
        self._scorer = LabelScorer(self, recipe.correction) if recipe.scores_labels and self.can_tokenize else None
        if recipe.correction and not self._scorer:  # under on_demand, the driver had not seen a server
            raise InferenceError(
                f"{info.model} gives no probabilities. Leave out calibrate, probability and threshold."
            )
        is_strict = recipe.schema and info.version is None and self._chat
        self._strict = StrictSchema(recipe.schema.constraint) if recipe.schema and is_strict else None
        self._template_fields = self._chat_template_fields()
        self._body = self._common_fields()
        self._richer_schema = self._richer_schema_fields()
        self._takes_richer_schema = False
        self._has_reasoned = False
        self._is_seen_to_think: bool | None = None
        self._obeys_schema = None if recipe.schema and info.version and not self._chat else True
        self._takes_tools = "tools" not in self.options or not info.version
        self._samples = self.options.get("n")
        self._is_plain = not any(name in self.options for name in OF_FREE_ANSWERS)
        self._probing = asyncio.Lock()
        self._fixed_size = len(repr(self._prompt(self._trivial_row()))) + 512

    async def answer(self, rows: Sequence[list[Any]]) -> list[Answer]:
        row = None
        try:
            if (row := read_row(self._recipe, rows[0])) is None:
                return [Answer()]
            if not self._takes_tools:
                await self._prove_tools()
            whole = row.texts
            answer = await self.ask_to_fit(row)
            # Some servers give one sample, however many are asked for.
            while row.places_to_draw:
                answer = (await self.ask_to_fit(row)).after(answer)
            answer.truncated = row.texts != whole
        except RowError as error:
            answer = Answer().fail(await self.blame(error))
            # A host that did not deliver an image may do so later.
            answer.is_passing |= isinstance(error, Refused) and bool(
                row and row.has_parts and self.options.get("allowed_media_domains")
            )
        return [answer]

    async def trivial(self) -> None:
        row = self._trivial_row()
        if self._recipe.image_columns:
            row.images = [{"type": "image_url", "image_url": {"url": _BLANK_IMAGE}}]
        if "temperature" in self._recipe.per_row:
            row.options["temperature"] = 1.0
        await self.ask(row, self._recipe.most_tokens, reusable=False)

    async def _prove_tools(self) -> None:
        """Raises InferenceError, before a row is sent, if the server cannot parse a call."""
        async with self._probing:
            if not self._takes_tools:
                body = {"model": self.info.model, **self._prompt(self._trivial_row()), **self._body, "max_tokens": 1}
                try:
                    await self.post(CHAT, body, Completion)
                except Refused as refusal:
                    if _NO_TOOL_PARSER.search(refusal.reason):
                        raise InferenceError(
                            f"{self.info.model} has no tool parser. {tool_calls.NEEDS_A_PARSER}"
                        ) from None
                self._takes_tools = True

    def advice(self, refusal: Refused) -> str:
        if "chat template" in str(refusal):
            return "Use an instruct model, pass chat=False, or set chat_template in engine_args."
        if refusal.kind == "too_long":
            return "Lower max_tokens, shorten the instructions, or raise max_model_len in engine_args."
        return super().advice(refusal)

    async def cost(self, values: list[Any]) -> tuple[int, bool] | None:
        if (row := read_row(self._recipe, values)) is None:
            return None
        context, size = self.info.max_model_len or 0, prompt_size(self._recipe, row, row.texts)
        if size > limits.ROW_CHARACTERS or (tokens := await self._count(row)) >= context > 0:
            return context * self.options.get("truncate", False), True
        return tokens, False

    async def shown(self, values: list[Any]) -> str | None:
        row = read_row(self._recipe, values)
        if row is None or row.has_parts or not (self._chat and self.can_tokenize) or self.info.is_simulated:
            return self._recipe.shown(values, self.markers)
        model = {"model": self.info.model}
        tokens = (await self.post(TOKENIZE, {**model, **self._prompt(row)}, Tokenized))[0].tokens
        return (await self.post(DETOKENIZE, {**model, "tokens": tokens}, Detokenized))[0].prompt

    async def shared_tokens(self) -> int:
        if "system" in self._recipe.per_row or self._recipe.template is None:
            return 0
        start = replace(self._recipe, template=Template(self._recipe.template.parts[:1], ()))
        prompt = prompt_fields(start, Row([], {}, []), [], self._chat, self.markers)
        return await self.count_tokens({**prompt, **self._template_fields})

    async def _count(self, row: Row, texts: list[str] | None = None) -> int:
        return await self.count_tokens(self._prompt(row, texts))

    async def unless_too_long(self, attempt: Awaitable[Answer], *, can_split: bool) -> Answer | None:
        """Returns the attempt's answer, or None if the text must be split after all, since tokens cannot always be
        counted.
        """
        try:
            return await attempt
        except Refused as refusal:
            if refusal.kind != "too_long" or not can_split:
                raise
            await self.blame(refusal)
            return None

    async def ask_to_fit(self, row: Row) -> Answer:
        if self.options.get("truncate"):
            await self._shorten_to_fit(row)
        check_size(prompt_size(self._recipe, row, row.texts))
        while True:
            try:
                return await self.ask(row, self._recipe.most_tokens)
            except Refused as refusal:
                characters = sum(map(len, row.texts))
                if refusal.kind != "too_long" or not self.options.get("truncate") or characters < 64:
                    raise
                await self.blame(refusal)
                row.texts = truncation.shorten(row.texts, characters // 4)

    async def _shorten_to_fit(self, row: Row) -> None:
        context, size = self.info.max_model_len, partial(prompt_size, self._recipe, row)
        row.texts = truncation.within_size(row.texts, limits.ROW_CHARACTERS, size)
        check_size(size(row.texts))
        if context and self.can_tokenize:
            room = 32 if self._scorer else self._users_limit(row) or min(USUAL_TOKENS, context // 4)
            # A token is at least a byte, which spares most rows the count.
            at_most = self._fixed_size + len(repr((self._prompt(row), row.options)).encode())
            if room < context and (row.images or row.messages or at_most > context - room):
                row.texts = await truncation.fit(row.texts, context - room, partial(self._count, row))

    async def ask(self, row: Row, most_tokens: int, *, reusable: bool = True) -> Answer:
        """Sends one row, and returns its answer. `most_tokens` bounds the answer where the user has set no limit."""
        prompt = self._prompt(row)
        model = row.options.get("adapter") or self.options.get("adapter") or self.info.model
        if self._scorer:
            return await self._scorer.score(prompt, model, has_media=row.has_parts, may_share=self._may_share(row))
        if not self._obeys_schema:
            await self._prove_constraints(model, prompt)
        body = {"model": model, **self._body, **request_fields(row.options), **prompt}
        if self._samples:
            self._ask_for_missing_samples(body, row, self._samples)
        reusable = reusable and (self._greedy or "seed" in body or body.get("temperature") == 0)
        if limit := self._users_limit(row):
            return await self._read(*await self._generate(body, row, limit, reusable=reusable), row)
        return await self._ask_without_a_limit(body, row, most_tokens, reusable=reusable)

    async def _ask_without_a_limit(self, body: dict[str, Any], row: Row, most_tokens: int, *, reusable: bool) -> Answer:
        """Asks for an answer of up to `most_tokens`. Where it can, it looks for a loop before it allows them all."""
        most = min(most_tokens, self.info.max_model_len or most_tokens)
        is_plain_text = not (self._may_think or self._has_reasoned or row.has_parts)
        may_continue = is_plain_text and self.can_tokenize and instalments.can_continue(body)
        # Other servers refuse a limit that the context has no room for, or count all of it against a quota.
        is_free = self.info.version is not None and versions.has(self.info.version, "fits_max_tokens_to_context")
        is_asked_whole = self._samples or (is_free and not may_continue)
        first = most if is_asked_whole else min(most, max(USUAL_TOKENS, most_tokens // 4))
        reply, reused = await self._generate(body, row, first, reusable=reusable)
        answer = await self._read(reply, reused, row)
        self._has_reasoned |= bool(answer.reasoning)
        is_at_our_limit = answer.error_kind == "cut_off" and answer.finish_reason == "length"
        if not is_at_our_limit or (answer.completion_tokens or first) < first:
            return answer
        is_loop = partial(loops.is_loop, prompt=str(body.get("prompt") or as_transcript(body["messages"])))
        if may_continue and first < most and not answer.reasoning:
            answer, is_final = await self._continued(reply, reused, body, row, most, is_loop, reusable=reusable)
        else:
            is_final = first == most
        tokens = answer.completion_tokens or first
        may_be_judged = is_final or not self._recipe.schema  # a list of equal values may yet be closed
        if may_be_judged and answer.finish_reason == "length" and is_loop(answer.text or "", tokens):
            return answer.fail(loops.error(tokens))
        if is_final:
            return answer
        try:
            longer = await self._read(*await self._generate(body, row, most, reusable=reusable), row)
        except Refused as refusal:
            if refusal.is_passing:
                raise
            return answer
        return longer.after(answer)

    async def _continued(
        self,
        first: Completion,
        reused: bool,
        body: dict[str, Any],
        row: Row,
        most: int,
        is_loop: Callable[[str, int], bool],
        *,
        reusable: bool,
    ) -> tuple[Answer, bool]:
        """Returns the answer with its further instalments, and whether it has had all that it may have."""
        choice, usage = first.choices[0], first.usage or Usage()
        text = choice.message.text if choice.message else choice.text
        parts = instalments.Instalments(text or "", usage.completion_tokens or USUAL_TOKENS, reused)
        is_final = await parts.go_on(self, body, most, is_loop, reusable)
        joined = Choice(message=Message(parts.text), text=parts.text, finish_reason=parts.finish_reason)
        answer = await self._read_choice(joined, Usage(usage.prompt_tokens, parts.tokens), parts.is_cached, None)
        answer.prompt_tokens = (answer.prompt_tokens or 0) + parts.prompt_tokens_again
        answer.prompt_tokens_again = parts.prompt_tokens_again
        return answer, is_final

    def _ask_for_missing_samples(self, body: dict[str, Any], row: Row, count: int) -> None:
        if row.places_to_draw is None:
            # With a seed, a sample would fail again in the same way.
            row.places_to_draw = samples.places_to_draw(row.samples, count, redraws=not self._recipe.is_repeatable)
        body["n"] = len(row.places_to_draw)
        if body.get("temperature") == 0 and self._samples != 1:
            raise RowError(
                "bad_input", "The row's temperature is 0 or null, at which all of its samples would be the same."
            )
        if "seed" in body:  # as vLLM numbers the seeds of one request's samples
            body["seed"] = (body["seed"] + row.places_to_draw[0] + 2**63) % 2**64 - 2**63

    def _users_limit(self, row: Row) -> int | None:
        limit: int | None = row.options.get("max_tokens", self.options.get("max_tokens"))
        return limit

    async def _generate(self, body: dict[str, Any], row: Row, limit: int, *, reusable: bool) -> tuple[Completion, bool]:
        try:
            return await self._post(body, limit, reusable, self._may_share(row))
        except Refused as refusal:
            used = _PROMPT_TOKENS.search(refusal.reason)
            if not used or self._users_limit(row):
                raise
            # The figure in the message can be a lower bound.
            prompt_tokens = await self._count(row) if self.can_tokenize else int(used[1])
            if not 0 < (left := (self.info.max_model_len or 0) - prompt_tokens) < limit:
                raise
            return await self._post(body, left, reusable, may_share=False)

    async def _post(self, body: dict[str, Any], limit: int, reusable: bool, may_share: bool) -> tuple[Completion, bool]:
        limited = dict(body)
        limited.pop("max_tokens", None)
        limited["max_completion_tokens" if "max_tokens" in self.info.refused_fields else "max_tokens"] = limit
        try:
            return await self._post_with_richer_schema(limited, reusable, may_share)
        except Refused as refusal:
            if self.info.version or "chat_template_kwargs" not in body or "chat_template_kwargs" not in refusal.reason:
                raise
            self._template_fields.pop("chat_template_kwargs", None)
            del body["chat_template_kwargs"]
            return await self._post(body, limit, reusable, may_share)

    async def _post_with_richer_schema(
        self, body: dict[str, Any], reusable: bool, may_share: bool
    ) -> tuple[Completion, bool]:
        """Posts a request, with the richer schema if the server takes that.

        A server does not say what its grammar can do. One that refuses the richer schema gets the plain one.
        """
        route = CHAT if self._chat else COMPLETIONS
        is_ours = "response_format" in body and "response_format" not in (self.options.get("extra_body") or {})
        if not (is_ours and self._richer_schema):
            return await self.post(route, body, Completion, reusable=reusable, may_share=may_share)
        post = partial(self.post, route, reusable=reusable, may_share=may_share)
        try:
            reply = await post({**body, **self._richer_schema}, Completion)
            self._takes_richer_schema = True
        except Refused as refusal:
            if self._takes_richer_schema or refusal.kind == "too_long" or refusal.status not in (400, 422, 500):
                raise
            reply = await post(body, Completion)
            self._richer_schema = {}
        return reply

    async def _prove_constraints(self, model: str, prompt: dict[str, Any]) -> None:
        """Raises InferenceError, before a row is paid for, if raw completions would ignore the schema."""

        async def obeys(prompt: dict[str, Any]) -> bool:
            body = {"model": model, **prompt, **versions.constraint_probe(self.info.version)}
            return versions.PROBE_KEY in ((await self.post(COMPLETIONS, body, Completion))[0].choices[0].text or "")

        async with self._probing:
            if self._obeys_schema is None:
                self._obeys_schema = await obeys({"prompt": "Hi"}) or await obeys(prompt)
        if not self._obeys_schema:
            raise InferenceError(
                f"{self.info.model} ignores a schema on raw completions, as vLLM does under a reasoning parser. "
                "Leave out chat=False, or start the server with engine_args={'reasoning_parser': None}."
            )

    async def _read(self, reply: Completion, reused: bool, row: Row) -> Answer:
        usage, limit = reply.usage or Usage(), self._users_limit(row)
        if not self._samples:
            return await self._read_choice(reply.choices[0], usage, reused, limit)
        # The usage is that of all samples together. One that was cut is taken to have had all the room that there was.
        room = min(limit or self._recipe.most_tokens, (self.info.max_model_len or 2**31) - (usage.prompt_tokens or 0))
        choices, schema = sorted(reply.choices, key=lambda choice: choice.index), self._recipe.schema
        each = [await self._read_choice(one, Usage(usage.prompt_tokens, room), reused, limit) for one in choices]
        places = row.places_to_draw or []
        drawn = {place: samples.of(one, schema) for place, one in zip(places, each, strict=False)}
        row.samples, row.places_to_draw = list({**dict(enumerate(row.samples)), **drawn}.values()), places[len(drawn) :]
        answer = samples.together(row.samples, self._samples, schema, needs_all=self.options.get("on_error") == "raise")
        answer.prompt_tokens, answer.completion_tokens, answer.is_cached = (
            usage.prompt_tokens,
            usage.completion_tokens,
            reused,
        )
        return answer

    async def _read_choice(self, choice: Choice, usage: Usage, reused: bool, users_limit: int | None) -> Answer:
        thought, text, finish = None, choice.text, choice.finish_reason
        if self._chat:
            if choice.message is None:
                raise incomplete("a chat message")
            thought, text = await self._reasoning_and_text(choice.message, finish)
        if text and (self._recipe.schema or "choices" in self.options):  # a server may ignore the constraint
            text = lenient_json.without_fence(text)
        text = text and self.markers.unescape(self._strict.as_declared(text) if self._strict else text)
        answer = Answer(
            None, text, thought or None, finish, usage.prompt_tokens, usage.completion_tokens, is_cached=reused
        )
        if "logprobs" in self.options:
            if choice.logprobs is None and text:
                raise InferenceError(f"{self.info.model} gives no log-probabilities. Leave logprobs=True out.")
            answer.extras = {"logprobs": choice.logprobs.of_each_token() if choice.logprobs else []}
        try:
            answer.value = self._values.of(answer, choice.message or Message(text), users_limit)
        except RowError as error:
            answer.fail(error)
        return answer

    async def _reasoning_and_text(self, message: Message, finish: str | None) -> tuple[str | None, str | None]:
        thought, text, model = message.reasoning or message.reasoning_content, message.text, self._recipe.thinking
        if thought or text is None:
            return thought or None, text and text.lstrip()
        is_open = self._opens_reasoning
        may_be_open = self._thinks or (model is Thinking.UNKNOWN and not text.startswith(("{", '["')))
        if may_be_open and has_closing_tag(text) and not is_open and not opens_with_tag(text):
            is_open = await self._always_emits_reasoning()
        thought, text = split_inline(text, is_open)
        if thought is None and finish == "length" and (is_open or self._thinks):
            return text, ""  # the template opened the tag, and the model never got to close it
        return thought, text

    async def _always_emits_reasoning(self) -> bool:
        """Returns whether the reply to a greeting, which gives no cause to speak of the tag, also holds reasoning."""
        async with self._probing:
            if self._is_seen_to_think is None:
                body = {"model": self.options.get("adapter") or self.info.model, **self._body, **self._template_fields}
                body = {name: value for name, value in body.items() if name not in ("stop", "response_format")}
                body["messages"] = [{"role": "user", "content": "Hi"}]
                limit = min(2 * USUAL_TOKENS, (self.info.max_model_len or 4 * USUAL_TOKENS) // 2)
                message = (await self._post(body, limit, reusable=True, may_share=False))[0].choices[0].message
                self._is_seen_to_think = bool(message and has_closing_tag(message.text or ""))
        return self._is_seen_to_think

    def _may_share(self, row: Row) -> bool:
        """Returns whether the row may share a request with others.

        Only the chat route parts reasoning from an answer, and knows where a schema starts to hold after it.
        """
        return self._is_plain and not (self._may_think or row.messages or row.images)

    def _trivial_row(self) -> Row:
        return Row(["Hi"] * len(self._recipe.fields), {}, [])

    def _prompt(self, row: Row, texts: list[str] | None = None) -> dict[str, Any]:
        fields = prompt_fields(self._recipe, row, row.texts if texts is None else texts, self._chat, self.markers)
        fields.update(self._template_fields)
        return fields

    def _chat_template_fields(self) -> dict[str, Any]:
        extra, version = self.options.get("extra_body") or {}, self.info.version
        fields = {name: value for name, value in extra.items() if name.startswith("chat_template")}
        if version:
            is_read = versions.has(version, "chat_template_kwargs")
        else:  # OpenAI's API has no such field
            is_read = self.info.owner == "sglang" or "thinking" in self.options
        if "tools" in self.options:  # they are part of the prompt, and so of its count
            fields["tools"] = tool_calls.request_fields(self.options)["tools"]
        if self._chat and is_read and "chat_template_kwargs" not in self.info.refused_fields:
            # Qwen's templates read the first name; DeepSeek's and Granite's the second.
            switches = {"enable_thinking": self._thinks, "thinking": self._thinks}
            fields["chat_template_kwargs"] = {**switches, **fields.get("chat_template_kwargs", {})}
        return fields

    def _richer_schema_fields(self) -> dict[str, Any]:
        """Returns what not every server takes: a bound on white space for vLLM, and patterns for the others."""
        schema, info = self._recipe.schema, self.info
        if self._strict and "pattern" not in info.refused_fields:
            fields = self._strict.request_fields(with_patterns=True)
            return {} if fields == self._strict.request_fields(with_patterns=False) else fields
        if schema and info.version and versions.has(info.version, "bounded_whitespace"):
            return versions.bounded_schema_fields(schema.constraint)
        return {}

    def _common_fields(self) -> dict[str, Any]:
        options, info = self.options, self.info
        body = {"temperature": self._recipe.temperature, **request_fields(options)}
        if self._greedy:  # duplicates have been merged
            body["temperature"] = 0
        if "temperature" in info.refused_fields and "temperature" not in options:
            del body["temperature"]
        if self._strict:
            body.update(self._strict.request_fields(with_patterns=False))
        elif self._recipe.schema:
            body.update(versions.schema_fields(info.version, self._recipe.schema.constraint, self._chat))
        elif labels := options.get("choices"):
            body.update(versions.choice_fields(info.version, list(labels), self._chat))
        if "logprobs" in options:
            body["logprobs"] = True if self._chat else 0
        if "tools" in options:
            body.update(tool_calls.request_fields(options))
        return {**body, **(options.get("extra_body") or {})}
