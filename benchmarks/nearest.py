"""How the search of `nearest` grows with its tables, on made-up texts and vectors."""

import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet

from benchmarks.harness import cpu_seconds, python_workers, session, show
from benchmarks.matching import SETS, DataSet
from benchmarks.udf import peak_bytes
from spark_llm import nearest
from spark_llm.operators.matching.search.letters import Weights

SIZES, K, SAMPLE = (10_000, 100_000), 20, 1000
UNRELATED = 0.2
"""The share of left rows that are not a changed copy of a right row. Their nearest is the hardest to find."""


def _texts(count):
    """Six to fourteen words of the two data sets, and a model number. A copy loses, misspells and adds words."""
    rng, sets = random.Random(0), map(DataSet.read, SETS)
    words = [word for data in sets for _, text in data.left + data.right for word in text.split() if word.isalpha()]

    def new():
        code = "".join(rng.choices("ABCDEFGHKLMPRSTVX", k=3)) + str(rng.randrange(10_000))
        return [*rng.choices(words, k=rng.randint(6, 14)), code]

    def changed(text):
        kept = [word if rng.random() > 0.15 else word[:-2] + "e" for word in text if rng.random() > 0.25]
        return rng.sample(kept + rng.choices(words, k=2), len(kept) + 2)

    right = [new() for _ in range(count)]
    left = [new() if rng.random() < UNRELATED else changed(text) for text in right]
    return [list(map(" ".join, side)) for side in (left, right)]


def _vectors(count, width=384):
    """200 loose clusters, whose variance falls from one direction to the next as that of embeddings does."""
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((width, width)) / np.sqrt(np.arange(1, width + 1))[:, None]
    centres = 0.7 * rng.standard_normal((200, width))

    def new():
        return centres[rng.integers(200, size=count)] + rng.standard_normal((count, width))

    right = new()
    left = np.where(rng.random((count, 1)) < UNRELATED, new(), right + 0.7 * rng.standard_normal((count, width)))
    return [(side @ directions).astype(np.float32) for side in (left, right)]


def _write(folder, kind, count):
    """Also gives the exact nearest of some left rows, by a plain product of matrices."""
    left, right = _texts(count) if kind == "text" else _vectors(count)
    for name, values in (("left", left), ("right", right)):
        table = pa.Table.from_pandas(pd.DataFrame({"id": range(count), "value": list(values)}))
        pyarrow.parquet.write_table(table, f"{folder}/{name}-{count}", row_group_size=5000)
    if kind == "features":
        return (left[:SAMPLE] @ (right / np.linalg.norm(right, axis=1, keepdims=True)).T).argmax(axis=1)
    weights = Weights.learnt([left, right])
    index = weights.for_search(right).T.tocsr()
    return [(weights.for_search([text]) @ index).argmax() for text in left[:SAMPLE]]


def _measure(kind):
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:  # so that the data's memory is not the driver's
            truths = {count: pool.submit(_write, folder, kind, count).result() for count in SIZES}
        with session("local[2]") as spark:
            runs = []
            for count in (SIZES[0], *SIZES):  # the first warms Spark and its workers up
                left, right = (spark.read.parquet(f"{folder}/{name}-{count}") for name in ("left", "right"))
                began, before = time.time(), cpu_seconds(python_workers())
                found = nearest(left, right, k=K, **{kind: "value"})
                seconds = cpu_seconds(python_workers()) - before, time.time() - began
                best = found.where(f"rank = 1 and left.id < {SAMPLE}").select("left.id", "right.id").collect()
                share = sum(truths[count][own] == other for own, other in best) / SAMPLE
                runs.append((*seconds, peak_bytes(psutil.Process()), share))
    (cpu, wall, memory, share), (large_cpu, large_wall, large_memory, large_share) = runs[1:]
    show(
        f"{kind}: the search's CPU time, 100,000 / 10,000",
        large_cpu / cpu,
        at_most=30,
        note=f"{large_cpu:.1f} s, {cpu:.1f} s",
    )
    show(f"{kind}: the whole call's time, the same", large_wall / wall, note=f"{large_wall:.0f} s, {wall:.0f} s")
    show(f"{kind}: share of the exact nearest found", large_share, at_least=0.95, note=f"{share:.3f} at 10,000")
    show(f"{kind}: driver's memory, the same", large_memory / memory, at_most=1.2, note=f"{large_memory >> 20} MiB")


def nearest_texts():
    _measure("text")


def nearest_vectors():
    _measure("features")
