import itertools
import shutil

from pyspark.sql import functions as F

from spark_llm import Checkpoint
from tests.fixtures import calls
from tests.support import ROOT, control, of, sent, simulated


def test_a_row_rests_on_its_own_adapter_alone_and_rows_are_sent_adapter_by_adapter(spark, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_text(name)
    adapters = {**calls.ADAPTERS, "a": tmp_path / "a", "b": tmp_path / "b"}
    df = spark.range(60, numPartitions=1).selectExpr(
        "id", "'row ' || id text", "array('a', 'b', null)[int(id % 3)] lora"
    )
    call = {"adapter": F.col("lora"), "max_tokens": 40, "cache": False}

    def changes_of_adapter(server):
        return len(list(itertools.groupby(body["model"] for body in control(server)["recent"]))) - 1

    with simulated(spark, adapters=adapters) as llm:
        (server,) = llm.servers()
        control(server, "DELETE")
        llm.generate(df, "{text}", checkpoint=tmp_path / "saved", **call)
        assert (changes_of_adapter(server) <= 6, sent(server)) == (True, 60)
        assert of(df.withColumn("answer", llm.udf("{text}", **call)()).localCheckpoint()) == [
            f"row {n}" for n in range(60)
        ]
        assert (changes_of_adapter(server) <= 6, sent(server)) == (True, 60)

        earlier = shutil.copytree(ROOT / "tests/fixtures/checkpoint-format-3-adapters", tmp_path / "earlier")
        assert of(calls.with_adapters(spark, llm, earlier, max_requests=0)) == ["one", "two"]
        assert Checkpoint(spark, earlier).tasks().count() == 1

    (tmp_path / "b/weights").write_text("retrained")
    with simulated(spark, adapters={"unused": "/adapters/unused", **adapters}) as llm:
        done = llm.generate(df, "{text}", checkpoint=tmp_path / "saved", details=True, **call)
        assert {row.lora for row in done.where("not answer.reused").collect()} == {"b"}
        assert llm.last_call.requests == 20
