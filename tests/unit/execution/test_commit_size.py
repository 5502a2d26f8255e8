from spark_llm.execution.sending import commit_size
from spark_llm.serving.driver.backends import Capacity

SERVER = Capacity(servers=1, slots=8, sequences=32, window=48)


def test_a_commit_takes_half_an_interval_of_quick_answers():
    assert commit_size(SERVER, interval=180, speed=100, last=5000, unevenness=1) == 9000


def test_slow_answers_never_shrink_a_commit_below_what_fills_the_servers():
    assert commit_size(SERVER, interval=6, speed=0.1, last=96, unevenness=1) >= 2 * SERVER.window
