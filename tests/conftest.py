import os

from hypothesis import settings

from tests.support import BASE_CONF

# Most of the tests' JVMs are short-lived, and on few cores the optimising compiler costs them more than it saves.
# Without that compiler the code cache would get only 48 MB, which is tight for Spark.
os.environ.setdefault(
    "JAVA_TOOL_OPTIONS",
    "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote "
    "-Dspark.sql.codegen.cache.maxEntries=2000 -Dspark.sql.ui.explainMode=simple",
)
# This process keeps one JVM for the whole run. There that compiler halves the time of a call with many jobs.
BASE_CONF["spark.driver.extraJavaOptions"] = "-XX:TieredStopAtLevel=4"

settings.register_profile("default", deadline=None, derandomize=bool(os.environ.get("CI")))
settings.load_profile("default")
