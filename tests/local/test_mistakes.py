"""For the commonest mistakes, the cause and the fix are in the last lines on the screen."""

import traceback

import pandas as pd
import pytest

from spark_llm import Endpoint, ServerManager
from tests.support import prompts, sent, simulated

MISTAKES = {
    "Did you mean 'prompt'": lambda spark, llm, df: llm.generate(df, "{promt}"),
    "by reads 'di', a column": lambda spark, llm, df: llm.summarize(df, "{prompt}", "Sum up.", by="di"),
    "engine_args={'max_model_len': 2048}": lambda spark, llm, df: ServerManager(spark, "m", max_model_len=2048),
    "llm.udf(temperature=...)": lambda spark, llm, df: ServerManager(spark, "m", temperature=0),
    "Pass schema= ": lambda spark, llm, df: llm.udf(response_format={}),
    "'pattern'": lambda spark, llm, df: llm.udf(regex="a"),
    "llm.generate()": lambda spark, llm, df: llm.udf(checkpoint="run-1"),
    "Did you mean 'temperature'?\n": lambda spark, llm, df: llm.udf(temprature=1),
    "not a pandas DataFrame": lambda spark, llm, df: llm.generate(pd.DataFrame(), "{prompt}"),
    "call start() first": lambda spark, llm, df: simulated(spark).udf(),
    "where is not a condition": lambda spark, llm, df: llm.generate(df, "{prompt}", where="id >"),
    "filter has no option 'output'": lambda spark, llm, df: llm.filter(df, "{prompt}", output="kept"),
    "labels must be": lambda spark, llm, df: llm.classify(df, "{prompt}", ["a", "a"]),
    "must first be called": lambda spark, llm, df: df.withColumn("answer", llm.udf("{prompt}")),
    "Double literal braces": lambda spark, llm, df: llm.udf('{prompt} as {"a": 1}'),
}


def last_lines(error):
    return "".join("".join(traceback.format_exception(error)).splitlines(keepends=True)[-3:])


@pytest.mark.parametrize("fix", MISTAKES)
def test_a_mistake_in_a_call(spark, llm, server, fix):
    with pytest.raises(Exception) as caught:
        MISTAKES[fix](spark, llm, prompts(spark, ["a"]))
    assert fix in last_lines(caught.value)
    assert len(str(caught.value)) < 400
    assert sent(server) == 0


def test_a_wrong_column_in_a_lazy_udf(spark, llm):
    with pytest.raises(Exception, match="UNRESOLVED_COLUMN") as caught, Endpoint("http://127.0.0.1:9"):
        prompts(spark, ["a"]).withColumn("answer", llm.udf("{promt}")())
    assert "Did you mean" in last_lines(caught.value)


def test_a_failed_start_ends_with_its_cause_and_fix(spark, tmp_path):
    (tmp_path / "log").write_text("noise\n" * 99 + "OSError: No space left on device")
    with pytest.raises(Exception, match="did not start") as caught:
        simulated(spark, "failing", sim={"fail_with": tmp_path / "log"}).start()
    assert [line.split()[0] for line in last_lines(caught.value).splitlines()] == ["Cause", "Fix:", "Evidence:"]
