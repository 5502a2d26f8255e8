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
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import uvloop

from spark_llm.errors import ServerLostError, ServerStartError, SparkLLMError, call_ended
from spark_llm.serving.executor.engine import process_tree
from spark_llm.serving.executor.engine.engine_log import UNSHIPPED_BYTES
from spark_llm.serving.executor.engine.group import Follower
from spark_llm.serving.executor.engine.keeper import EngineKeeper, Traffic
from spark_llm.serving.executor.engine.launcher import Launcher
from spark_llm.serving.executor.host.executor import Executor
from spark_llm.serving.executor.host.run_folder import RunFolder
from spark_llm.serving.executor.routing.router import Router
from spark_llm.serving.executor.supervisor import peer_links
from spark_llm.serving.executor.supervisor.protocol import (
    AwaitsInput,
    EndOfInput,
    Failed,
    Follow,
    Hello,
    Inquire,
    Join,
    Joined,
    Message,
    MessageStream,
    NeedsRoom,
    Ready,
    Replied,
    Report,
    Room,
    Send,
    Status,
    Withdraw,
)
from spark_llm.serving.spec import Lease
from spark_llm.stats import Counts
from spark_llm.transport.driver_link import MAX_LINE, Heartbeat, Instructions, LeaseQuery, Peer, Role, ServerStatus
from spark_llm.transport.messages import Request, Sender

_LAST_LOG_LINES = 200
_SECONDS_BETWEEN_OFFERS = 0.05
_SECONDS_TO_GET_A_ROLE = 30
_LOG_BYTES_A_BEAT = MAX_LINE // 2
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
        self._server_counts: Counter[str] = Counter()
        """Retries, restarts and the server's load, which belong to no one call."""
        self._launcher = Launcher(lease, executor, folder)
        self._launcher.log.is_shipped = lease.ships_logs
        self._keeper = EngineKeeper(self._launcher, self._server_counts, self._traffic)
        self._router = Router(self._keeper, executor.id, self._server_counts)
        self._leases: set[str] = set()
        self._ending = asyncio.Event()
        self._ended = asyncio.Event()
        self._is_stop = False
        self._is_stopped_by_job = False
        """That job then takes the rest of the log to the driver."""
        self._told = Instructions()
        self._senders: dict[MessageStream, Sender] = {}
        self._reading: set[MessageStream] = set()
        """The tasks that have yet to reach the end of their input."""
        self._joined: set[MessageStream] = set()
        self._told_room: dict[MessageStream, int] = {}
        """For each task and joined peer that may send, what it knows of the room on other servers."""
        self._role: Role | None = None
        self._follower: Follower | None = None
        self._following: asyncio.Task[None] | None = None
        self._peer_listener: tuple[asyncio.Server, Peer] | None = None

    @property
    def _lease(self) -> Lease:
        return self._launcher.lease

    async def run(self) -> None:
        self._show_life()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._ending.set)
        Path(self._folder.control_socket).unlink(missing_ok=True)
        listener = await asyncio.start_unix_server(
            lambda *ends: self._serve(MessageStream(*ends)), self._folder.control_socket, backlog=1024
        )
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        serving = asyncio.create_task(self._keeper.run())
        endless = self._watch_executor(), self._beat(), self._share_work(), self._ending.wait()
        chores = list(map(asyncio.create_task, endless))
        await asyncio.wait([serving, *chores], return_when=asyncio.FIRST_COMPLETED)
        self._ending.set()
        listener.close()
        if self._is_stop:
            for lease in {*self._leases, self._lease.id}:
                self._executor.write_note(f"stopped-{lease}")
            self._tell_all(self._lease.stopped_error())
        elif serving.done():
            self._tell_all(ServerLostError(f"The supervisor failed: {serving.exception()!r}. Please report this."))
        for task in filter(None, (self._following, serving, *chores)):
            task.cancel()
        await asyncio.wait([*filter(None, (self._following, serving))])
        self._folder.remove()
        self._ended.set()
        if link := self._lease.link:
            with suppress(OSError):
                # The reaper ends last, and holds the connection until then.
                status = self._status(_LAST_LOG_LINES, 0 if self._is_stopped_by_job else _LOG_BYTES_A_BEAT)
                last = await asyncio.to_thread(link.tell_on_close, Heartbeat(status), 2)
                socket.send_fds(self._pulse, [b"."], [last.fileno()])
        await asyncio.sleep(0.05)  # for the last frames to leave

    def _tell_all(self, error: SparkLLMError) -> None:
        for stream in self._senders:
            stream.send(Failed.of(error))

    def _stop(self) -> None:
        self._is_stop = True
        self._ending.set()

    def _traffic(self) -> Traffic:
        dispatcher = self._router.own.dispatcher
        tasks = len(self._senders) + len(self._joined)
        in_flight = dispatcher.limiter.in_flight
        return Traffic(tasks, bool(self._reading), in_flight, dispatcher.answered, dispatcher.poison_rows)

    async def _serve(self, stream: MessageStream) -> None:
        """Serves one connection: a task of this executor, or another executor's supervisor."""
        work: set[asyncio.Task[None]] = set()
        sending: dict[int, tuple[asyncio.Task[None], int]] = {}
        loop = asyncio.get_running_loop()

        async def reply(number: int, request: Request) -> None:
            try:
                if not stream.is_remote:
                    request.sender = self._senders[stream]
                    stream.send(Replied(number, await self._router.send(request)))
                elif stream in self._router.guests:
                    stream.send(Replied(number, await self._router.send_for_a_guest(request)))
                else:
                    stream.send(Replied(number, await self._router.cache.send(request)))
            except Exception as error:
                self._tell_failure(stream, error)
            if sending.pop(number, None):
                self._release(len(request.body))

        try:
            async for message in stream.receive():
                if isinstance(message, Send):
                    size = len(message.request.body)
                    self._request_bytes += size
                    sending[message.number] = loop.create_task(reply(message.number, message.request)), size
                    while self._request_bytes > MAX_REQUEST_BYTES and sending and not stream.is_hung_up():
                        self._has_room.clear()
                        with suppress(asyncio.TimeoutError):
                            await asyncio.wait_for(self._has_room.wait(), 0.5)
                elif isinstance(message, Withdraw):
                    if withdrawn := sending.pop(message.number, None):
                        task, size = withdrawn
                        task.cancel()
                        self._release(size)
                elif isinstance(message, NeedsRoom):
                    self._router.guests.note(stream, message)
                elif isinstance(message, Report):
                    self._counts.add(message.counts, self._senders[stream].call, message.examples)
                elif isinstance(message, AwaitsInput):
                    self._reading.add(stream)
                elif isinstance(message, EndOfInput):
                    self._reading.discard(stream)
                elif isinstance(message, Follow):
                    self._keeper.try_again(as_new=False)  # it may be the replacement of the one at fault
                    await self._keeper.followers.serve(stream, message)
                    break
                else:
                    if isinstance(message, Hello):
                        self._senders[stream] = message.sender
                        if message.sender.call:
                            self._reading.add(stream)
                    task = loop.create_task(self._answer(stream, message))
                    work.add(task)
                    task.add_done_callback(work.discard)
        finally:
            # The task ended or was killed. Closing its requests takes them out of the server's queue.
            for task in work:
                task.cancel()
            for task, size in sending.values():
                task.cancel()
                self._release(size)
            sending.clear()
            self._senders.pop(stream, None)
            self._reading.discard(stream)
            self._joined.discard(stream)
            self._told_room.pop(stream, None)
            self._router.guests.remove(stream)
            if not self._senders:
                self._router.peers.hang_up()
                if not self._joined:
                    self._router.leave_helpers()
            await stream.close()

    def _release(self, size: int) -> None:
        self._request_bytes -= size
        self._has_room.set()

    async def _answer(self, stream: MessageStream, message: Message) -> None:
        try:
            if isinstance(message, Hello):
                stream.send(await self._greeted(stream, message))
                self._told_room[stream] = 0
            elif isinstance(message, Join):
                self._joined.add(stream)
                await self._router.own.ready()
                stream.send(Joined(self._keeper.info))
                self._told_room[stream] = 0
            elif isinstance(message, Inquire):
                if message.stop:
                    self._is_stopped_by_job = True
                    self._stop()
                    await self._ended.wait()
                await self._keeper.sample_metrics()
                stream.send(Status(self._status(message.log_lines, UNSHIPPED_BYTES)))
        except Exception as error:
            self._tell_failure(stream, error)

    def _tell_failure(self, stream: MessageStream, error: Exception) -> None:
        if not isinstance(error, SparkLLMError):
            stream.send(Failed.of(ServerLostError(f"The supervisor failed: {error!r}. Please report this.")))
        # On any other end the connection just closes, and the task starts a new supervisor.
        elif self._is_stop or not self._ending.is_set():
            stream.send(Failed.of(error))

    async def _greeted(self, stream: MessageStream, hello: Hello) -> Ready:
        if hello.sender.call in self._told.ended_calls:
            raise call_ended()
        await self._admit(pickle.loads(hello.pickled_lease))
        if hello.needs_own:
            await self._own_part_is_ready()
        address, info = await self._router.ready(hello.sender.identity)
        self._senders[stream] = hello.sender._replace(identity=hello.sender.identity or info.loaded)
        return Ready(address, info, self._status())

    async def _own_part_is_ready(self) -> None:
        """Waits until this executor's own engine is ready.

        A follower need not time out, since its head's failure ends the barrier.
        """
        deadline = time.monotonic() + _SECONDS_TO_GET_A_ROLE
        while not self._router.has_own_server:
            if self._follower and self._follower.state == "ready":
                return
            if not self._role and time.monotonic() > deadline:
                raise ServerStartError(
                    f"No group has a place for {self._launcher.who}, since the executors changed during the start. "
                    "Call stop(), and then start() again."
                )
            await asyncio.sleep(0.05)
        await self._router.own_is_ready()

    async def _admit(self, lease: Lease) -> None:
        if lease.id not in self._leases:
            answer = await self._ask_driver(LeaseQuery(), lease=lease)
            if answer and answer.stop:
                raise lease.stopped_error()
            self._leases.add(lease.id)
            self._launcher.lease = lease
            self._launcher.log.is_shipped |= lease.ships_logs
            await self._keeper.reload_if_changed()
            self._keeper.try_again(as_new=True)  # a new start() gives a server that failed for good another chance

    def _show_life(self) -> None:
        with suppress(OSError):
            self._pulse.send(b".")
        asyncio.get_running_loop().call_later(1, self._show_life)

    async def _watch_executor(self) -> None:
        reaper = os.getppid()
        touched_at = time.monotonic()
        while self._executor.is_alive() and os.getppid() == reaper and self._folder.is_ours():
            if self._keeper.state == "idle":
                self._router.cache.clear()
            self._router.peers.say_whether(awaits_input=bool(self._reading & self._senders.keys()))
            if time.monotonic() - touched_at > 3600:
                touched_at = time.monotonic()
                self._folder.touch()
            await asyncio.sleep(0.5)

    async def _share_work(self) -> None:
        while True:
            await self._router.share_work()
            places = self._router.places_elsewhere
            for stream, told in self._told_room.items():
                if told != places:
                    self._told_room[stream] = places
                    stream.send(Room(places))
            await asyncio.sleep(_SECONDS_BETWEEN_OFFERS)

    async def _beat(self) -> None:
        """Sends heartbeats, and obeys their answers.

        The driver holds each answer back until it has news, so `stop()` arrives at once.
        """
        round = None
        while True:
            lease = self._lease
            status = self._status(self._told.log_lines, _LOG_BYTES_A_BEAT)
            answer = await self._ask_driver(Heartbeat(status, round), timeout=30)
            if answer is None:
                self._launcher.log.put_back(status.new_log)
                await asyncio.sleep(5)
            elif answer.stop and lease is self._lease:
                self._stop()
                await self._ended.wait()
            elif not answer.stop:
                await self._obey(answer)
                if answer.round != round:
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._keeper.sample_metrics(), 1)
                round = answer.round

    async def _obey(self, told: Instructions) -> None:
        self._told = told
        for stream, sender in self._senders.items():
            if sender.call in told.ended_calls:
                stream.send(Failed.of(call_ended()))
        if self._role and told.role != self._role:  # it was given up for lost. Its tasks will start a new supervisor
            self._ending.set()
        elif told.role and not self._role:
            self._role = told.role
            self._router.has_own_server = told.role.rank == 0
            if told.role.rank:
                self._follower = Follower(self._launcher, told.role.rank, lambda: self._told.head)
                self._following = asyncio.create_task(self._follower.run())
                self._following.add_done_callback(lambda _: self._ending.set())
        if told.accepts_peers and self._router.has_own_server and not self._peer_listener and self._lease.link:
            with suppress(OSError):  # the next heartbeat tries again
                self._peer_listener = await peer_links.listen(self._lease.link.own_address(), self._key, self._serve)

    def _key(self) -> bytes:
        assert self._lease.link
        return self._lease.link.secret

    async def _ask_driver(
        self, message: Heartbeat | LeaseQuery, timeout: float = 5, lease: Lease | None = None
    ) -> Instructions | None:
        link = (lease or self._lease).link
        return await asyncio.to_thread(link.ask, message, Instructions, timeout) if link else None

    def _status(self, log_lines: int = 0, new_log_bytes: int = 0) -> ServerStatus:
        keeper = self._keeper
        launcher = self._launcher
        counts = self._counts
        traffic = self._traffic()
        server = self._follower if self._follower and not self._ending.is_set() else keeper
        status = ServerStatus(
            instance=self._instance,
            executor=self._executor.id,
            host=self._executor.host,
            state=server.state,
            info=server.info,
            counts=Counts({**counts.total, **self._server_counts}, counts.by_call, counts.examples),
            gpus=launcher.gpus,
            tasks=len(self._senders),
            log=launcher.log.tail(log_lines),
            role=self._role,
            takes_requests=self._router.has_own_server,
            peer=self._peer_listener and self._peer_listener[1],
            queue=keeper.load.queue,
            bottleneck=keeper.load.bottleneck,
            trouble=keeper.trouble,
            new_log=launcher.log.take_new(new_log_bytes),
            requests=traffic.answered + traffic.in_flight,
            shares_work=self._lease.shares_work and self._lease.link is not None,
            backlog_seconds=self._router.backlog_seconds,
        )
        if engine := launcher.engine:
            status.progress = engine.progress
            status.pid = engine.pid
            status.capacity = engine.launch.capacity
        if engine and status.takes_requests:
            status.url = engine.launch.public_url
            status.socket = engine.launch.address.socket
            is_public = any(self._lease.spec.engine_args.get(name) is not None for name in ("host", "port"))
            if is_public and engine.launch.address.api_key == launcher.own_key:
                status.api_key = launcher.own_key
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
