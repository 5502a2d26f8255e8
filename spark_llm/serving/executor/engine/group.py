"""One server over several executors. The head leads each start, and the group fails and restarts as one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from spark_llm.errors import ConfigError
from spark_llm.serving.executor.engine.launcher import Launcher
from spark_llm.serving.executor.supervisor import peer_links
from spark_llm.serving.executor.supervisor.protocol import End, Ended, Follow, Launch, Message, MessageStream, Serving
from spark_llm.transport.driver_link import Peer
from spark_llm.transport.messages import ServerInfo

_SECONDS_TO_END = 70
_LOG_CHARACTERS = 200_000


class Followers:
    """The head's view of the others. A server on one executor has none.

    When a follower dies, vLLM's head still says that it is healthy, so only these connections tell.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.trouble: str | None = None
        """The first since the launch, as the end of a sentence about the server."""
        self.logs: dict[str, str] = {}
        """Of their last run, in the order in which they ended."""
        self._streams: dict[int, MessageStream] = {}
        self._running: set[MessageStream] = set()

    @property
    def missing(self) -> int:
        return self.count - len(self._streams)

    async def serve(self, stream: MessageStream, follow: Follow) -> None:
        if earlier := self._streams.get(follow.rank):
            await earlier.close()
        self._streams[follow.rank] = stream
        try:
            async for message in stream.receive():
                if isinstance(message, Ended):
                    self.logs[follow.who] = message.log
                    self._note_end(stream, message.reason and f"its follower on {follow.who} {message.reason}")
        finally:
            self._note_end(stream, f"its follower on {follow.who} was lost")
            if self._streams.get(follow.rank) is stream:
                del self._streams[follow.rank]

    def launch(self, master_port: int, identity: str) -> None:
        self.trouble, self.logs = "a follower was lost" if self.missing else None, {}
        self._running = set(self._streams.values())
        self.tell(Launch(master_port, identity))

    def tell(self, message: Message) -> None:
        for stream in self._running:
            stream.send(message)

    async def ended(self) -> None:
        """Waits for the answers to End."""
        for _ in range(10 * _SECONDS_TO_END):
            if not self._running:
                return
            await asyncio.sleep(0.1)

    def _note_end(self, stream: MessageStream, trouble: str | None) -> None:
        if stream in self._running:
            self._running.remove(stream)
            self.trouble = self.trouble or trouble


class Follower:
    """Runs this executor's part of the engine, for as long as its head says. `state` is idle, starting or ready."""

    def __init__(self, launcher: Launcher, rank: int, head: Callable[[], Peer | None]) -> None:
        self.state = "idle"
        self.info = ServerInfo(launcher.lease.spec.served_name)
        self._launcher = launcher
        self._rank = rank
        self._head = head

    async def run(self) -> None:
        while True:
            head, link = self._head(), self._launcher.lease.link
            if head and link and (stream := await peer_links.connect(head, link.secret)):
                try:
                    await self._follow(head, stream)
                finally:
                    await stream.close()
            await asyncio.sleep(0.2)

    async def _follow(self, head: Peer, stream: MessageStream) -> None:
        stream.send(Follow(self._rank, self._launcher.who))
        running: asyncio.Task[None] | None = None
        try:
            async for message in stream.receive():
                if isinstance(message, Launch):
                    running = asyncio.create_task(self._run_engine(head, message, stream))
                elif isinstance(message, Serving):
                    self.state, self.info = "ready", message.info
                elif isinstance(message, End):
                    await self._end(running)
                    stream.send(self._ended(None))
        finally:
            await self._end(running)

    async def _run_engine(self, head: Peer, launch: Launch, stream: MessageStream) -> None:
        self.state, launcher = "starting", self._launcher
        try:
            engine = await launcher.launch(self._rank, (head.host, launch.master_port))
            if launcher.profile and launcher.profile.identity != launch.identity:
                raise ConfigError("It has other files for the model than its head. Make them the same everywhere.")
            while not (reason := engine.exit_reason()):
                await asyncio.sleep(0.1)
        except (ConfigError, OSError) as error:
            reason = f"cannot start ({error})"
        await launcher.end(grace=1)
        self.state = "idle"
        stream.send(self._ended(reason))

    async def _end(self, running: asyncio.Task[None] | None) -> None:
        if running:
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running
        await self._launcher.end(grace=1)
        self.state = "idle"

    def _ended(self, reason: str | None) -> Ended:
        return Ended(reason, self._launcher.log.this_run()[-_LOG_CHARACTERS:])
