"""Past a limit, input is refused quickly. Below it, a job runs at Spark's default heap of 1 GB."""

import json
import subprocess
import sys

import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_llm import ConfigError, limits
from tests.support import ROOT, answers, numbered, of, prompts, sent, simulated, spark_session

# It ends itself at 512 MiB more than its imports took, or after ten seconds of CPU.
CAPPED = """
import resource, sys, psutil
from spark_llm import ConfigError
from spark_llm.cli.config import Config
from spark_llm.cli.files.places import Place
from spark_llm.cli.files.reading import Input
from spark_llm.requests.template import Template
from spark_llm.schema.conversion import output_schema, types
import jsonschema, pydantic
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (512 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 10,) * 2)

def nested(wrap, inner, depth):
    for _ in range(depth):
        inner = wrap(inner)
    return inner

def of_object(**fields):
    return {"type": "object", "properties": fields}

def read(name, text):
    with open(name, "w") as file:
        file.write(text)
    Input(Place.of(name), Config(), ["c0"])

WIDE = [f"c{n}" for n in range(100_000)]
DOUBLING = {f"d{n}": of_object(a={"$ref": f"#/$defs/d{n + 1}"}, b={"$ref": f"#/$defs/d{n + 1}"}) for n in range(30)}
for code in sys.argv[1:]:
    try:
        eval(code)
        print("accepted")
    except ConfigError as error:
        print(error)
"""
REFUSED = {
    "output_schema({'$ref': '#/$defs/d0', '$defs': {**DOUBLING, 'd30': {'type': 'string'}}}, None)": "2,000 fields",
    "output_schema(nested(lambda one: of_object(a=one, b=one), {'type': 'string'}, 30), None)": "1,000,000 characters",
    "output_schema(nested(lambda one: of_object(a=one), {'type': 'string'}, 25), None)": "24 levels",
    "output_schema(nested(lambda one: of_object(a=one), {'type': 'string'}, 5000), None)": "24 levels",
    "output_schema('{\"items\":' * 9999 + '1' + '}' * 9999, None)": "24 levels",
    "output_schema(nested(types.ArrayType, types.StringType(), 100), None)": "24 levels",
    "output_schema(nested(lambda one: pydantic.create_model('M', a=(one, ...)), str, 30), None)": "24 levels",
    "output_schema(of_object(**dict.fromkeys(WIDE[:2001], {'type': 'string'})), None)": "2,000 fields",
    "Template.parse(''.join('{%s}' % name for name in WIDE))": "500 columns",
    "read('a.csv', (','.join(WIDE) + '\\n') * 3)": "2,000 columns",
    "read('a.json', __import__('json').dumps(dict.fromkeys(WIDE, 1)))": "2,000 columns",
    "read('a.jsonl', ''.join('{\"c0\": {\"%s\": 1}}\\n' % name for name in WIDE))": "2,000 columns",
}


def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    said = subprocess.check_output([sys.executable, "-c", CAPPED, *REFUSED], cwd=tmp_path, text=True).splitlines()
    assert [line for line, limit in zip(said, REFUSED.values(), strict=True) if limit not in line] == []


def test_the_docs_state_every_limit():
    table = (ROOT / "docs/api.md").read_text().partition("## Limits")[2]
    table += (ROOT / "docs/documents.md").read_text().partition("| Limit for one file")[2].partition("\n\n")[0]
    values = [value for name, value in vars(limits).items() if name.isupper()]
    assert [value for value in values if f"{value:,}" not in table and f"{value >> 20} MiB" not in table] == []


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[2]", {"spark.sql.shuffle.partitions": "200"}) as session:
        assert session._jvm.Runtime.getRuntime().maxMemory() <= 1 << 30
        yield session


@pytest.fixture(scope="module")
def llm(spark):
    with simulated(spark) as manager:
        yield manager


def images(spark, rows, megabytes):
    # Spark would put a constant of this size into the plan, and so into every task.
    image = f"cast(rpad(concat('GIF8', id), {megabytes << 20}, 'x') as binary)"
    return spark.range(rows, numPartitions=2).selectExpr("id", f"{image} as image")


@pytest.mark.slow
def test_a_hundred_large_images(spark, llm):
    done = llm.generate(images(spark, 100, 10), "Look", images="image")
    assert done.where("answer = 'Look' and length(image) > 10000000").count() == 100


def test_images_at_the_limit_and_past_it(spark, llm):
    df = images(spark, 4, 20).union(images(spark, 1, 60).withColumn("id", F.lit(9)))
    done = llm.generate(df, "Look", images="image", details=True).drop("image")
    assert [one.value or one.error.kind for one in of(done)] == ["Look"] * 4 + ["too_long"]


@pytest.mark.parametrize("way", ["udf", "generate"])
def test_one_huge_prompt_costs_one_row(spark, llm, way):
    huge = F.when(F.col("id") == 3, F.repeat(F.concat("prompt", F.lit(" word")), 10_000_000))
    df = numbered(spark, 20, 2).withColumn("prompt", F.coalesce(huge, "prompt"))

    def results(**options):
        if way == "udf":
            return of(df.select("id", llm.udf(details=True, **options)("prompt").alias("answer")))
        return of(llm.generate(df, "{prompt}", details=True, **options).drop("prompt"))

    assert [one.error and one.error.kind for one in results()] == [None] * 3 + ["too_long"] + [None] * 16
    assert [one.truncated for one in results(truncate=True, max_tokens=2)] == [False] * 3 + [True] + [False] * 16


def test_a_huge_system_prompt_or_batch_line_is_not_sent(spark, llm):
    df = spark.range(1).selectExpr("id", "'Hi' as prompt", "repeat(string(id), 33000000) as rules")
    sent(llm.servers()[0])
    assert answers(df.drop("prompt"), llm.udf(system=df.rules, details=True)(F.lit("Hi")))[0].error.kind == "too_long"
    line = F.concat(F.lit('{"custom_id": "big", "body": "'), "rules", F.lit('"}'))
    (result,) = llm.batch(df.select(line.alias("value"))).collect()
    assert (result.custom_id, result.error.code) == ("big", "too_long")
    assert sent(llm.servers()[0]) == 0


@pytest.mark.timeout(120)
@pytest.mark.slow
def test_the_deepest_schema_and_the_widest_template(spark, llm):
    kind, value = T.StringType(), "a"
    for _ in range(limits.SCHEMA_DEPTH):
        kind, value = T.MapType(T.StringType(), kind), {"k": value}
    df = prompts(spark, [f"[sim:say]{json.dumps(value)}"])
    assert answers(df, llm.udf(schema=kind, details=True)("prompt"))[0].value == value
    assert of(llm.generate(df, "{prompt}", schema=kind)) == [value]
    with pytest.raises(ConfigError, match="24 levels"):
        llm.udf(schema="array<" * 70 + "int" + ">" * 70)

    names = [f"c{n}" for n in range(limits.TEMPLATE_FIELDS)]
    wide = spark.range(1).selectExpr("id", *(f"string(id + {n}) as {name}" for n, name in enumerate(names)))
    (said,) = of(llm.generate(wide, " ".join(f"{{{name}}}" for name in names)))
    assert said.split() == [str(n) for n in range(len(names))]
