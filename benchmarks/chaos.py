"""Jobs during which servers, supervisors and executors are killed at random. Every row is checked."""

import random
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
from pyspark.sql import functions as F

from benchmarks.harness import show
from tests.support import TWO_EXECUTORS, executors, numbered, simulated, spark_session, wait_until, with_word
from tests.verbs import VERBS, numbered_table

SEED = 7


@contextmanager
def killing(rng, kinds, pause):
    kills, finished = Counter(), threading.Event()

    def kill_at_random():
        while not finished.wait(rng.uniform(*pause)):
            kind, pick = kinds[kills.total() % len(kinds)], rng.random()
            with suppress(psutil.Error, IndexError):
                engines = with_word("chaos-model")
                victims = {"server": engines, "supervisor": [engine.parent() for engine in engines]}
                chosen = victims.get(kind, list(executors().values()))
                chosen[int(pick * len(chosen))].kill()
                kills[kind] += 1

    killer = threading.Thread(target=kill_at_random)
    killer.start()
    try:
        yield kills
    finally:
        finished.set()
        killer.join()


def killed(kills):
    return ", ".join(f"{count} {kind}s" for kind, count in kills.items()) + " killed"


def misplaced(rows, count):
    """Ids that are missing, doubled or foreign."""
    found = Counter(row.id for row in rows)
    return (found - Counter(range(count))).total() + (Counter(range(count)) - found).total()


def chaos():
    count, kinds = 200_000, ["server", "server", "supervisor", "server", "executor"]
    with spark_session(TWO_EXECUTORS) as spark, simulated(spark, "chaos-model") as llm:  # noqa: SIM117
        with killing(random.Random(SEED), kinds, (3, 9)) as kills:
            rows = numbered(spark, count, 40).withColumn("answer", llm.udf(cache=False)("prompt")).collect()
    show("chaos: kinds of process killed", len(kills), at_least=3, note=killed(kills))
    show("chaos: ids lost or doubled", misplaced(rows, count), at_most=0)
    show("chaos: rows null or misaligned", sum(row.answer != f"row {row.id}" for row in rows), at_most=0)
    show("chaos: servers left", len(with_word("chaos-model")), at_most=0)


def chaos_generate():
    """Ten rows to a prompt. One more executor is killed after the call, when the servers have been stopped."""
    count, rng = 40_000, random.Random(SEED)
    with spark_session(TWO_EXECUTORS) as spark:
        df = spark.range(count, numPartitions=4).select(
            "id", F.concat(F.lit("row "), F.col("id") % 4000).alias("prompt")
        )
        for temperature, is_saved in ((0, False), (0, True), (0.8, False), (0.8, True)):
            name = f"chaos, generate, {'sampled' if temperature else 'greedy'}, {'a' if is_saved else 'no'} checkpoint"
            with tempfile.TemporaryDirectory() as folder:
                saving = {"checkpoint": folder, "checkpoint_interval": 10} if is_saved else {}
                wait_until(lambda: len(executors()) == 2, 60)
                slow = {"speed": 0.4 if temperature == 0 else 4}
                with (
                    simulated(spark, "chaos-model", sim=slow) as llm,
                    killing(rng, ["executor", "server", "supervisor"], (15, 30)) as kills,
                ):
                    done = llm.generate(df, "[sim:tokens=40] {prompt}", temperature=temperature, cache=False, **saving)
                wait_until(lambda: len(executors()) == 2, 60)
                rng.choice(list(executors().values())).kill()
                rows = done.collect()
            wrong = sum(row.answer.split()[1:3] != row.prompt.split() for row in rows)
            shared = count - len({row.answer for row in rows}) if temperature else 0
            show(
                f"{name}: executors killed", kills["executor"] + 1, at_least=2, note=killed(kills) + " during the call"
            )
            show(f"{name}: ids lost or doubled", misplaced(rows, count), at_most=0)
            show(f"{name}: answers wrong or shared", wrong + shared, at_most=0)


def chaos_verbs():
    """Every verb that runs at once, with a checkpoint, against what the same call gives undisturbed."""
    count, rng = 600, random.Random(SEED)
    with spark_session(TWO_EXECUTORS, {"spark.sql.shuffle.partitions": "4"}) as spark:
        df = numbered_table(spark, count, 4, "[sim:delay=1] row ")
        for name, verb in VERBS.items():
            wait_until(lambda: len(executors()) == 2, 60)
            settings = {"sim": {"kind": verb.kind}, "engine_args": {"max_num_seqs": 32}}
            with tempfile.TemporaryDirectory() as folder, simulated(spark, "chaos-model", **settings) as llm:
                wanted = set(verb.call(llm, df, cache=False).collect())
                with killing(rng, ["executor", "server", *["supervisor", "server"] * 2], (3, 7)) as kills:
                    done = verb.call(llm, df, cache=False, checkpoint=folder, checkpoint_interval=5)
                rows = done.collect()
            show(f"chaos, {name}: executors killed", kills["executor"], at_least=1, note=killed(kills))
            show(f"chaos, {name}: ids lost or doubled", misplaced(rows, count), at_most=0)
            show(f"chaos, {name}: rows that differ", len(set(rows) - wanted), at_most=0)
