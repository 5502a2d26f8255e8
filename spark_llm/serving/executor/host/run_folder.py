"""The private folder of each server: its sockets, its log and its claim on GPUs."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import stat
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from spark_llm.errors import ServerStartError
from spark_llm.serving.executor.host.executor import Executor, is_running
from spark_llm.serving.spec import ServerSpec

# A socket's path may have 107 bytes, and vLLM names its own with 36. TMPDIR can be far too long for that.
_LONGEST_ROOT = 46
_FILES_NEEDED = 8


@dataclass(frozen=True)
class Claim:
    """What a running server holds, for others on the host to reckon with."""

    model: str
    spec_key: str
    application: str
    executor: str
    gpus: list[str]
    share: float | None
    pid: int
    started: float


def root() -> Path:
    chosen = os.environ.get("SPARK_LLM_RUN_DIR")
    parents = [chosen] if chosen else ["/tmp", "/var/tmp", "/dev/shm"]
    reason = ""
    for parent in parents:
        folder = Path(parent) / f"spark-llm-{os.getuid()}"
        try:
            folder.mkdir(0o700, exist_ok=True)
            found = folder.lstat()
            is_private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77
            if is_private and len(os.fsencode(folder)) <= _LONGEST_ROOT:
                return folder
        except OSError as error:
            reason = f" ({error.strerror})"
    raise ServerStartError(
        f"No private folder for the server's socket could be made in {', '.join(parents)}{reason}. "
        "Set spark.executorEnv.SPARK_LLM_RUN_DIR to a writable local folder of at most 25 characters."
    )


def problem() -> str | None:
    """Returns why a server's folder could not be made. It needs a few files, and a disk can run out of those too."""
    try:
        with tempfile.TemporaryDirectory(dir=(parent := root())) as trial:
            for number in range(_FILES_NEEDED):
                Path(trial, str(number)).touch()
    except ServerStartError as error:
        return str(error)
    except OSError as error:
        return _cannot_write(parent, error)
    return None


def _cannot_write(folder: Path, error: OSError) -> str:
    return (
        f"The server's sockets and log cannot be made in {folder}: {error.strerror}. Free space and inodes there "
        "(df -h, df -i), or set spark.executorEnv.SPARK_LLM_RUN_DIR to another local folder."
    )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.control_socket = str(path / "control.sock")
        self.engine_socket = str(path / "engine.sock")
        self.log = path / "engine.log"
        self._claim = path / "claim.json"
        self._locked_inode: int | None = None

    @classmethod
    def of(cls, executor: Executor, spec: ServerSpec) -> RunFolder:
        return cls(root() / f"{executor.key}-{spec.key}")

    def lock(self) -> int | None:
        """Returns a descriptor that holds the folder, or None if another process does. It dies with its holders."""
        try:
            self.path.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise ServerStartError(_cannot_write(self.path.parent, error)) from None
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return None
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), self.path.stat()):
                self._locked_inode = os.fstat(descriptor).st_ino
                return descriptor
        os.close(descriptor)
        return None

    def read_claim(self) -> Claim | None:
        try:
            return Claim(**json.loads(self._claim.read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def write_claim(self, claim: Claim | None) -> None:
        with suppress(OSError):
            if claim:
                self._claim.write_text(json.dumps(asdict(claim)))
            else:
                self._claim.unlink()

    def end_orphans(self) -> None:
        """Ends an engine whose supervisor and reaper were both killed. Only the holder of the lock may call it."""
        claim = self.read_claim()
        # A pid is not given out again while a group still bears it, so a stranger with it means no orphans.
        if claim and (is_running(claim.pid, claim.started) or not psutil.pid_exists(claim.pid)):
            with suppress(OSError):
                os.killpg(claim.pid, signal.SIGKILL)
        self.write_claim(None)

    def touch(self) -> None:
        """Cleaners of /tmp go by age."""
        with suppress(OSError):
            for path in self.path.iterdir():
                os.utime(path)

    def is_ours(self) -> bool:
        """Returns whether the path still leads to the folder that we locked, and not to a successor's."""
        try:
            return self.path.stat().st_ino == self._locked_inode
        except OSError:
            return False

    def remove(self) -> None:
        if self.is_ours():
            shutil.rmtree(self.path, ignore_errors=True)


def claims() -> list[Claim]:
    """Returns the servers that this user runs on this host. Folders that nobody holds are cleared on the way."""
    found = []
    for path in root().iterdir():
        folder = RunFolder(path)
        if not path.is_dir() or not os.path.exists(folder.control_socket):
            continue
        if (descriptor := folder.lock()) is not None:
            folder.end_orphans()
            folder.remove()
            os.close(descriptor)
        elif claim := folder.read_claim():
            found.append(claim)
    return found
