"""The recipe for free text, typed answers and labels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from spark_llm.engine import versions
from spark_llm.engine.thinking import Thinking
from spark_llm.rows.answerer import Answerer
from spark_llm.rows.recipe import Recipe
from spark_llm.rows.structured import Shape
from spark_llm.transport.messages import ServerInfo, Transport

MOST_TOKENS = 4096
MOST_TOKENS_THINKING = 16_384


@dataclass(frozen=True, repr=False, eq=False)
class TextRecipe(Recipe):
    thinking: Thinking = Thinking.UNKNOWN
    server: ServerInfo | None = None
    """As the driver knew it. None stands for a recent vLLM."""

    name = "llm"
    arguments = ("prompt",)

    def answerer(self, transport: Transport) -> Answerer:
        from spark_llm.rows.text_answerer import TextAnswerer

        return TextAnswerer(self, transport)

    def between(self, before: str, after: str) -> TextRecipe:
        assert self.template
        return replace(self, template=self.template.between(before, after))

    @property
    def result(self) -> Shape:
        return self.schema.shape if self.schema else Shape("string")

    @property
    def stored_as(self) -> str:
        return "json" if self.schema else "text"

    @property
    def is_whole_prompt(self) -> bool:
        """Whether the values are all of the prompt. As a raw completion, such a prompt keeps its markup."""
        return self.template is None or not self.template.render([""] * len(self.fields)).strip()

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
        """Greedy decoding sends a thinking model round in circles, so it gets its makers' advice."""
        if (given := self.options.get("temperature")) is not None:
            return given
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
        return self.scores_labels or self.temperature == 0

    @property
    def needs_chat(self) -> bool:
        options = self.options
        has_turns = options.get("system") or options.get("examples") or "system" in self.per_row
        about_thinking = options.get("thinking") or options.get("reasoning_effort")
        return bool(options.get("chat", has_turns) or self.image_columns or about_thinking)

    def _own_part_of_the_key(self) -> dict[str, Any]:
        schema = self.schema and self.schema.fingerprint
        return {"temperature": float(self.temperature), "images": self.image_columns, "schema": schema}
