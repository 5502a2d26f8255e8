"""Connections between supervisors. Each side proves that it has the lease's key before anything else is read."""

from __future__ import annotations

import asyncio
import hmac
import secrets
import socket
from collections.abc import Awaitable, Callable

from spark_llm.serving.executor.supervisor.protocol import MessageStream
from spark_llm.transport.driver_link import Peer

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_HANDSHAKE_SECONDS = 10
_NO_HANDSHAKE = (OSError, asyncio.IncompleteReadError, asyncio.TimeoutError)


async def listen(
    host: str, key: Callable[[], bytes], serve: Callable[[MessageStream], Awaitable[None]]
) -> tuple[asyncio.Server, Peer]:
    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if stream := await _proven(reader, writer, key(), b"server", b"client"):
            await serve(stream)

    server = await asyncio.start_server(accept, host, 0, backlog=1024)
    return server, Peer(host, server.sockets[0].getsockname()[1])


async def connect(peer: Peer, key: bytes) -> MessageStream | None:
    try:
        reader, writer = await asyncio.wait_for(asyncio.open_connection(peer.host, peer.port), _HANDSHAKE_SECONDS)
    except _NO_HANDSHAKE:
        return None
    return await _proven(reader, writer, key, b"client", b"server")


async def _proven(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: bytes, side: bytes, other_side: bytes
) -> MessageStream | None:
    """Does the handshake. Returns the stream, or closes it and returns None if the other side proves no key."""

    async def exchange() -> bool:
        ours = secrets.token_bytes(_NONCE_BYTES)
        writer.write(ours)
        theirs = await reader.readexactly(_NONCE_BYTES)
        writer.write(hmac.digest(key, b"peer " + side + theirs + ours, "sha256"))
        wanted = hmac.digest(key, b"peer " + other_side + ours + theirs, "sha256")
        return hmac.compare_digest(await reader.readexactly(_PROOF_BYTES), wanted)

    try:
        if await asyncio.wait_for(exchange(), _HANDSHAKE_SECONDS):
            _notice_silence(writer.get_extra_info("socket"))
            return MessageStream(reader, writer, is_remote=True)
    except _NO_HANDSHAKE:
        pass
    writer.close()
    return None


def _notice_silence(connection: socket.socket) -> None:
    """Turns keep-alive probes on.

    A host that loses power closes nothing. Its connections then end within a minute, busy or not.
    """
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
