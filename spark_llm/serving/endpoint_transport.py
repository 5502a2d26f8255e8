"""A task's transport to an Endpoint."""

from __future__ import annotations

import asyncio
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from spark_llm.errors import call_ended
from spark_llm.serving.batching import Batcher
from spark_llm.serving.vllm.server_probe import serves_same_weights, trivial_request
from spark_llm.stats import Counts
from spark_llm.transport.balancer import Balancer
from spark_llm.transport.driver_link import DriverLink, Grant, QuotaRequest
from spark_llm.transport.http import Attempt
from spark_llm.transport.limiter import Limiter, connections_allowed
from spark_llm.transport.messages import CHAT, Address, Reply, Request, ServerInfo
from spark_llm.transport.retries import Dispatcher


class _BatchingBalancer(Balancer):
    def __init__(self, addresses: Sequence[Address], info: ServerInfo, counts: Counter[str], may_differ: bool) -> None:
        check = None if may_differ else partial(serves_same_weights, info)
        super().__init__(addresses, trivial_request(info.model, info.route or CHAT), check)
        self._batcher = Batcher(super().post, info, counts)

    async def post(self, request: Request) -> Attempt:
        return await self._batcher.post(request)


class EndpointTransport:
    """A task's own dispatcher. The driver shares the endpoint's concurrency out between the tasks."""

    def __init__(
        self, addresses: Sequence[Address], info: ServerInfo, link: DriverLink | None, call: str, *, may_differ: bool
    ) -> None:
        """Connects to the servers. `may_differ` says that the URLs may report different weights."""
        self.info = info
        self.room_elsewhere = 0
        self._link = link
        self._call = call
        self._name = secrets.token_hex(8)
        self._most = connections_allowed(info.window)
        self._grant = 0
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._balancer = _BatchingBalancer(addresses, info, self._counts, may_differ)
        self._dispatcher = Dispatcher(self._balancer, Limiter(0), self._counts)
        self._open = 0
        self._sending: set[asyncio.Task[object]] = set()
        self._is_ended = False
        self._was_used = self._is_idle = self._is_closing = False
        self._news = asyncio.Event()
        self._talking = asyncio.create_task(self._talk_to_driver())

    async def send(self, request: Request) -> Reply:
        self._open += 1
        self._was_used = True
        if self._is_idle:
            self._news.set()
        sender = asyncio.current_task()
        assert sender
        self._sending.add(sender)
        try:
            if not self._is_ended:
                return await self._dispatcher.send(request)
        except asyncio.CancelledError:
            if not self._is_ended:
                raise
        finally:
            self._open -= 1
            self._sending.discard(sender)
        raise call_ended()

    def report(self, counts: dict[str, int], examples: dict[str, str]) -> None:
        self._counts.update(counts)
        self._examples.update(examples)

    def end_of_input(self) -> None:
        """Does nothing, since the load of someone else's server is not watched."""

    async def close(self) -> None:
        self._is_closing = True
        self._news.set()
        await self._balancer.close()
        await self._talking

    async def _talk_to_driver(self) -> None:
        limiter, has_driver = self._dispatcher.limiter, False
        while True:
            done, counts = self._is_closing, dict(self._counts)
            self._counts.clear()
            self._news.clear()
            # A task that is waiting on another UDF gives its share back, or the two would wait for each other.
            is_idle = self._is_idle = has_driver and not (self._open or self._was_used)
            self._was_used = False
            if is_idle:
                limiter.resize(0)
            holds = max(self._grant, limiter.in_flight)
            news = Counts(counts, {self._call: counts}, dict(self._examples))
            oldest = self._balancer.take_oldest_answer()
            request = QuotaRequest(self._name, self.info.window, holds, done or is_idle, news, oldest)
            answer = await asyncio.to_thread(self._link.ask, request, Grant) if self._link else None
            if done:
                return
            has_driver = answer is not None
            if answer and self._call in answer.ended_calls and not self._is_ended:
                self._is_ended = True
                for sender in self._sending:
                    sender.cancel()
            if answer and answer.oldest_answer is not None:
                self._balancer.note_answer_elsewhere(answer.oldest_answer)
            granted = answer.requests if answer else self._grant or self._most
            self._grant = 0 if is_idle else min(self._most, granted)
            limiter.resize(self._grant)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), answer.interval if answer else 10)
