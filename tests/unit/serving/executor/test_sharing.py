import asyncio
import random
from collections import Counter

from hypothesis import example, given, settings
from hypothesis import strategies as st

from spark_llm.serving.driver.control.placement import MOST_PEERS, helpers_of
from spark_llm.serving.executor.routing.backlog import Backlog
from spark_llm.transport.http import Attempt
from spark_llm.transport.limiter import Limiter
from spark_llm.transport.messages import Failure, Reply, Request
from spark_llm.transport.retries import Dispatcher
from tests.unit.serving.executor.test_peers import statuses


class Server:
    """Stands for the executor's own server, or for a helper. It answers with the request, unless it has a fault."""

    def __init__(self, places, turns=1, fault=200):
        self.places, self.turns, self.fault = places, turns, fault
        self.got, self.open, self.peak, self.answered = [], 0, 0, 0

    async def ready(self):
        return 0

    async def send(self, request):
        self.got.append(request.body)
        self.open += 1
        self.peak = max(self.peak, self.open)
        try:
            for _ in range(self.turns):
                await asyncio.sleep(0)
        finally:
            self.open -= 1
        self.answered += self.fault == 200
        return None if self.fault is None else Reply(self.fault, request.body if self.fault == 200 else b"")

    async def post(self, request):
        return Attempt(*(await self.send(request))[:2])


def backlog_of(own, helpers, counts=None):
    dispatcher = Dispatcher(own, Limiter(own.places), Counter())
    return Backlog(
        dispatcher, lambda: {one: one.places - one.open for one in helpers}, Counter() if counts is None else counts
    )


async def send_all(backlog, bodies):
    return await asyncio.wait_for(asyncio.gather(*(backlog.send(Request("/", body)) for body in bodies)), 20)


SIZES = st.tuples(st.integers(1, 8), st.integers(1, 20))


@settings(derandomize=True)
@given(
    st.integers(0, 120),
    SIZES,
    st.lists(
        st.tuples(SIZES, st.sampled_from([200, 200, 200, 400, 500, None, Failure.TIMED_OUT, Failure.POISON_ROW])),
        max_size=5,
    ),
)
@example(60, (2, 9), [((4, 1), 200), ((4, 1), None), ((4, 1), 500)])
def test_any_helpers_give_the_replies_of_one_server_and_nothing_is_answered_twice(rows, own, others):
    own, helpers, counts = Server(*own), [Server(*size, fault) for size, fault in others], Counter()
    bodies = [b"%d" % number for number in range(rows)]
    assert asyncio.run(send_all(backlog_of(own, helpers, counts), bodies)) == [Reply(200, body) for body in bodies]
    assert sorted(body for one in (own, *helpers) if one.fault == 200 for body in one.got) == sorted(bodies)
    assert max(Counter(body for one in helpers for body in one.got).values(), default=1) == 1
    assert counts["forwarded"] == rows - len(own.got)
    assert all(one.peak <= one.places for one in (own, *helpers))
    if rows >= sum(one.places for one in (own, *helpers)):
        assert all(one.peak == one.places for one in (own, *helpers)), "no room stays free while requests wait"


@settings(derandomize=True)
@given(st.sets(st.integers(0, 39)), st.integers(0, 12))
def test_cancelled_requests_give_their_places_back(cancelled, turns):
    own, helper = Server(3, 4), Server(3, 4)

    async def run():
        backlog = backlog_of(own, [helper])
        sending = [asyncio.create_task(backlog.send(Request("/", b"%d" % number))) for number in range(40)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for number in cancelled:
            sending[number].cancel()
        await asyncio.wait(sending, timeout=5)
        assert all(sending[n].result().body == b"%d" % n for n in set(range(40)) - cancelled)
        own.peak = helper.peak = 0
        await send_all(backlog, [b"later"] * 20)

    asyncio.run(run())
    assert (own.peak, helper.peak) == (3, 3)


def test_a_run_of_equal_beginnings_stays_on_one_server_and_all_servers_work():
    rng, servers = random.Random(0), [Server(8, turns) for turns in (5, 3, 7)]
    system, documents = rng.randbytes(3000), [rng.randbytes(1000) for _ in range(100)]
    bodies = [system + document + b"question %d" % number for document in documents for number in range(6)]
    asyncio.run(send_all(backlog_of(servers[0], servers[1:]), bodies))
    computed = [len({body[:4000] for body in server.got}) for server in servers]
    assert sum(computed) <= len(documents) + 3
    assert min(computed) > 15


def test_a_run_too_long_for_one_server_is_shared():
    own, helper = Server(8, 5), Server(8, 5)
    bodies = [letter * 1000 + b"%d" % number for letter, count in ((b"a", 20), (b"b", 1000)) for number in range(count)]
    asyncio.run(send_all(backlog_of(own, [helper]), bodies))
    assert min(len(own.got), len(helper.got)) > 200


def test_a_row_that_crashed_a_helper_reaches_no_other_server():
    own, helpers = Server(1, 10), [Server(1, 1, Failure.POISON_ROW), Server(0)]
    helpers[0].answered = 1

    async def run():
        backlog = backlog_of(own, helpers)
        await send_all(backlog, [b"first", b"poison"])
        helpers[0].places, helpers[1].places = 0, 5
        return await send_all(backlog, [b"second", b"poison"])

    assert asyncio.run(run())[1].status == Failure.POISON_ROW
    assert [one.got for one in (own, *helpers)] == [[b"first", b"second"], [b"poison"], []]


def test_a_helper_that_refuses_at_once_does_not_starve_one_that_works():
    own, broken, good = Server(4, 10), Server(4, 1, 400), Server(4, 10)
    asyncio.run(send_all(backlog_of(own, [broken, good]), [b"%d" % number for number in range(400)]))
    assert len(good.got) > 150


def test_a_thousand_executors_have_few_peers_each_and_still_reach_the_idle_ones():
    cluster = statuses(**{str(number): "ready" for number in range(1000)})
    helpers = {name: [one.executor for one in helpers_of(name, cluster)] for name in cluster}
    assert all(len(set(names) - {name}) == len(names) == MOST_PEERS for name, names in helpers.items())
    assert set(Counter(name for names in helpers.values() for name in names).values()) == {MOST_PEERS}
    for busy in (list(cluster)[:250], random.Random(0).sample(list(cluster), 250)):
        assert len({*busy, *(name for one in busy for name in helpers[one])}) > 970


def test_only_servers_that_can_answer_are_helpers():
    cluster = statuses("abcd", a="ready", b="idle", c="failed", d="lost", follower="ready")
    assert [one.executor for one in helpers_of("a", cluster)] == ["b"]
    assert helpers_of("a", statuses(a="ready")) == []
