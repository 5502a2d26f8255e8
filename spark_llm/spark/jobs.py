"""Small Spark jobs that run a function on the executors, on classic and Connect sessions."""

from __future__ import annotations

import pickle
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from spark_llm._version import __version__
from spark_llm.errors import ConfigError, SparkLLMError, unwrapping, without_footer
from spark_llm.spark import spark_internals
from spark_llm.spark.executors import Layout
from spark_llm.spark.settings import ClusterSettings
from spark_llm.spark.spark_internals import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

LACKS_OUR_MODULE = re.compile(r"No module named 'spark_llm\.|Can't get attribute '\w+' on <module 'spark_llm")
_NEEDED_MODULES = (
    *("spark_llm", "aiohttp", "httpx", "huggingface_hub", "jsonschema", "msgspec", "packaging"),
    *("pandas", "prometheus_client", "psutil", "pyarrow", "pynvml", "regex", "scipy", "sklearn", "tenacity", "uvloop"),
)
_WAIT_FOR_SLOTS = 15.0


class NoSlots(Exception):
    """The job's tasks did not get to run in time."""


class MissingPackages(ConfigError):
    pass


class Background:
    """Spark actions on threads of their own, so that the caller can watch, time out or cancel them."""

    def __init__(self, spark: SparkSession, description: str) -> None:
        self._spark = spark
        self._description = description
        self._tag = f"spark-llm-{secrets.token_hex(4)}"
        self._futures: list[Future[Any]] = []

    def submit(self, action: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()

        # With the caller's job group, pool and tags, so that whatever cancels the caller's jobs cancels these.
        inherited = self._spark.getTags() if is_connect(self._spark) else spark_internals.local_properties(self._spark)

        def run() -> None:
            try:
                if is_connect(self._spark):
                    for tag in (*inherited, self._tag):
                        self._spark.addTag(tag)
                else:
                    spark_internals.set_local_properties(self._spark, inherited)
                    self._spark.sparkContext.addJobTag(self._tag)
                    self._spark.sparkContext.setInterruptOnCancel(True)
                    self._spark.sparkContext.setJobDescription(f"spark_llm: {self._description}")
                with unwrapping():
                    future.set_result(action())
            except BaseException as error:
                future.set_exception(error)

        self._futures = [*(other for other in self._futures if not other.done()), future]
        threading.Thread(target=run, daemon=True).start()
        return future

    def has_begun(self) -> bool:
        if is_connect(self._spark):
            return True
        tracker = self._spark.sparkContext.statusTracker()
        jobs = filter(None, map(tracker.getJobInfo, spark_internals.job_ids(self._spark, self._tag)))
        stages = filter(None, (tracker.getStageInfo(stage) for job in jobs for stage in job.stageIds))
        return any(stage.numActiveTasks or stage.numCompletedTasks for stage in stages)

    def __enter__(self) -> Background:
        return self

    def __exit__(self, *exception: object) -> None:
        # More than once, since a job that is not yet submitted cannot be cancelled.
        deadline = time.monotonic() + 5
        while not all(future.done() for future in self._futures) and time.monotonic() < deadline:
            with suppress(Exception):
                _cancel(self._spark, self._tag)
            time.sleep(0.1)


def _cancel(spark: SparkSession, tag: str) -> None:
    if is_connect(spark):
        spark.interruptTag(tag)
    else:
        spark.sparkContext.cancelJobsWithTag(tag)


@contextmanager
def cancelled_on_error(spark: SparkSession) -> Iterator[None]:
    """Cancels the jobs that the block has started if it raises, since a notebook's interrupt only ends the wait."""
    tag = f"spark-llm-{secrets.token_hex(4)}"
    with suppress(Exception):  # a platform may refuse tags
        if is_connect(spark):
            spark.addTag(tag)
        else:
            spark.sparkContext.addJobTag(tag)
    try:
        yield
    except BaseException:
        with suppress(Exception):
            _cancel(spark, tag)
        raise
    finally:
        with suppress(Exception):
            if is_connect(spark):
                spark.removeTag(tag)
            else:
                spark.sparkContext.removeJobTag(tag)


def run_tasks(
    spark: SparkSession,
    function: Callable[[], Any],
    tasks: int,
    description: str,
    *,
    barrier: bool = False,
    profile: Any = None,
    timeout: float | None = None,
    patience: float = _WAIT_FOR_SLOTS,
) -> list[Any]:
    """Runs a function in so many tasks, and returns the results that are not None.

    With a timeout, raises NoSlots if the cluster has no room for the job. `patience` is the seconds within which it
    must then have begun.
    """
    # Spark prints two stacks for a task that fails. But among several, only a failure ends the others at once.
    task = _self_contained(pickle.dumps(partial(_or_its_error, function) if tasks == 1 else function))

    def with_rdd() -> list[bytes]:
        rdd = spark.sparkContext.parallelize(range(tasks), tasks)
        mapped = (rdd.barrier() if barrier else rdd).mapPartitions(lambda _: [task()])
        return (mapped.withResources(profile) if profile else mapped).collect()

    def in_frame(batches: Iterator[Any]) -> Iterator[Any]:
        import pandas

        list(batches)
        yield pandas.DataFrame({"result": [task()]})

    def with_frame() -> list[bytes]:
        frame = spark.range(tasks, numPartitions=tasks).mapInPandas(in_frame, "result binary", barrier=barrier)
        return [row.result for row in frame.collect()]

    with Background(spark, description) as background:
        future = background.submit(with_frame if is_connect(spark) else with_rdd)
        began = time.monotonic()
        has_begun = False
        while not future.done():
            time.sleep(0.02)
            waited = time.monotonic() - began
            if timeout and waited > patience:
                has_begun = has_begun or background.has_begun()
                if waited > timeout or not has_begun:
                    raise NoSlots
        results = [pickle.loads(result) for result in future.result()]
    for result in results:
        if isinstance(result, SparkLLMError):
            raise result
    if missing := [result for result in results if isinstance(result, str)]:
        raise MissingPackages(
            f"{missing[0]} Install spark-llm-batch {__version__} on the executors, or ship an environment that has "
            "it with --archives and set PYSPARK_PYTHON. --py-files brings spark_llm but not its dependencies."
        )
    return [result for result in results if result is not None]


def _or_its_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except SparkLLMError as error:
        return type(error)(without_footer(str(error)))


def _self_contained(payload: bytes) -> Callable[[], bytes]:
    """Returns a task that an executor can load without spark_llm, so that it can say what it lacks."""
    modules = _NEEDED_MODULES
    version = __version__

    def task() -> bytes:
        import importlib.util
        import pickle
        import socket
        import sys

        if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
            problem = f"lacks {', '.join(missing)}"
        elif (found := importlib.import_module("spark_llm").__version__) != version:
            problem = f"has spark_llm {found}, and the driver has {version}"
        else:
            return pickle.dumps(pickle.loads(payload)())
        from pyspark import BarrierTaskContext, TaskContext

        context = TaskContext.get()
        if isinstance(context, BarrierTaskContext):
            context.allGather("")  # the other tasks wait for every one
        return pickle.dumps(f"{sys.executable} on {socket.gethostname()} {problem}.")

    return task


def other_release(finding: str) -> str:
    return f"{finding}, and the driver has {__version__}. Install spark-llm-batch {__version__} on the executors."


def only_on_this_release(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps a function, so that an executor with another release says so before it fails to unpickle our classes."""
    from pyspark import cloudpickle

    payload = cloudpickle.dumps(function)
    version = __version__
    message = other_release("This executor has spark_llm {}")

    def checked(argument: Any) -> Any:
        import importlib
        import pickle

        if (found := importlib.import_module("spark_llm").__version__) != version:
            raise RuntimeError(message.format(found))
        return pickle.loads(payload)(argument)

    return checked


def on_each_executor(
    spark: SparkSession,
    cluster: ClusterSettings,
    layout: Layout,
    function: Callable[[], Any],
    description: str,
    timeout: float | None = None,
) -> list[Any]:
    """Runs a function in a barrier stage whose tasks land on every executor, and between them see all of its GPUs."""
    tasks = layout.executors
    profile = None
    if cluster.allows_profiles:
        from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

        # All the cores, since a GPU amount alone does not keep a second task off an executor.
        request = TaskResourceRequests().cpus(layout.cores)
        if cluster.executor_gpus:
            request = request.resource("gpu", cluster.executor_gpus)
        profile = ResourceProfileBuilder().require(request).build
    elif (cluster.executor_gpus or 0) > 1 and cluster.manager != "local":
        tasks = layout.slots
    return run_tasks(spark, function, tasks, description, barrier=True, profile=profile, timeout=timeout)


def scatter(spark: SparkSession, layout: Layout, function: Callable[[], Any], description: str) -> list[Any]:
    """Reaches the executors that have a free slot: Spark deals tasks out in turn."""
    return run_tasks(spark, function, max(1, layout.slots), description, timeout=60)
