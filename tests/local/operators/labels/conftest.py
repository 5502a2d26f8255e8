import json

import pytest

from spark_llm import Endpoint
from tests.support import control, simulated_endpoint


@pytest.fixture(scope="module")
def url(request, tmp_path_factory):
    """A simulated model that gives the labels in the test module's KNOWN."""
    (labels := tmp_path_factory.mktemp("sim") / "labels.json").write_text(json.dumps(request.module.KNOWN))
    with simulated_endpoint(labels.parent, labels=labels) as found:
        yield found


@pytest.fixture
def llm(spark, url):
    endpoint = Endpoint(url)
    endpoint.udf()
    control(url, "DELETE")
    return endpoint
