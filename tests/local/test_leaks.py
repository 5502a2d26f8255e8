"""A server that quotes the request in its errors must get neither rows nor keys into our log."""

import json
import logging

import pytest

from spark_llm import Endpoint, InferenceError
from tests.local.operators.test_batch import line
from tests.support import mock_server, of, prompts

ROW = 'Dr "Müller"\nhas the secret'


def test_the_log_has_the_kind_and_the_status_and_details_has_the_servers_words(spark, caplog):
    def quote(body, earlier):
        return (422, {"error": f"Bad: {json.dumps(body)} from key-12345"}) if "secret" in str(body) else "fine"

    with mock_server(quote) as server, caplog.at_level(logging.DEBUG, "spark_llm"):
        llm = Endpoint(server.url, api_key="key-12345")
        (answer,) = of(llm.generate(prompts(spark, [ROW]), "{prompt}", details=True))
        Endpoint(server.url).batch(spark.createDataFrame([(line("a", ROW),)], "value string"))
        with pytest.raises(InferenceError, match="HTTP 422") as caught:
            llm.generate(prompts(spark, [ROW]), "{prompt}", max_error_rate=0)
    assert caplog.text.count("failed with bad_input, and is null: The server refused the row (HTTP 422)") == 2
    assert "secret" not in caplog.text + str(caught.value)
    assert "has the secret" in answer.error.message
    assert "key-12345" not in answer.error.message
