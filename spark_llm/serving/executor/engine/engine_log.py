"""The engine's output: always drained, free of secrets, bounded on disk and in memory."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from spark_llm.serving.spec import SECRET_NAME

FILE_BYTES = 4 << 20
UNSHIPPED_BYTES = 64 << 20
_MEMORY_BYTES = 2 << 20
_PHASES = (
    ("download", re.compile(rb"Downloading|Using model weights format")),
    ("load", re.compile(rb"Starting to load model|Loading (?:safetensors|pt|weights|model)")),
    ("compile", re.compile(rb"torch\.compile|Dynamo bytecode|Compiling a graph|Capturing (?:CUDA graph|cudagraph)")),
)
_PERCENT = re.compile(rb"(\d{1,3})%(?:\|| Completed)")


class EngineLog:
    def __init__(self, path: Path) -> None:
        self.is_shipped = False
        self.phase = "start"
        self.percent: int | None = None
        self._path = path
        self._lock = threading.Lock()
        self._recent = bytearray()
        self._unshipped = bytearray()
        self._run_bytes = 0
        self._file_bytes = 0
        self._secrets: list[bytes] = []
        self._reader: threading.Thread | None = None

    def follow(self, pipe: IO[bytes], environment: Mapping[str, str]) -> None:
        self._secrets = [
            os.fsencode(value) for name, value in environment.items() if SECRET_NAME.search(name) and len(value) > 5
        ]
        self.phase, self.percent, self._run_bytes = "start", None, 0
        self._reader = threading.Thread(target=self._drain, args=(pipe,), daemon=True)
        self._reader.start()

    def finish(self) -> None:
        if self._reader:
            self._reader.join(2)

    def note(self, text: str) -> None:
        self._write(f"[spark_llm] {text}\n".encode())

    def this_run(self) -> str:
        with self._lock:
            return self._recent[max(0, len(self._recent) - self._run_bytes) :].decode(errors="replace")

    def tail(self, lines: int) -> str:
        with self._lock:
            text = self._recent[-(256 << 10) :].decode(errors="replace")
        return "\n".join(line[:1000] for line in text.splitlines()[-lines:]) if lines else ""

    def take_new(self, most: int) -> bytes:
        """Returns what has not been taken before."""
        with self._lock:
            taken = bytes(self._unshipped[:most])
            del self._unshipped[:most]
        return taken

    def put_back(self, data: bytes) -> None:
        with self._lock:
            self._unshipped[:0] = data

    def _drain(self, pipe: IO[bytes]) -> None:
        rest = b""
        with pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                # Whole lines, so that a secret is never split between two writes.
                data = rest + chunk.replace(b"\r", b"\n")
                for secret in self._secrets:
                    data = data.replace(secret, b"[hidden]")
                cut = max(data.rfind(b"\n") + 1, len(data) - 4096)
                data, rest = data[:cut], data[cut:]
                self._write(data)
                if self.phase != "serve":
                    self._find_phase(data)
        self._write(rest + b"\n" if rest else b"")

    def _find_phase(self, data: bytes) -> None:
        for line in data.splitlines():
            for phase, pattern in _PHASES:
                # Settings are echoed at the start, and name what comes later.
                if phase != self.phase and len(line) < 300 and b"WARNING" not in line and pattern.search(line):
                    self.phase, self.percent = phase, None
            if self.phase != "start" and (percent := _PERCENT.search(line)):
                self.percent = int(percent[1])

    def _write(self, data: bytes) -> None:
        with self._lock:
            self._recent += data
            self._run_bytes += len(data)
            del self._recent[:-_MEMORY_BYTES]
            if self.is_shipped:
                self._unshipped += data
                del self._unshipped[:-UNSHIPPED_BYTES]
            # A full disk must not stop the draining, or the engine would freeze on its pipe.
            with suppress(OSError):
                if self._file_bytes + len(data) > FILE_BYTES:
                    self._file_bytes = 0
                    self._path.replace(self._path.with_suffix(".log.1"))
                with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    self._file_bytes += file.write(data)
