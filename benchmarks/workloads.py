"""Seeded workloads. A word is one token, for the simulated engine and for SmolLM2 alike."""

import itertools
import random
from dataclasses import dataclass

WORDS = "time year people way day man thing woman life child world school state family student group".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list
    max_tokens: int
    choices: list | None = None


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def ragged(rows=4000, seed=0):
    rng = random.Random(seed)
    lengths = [min(512, max(1, round(rng.lognormvariate(4.2, 0.8)))) for _ in range(rows)]
    return Workload("ragged", [f"{words(rng, 119)} [sim:tokens={length}]" for length in lengths], 512)


def short(rows=40_000, seed=0):
    rng = random.Random(seed)
    return Workload("short", [f"{number} {words(rng, 11)}" for number in range(rows)], 1)


def relational(documents=600, tokens=1500, questions=6, seed=0):
    """A quarter of the rows repeat another."""
    rng = random.Random(seed)
    asked = [words(rng, 10) for _ in range(questions)]
    distinct = [f"{text} {one}" for text in (words(rng, tokens) for _ in range(documents)) for one in asked]
    prompts = distinct + rng.choices(distinct, k=len(distinct) // 3)
    rng.shuffle(prompts)
    return Workload("relational", prompts, 8)


def documents(rows, tokens, seed):
    rng = random.Random(seed)
    return Workload("documents", [words(rng, tokens) for _ in range(rows)], 1)


def shared_prefixes(prefixes=512, rows=4096):
    """The shape of the workload that Daft published, with fewer rows."""
    rng = random.Random(0)
    heads = [words(rng, 256) for _ in range(prefixes)]
    return Workload("prefixes", [f"{rng.choice(heads)} {words(rng, 256)}" for _ in range(rows)], 128)


def unrelated(rows, seed):
    """For a real model on a CPU."""
    rng = random.Random(seed)
    return Workload("cpu", [words(rng, 40) for _ in range(rows)], 16)


def uneven(rows, seed):
    """A real model ends these by itself: some after a sentence, and others only at the limit."""
    rng = random.Random(seed)
    short_ones = ("What is the capital of France?", "What is 2 + 2?", "What colour is grass?")
    asked = [rng.choice(short_ones) if number % 4 else "Write a long story." for number in range(rows)]
    return Workload("uneven", [f"({words(rng, 5)})\n{question}" for question in asked], 48)


def open_ended(questions):
    """Customers' questions, which a small model often answers in a loop. The limit is our own default."""
    asks = itertools.cycle(("Write a reply to this customer.", "List the steps to solve this."))
    return Workload("loops", [f"{text}\n\n{next(asks)}" for text in questions], 4096)


def rubric(intents):
    lines = (f"- {intent}: the customer asks about {intent.replace('_', ' ')}." for intent in intents)
    return "You sort a bank's messages. Answer with one of these intents, and with nothing else.\n" + "\n".join(lines)


def labels(questions, intents):
    return Workload("labels", [f"{rubric(intents)}\n\nMessage: {text}" for text in questions], 8, intents)
