"""The executor that this Python worker belongs to."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from spark_llm.serving.spec import ServerSpec

_DEVICES = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Executor:
    id: str
    host: str
    pid: int
    started: float
    scratch: str | None = None
    """A folder that Spark deletes when the executor, or a local session, ends."""
    gpu_addresses: tuple[str, ...] = ()
    task_gpus: tuple[str, ...] = ()

    def unscoped(self, environment: Mapping[str, str]) -> Mapping[str, str]:
        """Databricks narrows a worker's CUDA_VISIBLE_DEVICES to its task's GPUs. The JVM's own is the executor's."""
        if not self.task_gpus or len(set(environment.get(_DEVICES, "").split(",")) - {""}) != len(set(self.task_gpus)):
            return environment
        try:
            whole = psutil.Process(self.pid).environ().get(_DEVICES)
        except psutil.Error:
            return environment
        others = {key: value for key, value in environment.items() if key != _DEVICES}
        return others if whole is None else {**others, _DEVICES: whole}

    def true_task_gpus(self, environment: Mapping[str, str]) -> tuple[str, ...]:
        """Returns the task's GPUs by the executor's own numbers.

        Where it narrows the variable, Databricks also numbers the task's addresses from 0.
        """
        narrowed, whole = environment.get(_DEVICES), self.unscoped(environment).get(_DEVICES)
        if narrowed is None or narrowed == whole:
            return self.task_gpus
        devices = (whole or "").split(",")
        return tuple(str(devices.index(one)) if one in devices else one for one in narrowed.split(","))

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.host} {self.id} {self.pid}".encode()).hexdigest()[:10]

    def is_alive(self) -> bool:
        # In local mode the JVM outlives the session.
        if self.id == "driver" and self.scratch and not os.path.isdir(self.scratch):
            return False
        return is_running(self.pid, self.started)

    def write_note(self, name: str, text: str = "") -> None:
        if self.scratch:
            with suppress(OSError):
                (Path(self.scratch) / f"spark-llm-{name}").write_text(text)

    def read_note(self, name: str) -> str | None:
        try:
            return (Path(self.scratch) / f"spark-llm-{name}").read_text() if self.scratch else None
        except OSError:
            return None


def start_time(pid: int) -> float:
    """Returns when a process began, in seconds after boot, which a step of the clock does not move."""
    return round(psutil.Process(pid).create_time() - psutil.boot_time(), 2)


def is_running(pid: int, started: float) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and abs(start_time(pid) - started) < 1.5
    except psutil.Error:
        return False
    except OSError:  # out of files, which says nothing about the process
        return True


def find_process() -> Executor:
    """Returns this worker's executor, with the GPUs that its JVM names."""
    ancestors = psutil.Process().parents()
    owner, arguments = psutil.Process(os.getppid()), []
    for ancestor in ancestors:
        with suppress(psutil.Error):
            if ancestor.name() == "java":
                owner, arguments = ancestor, ancestor.cmdline()
                break
    options = dict(itertools.pairwise(arguments))
    scratch = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
    name, host = options.get("--executor-id", "driver"), socket.gethostname()
    # Kubernetes' executors can keep this placeholder on their command line. Each pod has a name of its own.
    identity = host if name == "EXECID" else name, host, owner.pid, start_time(owner.pid)
    gpus = tuple(_read_resources(options.get("--resourcesFile")))
    return Executor(*identity, scratch if os.path.isdir(scratch) else None, gpus)


def find_executor(spec: ServerSpec, task_gpus: Sequence[str] = ()) -> Executor:
    """Returns the executor on which this task runs.

    A task sees only its own GPUs, so the executor's come from its JVM, or from the barrier's note.
    """
    executor = replace(find_process(), task_gpus=tuple(task_gpus))
    known = executor.gpu_addresses or spec.local_gpus or (executor.read_note("gpus") or "").split()
    return replace(executor, gpu_addresses=tuple(known or executor.true_task_gpus(os.environ)))


def _read_resources(path: str | None) -> list[str]:
    if path:
        with suppress(OSError, ValueError, KeyError, TypeError):
            for resource in json.loads(Path(path).read_text()):
                if resource["id"]["resourceName"] == "gpu":
                    return list(resource["addresses"])
    return []
