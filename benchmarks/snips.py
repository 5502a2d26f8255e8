"""`extract` on real models, against the spans that people have marked in the Snips requests."""

import json
import os
import random
from pathlib import Path
from statistics import mean

from sklearn.metrics import roc_auc_score

from benchmarks.field_tasks import small_print
from benchmarks.harness import session, show
from spark_llm import ServerManager
from spark_llm.operators.extract.support.quotes import Searchable
from tests.support import LARGER_MODEL, QUALITY_MODEL, prompts

FIELDS = {
    "BookRestaurant": {
        "restaurant_name": "the restaurant's own name",
        "restaurant_type": "the kind of place",
        "party_size_number": "how many people",
        "timeRange": "when",
        "city": "the city",
        "state": "the US state",
    },
    "PlayMusic": {
        "artist": "the performer",
        "service": "the streaming service",
        "year": "the year or decade",
        "genre": "the kind of music",
        "playlist": "the playlist's name",
    },
    "RateBook": {
        "object_name": "the title of what is rated",
        "object_type": "the kind of thing that is rated",
        "rating_value": "the rating given",
        "best_rating": "the highest possible rating",
        "rating_unit": "the unit of the rating",
    },
}
SHORT_ROWS, LONG_ROWS = range(50, 80), range(50, 58)
"""The wording was chosen on rows before 50."""
WORDS_ROUND_A_TEXT = 2500  # about 3,000 tokens


def labelled(intent, numbers):
    """Pairs of a text and its fields."""
    lines = (Path(os.environ["SNIPS"]) / f"{intent}.jsonl").read_text().splitlines()
    rows = [json.loads(lines[number]) for number in numbers]
    return [(row["text"], {name: row["truth"][name] for name in FIELDS[intent]}) for row in rows]


def inside_other_text(text, seed):
    rng = random.Random(seed)
    before = rng.randrange(WORDS_ROUND_A_TEXT)
    return "\n\n".join([small_print(rng, before), text, small_print(rng, WORDS_ROUND_A_TEXT - before)])


def is_right(value, truth):
    """A change of case is no mistake."""
    return str(value).strip().lower() == str(truth).strip().lower()


def _share_right(found, rows):
    return mean(
        is_right(one.get(name), truth[name]) for one, (_, truth) in zip(found, rows, strict=True) for name in truth
    )


def _of_intent(spark, llm, intent):
    described, rows = FIELDS[intent], labelled(intent, SHORT_ROWS)
    schema = ", ".join(f'{name} string COMMENT "{words}"' for name, words in described.items())
    texts = [text for text, _ in rows]

    def values(done):
        return [row.fields.asDict() if row.fields else {} for row in done]

    def extracted(texts):
        return sorted(llm.extract(prompts(spark, texts), "{prompt}", schema, evidence=True).collect())

    listed = ", ".join(f"{name} ({words})" for name, words in described.items())
    by_hand = f"{{prompt}}\n\nGive JSON with {listed}. Use null if not stated."
    plain = values(sorted(llm.generate(prompts(spark, texts), by_hand, output="fields", schema=schema).collect()))
    checked = [
        {name: value for name, value in one.items() if value and Searchable(text).find_all(value)}
        for text, one in zip(texts, plain, strict=True)
    ]
    short, long = extracted(texts), extracted([inside_other_text(texts[at], at) for at in range(len(LONG_ROWS))])
    shares = {
        "null throughout": _share_right([{}] * len(rows), rows),
        "a plain prompt": _share_right(plain, rows),
        "a plain prompt, with the check": _share_right(checked, rows),
        "extract": _share_right(values(short), rows),
        "extract, on the rows that are also made long": _share_right(values(short[: len(long)]), rows[: len(long)]),
        "extract, inside other text": _share_right(values(long), rows[: len(long)]),
    }
    kept = [
        (one.probability, is_right(one.value, truth[one.field]), one.value.strip().lower() in row.prompt.lower())
        for row, (_, truth) in zip(short, rows, strict=True)
        for one in row.fields_evidence or ()
        if one.kept
    ]
    return shares, kept


def _measure(model, *, has_targets):
    with session("local[2]") as spark, ServerManager(spark, model) as llm:
        shares, kept = zip(*(_of_intent(spark, llm, intent) for intent in FIELDS), strict=True)
    means = {name: mean(one[name] for one in shares) for name in shares[0]}
    targets = {
        "extract": max(0.8, means["a plain prompt, with the check"]),
        "extract, inside other text": means["extract, on the rows that are also made long"] - 0.08,
    }
    for name, share in means.items():
        each = " ".join(f"{one[name]:.2f}" for one in shares)
        show(f"fields right: {name}", share, at_least=targets.get(name) if has_targets else None, note=each)
    probabilities, are_right, are_in_the_text = zip(*(one for some in kept for one in some), strict=True)
    show("values that are not in their text", are_in_the_text.count(False), at_most=0, note=f"of {len(are_right)}")
    show("AUC of the evidence's probability", roc_auc_score(are_right, probabilities))


def snips():
    """The model takes 7 GB."""
    _measure(LARGER_MODEL, has_targets=True)


def snips_small():
    _measure(QUALITY_MODEL, has_targets=False)
