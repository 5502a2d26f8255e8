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
from spark_llm import ServerManager, nearest
from tests.support import LARGER_MODEL, simulated, total

SETS = {"abt-buy": "product", "dblp-acm": "paper"}
SEEDS = range(3)
LEFT_ROWS = LABELLED_PAIRS = 100
CANDIDATES = 4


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
    most_calls = {"abt-buy": 2.95, "dblp-acm": 1.82}
    with session("local[2]") as spark:
        for name in SETS:
            data = DataSet.read(name)
            texts = dict(data.left + data.right)
            true_texts = {(texts[own], texts[other]) for own, other in data.matches}
            for wrong_share in (0, 0.02):
                runs = []
                with _knowing(spark, data.things(), wrong_share) as llm:
                    for seed in SEEDS[:1] if wrong_share else SEEDS:
                        reset(llm, 50)
                        spark.sparkContext.setJobGroup(group := f"{name} {wrong_share} {seed}", "")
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
                                len(spark.sparkContext.statusTracker().getJobIdsForGroup(group)) - 1,
                            )
                        )
                calls, recall, precision, by_id, seconds, jobs = map(mean, zip(*runs, strict=True))
                case, each = f"{name}, {wrong_share:.0%} flipped", " ".join(f"{run[0]:.2f}" for run in runs)
                # Independent flips are the simulator's own, so they have no targets.
                most, least = (None, None) if wrong_share else (most_calls[name], 0.95)
                show(f"{case}: calls for each left row", calls, at_most=most, note=each)
                show(f"{case}: recall", recall, at_least=least)
                show(f"{case}: precision", precision, at_least=least and 0.98, note=f"{by_id:.3f} by ids")
                show(f"{case}: Spark jobs", jobs, at_most=most and 50, note=f"{seconds:.0f} s")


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
            truth = data.groups()
            for wrong_share in (0, 0.02):
                with _knowing(spark, {text: [truth[id]] for id, text in rows}, wrong_share) as llm:
                    reset(llm, 50)
                    done = llm.deduplicate(_frame(spark, rows), data.question, cache=False)
                    found, calls = dict(done.select("id", "group").collect()), total(llm, "requests") / len(rows)
                shares = []
                for wanted in (truth, by_ids):
                    right = _pair_count((wanted[id], found[id]) for id in found)
                    shares += [right / _pair_count(found.values()), right / _pair_count(wanted.values())]
                case, least = f"{name}, {wrong_share:.0%} flipped", None if wrong_share else 0.995
                show(f"{case}: calls for each row", calls, at_most=least and 10)
                show(f"{case}: pair precision", shares[0], at_least=least, note=f"{shares[2]:.3f} by ids")
                show(f"{case}: pair recall", shares[1], at_least=least, note=f"{shares[3]:.3f} by ids")


def _f1(found, truth):
    right = len(found & truth)
    note = f"precision {right / max(1, len(found)):.2f}, recall {right / len(truth):.2f}"
    return 2 * right / (len(found) + len(truth)), note


def _candidates(left, right):
    found = nearest(left, right, k=CANDIDATES, text="text").select("left", "right", "similarity", "rank").collect()
    return sorted(found, key=lambda row: (row.left.id, row.rank))


def _by_letters(candidates, labelled, matches):
    """The baseline: each row's nearest title, from the similarity on that does best on the labelled pairs."""

    def accepted(rows, least):
        return {(row.left.id, row.right.id) for row in rows if row.rank == 1 and row.similarity >= least}

    truth = {(row.left.id, row.right.id) for row in labelled} & matches
    return accepted(
        candidates, max((row.similarity for row in labelled), key=lambda one: _f1(accepted(labelled, one), truth))
    )


def real_join():
    """100 left titles against all right titles. The labelled pairs are the candidates of other left rows.

    The model takes 7 GB. The cases share a checkpoint, so each pair is asked about once.
    """
    with session("local[2]") as spark, ServerManager(spark, LARGER_MODEL) as llm:
        for name in SETS:
            data = DataSet.read(name)
            left, right = ([(id, text.split(" | ")[0]) for id, text in rows] for rows in (data.left, data.right))
            random.Random(0).shuffle(left)
            truth = {pair for pair in data.matches if pair[0] in dict(left[:LEFT_ROWS])}
            tables = _frame(spark, left[:LEFT_ROWS]), _frame(spark, right)
            others = _candidates(_frame(spark, left[LEFT_ROWS : LEFT_ROWS + LABELLED_PAIRS // CANDIDATES]), tables[1])
            rows = [(row.left.text, row.right.text, (row.left.id, row.right.id) in data.matches) for row in others]
            labelled = spark.createDataFrame(rows, ["left.text", "right.text", "label"])
            scores = {"the letters": _f1(_by_letters(_candidates(*tables), others, data.matches), truth)}
            cases = {
                "join": {"trial": False},  # the trial stops this model on DBLP-ACM
                "best=True": {"best": True, "trial": False},
                "labelled pairs": {"calibrate": labelled},
                "both": {"best": True, "calibrate": labelled},
            }
            with tempfile.TemporaryDirectory() as checkpoint:
                for case, options in cases.items():
                    joined = llm.join(*tables, data.question, candidates=CANDIDATES, checkpoint=checkpoint, **options)
                    scores[case] = _f1(_pairs(joined), truth)
            better = max(scores["best=True"][0], scores["the letters"][0])
            targets = {"best=True": scores["join"][0], "both": better - 0.02}
            for case, (f1, note) in scores.items():
                show(f"{name}, {case}: F1", f1, at_least=targets.get(case), note=note)
