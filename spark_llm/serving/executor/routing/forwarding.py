"""Passes requests on to other executors' servers: to a group's head, or to any that work when ours does not."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress

from spark_llm.errors import ServerLostError, SparkLLMError
from spark_llm.serving.executor.supervisor import peer_links
from spark_llm.serving.executor.supervisor.protocol import (
    AwaitsInput,
    EndOfInput,
    Join,
    Joined,
    Message,
    MessageStream,
    NeedsRoom,
    Replied,
    Room,
    Send,
    Withdraw,
)
from spark_llm.serving.spec import Lease
from spark_llm.transport.driver_link import Peer, PeerList, PeerQuery
from spark_llm.transport.messages import Reply, Request, ServerInfo

_LIST_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_UNREACHABLE_SECONDS = 60.0


class PeerServer:
    """One connection. When it ends, its open requests get None and are sent elsewhere."""

    def __init__(
        self, peer: Peer, key: bytes, greeting: Join | None = None, on_change: Callable[[], None] = lambda: None
    ) -> None:
        """Begins to connect. `on_change` is called when `places` changes."""
        self.info: ServerInfo | None = None
        """After a Join, it is known while the server takes requests."""
        self.places = 0
        """What the last Room said."""
        self.answered = 0
        self.was_reached = False
        self.open: dict[int, asyncio.Future[Reply | None]] = {}
        self._numbers = itertools.count()
        self._stream: MessageStream | None = None
        self._need: NeedsRoom | None = None
        self._on_change = on_change
        self.reading = asyncio.create_task(self._read(peer, key, greeting))

    async def send(self, request: Request) -> Reply | None:
        if self._stream is None:
            return None
        reply: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        number = next(self._numbers)
        self.open[number] = reply
        self.tell(Send(number, request))
        try:
            return await reply
        except asyncio.CancelledError:
            self.tell(Withdraw(number))
            raise
        finally:
            del self.open[number]

    def tell(self, message: Message) -> None:
        if self._stream:
            self._stream.send(message)

    def ask_for_room(self, need: NeedsRoom) -> None:
        if self._stream and need != self._need:
            self._need = need
            self.tell(need)

    def hang_up(self) -> None:
        self.reading.cancel()

    async def _read(self, peer: Peer, key: bytes, greeting: Join | None) -> None:
        if (stream := await peer_links.connect(peer, key)) is None:
            return
        self._stream = stream
        self.was_reached = True
        try:
            if greeting:
                stream.send(greeting)
            with suppress(SparkLLMError):  # the driver hears of it from that supervisor
                async for message in stream.receive():
                    self._take(message)
        finally:
            self.info = None
            self._stream = None
            self.places = 0
            self._on_change()
            for reply in self.open.values():
                if not reply.done():
                    reply.set_result(None)
            await stream.close()

    def _take(self, message: Message) -> None:
        if isinstance(message, Replied):
            if message.reply.status == 200:
                self.answered += 1
            if (reply := self.open.get(message.number)) and not reply.done():
                reply.set_result(message.reply)
        elif isinstance(message, Joined):
            self.info = message.info
        elif isinstance(message, Room):
            self.places = message.places
            self._on_change()


class Peers:
    def __init__(self, executor: str, lease: Callable[[], Lease]) -> None:
        self._executor = executor
        self._lease = lease
        self._listed: list[Peer] = []
        self._servers: dict[Peer, PeerServer] = {}
        self._why_none: str | None = None
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = 0.0
        self._unreachable_since: float | None = None

    @property
    def places_elsewhere(self) -> int:
        """The requests that these servers' own helpers would take."""
        return sum(server.places for server in self._servers.values())

    async def pick(self, identity: str) -> PeerServer | None:
        """Returns the least busy server. None after a short wait, or ServerLostError if waiting is of no use."""
        if not self._lease().may_forward:
            raise ServerLostError("This cluster encrypts its traffic, so rows are not passed on to another server.")
        servers = [self._servers.get(peer) for peer in self._listed]
        ready = [server for server in servers if server and server.info]
        is_asking = self._asking is not None and not self._asking.done()
        if not is_asking and (not ready or time.monotonic() - self._asked_at > _LIST_SECONDS):
            self._asking = asyncio.create_task(self._ask_driver())
        if alike := [one for one in ready if one.info and identity in ("", one.info.loaded)]:
            return min(alike, key=lambda one: len(one.open))
        if ready and len(ready) == len(self._listed):
            raise ServerLostError("The other servers have loaded other files than those that this job began with.")
        await asyncio.shield(self._asking or asyncio.sleep(0))
        if self._why_none is not None:
            raise ServerLostError(self._why_none)
        await asyncio.sleep(_RETRY_SECONDS)
        return None

    def say_whether(self, *, awaits_input: bool) -> None:
        """Tells the peers whether our tasks still read their input, so that they know who starves them."""
        for server in self._servers.values():
            if server.info:
                server.tell(AwaitsInput() if awaits_input else EndOfInput())

    def hang_up(self) -> None:
        """Takes our requests out of their queues, and lets them go idle."""
        for server in self._servers.values():
            server.hang_up()
        self._servers = {}
        self._listed = []
        self._unreachable_since = None

    async def _ask_driver(self) -> None:
        link = self._lease().link
        self._asked_at = time.monotonic()
        answer = await asyncio.to_thread(link.ask, PeerQuery(self._executor), PeerList) if link else None
        if link is None or (answer is None and not self._listed):
            self._why_none = "Executors cannot reach the driver, so no other server can be found."
            return
        if answer:
            self._listed = answer.peers
            self._why_none = answer.why_none
        tried = [self._servers.get(peer) for peer in self._listed]
        if any(one and one.was_reached for one in tried) or not tried:
            self._unreachable_since = None
        elif not self._unreachable_since:
            self._unreachable_since = time.monotonic()
        elif time.monotonic() - self._unreachable_since > _UNREACHABLE_SECONDS:
            self._why_none = f"No other server can be reached, such as that on {self._listed[0].host}."
        for peer, one in zip(self._listed, tried, strict=True):
            if one is None or one.reading.done():
                self._servers[peer] = PeerServer(peer, link.secret, Join())
