import pytest

from tests.laws import counting_model
from tests.support import QUICK_WORKERS, control, simulated, spark_session

CAPACITY = 16


@pytest.fixture(scope="package")
def spark():
    conf = {**QUICK_WORKERS, "spark.sql.shuffle.partitions": "2"}
    # On a few rows, compiling a query takes longer than running it. The tests on clusters and on real vLLM compile.
    conf.update({"spark.sql.codegen.factoryMode": "NO_CODEGEN", "spark.sql.codegen.wholeStage": "false"})
    conf["spark.python.sql.dataFrameDebugging.enabled"] = "false"
    with spark_session("local[8]", conf) as session:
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
