import pytest

from spark_llm import Endpoint
from tests.support import control


@pytest.fixture
def llm(spark, url):
    endpoint = Endpoint(url)
    endpoint.udf()
    control(url, "DELETE")
    return endpoint
