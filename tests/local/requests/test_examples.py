"""In every verb, an example is worded as a real row is."""

import pytest

from spark_llm import ConfigError
from tests.support import control, prompts

TEMPLATE = "Message: {prompt}"
CALLS = {
    "generate": ("Fine.", "Fine.", lambda llm, df, **more: llm.generate(df, TEMPLATE, **more)),
    "udf": ("Fine.", "Fine.", lambda llm, df, **more: df.select(llm.udf(TEMPLATE, **more)()).collect()),
    "classify": ("b", "b", lambda llm, df, **more: llm.classify(df, TEMPLATE, ["a", "b"], **more)),
    "filter": (False, "No", lambda llm, df, **more: llm.filter(df, TEMPLATE, **more)),
    "summarize": ("Fine.", "Fine.", lambda llm, df, **more: llm.summarize(df, TEMPLATE, "Sum up.", **more)),
}


@pytest.mark.parametrize("verb", CALLS)
def test_an_example_has_the_wording_of_a_row(spark, llm, server, verb):
    answer, written, call = CALLS[verb]
    call(llm, prompts(spark, ["ROW"]), examples=[("SHOWN", answer)], cache=False)
    example, said, row = (turn["content"] for turn in control(server)["recent"][-1]["messages"])
    assert example == row.replace("ROW", "SHOWN")
    assert said == written


def test_a_field_in_ddl_may_be_null_unless_it_is_not_null(spark, llm, server):
    for ddl in ("a int not null, b date, c array<int>", "struct<a: int not null, b: date, c: array<int>>"):
        prompts(spark, ["a"]).select(llm.udf(schema=ddl, cache=False)("prompt")).collect()
        fields = control(server)["recent"][-1]["response_format"]["format"]["json_schema"]["properties"]
        assert fields["a"]["type"] == "integer"
        assert fields["b"]["anyOf"] == [{"type": "string", "format": "date"}, {"type": "null"}]
        assert fields["c"]["anyOf"][0]["items"]["type"] == "integer"
    with pytest.raises(ConfigError, match="example 1 does not fit the schema"):
        llm.udf(schema="a int not null", examples=[("x", {"a": None})])
