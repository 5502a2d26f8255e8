"""Spark's Python daemon, with workers that start and end their tasks quickly, and save their coverage as they go."""

import gc
import importlib
import os
import sys
import time

from pyspark import daemon

# Once, in place of once for each worker.
for name in ("pyspark.worker", "spark_llm.operators.catalog", "spark_llm.operators.udf.function"):
    importlib.import_module(name)
gc.freeze()  # a worker collects garbage after each task, and would go through all those modules

run_task = daemon.worker
_saved_at = 0.0


def run_task_and_save_coverage(*arguments):
    """Spark kills its workers without notice."""
    global _saved_at
    try:
        return run_task(*arguments)
    finally:
        if time.monotonic() - _saved_at > 10:  # saving takes longer than most tasks
            sys.modules["coverage"].Coverage.current().save()
            _saved_at = time.monotonic()


if "COVERAGE_PROCESS_START" in os.environ:
    daemon.worker = run_task_and_save_coverage
daemon.manager()
