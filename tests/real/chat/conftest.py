"""One real vLLM under Spark in local mode. It listens on a port, with a key, so that it is an endpoint too."""

import pytest

from spark_llm import ServerManager
from tests.support import CHAT_MODEL, families, free_port, is_alive, spark_session

KEY, CONTEXT = "the-key", 512


@pytest.fixture(scope="package")
def spark():
    with spark_session("local[*]", {"spark.sql.shuffle.partitions": "2"}) as session:
        yield session


@pytest.fixture(scope="package")
def llm(spark):
    engine_args = {
        "max_model_len": CONTEXT,
        "host": "127.0.0.1",
        "port": free_port(),
        "api_key": KEY,
        "served_model_name": "sim",
        "tool_call_parser": "pythonic",
        "enable_auto_tool_choice": True,
    }
    with ServerManager(spark, CHAT_MODEL, engine_args=engine_args) as manager:
        processes = families(manager)
        yield manager
    assert not [process for process in processes if is_alive(process)]
