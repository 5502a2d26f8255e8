import os
import tempfile

import pytest
from hypothesis import settings

from tests.jvm import JAVA_OPTIONS, remember_class_lookups

os.environ.setdefault("JAVA_TOOL_OPTIONS", JAVA_OPTIONS)
remember_class_lookups()

settings.register_profile("default", deadline=None, derandomize=bool(os.environ.get("CI")))
settings.load_profile("default")


@pytest.fixture(scope="session", autouse=True)
def own_run_folder():
    """Two test runs on one host pretend to have the same GPUs, so neither may see the other's servers."""
    # A socket's path is too short for pytest's own folders.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ["SPARK_LLM_RUN_DIR"] = folder
        yield
