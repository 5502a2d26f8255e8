"""Replies kept in memory, so that Spark's second evaluation of a UDF costs nothing."""

from __future__ import annotations

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from spark_llm.transport.messages import Reply, Request

MAX_BYTES = 128 << 20
_ENTRY_OVERHEAD = 250


class ReplyCache:
    """A least-recently-used cache that also merges equal requests in flight."""

    def __init__(self, send: Callable[[Request], Awaitable[Reply]], max_bytes: int = MAX_BYTES) -> None:
        self._send = send
        self._max_bytes = max_bytes
        self._bytes = 0
        self._replies: OrderedDict[bytes, Reply] = OrderedDict()
        self._followers: dict[bytes, list[asyncio.Future[Reply | None]]] = {}

    async def send(self, request: Request) -> Reply:
        if not request.reusable:
            return await self._send(request)
        key = hashlib.sha256(request.body).digest() + (request.path + request.sender.identity).encode()
        if reply := self._replies.get(key):
            self._replies.move_to_end(key)
            return reply
        while key in self._followers:
            turn: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
            self._followers[key].append(turn)
            # None: the request that this one waited for was cancelled, so a follower takes over.
            if reply := await turn:
                return reply
        self._followers[key] = []
        shared = None
        try:
            reply = await self._send(request)
            shared = Reply(reply.status, reply.body, True)
            if reply.status == 200:
                self._keep(key, shared)
            return reply
        finally:
            for turn in self._followers.pop(key):
                if not turn.done():
                    turn.set_result(shared)

    def clear(self) -> None:
        self._replies.clear()
        self._bytes = 0

    def _keep(self, key: bytes, reply: Reply) -> None:
        self._replies[key] = reply
        self._bytes += len(reply.body) + _ENTRY_OVERHEAD
        while self._bytes > self._max_bytes:
            _, oldest = self._replies.popitem(last=False)
            self._bytes -= len(oldest.body) + _ENTRY_OVERHEAD
