import _thread
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from pyspark.errors import PythonException
from pyspark.sql.functions import col

from spark_llm import ConfigError, ServerManager, ServerStartError, testing
from spark_llm.serving.driver.control import listener
from spark_llm.serving.driver.fleet import Fleet
from spark_llm.transport.driver_link import DriverLink
from tests.support import (
    answers,
    control,
    documents,
    executors,
    families,
    free_port,
    in_background,
    is_alive,
    numbered,
    sent,
    simulated,
    wait_until,
    with_word,
)


@pytest.mark.core
def test_each_executor_gets_one_server_on_its_own_gpus_and_stop_ends_everything(spark, caplog):
    with simulated(spark) as llm:
        servers, processes = llm.servers(), families(llm)
        assert sorted(server.gpus for server in servers) == [("0", "1"), ("2", "3")]
        for server in servers:
            engine = psutil.Process(server.pid)
            assert engine.environ()["CUDA_VISIBLE_DEVICES"] == ",".join(server.gpus)
            assert "--tensor-parallel-size 2" in " ".join(engine.cmdline())
            assert f"on GPUs [{','.join(server.gpus)}]" in llm.logs()[server.executor]
            assert sent(server) == 1  # the one that shows it to be ready

        assert answers(numbered(spark, 200, 4), llm.udf()("prompt")) == [f"row {n}" for n in range(200)]
        assert all(control(server)["requests"] for server in servers)
        answers(numbered(spark, 100, 1), llm.udf("one {prompt}")())
        llm.stats()
        assert "idle" not in caplog.text

        for server in servers:
            control(server, "DELETE")
        done = llm.generate(numbered(spark, 200, 1, "[sim:delay=0.5] "), "{prompt}", system="The same for all")
        assert [control(server)["requests"] for server in servers] == [100, 100]
        lazy = numbered(spark, 4, 4).withColumn("answer", llm.udf()("prompt"))
        assert "ready" in llm._repr_html_()
    llm.stop()
    assert not [process for process in processes if is_alive(process)]
    assert not [server for server in servers if Path(server.socket).parent.exists()]
    assert answers(done, col("answer"))[7] == "[sim:delay=0.5] 7"
    assert (llm.servers(), llm.stats().rows) == ([], 500)
    with pytest.raises(PythonException, match="Spark is lazy"):
        lazy.collect()
    with pytest.raises(Exception, match="Spark is lazy"):
        lazy.rdd.collect()


@pytest.mark.slow
def test_rows_of_100_kb_fit_an_executor_of_1_gb(spark, tmp_path):
    before = set(executors())
    with simulated(spark) as llm:
        done = llm.generate(documents(spark, 5000, 2), "{prompt}", max_tokens=1, checkpoint=tmp_path)
    assert done.where("answer = string(id) and length(prompt) > 99000").count() == 5000
    assert set(executors()) == before


def test_a_bad_configuration_is_refused_before_any_job(spark):
    jobs = spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs()
    with pytest.raises(ConfigError, match=r"(?s)gpu_memory_utilization.*tensor_parallel_size=2"):
        simulated(spark, engine_args={"gpu_memory_utilization": 1.5, "tensor_parallel_size": 4}).start()
    assert spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs() == jobs


def test_one_failed_server_raises_its_root_cause_at_once_and_the_other_is_stopped(spark):
    script = (
        'if [ "$CUDA_VISIBLE_DEVICES" = 0,1 ]; then sleep 2; echo "OSError: No space left on device"; seq 300; '
        'echo "RuntimeError: Engine core initialization failed."; exit 1; fi; exec "$@"'
    )
    command = ["sh", "-c", script, "sh", *testing.command(start_delay=3000)]
    with pytest.raises(ServerStartError) as caught:
        ServerManager(spark, "sim", command=command).start()
    head, cause, fix, evidence = str(caught.value).splitlines()
    assert "did not start: it exited with status 1" in head
    assert (cause.split(":")[0], "HF_HOME" in fix) == ("Cause (disk_full)", True)
    assert evidence == "Evidence: OSError: No space left on device"


@pytest.mark.slow
def test_the_startup_timeout_allows_for_progress_but_not_for_none(spark, caplog):
    with simulated(spark, sim={"start_delay": 8}, startup_timeout=5):
        assert "load" in caplog.text
    with pytest.raises(ServerStartError, match=r"(?s)no progress for 1 s.*startup_timeout"):
        simulated(spark, sim={"start_delay": 3000}, startup_timeout=1).start()
    spin = "import os, sys, time\nwhile time.process_time() < 5: pass\nos.execv(sys.argv[1], sys.argv[1:])"
    with ServerManager(
        spark, "sim", command=[sys.executable, "-c", spin, *testing.command()], startup_timeout=4
    ) as llm:
        assert len(llm.servers()) == 2  # a silent start that uses the CPU is making progress


def test_ctrl_c_during_start_ends_the_half_started_servers(spark):
    in_background(lambda: wait_until(lambda: len(with_word("sim")) == 2, 60) and _thread.interrupt_main())
    with pytest.raises(KeyboardInterrupt):
        simulated(spark, sim={"start_delay": 3000}).start()


def test_a_cell_run_again_reuses_the_servers_and_another_spec_must_fit_beside_them(spark):
    first = simulated(spark).start()
    again = simulated(spark).start()
    assert [server.pid for server in again.servers()] == [server.pid for server in first.servers()]
    with pytest.raises(ConfigError, match=r"Running there: sim \(this session, pid \d+.*stop_all"):
        simulated(spark, "another").start()
    ServerManager.stop_all(spark)
    assert not with_word("sim")
    with first:
        assert answers(numbered(spark, 2, 1), first.udf()("prompt")) == ["row 0", "row 1"]


def test_an_adoption_that_fails_leaves_the_servers_running(spark, monkeypatch):
    with simulated(spark) as first:
        pids, second = [server.pid for server in first.servers()], simulated(spark)
        monkeypatch.setattr(Fleet, "start_servers", lambda fleet: 1 / 0)
        with pytest.raises(ServerStartError):
            second.start()
        second.stop()
        assert answers(numbered(spark, 2, 2), first.udf()("prompt")) == ["row 0", "row 1"]
        assert [server.pid for server in first.servers()] == pids


def test_two_models_at_once_without_crosstalk_or_clashes_and_one_serves_outside_callers(spark):
    port, half = free_port(), {"gpu_memory_utilization": 0.4}
    public = {**half, "host": "127.0.0.1", "port": port, "served_model_name": "public"}
    chat, embedder = (
        simulated(spark, engine_args=public),
        simulated(spark, "embedder", sim={"kind": "embedding"}, engine_args=half),
    )
    with chat, embedder:
        df = numbered(spark, 20, 2).withColumn("said", chat.udf()("prompt"))
        assert [len(vector) for vector in answers(df, embedder.embed_udf()("said"))] == [384] * 20
        environments = [psutil.Process(server.pid).environ() for server in chat.servers() + embedder.servers()]
        for name in ("VLLM_PORT", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "VLLM_RPC_BASE_PATH"):
            assert len({environment[name] for environment in environments}) == 4
        urls = {server.url for server in chat.servers()}
        assert len(urls) == 2
        (first,) = [server for server in chat.servers() if server.url == f"http://127.0.0.1:{port}"]
        assert (first.api_key in repr(first), embedder.servers()[0].api_key) == (False, None)
        with openai.OpenAI(base_url=f"{first.url}/v1", api_key=first.api_key) as client:
            assert client.models.list().data[0].id == "public"
        assert httpx.get(f"{urls.pop()}/v1/models", trust_env=False).status_code == 401


def test_secrets_stay_private(spark):
    secrets = {"env": {"HF_TOKEN": "hf_secret_token"}, "engine_args": {"api_key": "secret_api_key"}}
    command = ["sh", "-c", 'echo "token $HF_TOKEN key $VLLM_API_KEY"; exec "$@"', "sh", *testing.command()]
    with ServerManager(spark, "sim", command=command, **secrets) as llm:
        df = numbered(spark, 2, 1).withColumn("answer", llm.udf()("prompt"))
        assert df.count() == len(df.collect())
        api = f"{spark.sparkContext.uiWebUrl}/api/v1/applications/{spark.sparkContext.applicationId}"
        shown = [
            httpx.get(f"{api}/{page}", trust_env=False, timeout=60).raise_for_status().text
            for page in ("environment", "sql", "jobs")
        ]
        shown += [process.cmdline() for process in families(llm)]
        shown += [llm, llm.servers(), llm.logs(), llm.check(), llm._backend.lease, df._jdf.queryExecution().toString()]
        assert "token [hidden] key [hidden]" in str(llm.logs())
        assert "secret_token" not in str(shown)
        assert "secret_api_key" not in str(shown)

        server = llm.servers()[0]
        folder = Path(server.socket).parent
        assert [path.stat().st_mode & 0o77 for path in (folder.parent, folder, folder / "engine.log")] == [0, 0, 0]
        assert not psutil.Process(server.pid).net_connections("inet")
        if os.geteuid() == 0:  # only root can become another user; the modes above are what decides
            connect = (
                f"use Socket; socket(S, AF_UNIX, SOCK_STREAM, 0); connect(S, sockaddr_un('{server.socket}')) or die $!"
            )
            for attempt in (
                ["cat", folder / "engine.log"],
                ["cat", f"/proc/{server.pid}/environ"],
                ["perl", "-e", connect],
            ):
                done = subprocess.run(
                    attempt, user=65534, group=65534, extra_groups=[], cwd="/", capture_output=True, text=True
                )
                assert "Permission denied" in done.stderr


def test_small_jobs_stand_in_when_the_driver_cannot_be_reached(spark, monkeypatch, caplog):
    monkeypatch.setattr(
        listener, "open_link", lambda cluster: DriverLink("127.0.0.1", free_port(), b"unheard", "nobody")
    )
    with simulated(spark) as llm:
        answers(numbered(spark, 40, 4), llm.udf()("prompt"))
        assert (llm.stats().rows, len(llm.logs())) == (40, 2)
        assert caplog.text.count("cannot reach the driver") == 1


def test_an_idle_server_frees_the_gpu_is_sent_nothing_and_wakes_on_use(spark):
    with simulated(spark, idle_timeout=4, sim={"log_rate": 50_000}) as llm:
        server = llm.servers()[0]
        time.sleep(1.5)
        assert control(server)["requests"] == 1
        wait_until(lambda: not with_word("sim"))
        assert {server.state for server in llm.servers()} == {"idle"}
        logs = sorted(Path(server.socket).parent.glob("engine.log*"))
        assert [log.stat().st_size <= 4 << 20 for log in logs] == [True, True]
        assert len(llm.logs(5)[server.executor].splitlines()) == 5
        assert answers(numbered(spark, 2, 1), llm.udf()("prompt")) == ["row 0", "row 1"]
