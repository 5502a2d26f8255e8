"""`best=True`: one match for each left row. Among several, the model picks with them side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.operators.matching.judge import Judge
from spark_llm.requests.template import Template
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.spark.workspace import Workspace

MOST_OPTIONS = 8
_NONE = "0"
_OPTIONS = "options"
_NOT_OF_A_PICK = ("examples", "truncate", "on_error", "max_error_rate")
_IN_PLACE_OF_A_FIELD = "[an option below]"
_QUESTION = "\n\nFor which option is the answer yes? Answer with its number, or with 0 if there is none."


def best_matches(workspace: Workspace, judge: Judge, *, asks_the_model: bool) -> DataFrame:
    """Returns at most one of each left item's matches.

    The model sees the options in two orders, and no option keeps its place. Its pick counts only if it is the same in
    both, so a liking for a position decides nothing. Otherwise the likeliest match stays.
    """
    place = "row_number() over (partition by left_item order by probability desc, similarity desc, right_item) as place"
    shown = f"least({MOST_OPTIONS}, count(*) over (partition by left_item)) as shown"
    ranked = workspace.keep(judge.matches.selectExpr("*", place, shown))
    contested = ranked.where("shown > 1 and place <= shown")
    if not asks_the_model or not workspace.count(contested):
        return ranked.where("place = 1")
    answered = judge.ask_beside(_questions(judge, contested), ["left_item", "places"], _recipe(judge.recipe))
    pick = f"if(answer.value = '{_NONE}', 0, get(places, int(answer.value) - 1))"
    picks = answered.groupBy("left_item").agg(F.expr(f"collect_list({pick}) as picks"))
    agreed = picks.where("size(picks) = 2 and get(picks, 0) = get(picks, 1)").selectExpr(
        "left_item", "picks[0] as pick"
    )
    return ranked.join(agreed.hint("merge"), "left_item", "left").where("place = coalesce(pick, 1)")


def _questions(judge: Judge, contested: DataFrame) -> DataFrame:
    """Returns two rows for each left item, with its fields, the text of its options, and their `places` in order."""
    pairing = judge.pairing
    texts = pairing.right.items.select(F.col("item").alias("right_item"), _described(pairing.right_names).alias("text"))
    options = contested.join(texts.hint("merge"), "right_item").selectExpr("*", "explode(array(0, 1)) as turn")
    options = options.selectExpr("*", "pmod(place - 1 + turn * (shown div 2), shown) + 1 as number")
    listed = options.groupBy("left_item", "turn").agg(
        F.expr("sort_array(collect_list(struct(number, place, 'Option ' || number || ': ' || text as line))) as listed")
    )
    lines = F.array_join("listed.line", "\n").alias(_OPTIONS)
    return pairing.with_fields(listed.select("left_item", F.col("listed.place").alias("places"), lines), ["left_item"])


def _described(names: Sequence[str]) -> Column:
    """Returns a right item as one line. Its fields are named unless there is one plain field."""
    fields = [
        F.col(f"fields.f{at}").alias(name.replace("`", "").removeprefix("right.")) for at, name in enumerate(names)
    ]
    named = F.to_json(F.struct(*fields))
    text = (
        named
        if len(fields) > 1
        else F.when(F.typeof(fields[0]).contains("<"), named).otherwise(fields[0].cast("string"))
    )
    return F.regexp_replace(text, r"\R", " ")


def _recipe(own: TextRecipe) -> TextRecipe:
    """Returns a recipe that shows the user's question once, and then the options for its right row."""
    assert own.template and own.template.fields
    left = [name for name in own.fields if name.partition(".")[0] == "left"]

    def without_the_right_row(template: Template, in_its_place: str) -> list[str | int]:
        parts: list[str | int] = []
        for part in template.parts:
            if isinstance(part, str):
                parts.append(part)
            else:
                parts.append(left.index(own.fields[part]) if own.fields[part] in left else in_its_place)
        return parts

    sent = (*without_the_right_row(own.template, _IN_PLACE_OF_A_FIELD), "\n\n", len(left), _QUESTION)
    in_keys = (*without_the_right_row(own.template_in_keys or own.template, ""), len(left))
    options: Any = {name: value for name, value in own.options.items() if name not in _NOT_OF_A_PICK}
    options["choices"] = [*map(str, range(1, MOST_OPTIONS + 1)), _NONE]
    return own.as_a(
        TextRecipe,
        options=options,
        template=Template(sent, (*left, _OPTIONS)),
        template_in_keys=Template(in_keys, (*left, _OPTIONS)),
        shots=(),
        correction=None,
        earlier_template=None,
        stage_of=own,
    )
