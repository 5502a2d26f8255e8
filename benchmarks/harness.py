"""What the benchmarks share: a session, a warm server, and a table of results against targets."""

import itertools
import logging
import operator
import warnings
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import psutil

from benchmarks import contenders
from spark_llm.serving.vllm.server_probe import read_metrics
from tests.support import control, simulated, spark_session

RUNS = 3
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


def gpu_limit(llm, workload, speed=1):
    """The seconds that the GPU alone needs: a bare client that keeps it full, and a front end that costs nothing."""
    return at_server(llm, contenders.full_batches, llm.servers()[0], workload, speed=speed, free_front_end=True)


def tokens_at(server):
    """Prompt and answer tokens so far, by the server's own count."""
    with contenders.client_of(server) as client:
        metrics = read_metrics(client)
    return np.array([metrics["prompt_tokens"], metrics.get("generation_tokens", 0)])


def medians(server, runs, *, equal_tokens=True):
    """Each contender's median figure or figures. They take turns, and each turn gets a number of its own."""
    figures, tokens, turn = {name: [] for name in runs}, {}, itertools.count(1)
    for _ in range(RUNS):
        for name, run in runs.items():
            before = tokens_at(server)
            figures[name].append(run(next(turn)))
            tokens[name] = tokens_at(server) - before
        assert not equal_tokens or len({tuple(counts) for counts in tokens.values()}) == 1, tokens
    return {name: np.median(each, axis=0) for name, each in figures.items()}


def cpu_seconds(processes):
    """With ended children, since Spark retires workers that have been idle."""
    return sum(sum(process.cpu_times()[:4]) for process in processes if process.is_running())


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
    bounds = [(at_least, operator.ge, "at least"), (at_most, operator.le, "at most")]
    bounds = [one for one in bounds if one[0] is not None]
    is_met = all(holds(value, bound) for bound, holds, _ in bounds)
    verdict = ", ".join(f"{words} {bound:g}" for bound, _, words in bounds)
    if bounds:
        verdict += ": met" if is_met else ": MISSED"
    if not is_met:
        missed.append(name)
    print(f"{name:<62}{value:8.3f}  {verdict:<24} {note}", flush=True)
