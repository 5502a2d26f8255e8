"""What has been done so far: the counts as they are gathered, and as users see them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from spark_llm.display import Table, counted, svg_line
from spark_llm.errors import InferenceError, without_quotation

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_CALLS_KEPT = 32
CALL_FAILED = "call_failed"
"""A count by which a task tells the driver that its call cannot go on."""
WHY_UNSHARED = {
    "unshared.version": "this version of vLLM is too old for them",
    "unshared.option": "an option means something else on the completions route",
    "unshared.no_reply": "the server did not answer on /tokenize or /detokenize",
    "unshared.template": "the chat template gives other tokens than ours",
    "unshared.schema": "the completions route ignores the schema",
}
"""Counts of rows with short answers that went one to a request, which is slower."""
OF_THE_SERVERS = (
    *WHY_UNSHARED,
    *("retries", "restarts", "forwarded", "prefix_cache_queries", "prefix_cache_hits", "preemptions"),
    *("up_ms", "full_ms", "working_ms", "cache_ms"),
)
"""The counts that belong to no one call."""
ROWS_THAT_MUST_NOT_ALL_FAIL = 20


class Sample(NamedTuple):
    seconds: float
    tokens_a_second: float
    queue: int


@dataclass(frozen=True)
class Stats(Table):
    rows: int = 0
    reused_rows: int = 0
    """Rows whose answer was there already: duplicates, and answers from the cache or a checkpoint."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_off: int = 0
    """Replies that ended at a limit on tokens."""
    cache_hit_rate: float | None = None
    """The share of prompt tokens that the servers found in their prefix caches."""
    retries: int = 0
    restarts: int = 0
    errors: Mapping[str, int] = field(default_factory=dict)
    """Failed rows by their kind. Under `n`, each sample that fails counts."""
    truncated: int = 0
    """Rows that `truncate=True` shortened."""
    classifier_rows: int = 0
    """Rows that the cheap classifier of `classify` or `filter` decided, without a request."""
    skipped: int = 0
    """Rows without a prompt: all their fields are null, or `where` rules them out."""
    full_share: float | None = None
    """Of the time that the servers were up, the share in which they had all the requests that they could take."""
    kv_cache_usage: float | None = None
    """The mean share of the KV cache that was in use while a server worked."""
    preemptions: int = 0
    """How often a server set a running request back, for want of KV cache."""
    lost_servers: tuple[str, ...] = ()
    """The executors whose server has failed for good."""
    unshared: Mapping[str, int] = field(default_factory=dict)
    """Rows with short answers that could not share a request, by the reason."""
    history: tuple[Sample, ...] = field(default=(), repr=False, compare=False)
    forwarded: int = 0
    """Requests that waited on one executor, and were answered by another's server."""
    withheld_values: int = 0
    """Values of `extract` that the text does not support, or that are less likely than `min_probability`."""

    @classmethod
    def from_counts(cls, counts: Mapping[str, int]) -> Stats:
        def share(part: str, whole: str) -> float | None:
            return counts.get(part, 0) / counts[whole] if counts.get(whole) else None

        plain: dict[str, Any] = {name: counts[name] for name in cls.__dataclass_fields__ if name in counts}
        return cls(
            **plain,
            cache_hit_rate=share("prefix_cache_hits", "prefix_cache_queries"),
            full_share=share("full_ms", "up_ms"),
            kv_cache_usage=share("cache_ms", "working_ms"),
            errors={name[6:]: count for name, count in sorted(counts.items()) if name[:6] == "error." and count},
            unshared={why: counts[name] for name, why in WHY_UNSHARED.items() if counts.get(name)},
        )

    def _table(self) -> list[tuple[str, str]]:
        errors = ", ".join(f"{count:,} {kind}" for kind, count in self.errors.items())
        unshared = " and ".join(f"for {counted(rows, 'row')}, since {why}" for why, rows in self.unshared.items())
        return [
            ("rows", f"{self.rows:,}"),
            ("reused", f"{self.reused_rows:,}"),
            *([("skipped", f"{self.skipped:,}")] if self.skipped else []),
            *([("decided by the classifier", f"{self.classifier_rows:,}")] if self.classifier_rows else []),
            ("errors", errors or "none"),
            *([("withheld values", f"{self.withheld_values:,}")] if self.withheld_values else []),
            ("at a token limit", f"{self.cut_off:,}"),
            *([("truncated", f"{self.truncated:,}")] if self.truncated else []),
            ("prompt tokens", f"{self.prompt_tokens:,}"),
            ("completion tokens", f"{self.completion_tokens:,}"),
            ("prefix cache hits", "unknown" if self.cache_hit_rate is None else f"{self.cache_hit_rate:.0%}"),
            *([] if self.full_share is None else [("servers full", f"{self.full_share:.0%} of the time")]),
            *([] if self.kv_cache_usage is None else [("KV cache used", f"{self.kv_cache_usage:.0%}")]),
            *([] if self.full_share is None else [("preemptions", f"{self.preemptions:,}")]),
            *([("shared requests", f"off {unshared}")] if unshared else []),
            *([("requests to other executors", f"{self.forwarded:,}")] if self.forwarded else []),
            ("retries", f"{self.retries:,}"),
            ("restarts", f"{self.restarts:,}"),
            *([("servers lost", f"on executor {', '.join(self.lost_servers)}")] if self.lost_servers else []),
        ]

    def _repr_html_(self) -> str:
        throughput = svg_line("Tokens a second", [(one.seconds, one.tokens_a_second) for one in self.history])
        queue = svg_line("Requests waiting in the servers", [(one.seconds, one.queue) for one in self.history])
        return super()._repr_html_() + throughput + queue


@dataclass(frozen=True)
class CallReport(Stats):
    """What one call has done and cost. The figures about the servers' load include any calls that ran beside it."""

    verb: str = ""
    requests: int = 0
    seconds: float = 0.0
    gpu_seconds: float | None = None
    """The seconds times the GPUs of all servers. None for an Endpoint."""
    failed: DataFrame | None = field(default=None, repr=False, compare=False)
    """The rows that failed, with a column `error`. None if the call was refused before it read any."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures as values that JSON takes. None of them holds a prompt or a key."""
        values = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in ("failed", "history")}
        values.update(errors=dict(self.errors), unshared=dict(self.unshared), lost_servers=list(self.lost_servers))
        return {"verb": self.verb, **values}

    def _table(self) -> list[tuple[str, str]]:
        return [*super()._table(), ("requests", f"{self.requests:,}")]


@dataclass
class Counts:
    """Counts by name, in all and for each of the latest calls."""

    total: dict[str, int] = field(default_factory=dict)
    by_call: dict[str, dict[str, int]] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)
    """One message for each kind of error."""

    def add(self, counts: Mapping[str, int], call: str = "", examples: Mapping[str, str] | None = None) -> None:
        self.merge(Counts(dict(counts), {call: dict(counts)} if call else {}, dict(examples or {})))

    def merge(self, other: Counts, already: Counts | None = None) -> None:
        """Adds another's counts, less those that an earlier look at it has brought."""
        already = already or Counts()
        self.total = _added(self.total, other.total, already.total)
        calls = dict(self.by_call)
        for call, counts in other.by_call.items():
            if counts != already.by_call.get(call):
                calls[call] = _added(calls.pop(call, {}), counts, already.by_call.get(call, {}))
        self.by_call = dict(list(calls.items())[-_CALLS_KEPT:])
        self.examples = {**other.examples, **self.examples}


def _added(counts: dict[str, int], more: dict[str, int], less: dict[str, int]) -> dict[str, int]:
    """Returns the sum as a new dict, so that another thread can go on reading the old one."""
    return {**counts, **{name: counts.get(name, 0) + count - less.get(name, 0) for name, count in more.items()}}


def row_failure(kind: str, message: str) -> InferenceError:
    return InferenceError(
        f"A row failed with {kind}: {without_quotation(message).rstrip('.')}.\n"
        "on_error='raise' stops at the first such row. Leave it out to get a null, and details=True to see which."
    )


@dataclass(frozen=True)
class ErrorRate:
    """Of the rows that were asked about, which leaves out those that were skipped."""

    limit: float | None = None
    rows: int = 0
    errors: int = 0
    example: str = ""
    counts_samples: bool = False
    """Under `n`, `rows` and `errors` count samples."""

    def __add__(self, other: ErrorRate) -> ErrorRate:
        rows, errors = self.rows + other.rows, self.errors + other.errors
        return ErrorRate(other.limit, rows, errors, self.example or other.example, other.counts_samples)

    @property
    def is_too_high(self) -> bool:
        if self.limit is None:
            return self.errors == self.rows >= ROWS_THAT_MUST_NOT_ALL_FAIL
        return self.errors > self.limit * self.rows + 1e-9

    def check(self) -> None:
        if not self.is_too_high:
            return
        example = without_quotation(self.example).rstrip(".")
        rows = "samples" if self.counts_samples else "rows"
        if self.limit is None:
            raise InferenceError(
                f"All {self.rows:,} {rows} failed. One of them: {example}.\n"
                "To get such rows back all the same, with each one's error, pass max_error_rate=1 and details=True."
            )
        raise InferenceError(
            f"{self.errors:,} of {self.rows:,} {rows} failed ({self.errors / self.rows:.1%}), above "
            f"max_error_rate={self.limit:g}. One of them: {example}. "
            "Use details=True to see each row's error, or raise max_error_rate."
        )
