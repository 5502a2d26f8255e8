"""Arguments that are refused before Spark or a server is needed."""

import dataclasses
import inspect
import sys

import pytest

from spark_llm import ConfigError, Endpoint
from spark_llm.execution.runner import CallSettings
from spark_llm.operators.catalog import TASKS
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


@pytest.mark.parametrize("verb", TASKS)
def test_a_verbs_defaults_agree_in_its_method_its_task_and_its_flag(verb):
    of_method = inspect.signature(getattr(Endpoint, verb)).parameters
    own = [one for one in dataclasses.fields(TASKS[verb]) if one.init and one.name != "options"]
    shared = {one.name: one.default for one in dataclasses.fields(CallSettings) if one.name in of_method}
    assert len(shared) == 4
    assert {name: of_method[name].default for name in shared} == shared
    for argument in own:
        default = inspect.Parameter.empty if argument.default is dataclasses.MISSING else argument.default
        name = TASKS[verb].template_argument if argument.name == "template" else argument.name
        assert of_method[name].default == default, name
        if default not in (inspect.Parameter.empty, None, False):
            assert f"Default: {default}." in argument.metadata["flag"].help, name
