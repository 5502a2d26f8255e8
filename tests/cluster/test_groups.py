"""One simulated server over both executors."""

import psutil
import pytest

from spark_llm import ConfigError, ServerStartError
from tests.cluster.test_faults import SMALL, mid_job, no_task_fails
from tests.support import executors, families, is_alive, numbered, of, sent, simulated, wait_until


def members(llm):
    return sorted(llm.servers(), key=lambda server: server.rank)


@pytest.mark.core
def test_a_group_answers_as_one_server_and_restarts_as_one(spark, tmp_path):
    df = numbered(spark, 40, 4)
    with no_task_fails(spark), simulated(spark, executors_per_server=2, **SMALL) as llm:
        head, follower = members(llm)
        assert [(one.group, one.rank, one.state) for one in (head, follower)] == [(0, 0, "ready"), (0, 1, "ready")]
        words = " ".join(psutil.Process(follower.pid).cmdline())
        assert "--tensor-parallel-size 2 --pipeline-parallel-size 2" in words
        assert "--nnodes 2 --node-rank 1" in words
        assert "Following as rank 1" in llm.logs()[follower.executor]

        sent(head)
        df.selectExpr("'the same' as prompt").select(llm.udf()("prompt")).collect()
        assert sent(head) == 1, "both members' tasks share one cache"

        with mid_job(spark, llm):
            psutil.Process(follower.pid).kill()
        assert llm.stats().restarts == 1
        assert not psutil.pid_exists(head.pid)
        llm.generate(df, "{prompt}", checkpoint=tmp_path)
        processes = families(llm)
    assert not [process for process in processes if is_alive(process)]
    with simulated(spark, on_demand=True, **SMALL) as alone:
        assert of(alone.generate(df, "{prompt}", checkpoint=tmp_path, max_requests=0))[7] == "row 7"


def test_a_lost_executors_replacement_joins_without_a_task_of_the_job(spark):
    with simulated(spark, executors_per_server=2, **SMALL) as llm:
        head, follower = members(llm)
        executors()[follower.executor].kill()

        def restarted_group():
            now = members(llm)  # once, since the killed follower still seems ready for some seconds
            return [one.state for one in now] == ["ready"] * 2 and now[0].pid != head.pid and now

        assert wait_until(restarted_group, 90)[1].executor != follower.executor
        assert of(llm.generate(numbered(spark, 2, 2), "{prompt}")) == ["row 0", "row 1"]


def test_a_start_that_fails_on_the_follower_gives_its_cause(spark, tmp_path):
    with simulated(spark, executors_per_server=2) as llm:
        follower = members(llm)[1]
    (tmp_path / ",".join(follower.gpus)).write_text("OSError: No space left on device")
    with pytest.raises(ServerStartError, match=rf"(?s)its follower on executor {follower.executor} .*disk_full"):
        simulated(spark, executors_per_server=2, sim={"fail_with": tmp_path / "{gpus}"}).start()


def test_groups_that_cannot_be_formed_are_refused(spark):
    with pytest.raises(ConfigError, match="2 executors cannot be divided into groups of executors_per_server=3"):
        simulated(spark, executors_per_server=3).start()
    with pytest.raises(ConfigError, match="must start together"):
        simulated(spark, executors_per_server=2, on_demand=True)
