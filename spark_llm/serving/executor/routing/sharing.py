"""How supervisors agree to share work. One whose requests wait asks for room, and one with free room offers it.

The first is the other's guest, and the second is the first's helper.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from spark_llm.serving.executor.engine.keeper import EngineKeeper
from spark_llm.serving.executor.routing.backlog import Helper
from spark_llm.serving.executor.routing.forwarding import PeerServer
from spark_llm.serving.executor.supervisor.protocol import MessageStream, NeedsRoom, Room
from spark_llm.transport.driver_link import HelperList, HelperQuery, Peer
from spark_llm.transport.limiter import Limiter
from spark_llm.transport.messages import ServerInfo

# The tasks of a stage do not start at the same instant, and a small job is over before it could be shared.
_SECONDS_BEFORE_ASKING = 0.5
_SECONDS_BEFORE_WAKING = 10.0
_SECONDS_BEFORE_LETTING_GO = 0.5
_SECONDS_WITHOUT_A_DRIVER = 10.0


def _model_of(info: ServerInfo) -> str:
    """Returns a name that is equal for two servers that take the same requests and give the same answers."""
    return f"{info.loaded} {info.version}"


class Helpers:
    """A guest's side: its connections to the few servers that the driver has named for it."""

    def __init__(self, executor: str, keeper: EngineKeeper, own: Limiter, on_room: Callable[[], None]) -> None:
        self.backlog_seconds = 0.0
        """For how long in all there have been more requests than the own server had room for."""
        self._executor = executor
        self._keeper = keeper
        self._own = own
        self._on_room = on_room
        self._listed: list[Peer] = []
        self._servers: dict[Peer, PeerServer] = {}
        self._offering: list[PeerServer] = []
        self._asking: asyncio.Task[None] | None = None
        self._ask_again_at = self._last_waited_at = 0.0
        self._waiting_since: float | None = None

    @property
    def places(self) -> int:
        """The requests that all of them together would have in flight."""
        return sum(server.places for server in self._offering)

    def rooms(self) -> dict[Helper, int]:
        # A helper that has yet to see these rows does not know how few of them fit its KV cache.
        return {one: min(one.places, 2 * self._own.places + one.answered) - len(one.open) for one in self._offering}

    def update(self, *, has_backlog: bool) -> None:
        """Tells the helpers whether room is needed, and connects to them if it is."""
        now = time.monotonic()
        lease = self._keeper.lease
        if has_backlog:
            if self._waiting_since:
                self.backlog_seconds += now - self._last_waited_at
            else:
                self._waiting_since = now
            self._last_waited_at = now
        elif now - self._last_waited_at > _SECONDS_BEFORE_LETTING_GO:
            self._waiting_since = None
        waited = self._last_waited_at - self._waiting_since if self._waiting_since else 0
        is_needed = waited >= _SECONDS_BEFORE_ASKING and lease.shares_work
        may_wake = waited >= _SECONDS_BEFORE_WAKING and not lease.is_on_demand
        if is_needed and lease.link:
            if now >= self._ask_again_at and (self._asking is None or self._asking.done()):
                self._asking = asyncio.create_task(self._ask_driver())
            for peer in self._listed:
                if peer not in self._servers:
                    self._servers[peer] = PeerServer(peer, lease.link.secret, on_change=self._note_offers)
        for peer, server in list(self._servers.items()):
            is_listed = peer in self._listed
            server.ask_for_room(NeedsRoom(is_needed and is_listed, may_wake, _model_of(self._keeper.info)))
            if not is_listed and not server.open:
                self._servers.pop(peer).hang_up()

    def hang_up(self) -> None:
        servers, self._servers = self._servers, {}
        self._waiting_since = None
        for server in servers.values():
            server.hang_up()

    def _note_offers(self) -> None:
        self._offering = [server for server in self._servers.values() if server.places]
        self._on_room()

    async def _ask_driver(self) -> None:
        link = self._keeper.lease.link
        assert link
        answer = await asyncio.to_thread(link.ask, HelperQuery(self._executor), HelperList)
        self._ask_again_at = time.monotonic() + (answer.seconds_valid if answer else _SECONDS_WITHOUT_A_DRIVER)
        if answer:
            self._listed = answer.peers
            # Those that were lost are tried again.
            self._servers = {peer: server for peer, server in self._servers.items() if not server.reading.done()}


class Guests:
    """A helper's side: it divides the room that its own executor's tasks leave between those who ask."""

    def __init__(self, keeper: EngineKeeper) -> None:
        self.open = 0
        """Their requests that have not been answered."""
        self._keeper = keeper
        self._needs: dict[MessageStream, NeedsRoom] = {}
        self._offered: dict[MessageStream, int] = {}

    def __contains__(self, stream: MessageStream) -> bool:
        return stream in self._needs

    @property
    def are_asking(self) -> bool:
        return any(need.is_needed for need in self._needs.values())

    def note(self, stream: MessageStream, need: NeedsRoom) -> None:
        self._needs[stream] = need
        if need.is_needed and need.may_wake:
            self._keeper.wake()

    def remove(self, stream: MessageStream) -> None:
        self._needs.pop(stream, None)
        self._offered.pop(stream, None)

    def offer(self, places: int) -> None:
        model = _model_of(self._keeper.info)
        asking = [stream for stream, need in self._needs.items() if need.is_needed and need.model == model]
        shares = {stream: (places + at) // len(asking) for at, stream in enumerate(asking)}
        for stream in self._needs:
            share = shares.get(stream, 0)
            if share != self._offered.get(stream, 0):
                self._offered[stream] = share
                stream.send(Room(share))
