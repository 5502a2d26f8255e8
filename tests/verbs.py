"""Every eager verb behind one signature, for the tests and benchmarks that must hold for all of them.

A call takes rows of (id, title, prompt), and gives a frame of (id, value, error). `error` is the kind.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pyspark.sql import functions as F

from spark_llm import InferenceError

TEMPLATE = "{title}{prompt}"
_OF_THE_CALL = ("checkpoint", "checkpoint_interval", "max_requests", "retry_errors")


@dataclass(frozen=True)
class Verb:
    call: Callable
    kind: str = "chat"
    """Of the simulated model."""
    writes_text: bool = False
    """Whether its value repeats the row's prompt, and so can be cut."""
    requests_a_row: int = 1


def _of_details(done, name):
    return done.select("id", F.col(f"{name}.value").cast("string").alias("value"), done[name].error.kind.alias("error"))


def generate(llm, df, **options):
    return _of_details(llm.generate(df, TEMPLATE, details=True, **options), "answer")


def with_columns(llm, df, **options):
    settings = {name: options.pop(name) for name in _OF_THE_CALL if name in options}
    columns = {name: llm.udf(f"{TEMPLATE} {name}", details=True, **options) for name in ("first", "second")}
    return _of_details(llm.with_columns(df, columns, **settings), "second")


def embed(llm, df, **options):
    return _of_details(llm.embed(df, TEMPLATE, dimensions=4, details=True, **options), "embedding")


def extract(llm, df, **options):
    return _of_details(llm.extract(df, TEMPLATE, "said string", details=True, evidence=True, **options), "fields")


def classify(llm, df, **options):
    return _of_details(llm.classify(df, TEMPLATE, ["a", "b"], details=True, **options), "label")


def _judged(call, options):
    """What the call gives, and any rows that failed."""
    try:
        return call(), None
    except InferenceError as error:
        if error.result is None or "max_error_rate" in options:
            raise
        return error.result, error.failed


def _with_verdicts(df, kept, failed, id="id"):
    """At a threshold of 0 every row that gets an answer is kept. So a row that is missing has no value."""
    failed = df.limit(0).selectExpr("id", "string(null)") if failed is None else failed.selectExpr(id, "error.kind")
    rows = df.join(kept.selectExpr(id, "'Yes'").toDF("id", "value"), "id", "left")
    return rows.join(failed.toDF("id", "error"), "id", "left").select("id", "value", "error")


def filter(llm, df, **options):
    return _with_verdicts(df, *_judged(lambda: llm.filter(df, TEMPLATE, threshold=0, **options), options))


def join(llm, df, **options):
    right = df.sparkSession.range(1).selectExpr("'other' as name")
    question = "{left.title}{left.prompt} {right.name}"
    kept, failed = _judged(lambda: llm.join(df, right, question, threshold=0, **options), options)
    return _with_verdicts(df, kept, failed, "left.id")


def deduplicate(llm, df, **options):
    """Each row has one other to be compared with."""
    others = df.selectExpr("id", "'' as title", "'other' as prompt", "true as is_other")
    both, question = (
        df.withColumn("is_other", F.lit(False)).union(others),
        "{left.title}{left.prompt} {right.title}{right.prompt}",
    )
    done, failed = _judged(lambda: llm.deduplicate(both, question, on="id", threshold=0, **options), options)
    merged = done.groupBy("id", "group").count().where("count = 2")
    return _with_verdicts(df, merged, failed and failed.where("not is_other"))


def summarize(llm, df, **options):
    return _of_details(llm.summarize(df, TEMPLATE, "Sum up.", by="id", details=True, **options), "summary")


def batch(llm, df, **options):
    """A line is the user's own request, so a cut reply stays a reply, and says that it was cut."""
    message = F.struct(F.lit("user").alias("role"), F.concat("title", "prompt").alias("content"))
    body = F.to_json(F.struct(F.array(message).alias("messages"), F.lit(0).alias("temperature")))
    lines = df.where("coalesce(title, prompt) is not null").select(
        F.col("id").cast("string").alias("custom_id"), F.lit("/v1/chat/completions").alias("url"), body.alias("body")
    )
    choice = "get_json_object(response.body, '$.choices[0].{}')".format
    error = f"coalesce(error.code, if({choice('finish_reason')} = 'length', 'cut_off', null))"
    value = f"if({error} is null, {choice('message.content')}, null)"
    done = llm.batch(lines, **options).selectExpr("bigint(custom_id) id", f"{value} value", f"{error} error")
    return df.select("id").join(done, "id", "left")


VERBS = {
    "generate": Verb(generate, writes_text=True),
    "with_columns": Verb(with_columns, writes_text=True, requests_a_row=2),
    "embed": Verb(embed, "embedding"),
    "extract": Verb(extract),
    "classify": Verb(classify),
    "filter": Verb(filter),
    "join": Verb(join),
    "deduplicate": Verb(deduplicate),
    "summarize": Verb(summarize, writes_text=True),
    "batch": Verb(batch, writes_text=True),
}


def table(spark, prompts):
    """A pair stands for a title and a prompt."""
    rows = [(at, *(one if isinstance(one, tuple) else ("", one))) for at, one in enumerate(prompts)]
    return spark.createDataFrame(rows, "id long, title string, prompt string").coalesce(1)


def numbered_table(spark, rows, partitions, prefix="row "):
    return spark.range(rows, numPartitions=partitions).selectExpr("id", "'' title", f"concat('{prefix}', id) prompt")
