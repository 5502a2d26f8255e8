"""What the small jobs do on an executor."""

from __future__ import annotations

import asyncio
import platform
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata

import msgspec

from spark_llm._version import __version__
from spark_llm.errors import SparkLLMError, leaving_task
from spark_llm.serving.executor.host import repositories
from spark_llm.serving.executor.host.executor import Executor, find_executor
from spark_llm.serving.executor.host.facts import HostFacts, gather, leave_probes
from spark_llm.serving.executor.supervisor.client import ensure, inquire
from spark_llm.serving.executor.supervisor.protocol import Inquire
from spark_llm.serving.executor.supervisor.spawn import connect_or_start
from spark_llm.serving.spec import Lease
from spark_llm.serving.vllm.identity import ModelProfile, file_stamps, profile
from spark_llm.transport.driver_link import Instructions, LeaseQuery, ServerStatus

# Long enough for Spark to hand the other tasks to other executors.
_LINGER = 0.15
_SECONDS_OF_TRIAL = 60


@dataclass(frozen=True)
class Survey:
    facts: HostFacts
    versions: dict[str, str | None]
    reaches_driver: bool
    profile: ModelProfile
    group: tuple[str, ...] = ()
    """The executors that will share its server, by rank."""
    unreachable: tuple[str, ...] = ()
    """Those of them that it cannot connect to."""


@dataclass(frozen=True)
class _Seat:
    """What a task of a barrier tells the others."""

    key: str
    partition: int
    gpus: list[str]
    host: str
    executor: str
    listens_on: tuple[str, int] | None


def this_executor(lease: Lease) -> Executor:
    from pyspark import TaskContext

    context = TaskContext.get()
    resources = context.resources() if context else None
    return find_executor(lease.spec, resources["gpu"].addresses if resources and "gpu" in resources else ())


def installed_versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"spark_llm": __version__, "Python": ".".join(platform.python_version_tuple()[:2])}
    for package in ("pandas", "pyarrow"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package).split(".")[0] + ".x"
    return found


def _leader(lease: Lease, listens_on: tuple[str, int] | None = None) -> tuple[Executor | None, list[_Seat]]:
    """Returns the executor if this task speaks for it, and else None.

    In a barrier, one task speaks for each executor, and knows the GPUs of all the tasks there. Also gives those tasks'
    seats, with the executors of one host side by side.
    """
    from pyspark import BarrierTaskContext, TaskContext

    executor, context = this_executor(lease), TaskContext.get()
    if not isinstance(context, BarrierTaskContext):
        return executor, []
    mine = _Seat(
        executor.key, context.partitionId(), list(executor.gpu_addresses), executor.host, executor.id, listens_on
    )
    said = filter(None, context.allGather(msgspec.json.encode(mine).decode()))
    seats = sorted((msgspec.json.decode(one, type=_Seat) for one in said), key=lambda seat: seat.partition)
    leaders = {seat.key: seat for seat in reversed(seats)}
    if leaders[executor.key].partition != mine.partition:
        return None, []
    addresses = tuple(dict.fromkeys(address for seat in seats if seat.key == executor.key for address in seat.gpus))
    if addresses and len(addresses) == lease.spec.gpus_per_executor:
        executor.write_note("gpus", " ".join(addresses))
    in_order = sorted(leaders.values(), key=lambda seat: (seat.host, len(seat.executor), seat.executor))
    return replace(executor, gpu_addresses=addresses), in_order


def _listening_for_a_moment(lease: Lease) -> tuple[str, int] | None:
    """Opens a port that only takes connections, so that a group's members can try their way to each other."""
    if lease.spec.group_size > 1 and lease.link:
        with suppress(OSError):
            address = lease.link.own_address()
            trial = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
            closing = threading.Timer(_SECONDS_OF_TRIAL, trial.close)
            closing.daemon = True
            closing.start()
            return address, trial.getsockname()[1]
    return None


def _is_reachable(seat: _Seat) -> bool:
    with suppress(OSError):
        if seat.listens_on:
            socket.create_connection(seat.listens_on, timeout=3).close()
            return True
    return False


def identify(lease: Lease) -> tuple[str]:
    time.sleep(_LINGER)
    return (this_executor(lease).key,)


def survey(lease: Lease, patient: bool = False) -> Survey | None:
    with leaving_task():
        executor, seats = _leader(lease, _listening_for_a_moment(lease))
        if executor is None:
            return None
        group, size = list[_Seat](), lease.spec.group_size
        if size > 1 and seats:
            first = [seat.key for seat in seats].index(executor.key) // size * size
            group = seats[first : first + size]
        unreachable = tuple(f"{seat.executor} on {seat.host}" for seat in group if not _is_reachable(seat))
        stamps = file_stamps(lease.spec)
        facts = gather(lease, executor, patient)
        if not lease.is_on_demand:  # else the launch may be hours away
            leave_probes(lease, executor, facts, stamps)
        versions = installed_versions()
        if facts.engine:
            versions.update(vLLM=facts.engine.version, torch=facts.engine.torch)
        versions["The GPU driver"] = facts.driver
        answer = lease.link and lease.link.ask(LeaseQuery(), Instructions, timeout=2)
        return Survey(
            facts,
            versions,
            bool(answer),
            profile(lease.spec, facts.model),
            tuple(seat.executor for seat in group),
            unreachable,
        )


def start(lease: Lease) -> ServerStatus | None:
    async def run(executor: Executor) -> ServerStatus:
        async with ensure(lease, executor, needs_own=True) as client:
            return client.status

    with leaving_task():
        executor, _ = _leader(lease)
        return None if executor is None else asyncio.run(run(executor))


def enlist(lease: Lease) -> None:
    """Starts the executor's supervisor if it has none. Its first heartbeat gets it a place in a group."""

    async def run() -> None:
        await (await connect_or_start(lease, this_executor(lease))).close()

    with suppress(SparkLLMError):
        asyncio.run(run())
    time.sleep(_LINGER)


def commits(lease: Lease) -> tuple[dict[str, str] | None]:
    return (repositories.resolve(lease.spec),)


def visit(lease: Lease, question: Inquire) -> tuple[str, ServerStatus | None]:
    """Returns the executor's id, and its server's status if it has one."""
    executor = this_executor(lease)
    if question.stop:
        executor.write_note(f"stopped-{lease.id}")
    status = asyncio.run(inquire(lease, executor, question))
    time.sleep(_LINGER)
    return executor.id, status
