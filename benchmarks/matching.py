"""`join` and `deduplicate` on Abt-Buy and DBLP-ACM, whose folder is the variable MATCHING."""

import gzip
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from pyspark.sql import functions as F

from benchmarks.harness import reset, session, show
from spark_llm import ServerManager
from tests.support import QUALITY_MODEL, simulated, total

SETS = {"abt-buy": "product", "dblp-acm": "paper"}
SEEDS = range(5)


@dataclass
class DataSet:
    left: list
    right: list
    matches: set
    question: str

    @classmethod
    def read(cls, name):
        if not (folder := os.environ.get("MATCHING")):
            sys.exit("Pass --matching=FOLDER, the folder of abt-buy.json.gz and dblp-acm.json.gz.")
        data = json.loads(gzip.decompress(Path(folder, f"{name}.json.gz").read_bytes()))
        left, right = ([(f"{side} {id}", text) for id, text in data[side]] for side in ("left", "right"))
        matches = {(f"left {own}", f"right {other}") for own, other in data["matches"]}
        return cls(left, right, matches, f"A: {{left.text}}\nB: {{right.text}}\nAre A and B the same {SETS[name]}?")

    def things(self):
        """For each text, the matches that it is part of. A model cannot tell equal texts apart."""
        texts, things = dict(self.left + self.right), defaultdict(set)
        for number, pair in enumerate(sorted(self.matches)):
            for id in pair:
                things[texts[id]].add(number)
        return {text: sorted(numbers) for text, numbers in things.items()}

    def groups(self):
        """The connected components of the matches."""
        group = {id: {id} for id, _ in self.left + self.right}
        for own, other in self.matches:
            merged = group[own] | group[other]
            group.update(dict.fromkeys(merged, merged))
        return {id: min(members) for id, members in group.items()}


def _frame(spark, rows, seed=0):
    """Samples are drawn by hashes that take in the columns of `on`, so another `seed` draws others."""
    return spark.createDataFrame(rows, "id string, text string").coalesce(2).withColumn("seed", F.lit(seed))


@contextmanager
def _knowing(spark, things, wrong_share):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "things.json")).write_text(json.dumps(things))
        with simulated(spark, sim={"things": path, "wrong_share": wrong_share}) as llm:
            yield llm


def _reworded(question, seed):
    """The simulated model's mistakes follow from the prompt, so each seed gets a prompt of its own."""
    return f"Case {seed}\n{question}"


def _pairs(joined):
    return set(map(tuple, joined.select("left.id", "right.id").collect()))


def join():
    most_calls = {"abt-buy": 3.0, "dblp-acm": 2.0}
    with session("local[2]") as spark:
        for name in SETS:
            data = DataSet.read(name)
            texts = dict(data.left + data.right)
            true_texts = {(texts[own], texts[other]) for own, other in data.matches}
            for wrong_share in (0, 0.02):
                runs = []
                with _knowing(spark, data.things(), wrong_share) as llm:
                    for seed in SEEDS:
                        reset(llm, 50)
                        tables, began = (_frame(spark, rows, seed) for rows in (data.left, data.right)), time.time()
                        found = _pairs(
                            llm.join(*tables, _reworded(data.question, seed), recall=0.95, on="seed", cache=False)
                        )
                        runs.append(
                            (
                                total(llm, "requests") / len(data.left),
                                len(found & data.matches) / len(data.matches),
                                mean((texts[own], texts[other]) in true_texts for own, other in found),
                                len(found & data.matches) / len(found),
                                time.time() - began,
                            )
                        )
                calls, recall, precision, by_id, seconds = map(mean, zip(*runs, strict=True))
                case, each = f"{name}, {wrong_share:.0%} flipped", " ".join(f"{run[0]:.2f}" for run in runs)
                most = 8 if wrong_share else most_calls[name]
                show(f"{case}: calls for each left row", calls, at_most=most, note=f"{each}; {seconds:.0f} s")
                show(f"{case}: recall", recall, at_least=0.95)
                show(f"{case}: precision", precision, at_least=0.98, note=f"{by_id:.3f} by ids")


def _pair_count(labels):
    return sum(count * (count - 1) // 2 for count in Counter(labels).values())


def deduplicate():
    """Both tables of a set as one. Equal texts always share a group, so the truth here has them in one."""
    with session("local[2]") as spark:
        for name in SETS:
            data = DataSet.read(name)
            rows, by_ids = data.left + data.right, data.groups()
            first_with = {text: id for id, text in reversed(rows)}
            data.matches |= {(id, first_with[text]) for id, text in rows}
            truth, runs = data.groups(), []
            with _knowing(spark, {text: [truth[id]] for id, text in rows}, 0.02) as llm:
                for seed in SEEDS[:2]:
                    reset(llm, 50)
                    df, question = _frame(spark, rows, seed), _reworded(data.question, seed)
                    done = llm.deduplicate(df, question, recall=0.95, on="seed", cache=False)
                    found, run = dict(done.select("id", "group").collect()), [total(llm, "requests") / len(rows)]
                    for wanted in (truth, by_ids):
                        right = _pair_count((wanted[id], found[id]) for id in found)
                        run += [right / _pair_count(found.values()), right / _pair_count(wanted.values())]
                    runs.append(run)
            calls, precision, recall, *by_id = map(mean, zip(*runs, strict=True))
            show(f"{name}, 2% flipped: calls for each row", calls)
            show(f"{name}, 2% flipped: pair precision", precision, at_least=0.95, note=f"{by_id[0]:.3f} by ids")
            show(f"{name}, 2% flipped: pair recall", recall, at_least=0.9, note=f"{by_id[1]:.3f} by ids")


def real_join():
    """100 left rows against the whole right table, with ten candidates and the first 200 characters of each text."""
    with session("local[2]") as spark, ServerManager(spark, QUALITY_MODEL, engine_args={"block_size": 32}) as llm:
        for name in SETS:
            data, rng = DataSet.read(name), random.Random(0)
            left, right = ([(id, text[:200]) for id, text in rows] for rows in (data.left, data.right))
            rng.shuffle(left)
            truth = {pair for pair in data.matches if pair[0] in dict(left[:100])}
            with tempfile.TemporaryDirectory() as checkpoint:
                for case, calibrate in {"plain": False, "calibrate=True": True}.items():
                    before, tables = llm.stats().rows, (_frame(spark, left[:100]), _frame(spark, right))
                    options = {"candidates": 10, "calibrate": calibrate, "checkpoint": checkpoint}
                    found = _pairs(llm.join(*tables, data.question, recall=0.95, **options))
                    show(f"{name}, {case}: calls for each left row", (llm.stats().rows - before) / 100)
                    show(f"{name}, {case}: precision", len(found & truth) / max(1, len(found)))
                    show(f"{name}, {case}: recall", len(found & truth) / len(truth))
