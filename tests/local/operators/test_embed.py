import pyarrow as pa
import pyarrow.parquet
import pytest

from spark_llm import ConfigError
from tests.support import answers, prompts, simulated


@pytest.mark.core
def test_distinct_texts_are_paid_once_stored_as_floats_and_resumed(spark, tmp_path):
    df = prompts(spark, [f"text {n % 100}" for n in range(300)] + [None, "word " * 200], 2)
    with simulated(spark, sim={"kind": "embedding"}, engine_args={"max_model_len": 99}) as llm:

        def run(**options):
            before = llm.stats().prompt_tokens
            done = llm.embed(df, "A {prompt}", checkpoint=tmp_path, cache=False, **options)
            return answers(done, done["embedding"]), (llm.stats().prompt_tokens - before) / 3

        lazy = answers(df.selectExpr("id", "concat('A ', prompt) as text"), llm.embed_udf(dimensions=8)("text"))
        assert run(dimensions=8) == (lazy, 100)
        assert pyarrow.parquet.read_schema(next(tmp_path.glob("*format*/*/*commit*/*.parquet"))).field(
            "vector"
        ).type == pa.list_(pa.field("element", pa.float32()))
        (*good, null, long), paid = run(dimensions=8, details=True)
        assert ([one.value for one in good], null, long.error.kind, paid) == (lazy[:300], None, "too_long", 0)
        assert run(dimensions=4)[1] == 100

        found = llm.estimate(df, "A {prompt}", dimensions=8)
        assert (found.rows, found.requests, found.prompt_tokens, found.too_long_rows) == (302, 101, 300, 1)
        with pytest.raises(ConfigError, match="embed does not take max_tokens"):
            llm.embed(df, "{prompt}", max_tokens=5)
