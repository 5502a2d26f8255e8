import os

from hypothesis import settings

# The tests keep both cores busy, so the optimising compiler never catches up, and takes a third of a JVM's time.
# Without that compiler the code cache would get only 48 MB, which is tight for Spark.
os.environ.setdefault(
    "JAVA_TOOL_OPTIONS",
    "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote "
    "-Dspark.sql.codegen.cache.maxEntries=2000 -Dspark.sql.ui.explainMode=simple",
)

settings.register_profile("default", deadline=None, derandomize=bool(os.environ.get("CI")))
settings.load_profile("default")
