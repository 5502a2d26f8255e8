"""Reaches an executor's supervisor, and starts it under a lock if need be."""

from __future__ import annotations

import asyncio
import os
import pickle
import subprocess
import sys
import time

from spark_llm.errors import ServerStartError
from spark_llm.serving.executor.host.executor import Executor
from spark_llm.serving.executor.host.run_folder import RunFolder
from spark_llm.serving.executor.supervisor.protocol import MessageStream
from spark_llm.serving.spec import Lease

_WAIT_FOR_LOCK = 120.0


async def connect(folder: RunFolder) -> MessageStream | None:
    try:
        return MessageStream(*await asyncio.open_unix_connection(folder.control_socket))
    except (FileNotFoundError, ConnectionError):
        return None


async def connect_or_start(lease: Lease, executor: Executor) -> MessageStream:
    folder = RunFolder.of(executor, lease.spec)
    deadline = time.monotonic() + _WAIT_FOR_LOCK
    while time.monotonic() < deadline:
        if executor.read_note(f"stopped-{lease.id}") is not None:
            raise lease.stopped_error()
        if stream := await connect(folder):
            return stream
        if (lock := folder.lock()) is None:
            await asyncio.sleep(0.05)
            continue
        try:
            folder.end_orphans()
            _start_supervisor(lease, executor, folder, lock)
        finally:
            os.close(lock)
    raise ServerStartError(
        f"A supervisor on executor {executor.id} ({executor.host}) holds {folder.path} but does not answer. "
        "End the spark_llm.serving.executor.supervisor.reaper processes there, or restart the executor."
    )


def _start_supervisor(lease: Lease, executor: Executor, folder: RunFolder, lock: int) -> None:
    # With --py-files, spark_llm is on this worker's path and nowhere else.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment = {**os.environ, "PYTHONPATH": path, "SPARK_LLM_PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    # The lease holds secrets, so it goes by standard input. Standard error closes once the socket listens.
    complaint = subprocess.run(
        [sys.executable, "-W", "ignore", "-m", "spark_llm.serving.executor.supervisor.reaper"],
        input=pickle.dumps((lease, executor, folder)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=environment,
        pass_fds=[lock],
        start_new_session=True,
        check=False,
    ).stderr.decode(errors="replace")
    if "Traceback" in complaint or "No module named" in complaint:
        raise ServerStartError(
            f"The supervisor did not start on executor {executor.id} ({executor.host}): "
            f"{complaint.strip().splitlines()[-1]}\n"
            f"Install spark_llm and its dependencies for {sys.executable} there.\n{complaint[-2000:]}"
        )
