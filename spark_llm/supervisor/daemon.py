"""One process beside each server. It owns the engine, and all of the executor's tasks send through it.

Spark kills Python workers freely, so nothing that must last lives in one. And with one process in the
middle there is one limiter, one cache and one account of which requests were in flight at a crash.
"""

from __future__ import annotations

import asyncio
import gc
import os
import pickle
import secrets
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop

from spark_llm.errors import ServerLostError, SparkLLMError, call_ended
from spark_llm.host.executor import Executor
from spark_llm.host.run_folder import RunFolder
from spark_llm.host.spec import Lease
from spark_llm.stats import Counts
from spark_llm.supervisor import process_tree
from spark_llm.supervisor.keeper import Replica
from spark_llm.supervisor.protocol import (
    Failed,
    Hello,
    Inquire,
    Message,
    MessageStream,
    Ready,
    Replied,
    Report,
    Send,
    Status,
)
from spark_llm.transport.cache import ReplyCache
from spark_llm.transport.driver_link import Heartbeat, Instructions, LeaseQuery, ServerStatus
from spark_llm.transport.messages import Sender

_LAST_LOG_LINES = 200
# Requests of all tasks together. What does not fit waits in the workers, which hold it anyway.
MAX_REQUEST_BYTES = 64 << 20


class Supervisor:
    def __init__(self, lease: Lease, executor: Executor, folder: RunFolder, pulse: socket.socket) -> None:
        self._pulse = pulse
        self._request_bytes = 0
        self._has_room = asyncio.Event()
        self._instance = secrets.token_hex(6)
        self._executor = executor
        self._folder = folder
        self._counts = Counts()
        self._server = Replica(lease, executor, folder)
        self._cache = ReplyCache(self._server.dispatcher.send)
        self._leases: set[str] = set()
        self._ending = asyncio.Event()
        self._ended = asyncio.Event()
        self._is_stop = False
        self._ended_calls: list[str] = []
        self._senders: dict[MessageStream, Sender] = {}

    async def run(self) -> None:
        self._show_life()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._ending.set)
        Path(self._folder.control_socket).unlink(missing_ok=True)
        listener = await asyncio.start_unix_server(self._serve_task, self._folder.control_socket, backlog=1024)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        serving = asyncio.create_task(self._server.run())
        chores = [asyncio.create_task(chore) for chore in (self._watch_executor(), self._beat(), self._ending.wait())]
        await asyncio.wait([serving, *chores], return_when=asyncio.FIRST_COMPLETED)
        self._ending.set()
        listener.close()
        if self._is_stop:
            for lease in self._leases:
                self._executor.write_note(f"stopped-{lease}")
            self._tell_all(self._server.lease.stopped_error())
        elif serving.done():
            self._tell_all(ServerLostError(f"The supervisor failed: {serving.exception()!r}. Please report this."))
        for task in (serving, *chores):
            task.cancel()
        await asyncio.wait([serving])
        self._folder.remove()
        self._ended.set()
        if link := self._server.lease.link:
            with suppress(OSError):
                # The reaper ends last, and holds the connection until then.
                last = await asyncio.to_thread(link.tell_on_close, Heartbeat(self._status(_LAST_LOG_LINES)), 2)
                socket.send_fds(self._pulse, [b"."], [last.fileno()])
        await asyncio.sleep(0.05)  # for the last frames to leave

    def _tell_all(self, error: SparkLLMError) -> None:
        for stream in self._senders:
            stream.send(Failed.of(error))

    def _stop(self) -> None:
        self._is_stop = True
        self._ending.set()

    async def _serve_task(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = MessageStream(reader, writer)
        work: set[asyncio.Task[None]] = set()
        try:
            async for message in stream.receive():
                if isinstance(message, Report):
                    self._counts.add(message.counts, self._senders[stream].call, message.examples)
                    continue
                if isinstance(message, Hello):
                    self._senders[stream] = message.sender
                    self._server.tasks = len(self._senders)
                task = asyncio.create_task(self._answer(stream, message))
                work.add(task)
                task.add_done_callback(work.discard)
                if isinstance(message, Send):
                    self._request_bytes += (size := len(message.request.body))
                    task.add_done_callback(partial(self._release, size))
                    while self._request_bytes > MAX_REQUEST_BYTES and work and not stream.is_hung_up():
                        self._has_room.clear()
                        with suppress(asyncio.TimeoutError):
                            await asyncio.wait_for(self._has_room.wait(), 0.5)
        finally:
            # The task ended or was killed. Closing its requests takes them out of the server's queue.
            for task in work:
                task.cancel()
            self._senders.pop(stream, None)
            self._server.tasks = len(self._senders)
            await stream.close()

    def _release(self, size: int, task: asyncio.Task[None]) -> None:
        self._request_bytes -= size
        self._has_room.set()

    async def _answer(self, stream: MessageStream, message: Message) -> None:
        try:
            if isinstance(message, Send):
                request = message.request._replace(sender=self._senders[stream])
                stream.send(Replied(message.number, await self._cache.send(request)))
            elif isinstance(message, Hello):
                if message.sender.call in self._ended_calls:
                    raise call_ended()
                await self._admit(pickle.loads(message.pickled_lease))
                assert self._server.engine
                self._senders[stream] = message.sender._replace(
                    identity=message.sender.identity or self._server.info.loaded
                )
                stream.send(Ready(self._server.engine.launch.address, self._status()))
            elif isinstance(message, Inquire):
                if message.stop:
                    self._stop()
                    await self._ended.wait()
                await self._server.sample_metrics()
                stream.send(Status(self._status(message.log_lines)))
        except SparkLLMError as error:
            # On any other end the connection just closes, and the task starts a new supervisor.
            if self._is_stop or not self._ending.is_set():
                stream.send(Failed.of(error))
        except Exception as error:
            stream.send(Failed.of(ServerLostError(f"The supervisor failed: {error!r}. Please report this.")))

    async def _admit(self, lease: Lease) -> None:
        if lease.id not in self._leases:
            answer = await self._ask_driver(LeaseQuery(), lease=lease)
            if answer and answer.stop:
                raise lease.stopped_error()
            self._leases.add(lease.id)
            self._server.lease = lease
            await self._server.reload_if_changed()
            self._server.try_again()  # a new start() gives a server that failed for good another chance
        await self._server.ready()

    def _show_life(self) -> None:
        with suppress(OSError):
            self._pulse.send(b".")
        asyncio.get_running_loop().call_later(1, self._show_life)

    async def _watch_executor(self) -> None:
        reaper = os.getppid()
        while self._executor.is_alive() and os.getppid() == reaper and self._folder.is_ours():
            if self._server.state == "idle":
                self._cache.clear()
            await asyncio.sleep(0.5)

    async def _beat(self) -> None:
        """The driver holds each answer back until it has news, so `stop()` arrives at once."""
        asked = Instructions()
        touched_at = time.monotonic()
        while True:
            lease = self._server.lease
            answer = await self._ask_driver(Heartbeat(self._status(asked.log_lines), asked.round), timeout=30)
            if answer is None:
                await asyncio.sleep(5)
            elif answer.stop and lease is self._server.lease:
                self._stop()
                await self._ended.wait()
            else:
                self._ended_calls = answer.ended_calls
                for stream, sender in self._senders.items():
                    if sender.call in self._ended_calls:
                        stream.send(Failed.of(call_ended()))
                if answer.round != asked.round:
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._server.sample_metrics(), 1)
                asked = answer
            if time.monotonic() - touched_at > 3600:
                # Cleaners of /tmp go by age.
                touched_at = time.monotonic()
                for path in self._folder.path.iterdir():
                    with suppress(OSError):
                        os.utime(path)

    async def _ask_driver(
        self, message: Heartbeat | LeaseQuery, timeout: float = 5, lease: Lease | None = None
    ) -> Instructions | None:
        link = (lease or self._server.lease).link
        return await asyncio.to_thread(link.ask, message, Instructions, timeout) if link else None

    def _status(self, log_lines: int = 0) -> ServerStatus:
        server, ours = self._server, self._counts
        counts = Counts({**ours.total, **server.counts}, ours.by_call, ours.examples)
        place = self._instance, self._executor.id, self._executor.host
        status = ServerStatus(
            *place, server.state, server.info, counts, server.gpus, server.tasks, server.log.tail(log_lines)
        )
        if engine := server.engine:
            status.progress, status.pid, status.capacity = engine.progress, engine.pid, engine.launch.capacity
            status.url, status.socket = engine.launch.public_url, engine.launch.address.socket
            is_public = any(server.lease.spec.engine_args.get(name) is not None for name in ("host", "port"))
            status.api_key = server.own_key if is_public and engine.launch.address.api_key == server.own_key else None
        return status


def supervise(lease: Lease, executor: Executor, folder: RunFolder, pulse: socket.socket) -> None:
    process_tree.adopt_orphans()
    # Thousands of requests are alive at any moment, and the collector's defaults would spend a fifth of the
    # time walking them.
    gc.freeze()
    gc.set_threshold(100_000, 10, 100)
    loop = uvloop.new_event_loop()
    # A thread for each kind of blocking call, so that a frozen server cannot starve the heartbeat.
    loop.set_default_executor(ThreadPoolExecutor(32))

    async def main() -> None:
        await Supervisor(lease, executor, folder, pulse).run()

    loop.run_until_complete(main())
