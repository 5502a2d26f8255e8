import asyncio

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from spark_llm.transport import clocks
from spark_llm.transport.clocks import RequestClocks

TIMEOUT = 10


class SimulatedTime(asyncio.SelectorEventLoop):
    """Jumps to the next timer in place of waiting for it."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self._selector.select = lambda seconds: setattr(self, "now", self.now + (seconds or 0)) or []

    def time(self):
        return self.now

    monotonic = time


def run(main):
    loop = SimulatedTime()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clocks, "time", loop)
        try:
            return loop.run_until_complete(main())
        finally:
            loop.close()


async def outcomes(seconds_of_work, at_once, *, reports_its_queue, apart=0.01):
    """Whether each request is answered by a server that works on so many at once, in their order."""
    timer, places, waiting = RequestClocks(), asyncio.Semaphore(at_once), set()
    in_flight = set()

    def report():
        timer.waiting_share = len(waiting) / len(in_flight) if waiting and reports_its_queue else 0

    async def request(number, seconds):
        await asyncio.sleep(number * apart)
        waiting.add(number)
        in_flight.add(number)
        try:
            with timer.start(TIMEOUT) as clock:
                report()
                async with places:
                    waiting.remove(number)
                    report()
                    await asyncio.sleep(seconds)
        except asyncio.TimeoutError:
            return False
        finally:
            waiting.discard(number)
            in_flight.remove(number)
            report()
        timer.note_answer(clock.sent_at)
        return True

    return await asyncio.gather(*(request(*one) for one in enumerate(seconds_of_work)))


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.sampled_from([0.5, 3, 9, 10_000]), max_size=25), st.integers(1, 5))
@example([10_000, 10_000, 9, 9, 9], 2)
def test_a_request_times_out_only_by_its_own_work_however_long_the_queue(seconds, at_once):
    assert run(lambda: outcomes(seconds, at_once, reports_its_queue=True)) == [one < TIMEOUT for one in seconds]


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.sampled_from([0.5, 3, 9]), max_size=40), st.integers(1, 5))
def test_without_metrics_the_answers_show_that_the_queue_moves(seconds, at_once):
    assert all(run(lambda: outcomes(seconds, at_once, reports_its_queue=False)))


def test_requests_that_were_sent_together_may_be_served_in_any_order():
    async def main():
        timer = RequestClocks()

        async def request(answered_at):
            with timer.start(TIMEOUT) as clock:
                await asyncio.sleep(answered_at)
            timer.note_answer(clock.sent_at)
            return answered_at

        return await asyncio.gather(*map(request, (24, 16, 8)))

    assert run(main) == [24, 16, 8]


def test_a_queue_that_stands_still_times_out_and_newer_answers_do_not_excuse_an_old_request():
    assert run(lambda: outcomes([10_000, 1, 1], 1, reports_its_queue=False)) == [False] * 3
    assert run(lambda: outcomes([30, *[3] * 20], 2, reports_its_queue=False, apart=1)) == [False, *[True] * 20]
