import math

from hypothesis import given, settings
from hypothesis import strategies as st

from spark_llm.serving.executor.routing.window import Window
from spark_llm.transport.messages import Request, ServerInfo

CEILING = 384


def after_seconds(window, runs, pace, seconds, start=0, offered=CEILING):
    """Returns the requests in flight each second, on an engine that can run so many and answers `pace` a second."""
    in_flight = []
    for second in range(start, start + seconds):
        in_flight.append(sent := int(min(window.size, offered)))
        metrics = {"num_requests_running": min(sent, runs), "num_requests_waiting": max(0, sent - runs)}
        window.observe(second + 1, {**metrics, "generation_tokens": second + 1}, int(pace * (second + 1)), sent)
    return in_flight


@settings(derandomize=True)
@given(st.integers(1, 256), st.integers(1, 256), st.sampled_from([None, 1000, 1_000_000]), st.floats(0.5, 4))
def test_the_window_settles_a_little_above_what_the_engine_runs(first, later, cache_tokens, pace):
    window = Window(ServerInfo("m", window=CEILING, cache_tokens=cache_tokens))
    window.note_request(Request("/", b"word" * 500))
    for runs, start in ((first, 0), (later, 30)):
        settled = after_seconds(window, runs, pace, 30, start)[-5:]
        assert all(runs < sent <= 2 * runs + 10 for sent in settled), settled


def test_before_any_answer_it_goes_by_the_kv_cache():
    window = Window(ServerInfo("m", window=CEILING, cache_tokens=40_000))
    window.note_request(Request("/", b"word" * 4000))
    assert window.size == 20


def test_a_trickle_of_requests_and_an_earlier_job_leave_it_wide():
    window = Window(ServerInfo("m", window=CEILING))
    after_seconds(window, 2, 1, 10, offered=3)
    assert window.size == math.inf
    assert after_seconds(window, 2, 1, 10, 10)[-1] == 4
    for second in (21, 22):
        window.observe(second, {}, 20, 0)
    assert window.size == math.inf


def test_requests_count_as_waiting_only_while_the_engine_makes_progress():
    window, metrics = Window(ServerInfo("m")), {"num_requests_running": 1, "num_requests_waiting": 3}
    for second, tokens, share in ((1, 10, 0.75), (2, 10, 0)):
        window.observe(second, {**metrics, "generation_tokens": tokens}, 0, 4)
        assert window.waiting_share == share


def test_requests_of_many_rows_leave_a_backlog_as_single_rows_do():
    window = Window(ServerInfo("m", window=CEILING))
    window.note_request(Request("/", b"texts", rows=32))
    assert CEILING < 32 * window.size < 4 * CEILING, "a task keeps four times the ceiling in flight"
