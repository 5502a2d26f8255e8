"""One run of the engine's process, from launch to its first real answer."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx

from spark_llm.errors import ConfigError
from spark_llm.serving.executor.engine import process_tree
from spark_llm.serving.executor.engine.engine_log import EngineLog
from spark_llm.serving.executor.host.facts import ModelFacts
from spark_llm.serving.vllm import server_probe
from spark_llm.serving.vllm.launch import Launch
from spark_llm.transport.limiter import connections_allowed
from spark_llm.transport.messages import ServerInfo

_FAILED_FIRST_REQUESTS = 12
_BUSY_CORES = 0.25
_TIMEOUTS_WHILE_BUSY = 4


class EngineFailure(Exception):
    """What the supervisor saw. The cause is in the log."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix


class EngineProcess:
    def __init__(self, launch: Launch, log: EngineLog, model: ModelFacts | None) -> None:
        self.launch = launch
        self.progress = "start"
        self._log = log
        self._model = model
        self._downloaded_before = self._downloaded()
        if launch.address.socket:
            Path(launch.address.socket).unlink(missing_ok=True)
        try:
            self._process = subprocess.Popen(
                launch.command,
                env=launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(f"Cannot run {launch.command[0]}: {error.strerror}. Correct command=.") from None
        assert self._process.stdout
        self.pid = self._process.pid
        self.client = server_probe.connect(launch.address)
        log.follow(self._process.stdout, launch.environment)

    def exit_reason(self) -> str | None:
        status = self._process.poll()
        if status is None:
            return None
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    async def wait_until_ready(self, model: str, timeout: float, why_it_ended: Callable[[], str | None]) -> ServerInfo:
        """Waits for the server's first answer, and returns its description.

        The timeout runs from the last sign of progress, so a long download is not cut short.
        """
        seen, deadline, refusals = {self.progress}, time.monotonic() + timeout, 0
        progress_at, cpu = time.monotonic(), process_tree.cpu_seconds()
        asking: asyncio.Future[ServerInfo | str | None] | None = None
        while True:
            asking = asking or asyncio.ensure_future(asyncio.to_thread(self._first_answer, model, timeout))
            await asyncio.sleep(0.1)
            if reason := why_it_ended():
                asking.cancel()
                raise EngineFailure(reason)
            if asking.done():
                answer, asking = asking.result(), None
                if isinstance(answer, ServerInfo):
                    self._log.phase = self.progress = "serve"
                    return answer
                if answer:
                    refusals += 1
                    if refusals >= _FAILED_FIRST_REQUESTS:
                        self._log.note(f"Error: the first request failed: {answer}")
                        raise EngineFailure(f"its first request failed: {answer}")
                    await asyncio.sleep(0.05 * refusals)
            self.progress = self._progress()
            if self.progress not in seen:
                seen.add(self.progress)
                progress_at, cpu, deadline = time.monotonic(), process_tree.cpu_seconds(), time.monotonic() + timeout
            elif time.monotonic() > deadline:
                # Kernels compile in silence. But a hang can spin too, so work counts only for a while.
                before, cpu, silence = cpu, process_tree.cpu_seconds(), time.monotonic() - progress_at
                if cpu - before > _BUSY_CORES * timeout and silence < _TIMEOUTS_WHILE_BUSY * timeout:
                    deadline += timeout
                    continue
                raise EngineFailure(
                    f"it made no progress for {round(silence / timeout) * timeout:g} s in the phase '{self.progress}'",
                    "If the log shows that it was only slow, raise startup_timeout.",
                )

    def end(self, grace: float) -> None:
        process_tree.end_descendants(grace)
        self._log.finish()

    def _first_answer(self, model: str, timeout: float) -> ServerInfo | str | None:
        """Returns the server's description, or why it refused, or None while it is not listening."""
        try:
            if self.client.get("/health").status_code == 503:
                return None
            try:
                info = server_probe.describe(self.client, model, needs_list=True)
            except ConfigError:
                # A wrapper may serve the model under a name of its own.
                info = server_probe.describe(self.client, None, needs_list=True)
            info, reply = server_probe.find_route(self.client, self.launch.address, info, timeout)
        except ConfigError as error:
            return str(error)
        except httpx.HTTPError:
            return None
        if info.route is None:
            return f"HTTP {reply.status}: {reply.reason}"
        # Half as many again wait in the server's queue, so that a freed place is filled at the next step.
        window = connections_allowed(self.launch.capacity + max(1, self.launch.capacity // 2))
        cache_tokens = int(server_probe.read_metrics(self.client).get("kv_cache_tokens", 0)) or None
        info = server_probe.with_chat_template(self.client, info)
        return dataclasses.replace(info, window=window, cache_tokens=cache_tokens)

    def _progress(self) -> str:
        wanted = self._model.download_bytes if self._model else 0
        arrived = self._downloaded() - self._downloaded_before
        if wanted and 0 < arrived < wanted and self._log.percent in (None, 0):
            return f"download {arrived >> 20:,} of {wanted >> 20:,} MiB"
        return self._log.phase + ("" if self._log.percent is None else f" {self._log.percent}%")

    def _downloaded(self) -> int:
        """Returns the bytes of the model that are in the cache.

        The hub's client locks each file, so servers on one host share one download and all see it grow.
        """
        total = 0
        if self._model and self._model.download_bytes and self._model.cache_folder:
            with suppress(OSError), os.scandir(Path(self._model.cache_folder) / "blobs") as blobs:
                total = sum(blob.stat().st_blocks * 512 for blob in blobs)
        return total
