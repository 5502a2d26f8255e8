import signal
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import pytest
from pyspark import StorageLevel
from pyspark.sql import functions as F

from spark_llm import Endpoint, ServerLostError, SparkLLMError
from spark_llm.checkpoint.executor_store import Store
from spark_llm.execution.sending import Sending
from spark_llm.operators.labels import labelling
from spark_llm.operators.labels.cascade.loop import find_rule
from spark_llm.operators.matching.judge import Judge
from spark_llm.serving.executor.host.executor import find_executor
from spark_llm.serving.spec import ServerSpec
from spark_llm.spark import executor_copies
from tests.support import (
    answers,
    control,
    executors,
    families,
    family,
    in_background,
    is_alive,
    numbered,
    of,
    prompts,
    simulated,
    simulated_endpoint,
    total,
    wait_until,
)
from tests.verbs import VERBS, numbered_table

ROWS = 600
SLOW = "[sim:tokens=20] "
SMALL = {"engine_args": {"max_num_seqs": 16}, "sim": {"speed": 1}}


@contextmanager
def no_task_fails(spark):
    """Looks only at the block's own stages, since the tasks of an earlier test's failed job can outlive that test."""
    context = spark.sparkContext._jsc.sc()
    first = context.dagScheduler().nextStageId()
    yield
    context.listenerBus().waitUntilEmpty()
    stages = [
        context.statusStore().taskList(one, 0, 1000) for one in range(first, context.dagScheduler().nextStageId())
    ]
    tasks = [stage.apply(index) for stage in stages for index in range(stage.size())]
    errors = [task.errorMessage().get() for task in tasks if task.status() == "FAILED"]
    assert tasks
    assert not errors, errors[0]


@contextmanager
def mid_job(spark, llm):
    """Yields a server that is busy, then checks that every row got its own answer."""
    server = next(one for one in llm.servers() if one.rank == 0)
    before = control(server)["requests"]
    job = in_background(lambda: answers(numbered(spark, ROWS, 4, SLOW), llm.udf(cache=False)("prompt")))
    wait_until(lambda: control(server)["requests"] > before + 30, 60)
    yield server
    assert job.result() == [f"{SLOW}{n}" for n in range(ROWS)]


def test_a_killed_server_is_restarted_with_no_row_lost_and_no_task_failed(spark):
    with no_task_fails(spark), simulated(spark, **SMALL) as llm:
        with mid_job(spark, llm) as server:
            (core,) = psutil.Process(server.pid).children()
            psutil.Process(server.pid).kill()
        assert not is_alive(core)
        assert llm.stats().restarts == 1


def test_a_killed_supervisor_or_reaper_or_both_are_taken_over_cleanly(spark):
    with no_task_fails(spark), simulated(spark, **SMALL) as llm:
        for victims in (slice(1, 2), slice(0, 1), slice(0, 2)):
            with mid_job(spark, llm) as server:
                engine = psutil.Process(server.pid)
                processes = family(server)
                for process in [engine.parent().parent(), engine.parent()][victims]:
                    process.kill()
            assert not [process for process in processes if is_alive(process)]


@pytest.mark.slow
def test_a_frozen_supervisor_is_replaced(spark):
    with simulated(spark, stall_timeout=5, **SMALL) as llm:
        with mid_job(spark, llm) as server:
            processes = family(server)
            psutil.Process(server.pid).parent().suspend()
        assert not [process for process in processes if is_alive(process)]


def test_a_hung_or_frozen_server_is_restarted_and_a_slow_one_is_not(spark):
    with simulated(spark, stall_timeout=2, **SMALL) as llm:
        for server in llm.servers():
            control(server, "POST", speed=0.02)
        assert answers(prompts(spark, ["[sim:tokens=16]"]), llm.udf()("prompt")) == ["[sim:tokens=16]"]
        assert llm.stats().restarts == 0
        for server in llm.servers():
            control(server, "DELETE")
        with mid_job(spark, llm) as server:
            control(server, "POST", hang=True)
            psutil.Process(llm.servers()[1].pid).send_signal(signal.SIGSTOP)
        assert llm.stats().restarts == 2
        assert "it hung" in llm.logs()[server.executor]


def test_a_row_that_kills_the_server_is_isolated(spark, caplog):
    texts = [f"{SLOW}{n}" for n in range(100)]
    texts[40] = "[sim:crash]"
    with simulated(spark, **SMALL) as llm:
        found = answers(prompts(spark, texts), llm.udf(details=True)("prompt"))
    assert [answer.value for answer in found] == [*texts[:40], None, *texts[41:]]
    assert found[40].error.kind == "server_error"
    assert "Evidence: RuntimeError: a simulated crash of the engine" in caplog.text


def test_the_other_server_finishes_the_job_when_a_card_fails_for_good(spark, tmp_path, caplog):
    settings = {**SMALL, "sim": {"speed": 1, "fail_with": tmp_path / "{gpus}"}, "log_dir": tmp_path / "logs"}
    with no_task_fails(spark), simulated(spark, **settings) as llm:
        assert not [
            one for process in families(llm) for one in process.net_connections("tcp") if one.status == "LISTEN"
        ]
        with mid_job(spark, llm) as bad:
            (tmp_path / ",".join(bad.gpus)).write_text("RuntimeError: CUDA error: uncorrectable ECC error encountered")
            psutil.Process(bad.pid).kill()
        assert llm.stats().lost_servers == (f"{bad.executor} ({bad.host})",)
        assert "gpu_hardware_fault" in caplog.text
        caplog.clear()
        assert of(llm.generate(numbered(spark, 200, 1), "{prompt}")) == [f"row {n}" for n in range(200)]
        assert f"servers lost: on executor {bad.executor}" in caplog.text
    (log,) = tmp_path.glob(f"logs/*/executor-{bad.executor}.log")
    assert log.read_text().count("INFO Simulating") == 4
    assert log.read_text().count("uncorrectable ECC") == 3


def test_on_demand_a_job_whose_only_task_meets_a_bad_card_uses_the_other_executor(spark, tmp_path):
    def break_this_card(rows):
        (tmp_path / ",".join(find_executor(ServerSpec("sim")).gpu_addresses)).write_text("RuntimeError: ECC error")
        yield from rows

    with simulated(spark, on_demand=True, sim={"fail_with": tmp_path / "{gpus}"}) as llm:
        df = numbered(spark, 3, 1)
        assert answers(df.mapInPandas(break_this_card, df.schema), llm.udf()("prompt")) == ["row 0", "row 1", "row 2"]
        assert len(llm.stats().lost_servers) == 1


def test_a_server_that_cannot_come_back_is_an_error_with_the_cause(spark, tmp_path):
    fault = tmp_path / "fault"
    with pytest.raises(ServerLostError, match=r"(?s)3 restarts failed.*No other server is left.*no_device"):  # noqa: SIM117
        with simulated(spark, engine_args=SMALL["engine_args"], sim={"speed": 1, "fail_with": fault}) as llm:
            with mid_job(spark, llm):
                fault.write_text("RuntimeError: No CUDA GPUs are available")
                for server in llm.servers():
                    psutil.Process(server.pid).kill()


def test_a_cancelled_jobs_requests_leave_the_queue_and_the_servers_stay(spark):
    with simulated(spark, **SMALL) as llm:
        job = in_background(lambda: answers(numbered(spark, 500, 2, "[sim:delay=600] "), llm.udf()("prompt")))
        wait_until(lambda: total(llm, "in_flight"), 60)
        spark.sparkContext.cancelAllJobs()
        assert "cancel" in str(job.exception())
        wait_until(lambda: not total(llm, "in_flight"))
        assert answers(numbered(spark, 2, 2), llm.udf()("prompt")) == ["row 0", "row 1"]
        assert llm.stats().restarts == 0


def test_a_lost_executor_takes_its_server_and_the_replacement_starts_one_on_the_right_gpus(spark):
    with simulated(spark, **SMALL) as llm:
        with mid_job(spark, llm) as lost:
            processes = family(lost)
            executors()[lost.executor].kill()
            wait_until(lambda: not any(map(is_alive, processes)), 15)
        wait_until(lambda: answers(numbered(spark, 8, 4), llm.udf()("prompt")) and len(llm.servers()) == 2, 90)
        replacement = llm.servers()[-1]
        assert (replacement.gpus, replacement.executor != lost.executor) == (lost.gpus, True)


def kill_an_executor(spark):
    """Returns when its replacement is up."""

    def registered():
        listed = spark.sparkContext._jsc.sc().statusStore().executorList(True)
        return {listed.apply(index).id() for index in range(listed.size())} - {"driver"}

    name, victim = next(iter(executors().items()))
    victim.kill()
    wait_until(lambda: len(registered() - {name}) == 2, 90)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_sampled_result_keeps_every_row_when_an_executor_is_lost_after_the_call(spark, tmp_path, has_checkpoint):
    df = spark.range(6000, numPartitions=4).selectExpr("id", "string(id % 600) as prompt")
    with simulated(spark) as llm:
        done = llm.generate(df, "{prompt}", temperature=0.8, checkpoint=tmp_path if has_checkpoint else None)
    before = sorted(done.collect())
    kill_an_executor(spark)
    assert sorted(done.collect()) == before
    assert [(row.id, row.answer.split()[0]) for row in before] == [(n, str(n % 600)) for n in range(6000)]
    assert len({row.answer for row in before}) == 6000


@pytest.mark.slow
def test_losing_the_result_in_the_last_step_costs_no_answer(spark, monkeypatch):
    copies, paid = [], []

    def copy_then_lose(store, frame):
        # Several partitions, so that the lost executor holds some.
        copies.append(executor_copies.detached(frame.repartition(8), StorageLevel.DISK_ONLY))
        if len(copies) == 1:
            copies[0].count()
            paid.append(llm.stats().completion_tokens)
            kill_an_executor(spark)
        return copies[-1]

    monkeypatch.setattr(Store, "secure", copy_then_lose)
    with simulated(spark) as llm:
        done = llm.generate(numbered(spark, 400, 4), "{prompt}", cache=False)
        assert of(done) == [f"row {n}" for n in range(400)]
        assert len(copies) == 2
        assert paid == [800] == [llm.stats().completion_tokens]


def test_every_verb_keeps_its_rows_when_an_executor_is_lost(spark, tmp_path):
    """The verbs run side by side, so that one loss finds them all between their answers and their results."""
    df = numbered_table(spark, 60, 4)
    with ExitStack() as stack:
        urls = {kind: stack.enter_context(simulated_endpoint(tmp_path, kind=kind)) for kind in ("chat", "embedding")}
        llms = {name: Endpoint(urls[verb.kind]) for name, verb in VERBS.items()}
        answered, is_lost = threading.Barrier(len(VERBS) + 1, timeout=200), threading.Event()
        send = Sending.send

        def send_then_wait(*arguments, **options):
            send(*arguments, **options)
            if not is_lost.is_set():
                answered.wait()
                is_lost.wait(200)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sending, "send", send_then_wait)
            calls = {name: in_background(partial(verb.call, llms[name], df)) for name, verb in VERBS.items()}
            answered.wait()
            kill_an_executor(spark)
            is_lost.set()
            found = {name: sorted(call.result().collect()) for name, call in calls.items()}
    for name, rows in found.items():
        assert [row.id for row in rows] == list(range(60)), name
        assert [row.id for row in rows if row.value is None] == [], name
        if VERBS[name].writes_text:
            assert [row.id for row in rows if f"row {row.id}" not in row.value] == [], name


def test_a_join_without_a_checkpoint_outlasts_both_executors_that_held_its_answers(spark, tmp_path, monkeypatch):
    ask = Judge.ask

    def ask_then_lose(judge, pairs):
        judged = ask(judge, pairs)
        judge.answers.count()
        lost = executors()
        for executor in lost.values():
            executor.kill()
        wait_until(lambda: len(executors().keys() - lost.keys()) == 2, 90)
        return judged

    monkeypatch.setattr(Judge, "ask", ask_then_lose)
    with simulated_endpoint(tmp_path) as url:
        rows = VERBS["join"].call(Endpoint(url), numbered_table(spark, 60, 4)).collect()
    assert sorted((row.id, row.value) for row in rows) == [(id, "Yes") for id in range(60)]


@pytest.mark.slow
def test_a_cascade_whose_input_changes_when_an_executor_is_lost_raises(spark, monkeypatch):
    def lose_then_find(table, target):
        finding = find_rule(table, target)
        kill_an_executor(spark)
        return finding

    monkeypatch.setattr(labelling, "find_rule", lose_then_find)
    df = numbered(spark, 600, 4).withColumn("prompt", F.expr("concat(prompt, reflect('java.util.UUID', 'randomUUID'))"))
    with simulated(spark) as llm, pytest.raises(SparkLLMError, match="gave other rows"):
        llm.classify(df, "{prompt}", ["a", "b"], agreement=0.6)
