"""The calls that go below PySpark's public API, beside `query_plans`. Those that take a session need a classic one."""

from __future__ import annotations

import atexit
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_remote_copies: weakref.WeakSet[Any] = weakref.WeakSet()


def is_connect(spark: Any) -> bool:
    return ".connect." in type(spark).__module__


def is_stopped(spark: Any) -> bool:
    return not is_connect(spark) and spark.sparkContext._jsc is None


def use_python_of_conf(spark: Any) -> None:
    """Has the workers use the Python that spark.pyspark.python names.

    Only spark-submit reads spark.pyspark.python; a session that Python starts would ignore it.
    """
    context = spark.sparkContext
    context.pythonExec = context.getConf().get("spark.pyspark.python") or context.pythonExec


def executor_cores(spark: Any) -> dict[str, int]:
    """Returns the cores by executor id, the driver's included. PySpark's status tracker does not give cores."""
    listed = spark.sparkContext._jsc.sc().statusStore().executorList(True)
    return {one.id(): one.totalCores() for one in map(listed.apply, range(listed.size()))}


def job_ids(spark: Any, tag: str) -> list[int]:
    return list(spark.sparkContext._jsc.sc().statusTracker().getJobIdsForTag(tag))


def local_properties(spark: Any) -> Any:
    """Returns this thread's job group, pool and tags, for `set_local_properties` in another thread."""
    return spark.sparkContext._jsc.sc().getLocalProperties().clone()


def set_local_properties(spark: Any, properties: Any) -> None:
    spark.sparkContext._jsc.sc().setLocalProperties(properties)


def _file_system(spark: Any, path: str) -> tuple[Any, Any]:
    """Returns Hadoop's file system for a path, and the path in its terms."""
    place = spark._jvm.org.apache.hadoop.fs.Path(path)
    return place.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf()), place


def delete(spark: Any, path: str, *, at_exit: bool = False) -> bool:
    """Returns whether the path was found. At exit it is the JVM that deletes, which it can do after spark.stop()."""
    file_system, folder = _file_system(spark, path)
    return bool(file_system.deleteOnExit(folder) if at_exit else file_system.delete(folder, True))


def names_in(spark: Any, path: str) -> list[str]:
    """Returns what is directly in a folder, in a few calls to the JVM however much that is.

    Empty if there is no folder.
    """
    file_system, folder = _file_system(spark, path)
    if not file_system.exists(folder):
        return []
    # S3's connector gives an array of its own kind of status, for which Py4J finds no method.
    hadoop = spark._jvm.org.apache.hadoop.fs
    found = file_system.listStatus(folder)
    statuses = spark.sparkContext._gateway.new_array(hadoop.FileStatus, len(found))
    spark._jvm.System.arraycopy(found, 0, statuses, 0, len(found))
    paths = hadoop.FileUtil.stat2Paths(statuses)
    listed = spark._jvm.scala.Predef.genericWrapArray(paths).mkString("\0")
    return sorted(one.rpartition("/")[2] for one in listed.split("\0") if one)


def read_small_file(spark: Any, path: str) -> str:
    file_system, file = _file_system(spark, path)
    stream = file_system.open(file)
    try:
        return bytes(spark._jvm.org.apache.hadoop.io.IOUtils.readFullyToByteArray(stream)).decode()
    finally:
        stream.close()


def write_small_file(spark: Any, path: str, text: str) -> None:
    file_system, file = _file_system(spark, path)
    stream = file_system.create(file)
    try:
        stream.write(bytearray(text.encode()))
    finally:
        stream.close()


def upload(spark: Any, source: os.PathLike[str], path: str) -> None:
    file_system, file = _file_system(spark, path)
    local = spark._jvm.java.io.FileInputStream(os.fspath(source))
    spark._jvm.org.apache.hadoop.io.IOUtils.copyBytes(local, file_system.create(file), 1 << 16, True)


def planned_rows(frame: Any) -> tuple[Any, Any]:
    """Returns the frame's RDD and schema, planned under the session's settings of this moment."""
    planned = frame.localCheckpoint(eager=False)._jdf
    rdd = planned.queryExecution().analyzed().rdd()
    getattr(rdd, "checkpointData_$eq")(frame.sparkSession._jvm.scala.Option.empty())
    rdd.unpersist(False)
    return rdd, planned.schema()


def plan_now(frame: Any) -> None:
    """Plans a frame, so that its own `collect` runs under the settings of this moment."""
    frame._jdf.queryExecution().executedPlan()


def as_frame(like: Any, rdd: Any, schema: Any) -> Any:
    """Makes a DataFrame of an RDD's rows.

    It has no estimate of its size, which each join with a frame of ours would square.
    """
    spark = like.sparkSession
    return type(like)(spark._jsparkSession.internalCreateDataFrame(rdd, schema, False), spark)


def persist_rows(frame: Any, level: Any, *, keep_lineage: bool) -> tuple[Any, Any]:
    """Returns a copy that is stored row by row and outside the SQL cache, and its RDD, for `unpersist(False)`.

    localCheckpoint makes such a copy. But it always cuts the lineage, and before Spark 4 it takes no storage level.
    """
    spark = frame.sparkSession
    rows, schema = planned_rows(frame)
    # Java's serializer holds the last hundred rows while it reads or writes, which is gigabytes of images. For an
    # RDD that is tagged as holding bytes, Spark takes Kryo, which holds one.
    rdd = rows.retag(spark._jvm.java.lang.Class.forName("[B"))
    rdd.persist(spark.sparkContext._getJavaStorageLevel(level))
    if not keep_lineage:
        rdd.localCheckpoint()
    return as_frame(frame, rdd, schema), rdd


def leave_to_server_at_exit(copy: Any) -> None:
    """Leaves a Connect session's localCheckpoint to the server, which frees it with the session.

    Its finaliser calls the server, and while Python exits that call waits for ever for a thread that cannot start.
    """
    _remote_copies.add(copy._plan)


@atexit.register
def _disarm_finalisers() -> None:
    for relation in _remote_copies:
        relation._relation_id = None


def flush_worker_output() -> None:
    """Sends the worker's results on to Spark.

    A Python worker holds back 64 KB of a UDF's results, which is thousands of short answers.
    """
    frame = inspect.currentframe()
    while frame and not (frame.f_globals.get("__name__") == "pyspark.worker" and "outfile" in frame.f_locals):
        frame = frame.f_back
    if frame is None:
        return
    output = frame.f_locals["outfile"]
    if hasattr(output, "flush"):
        try:
            output.flush()
        except ConnectionError:
            # Spark has all the rows that it wanted. The worker's last words would end in a traceback.
            os.dup2(os.open(os.devnull, os.O_RDWR), output.fileno())
            raise


def with_arrow_input(batches: Iterator[Any], change: Callable[[Any], Any]) -> Iterator[Any]:
    """Yields a pandas UDF's input, with `change` applied to each Arrow batch before PySpark converts it.

    A worker opens its Arrow stream when the UDF asks for its first batch.
    """
    import pyarrow.ipc

    open_stream = pyarrow.ipc.open_stream
    pyarrow.ipc.open_stream = lambda *given, **options: map(change, open_stream(*given, **options))
    try:
        first = list(itertools.islice(batches, 1))
    finally:
        pyarrow.ipc.open_stream = open_stream
    yield from itertools.chain(first, batches)
