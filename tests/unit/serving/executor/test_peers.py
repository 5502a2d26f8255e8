import asyncio
import pickle

import pytest

from spark_llm.serving.driver.control.placement import Placement
from spark_llm.serving.executor.supervisor import peer_links
from spark_llm.serving.executor.supervisor.protocol import Hello, Join
from spark_llm.stats import Counts
from spark_llm.transport.driver_link import Peer, Role, ServerStatus
from spark_llm.transport.messages import Sender, ServerInfo


def test_a_peer_must_prove_the_key_and_can_send_no_pickle():
    heard, ended = [], asyncio.Event()

    async def serve(stream):
        heard.extend([message async for message in stream.receive()])
        await stream.close()
        ended.set()

    async def run():
        server, peer = await peer_links.listen("127.0.0.1", lambda: b"key", serve)
        assert await peer_links.connect(peer, b"wrong") is None
        stream = await peer_links.connect(peer, b"key")
        for message in (Join(), Hello(pickle.dumps("a lease"), Sender()), Join()):
            stream.send(message)
            await asyncio.sleep(0.05)  # so that each is a block of its own
        await stream.close()
        await ended.wait()
        server.close()

    asyncio.run(run())
    assert heard == [Join()]


def statuses(heads="", **states):
    def status(name, state):
        found = ServerStatus(name, name, "h", state, ServerInfo("m"), Counts(), [], 0, "", peer=Peer(name, 1))
        found.takes_requests, found.trouble = name in (heads or states), f"{name} has failed"
        return found

    return {name: status(name, state) for name, state in states.items()}


@pytest.mark.parametrize(
    ("others", "peers", "goes_on"),
    [
        ({"b": "ready", "c": "idle", "d": "lost"}, "bc", True),
        ({"b": "waiting"}, "", True),
        ({"b": "failed", "c": "lost"}, "", False),
    ],
)
def test_a_failed_servers_requests_go_to_those_that_are_left(others, peers, goes_on):
    found = Placement().peers_for("a", statuses(a="failed", **others))
    assert "".join(peer.host for peer in found.peers) == peers
    assert (found.why_none is None) == goes_on


def test_an_executor_that_has_no_supervisor_yet_is_waited_for():
    assert Placement(lambda: 2).peers_for("a", statuses(a="failed")).why_none is None


def test_a_follower_sends_to_its_head_and_while_that_is_gone_to_the_others():
    groups = Placement()
    groups.add_groups("ab", 2, 60, {})
    groups.add_groups("acbd", 2, 60, {})  # after the cluster has grown
    assert groups.peers_for("b", statuses("ac", a="ready", b="ready", c="ready")).peers == [Peer("a", 1)]
    without_head = statuses("ac", a="lost", b="idle", c="ready", d="ready")
    assert groups.peers_for("b", without_head).peers == [Peer("c", 1)]
    assert groups.role_of("new", without_head) == Role(0, 0)
    assert groups.role_of("spare", without_head) is None
    assert groups.role_of("a", without_head) is None
