from unittest.mock import Mock

import pytest

from spark_llm.cli import session
from spark_llm.cli.config import FLAGS, Config
from spark_llm.cli.messages import with_flags


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("If it is wrong, skip_checks=['model'] overrules it.", "If it is wrong, --skip-check model overrules it."),
        ("Or pass env={'HF_TOKEN': ...}.", "Or pass the environment variable HF_TOKEN."),
        ("Pass env={'HF_HOME': ...} with a folder.", "Pass --conf spark.executorEnv.HF_HOME=... with a folder."),
        ("Name one with python= or SPARK_LLM_VLLM_PYTHON.", "Name one with SPARK_LLM_VLLM_PYTHON."),
        ("Pass on_demand=True, or pass checkpoint=.", "Pass --on-demand, or pass --checkpoint."),
        ("Raise max_model_len in engine_args.", "Raise max_model_len in --engine-arg."),
        ("Cannot read data/model= or model=7/part.", "Cannot read data/model= or model=7/part."),
        ("Failed.\nEvidence: set truncate=True", "Failed.\nEvidence: set truncate=True"),
    ],
)
def test_a_fix_names_a_flag_and_what_is_quoted_stays(message, wanted):
    assert with_flags(message, FLAGS) == wanted


@pytest.mark.parametrize(("conf", "has_page"), [({}, "false"), ({"spark.ui.enabled": True}, "true")])
def test_a_commands_own_session_has_no_web_page_unless_asked(monkeypatch, conf, has_page):
    monkeypatch.setattr(session, "SparkSession", sessions := Mock())
    monkeypatch.setattr(session.warnings, "filterwarnings", Mock())
    with session.open_session(Config(conf=conf)):
        assert sessions.builder.config.call_args.kwargs["map"]["spark.ui.enabled"] == has_page
