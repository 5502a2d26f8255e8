"""Gives the answers of `examples` their quotes. From an example without them, the model would learn to give none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spark_llm.operators.extract.fields import FieldSchema, as_json
from spark_llm.operators.extract.readings import traced
from spark_llm.operators.extract.support.excerpt import Excerpt, Place
from spark_llm.operators.extract.support.tracing import traces_in
from spark_llm.requests.template import Template
from spark_llm.requests.text.examples import Wording, json_of

_LONGEST_QUOTE = 200


def with_quotes(
    examples: Sequence[tuple[Any, Any]], template: Template, given_as: FieldSchema, asked: FieldSchema
) -> list[str]:
    """Returns each example's answer as JSON of the schema `asked`.

    A quote is the user's own, or else the words that state the value. Where none do, it is the example's start.
    """
    answers = []
    for number, (prompt, answer) in enumerate(examples, 1):
        text, reply = Wording().round(prompt, template), given_as.read(json_of(answer, given_as, number))
        start = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE].rsplit(maxsplit=1)[0]
        tree = traced(reply, Excerpt([text], [Place(0, 0, len(text))]), given_as)
        quotes = {path: text[slice(*trace.span)] if trace.span else start for path, trace in traces_in(tree)}
        answers.append(as_json(asked.written(reply.value, {**quotes, **reply.quotes})))
    return answers
