import pytest

from tests.laws import counting_model
from tests.support import control, simulated, spark_session

CAPACITY = 16


@pytest.fixture(scope="package")
def spark():
    with spark_session("local[8]", {"spark.sql.shuffle.partitions": "2"}) as session:
        yield session


@pytest.fixture(scope="package")
def _manager(spark):
    engine_args = {"max_num_seqs": CAPACITY, "max_model_len": 300, "lora_modules": ["tuned=/adapters/tuned"]}
    with simulated(spark, engine_args=engine_args) as manager:
        yield manager


@pytest.fixture
def server(_manager):
    (only,) = _manager.servers()
    control(only, "DELETE")
    return only


@pytest.fixture
def llm(_manager, server):
    return _manager


@pytest.fixture(scope="module")
def model():
    with counting_model() as server:
        yield server
