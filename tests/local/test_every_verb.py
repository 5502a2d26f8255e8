"""The faults that every eager verb must hold under. tests/cluster/test_faults.py has the lost executor."""

import pytest

from spark_llm import ConfigError, Endpoint, InferenceError
from spark_llm.operators.catalog import TASKS
from tests.support import control, sent, simulated_endpoint
from tests.verbs import VERBS, numbered_table, table

every_verb = pytest.mark.parametrize("name", VERBS)
PROBES = 12  # the trivial requests that find a server's route and prove its shared requests
ROWS = {
    "fine": "Fine.",
    "the same again": "Fine.",
    "refused": "[sim:status=400]",
    "one null field": (None, "It caught fire."),
    "all null": (None, None),
    "cut": "[sim:tokens=999]",
}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("sim"), ("--max-model-len", "300")
    with simulated_endpoint(folder, *flags) as chat, simulated_endpoint(folder, *flags, kind="embedding") as embedding:
        yield {"chat": chat, "embedding": embedding}


@pytest.fixture
def url(urls, name):
    return urls[VERBS[name].kind]


@pytest.fixture
def llm(url):
    endpoint = Endpoint(url)
    endpoint.stats()
    control(url, "DELETE")
    return endpoint


def test_no_verb_is_left_out():
    assert set(VERBS) == {*TASKS, "with_columns"}


@every_verb
def test_a_failed_row_a_null_field_a_cut_answer_and_a_resume(spark, llm, url, tmp_path, name):
    verb, df = VERBS[name], table(spark, ROWS.values())

    def run(**options):
        rows = sorted(verb.call(llm, df, checkpoint=tmp_path, **options).collect())
        return dict(zip(ROWS, rows, strict=True))

    found = run()
    assert {what: row.error for what, row in found.items() if row.error} == {
        "refused": "bad_input",
        "one null field": "bad_input",
        **({"cut": "cut_off"} if verb.writes_text else {}),
    }
    assert [what for what, row in found.items() if row.value is None and not row.error] == ["all null"]
    assert [what for what, row in found.items() if row.value is not None and row.error] == []
    assert found["fine"].value == found["the same again"].value
    assert "Fine." in found["fine"].value or not verb.writes_text
    assert sent(url) > 0
    assert llm.last_call.verb == name
    assert llm.last_call.failed.count() >= 1
    assert run(max_requests=0) == found
    assert (sent(url), llm.last_call.requests) == (0, 0), "a resume must send nothing"


@every_verb
def test_a_call_that_fails_keeps_the_answers_that_it_has_paid_for(spark, url, tmp_path, name):
    llm, df, paid = Endpoint(url, max_concurrency=2), numbered_table(spark, 200, 1), []
    control(url, "DELETE")
    control(url, "POST", fail_after=130, status=401)
    with pytest.raises(InferenceError, match="api_key"):
        VERBS[name].call(llm, df, checkpoint=tmp_path)
    paid.append(control(url)["sequences"])
    assert 130 - PROBES <= llm.last_call.requests <= paid[0]
    control(url, "DELETE")
    assert VERBS[name].call(llm, df, checkpoint=tmp_path).where("value is not null").count() == 200
    paid.append(control(url)["sequences"])
    assert paid[0] >= 130
    assert sum(paid) <= 200 * VERBS[name].requests_a_row + PROBES


@every_verb
def test_max_requests_raises_before_it_is_passed(spark, llm, url, name):
    with pytest.raises(ConfigError, match=r"needs \d0 requests, and max_requests=9"):
        VERBS[name].call(llm, numbered_table(spark, 10, 1), max_requests=9)
    assert control(url)["sequences"] < 3


@pytest.mark.parametrize(
    "name", [name if name in ("extract", "summarize") else pytest.param(name, marks=pytest.mark.slow) for name in VERBS]
)
def test_retry_errors_asks_about_the_stored_failures_and_nothing_else(spark, llm, url, tmp_path, name):
    verb, df = VERBS[name], table(spark, ["Fine.", "Refused [sim:status=400]"])
    assert verb.call(llm, df, checkpoint=tmp_path).where("error is not null").count() == 1
    control(url, "DELETE")
    verb.call(llm, df, checkpoint=tmp_path, retry_errors=True)
    asked = str(control(url)["recent"])
    assert ("Refused" in asked, "Fine." in asked) == (True, False)
