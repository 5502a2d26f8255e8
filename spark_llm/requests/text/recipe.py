"""The recipe for free text, typed values, labels and tool calls."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any, cast

from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer, check_size
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.requests.text import samples, tool_calls
from spark_llm.requests.text.correction import Correction
from spark_llm.requests.text.generation import TextAnswerer
from spark_llm.requests.text.prompts import as_transcript, prompt_fields, prompt_size, read_row
from spark_llm.schema.structured import Shape
from spark_llm.serving.vllm import versions
from spark_llm.serving.vllm.markers import Markers
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.transport.messages import (
    ServerInfo,
    Transport,
)

MOST_TOKENS = 4096
MOST_TOKENS_THINKING = 16_384
_LOGPROBS = Shape("array", item=Shape("struct", {"token": Shape("string"), "logprob": Shape("double")}))


@dataclass(frozen=True, repr=False, eq=False)
class TextRecipe(Recipe):
    thinking: Thinking = Thinking.UNKNOWN
    server: ServerInfo | None = None
    """As the driver knew it. None stands for a recent vLLM."""
    correction: Correction | None = None
    """What will be applied to the labels' probabilities. Answers are stored without it."""
    earlier_template: Template | None = None
    """The wording under which checkpoints of format 2 hold this call's answers, where that was another."""

    name = "llm"
    arguments = ("prompt",)
    escapes_markup = True

    def answerer(self, transport: Transport) -> Answerer:
        return TextAnswerer(self, transport)

    @property
    def result(self) -> Shape:
        one = tool_calls.RESULT if "tools" in self.options else self.schema.shape if self.schema else Shape("string")
        return Shape("array", item=one) if "n" in self.options else one

    @property
    def stored_as(self) -> str:
        return "json" if self.schema or "n" in self.options or "tools" in self.options else "text"

    @property
    def extra_details(self) -> dict[str, Shape]:
        own = {"logprobs": _LOGPROBS} if "logprobs" in self.options else {}
        if "n" in self.options:
            return {"samples": samples.shape(own)}
        return {"probabilities": Shape("map", item=Shape("double"))} if "choices" in self.options else own

    def typed_value(self, answer: Answer) -> Any:
        if "n" in self.options and answer.extras:
            return samples.values(answer.extras["samples"], self.schema)
        return super().typed_value(answer)

    def model_of(self, values: list[Any]) -> str | None:
        own = dict(zip(self.per_row, values[len(self.fields) :], strict=False)).get("adapter")
        adapter: str | None = own or self.options.get("adapter")
        return adapter

    def shown(self, values: list[Any], markers: Markers) -> str | None:
        if (row := read_row(self, values)) is None:
            return None
        check_size(prompt_size(self, row, row.texts))
        prompt = prompt_fields(self, row, row.texts, self.options.get("chat") is not False, markers)
        return str(prompt.get("prompt") or as_transcript(prompt["messages"]))

    @property
    def most_tokens(self) -> int:
        """The room for an answer where the user gave no max_tokens."""
        return MOST_TOKENS_THINKING if self.thinks or self.thinking.is_forced else MOST_TOKENS

    @property
    def thinks(self) -> bool:
        effort = self.options.get("reasoning_effort")
        return bool(self.options.get("thinking", self.thinking.is_forced if effort is None else effort != "none"))

    @property
    def temperature(self) -> float:
        """The temperature that is sent.

        Greedy decoding sends a thinking model round in circles, so it gets its makers' advice.
        """
        if (given := self.options.get("temperature")) is not None:
            return cast(float, given)
        if self.server and "temperature" in self.server.refused_fields:
            return 1.0
        return 0 if not self.thinks else 1.0 if self.thinking is Thinking.HARMONY else 0.6

    @property
    def scores_labels(self) -> bool:
        """A label cannot be scored at the place where reasoning begins."""
        can_score = not self.server or (
            self.server.version is not None and versions.has(self.server.version, "tokenize")
        )
        return "choices" in self.options and can_score and not self.thinks and not self.thinking.is_forced

    @property
    def is_greedy(self) -> bool:
        return self.scores_labels or (self.temperature == 0 and "temperature" not in self.per_row)

    @property
    def needs_chat(self) -> bool:
        options = self.options
        has_turns = options.get("system") or options.get("examples") or "system" in self.per_row
        about_thinking = options.get("thinking") or options.get("reasoning_effort")
        return bool(options.get("chat", has_turns) or self.image_columns or about_thinking or options.get("tools"))

    def in_older_formats(self) -> Recipe | None:
        if self.correction and (self.earlier_template or self.shots):
            return None  # their probabilities are of another wording, and do not compare with new ones
        older = super().in_older_formats()
        return older and replace(older, template=self.earlier_template or older.template)

    def _own_part_of_the_key(self) -> dict[str, Any]:
        schema = self.schema and self.schema.fingerprint
        # The order of a tool's parameters counts. `n` does not, so that a call can add to the samples of another.
        tools = self.options.get("tools") and json.dumps(self.options["tools"])
        newer = {"tools": tools, "has_samples": "n" in self.options, "has_temperatures": "temperature" in self.per_row}
        usual = {"temperature": float(self.temperature), "images": self.image_columns, "schema": schema}
        return {**usual, **{name: value for name, value in newer.items() if value}}
