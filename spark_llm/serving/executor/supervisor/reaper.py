"""The detached parent of a supervisor. It kills one that has frozen, and after any end it clears up."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import sys
import traceback

from spark_llm.serving.executor.engine import process_tree

_LEAST_SILENCE = 15
_MOST_SILENCE = 30


def main() -> None:
    lease, executor, folder = pickle.load(sys.stdin.buffer)
    # The worker waits for this process, so the real work goes on in a child that nobody has to reap.
    if os.fork():
        os._exit(0)
    process_tree.adopt_orphans()
    listening, pulse = socket.socketpair()
    pulse.setblocking(False)
    supervisor = os.fork()
    if not supervisor:
        try:
            from spark_llm.serving.executor.supervisor.daemon import supervise

            supervise(lease, executor, folder, pulse)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: os.kill(supervisor, signal.SIGTERM))
    pulse.close()
    if _falls_silent(listening, min(max(lease.stall_timeout, _LEAST_SILENCE), _MOST_SILENCE)):
        os.kill(supervisor, signal.SIGKILL)
    os.waitpid(supervisor, 0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    process_tree.end_descendants(grace=2)
    folder.remove()


def _falls_silent(pipe: socket.socket, seconds: float) -> bool:
    """Returns True when the pipe has been silent for so long, and False once it closes.

    It counts waits, not the clock, so a pause of the whole host is no silence.
    """
    silent = 0
    while silent < seconds:
        if not select.select([pipe], [], [], 1)[0]:
            silent += 1
        elif socket.recv_fds(pipe, 1 << 16, 1)[0]:  # a connection that comes with it stays open until we end
            silent = 0
        else:
            return False
    return True


if __name__ == "__main__":
    main()
