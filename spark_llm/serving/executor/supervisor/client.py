"""A task's transport to its executor's supervisor."""

from __future__ import annotations

import asyncio
import itertools
import pickle
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress

from spark_llm.errors import ServerLostError, SparkLLMError
from spark_llm.serving.executor.host.executor import Executor
from spark_llm.serving.executor.host.run_folder import RunFolder
from spark_llm.serving.executor.supervisor.protocol import (
    AwaitsInput,
    EndOfInput,
    Hello,
    Inquire,
    MessageStream,
    Ready,
    Replied,
    Report,
    Room,
    Send,
    Status,
    framed,
)
from spark_llm.serving.executor.supervisor.spawn import connect, connect_or_start
from spark_llm.serving.spec import Lease
from spark_llm.transport.driver_link import ServerStatus
from spark_llm.transport.messages import Reply, Request, Sender

_TAKEOVERS = 3


@asynccontextmanager
async def ensure(
    lease: Lease, executor: Executor, sender: Sender | None = None, *, needs_own: bool = False
) -> AsyncIterator[SupervisorClient]:
    """Yields a client once a server is ready, and starts what is not running."""
    sender = sender or Sender()
    stream, ready = await _greet(lease, executor, sender, needs_own)
    client = SupervisorClient(lease, executor, sender, stream, ready)
    try:
        yield client
    finally:
        await client.close()


async def inquire(lease: Lease, executor: Executor, question: Inquire) -> ServerStatus | None:
    """Returns the supervisor's status, or None if none is running."""
    if (stream := await connect(RunFolder.of(executor, lease.spec))) is None:
        return None
    stream.send(question)
    async with aclosing(stream.receive()) as messages:
        answer = await anext(messages, None)
    await stream.close()
    return answer.status if isinstance(answer, Status) else None


@contextmanager
def awaiting_input(lease: Lease, executor: Executor) -> Iterator[None]:
    """Tells a running supervisor that a task starves its server. It starts nothing, since no row may ever come."""
    with socket.socket(socket.AF_UNIX) as connection:
        with suppress(OSError, SparkLLMError):
            connection.connect(RunFolder.of(executor, lease.spec).control_socket)
            connection.sendall(framed([AwaitsInput()]))
        yield


class SupervisorClient:
    """If the supervisor dies, a new one is started and gets the unanswered requests."""

    def __init__(self, lease: Lease, executor: Executor, sender: Sender, stream: MessageStream, ready: Ready) -> None:
        self.address = ready.address
        self.status = ready.status
        self.info = ready.info
        self.room_elsewhere = 0
        self._lease = lease
        self._executor = executor
        self._sender = sender._replace(identity=sender.identity or self.info.loaded)
        self._stream = stream
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Request, asyncio.Future[Reply]]] = {}
        self._error: Exception | None = None
        self._reading = asyncio.create_task(self._read())

    async def send(self, request: Request) -> Reply:
        if self._error:
            raise self._error
        number = next(self._numbers)
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._open[number] = request, reply
        self._stream.send(Send(number, request))
        return await reply

    def report(self, counts: dict[str, int], examples: dict[str, str]) -> None:
        self._stream.send(Report(counts, examples))

    def end_of_input(self) -> None:
        self._stream.send(EndOfInput())

    async def close(self) -> None:
        self._reading.cancel()
        await self._stream.close()

    async def _read(self) -> None:
        takeovers = 0
        try:
            while takeovers < _TAKEOVERS:
                takeovers += 1
                async for message in self._stream.receive():
                    if isinstance(message, Room):
                        self.room_elsewhere = message.places
                        continue
                    assert isinstance(message, Replied)
                    takeovers = 0
                    _, reply = self._open.pop(message.number)
                    if not reply.done():
                        reply.set_result(message.reply)
                await self._stream.close()
                self._stream = (await _greet(self._lease, self._executor, self._sender, False))[0]
                for number, (request, _) in self._open.items():
                    self._stream.send(Send(number, request))
            raise _supervisor_lost(self._executor)
        except Exception as error:
            self._error = error
            for _, reply in self._open.values():
                if not reply.done():
                    reply.set_exception(error)


async def _greet(lease: Lease, executor: Executor, sender: Sender, needs_own: bool) -> tuple[MessageStream, Ready]:
    for _ in range(_TAKEOVERS):
        stream = await connect_or_start(lease, executor)
        answer = None
        try:
            stream.send(Hello(pickle.dumps(lease), sender, needs_own))
            async with aclosing(stream.receive()) as messages:
                answer = await anext(messages, None)
                if isinstance(answer, Ready):
                    return stream, answer
        finally:
            if answer is None:
                await stream.close()
    raise _supervisor_lost(executor)


def _supervisor_lost(executor: Executor) -> ServerLostError:
    return ServerLostError(
        f"The server's supervisor on executor {executor.id} ({executor.host}) keeps being killed. "
        "If the host is short of memory, raise spark.executor.memoryOverhead."
    )
