"""A document through `extract`'s cutting, checking and merging, with a function for a model and without Spark."""

import asyncio
import hashlib
import json
from types import SimpleNamespace

import msgspec

from spark_llm.operators.extract import checking, chunking
from spark_llm.operators.extract.doubts import Choice, Question
from spark_llm.operators.extract.readings import Reading
from spark_llm.operators.extract.task import Extract
from spark_llm.requests.frames.columns import RECORD, value_as_json
from spark_llm.serving.driver.backends import Defaults

TEXT, NUMBER, WHOLE, TRUTH = ({"type": kind} for kind in ("string", "number", "integer", "boolean"))
DATE, MOMENT = ({"type": "string", "format": form} for form in ("date", "date-time"))


def struct(*required, **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def array(item, **more):
    return {"type": "array", "items": item, **more}


def recipe_for(schema, template="{doc}", options=None, **arguments):
    task = Extract(template=template, options={"schema": schema, **(options or {})}, evidence=True, **arguments)
    return task.recipes(SimpleNamespace(columns=[]), Defaults())["fields"]


async def count_words(text):
    return len(text.split())


def _readings(chunk, read):
    reply = json.dumps(read("\n".join(chunk.values_as_shown)))
    return msgspec.json.encode([Reading(reply, [one.place for one in chunk.segments])]).decode()


def extracted(recipe, texts, read, *, words=10**9, choose=None, probabilities=None):
    """`read` gives the reply for a text, and `choose` the right one of a Choice's values."""
    texts = [texts] if isinstance(texts, str) else texts
    record = {**dict.fromkeys([*RECORD, *checking.INPUTS]), "text": "", "call": "test"}
    record["request"] = json.dumps({f"v{at}": text for at, text in enumerate(texts)})
    chunks = [cut.chunk for cut in asyncio.run(chunking.cut(texts, [], words, count_words))]
    if chunks:
        record["chunks"] = json.dumps(
            [{"bare_places": [], "stored": json.loads(_readings(one, read))} for one in chunks]
        )
    else:
        record["text"] = json.dumps(read("\n".join(texts)))
        record["value"] = value_as_json(recipe.schema.parse(record["text"]))
        record["extras"] = json.dumps({"value_probabilities": probabilities})
    answers, asked = [], []
    while (record := checking.checked(recipe, {**record, "answers": json.dumps(answers)}))["questions"]:
        for encoded in record["questions"]:
            asked.append(question := msgspec.json.decode(encoded, type=Question))
            is_choice = isinstance(question, Choice)
            value = str(question.values.index(choose(question))) if is_choice else _readings(question.chunk, read)
            answers.append({"hash": hashlib.sha256(encoded.encode()).hexdigest(), "value": value})
    extras = json.loads(record["extras"])
    return SimpleNamespace(
        value=record["value"] and json.loads(record["value"])["v"],
        evidence=[SimpleNamespace(**entry) for entry in extras["evidence"]],
        withheld=extras["withheld"],
        error=record["error_message"],
        lost_fields=record["lost_fields"],
        chunks=chunks,
        asked=asked,
    )


def said(schema, text, reply, **arguments):
    """What comes of one reply about a short document."""
    probabilities = arguments.pop("probabilities", None)
    return extracted(recipe_for(schema, **arguments), text, lambda text: reply, probabilities=probabilities)
