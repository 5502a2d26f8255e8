"""Whether answers are right: each of our defaults beside the plain way without it, on real vLLM.

The tasks were chosen before any was run. A figure is the mean over a group's tasks and both orders.
"""

import json
import os
import random
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from statistics import mean

from benchmarks import banking77, field_tasks
from benchmarks.harness import session, show
from spark_llm import ServerManager
from tests.support import QUALITY_MODEL

LABEL_TASKS = {
    "five topics": ["card_arrival", "exchange_rate", "lost_or_stolen_card", "change_pin", "terminate_account"],
    "alike names": ["card_arrival", "card_linking", "card_swallowed", "top_up_failed", "top_up_limits"],
    "drawn at random": None,
}
QUESTIONS = {
    "lost_or_stolen_card": "Is this message about a lost or stolen card?",
    "exchange_rate": "Is this message about an exchange rate?",
    "terminate_account": "Does the customer want to close the account?",
}


class Scores:
    def __init__(self):
        self._shares = defaultdict(lambda: defaultdict(list))

    def add(self, name, task, right):
        self._shares[name][task].append(mean(right))

    def mean(self, name):
        return mean(map(mean, self._shares[name].values()))

    def show(self, group, targets):
        for name, by_task in self._shares.items():
            each = "; ".join(" ".join(f"{share:.2f}" for share in shares) for shares in by_task.values())
            show(f"{group}: {name}", self.mean(name), at_least=targets.get(name), note=each)


@contextmanager
def served():
    """Calls share a checkpoint, so that equal prompts are paid for once. QUALITY_CHECKPOINT keeps it."""
    engine_args = {"block_size": 32, "max_model_len": 2048}
    with (
        session("local[2]") as spark,
        ServerManager(spark, QUALITY_MODEL, engine_args=engine_args) as llm,
        tempfile.TemporaryDirectory() as folder,
    ):
        yield spark, llm, {"checkpoint": os.environ.get("QUALITY_CHECKPOINT", folder)}


def quality():
    with served() as (spark, llm, saving):
        spark.conf.set("spark.sql.shuffle.partitions", "2")
        for group in (fields, labels, yes_or_no):
            group(spark, llm, saving)


def table(spark, pairs):
    return spark.createDataFrame([(at, *pair) for at, pair in enumerate(pairs)], "id int, text string, label string")


def fields(spark, llm, saving):
    scores = Scores()
    for name, first in field_tasks.TASKS.items():
        rows, examples = first.rows(12), first.rows(2, seed=1)
        df = table(spark, [(text, json.dumps(values)) for text, values in rows])
        for task in (first, first.reversed()):
            unbounded = {"type": "json_schema", "json_schema": {"name": "a", "schema": task.model.model_json_schema()}}
            by_hand = [
                (task.template.format(text=text), json.dumps({field.name: values[field.name] for field in task.fields}))
                for text, values in examples
            ]
            ways = {
                "vLLM's own grammar": {"extra_body": {"response_format": unbounded}},
                "Pydantic": {"schema": task.model},
                "DDL": {"schema": task.ddl},
                "examples by hand": {"examples": by_hand, "extra_body": {"response_format": unbounded}},
                "DDL with examples": {"schema": task.ddl, "examples": examples},
            }
            for way, options in ways.items():
                done = llm.generate(df, task.template, max_tokens=90, **options, **saving).collect()
                right = defaultdict(list)
                for row in done:
                    for field, wanted in json.loads(row.label).items():
                        kind = "absent" if wanted is None else "required" if field == task.fields[0].name else "present"
                        right[kind].append(_field(row.answer, field) == (wanted and wanted.lower()))
                for kind in ("required", "present", "absent"):
                    scores.add(f"{way}, {kind}", name, right[kind])
    targets = {"Pydantic, present": 0.85, "DDL, present": 0.85, "DDL, absent": 0.7}
    targets.update({f"DDL with examples, {kind}": scores.mean(f"examples by hand, {kind}") for kind in right})
    scores.show("fields", targets)


def _field(answer, name):
    """A reply that cannot be read is wrong for every field."""
    try:
        value = json.loads(answer).get(name) if isinstance(answer, str) else answer[name]
    except (ValueError, TypeError):
        return False
    return value and value.lower()


def _texts_by_intent():
    (intents, rows), texts = banking77.read("test"), defaultdict(list)
    for text, intent in random.Random(0).sample(rows, len(rows)):
        texts[intent].append(text.strip())
    return intents, texts


def labels(spark, llm, saving):
    scores, (intents, texts) = Scores(), _texts_by_intent()
    for task, names in LABEL_TASKS.items():
        names = names or random.Random(0).sample(intents, 5)

        def some(start, end, names=names):
            return [(text, name) for name in names for text in texts[name][start:end]]

        df, labelled, examples = table(spark, some(0, 12)), table(spark, some(12, 18)), some(18, 19)
        skewed = table(spark, [*some(0, 12, names[2:3]), *some(20, 40, names[2:3]), *some(0, 2, names[:2] + names[3:])])
        for order in (names, names[::-1]):
            plain = f"{{text}}\n\nWhich of these is it about: {', '.join(order)}?"
            listed = "".join(f"- {name}\n" for name in order)
            ours = f"Choose the label that fits best:\n{listed}\n{{text}}\n\nAnswer with the label alone."
            by_hand = [(ours.format(text=text), name) for text, name in examples]
            for way, template, options in (
                ("a plain question", plain, {}),
                ("examples by hand", ours, {"examples": by_hand}),
            ):
                done = llm.generate(df, template, choices=order, **options, **saving)
                scores.add(way, task, [row.answer == row.label for row in done.collect()])
            ways = {
                "classify": (df, {}),
                "calibrate=True": (df, {"calibrate": True}),
                "30 labelled rows": (df, {"calibrate": labelled}),
                "examples": (df, {"examples": examples}),
                "examples, calibrate=True": (df, {"examples": examples, "calibrate": True}),
                "80% of one label": (skewed, {}),
                "80% of one label, calibrate=True": (skewed, {"calibrate": True}),
            }
            for way, (rows, options) in ways.items():
                done = llm.classify(rows, "{text}", order, output="answer", **options, **saving)
                scores.add(way, task, [row.answer == row.label for row in done.collect()])
    targets = {"classify": scores.mean("a plain question"), "examples": scores.mean("examples by hand")}
    scores.show("labels", {**targets, "calibrate=True": 0.65, "30 labelled rows": 0.7})


def yes_or_no(spark, llm, saving):
    """`filter` names no labels after a question, so both orders are among the plain ways."""
    scores, (intents, texts) = Scores(), _texts_by_intent()
    for intent, question in QUESTIONS.items():
        yes = [(text, "Yes") for text in (texts[intent] + _from_training(intent))[:47]]
        no = [(texts[other][0], "No") for other in random.Random(0).sample(intents, 50) if other != intent]
        df, labelled = table(spark, yes[:30] + no[:30]), table(spark, yes[30:45] + no[30:45])
        examples = [(text, label == "Yes") for text, label in (yes[45], no[45], no[46], yes[46])]
        template = f'Message: "{{text}}"\n\n{question}'
        by_hand = [(template.format(text=text), ("No", "Yes")[one]) for text, one in examples]
        plain = {
            "a plain question": (template, {}),
            "ending with Yes or No": (f"{template}\n\nAnswer Yes or No.", {}),
            "ending with No or Yes": (f"{template}\n\nAnswer No or Yes.", {}),
            "examples by hand": (template, {"examples": by_hand}),
        }
        for way, (asked, options) in plain.items():
            done = llm.generate(df, asked, choices=["No", "Yes"], **options, **saving)
            scores.add(way, intent, [row.answer == row.label for row in done.collect()])
        ways = {
            "filter": (template, {}),
            "calibrate=True": (template, {"calibrate": True}),
            "30 labelled rows": (template, {"calibrate": labelled}),
            "question first, 30 labelled rows": (f"{question} {{text}}", {"calibrate": labelled}),
            "examples": (template, {"examples": examples}),
            "examples, calibrate=True": (template, {"examples": examples, "calibrate": True}),
        }
        for way, (asked, options) in ways.items():
            kept = {row.id for row in llm.filter(df, asked, **options, **saving).collect()}
            scores.add(way, intent, [(row.id in kept) == (row.label == "Yes") for row in df.collect()])
    targets = {"filter": scores.mean("a plain question"), "examples": scores.mean("examples by hand")}
    scores.show("yes or no", {**targets, "30 labelled rows": 0.75})


def _from_training(intent):
    return [text.strip() for text, name in banking77.read("train")[1] if name == intent]
