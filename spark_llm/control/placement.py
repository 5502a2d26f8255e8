"""Which executors share a server, and where an executor's requests go when it has no server that works."""

from __future__ import annotations

import random
import time
from collections.abc import Mapping, Sequence

from spark_llm.transport.driver_link import Peer, PeerList, Role, ServerStatus

Statuses = Mapping[str, ServerStatus]
"""By executor."""
_GONE = ("lost", "stopping", "stopped")
_CAN_ANSWER = ("ready", "starting", "idle")
_MOST_PEERS = 16


class Placement:
    """Its owner holds a lock around every use."""

    def __init__(self, groups: Sequence[Sequence[str]] = (), patience: float = 0.0) -> None:
        """`patience` is the seconds for which a group waits for a lost member's replacement."""
        self._groups = [list(group) for group in groups]
        self._roles = {name: Role(at, rank) for at, group in enumerate(groups) for rank, name in enumerate(group)}
        self._patience = patience
        self._hopeless_since: float | None = None

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    def vacancies(self, statuses: Statuses) -> list[str]:
        """The members that are gone. Each keeps its place until another executor comes, since it may only be slow."""
        return [name for name in self._roles if name in statuses and statuses[name].state in _GONE]

    def role_of(self, executor: str, statuses: Statuses) -> Role | None:
        """A newcomer takes the first vacancy."""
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
        elif len(usable) > _MOST_PEERS:
            usable = random.Random(executor).sample(usable, _MOST_PEERS)
        peers: list[Peer] = [one.peer for one in usable if one.peer]
        if usable or any(one.state != "failed" for one in servers):
            self._hopeless_since = None
            return PeerList(peers)
        self._hopeless_since = self._hopeless_since or time.monotonic()
        heads = [statuses.get(group[0]) for group in self._groups]
        awaits_a_head = any(one is None or one.state in _GONE or not one.takes_requests for one in heads)
        if awaits_a_head and time.monotonic() - self._hopeless_since < self._patience:
            return PeerList()
        failures = [one.trouble for one in servers if one.executor != executor]
        return PeerList(why_none="\n".join(["No other server is left.", *failures[:1]]))
