"""Sends requests to this executor's own engine, under one limit and one retry policy."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Mapping

from spark_llm.errors import ServerLostError
from spark_llm.serving.batching import Batcher
from spark_llm.serving.executor.engine.keeper import EngineKeeper
from spark_llm.serving.executor.routing.window import Window
from spark_llm.serving.vllm import server_probe
from spark_llm.transport.http import Attempt, Connection
from spark_llm.transport.limiter import Limiter
from spark_llm.transport.messages import CHAT, DETOKENIZE, TOKENIZE, Request
from spark_llm.transport.retries import Dispatcher


class OwnServer:
    """The upstream of `dispatcher`."""

    def __init__(self, keeper: EngineKeeper, counts: Counter[str]) -> None:
        self.dispatcher = Dispatcher(self, Limiter(1), counts)
        self._keeper = keeper
        self._counts = counts
        self._generation: int | None = None
        self._connection: Connection | None = None
        self._batcher: Batcher | None = None
        self._window = Window(keeper.info)
        self._closing: set[asyncio.Task[None]] = set()
        keeper.on_sample = self._observe

    @property
    def patience(self) -> float:
        return min(self._keeper.lease.stall_timeout, 60.0)

    async def ready(self) -> int:
        keeper = self._keeper
        generation = await keeper.ready()
        if generation != self._generation:
            connection = Connection(keeper.address)
            limiter = self.dispatcher.limiter
            self._batcher = Batcher(connection.post, keeper.info, self._counts, limiter)
            self._generation = generation
            self._window = Window(keeper.info)
            self._connection = connection
            limiter.resize(keeper.info.window)
            closing = asyncio.create_task(self._close_after(generation, connection))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        return generation

    async def post(self, request: Request) -> Attempt:
        assert self._batcher
        if request.sender.identity not in ("", self._keeper.info.loaded):
            raise ServerLostError(
                f"{self._keeper.who} has loaded other files than those that this job began with. Leave the model's and "
                "the adapters' files alone while a job runs, and keep them the same on all executors."
            )
        if request.path not in (TOKENIZE, DETOKENIZE):
            self._window.note_request(request)
            self.dispatcher.limiter.fit(self._window.size)
        return await self._batcher.post(request)

    async def crashed_since(self, generation: int) -> bool:
        return await self._keeper.crashed_since(generation)

    def trivial(self) -> Request:
        return server_probe.trivial_request(self._keeper.info.model, self._keeper.info.route or CHAT)

    def give_up(self, reason: str) -> None:
        self._keeper.give_up(reason)

    def _observe(self, metrics: Mapping[str, float]) -> None:
        limiter = self.dispatcher.limiter
        self._window.observe(time.monotonic(), metrics, self.dispatcher.answered, limiter.in_flight)
        limiter.fit(self._window.size)
        if self._connection:
            self._connection.clocks.waiting_share = self._window.waiting_share

    async def _close_after(self, generation: int, connection: Connection) -> None:
        """Ends the requests that wait for an engine which has hung."""
        await self._keeper.end_of(generation)
        await connection.close()
