"""Every call that goes below PySpark's public API. Those that take a session need a classic one."""

from __future__ import annotations

import atexit
import inspect
import os
import weakref
from contextlib import suppress
from typing import Any

_remote_copies: weakref.WeakSet[Any] = weakref.WeakSet()


def is_connect(spark: Any) -> bool:
    return ".connect." in type(spark).__module__


def is_stopped(spark: Any) -> bool:
    return not is_connect(spark) and spark.sparkContext._jsc is None


def use_python_of_conf(spark: Any) -> None:
    """Only spark-submit reads spark.pyspark.python; a session that Python starts would ignore it."""
    context = spark.sparkContext
    context.pythonExec = context.getConf().get("spark.pyspark.python") or context.pythonExec


def executor_cores(spark: Any) -> dict[str, int]:
    """By executor id, the driver's included. PySpark's status tracker does not give cores."""
    listed = spark.sparkContext._jsc.sc().statusStore().executorList(True)
    return {one.id(): one.totalCores() for one in map(listed.apply, range(listed.size()))}


def job_ids(spark: Any, tag: str) -> list[int]:
    return list(spark.sparkContext._jsc.sc().statusTracker().getJobIdsForTag(tag))


def local_properties(spark: Any) -> Any:
    """This thread's job group, pool and tags, for `set_local_properties` in another thread."""
    return spark.sparkContext._jsc.sc().getLocalProperties().clone()


def set_local_properties(spark: Any, properties: Any) -> None:
    spark.sparkContext._jsc.sc().setLocalProperties(properties)


def delete(spark: Any, path: str, *, at_exit: bool = False) -> None:
    """Through Hadoop. At exit it is the JVM that deletes, which it can still do after spark.stop()."""
    folder = spark._jvm.org.apache.hadoop.fs.Path(path)
    file_system = folder.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
    if at_exit:
        file_system.deleteOnExit(folder)
    else:
        file_system.delete(folder, True)


def persist_rows(frame: Any, level: Any, *, keep_lineage: bool) -> tuple[Any, Any]:
    """A copy that is stored row by row and outside the SQL cache, and its RDD, for `unpersist(False)`.

    localCheckpoint makes such a copy. But it always cuts the lineage, and before Spark 4 it takes no storage level.
    """
    spark, jvm = frame.sparkSession, frame.sparkSession._jvm
    planned = frame.localCheckpoint(eager=False)
    rows = planned._jdf.queryExecution().analyzed().rdd()
    getattr(rows, "checkpointData_$eq")(jvm.scala.Option.empty())
    rows.unpersist(False)
    # Java's serializer holds the last hundred rows while it reads or writes, which is gigabytes of images. For an
    # RDD that is tagged as holding bytes, Spark takes Kryo, which holds one.
    rdd = rows.retag(jvm.java.lang.Class.forName("[B"))
    rdd.persist(spark.sparkContext._getJavaStorageLevel(level))
    if not keep_lineage:
        rdd.localCheckpoint()
    copy = spark._jsparkSession.internalCreateDataFrame(rdd, planned._jdf.schema(), False)
    return type(planned)(copy, spark), rdd


def running_plan(spark: Any, query: int) -> str | None:
    """The optimised plan of the query with this execution id. None once it has ended, or if it cannot be had."""
    with suppress(Exception):
        execution = spark._jvm.org.apache.spark.sql.execution.SQLExecution.getQueryExecution(query)
        return str(execution.optimizedPlan().toString())
    return None


def leave_to_server_at_exit(copy: Any) -> None:
    """For a Connect session's localCheckpoint, which the server then frees with the session.

    Its finaliser calls the server, and while Python exits that call waits for ever for a thread that cannot start.
    """
    _remote_copies.add(copy._plan)


@atexit.register
def _disarm_finalisers() -> None:
    for relation in _remote_copies:
        relation._relation_id = None


def flush_worker_output() -> None:
    """A Python worker holds back 64 KB of a UDF's results, which is thousands of short answers."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals.get("__name__") == "pyspark.worker" and "outfile" in frame.f_locals):
        frame = frame.f_back
    if frame and hasattr(output := frame.f_locals["outfile"], "flush"):
        try:
            output.flush()
        except ConnectionError:
            # Spark has all the rows that it wanted. The worker's last words would end in a traceback.
            os.dup2(os.open(os.devnull, os.O_RDWR), output.fileno())
            raise
