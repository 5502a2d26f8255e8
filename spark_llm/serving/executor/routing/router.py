"""Finds the server for a request: this executor's own or a helper's while the own one works, and else a peer's."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from spark_llm.errors import ServerLostError, SparkLLMError
from spark_llm.serving.executor.engine.keeper import EngineKeeper, GroupIsIncomplete
from spark_llm.serving.executor.routing.backlog import Backlog
from spark_llm.serving.executor.routing.forwarding import Peers, PeerServer
from spark_llm.serving.executor.routing.own_server import OwnServer
from spark_llm.serving.executor.routing.sharing import Guests, Helpers
from spark_llm.transport.cache import ReplyCache
from spark_llm.transport.messages import Address, Reply, Request, ServerInfo

Result = TypeVar("Result")
_OUT_OF_SERVICE = ("failed", "waiting")


class Router:
    def __init__(self, keeper: EngineKeeper, executor: str, counts: Counter[str]) -> None:
        self.has_own_server = keeper.lease.spec.group_size == 1
        self.own = OwnServer(keeper, counts)
        self._helpers: Helpers = Helpers(executor, keeper, self.own.dispatcher.limiter, lambda: self._backlog.assign())
        self._backlog = Backlog(self.own.dispatcher, self._helpers.rooms, counts)
        self.cache = ReplyCache(self._backlog.send)
        self.guests = Guests(keeper)
        self.peers = Peers(executor, lambda: keeper.lease)
        self._keeper = keeper

    @property
    def backlog_seconds(self) -> float:
        return self._helpers.backlog_seconds

    @property
    def places_elsewhere(self) -> int:
        return self._helpers.places + self.peers.places_elsewhere

    async def ready(self, identity: str) -> tuple[Address | None, ServerInfo]:
        """Waits for a server, and returns its address and description.

        The address is None where the server is a peer's.
        """

        async def of_own() -> tuple[Address | None, ServerInfo]:
            await self.own.ready()
            return self._keeper.address, self._keeper.info

        async def of_peer(peer: PeerServer) -> tuple[Address | None, ServerInfo] | None:
            return (None, peer.info) if peer.info else None

        return await self._anywhere(identity, of_own, of_peer)

    async def send(self, request: Request) -> Reply:
        return await self._anywhere(
            request.sender.identity, lambda: self.cache.send(request), lambda peer: peer.send(request)
        )

    async def send_for_a_guest(self, request: Request) -> Reply:
        """Sends a guest's request to the own server, past the cache.

        An equal request there could be waiting for the guest's server, and it for this.
        """
        self.guests.open += 1
        try:
            return await self.own.dispatcher.send(request)
        finally:
            self.guests.open -= 1
            self._backlog.assign()

    async def share_work(self) -> None:
        """Asks for room if requests wait here, and offers the room that is free."""
        self._backlog.assign()
        self._helpers.update(has_backlog=self._backlog.was_needed())
        free = 0
        if self.guests.are_asking and self._keeper.state == "ready":
            await self.own.ready()
            free = self._backlog.own_room + self.guests.open - len(self._backlog)
        self.guests.offer(max(0, min(free, self.own.dispatcher.limiter.places) - self._backlog.unused_while_sharing))

    def leave_helpers(self) -> None:
        self._helpers.hang_up()
        self._backlog.forget_runs()

    async def own_is_ready(self) -> None:
        while True:
            try:
                await self._keeper.ready()
                return
            except GroupIsIncomplete:
                await asyncio.sleep(0.1)

    async def _anywhere(
        self,
        identity: str,
        of_own: Callable[[], Awaitable[Result]],
        of_peer: Callable[[PeerServer], Awaitable[Result | None]],
    ) -> Result:
        keeper = self._keeper
        while True:
            if self.has_own_server and keeper.state not in _OUT_OF_SERVICE:
                try:
                    return await of_own()
                except SparkLLMError as error:
                    if error is not keeper.error and not isinstance(error, GroupIsIncomplete):
                        raise
                    if keeper.state in ("stopping", "stopped"):
                        raise
            try:
                peer = await self.peers.pick(identity)
            except ServerLostError as none_left:
                if keeper.error is None:
                    raise
                # The cause and its fix stay the last lines.
                what, *cause = str(keeper.error).split("\n")
                why_alone = str(none_left).split("\n")[0]
                raise type(keeper.error)("\n".join([f"{what} {why_alone}", *cause])) from None
            if peer and (result := await of_peer(peer)) is not None:
                return result
