"""A server over its whole life: started when wanted, watched, restarted, stopped when idle, or given up."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import httpx
from tenacity import AsyncRetrying

from spark_llm.display import counted
from spark_llm.errors import ConfigError, ServerLostError, ServerStartError, SparkLLMError
from spark_llm.serving.executor.engine import process_tree
from spark_llm.serving.executor.engine.engine_process import EngineFailure
from spark_llm.serving.executor.engine.group import Followers
from spark_llm.serving.executor.engine.health import LoadMeter, StallDetector
from spark_llm.serving.executor.engine.launcher import Launcher
from spark_llm.serving.executor.host import repositories
from spark_llm.serving.executor.supervisor.protocol import End, Serving
from spark_llm.serving.spec import Lease
from spark_llm.serving.vllm import server_probe, versions
from spark_llm.serving.vllm.diagnosis import Diagnosis, diagnose, explain
from spark_llm.transport.messages import Address, ServerInfo
from spark_llm.transport.retries import POISON_CRASHES

FAILED_STARTS = 3
RESTARTS_WITHOUT_AN_ANSWER = POISON_CRASHES + 2
_POISON_ROWS_IN_A_ROW = 8
_PASSING_START_FAULTS = ("internal_port_race", "compile_cache_race", "memory_profiling_race", "port_in_use")
_STABLE_SECONDS = 600
_SECONDS_TO_GATHER = 3


@dataclass(frozen=True)
class Traffic:
    """What the keeper needs to know of the requests."""

    tasks: int
    awaits_input: bool
    in_flight: int
    answered: int
    poison_rows: int


class GroupIsIncomplete(ServerLostError):
    """For now. Requests should go elsewhere meanwhile."""


class EngineKeeper:
    """`state` is idle, starting, waiting (for a member of its group), ready, failed, stopping or stopped."""

    def __init__(self, launcher: Launcher, counts: Counter[str], traffic: Callable[[], Traffic]) -> None:
        self.state = "idle"
        self.error: SparkLLMError | None = None
        self.trouble = ""
        self.info = ServerInfo(launcher.lease.spec.served_name)
        self.followers = Followers(launcher.lease.spec.group_size - 1)
        self.load = LoadMeter(counts)
        self.who = f"The server for {launcher.lease.spec.model} on {launcher.who}"
        self.on_sample: Callable[[Mapping[str, float]], None] = lambda metrics: None
        self._launcher = launcher
        self._counts = counts
        self._traffic = traffic
        self._generation = 0
        self._crash = ""
        self._changed = asyncio.Event()
        self._has_served = False
        self._health_check: asyncio.Task[None] | None = None
        self._used_at = time.monotonic()

    @property
    def lease(self) -> Lease:
        return self._launcher.lease

    @property
    def address(self) -> Address:
        assert self._launcher.engine
        return self._launcher.engine.launch.address

    async def ready(self) -> int:
        """Returns a number that changes whenever the engine ends."""
        self._used_at = time.monotonic()
        while self.state != "ready":
            if self.error:
                raise self.error.with_traceback(None)
            if self.state == "waiting":
                raise GroupIsIncomplete(f"{self.who} waits for a member of its group.")
            self.wake()
            await self._changed.wait()
        return self._generation

    def wake(self) -> None:
        """Starts the server if it is idle."""
        if self.state == "idle":
            self._enter("starting")

    async def end_of(self, generation: int) -> None:
        while generation == self._generation:
            await self._changed.wait()

    async def crashed_since(self, generation: int) -> bool:
        if generation == self._generation:
            if self._health_check is None or self._health_check.done():
                self._health_check = asyncio.create_task(self._check_health())
            await asyncio.shield(self._health_check)
        return generation != self._generation

    def give_up(self, reason: str) -> None:
        if self.state == "ready":
            self._crash = reason
            self._enter("starting")

    async def reload_if_changed(self) -> None:
        """Has the server start again if the model's files have changed.

        A new `start()` means the files as they are now, and not what an earlier one loaded.
        """
        if await self._launcher.files_have_changed() and self.state == "ready":
            self._launcher.log.note("The model's files have changed: loading them again.")
            self._enter("idle")

    def try_again(self, *, as_new: bool) -> None:
        if self.state == "failed":
            self.error, self.trouble, self._has_served = None, "", self._has_served and not as_new
            self._enter("idle")

    async def run(self) -> None:
        try:
            while True:
                while self.state != "starting":
                    await self._changed.wait()
                try:
                    await self._serve_until_idle()
                except SparkLLMError as error:
                    self.error, self.trouble = error, str(error)
                    self._enter("failed")
        finally:
            self.error = self.lease.stopped_error()
            self._enter("stopping")
            await self._launcher.end(grace=4)
            self._enter("stopped")

    async def sample_metrics(self) -> dict[str, float]:
        engine, generation = self._launcher.engine, self._generation
        if engine is None or self.state != "ready":
            return {}
        metrics = await asyncio.to_thread(server_probe.read_metrics, engine.client)
        if generation == self._generation:
            self.load.count(metrics)
        return metrics

    def _enter(self, state: str) -> None:
        if self.state == "ready":
            self._generation += 1
            self.load.reset()
        self.state = state
        self._changed.set()
        self._changed = asyncio.Event()

    async def _serve_until_idle(self) -> None:
        crashes = excused = 0
        while True:
            await self._start()
            before, began = self._traffic(), time.monotonic()
            await self._watch()
            await self._end_engines(grace=1 if self._crash else 4)
            if not self._crash:
                return
            crashes, after = crashes + 1, self._traffic()
            if after.answered > before.answered or time.monotonic() - began > _STABLE_SECONDS:
                crashes = excused = 0
            elif after.poison_rows > before.poison_rows and excused < _POISON_ROWS_IN_A_ROW:
                crashes, excused = 0, excused + 1
            if crashes >= RESTARTS_WITHOUT_AN_ANSWER:
                failure = EngineFailure(self._crash)
                raise ServerLostError(self._explain(f"failed {crashes} times without an answer", failure))
            found = self._telling_log()[2]
            self.trouble = f"{self.who} is being restarted: {self._crash}." + (f"\n{found}" if found else "")
            self._launcher.log.note(f"Restarting the server: {self._crash}")
            self._counts["restarts"] += 1

    async def _start(self) -> None:
        def is_limited(outcome: object) -> bool:
            return isinstance(outcome, EngineFailure) and self._cause() == "hf_rate_limited"

        policy = repositories.retrying_while_limited(is_limited, self.lease.startup_timeout, self._launcher.log.note)
        failures = 0
        info: ServerInfo | EngineFailure
        while isinstance(info := await AsyncRetrying(**policy)(self._try_to_start), EngineFailure):
            failures += 1
            if (self._has_served or self._cause() in _PASSING_START_FAULTS) and failures < FAILED_STARTS:
                await asyncio.sleep(failures)
            elif self._has_served:
                what = f"was lost ({self._crash or 'it was idle'}) and {failures} restarts failed"
                raise ServerLostError(self._explain(what, info))
            else:
                raise ServerStartError(self._explain("did not start", info))
        assert self._launcher.profile
        self.info = _as_configured(self._launcher.profile.applied_to(info), self.lease)
        self._has_served, self._crash = True, ""
        self.followers.tell(Serving(self.info))
        self._enter("ready")

    async def _try_to_start(self) -> ServerInfo | EngineFailure:
        await self._gather_followers()
        try:
            return await self._launch()
        except ConfigError as error:
            await self._end_engines(grace=1)
            kind = ServerLostError if self._has_served else ServerStartError
            raise kind(f"{self.who} cannot start. {error}") from None
        except EngineFailure as failure:
            await self._end_engines(grace=1)
            return failure

    def _cause(self) -> str | None:
        """Returns the kind of failure that the log shows."""
        return found.kind if (found := self._telling_log()[2]) else None

    async def _gather_followers(self) -> None:
        began = time.monotonic()
        while missing := self.followers.missing:
            if (waited := time.monotonic() - began) > self.lease.startup_timeout:
                raise ServerLostError(
                    f"{self.who} has lacked {counted(missing, 'member')} of its group for {waited:.0f} s. Check that "
                    "the cluster can replace a lost executor, and that executors can reach one another."
                )
            if waited > _SECONDS_TO_GATHER and self.state != "waiting":
                self._enter("waiting")
            await asyncio.sleep(0.1)
        if self.state == "waiting":
            self._enter("starting")

    async def _launch(self) -> ServerInfo:
        launcher, link, master = self._launcher, self.lease.link, None
        if self.followers.count and link:
            master = link.own_address(), launcher.reservations.master_port()
        engine = await launcher.launch(0, master)
        if master and launcher.profile:
            self.followers.launch(master[1], launcher.profile.identity)
        info = await engine.wait_until_ready(self.info.model, self.lease.startup_timeout, self._why_it_ended)
        if await launcher.files_have_changed():
            raise ConfigError("The model's files changed while they were being loaded. Start it again.")
        return info

    def _why_it_ended(self) -> str | None:
        own = self._launcher.engine.exit_reason() if self._launcher.engine else None
        return self.followers.trouble or (f"it {own}" if own else None)

    async def _watch(self) -> None:
        """Returns when the server has crashed, hung or been idle for too long."""
        detector = StallDetector(time.monotonic())
        sampling = asyncio.create_task(self._sample(detector))
        try:
            while self.state == "ready":
                await asyncio.sleep(0.1)
                idle_timeout, stall_timeout = self.lease.idle_timeout, self.lease.stall_timeout
                if self._traffic().tasks:
                    self._used_at = time.monotonic()
                if reason := self._why_it_ended():
                    self.give_up(reason)
                elif detector.is_hung(stall_timeout):
                    self.give_up(f"it hung, with no progress in stall_timeout={stall_timeout:g} s")
                elif idle_timeout and time.monotonic() - max(detector.active_at, self._used_at) > idle_timeout:
                    self._launcher.log.note(f"Idle for {idle_timeout:g} s: stopping until the next use.")
                    self._enter("idle")
        finally:
            sampling.cancel()

    async def _sample(self, detector: StallDetector) -> None:
        assert self._launcher.engine
        capacity = self._launcher.engine.launch.capacity
        while True:
            metrics, traffic = await self.sample_metrics(), self._traffic()
            self.load.observe(time.monotonic(), metrics, capacity, traffic.in_flight, traffic.awaits_input)
            self.on_sample(metrics)
            with suppress(OSError):  # out of files for now
                cpu, traffic = await asyncio.to_thread(process_tree.cpu_seconds), self._traffic()
                detector.observe(time.monotonic(), metrics, traffic.answered, traffic.in_flight, cpu)
            await asyncio.sleep(min(1.0, self.lease.stall_timeout / 4, (self.lease.idle_timeout or 8) / 4))

    async def _check_health(self) -> None:
        """Gives the engine up if /health refuses. A server under load may be slow to answer, or drop a connection."""
        engine, generation = self._launcher.engine, self._generation
        reason = None
        for _ in range(3 if engine else 0):
            assert engine
            with suppress(httpx.HTTPError):
                status = (await asyncio.to_thread(engine.client.get, "/health")).status_code
                reason = f"its engine died (/health gave {status})" if status >= 500 else None
                break
            await asyncio.sleep(0.1)
            if generation != self._generation or (reason := self._why_it_ended()):
                break
        if reason and generation == self._generation:
            self.give_up(reason)

    async def _end_engines(self, grace: float) -> None:
        self.followers.tell(End())
        await self._launcher.end(grace)
        await self.followers.ended()

    def _telling_log(self) -> tuple[str | None, str, Diagnosis | None]:
        """Returns the follower whose log it is, if any, the log, and its diagnosis.

        One member's fault fails the others too.
        """
        logs: list[tuple[str | None, str]] = [*self.followers.logs.items()]
        logs.insert(len(logs) if self.followers.trouble else 0, (None, self._launcher.log.this_run()))
        found = [(who, log, diagnose(log)) for who, log in logs]
        return next((one for one in found if one[2] and one[2].is_specific), found[0])

    def _explain(self, what: str, failure: EngineFailure) -> str:
        follower, log, _ = self._telling_log()
        whose = f" From the log on {follower}:" if follower else ""
        return f"{self.who} {what}: {failure}.{whose}\n{explain(log, str(failure), failure.fix)}"


def _as_configured(info: ServerInfo, lease: Lease) -> ServerInfo:
    args, refused = lease.spec.engine_args, info.refused_fields
    speculates = any(name.startswith("speculative") and value for name, value in args.items())
    if speculates and not versions.has(info.version, "token_ids_beside_speculation"):
        refused = (*refused, "logprob_token_ids")
    gives_logits = str(args.get("logprobs_mode")).endswith("logits")
    return dataclasses.replace(info, gives_logits=gives_logits, refused_fields=refused)
