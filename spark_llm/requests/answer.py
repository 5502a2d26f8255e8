"""What a row gets. `details`, and the columns of a checkpoint, follow from the fields declared here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from spark_llm.errors import RowError
from spark_llm.schema.structured import Shape

ERROR = Shape("struct", {"kind": Shape("string"), "message": Shape("string")})


def _column(kind: str, default: Any = None, *, in_details: bool = False) -> Any:
    """Returns a field that a checkpoint stores under its own name, with this Spark type."""
    return field(default=default, metadata={"kind": kind, "in_details": in_details})


@dataclass(slots=True)
class Answer:
    """A row is answered, or has failed and has an `error_kind`, or is skipped and has nothing."""

    value: Any = None
    text: str | None = _column("string", in_details=True)
    reasoning: str | None = _column("string", in_details=True)
    finish_reason: str | None = _column("string", in_details=True)
    prompt_tokens: int | None = _column("int", in_details=True)
    completion_tokens: int | None = _column("int", in_details=True)
    truncated: bool = _column("boolean", False, in_details=True)
    error_kind: str | None = _column("string")
    error_message: str | None = _column("string")
    is_passing: bool = _column("boolean", False)
    context_limit: int | None = _column("int")
    """The model's context, or 0 if that is unknown, where a longer one could have changed this answer."""
    conditions: list[str] | None = _column("array<string>")
    """What else must still hold for it to be reused; see `requests/conditions.py`."""
    extras: dict[str, Any] | None = None
    """The values of the recipe's `extra_details`."""
    is_cached: bool = _column("boolean", False)
    """Whether it came from a cache, and so cost nothing."""
    is_repeat: bool = False
    """Whether Spark has given a lazy UDF this row before, so that it has been counted."""
    prompt_tokens_again: int = 0
    """Those of `prompt_tokens` that later instalments have sent. They take no room in the context."""

    def fail(self, error: RowError) -> Answer:
        self.value = None
        self.error_kind, self.error_message, self.is_passing = error.kind, str(error), error.is_passing
        return self

    def after(self, *earlier: Answer) -> Answer:
        """Returns this answer, with the tokens of the attempts that came before it."""
        for attempt in earlier:
            self.prompt_tokens = (self.prompt_tokens or 0) + (attempt.prompt_tokens or 0)
            self.completion_tokens = (self.completion_tokens or 0) + (attempt.completion_tokens or 0)
            self.is_cached &= attempt.is_cached
        return self

    @property
    def error(self) -> dict[str, str] | None:
        return {"kind": self.error_kind, "message": self.error_message or ""} if self.error_kind else None

    @property
    def failures(self) -> list[dict[str, str]]:
        """The errors of its samples under `n`, or else its own, if it has one."""
        samples = self.extras.get("samples", ()) if self.extras else ()
        return [sample["error"] for sample in samples if sample["error"]] or ([self.error] if self.error else [])

    @property
    def is_skipped(self) -> bool:
        return self.value is None and self.text is None and self.error_kind is None

    @property
    def tokens(self) -> int:
        return (self.prompt_tokens or 0) - self.prompt_tokens_again + (self.completion_tokens or 0)

    @property
    def size(self) -> int:
        vector = getattr(self.value, "nbytes", 0)
        extras = len(repr(self.extras)) if self.extras and "probabilities" not in self.extras else 0
        return 250 + 2 * len(self.text or "") + len(self.reasoning or "") + vector + extras
