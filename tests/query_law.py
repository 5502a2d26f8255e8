"""A UDF in any query gives the rows, counts and verdict of that query over stored answers."""

from collections import Counter
from dataclasses import dataclass

from hypothesis import strategies as st
from pyspark.sql import functions as F

from spark_llm import InferenceError
from spark_llm.errors import unwrapping
from tests.laws import BAD, said_to

ROWS = 48


@dataclass(frozen=True)
class Step:
    """It takes and gives `id`, `g`, `prompt`, the details `a`, and a text `b`."""

    sql: str
    python: object
    skips_rows: bool = False
    """Whether Spark may then leave some rows unasked."""


def _where(condition, **kind):
    return Step(f"select * from {{}} where {condition}", lambda df, second: df.where(condition), **kind)


def _with_b(expression):
    sql = f"select id, g, prompt, a, {expression} as b from {{}}"
    return Step(sql, lambda df, second: df.withColumn("b", F.expr(expression)))


_GROUPED = "min(id) as id", "min(g) as g", "min(prompt) as prompt", "min_by(a, id) as a", "string(count(*)) as b"
_OTHER = "(select id as other from range(0, 48, {}))"
STEPS = {
    "failed rows": _where("a.error is not null"),
    "good rows": _where("a.value is not null"),
    "null or one answer": _where("a.value is null or a.value = 're: p1'"),
    "filter on the input": _where("id % 3 != 0", skips_rows=True),
    "sort by id": Step("select * from {} order by id desc", lambda df, second: df.orderBy(F.desc("id"))),
    "sort by answer": Step("select * from {} order by a.value, id", lambda df, second: df.orderBy("a.value", "id")),
    "top by answer": Step(
        "select * from {} order by a.value, id limit 7", lambda df, second: df.orderBy("a.value", "id").limit(7)
    ),
    "top by id": Step("select * from {} order by id limit 7", lambda df, second: df.orderBy("id").limit(7), True),
    "window": _with_b("concat(b, row_number() over (partition by g order by a.value, id))"),
    "when": _with_b("case when a.error is null then concat(b, a.value) else 'none' end"),
    "repartition": Step("select /*+ repartition(3) */ * from {}", lambda df, second: df.repartition(3)),
    "coalesce": Step("select /*+ coalesce(1) */ * from {}", lambda df, second: df.coalesce(1)),
    "join by id": Step(
        f"select id, g, prompt, a, b from {{}} join {_OTHER.format(2)} on id = other",
        lambda df, second: df.join(df.sparkSession.range(0, ROWS, 2), "id"),
    ),
    "join by answer": Step(
        f"select id, g, prompt, a, b from {{}} join {_OTHER.format(1)} on a.value = concat('re: p', other)",
        lambda df, second: df.join(
            df.sparkSession.range(ROWS).toDF("other"), F.expr("a.value = concat('re: p', other)")
        ).drop("other"),
    ),
    "group": Step(
        f"select {', '.join(_GROUPED)} from {{}} group by a.value",
        lambda df, second: df.groupBy("a.value").agg(*map(F.expr, _GROUPED)).drop("value"),
    ),
    "second UDF": Step(
        "select id, g, prompt, a, concat(b, coalesce(again(a.value), '-')) as b from {}",
        lambda df, second: df.withColumn("b", F.concat("b", F.coalesce(second(F.col("a.value")), F.lit("-")))),
    ),
}


@dataclass(frozen=True)
class Query:
    steps: list[str]
    failing: range = range(0)
    distinct: int = ROWS
    partitions: int = 2
    is_shuffled: bool = False
    is_in_sql: bool = False
    max_error_rate: float | None = None


queries = st.builds(
    Query,
    st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=3),
    st.sampled_from([range(0), range(1), range(24), range(0, ROWS, 2), range(40, ROWS), range(ROWS)]),
    st.sampled_from([ROWS, 5]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 0.05, 0.5]),
)


def _rows(spark, query, df, second, name):
    """Runs the steps on a frame that has the answers."""
    if query.is_in_sql:
        spark.udf.register("again", second)
        text = name
        for step in query.steps:
            text = f"({STEPS[step].sql.format(text)})"
        df = spark.sql(text)
    else:
        for step in query.steps:
            df = STEPS[step].python(df, second)
    found = df.collect()
    rows = [(row.id, row.a and row.a.value, bool(row.a and row.a.error), row.b) for row in found]
    return rows if query.steps[-1].startswith(("sort", "top")) else sorted(rows)


def check(spark, first_llm, second_llm, model, query):
    """The two Endpoints lead to the model, and keep their counts apart."""
    prompts = [None if n == 30 else f"p{n % query.distinct}{BAD * (n in query.failing)}" for n in range(ROWS)]
    asked = [prompt for prompt in prompts if prompt]
    failed = sum(BAD in prompt for prompt in asked)
    skips_rows = any(STEPS[step].skips_rows for step in query.steps)
    limit = 1 if skips_rows else query.max_error_rate  # the rate is that of the rows which Spark asks about
    should_raise = failed == len(asked) if limit is None else failed > limit * len(asked)

    stored = [(n, n % 4, p, p and (said_to(p), "refused" if BAD in p else None), "") for n, p in enumerate(prompts)]
    stored = spark.createDataFrame(
        stored, "id long, g long, prompt string, a struct<value string, error string>, b string"
    )
    stored.createOrReplaceTempView("stored")
    expected = _rows(spark, query, stored, F.udf(lambda text: text and "re: re:"), "stored")

    table = spark.range(ROWS, numPartitions=query.partitions)
    table = table.select("id", F.expr("id % 4 as g"), F.array(*map(F.lit, prompts))[F.col("id")].alias("prompt"))
    table = table.repartition(3) if query.is_shuffled else table
    udf, before = first_llm.udf(details=True, max_error_rate=limit), first_llm.stats()
    spark.udf.register("ask", udf)
    table.createOrReplaceTempView("prompts")
    model.asked.clear()
    try:
        with unwrapping():
            lazy = table.select("*", udf("prompt").alias("a"), F.lit("").alias("b"))
            found = _rows(spark, query, lazy, second_llm.udf(), "(select *, ask(prompt) as a, '' as b from prompts)")
    except InferenceError as error:
        assert should_raise, error
        assert f"{failed} of {len(asked)} rows" in str(error) or f"All {len(asked)} rows" in str(error)
        return
    assert not should_raise
    assert found == expected
    assert Counter({prompt: times for prompt, times in model.asked.items() if prompt[0] == "p"}) <= Counter(asked)
    after = first_llm.stats()
    counts = after.rows - before.rows, after.errors.get("bad_input", 0) - before.errors.get("bad_input", 0)
    # A task that runs several partitions cannot tell an equal row of the next one from a second evaluation.
    if skips_rows or ("coalesce" in query.steps and query.distinct < ROWS):
        assert counts[0] <= ROWS
        assert counts[1] <= failed
    else:
        assert counts == (ROWS, failed)
