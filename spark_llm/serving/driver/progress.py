"""What the driver says while servers start and work: a bar where a person watches, log lines elsewhere."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from spark_llm.display import counted, duration
from spark_llm.errors import without_quotation
from spark_llm.log import logger
from spark_llm.stats import Counts, Sample
from spark_llm.transport.driver_link import ServerStatus

LOG_INTERVAL = 30.0
_PHASE_INTERVAL = 20.0
_SIGN_OF_LIFE = 120.0
# Before a job counts as over: long enough to hear from a server whose executor was slow to start its first task.
_QUIET = 30.0
# `show()` reads 21 rows from one partition, and is no reason to warn.
_ROWS_WORTH_SPREADING = 22
# A backlog that has lasted this long has been offered to every server that can take it.
_SECONDS_TO_SHARE = 3.0
_BOTTLENECKS = {
    "input": (
        "starved: their tasks bring rows more slowly than they could answer them.",
        "Use llm.generate(), which reads its input first, or give each executor more tasks and partitions.",
    ),
    "cache": (
        "short of KV cache, so requests wait or are started again.",
        "Raise gpu_memory_utilization, set kv_cache_dtype='fp8', or lower max_num_seqs in engine_args.",
    ),
}
_MOST_POINTS = 400


class History:
    """The longer it runs, the further apart its points are."""

    def __init__(self) -> None:
        self._points: list[tuple[float, int, int]] = []
        self._step = 2.0

    def add(self, now: float, tokens_so_far: int, queue: int) -> None:
        if not self._points or now - self._points[-1][0] >= self._step:
            self._points = [*self._points, (now, tokens_so_far, queue)]
        if len(self._points) > _MOST_POINTS:
            self._points, self._step = self._points[::2], 2 * self._step

    def samples(self) -> tuple[Sample, ...]:
        points = self._points
        return tuple(
            Sample(now - points[0][0], max(0, tokens - before) / (now - then), queue)
            for (then, before, _), (now, tokens, queue) in itertools.pairwise(points)
        )


def _is_watched() -> bool:
    # PySpark imports ipykernel wherever it is installed, so only a running kernel means a notebook.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return sys.stderr.isatty() or hasattr(shell, "kernel")


def _working(statuses: list[ServerStatus]) -> list[ServerStatus]:
    return [one for one in statuses if one.takes_requests and one.state not in ("lost", "failed")]


def _work_by_server(statuses: list[ServerStatus]) -> dict[str, tuple[int, float]]:
    return {one.instance: (one.requests, one.backlog_seconds) for one in _working(statuses)}


def _repartition_advice(
    statuses: list[ServerStatus], before: Mapping[str, tuple[int, float]]
) -> tuple[str, str] | None:
    """Returns how many servers have had no request since `before`, and the fix, if sharing has not reached them."""
    working, idle, has_backlog = _working(statuses), 0, False
    for one in working:
        requests, backlog_seconds = before.get(one.instance, (0, 0.0))
        idle += one.requests == requests and one.state != "starting"
        has_backlog |= one.backlog_seconds - backlog_seconds > _SECONDS_TO_SHARE
    if 0 < idle < len(working) and (has_backlog or not all(one.shares_work for one in working)):
        return f"{idle} of {len(working)} servers", f"df.repartition({2 * len(working)})"
    return None


class _Meter:
    """One call's progress; or, without a total, that of the lazy UDFs that are running."""

    def __init__(self, total: int | None, before: Mapping[str, int]) -> None:
        self.total = total
        self._before = Counter(before)
        self.began_at = self._logged_at = time.monotonic()
        self.bar: Any = None
        if total and _is_watched():
            from tqdm import tqdm

            self.bar = tqdm(total=total, unit="row", desc="spark_llm", dynamic_ncols=True, smoothing=0, miniters=0)

    def show(self, counts: Mapping[str, int], advice: str = "") -> None:
        done = Counter(counts) - self._before
        rows, elapsed = done["rows"], max(time.monotonic() - self.began_at, 1e-3)
        errors = counted(sum(count for name, count in done.items() if name.startswith("error.")), "error")
        pace = f"{(done['prompt_tokens'] + done['completion_tokens']) / elapsed:,.0f} tokens/s, {errors}"
        if self.bar is not None:
            self.bar.set_postfix_str(pace, refresh=False)
            self.bar.update(min(rows, self.bar.total) - self.bar.n)
        elif time.monotonic() - self._logged_at >= LOG_INTERVAL:
            self._logged_at = time.monotonic()
            if self.total is None:
                logger.info("%s", f"{rows:,} rows, {pace}{advice}")
            else:
                left = f"{duration(max(0, self.total - rows) * elapsed / rows)} left" if rows else "time left unknown"
                logger.info("%s", f"{rows:,} of {self.total:,} rows, {pace}, {left}")


class Progress:
    def __init__(self, counts: Counts, statuses: Callable[[], list[ServerStatus]]) -> None:
        self.has_started = False
        """Until then, a server's trouble is what `start()` raises."""
        self.history = History()
        self._troubles: dict[str, tuple[str, int]] = {}
        self._counts = counts
        self._statuses = statuses
        self._lock = threading.RLock()
        self._updated_at = self._phase_at = self._rows_at = 0.0
        self._last: Counter[str] = Counter()
        self._calls: dict[str, _Meter] = {}
        self._lazy: _Meter | None = None
        self._phases = self._steps = ""
        self._said: set[str] = set()
        self._work_before_job: dict[str, tuple[int, float]] = {}
        self._rows_before_job = 0

    @contextmanager
    def towards(self, total: int, call: str) -> Iterator[None]:
        """Shows the progress of a call whose size is known, with the time that is left."""
        with self._lock:
            meter = self._calls[call] = _Meter(total, self._counts.by_call.get(call, {}))
        is_done = False
        try:
            yield
            is_done = True
        finally:
            with self._lock:
                self.update(now=True)
                del self._calls[call]
                if meter.bar is not None:
                    meter.bar.update(total - meter.bar.n if is_done else 0)
                    meter.bar.close()

    def update(self, now: bool = False, *, is_lazy: bool = True) -> None:
        """Reports what has changed, at most twice a second unless it is asked to do so `now`.

        Without `is_lazy`, the rows since the last update are known to be those of a call over a whole table.
        """
        if not (now or time.monotonic() - self._updated_at > 0.5):
            return
        with self._lock:
            self._updated_at = time.monotonic()
            counts, statuses = Counter(self._counts.total), self._statuses()
            self._report_phases(statuses)
            self._report_trouble(counts, statuses)
            tokens, working = counts["prompt_tokens"] + counts["completion_tokens"], _working(statuses)
            self.history.add(self._updated_at, tokens, sum(status.queue for status in working))
            if not is_lazy:
                self._last = counts
                self._note_end_of_job(counts, statuses)
                return
            self._report_rows(counts, statuses)
            if not any(status.tasks for status in statuses) and (now or self._updated_at - self._rows_at > _QUIET):
                self._report_idle_servers(counts, statuses)
            self._last = counts

    def _say_once(self, key: str, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            logger.warning("%s", message)

    def _report_phases(self, statuses: list[ServerStatus]) -> None:
        starting = [
            status.progress or "start" for status in statuses if status.state == "starting" and status.takes_requests
        ]
        steps = "; ".join(sorted(set(starting) - {"start"})[:4]) or "launch"
        phases, waited = (
            " ".join(sorted({progress.split()[0] for progress in starting})),
            self._updated_at - self._phase_at,
        )
        # A line that would say the same again comes only as a sign of life.
        if starting and (
            phases != self._phases or waited > (_SIGN_OF_LIFE if steps == self._steps else _PHASE_INTERVAL)
        ):
            still = " (still)" if phases == self._phases and steps == self._steps else ""
            self._phase_at, self._steps = self._updated_at, steps
            logger.info(
                "Starting %d of %s: %s%s", len(starting), counted(len(_working(statuses)), "server"), steps, still
            )
        self._phases = phases

    def _report_trouble(self, counts: Counter[str], statuses: list[ServerStatus]) -> None:
        for kind, message in self._counts.examples.items():
            fix = " truncate=True shortens them to fit." if kind == "too_long" else ""
            what = f"A row failed with {kind}, and is null: {without_quotation(message).rstrip('.')}."
            self._say_once(kind, f"{what} details=True shows which rows, and what the server said.{fix}")
        for status in statuses:
            trouble = status.trouble, status.counts.total.get("restarts", 0)
            if self.has_started and status.trouble and trouble != self._troubles.get(status.instance):
                self._troubles[status.instance] = trouble
                logger.warning("%s", status.trouble)
        for cause, (what, fix) in _BOTTLENECKS.items():
            if count := sum(status.bottleneck == cause for status in _working(statuses)):
                self._say_once(cause, f"{count} of {counted(len(_working(statuses)), 'server')}: {what} {fix}")

    def _report_rows(self, counts: Counter[str], statuses: list[ServerStatus]) -> None:
        for call, meter in self._calls.items():
            meter.show(self._counts.by_call.get(call, {}))
        if self._calls or self._updated_at - self._rows_at > LOG_INTERVAL:
            self._lazy = None
        if counts["rows"] > self._last["rows"] and not self._calls:
            self._lazy, self._rows_at = self._lazy or _Meter(None, self._last), self._updated_at
            advice = _repartition_advice(statuses, self._work_before_job)
            self._lazy.show(counts, "; {} are idle, and {} would use them".format(*advice) if advice else "")

    def _report_idle_servers(self, counts: Counter[str], statuses: list[ServerStatus]) -> None:
        advice = _repartition_advice(statuses, self._work_before_job)
        if advice and not self._calls and counts["rows"] - self._rows_before_job >= _ROWS_WORTH_SPREADING:
            self._say_once(
                "idle",
                "{} were idle during the last job, which had too few partitions. Call {} first, or use "
                "llm.generate().".format(*advice),
            )
        self._note_end_of_job(counts, statuses)

    def _note_end_of_job(self, counts: Counter[str], statuses: list[ServerStatus]) -> None:
        self._rows_before_job, self._work_before_job = counts["rows"], _work_by_server(statuses)
