"""What `stats()` and the log say of how full the servers are."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest
from pyspark.sql import functions as F

from spark_llm import Endpoint
from spark_llm.spark.session_settings import tuned
from tests.support import answers, control, numbered, simulated, simulated_endpoint

JOBS = {
    "healthy": ({}, 12, 220, 0),
    # Rows pile up while a worker starts. On a busy machine, those alone would fill a server of 12 for some seconds.
    "starved": ({}, 48, 70, 0.2),
    "short of cache": ({"kv_tokens": 700}, 16, 110, 0),
    "a few long answers": ({}, 12, 3, 0),
}


def test_a_starved_server_and_one_short_of_cache_get_their_line_and_others_none(spark, caplog):
    def run(name):
        sim, sequences, rows, pause = JOBS[name]
        tokens = 1800 if rows == 3 else 100
        df = numbered(spark, rows, 1, f"[sim:tokens={tokens}] ")
        if pause:
            df = df.mapInPandas(lambda batches: (time.sleep(pause * len(one)) or one for one in batches), df.schema)
        with simulated(spark, name, sim={"speed": 1, **sim}, engine_args={"max_num_seqs": sequences}) as llm:
            df.select(llm.udf()(F.col("prompt"))).collect()
            return llm.stats(), llm._backend.monitor().progress._said

    with tuned(spark, {"spark.sql.execution.arrow.maxRecordsPerBatch": "1"}), ThreadPoolExecutor(len(JOBS)) as pool:
        found = dict(zip(JOBS, pool.map(run, JOBS), strict=True))
    said = {name: warned for name, (_, warned) in found.items()}
    assert said == {"healthy": set(), "starved": {"input"}, "short of cache": {"cache"}, "a few long answers": set()}
    assert caplog.text.count("starved: their tasks bring rows") == caplog.text.count("short of KV cache") == 1

    healthy, starved, short, _ = (stats for stats, _ in found.values())
    assert healthy.full_share > 0.5
    assert starved.full_share < 0.2
    assert (healthy.preemptions, short.preemptions > 0) == (0, True)
    assert short.kv_cache_usage > 0.7 > healthy.kv_cache_usage
    assert max(one.tokens_a_second for one in healthy.history) == pytest.approx(1500, rel=0.6)
    assert len(ElementTree.fromstring(f"<p>{healthy._repr_html_()}</p>").findall("svg/polyline")) == 2


@pytest.mark.parametrize("is_ours", [True, False], ids=["ServerManager", "Endpoint"])
def test_a_long_queue_is_no_timeout(spark, tmp_path, is_ours):
    """The KV cache holds a few rows, so that 384 of them would wait for several times the timeout."""
    prefix, sim = "word " * 99, {"speed": 8, "kv_tokens": 870}
    with ExitStack() as stack:
        if is_ours:
            llm = stack.enter_context(simulated(spark, "small-cache", sim=sim))
        else:
            llm = Endpoint(stack.enter_context(simulated_endpoint(tmp_path, **sim)))
        assert answers(numbered(spark, 400, 8, prefix), llm.udf(timeout=2)("prompt")) == [
            f"{prefix}{n}" for n in range(400)
        ]
        assert llm.stats().retries == 0
        if is_ours:
            assert control(llm.servers()[0])["peak_in_flight"] < 150
