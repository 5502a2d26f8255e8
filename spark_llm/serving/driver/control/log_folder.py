"""`log_dir=`: the servers' whole logs. They come with the heartbeats, and the driver writes them out."""

from __future__ import annotations

import re
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from spark_llm.errors import ConfigError, first_line
from spark_llm.log import logger
from spark_llm.spark import spark_internals
from spark_llm.transport.driver_link import ServerStatus

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class LogFolder:
    def __init__(self, spark: SparkSession, path: str, run: str, model: str) -> None:
        """Raises ConfigError if it cannot be written."""
        self._spark = spark
        self._path = f"{path.rstrip('/')}/{run}"
        self._spool = tempfile.mkdtemp(prefix="spark-llm-logs-")
        self._changed: set[str] = set()
        self._appending, self._saving = threading.Lock(), threading.Lock()
        Path(self._spool, "model.txt").write_text(f"{model}\n")
        try:
            self._save("model.txt")
        except Exception as error:
            self.close()
            raise ConfigError(f"log_dir={path!r} cannot be written: {first_line(error)}") from None

    def append(self, status: ServerStatus) -> None:
        name = re.sub(r"[^\w.-]", "_", f"executor-{status.executor}.log")
        with self._appending, suppress(OSError), Path(self._spool, name).open("ab") as file:
            file.write(status.new_log)
            self._changed.add(name)

    def save(self) -> None:
        """Each log is written whole, since an object store cannot append."""
        with self._saving:
            with self._appending:
                names, self._changed = self._changed, set()
            try:
                for name in names:
                    self._save(name)
            except Exception as error:
                self._changed |= names
                logger.warning("The logs are in %s, and not in %s: %s", self._spool, self._path, first_line(error))

    def close(self) -> None:
        self.save()
        if not self._changed:
            shutil.rmtree(self._spool, ignore_errors=True)

    def _save(self, name: str) -> None:
        source, target = Path(self._spool, name), f"{self._path}/{name}"
        if spark_internals.is_connect(self._spark):  # which can write only a folder of parts
            lines = [(line,) for line in source.read_text(errors="replace").splitlines()]
            self._spark.createDataFrame(lines, "value string").coalesce(1).write.mode("overwrite").text(target)
        else:
            spark_internals.upload(self._spark, source, target)
