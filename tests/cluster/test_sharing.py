"""Servers with free room take the requests that wait on other executors."""

import psutil
import pytest

from spark_llm.spark.settings import ClusterSettings
from tests.cluster.test_faults import SLOW, SMALL, no_task_fails
from tests.support import (
    answers,
    control,
    families,
    in_background,
    numbered,
    prompts,
    sent,
    simulated,
    total,
    wait_until,
    with_word,
)

ROWS = 400
EXPECTED = [f"{SLOW}{n}" for n in range(ROWS)]


def one_partition(spark, llm, **options):
    return answers(numbered(spark, ROWS, 1, SLOW), llm.udf(cache=False, **options)("prompt"))


def helper_at_work(llm):
    """Waits until both servers have requests, and returns the one whose executor has no task."""
    wait_until(lambda: all(control(server)["in_flight"] for server in llm.servers()), 60)
    (idle,) = [status.executor for status in llm._backend.fleet.control.refresh() if not status.tasks]
    return next(server for server in llm.servers() if server.executor == idle)


@pytest.mark.core
def test_one_partition_uses_both_servers_and_pays_for_each_row_once(spark, caplog):
    with simulated(spark, **SMALL) as llm:
        for server in llm.servers():
            sent(server)
        found = one_partition(spark, llm, details=True)
        fewer, more = sorted(map(sent, llm.servers()))
        assert [answer.value for answer in found] == EXPECTED
        assert (fewer + more, fewer > ROWS / 5) == (ROWS, True)
        assert llm.stats().forwarded in (fewer, more)
        assert llm.stats().completion_tokens == sum(answer.completion_tokens for answer in found) == 20 * ROWS
        assert "repartition" not in caplog.text

        job = in_background(lambda: answers(numbered(spark, 500, 1, "[sim:delay=600] "), llm.udf()("prompt")))
        helper_at_work(llm)
        spark.sparkContext.cancelAllJobs()
        assert "cancel" in str(job.exception())
        wait_until(lambda: not total(llm, "in_flight"))


def test_embeddings_are_shared_too(spark):
    with simulated(spark, **{**SMALL, "sim": {"speed": 0.05, "kind": "embedding"}}) as llm:
        assert [len(vector) for vector in answers(numbered(spark, 640, 1), llm.embed_udf()("prompt"))] == [384] * 640
        assert llm.stats().forwarded


def test_a_helper_that_crashes_dies_or_refuses_costs_no_row(spark):
    faults = (
        lambda helper: control(helper, "POST", fail_rate=1, status=400),
        lambda helper: psutil.Process(helper.pid).kill(),
        lambda helper: psutil.Process(helper.pid).parent().kill(),
    )
    with no_task_fails(spark), simulated(spark, **SMALL) as llm:
        for number, fault in enumerate(faults):
            job = in_background(lambda: one_partition(spark, llm))
            fault(helper := helper_at_work(llm))
            assert job.result() == EXPECTED
            if number == 0:
                assert control(helper, "GET")["refused"]
                control(helper, "DELETE")


def test_a_row_that_kills_servers_is_not_handed_round(spark):
    texts = [*EXPECTED[:300], "[sim:crash]", *EXPECTED[301:]]
    with simulated(spark, **SMALL) as llm:
        assert answers(prompts(spark, texts), llm.udf()("prompt")) == [*texts[:300], None, *texts[301:]]
        assert llm.stats().forwarded
        assert sorted(log.count("a simulated crash") for log in llm.logs(1000).values()) == [0, 4]


def test_on_demand_no_server_starts_only_to_help(spark):
    with simulated(spark, on_demand=True, idle_timeout=2, **SMALL) as llm:
        wait_until(lambda: answers(numbered(spark, 8, 4), llm.udf(cache=False)("prompt")) and len(llm.servers()) == 2)
        wait_until(lambda: not with_word("sim"))
        late = "[sim:delay=3] "  # the backlog lasts for longer than it takes to wake a server that may be woken
        assert answers(numbered(spark, 130, 1, late), llm.udf()("prompt")) == [f"{late}{n}" for n in range(130)]
        assert sorted(log.count("INFO Simulating") for log in llm.logs().values()) == [1, 2]


@pytest.mark.slow
def test_an_idle_server_of_a_fixed_cluster_wakes_for_a_long_backlog(spark):
    with simulated(spark, idle_timeout=2, **SMALL) as llm:
        wait_until(lambda: not with_word("sim"))
        answers(numbered(spark, 200, 1, "[sim:delay=3] "), llm.udf()("prompt"))
        assert llm.stats().forwarded


def test_on_an_encrypting_cluster_rows_stay_and_the_fix_is_named(spark, monkeypatch, caplog):
    monkeypatch.setattr(ClusterSettings, "encrypts_traffic", True)
    with simulated(spark, **SMALL) as llm:
        assert one_partition(spark, llm) == EXPECTED
        assert llm.stats().forwarded == 0
        assert not [
            one for process in families(llm) for one in process.net_connections("tcp") if one.status == "LISTEN"
        ]
    assert "1 of 2 servers were idle" in caplog.text
    assert "df.repartition(4)" in caplog.text
