"""The requests that wait on an executor. Each goes to the first server that has room: its own, or else a helper's."""

from __future__ import annotations

import asyncio
import os
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Protocol

from spark_llm.transport.messages import Failure, Reply, Request
from spark_llm.transport.retries import Dispatcher

# Requests that agree in this many bytes, beyond those that all have in common, form a run.
_BEGINNING_BYTES = 256
# A run follows its first request past a server's room by this many. Then its beginning is worth computing twice.
_MOST_OVERBOOKED = 32
_RUNS_KEPT = 4096


class Helper(Protocol):
    """Another executor's server."""

    answered: int
    """The requests of ours that it has answered with success."""

    async def send(self, request: Request) -> Reply | None:
        """Returns None if the server is lost."""


Server = Helper | None
"""None is the executor's own."""


class Backlog:
    def __init__(self, own: Dispatcher, helpers: Callable[[], Mapping[Helper, int]], counts: Counter[str]) -> None:
        """Begins empty.

        `helpers` gives the servers that are offering room, each with the requests that it would take now.
        """
        self._own = own
        self._helpers = helpers
        self._counts = counts
        self._waiting: deque[tuple[Request, asyncio.Future[Server]]] = deque()
        self._has_been_used = False
        self._reserved: Counter[Server] = Counter()
        """Places that are taken, though the server does not have the request."""
        self._common_start: bytes | None = None
        self._runs: OrderedDict[int, Server] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def own_room(self) -> int:
        return self._own.limiter.room - self._reserved[None]

    @property
    def unused_while_sharing(self) -> int:
        """The places that stay free while work is shared, which are most of the engine's queue.

        What waits there cannot move, and on a slow card it would be the job's tail.
        """
        return self._own.limiter.places // 4

    def was_needed(self) -> bool:
        """Returns whether any request has found the own server full since the last call, or still waits."""
        was_used = self._has_been_used
        self._has_been_used = False
        return was_used or bool(self._waiting)

    async def send(self, request: Request) -> Reply:
        """Returns a request's final reply.

        A request goes to one helper at most, so one that crashes servers cannot reach them all.
        """
        try:
            is_full = self._waiting or self.own_room <= 0
            if is_full and not request.sender.wants_no_help and not self._own.is_poison(request):
                helper = await self._wait_for_a_server(request)
                if helper and not self._own.is_poison(request):
                    return await self._send_to_helper(helper, request)
            return await self._own.send(request)
        finally:
            self.assign()

    def assign(self) -> None:
        """Gives waiting requests to the servers that have room, in the order of their arrival."""
        if not self._waiting:
            return
        rooms: dict[Server, int] = {None: self.own_room}
        for helper, room in self._helpers().items():
            rooms[helper] = room - self._reserved[helper]
        if len(rooms) > 1:
            rooms[None] -= self.unused_while_sharing
        while self._waiting:
            server = None if rooms[None] > 0 else max(rooms, key=rooms.__getitem__)
            if rooms[server] <= 0:
                return
            request, turn = self._waiting.popleft()
            if turn.cancelled():
                continue
            if len(rooms) > 1:
                server = self._server_of_run(request.body, server, rooms)
            rooms[server] -= 1
            self._reserved[server] += 1
            turn.set_result(server)

    def forget_runs(self) -> None:
        self._common_start = None
        self._runs.clear()

    async def _wait_for_a_server(self, request: Request) -> Server:
        turn: asyncio.Future[Server] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, turn))
        self._has_been_used = True
        if len(self._waiting) == 1:
            self.assign()
        try:
            return await turn
        finally:
            if not turn.cancelled():
                self._release(turn.result())

    def _release(self, server: Server) -> None:
        self._reserved[server] -= 1
        if not self._reserved[server]:
            del self._reserved[server]

    async def _send_to_helper(self, helper: Helper, request: Request) -> Reply:
        """Sends a request to a helper. A failure may be the helper's own, so our server then has the last word."""
        reply = await helper.send(request)
        # On a bad card, every row seems to crash the server.
        is_poison = reply and reply.status == Failure.POISON_ROW and helper.answered
        if is_poison:
            self._own.note_poison(request)
        if reply and (is_poison or reply.status in (200, Failure.UNREADABLE)):
            self._counts["forwarded"] += 1
            return reply
        # Else a helper that refuses at once would always have room, and draw the rows away from those that work.
        self._reserved[helper] += 1
        try:
            return await self._own.send(request)
        finally:
            self._release(helper)

    def _server_of_run(self, body: bytes, otherwise: Server, rooms: Mapping[Server, int]) -> Server:
        """Returns the server whose prefix cache has this request's beginning, if that can take it."""
        common = body if self._common_start is None else self._common_start
        if not body.startswith(common):
            common = os.path.commonprefix([common, body]) or b""  # noqa: RUF071 - these are no paths
        self._common_start = common
        end = len(common) + _BEGINNING_BYTES
        if len(body) <= end:
            return otherwise
        run = hash(body[end - _BEGINNING_BYTES : end])
        server = self._runs.pop(run, otherwise)
        if rooms.get(server, -_MOST_OVERBOOKED) <= -_MOST_OVERBOOKED:
            server = otherwise
        self._runs[run] = server
        if len(self._runs) > _RUNS_KEPT:
            self._runs.popitem(last=False)
        return server
