"""Parses files in a process of its own, so that one which crashes or hangs a parser costs only itself.

As a program, it reads pickled files from its input and writes their Documents to its output, until the input ends.
"""

from __future__ import annotations

import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import suppress

from spark_llm import limits
from spark_llm.operators.documents import formats
from spark_llm.operators.documents.formats import Document

_MOST_NESTED_CALLS = 100_000  # each tag that a page never closes adds a few


class ParserProcess:
    """It starts at the first file, and ends with the process that owns it."""

    def __init__(self, seconds: int = limits.DOCUMENT_SECONDS) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._seconds = seconds

    def parse(self, path: str, content: bytes) -> Document:
        if self.process is None or self.process.poll() is not None:
            self.close()
            command = [sys.executable, "-m", __name__, str(self._seconds)]
            # A thread of a numerical library would take its stack out of the cap on memory.
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        process = self.process
        assert process.stdin and process.stdout
        try:
            pickle.dump((path, content), process.stdin)
            process.stdin.flush()
            found = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            is_hung = process.wait() == -signal.SIGALRM
            what = f"took over {self._seconds} seconds" if is_hung else "crashed or ran out of memory"
            return Document.failed("parser_failed", f"The parser {what} on this file. Save it anew, or split it.")
        except BaseException:  # else the next file would get this one's text
            self.close()
            raise
        if isinstance(found, ImportError):
            raise found
        return Document(*found)

    def close(self) -> None:
        if self.process:
            self.process.kill()
            with suppress(BrokenPipeError), self.process:
                pass
        self.process = None


def _serve(seconds: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    cap = limits.PARSER_MEMORY_BYTES if most == resource.RLIM_INFINITY else min(most, limits.PARSER_MEMORY_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (cap, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(_MOST_NESTED_CALLS)
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as results, suppress(EOFError):
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library may print
        while True:
            path, content = pickle.load(sys.stdin.buffer)
            signal.alarm(seconds)  # it ends the process even inside a library's C code
            try:
                pickle.dump(tuple(formats.parse(path, content)), results)
            except ImportError as error:
                pickle.dump(error, results)
            signal.alarm(0)
            results.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
