"""What the benchmarks share: a session, a warm server, and a table of results against targets."""

import logging
import operator
import warnings
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from benchmarks import contenders
from tests.support import control, simulated, spark_session

missed = []
_CONF = {
    "spark.sql.shuffle.partitions": "200",
    "spark.driver.memory": "2g",
    "spark.sql.execution.arrow.pyspark.enabled": "true",
}
warnings.simplefilter("ignore", FutureWarning)
logging.getLogger("spark_llm").setLevel(logging.WARNING)


def session(master="local[8]"):
    return spark_session(master, _CONF)


@contextmanager
def simulated_gpu(master="local[8]", speed=1, **options):
    if master == "local[8]":  # as the preset gives a real server with these cores
        options["engine_args"] = {"api_server_count": 2, **options.get("engine_args", {})}
    with session(master) as spark, simulated(spark, sim={"speed": speed}, **options) as llm:
        yield spark, llm


def reset(llm, speed=1, **settings):
    """Empties the prefix caches, so that no contender profits from the one before."""
    for server in llm.servers():
        control(server, "DELETE")
        control(server, "POST", speed=speed, **settings)


def at_server(llm, action, *arguments, speed=1, free_front_end=False, **options):
    """Seconds from the first request to the last reply."""
    reset(llm, speed, free_front_end=free_front_end)
    action(*arguments, **options)
    stats = control(llm.servers()[0])
    return stats["last"] - stats["first"]


def gpu_limit(llm, workload):
    """The seconds that the GPU alone needs: a bare client, and a front end that costs nothing."""
    return at_server(llm, contenders.direct, llm.servers()[0], workload, free_front_end=True)


def best_batch_size(llm, df, workload):
    """For NVIDIA's pattern, tried on a clock that runs eight times fast."""
    run = partial(at_server, llm, contenders.blocking_batches, llm.servers()[0], df, workload, speed=8)
    return min(contenders.BATCH_SIZES, key=lambda size: run(batch_size=size))


def python_workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "pyspark.daemon" in process.cmdline():
                found.append(process)
    return found


def show(name, value, *, at_least=None, at_most=None, note=""):
    verdict = ""
    for bound, holds, words in ((at_least, operator.ge, "at least"), (at_most, operator.le, "at most")):
        if bound is not None:
            verdict = f"{words} {bound:g}: {'met' if holds(value, bound) else 'MISSED'}"
            missed.extend([] if holds(value, bound) else [name])
    print(f"{name:<62}{value:8.3f}  {verdict:<24} {note}", flush=True)
