"""The options of the tests' JVMs. Run as a program, it makes the archive of classes from which they start sooner."""

import os
import sys
import tempfile
from pathlib import Path

from py4j.java_gateway import JavaClass, JavaMember, JavaPackage, JVMView

CLASS_ARCHIVE = Path(sys.prefix) / "spark-classes.jsa"
_OPTIONS = [
    # The tests keep both cores busy, so the optimising compiler never catches up, and takes a third of a JVM's time.
    "-XX:TieredStopAtLevel=1",
    "-XX:ReservedCodeCacheSize=240m",  # without that compiler it would be 48 MB, which is tight for Spark
    "-XX:+UseSerialGC -XX:+UseTransparentHugePages",
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
    "-Xlog:disable",  # a JVM that lacks huge pages or the archive goes on, and its warning would confuse spark-class
    "-Dspark.sql.codegen.cache.maxEntries=2000 -Dspark.sql.ui.explainMode=simple",
]
JAVA_OPTIONS = " ".join([*_OPTIONS, f"-XX:SharedArchiveFile={CLASS_ARCHIVE}"] if CLASS_ARCHIVE.exists() else _OPTIONS)


def remember_class_lookups():
    """For each call of a SQL function, py4j has the JVM search all its jars for the class again."""

    def remembering(look_up):
        def remembered(owner, name):
            found = look_up(owner, name)
            is_known_package = isinstance(found, JavaPackage) and found._fqn.startswith(("org", "java", "scala"))
            if isinstance(found, JavaClass | JavaMember) or is_known_package:
                vars(owner)[name] = found
            return found

        return remembered

    for owner in (JVMView, JavaPackage, JavaClass):
        owner.__getattr__ = remembering(owner.__getattr__)


def make_class_archive():
    """Runs a job in a JVM that writes the classes which it has loaded when it exits."""
    from spark_llm import Endpoint
    from tests.support import mock_server, numbered, spark_session

    os.environ["JAVA_TOOL_OPTIONS"] = " ".join(_OPTIONS)
    os.environ["SPARK_SUBMIT_OPTS"] = f"-XX:ArchiveClassesAtExit={CLASS_ARCHIVE}"
    with (
        spark_session("local[2]") as spark,
        mock_server(lambda body, earlier: "Yes") as server,
        tempfile.TemporaryDirectory() as checkpoint,
    ):
        Endpoint(server.url).generate(numbered(spark, 4, 2), "{prompt}", checkpoint=checkpoint).collect()
        jvm = spark.sparkContext._gateway.proc
    jvm.stdin.close()
    jvm.wait()


if __name__ == "__main__":
    make_class_archive()
