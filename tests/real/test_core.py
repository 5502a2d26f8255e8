"""The core on real vLLM, whichever version SPARK_LLM_VLLM_PYTHON has, and on servers that are set up unusually."""

import datetime
import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

from spark_llm import InferenceError, ServerManager
from spark_llm.errors import unwrapping
from tests.support import CHAT_MODEL, NEARLY_FREE, answers, families, is_alive, numbered, prompts, spark_session

FRANCE = "What is the capital of France?"


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[2]") as session:
        yield session


def mistral_folder(folder):
    """vLLM takes Mistral's own tokenizer for a folder with `consolidated` weights. These are random."""
    where = "import mistral_common; print(mistral_common.__path__[0])"
    package = subprocess.check_output([os.environ["SPARK_LLM_VLLM_PYTHON"], "-c", where], text=True).strip()
    shutil.copy(f"{package}/data/mistral_instruct_tokenizer_240323.model.v3", folder / "tokenizer.model.v3")
    config = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "vocab_size": 32768}
    config.update(hidden_size=64, intermediate_size=64, num_hidden_layers=1, max_position_embeddings=512)
    config.update(num_attention_heads=1, num_key_value_heads=1, sliding_window=None, bos_token_id=1, eos_token_id=2)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "consolidated.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return folder


def check_text_a_date_labels_and_an_over_long_row(spark, llm, *, is_trained):
    df, udf = prompts(spark, [FRANCE]), llm.udf(max_tokens=12, details=True)
    paris, long, null = answers(prompts(spark, [FRANCE, "word " * 999, None]), udf("prompt"))
    assert (paris.error, long.error.kind, null) == (None, "too_long", None)
    assert ("Paris" in paris.value) == is_trained
    assert FRANCE not in str(llm.logs(10_000))

    question = "Give a day in July 1789, in JSON. {prompt}"
    (day,) = answers(df, llm.udf(question, schema="day date not null", max_tokens=40, details=True)())
    # Random weights keep to the form, and may still name the 31st of June.
    assert isinstance(day.value.day, datetime.date) if is_trained else len(json.loads(day.text)["day"]) == 10

    choices = [f"The capital of France is {city}" for city in ("Lyon", "Paris")]
    (label,) = answers(df, llm.udf(choices=choices, details=True)("prompt"))
    assert label.value in choices[is_trained:]
    assert sum(label.probabilities.values()) == pytest.approx(1)

    # Enough rows for shared requests, where this version and tokenizer allow them.
    many = answers(prompts(spark, [f"{n}" for n in range(100)]), llm.udf(max_tokens=1, details=True)("prompt"))
    assert {(one.error, one.completion_tokens) for one in many} == {(None, 1)}


@pytest.mark.slow
def test_a_model_in_mistrals_format(spark, tmp_path):
    engine_args = {"max_model_len": 512, "load_format": "dummy"}
    with ServerManager(spark, mistral_folder(tmp_path), engine_args=engine_args) as llm:
        check_text_a_date_labels_and_an_over_long_row(spark, llm, is_trained=False)


@pytest.mark.slow  # the other tests cover this on the usual version
def test_a_trained_model_and_a_restart(spark):
    with ServerManager(spark, CHAT_MODEL, engine_args={"max_model_len": 512}) as llm:
        check_text_a_date_labels_and_an_over_long_row(spark, llm, is_trained=True)
        processes = families(llm)
        psutil.Process(llm.servers()[0].pid).kill()
        assert "Paris" in answers(prompts(spark, [FRANCE]), llm.udf(max_tokens=12, cache=False)("prompt"))[0]
        assert llm.stats().restarts == 1
        processes += families(llm)
    assert not [process for process in processes if is_alive(process)]


def with_thinking_tags(folder):
    """SmolLM2's tokenizer with two tokens renamed, as a reasoning parser needs them. Its template has no switch."""
    files = snapshot_download(CHAT_MODEL, allow_patterns="*.json")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        text = Path(files, name).read_text()
        (folder / name).write_text(text.replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    return folder


@pytest.mark.slow
def test_a_reasoning_parser_and_raw_logits_change_no_value(spark, tmp_path):
    engine_args = {**NEARLY_FREE, "reasoning_parser": "qwen3", "logprobs_mode": "raw_logits"}
    with ServerManager(spark, with_thinking_tags(tmp_path), engine_args=engine_args) as llm:
        df = numbered(spark, 230, 1)
        typed = answers(df, llm.udf(schema="ok boolean not null", max_tokens=16, details=True)("prompt"))
        assert [one.text for one in typed if one.error] == []
        with pytest.raises(InferenceError, match="ignores a schema on raw completions"), unwrapping():
            answers(df, llm.udf(schema="ok boolean", chat=False)("prompt"))
        # Random weights give every token a logit near 0. Taken for a log-probability, that makes length free.
        (label,) = answers(df.limit(1), llm.udf(choices=["a b c", "a", "b"], details=True)("prompt"))
        assert label.value in ("a", "b")
