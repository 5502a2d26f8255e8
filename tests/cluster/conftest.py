import pytest

from spark_llm import ServerManager
from spark_llm.spark.executors import read_layout, read_settings
from tests.support import QUICK_WORKERS, TWO_EXECUTORS, pretend_gpus, spark_session, wait_until, with_word


@pytest.fixture(scope="package")
def spark(tmp_path_factory):
    """Two executors on this host, with two pretend GPUs each."""
    conf = {**pretend_gpus(tmp_path_factory.mktemp("gpus")), "spark.ui.enabled": "true", "spark.ui.port": "0"}
    # Else an executor that was alone for a moment makes no second copies for a minute.
    conf["spark.storage.cachedPeersTtl"] = "1000"
    with spark_session(TWO_EXECUTORS, {**conf, **QUICK_WORKERS, "spark.sql.shuffle.partitions": "4"}) as session:
        yield session


@pytest.fixture(autouse=True)
def nothing_is_left(spark):
    wait_until(lambda: read_layout(spark, read_settings(spark)).executors == 2, 60)  # the last test may have killed one
    yield
    left = with_word("sim") + with_word("simulated-EngineCore")
    ServerManager.stop_all(spark)
    assert not left
