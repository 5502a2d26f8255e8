"""What the small jobs do on an executor."""

from __future__ import annotations

import asyncio
import json
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata

from spark_llm._version import __version__
from spark_llm.engine.identity import ModelProfile, profile
from spark_llm.errors import leaving_task
from spark_llm.host.executor import Executor, find_executor
from spark_llm.host.facts import HostFacts, gather
from spark_llm.host.spec import Lease
from spark_llm.supervisor.client import ensure, inquire
from spark_llm.supervisor.protocol import Inquire
from spark_llm.transport.driver_link import Instructions, LeaseQuery, ServerStatus

# Long enough for Spark to hand the other tasks to other executors.
_LINGER = 0.15


@dataclass(frozen=True)
class Survey:
    facts: HostFacts
    versions: dict[str, str | None]
    reaches_driver: bool
    profile: ModelProfile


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


def _leader(lease: Lease) -> Executor | None:
    """In a barrier, one task speaks for each executor, and knows the GPUs of all the tasks there."""
    from pyspark import BarrierTaskContext, TaskContext

    executor, context = this_executor(lease), TaskContext.get()
    if not isinstance(context, BarrierTaskContext):
        return executor
    mine = json.dumps([executor.key, context.partitionId(), executor.gpu_addresses])
    here = [task for task in map(json.loads, filter(None, context.allGather(mine))) if task[0] == executor.key]
    if context.partitionId() != min(task[1] for task in here):
        return None
    addresses = tuple(dict.fromkeys(address for task in here for address in task[2]))
    if addresses and len(addresses) == lease.spec.gpus_per_executor:
        executor.write_note("gpus", " ".join(addresses))
    return replace(executor, gpu_addresses=addresses)


def identify(lease: Lease) -> tuple[str]:
    time.sleep(_LINGER)
    return (this_executor(lease).key,)


def survey(lease: Lease, patient: bool = False) -> Survey | None:
    with leaving_task():
        if (executor := _leader(lease)) is None:
            return None
        facts, versions = gather(lease.spec, executor, patient), installed_versions()
        if facts.engine:
            versions.update(vLLM=facts.engine.version, torch=facts.engine.torch)
        versions["The GPU driver"] = facts.driver
        answer = lease.link and lease.link.ask(LeaseQuery(), Instructions, timeout=2)
        return Survey(facts, versions, bool(answer), profile(lease.spec, facts.model))


def start(lease: Lease) -> ServerStatus | None:
    async def run(executor: Executor) -> ServerStatus:
        async with ensure(lease, executor) as client:
            return client.status

    with leaving_task():
        executor = _leader(lease)
        return None if executor is None else asyncio.run(run(executor))


def visit(lease: Lease, question: Inquire) -> tuple[str, ServerStatus | None]:
    """The executor's id, and its server's status if it has one."""
    executor = this_executor(lease)
    if question.stop:
        executor.write_note(f"stopped-{lease.id}")
    status = asyncio.run(inquire(lease, executor, question))
    time.sleep(_LINGER)
    return executor.id, status
