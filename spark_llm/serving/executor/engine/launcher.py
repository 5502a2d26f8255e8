"""Starts and ends this executor's engine, whether it is a whole server or one member of a group."""

from __future__ import annotations

import asyncio
import secrets

from tenacity import AsyncRetrying

from spark_llm.serving.executor.engine.engine_log import EngineLog
from spark_llm.serving.executor.engine.engine_process import EngineProcess
from spark_llm.serving.executor.host import adapters, facts, repositories
from spark_llm.serving.executor.host.environment import inherited_environment
from spark_llm.serving.executor.host.executor import Executor, start_time
from spark_llm.serving.executor.host.ports import Reservations, interface_of
from spark_llm.serving.executor.host.run_folder import Claim, RunFolder
from spark_llm.serving.spec import Lease
from spark_llm.serving.vllm import identity
from spark_llm.serving.vllm.launch import Member, Place, cache_root, listens_on_port, plan_launch


class Launcher:
    def __init__(self, lease: Lease, executor: Executor, folder: RunFolder) -> None:
        self.lease = lease
        """The latest."""
        self.engine: EngineProcess | None = None
        self.log = EngineLog(folder.log)
        self.profile: identity.ModelProfile | None = None
        self.gpus: list[str] = []
        self.own_key = secrets.token_urlsafe(32)
        self.who = f"executor {executor.id} ({executor.host})"
        self._executor = executor
        self._folder = folder
        self._reservations: Reservations | None = None
        self._file_stamps: object = None

    @property
    def reservations(self) -> Reservations:
        self._reservations = self._reservations or Reservations()
        return self._reservations

    async def files_have_changed(self) -> bool:
        """Returns whether the model's files have changed since the last launch."""
        return await asyncio.to_thread(identity.file_stamps, self.lease.spec) != self._file_stamps

    async def launch(self, rank: int = 0, master: tuple[str, int] | None = None) -> EngineProcess:
        """Starts the engine's process. `master` is the address at which a group's engines meet. Raises ConfigError."""
        spec, held, link = self.lease.spec, self.reservations, self.lease.link
        self._file_stamps = await asyncio.to_thread(identity.file_stamps, spec)
        host, folders = await self._facts_and_adapters()
        self.profile = await asyncio.to_thread(identity.profile, spec, host.model)
        port, member = 0, None
        if not rank and listens_on_port(spec, host):
            port = held.port(spec.engine_args.get("host") or "127.0.0.1", spec.engine_args.get("port"))
        if master and link:
            member = Member(rank, *master, address := link.own_address(), interface_of(address))
        inherited = inherited_environment(spec)
        slot = held.cache_slot(cache_root(inherited))
        rank_of_adapters = await asyncio.to_thread(adapters.largest_rank, spec, folders)
        socket = self._folder.engine_socket
        place = Place(socket, port, held.internal_port, slot, self.own_key, member, folders, rank_of_adapters)
        launch = plan_launch(spec, host, inherited, place)
        engine = self.engine = EngineProcess(launch, self.log, host.model)
        repositories.download_weights_meanwhile(spec, host.model)
        self.gpus = [gpu.device for gpu in host.gpus]
        owner = spec.model, spec.key, spec.application, self._executor.id
        held_gpus = [] if host.on_cpu else [gpu.identity for gpu in host.gpus]
        self._folder.write_claim(Claim(*owner, held_gpus, launch.share, engine.pid, start_time(engine.pid)))
        return engine

    async def end(self, grace: float) -> None:
        if engine := self.engine:
            await asyncio.to_thread(engine.end, grace)
        self.engine = None  # its client stays open for any thread that is still asking it
        self._folder.write_claim(None)

    async def _facts_and_adapters(self) -> tuple[facts.HostFacts, dict[str, str]]:
        spec, seconds = self.lease.spec, self.lease.startup_timeout

        async def gather() -> tuple[facts.HostFacts, dict[str, str] | None]:
            known = facts.take_probes(self.lease, self._executor, self._file_stamps)
            host = await asyncio.to_thread(facts.gather, self.lease, self._executor, patient=True, known=known)
            return host, await asyncio.to_thread(repositories.adapter_folders, spec, seconds)

        def is_limited(found: tuple[facts.HostFacts, dict[str, str] | None]) -> bool:
            host, folders = found
            return folders is None or bool(host.model and host.model.problem == "rate_limited")

        retrying = AsyncRetrying(**repositories.retrying_while_limited(is_limited, seconds, self.log.note))
        host, folders = await retrying.wraps(gather)()
        return host, folders or {}
