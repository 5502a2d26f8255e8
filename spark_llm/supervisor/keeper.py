"""A server over its whole life: started when wanted, watched, restarted, stopped when idle, or given up."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
import time
from collections import Counter
from contextlib import suppress

import httpx

from spark_llm.engine import identity, server_probe
from spark_llm.engine.diagnosis import diagnose, explain
from spark_llm.engine.launch import Place, cache_root, listens_on_port, plan_launch
from spark_llm.errors import ConfigError, ServerLostError, ServerStartError, SparkLLMError
from spark_llm.host import facts
from spark_llm.host.environment import inherited_environment
from spark_llm.host.executor import Executor, start_time
from spark_llm.host.ports import Reservations
from spark_llm.host.run_folder import Claim, RunFolder
from spark_llm.host.spec import Lease
from spark_llm.supervisor import process_tree
from spark_llm.supervisor.batching import Batcher
from spark_llm.supervisor.engine_log import EngineLog
from spark_llm.supervisor.engine_process import EngineFailure, EngineProcess
from spark_llm.supervisor.stall_detector import StallDetector
from spark_llm.transport.http import Attempt, Connection
from spark_llm.transport.limiter import Limiter
from spark_llm.transport.messages import CHAT, Request, ServerInfo
from spark_llm.transport.retries import POISON_CRASHES, Dispatcher

FAILED_STARTS = 3
RESTARTS_WITHOUT_AN_ANSWER = POISON_CRASHES + 2
_POISON_ROWS_IN_A_ROW = 8
_PASSING_START_FAULTS = ("internal_port_race", "compile_cache_race", "memory_profiling_race", "port_in_use")
_STABLE_SECONDS = 600


class Replica:
    """The upstream of the executor's dispatcher. `state` is idle, starting, ready, failed, stopping or stopped."""

    def __init__(self, lease: Lease, executor: Executor, folder: RunFolder) -> None:
        self.lease = lease
        self.state = "idle"
        self.error: SparkLLMError | None = None
        self.engine: EngineProcess | None = None
        self.info = ServerInfo(lease.spec.served_name)
        self.profile: identity.ModelProfile | None = None
        self.gpus: list[str] = []
        self.tasks = 0
        self.own_key = secrets.token_urlsafe(32)
        self.log = EngineLog(folder.log)
        self.counts: Counter[str] = Counter()
        """Retries, restarts and hits in the prefix cache, which belong to no one call."""
        self.dispatcher = Dispatcher(self, Limiter(1), self.counts)
        self._executor = executor
        self._folder = folder
        self._reservations: Reservations | None = None
        self._connection: Connection | None = None
        self._batcher: Batcher | None = None
        self._generation = 0
        self._crash = ""
        self._file_stamps: object = None
        self._changed = asyncio.Event()
        self._has_served = False
        self._health_check: asyncio.Task[None] | None = None
        self._metrics: dict[str, float] = {}
        self._used_at = time.monotonic()

    @property
    def patience(self) -> float:
        return min(self.lease.stall_timeout, 60.0)

    async def ready(self) -> int:
        self._used_at = time.monotonic()
        while self.state != "ready":
            if self.error:
                raise self.error.with_traceback(None)
            if self.state == "idle":
                self._enter("starting")
            await self._changed.wait()
        return self._generation

    async def post(self, request: Request) -> Attempt:
        assert self._batcher
        self.check_identity(request.sender.identity)
        return await self._batcher.post(request)

    async def crashed_since(self, generation: int) -> bool:
        if generation == self._generation:
            if self._health_check is None or self._health_check.done():
                self._health_check = asyncio.create_task(self._check_health())
            await asyncio.shield(self._health_check)
        return generation != self._generation

    def trivial(self) -> Request:
        return server_probe.trivial_request(self.info.model, self.info.route or CHAT)

    def give_up(self, reason: str) -> None:
        if self.state == "ready":
            self._crash = reason
            self._generation += 1
            self._enter("starting")

    def check_identity(self, expected: str) -> None:
        if expected and expected != self.info.loaded:
            raise ServerLostError(
                f"{self._who} has loaded other files than those that this job began with. Leave the model's and "
                "the adapters' files alone while a job runs, and keep them the same on all executors."
            )

    async def reload_if_changed(self) -> None:
        """A new `start()` means the files as they are now, and not what an earlier one loaded."""
        stamps = await asyncio.to_thread(identity.file_stamps, self.lease.spec)
        if self.state == "ready" and stamps != self._file_stamps:
            self.log.note("The model's files have changed: loading them again.")
            self._generation += 1
            self._enter("idle")

    def try_again(self) -> None:
        if self.state == "failed":
            self.error, self._has_served = None, False
            self._enter("idle")

    async def run(self) -> None:
        try:
            while True:
                while self.state != "starting":
                    await self._changed.wait()
                try:
                    await self._serve_until_idle()
                except SparkLLMError as error:
                    self.error = error
                    self._enter("failed")
        finally:
            self.error = self.lease.stopped_error()
            self._generation += 1
            self._enter("stopping")
            await self._end_engine(grace=4)
            self._enter("stopped")

    async def sample_metrics(self) -> dict[str, float]:
        engine = self.engine
        if engine is None or self.state != "ready":
            return {}
        metrics = await asyncio.to_thread(server_probe.read_metrics, engine.client)
        for name in ("prefix_cache_queries", "prefix_cache_hits"):
            if engine is self.engine and (growth := metrics.get(name, 0) - self._metrics.get(name, 0)) > 0:
                self.counts[name] += int(growth)
                self._metrics[name] = metrics[name]
        return metrics

    def _enter(self, state: str) -> None:
        self.state = state
        self._changed.set()
        self._changed = asyncio.Event()

    async def _serve_until_idle(self) -> None:
        crashes = excused = 0
        while True:
            await self._start()
            dispatcher = self.dispatcher
            answered, began = dispatcher.answered, time.monotonic()
            poison_rows = dispatcher.poison_rows
            await self._watch()
            await self._end_engine(grace=1 if self._crash else 4)
            if not self._crash:
                return
            crashes += 1
            if dispatcher.answered > answered or time.monotonic() - began > _STABLE_SECONDS:
                crashes = excused = 0
            elif dispatcher.poison_rows > poison_rows and excused < _POISON_ROWS_IN_A_ROW:
                crashes, excused = 0, excused + 1
            if crashes >= RESTARTS_WITHOUT_AN_ANSWER:
                failure = EngineFailure(self._crash)
                raise ServerLostError(self._explain(f"failed {crashes} times without an answer", failure))
            self.log.note(f"Restarting the server: {self._crash}")
            self.counts["restarts"] += 1

    async def _start(self) -> None:
        for attempt in range(1, FAILED_STARTS + 1):
            try:
                engine = await self._launch()
                info = await engine.wait_until_ready(self.info.model, self.lease.startup_timeout)
                if await asyncio.to_thread(identity.file_stamps, self.lease.spec) != self._file_stamps:
                    raise ConfigError("The model's files changed while they were being loaded. Start it again.")
                break
            except ConfigError as error:
                await self._end_engine(grace=1)
                kind = ServerLostError if self._has_served else ServerStartError
                raise kind(f"{self._who} cannot start. {error}") from None
            except EngineFailure as failure:
                await self._end_engine(grace=1)
                found = diagnose(self.log.this_run())
                may_pass = self._has_served or (found and found.kind in _PASSING_START_FAULTS)
                if may_pass and attempt < FAILED_STARTS:
                    await asyncio.sleep(attempt)
                elif self._has_served:
                    what = f"was lost ({self._crash or 'it was idle'}) and {attempt} restarts failed"
                    raise ServerLostError(self._explain(what, failure)) from None
                else:
                    raise ServerStartError(self._explain("did not start", failure)) from None
        assert self.profile
        gives_logits = str(self.lease.spec.engine_args.get("logprobs_mode")).endswith("logits")
        self.info = dataclasses.replace(self.profile.applied_to(info), gives_logits=gives_logits)
        self._connection = Connection(engine.launch.address)
        self._batcher = Batcher(self._connection.post, self.info)
        self.dispatcher.limiter.resize(self.info.window)
        self._has_served, self._crash, self._metrics = True, "", {}
        self._enter("ready")

    async def _launch(self) -> EngineProcess:
        spec = self.lease.spec
        self._file_stamps = await asyncio.to_thread(identity.file_stamps, spec)
        host = await asyncio.to_thread(facts.gather, spec, self._executor, patient=True)
        self.profile = await asyncio.to_thread(identity.profile, spec, host.model)
        held = self._reservations = self._reservations or Reservations()
        port = 0
        if listens_on_port(spec, host):
            port = held.port(spec.engine_args.get("host") or "127.0.0.1", spec.engine_args.get("port"))
        inherited = inherited_environment(spec)
        slot = held.cache_slot(cache_root(inherited))
        place = Place(self._folder.engine_socket, port, held.internal_port, slot, self.own_key)
        launch = plan_launch(spec, host, inherited, place)
        engine = self.engine = EngineProcess(launch, self.log, host.model)
        self.gpus = [gpu.device for gpu in host.gpus]
        owner = spec.model, spec.key, spec.application, self._executor.id
        held_gpus = [] if host.on_cpu else [gpu.identity for gpu in host.gpus]
        self._folder.write_claim(Claim(*owner, held_gpus, launch.share, engine.pid, start_time(engine.pid)))
        return engine

    async def _watch(self) -> None:
        """Returns when the server has crashed, hung or been idle for too long."""
        assert self.engine
        detector = StallDetector(time.monotonic())
        sampling = asyncio.create_task(self._sample(detector))
        try:
            while self.state == "ready":
                await asyncio.sleep(0.1)
                idle_timeout, stall_timeout = self.lease.idle_timeout, self.lease.stall_timeout
                if self.tasks:
                    self._used_at = time.monotonic()
                if reason := self.engine.exit_reason():
                    self.give_up(f"it {reason}")
                elif detector.is_hung(stall_timeout):
                    self.give_up(f"it hung, with no progress in stall_timeout={stall_timeout:g} s")
                elif idle_timeout and time.monotonic() - max(detector.active_at, self._used_at) > idle_timeout:
                    self.log.note(f"Idle for {idle_timeout:g} s: stopping until the next use.")
                    self._enter("idle")
        finally:
            sampling.cancel()

    async def _sample(self, detector: StallDetector) -> None:
        while True:
            metrics = await self.sample_metrics()
            with suppress(OSError):  # out of files for now
                cpu, in_flight = await asyncio.to_thread(process_tree.cpu_seconds), self.dispatcher.limiter.in_flight
                detector.observe(time.monotonic(), metrics, self.dispatcher.answered, in_flight, cpu)
            await asyncio.sleep(min(2.0, self.lease.stall_timeout / 4, (self.lease.idle_timeout or 8) / 4))

    async def _check_health(self) -> None:
        """Only a refusal is death. A server under load may be slow to answer, or drop a connection."""
        engine, generation = self.engine, self._generation
        reason = None
        for _ in range(3 if engine else 0):
            assert engine
            with suppress(httpx.HTTPError):
                status = (await asyncio.to_thread(engine.client.get, "/health")).status_code
                reason = f"its engine died (/health gave {status})" if status >= 500 else None
                break
            await asyncio.sleep(0.1)
            if exited := engine.exit_reason():
                reason = f"it {exited}"
                break
        if reason and generation == self._generation:
            self.give_up(reason)

    async def _end_engine(self, grace: float) -> None:
        engine, connection = self.engine, self._connection
        self._connection = None
        if connection:
            await connection.close()
        if engine:
            await asyncio.to_thread(engine.end, grace)
            engine.client.close()
        self.engine = None
        self._folder.write_claim(None)

    @property
    def _who(self) -> str:
        return f"The server for {self.lease.spec.model} on executor {self._executor.id} ({self._executor.host})"

    def _explain(self, what: str, failure: EngineFailure) -> str:
        return f"{self._who} {what}: {failure}.\n{explain(self.log.this_run(), str(failure), failure.fix)}"
