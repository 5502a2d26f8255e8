"""Whether a model thinks before it answers."""

from __future__ import annotations

import re
from enum import Enum

_SWITCH = re.compile(r"enable_thinking|thinking_budget|\bthinking is (un|not )?defined|(if|and|not) thinking\b")


class Thinking(Enum):
    NEVER = "never"
    OPTIONAL = "optional"
    ALWAYS = "always"
    HARMONY = "harmony"
    """gpt-oss, which always thinks, in a channel of its own."""
    UNKNOWN = "unknown"

    @property
    def is_forced(self) -> bool:
        return self in (Thinking.ALWAYS, Thinking.HARMONY)

    @classmethod
    def from_files(cls, model_type: str | None, chat_template: str) -> Thinking:
        if model_type == "gpt_oss":
            return cls.HARMONY
        if _SWITCH.search(chat_template):
            return cls.OPTIONAL
        generation_prompt = chat_template.rpartition("add_generation_prompt")[2]
        # DeepSeek's templates strip old reasoning, and leave it to the model to open the tag.
        is_deepseek_r1 = "</think>" in chat_template and "\uff5cAssistant\uff5c" in chat_template
        opens_tag = "<think>" in generation_prompt and "</think>" not in generation_prompt
        return cls.ALWAYS if opens_tag or is_deepseek_r1 or "[THINK]" in chat_template else cls.NEVER

    @classmethod
    def from_prompt(cls, rendered: str) -> Thinking:
        """Tells a model's way of thinking from a chat as the server renders it with thinking off.

        A model may still open the tag by itself.
        """
        if "<|start|>" in rendered and "<|message|>" in rendered:
            return cls.HARMONY
        return cls.ALWAYS if rendered.rfind("<think>") > rendered.rfind("</think>") else cls.UNKNOWN

    @classmethod
    def from_name(cls, model: str) -> Thinking:
        """Guesses a model's way of thinking from its name, where its files cannot be read.

        The folders above it say nothing.
        """
        name = model.rstrip("/").rpartition("/")[2]
        if re.search(r"gpt[-_]oss", name, re.I):
            return cls.HARMONY
        return cls.ALWAYS if re.search(r"deepseek[-_]r1|qwq|[-_]thinking", name, re.I) else cls.UNKNOWN
