"""Finds the server for a request: this executor's own while that works, and else a peer's."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from spark_llm.errors import ServerLostError, SparkLLMError
from spark_llm.supervisor.forwarding import Peers, PeerServer
from spark_llm.supervisor.keeper import EngineKeeper, GroupIsIncomplete
from spark_llm.supervisor.own_server import OwnServer
from spark_llm.transport.cache import ReplyCache
from spark_llm.transport.messages import Address, Reply, Request, ServerInfo

Result = TypeVar("Result")
_OUT_OF_SERVICE = ("failed", "waiting")


class Router:
    def __init__(self, keeper: EngineKeeper, executor: str, counts: Counter[str]) -> None:
        self.has_own_server = keeper.lease.spec.group_size == 1
        self.own = OwnServer(keeper, counts)
        self.cache = ReplyCache(self.own.dispatcher.send)
        self.peers = Peers(executor, lambda: keeper.lease)
        self._keeper = keeper

    async def ready(self, identity: str) -> tuple[Address | None, ServerInfo]:
        """The address is None where the server is a peer's."""

        async def of_own() -> tuple[Address | None, ServerInfo]:
            await self._keeper.ready()
            return self._keeper.address, self._keeper.info

        async def of_peer(peer: PeerServer) -> tuple[Address | None, ServerInfo] | None:
            return (None, peer.info) if peer.info else None

        return await self._anywhere(identity, of_own, of_peer)

    async def send(self, request: Request) -> Reply:
        return await self._anywhere(
            request.sender.identity, lambda: self.cache.send(request), lambda peer: peer.send(request)
        )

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
                (what, *cause), why_alone = str(keeper.error).split("\n"), str(none_left).split("\n")[0]
                raise type(keeper.error)("\n".join([f"{what} {why_alone}", *cause])) from None
            if peer and (result := await of_peer(peer)) is not None:
                return result
