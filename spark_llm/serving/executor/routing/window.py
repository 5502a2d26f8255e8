"""How many requests keep an engine full, from what it really runs.

An engine that is short of KV cache runs far fewer than `max_num_seqs`. The others are better kept outside it, where
another executor's server can take them.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

from spark_llm.transport.messages import Request, ServerInfo

MOST_WINDOWS = 3
"""However quickly rows are answered, at most this many times the usual number are in flight."""
_BYTES_A_TOKEN = 4
_LEAST_REQUESTS = 4
# The engine's queue must outlast a delay in refilling it.
_SECONDS_OF_QUEUE = 2
_SAMPLES_KEPT = 5
_IDLE_SAMPLES = 2


class Window:
    def __init__(self, info: ServerInfo) -> None:
        self.waiting_share = 0.0
        """The share of its requests that wait in the engine while it makes progress on others."""
        self._info = info
        self._measured: deque[float] = deque(maxlen=_SAMPLES_KEPT)
        self._requests = self._rows = self._prompt_tokens = self._idle_samples = self._answered = 0
        self._sampled_at = self._tokens_done = 0.0

    @property
    def size(self) -> float:
        """The requests that keep the engine full. It is infinite where the usual number is not known to be too many."""
        size = math.inf
        if self._measured:
            size = max(self._measured)
        elif self._info.cache_tokens and self._prompt_tokens:  # twice the prompts that the KV cache holds
            size = 2 * self._info.cache_tokens * self._requests / self._prompt_tokens
        if self._rows > self._requests:
            size = min(size, MOST_WINDOWS * self._info.window * self._requests / self._rows)
        return max(_LEAST_REQUESTS, size)

    def note_request(self, request: Request) -> None:
        self._requests += 1
        self._rows += request.rows
        # An image has far more bytes than tokens.
        longest = request.rows * (self._info.max_model_len or len(request.body))
        self._prompt_tokens += min(len(request.body) // _BYTES_A_TOKEN, longest)

    def observe(self, now: float, metrics: Mapping[str, float], answered: int, in_flight: int) -> None:
        """Takes a sample of the engine's metrics. `answered` counts all requests so far."""
        running = metrics.get("num_requests_running", 0)
        waiting = metrics.get("num_requests_waiting", 0)
        tokens_done = metrics.get("prompt_tokens", 0) + metrics.get("generation_tokens", 0)
        self.waiting_share = waiting / (running + waiting) if waiting and tokens_done > self._tokens_done else 0.0
        pace = (answered - self._answered) / max(now - self._sampled_at, 1e-3)
        self._sampled_at = now
        self._answered = answered
        self._tokens_done = tokens_done
        # With fewer in flight, what the engine runs shows only what it was given.
        is_binding = 2 * in_flight >= min(self.size, self._info.window)
        self._idle_samples = 0 if in_flight or pace else self._idle_samples + 1
        if self._idle_samples >= _IDLE_SAMPLES:  # the next job's rows may be quite different
            self._measured.clear()
            self._requests = self._rows = self._prompt_tokens = 0
        elif is_binding and waiting and pace:  # before its first answers, an engine is still filling up
            self._measured.append(running + max(running / 2, _SECONDS_OF_QUEUE * pace))
        elif is_binding and not waiting and 2 * in_flight >= self.size:
            self._measured.append(2 * self.size)
