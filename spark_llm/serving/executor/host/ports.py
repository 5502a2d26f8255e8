"""Ports, and a compile cache, that no other server on the host will pick.

Binding a port to test it is not enough: vLLM binds its own a minute later, and some versions share a port
without an error. So each choice is held as an abstract socket, which goes when its holder does.
"""

from __future__ import annotations

import fcntl
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from spark_llm.errors import ConfigError

# Below the range that the kernel gives to outgoing connections.
_FIRST_PORT = 21000
_PORTS_A_SLOT = 100
_SLOTS = 100


class Reservations:
    def __init__(self) -> None:
        self._held: list[socket.socket] = []
        self.slot = self._hold("slot", range(_SLOTS))
        self.internal_port = _FIRST_PORT + self.slot * _PORTS_A_SLOT + 10
        self._port: int | None = None
        self._cache_slot: int | None = None

    def cache_slot(self, root: str) -> int:
        """Reserves the first compile cache under `root` that no server holds, on any host that shares it."""
        if self._cache_slot is None:
            self._cache_slot = self.slot
            with suppress(OSError):  # a file system without locks
                os.makedirs(root, exist_ok=True)
                for number in itertools.count():
                    lock = os.open(f"{root}/.slot-{number}.lock", os.O_CREAT | os.O_RDWR, 0o600)
                    with suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        self._cache_slot = number
                        break
                    os.close(lock)
        return self._cache_slot

    def port(self, host: str, wanted: int | None) -> int:
        """Reserves the wanted port, or the next free one. It stays the same across restarts."""
        if self._port is None:
            first = wanted or self.internal_port - 10
            candidates = range(first, min(first + (100 if wanted else 10), 65536))
            self._port = self._hold("port", (port for port in candidates if _is_free(host, port)))
        return self._port

    def master_port(self) -> int:
        """Returns where a group's engines meet: the end of this server's range, which vLLM counts up from its start."""
        last = self.internal_port - 10 + _PORTS_A_SLOT - 1
        return next((port for port in range(last, last - 20, -1) if _is_free("", port)), last)

    def _hold(self, kind: str, numbers: Iterable[int]) -> int:
        for number in numbers:
            holder = socket.socket(socket.AF_UNIX)
            try:
                holder.bind(f"\0spark-llm-{kind}-{number}")
            except OSError:
                holder.close()
            else:
                self._held.append(holder)
                return number
        raise ConfigError(f"No free {kind} for the server. Check host and port in engine_args.")


def _is_free(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind((host, port))
        except OSError:
            return False
    return True


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def public_addresses() -> tuple[str, ...]:
    return tuple(address for address in _interfaces() if ipaddress.ip_address(address).is_global)


def _interfaces() -> dict[str, str]:
    """Returns the name of the interface for each of this host's addresses."""
    listed, families = psutil.net_if_addrs().items(), (socket.AF_INET, socket.AF_INET6)
    return {one.address.partition("%")[0]: name for name, own in listed for one in own if one.family in families}
