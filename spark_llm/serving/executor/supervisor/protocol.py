"""The messages to and from a supervisor. Those that are close in time travel as one block."""

from __future__ import annotations

import asyncio
import select
import struct
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import msgspec

from spark_llm.errors import ERRORS_BY_NAME, SparkLLMError
from spark_llm.transport.driver_link import ServerStatus
from spark_llm.transport.messages import Address, Reply, Request, Sender, ServerInfo


class _Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Hello(_Message):
    """From a task, on the private socket alone. Gets Ready once a server is."""

    pickled_lease: bytes
    sender: Sender
    needs_own: bool = False
    """Whether another executor's server will not do."""


class Ready(_Message):
    address: Address | None
    """None where the server is another executor's."""
    info: ServerInfo
    status: ServerStatus


class Join(_Message):
    """From a peer that passes its tasks' requests on. Gets Joined once the server is ready."""


class Joined(_Message):
    info: ServerInfo


class NeedsRoom(_Message):
    """From a peer whose own server works, whenever its need changes. Gets Room, whenever that changes."""

    is_needed: bool
    may_wake: bool
    """Whether an idle server should start for it."""
    model: str


class Room(_Message):
    """To a guest, the requests that it may have open here. To a task or a joined peer, those that helpers take."""

    places: int


class Follow(_Message):
    """From a follower to its head. It stays a member for as long as the connection lasts."""

    rank: int
    who: str


class Launch(_Message):
    master_port: int
    identity: str


class Serving(_Message):
    info: ServerInfo


class End(_Message):
    """Gets Ended."""


class Ended(_Message):
    """A follower's engine is gone: as it was told, or else for this reason."""

    reason: str | None
    log: str


class Send(_Message):
    """Gets Replied, with the same number."""

    number: int
    request: Request


class Replied(_Message):
    number: int
    reply: Reply


class Withdraw(_Message):
    """From a peer that no longer wants the reply of this number."""

    number: int


class Report(_Message):
    counts: dict[str, int]
    examples: dict[str, str]


class AwaitsInput(_Message):
    """From a task that has yet to get its first row, or a peer whose tasks still read theirs."""


class EndOfInput(_Message):
    pass


class Inquire(_Message):
    """Gets a Status. With `stop`, the server ends first."""

    stop: bool
    log_lines: int


class Status(_Message):
    status: ServerStatus


class Failed(_Message):
    """Can come in place of any answer."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: SparkLLMError) -> Failed:
        return cls(next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in ERRORS_BY_NAME), str(error))


_OfGroups = Follow | Launch | Serving | End | Ended
_OfPeers = Send | Replied | Withdraw | Failed | Join | Joined | NeedsRoom | Room | AwaitsInput | EndOfInput | _OfGroups
Message = _OfPeers | Hello | Ready | Report | Inquire | Status
_LENGTH = struct.Struct("!I")
# Waking the other process costs more than a request does. The server never waits: more is queued for it.
_GATHER_SECONDS = 0.01
_BLOCK_BYTES = 1 << 20
_encode = msgspec.msgpack.Encoder().encode


def framed(block: Sequence[Message | msgspec.Raw]) -> bytes:
    encoded = _encode(block)
    return _LENGTH.pack(len(encoded)) + encoded


class MessageStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_remote: bool = False) -> None:
        """Wraps a connection. A remote stream cannot decode Hello, so nothing that crosses the network is unpickled."""
        self.is_remote = is_remote
        block: Any = list[_OfPeers] if is_remote else list[Message]
        self._decode: Callable[[bytes], list[Message]] = msgspec.msgpack.Decoder(block).decode
        self._reader = reader
        self._writer = writer
        self._incoming: deque[Message] = deque()
        self._outgoing: list[msgspec.Raw] = []
        self._outgoing_bytes = 0

    def send(self, message: Message) -> None:
        if not self._outgoing:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._flush)
        encoded = msgspec.Raw(_encode(message))
        self._outgoing.append(encoded)
        self._outgoing_bytes += len(encoded)
        if self._outgoing_bytes > _BLOCK_BYTES:
            self._flush()

    def is_hung_up(self) -> bool:
        """Returns whether the other side has gone, which `receive` learns only after all that it had sent."""
        if self._writer.is_closing():
            return True
        poll = select.poll()
        poll.register(self._writer.get_extra_info("socket").fileno(), select.POLLHUP | select.POLLRDHUP)
        return bool(poll.poll(0))

    async def receive(self) -> AsyncGenerator[Message, None]:
        """Ends when the other side goes, and raises the error that it sends."""
        while True:
            while not self._incoming:
                try:
                    (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                    self._incoming.extend(self._decode(await self._reader.readexactly(length)))
                except (asyncio.IncompleteReadError, OSError, msgspec.DecodeError):
                    return
            message = self._incoming.popleft()
            if isinstance(message, Failed):
                raise ERRORS_BY_NAME[message.kind](message.message)
            yield message

    async def close(self) -> None:
        self._flush()
        self._writer.close()
        try:
            await asyncio.wait_for(self._writer.wait_closed(), 5)
        except (OSError, asyncio.TimeoutError):
            self._writer.transport.abort()

    def _flush(self) -> None:
        if self._outgoing and not self._writer.is_closing():
            self._writer.write(framed(self._outgoing))
        self._outgoing = []
        self._outgoing_bytes = 0
