import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from pyspark.sql.functions import col

from spark_llm import ConfigError, Endpoint, testing
from spark_llm.errors import unwrapping
from tests.support import (
    ROOT,
    answers,
    control,
    free_port,
    is_listening,
    numbered,
    prompts,
    running,
    simulated_endpoint,
    wait_until,
)


def expected(rows, prefix="row "):
    return [f"{prefix}{n}" for n in range(rows)]


def test_all_tasks_together_keep_to_max_concurrency_and_nothing_is_cached(spark, tmp_path):
    with simulated_endpoint(tmp_path) as url, Endpoint(f"{url}/v1/", max_concurrency=12) as llm:
        df = numbered(spark, 200, 4, "[sim:delay=0.05] ")
        for _ in range(2):
            assert answers(df, llm.udf()("prompt")) == expected(200, "[sim:delay=0.05] ")
        assert 6 <= control(url)["peak_in_flight"] <= 12
        assert control(url)["requests"] == 401
        assert llm.stats().rows == 400


def test_two_udfs_in_a_row_do_not_wait_for_each_others_share(spark, tmp_path):
    with simulated_endpoint(tmp_path) as url:
        llm = Endpoint(url, max_concurrency=1)
        assert answers(numbered(spark, 30, 2), llm.udf()(llm.udf()("prompt"))) == expected(30)
        assert control(url)["peak_in_flight"] == 1


def test_the_window_shrinks_under_429s(spark, tmp_path):
    with simulated_endpoint(tmp_path) as url:
        control(url, "POST", max_in_flight=10)
        df = numbered(spark, 1500, 1, "[sim:delay=0.02] ")
        assert None not in answers(df, Endpoint(url, max_concurrency=100).udf()("prompt"))
        assert control(url)["refused"] < 500


def test_load_is_spread_and_fails_over(spark, tmp_path):
    with simulated_endpoint(tmp_path) as steady, ExitStack() as stack:
        doomed = stack.enter_context(simulated_endpoint(tmp_path))
        llm = Endpoint([f"http://127.0.0.1:{free_port()}", doomed, steady])
        df = numbered(spark, 300, 1)
        assert answers(llm.generate(df, "{prompt}"), col("answer")) == expected(300)
        assert min(control(url)["requests"] for url in (doomed, steady)) > 50
        for status in (500, 404, 401):
            control(doomed, "POST", fail_rate=1, status=status)
            assert answers(df, llm.udf()("prompt")) == expected(300)
        stack.close()
        assert answers(df, llm.udf()("prompt")) == expected(300)


def test_a_wrong_key_model_or_url_fails_at_once_and_shows_no_key(spark, tmp_path):
    with simulated_endpoint(tmp_path, "--api-key", "right-key") as url:
        with pytest.raises(ConfigError, match="refused the key") as caught:
            Endpoint(url, api_key="wrong-key").udf()
        assert "wrong-key" not in str(caught.value)
        with pytest.raises(ConfigError, match=r"'other' is not served.*serves sim"):
            Endpoint(url, model="other", api_key="right-key").udf()
        llm = Endpoint(url, api_key="right-key")
        column = prompts(spark, ["a"]).select(llm.udf()("prompt"))
        assert column.first()[0] == "a"
        assert "right-key" not in repr(llm) + column._jdf.queryExecution().toString()
    for url in ("localhost:8000", "http://user:secret@host.test", "ftp://host.test"):
        with pytest.raises(ConfigError, match="looks like http"):
            Endpoint(url)


def test_https_is_verified(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    create = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject]
    subprocess.run(create, check=True, capture_output=True)
    # The trusted certificates are read once a process, so the client gets one of its own.
    program = (
        "from tests.unit.answering import *\n"
        f"print(answered(recipe_for(), 'https://127.0.0.1:{port}', [[['secure']]])[0].value)"
    )
    flags = ["--port", str(port), "--ssl-keyfile", str(key), "--ssl-certfile", str(certificate)]
    with running([*testing.command(), "sim", *flags], tmp_path / "log"):
        wait_until(lambda: is_listening(port))
        with pytest.raises(ConfigError, match="SSL_CERT_FILE"):
            Endpoint(f"https://127.0.0.1:{port}").udf()
        trusting = {**os.environ, "SSL_CERT_FILE": str(certificate)}
        assert subprocess.check_output([sys.executable, "-c", program], env=trusting, cwd=ROOT, text=True) == "secure\n"


def test_a_long_answer_comes_whole(spark, tmp_path):
    with simulated_endpoint(tmp_path) as url:
        df = prompts(spark, ["[sim:say]" + "word " * 1500, "[sim:tokens=5000]"])
        whole, endless = answers(df, Endpoint(url).udf(details=True)("prompt"))
    assert len(whole.value.split()) == 1500
    assert (endless.error.kind, endless.completion_tokens) == ("cut_off", 4096)


def test_urls_with_different_weights_are_refused(spark, tmp_path):
    port = free_port()
    other = [*testing.command(), "other-weights", "--served-model-name", "sim", "--port", str(port)]
    with simulated_endpoint(tmp_path) as url:
        urls = [url, f"http://127.0.0.1:{port}"]
        made_while_one_was_down = Endpoint(urls).udf()
        with running(other, tmp_path / "log"):
            wait_until(lambda: is_listening(port))
            with pytest.raises(ConfigError, match=r"different weights.*other-weights"):
                Endpoint(urls).udf()
            with pytest.raises(ConfigError, match="different weights"), unwrapping():
                answers(numbered(spark, 50, 1), made_while_one_was_down("prompt"))
            assert control(urls[1])["requests"] == 0


def test_two_threads_first_calls_share_one_limit(spark, tmp_path):
    with simulated_endpoint(tmp_path) as url:
        llm, df = Endpoint(url, max_concurrency=6), numbered(spark, 100, 4, "[sim:delay=0.05] ")
        with ThreadPoolExecutor(2) as pool:
            udfs = list(pool.map(lambda _: llm.udf(), range(2)))
            list(pool.map(lambda udf: answers(df, udf("prompt")), udfs))
        assert control(url)["peak_in_flight"] <= 6
