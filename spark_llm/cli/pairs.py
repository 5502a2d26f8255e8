"""What the commands `join` and `deduplicate` need beyond the others: a question about two rows, and a second table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.cli.config import Config
from spark_llm.cli.files import reading
from spark_llm.cli.files.places import FORMATS, Place, suffix_of
from spark_llm.cli.files.record_files import AS_TYPED, POSITION
from spark_llm.operators.matching.compared import SIDES
from spark_llm.operators.matching.join import Join
from spark_llm.operators.matching.task import Matching
from spark_llm.requests.frames.inputs import named
from spark_llm.requests.template import Template


def of_side(task: Matching, side: str) -> Template:
    """The fields that one table must have."""
    return Template((), tuple(filter(None, (name.partition(".")[2] for name in task.names(side)))))


def right_place(config: Config) -> Place:
    name = config.arguments["right"]
    return Place.of(name, None if suffix_of(name) in FORMATS else config.format)


def fitted(task: Matching, tables: Sequence[tuple[list[str], str]]) -> Matching:
    """The task with each column spelt as its table spells it. `tables` has the columns and the name of one or two."""
    template, by_side = Template.parse(task.template), dict(zip(SIDES, (tables[0], tables[-1]), strict=True))
    fields = []
    for side, dot, path in (field.partition(".") for field in template.fields):
        fields.append(side + dot + (path and reading.fit_field(path, *by_side[side])))

    def column(given: str) -> Any:
        """`a=b` is the left table's `a` with the right one's `b`."""
        own, _, other = given.partition("=")
        if not isinstance(task, Join):
            return reading.fit_name(given, *tables[0])
        return reading.fit_name(own, *tables[0]), reading.fit_name(other or own, *tables[1])

    on, features = task.on and list(map(column, task.on)), task.features and column(task.features)
    return replace(task, template=str(replace(template, fields=tuple(fields))), on=on, features=features)


def as_columns(joined: DataFrame) -> DataFrame:
    """With columns such as `left_title` in place of the two structs, in the order of the left table."""
    ordered, columns = joined.orderBy(*(F.col(side)[POSITION] for side in SIDES)), []
    for side in SIDES:
        names = [name for name in joined.select(f"{side}.*").columns if name not in (POSITION, AS_TYPED)]
        columns += [F.col(side)[name].alias(f"{side}_{name}") for name in names]
    others = map(named, joined.columns[len(SIDES) :])
    return ordered.select(*columns, *others, F.monotonically_increasing_id().alias(POSITION))
