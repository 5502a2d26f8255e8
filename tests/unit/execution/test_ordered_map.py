import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_llm.execution.ordered_map import Bounds, Handler, OrderedMap


def window(handle, width, bounds=None, size=1):
    @asynccontextmanager
    async def open_handler():
        yield Handler(handle, lambda: width)

    return OrderedMap(open_handler, lambda item: size, lambda result: 1, bounds or Bounds())


@given(st.lists(st.lists(st.integers(0, 6), max_size=12), max_size=8), st.integers(1, 9), st.integers(1, 30))
def test_every_item_comes_back_once_in_order_within_the_bounds(delays, width, held_items):
    batches = [[(b, i, turns) for i, turns in enumerate(batch)] for b, batch in enumerate(delays)]
    handled, active, peak, read, given_back = [], 0, 0, 0, 0

    async def handle(item):
        nonlocal active, peak
        active += 1
        peak = max(peak, active)
        for _ in range(item[2]):
            await asyncio.sleep(0)
        active -= 1
        handled.append(item)
        return ("done", item)

    def source():
        nonlocal read
        for batch in batches:
            assert read - given_back < held_items
            read += len(batch)
            yield batch

    results = []
    for batch in window(handle, width, Bounds(held_items=held_items)).run(source()):
        results.append(batch)
        given_back += len(batch)
    assert results == [[("done", item) for item in batch] for batch in batches]
    assert sorted(handled) == [item for batch in batches for item in batch]
    assert peak <= width


def test_a_slow_row_does_not_hold_up_later_batches():
    others_done, finished = asyncio.Event(), []

    async def handle(item):
        if item == 0:
            await asyncio.wait_for(others_done.wait(), 20)
        finished.append(item)
        if len(finished) == 199:
            others_done.set()
        return item

    batches = [[n, n + 1] for n in range(0, 200, 2)]
    assert list(window(handle, 4).run(batches)) == batches
    assert finished[-1] == 0


def test_large_rows_narrow_the_window():
    active = peak = 0

    async def handle(item):
        nonlocal active, peak
        active += 1
        peak = max(peak, active)
        await asyncio.sleep(0.001)
        active -= 1

    list(window(handle, 50, Bounds(active_bytes=300), size=100).run([list(range(40))]))
    assert peak == 3


def test_an_error_reaches_the_caller_and_cancels_the_rest():
    cancelled, threads = [], threading.active_count()

    async def handle(item):
        if item == 3:
            raise KeyError("broken")
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(item)

    with pytest.raises(KeyError, match="broken"):
        list(window(handle, 4).run([[0, 1, 2, 3, 4]]))
    assert sorted(cancelled) == [0, 1, 2]
    assert threading.active_count() <= threads


def test_for_a_reader_who_may_stop_the_width_grows_with_the_run():
    active, widths = 0, []

    async def handle(item):
        nonlocal active
        widths.append(active := active + 1)
        await asyncio.sleep(0.001)
        active -= 1

    @asynccontextmanager
    async def open_handler():
        yield Handler(handle, lambda: 40, first_width=10)

    list(OrderedMap(open_handler, lambda item: 1, lambda result: 1).run([list(range(400))], flush=lambda: None))
    assert max(widths[:40]) == 10
    assert max(widths) == 40
