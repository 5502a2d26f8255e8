import pytest

from spark_llm.cli.config import FLAGS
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
