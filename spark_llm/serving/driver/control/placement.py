"""Which executors share a server, and where an executor's requests go when its server is full or does not work."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping, Sequence

from spark_llm.transport.driver_link import Peer, PeerList, Role, ServerStatus

Statuses = Mapping[str, ServerStatus]
"""By executor."""
_GONE = ("lost", "stopping", "stopped")
_CAN_ANSWER = ("ready", "starting", "idle")
MOST_PEERS = 16
_SECONDS_TO_ENLIST = 30


def helpers_of(executor: str, statuses: Statuses) -> list[ServerStatus]:
    """Returns the servers that may take this executor's waiting requests.

    All take the same steps round a ring, so none has more than MOST_PEERS helpers, or more guests. The steps are
    scattered, since executors with neighbouring numbers tend to be busy together.
    """
    ring = [name for name, one in statuses.items() if one.takes_requests and one.state in _CAN_ANSWER]
    if executor not in ring:
        return []
    steps = random.Random(0).sample(range(1, len(ring)), min(MOST_PEERS, len(ring) - 1))
    return [statuses[ring[(ring.index(executor) + step) % len(ring)]] for step in steps]


class Placement:
    """Its owner holds a lock around every use."""

    def __init__(self, count_executors: Callable[[], int] = int) -> None:
        self._count_executors = count_executors
        self._groups: list[list[str]] = []
        self._roles: dict[str, Role] = {}
        self._patience = 0.0
        self._hopeless_since: float | None = None

    def add_groups(self, executors: Sequence[str], size: int, patience: float, statuses: Statuses) -> None:
        """Forms groups of the executors that have no place yet.

        A group waits `patience` seconds for a lost member's replacement.
        """
        self._patience = patience
        new = [name for name in executors if self.role_of(name, statuses) is None]
        for start in range(0, len(new) - size + 1, size):
            group = new[start : start + size]
            self._roles.update((name, Role(len(self._groups), rank)) for rank, name in enumerate(group))
            self._groups.append(group)

    def has_unheard_executors(self, statuses: Statuses) -> bool:
        """Returns whether some executor has sent no heartbeat.

        Such an executor has no supervisor, since no task has run there.
        """
        return self._count_executors() > sum(one.state not in _GONE for one in statuses.values())

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    @property
    def is_hopeless(self) -> bool:
        """Whether the last executor that asked for a server found none that could ever answer."""
        return self._hopeless_since is not None

    def vacancies(self, statuses: Statuses) -> list[str]:
        """Returns the members that are gone.

        Each keeps its place until another executor comes, since it may only be slow.
        """
        return [name for name in self._roles if name in statuses and statuses[name].state in _GONE]

    def role_of(self, executor: str, statuses: Statuses) -> Role | None:
        """Returns an executor's place in a group, or None. A newcomer takes the first vacancy."""
        if executor not in self._roles and (vacancies := self.vacancies(statuses)):
            role = self._roles[executor] = self._roles.pop(vacancies[0])
            self._groups[role.group][role.rank] = executor
        return self._roles.get(executor)

    def head_of(self, executor: str, statuses: Statuses) -> ServerStatus | None:
        role = self._roles.get(executor)
        return statuses.get(self._groups[role.group][0]) if role else None

    def peers_for(self, executor: str, statuses: Statuses) -> PeerList:
        servers = [one for one in statuses.values() if one.takes_requests and one.state not in _GONE]
        usable = [one for one in servers if one.state in _CAN_ANSWER and one.executor != executor]
        if (head := self.head_of(executor, statuses)) and head.state == "ready" and head in usable:
            usable = [head]
        elif len(usable) > MOST_PEERS:
            usable = random.Random(executor).sample(usable, MOST_PEERS)
        peers: list[Peer] = [one.peer for one in usable if one.peer]
        if usable or any(one.state != "failed" for one in servers):
            self._hopeless_since = None
            return PeerList(peers)
        self._hopeless_since = self._hopeless_since or time.monotonic()
        heads = [statuses.get(group[0]) for group in self._groups]
        awaits_a_head = any(one is None or one.state in _GONE or not one.takes_requests for one in heads)
        waited = time.monotonic() - self._hopeless_since
        if awaits_a_head and waited < self._patience:
            return PeerList()
        if waited < _SECONDS_TO_ENLIST and self.has_unheard_executors(statuses):
            return PeerList()
        failures = [one.trouble for one in servers if one.executor != executor]
        return PeerList(why_none="\n".join(["No other server is left.", *failures[:1]]))
