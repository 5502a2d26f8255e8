"""Arguments that are refused before Spark or a server is needed."""

import sys

import pytest

from spark_llm import ConfigError, Endpoint
from spark_llm.operators.matching.compared import check_packages

HUGE = "x" * 8_500_000


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("tools", lambda llm: llm.udf(tools=[{"name": "f", "description": HUGE}])),
        ("examples", lambda llm: llm.generate(None, "{a}", examples=[(HUGE[:500], "a")] * 17_000)),
        ("instruction", lambda llm: llm.summarize(None, "{a}", HUGE)),
        ("instruction", lambda llm: llm.extract(None, "{a}", "a int", instruction=HUGE)),
        ("labels", lambda llm: llm.classify(None, "{a}", {"a": HUGE, "b": ""})),
        ("system", lambda llm: llm.generate(None, "{a}" + HUGE[:3_000_000], system=HUGE[:6_000_000])),
    ],
)
def test_a_fixed_text_that_no_request_could_hold_is_refused(name, call):
    with pytest.raises(ConfigError, match=rf"^{name} has [\d,]+ characters.*8,000,000"):
        call(Endpoint("http://127.0.0.1:9"))


@pytest.mark.parametrize(("module", "features"), [("sparse_dot_topn", None), ("faiss", "vector")])
def test_matching_without_its_extra_names_it(monkeypatch, module, features):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"needs {module}.*spark-llm-batch\[matching\]"):
        check_packages(None, features)
