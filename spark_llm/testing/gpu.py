"""The timing of a GPU under continuous batching. Full, it gives the 6,350 tokens/s of an 8B model on an H100."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

STEP_SECONDS = 0.007
SECONDS_A_SEQUENCE = 0.00013
SECONDS_A_PROMPT_TOKEN = 0.000033
NEW_TOKENS_A_STEP = 8192
CACHE_TOKENS = 400_000
BLOCK_TOKENS = 16


class PrefixCache:
    def __init__(self, tokens: int = CACHE_TOKENS) -> None:
        self._capacity = tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def admit(self, prompt: Sequence[object]) -> int:
        """Caches all of a prompt's whole blocks, and returns how many of its tokens were cached before."""
        chain = hits = 0
        keys: list[int] = []
        for start in range(0, len(prompt) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            chain = hash((chain, *prompt[start : start + BLOCK_TOKENS]))
            hits += hits == len(keys) and chain in self._blocks
            keys.append(chain)
        for key in reversed(keys):  # as in vLLM, a prompt's end is evicted before its start
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return hits * BLOCK_TOKENS


@dataclass(eq=False)
class _Sequence:
    prompt: Sequence[object]
    output_tokens: int
    done: asyncio.Future[None]
    began: int = 0
    """The step at which it was last admitted."""


class Gpu:
    def __init__(self, capacity: int, speed: float, kv_tokens: int | None = None) -> None:
        self.speed = speed
        self.is_hung = False
        self.sequences = 0
        self.seconds_if_full = 0.0
        """What its work so far would have taken with every step full."""
        self.cache = PrefixCache()
        self.counters: Counter[str] = Counter()
        self.running: dict[_Sequence, None] = {}
        """In the order of their admission."""
        self.waiting: deque[_Sequence] = deque()
        self._capacity = capacity
        self._kv_tokens = kv_tokens
        self._step = 0
        self._work = asyncio.Event()

    @property
    def cache_usage(self) -> float:
        return min(1.0, self._tokens_held() / (self._kv_tokens or CACHE_TOKENS))

    def _tokens_held(self) -> int:
        return sum(len(one.prompt) + self._step - one.began for one in self.running)

    def _room(self, ending: dict[int, list[_Sequence]]) -> float:
        """Returns the free tokens of the KV cache, once the newest sequences that no longer fit have been set back."""
        if self._kv_tokens is None:
            return math.inf
        while self._tokens_held() > self._kv_tokens and len(self.running) > 1:
            newest, _ = self.running.popitem()
            ending[newest.began + newest.output_tokens].remove(newest)
            self.waiting.appendleft(newest)
            self.counters["preemptions"] += 1
        return self._kv_tokens - self._tokens_held()

    async def compute(self, prompt: Sequence[object], output_tokens: int) -> None:
        sequence = _Sequence(prompt, max(1, output_tokens), asyncio.get_running_loop().create_future())
        self.sequences += 1
        self.waiting.append(sequence)
        self._work.set()
        try:
            await sequence.done
        except asyncio.CancelledError:
            if sequence in self.running:
                del self.running[sequence]
            elif sequence in self.waiting:
                self.waiting.remove(sequence)
            raise

    async def run(self) -> None:
        ending: defaultdict[int, list[_Sequence]] = defaultdict(list)
        clock = 0.0
        while True:
            if not self.running and not self.waiting:
                self._work.clear()
                await self._work.wait()
                clock = time.monotonic()
            while self.is_hung:
                await asyncio.sleep(0.05)
            new_tokens, room = 0, self._room(ending)
            while self.waiting and len(self.running) < self._capacity and new_tokens < NEW_TOKENS_A_STEP:
                if (room := room - len(self.waiting[0].prompt)) < 0 and self.running:
                    break
                sequence = self.waiting.popleft()
                sequence.began = self._step
                cached = self.cache.admit(sequence.prompt)
                new_tokens += len(sequence.prompt) - cached
                self.counters["prefix_cache_queries"] += len(sequence.prompt)
                self.counters["prefix_cache_hits"] += cached
                self.counters["prompt_tokens"] += len(sequence.prompt)
                self.running[sequence] = None
                ending[self._step + sequence.output_tokens].append(sequence)
            seconds = STEP_SECONDS + SECONDS_A_SEQUENCE * len(self.running) + SECONDS_A_PROMPT_TOKEN * new_tokens
            self.seconds_if_full += seconds - STEP_SECONDS * (
                1 - max(len(self.running) / self._capacity, min(1, new_tokens / NEW_TOKENS_A_STEP))
            )
            # A sleep that ran over is made up in the next steps, so that the host's load does not slow the GPU.
            clock = max(clock, time.monotonic() - 0.05) + seconds / self.speed
            await asyncio.sleep(clock - time.monotonic())
            self._step += 1
            self.counters["generation_tokens"] += len(self.running)
            for sequence in ending.pop(self._step, ()):
                self.running.pop(sequence, None)
                if not sequence.done.done():
                    self.counters["request_success"] += 1
                    sequence.done.set_result(None)
