"""Ending whole process trees."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from contextlib import suppress

import psutil

_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes orphaned descendants our children, so that none escapes by outliving its parent."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants(grace: float) -> None:
    _signal(_living(), signal.SIGTERM)
    _signal(_living(), signal.SIGCONT)
    if _wait(grace):
        return
    # Python's resource tracker frees /dev/shm once the others are gone, if it gets a moment.
    _signal([process for process in _living() if not _is_tracker(process)], signal.SIGKILL)
    # A process inside the GPU's driver can take seconds to die, and holds its memory until then.
    for _ in range(120):
        if _wait(0.5):
            return
        _signal(_living(), signal.SIGKILL)


def cpu_seconds() -> float:
    total = 0.0
    for process in _living():
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # with ended children, such as compilers
    return total


def _living() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _wait(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _is_tracker(process: psutil.Process) -> bool:
    try:
        return "resource_tracker" in " ".join(process.cmdline())
    except psutil.Error:
        return False
