"""Drivers in processes of their own: killed, stopped, on Connect, or in a hostile environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from spark_llm import ConfigError
from tests.support import (
    ROOT,
    answers,
    control,
    executors,
    families,
    free_port,
    is_alive,
    numbered,
    program,
    running,
    simulated,
    simulated_endpoint,
    spark_session,
    wait_until,
    with_word,
)


def succeeds(text, **options):
    done = subprocess.run(program(text), capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stderr[-5000:]


def test_two_applications_do_not_cross_and_a_killed_driver_or_stopped_session_leaves_nothing(tmp_path):
    other = """
        with spark_session("local-cluster[1,1,1024]") as spark:
            simulated(spark, "shared-name").start()
            print("up", flush=True)
            time.sleep(600)
    """
    with running(program(other), tmp_path / "log") as driver:
        with spark_session("local[1]") as spark:
            llm = simulated(spark, "shared-name").start()
            wait_until(lambda: "up\n" in (tmp_path / "log").read_text(), 120)
            (ours,), processes = llm.servers(), families(llm)
            (theirs,) = [process for process in with_word("shared-name") if process.pid != ours.pid]
            reaper = theirs.parent().parent()
            their_processes, folder = (
                [reaper, *reaper.children(recursive=True)],
                Path(theirs.environ()["VLLM_RPC_BASE_PATH"]),
            )
            driver.kill()
            wait_until(lambda: not any(map(is_alive, their_processes)), 15)
            assert not folder.exists()
            assert answers(numbered(spark, 1, 1), llm.udf()("prompt")) == ["row 0"]
        wait_until(lambda: not any(map(is_alive, processes)), 15)
        assert not Path(ours.socket).parent.exists()
        with pytest.raises(ConfigError, match="SparkSession was stopped"):
            llm.udf()
        with spark_session("local[1]") as spark, llm:
            assert answers(numbered(spark, 1, 1), llm.udf()("prompt")) == ["row 0"]


def test_on_demand_with_an_executor_size_that_no_worker_has():
    conf = {"spark.executor.cores": "9", "spark.dynamicAllocation.enabled": "true"}
    with spark_session("local-cluster[1,1,1024]", conf) as spark, pytest.raises(ConfigError, match=r"executor\.cores"):
        simulated(spark, on_demand=True, startup_timeout=5).start()


@pytest.mark.parametrize("verb", ["generate", pytest.param("embed", marks=pytest.mark.slow)])
def test_a_call_goes_on_from_its_checkpoint_after_kill_9(tmp_path, verb):
    rows, store = 4000, tmp_path / "checkpoint"
    sim = {"speed": 1} if verb == "generate" else {"speed": 0.1, "kind": "embedding"}
    right = "row.prompt" if verb == "generate" else "pytest.approx(embedding(row.prompt, 384), abs=1e-6)"
    with simulated_endpoint(tmp_path, "--max-num-seqs", "16", **sim) as url:
        job = f"""
            import pytest
            from spark_llm import Endpoint
            from spark_llm.testing.model import embedding
            with spark_session("local[2]", {{"spark.log.level": "WARN"}}) as spark:
                df = numbered(spark, {rows}, 1, "[sim:tokens=8] ")
                llm = Endpoint({url!r}, max_concurrency=32)
                done = llm.{verb}(df, "{{prompt}}", checkpoint={str(store)!r}, checkpoint_interval=4)
                assert [row[-1] == {right} for row in done.collect()] == [True] * {rows}
        """
        with running(program(job), tmp_path / "log") as driver:
            wait_until(lambda: control(url)["sequences"] > 3000, 180)
            for process in psutil.Process(driver.pid).children(recursive=True):
                process.kill()
        assert "FileNotFoundException" not in (tmp_path / "log").read_text()
        first = control(url)
        control(url, "POST", speed=50)
        succeeds(job)
        an_interval = 4 * 200  # the engine answers at most 200 of these rows a second
        assert first["sequences"] < rows
        assert rows <= control(url)["sequences"] <= rows + 2 * an_interval
        assert len(list(store.rglob("*.parquet"))) < 50


@pytest.mark.slow
def test_on_demand_follows_dynamic_allocation_up_and_down():
    settings = {"enabled": "true", "shuffleTracking.enabled": "true", "executorIdleTimeout": "4s", "maxExecutors": "2"}
    conf = {f"spark.dynamicAllocation.{name}": value for name, value in settings.items()}
    with spark_session("local-cluster[2,1,1024]", conf) as spark:
        with pytest.raises(ConfigError, match="on_demand=True"):
            simulated(spark).start()
        with simulated(spark, "elastic", on_demand=True) as llm:
            assert not with_word("elastic")
            slow = numbered(spark, 14, 14, "[sim:delay=2] ")
            assert answers(slow, llm.udf()("prompt")) == [f"[sim:delay=2] {n}" for n in range(14)]
            assert len(llm.logs()) == 2
            wait_until(lambda: not executors() and not with_word("elastic"), 60)
            assert answers(numbered(spark, 1, 1), llm.udf()("prompt")) == ["row 0"]
            lazy = numbered(spark, 1, 1).select(llm.udf()("prompt"))
        wait_until(lambda: not executors(), 60)
        with pytest.raises(Exception, match="Spark is lazy"):
            lazy.collect()
        assert not with_word("elastic")


def test_spark_connect(tmp_path, tmp_path_factory):
    succeeds(
        f"""
        import pytest
        from pyspark.sql.functions import col
        from spark_llm import ConfigError, Endpoint, InferenceError, nearest, read_documents

        builder = SparkSession.builder.remote(TWO_EXECUTORS).config("spark.connect.grpc.binding.address", "127.0.0.1")
        for key, value in BASE_CONF.items():
            builder = builder.config(key, value)
        spark = builder.getOrCreate()
        assert ".connect." in type(spark).__module__
        df, rows = numbered(spark, 40, 4), [f"row {{n}}" for n in range(40)]
        with pytest.raises(InferenceError, match="max_tokens"), simulated(spark, "connected") as llm:
            assert len(llm.servers()) == len(with_word("connected")) == 2
            assert answers(df, llm.udf()("prompt")) == rows
            assert llm.stats().rows == 40
            spark.udf.register("typed", llm.udf(schema="said string"))
            assert spark.sql("select typed('x').said").first()[0] == "x"
            done = [llm.generate(df, "{{prompt}}", checkpoint=path) for path in (None, {str(tmp_path)!r})]
            (folder := Path({str(tmp_path_factory.mktemp("documents"))!r}, "files")).mkdir()
            for name, text in (("a.txt", "one two three four five six"), ("empty.md", "")):
                (folder / name).write_text(text)
            chunks = llm.chunk(read_documents(spark, folder), "text", tokens=4).collect()
            found = sorted(row.chunk.text if row.chunk else row.error.kind for row in chunks)
            assert found == ["empty", "four five six", "one two three"]
            lazy = df.select(llm.udf()("prompt"))
            df.select(llm.udf(max_tokens=10**6)("prompt")).collect()
        assert not with_word("connected")
        assert [answers(frame, col("answer")) for frame in done] == [rows, rows]
        with pytest.raises(Exception, match="Spark is lazy"):
            lazy.collect()

        assert not spark.catalog.listTables()
        with simulated_endpoint({str(tmp_path)!r}) as url, pytest.MonkeyPatch.context() as patch:
            patch.setattr(spark, "version", "3.5.0")  # which has no localCheckpoint
            result = Endpoint(url).generate(df, "{{prompt}}", cache=False)
            assert 40 <= sent(url) < 50
            assert (of(result), sent(url)) == (rows, 0)

        def refuse(*arguments, **options):
            raise RuntimeError("[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported on serverless compute.")

        type(df).persist = type(df).cache = type(df).localCheckpoint = refuse
        with simulated_endpoint({str(tmp_path)!r}) as url:
            llm = Endpoint(url)
            assert llm.estimate(df, "{{prompt}}").requests == 40
            with pytest.raises(ConfigError, match="Pass checkpoint="):
                llm.generate(df, "{{prompt}}")
            assert of(llm.generate(df, "{{prompt}}", checkpoint={str(tmp_path / "serverless")!r})) == rows
            assert nearest(df, df, k=1, text="prompt").where("left.id = right.id").count() == 40
        # The program must end by itself, with results in hand and no spark.stop().
        """
    )


@pytest.mark.slow
def test_the_verbs_of_many_steps_on_spark_connect(tmp_path):
    succeeds(
        f"""
        import pytest
        from spark_llm import ConfigError, Endpoint

        builder = SparkSession.builder.remote("local[2]").config("spark.connect.grpc.binding.address", "127.0.0.1")
        for key, value in BASE_CONF.items():
            builder = builder.config(key, value)
        spark = builder.getOrCreate()
        with simulated_endpoint({str(tmp_path)!r}) as url, pytest.MonkeyPatch.context() as patch:
            llm, df = Endpoint(url), numbered(spark, 40, 4)
            summary = llm.summarize(df, "{{prompt}}", "Sum up. [sim:tokens=9]", chunk_tokens=40)
            assert summary.first().summary.startswith("row 0")
            labelled = llm.classify(numbered(spark, 400, 2), "{{prompt}}", ["a", "b"], agreement=0.6)
            assert labelled.where("label is not null").count() == 400
            many = {{f"q{{n}}": llm.udf(f"{{n}} {{{{prompt}}}}") for n in range(18)}}
            wide = llm.with_columns(df.where("id = 0"), many)
            assert wide.first()[2:] == tuple(f"{{n}} row 0" for n in range(18))
            df, same = numbered(spark, 4, 1), "{{left.prompt}} {{right.prompt}}?"
            assert llm.deduplicate(df, same, threshold=0).groupBy("group").count().first()["count"] == 4
            patch.setattr(spark, "version", "3.5.0")
            with pytest.raises(ConfigError, match="Pass checkpoint="):
                llm.join(df, df, same)
            assert llm.join(df, df, same, threshold=0, checkpoint={str(tmp_path / "answers")!r}).count() == 16
        """
    )


def test_a_worker_that_renumbers_its_tasks_gpus_as_databricks_does(tmp_path):
    """Without a task profile or a resources file, an executor's GPUs are known only from its tasks."""
    (tmp_path / "renumbering.py").write_text(
        dedent("""
        import os
        from pyspark import TaskContext, daemon
        from pyspark.resource import ResourceInformation

        whole, told = os.environ["CUDA_VISIBLE_DEVICES"].split(","), TaskContext.resources

        def resources(context):
            addresses = told(context)["gpu"].addresses
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(whole[int(address)] for address in addresses)
            return {"gpu": ResourceInformation("gpu", [str(index) for index in range(len(addresses))])}

        TaskContext.resources = resources
        import spark_llm.serving.executor.host.executor
        spark_llm.serving.executor.host.executor._read_resources = lambda path: []
        daemon.manager()
        """)
    )
    succeeds(
        f"""
        from spark_llm.spark.settings import ClusterSettings
        ClusterSettings.allows_profiles = False
        conf = {{**pretend_gpus({str(tmp_path)!r}), "spark.task.resource.gpu.amount": "1"}}
        conf.update({{"spark.python.daemon.module": "renumbering", "spark.executorEnv.PYTHONPATH": {str(tmp_path)!r}}})
        with spark_session("local-cluster[1,2,1024]", conf) as spark, simulated(spark) as llm:
            assert sorted(llm.servers()[0].gpus) == ["4", "5"], llm.servers()
        """,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "4,5"},
    )


@pytest.fixture
def bare_environment(tmp_path):
    """An environment with our dependencies and without spark_llm."""
    folder = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder, packages


@pytest.mark.parametrize("way", ["--py-files", "--archives"])
@pytest.mark.slow
def test_executors_without_spark_llm_get_it_shipped(tmp_path, bare_environment, way):
    folder, packages = bare_environment
    job, python = "", folder / "bin/python"
    if way == "--py-files":
        shipped = shutil.make_archive(str(tmp_path / "library"), "zip", ROOT, "spark_llm")
        job = (
            "assert 'lacks spark_llm' in str(simulated(spark).check().errors); "
            f"spark.sparkContext.addPyFile({shipped!r})"
        )
        flags = ""
    else:
        shutil.copytree(ROOT / "spark_llm", packages / "spark_llm")
        with tarfile.open(tmp_path / "environment.tar.gz", "w:gz", compresslevel=1, dereference=True) as archive:
            for entry in folder.iterdir():
                archive.add(entry, entry.name)
        flags, python = f"--archives {tmp_path}/environment.tar.gz#environment", "./environment/bin/python"
    succeeds(
        f"""
        os.environ.update(PYSPARK_PYTHON={str(python)!r}, PYSPARK_SUBMIT_ARGS="{flags} pyspark-shell")
        with spark_session("local-cluster[1,1,1024]") as spark:
            {job}
            with simulated(spark) as llm:
                assert answers(numbered(spark, 1, 1), llm.udf()("prompt")) == ["row 0"]
                assert "environment/bin/python" in family(llm.servers()[0])[0].cmdline()[0]
        """,
        cwd=tmp_path,
    )


def test_executors_with_an_older_release_are_refused_by_name(tmp_path, bare_environment):
    folder, packages = bare_environment
    (packages / "spark_llm").mkdir()
    (packages / "spark_llm/__init__.py").write_text('__version__ = "0.1.0"')
    succeeds(
        f"""
        import pytest
        from spark_llm import ConfigError, Endpoint
        os.environ["PYSPARK_PYTHON"] = {str(folder / "bin/python")!r}
        with spark_session("local[1]") as spark, simulated_endpoint(".") as url:
            df, fix = numbered(spark, 1, 1), "Install spark-llm-batch 0[.]"
            with pytest.raises(ConfigError, match=f"has spark_llm 0.1.0, and the driver has .*{{fix}}"):
                simulated(spark).start()
            with pytest.raises(ConfigError, match=f"another release.*{{fix}}"):
                Endpoint(url).generate(df, "{{prompt}}")
            with pytest.raises(Exception, match=f"has spark_llm 0.1.0.*{{fix}}"):
                answers(df, Endpoint(url).udf()("prompt"))
        """,
        cwd=tmp_path,
    )


@pytest.mark.slow
def test_a_hostile_inherited_environment(tmp_path):
    long_folder = tmp_path / ("deep" * 40)
    long_folder.mkdir()
    dead_proxy = f"http://127.0.0.1:{free_port()}"
    hostile = {
        **dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), dead_proxy),
        **{"NO_PROXY": "", "no_proxy": "", "HOME": "/proc/nowhere", "TMPDIR": str(long_folder)},
        **{
            "VLLM_PORT": "tcp://127.0.0.1:1",
            "OPENSSL_FORCE_FIPS_MODE": "0",
            "OMP_NUM_THREADS": "1",
            "PATH": os.defpath,
        },
    }
    succeeds(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        engine_args = {"port": free_port(), "max_num_seqs": 999}
        with spark_session("local[1]") as spark, simulated(spark, engine_args=engine_args) as llm:
            assert None not in answers(numbered(spark, 1500, 1, "[sim:delay=0.3] "), llm.udf()("prompt"))
            assert llm.stats().retries == 0
            found = psutil.Process(llm.servers()[0].pid).environ()
            assert found["VLLM_PORT"].isdigit() and len(found["TMPDIR"]) < 60 and os.path.isdir(found["HOME"])
            assert not {"OPENSSL_FORCE_FIPS_MODE", "OMP_NUM_THREADS"} & set(found)
            assert "pyspark.zip" not in found.get("PYTHONPATH", "")
            assert found["PATH"].startswith(os.path.dirname(sys.executable))
        """,
        env={**os.environ, **hostile},
    )
