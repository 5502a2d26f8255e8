"""What the unanswered requests of one column would cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.execution import plan
from spark_llm.execution.runner import Runner
from spark_llm.operators.estimate import reordering, speed, trial
from spark_llm.operators.estimate.reordering import Cheaper, Repetition
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.driver.backends import Deployment

Found = TypeVar("Found")
_COUNTED = 1000
_SAMPLE_BYTES = 128 << 20
_TRIED_AT_LEAST = 16
_USUAL_SHARE = 0.02
_SHARE_TO_FILL_A_SERVER = 0.1
_COMPARED = 100


@dataclass(frozen=True)
class Scope:
    """The job that is priced."""

    times_the_table: float | None
    """None where it is the table itself."""
    max_requests: int | None
    template: str = ""
    with_template: Callable[[str], Recipe] | None = None
    """Returns the recipe for another template, where the verb allows that."""


@dataclass
class PartCost:
    totals: dict[str, float]
    """For the table's requests, on one server."""
    findings: trial.Findings
    paid: Counter[str] = field(default_factory=Counter)
    advice: str | None = None
    cheaper: Cheaper | None = None


def part_cost(runner: Runner, unanswered: DataFrame, recipe: Recipe, scope: Scope) -> PartCost | None:
    """Returns the cost of some requests, or None if there are none."""
    load = plan.Load.of(*runner.workspace.totals(unanswered, **plan.MEASURES))
    if not (count := load.requests):
        return None
    has_other_orders = scope.with_template and (len(recipe.fields) > 1 or (recipe.fields and "\n" in scope.template))
    repetition = Repetition(unanswered, recipe.fields) if has_other_orders else None
    other_template = reordering.reordered(scope.template, repetition) if repetition else None
    other = scope.with_template(other_template) if scope.with_template and other_template else None
    allowed = math.inf if scope.max_requests is None else max(_TRIED_AT_LEAST, scope.max_requests)
    most = int(min(allowed, most_requests(runner.deployment, count, scope.times_the_table)))
    connector = runner.deployment.connector.to_one_server()
    # A cached answer takes no time.
    tried = trial.Trial(recipe.without_cache(), connector, most, other and other.without_cache())
    size = max(1, int(min(_COUNTED, _SAMPLE_BYTES / load.mean_bytes)))
    found = _on_a_sample(unanswered, size, tried.run, trial.Findings)

    totals = {
        name: count * getattr(found, name) for name in ("prompt_tokens", "completion_tokens", "too_long", "seconds")
    }
    own_tokens = count * (found.prompt_tokens - found.shared_tokens)
    totals["requests"] = count * (1 - found.skipped)
    totals["shared_tokens"] = found.shared_tokens * (count - 1) + own_tokens * _share_of_repeated_blocks(unanswered)
    cost = PartCost(totals, found, Counter(found.paid))
    if repetition is None or recipe.template is None or not found.paid:
        return cost

    new_shares = repetition.new_shares(recipe.fields)
    if other and other.template and other_template:
        now = reordering.computed_tokens(recipe.template, new_shares, found.piece_tokens)
        then = reordering.computed_tokens(other.template, repetition.new_shares(other.fields), found.piece_tokens)
        if (saving := 1 - then / now) >= reordering.WORTH_A_CHANGE:
            rows = int(min(size, _COMPARED, allowed if _is_vllm(runner.deployment) else most))
            compared = _on_a_sample(unanswered, rows, tried.compare, trial.Comparison)
            cost.paid.update(compared.paid)
            if compared.rows:
                cost.cheaper = Cheaper.of(other_template, saving, compared.agreeing, compared.rows)
    if cost.cheaper is None and len(recipe.fields) > 1:
        name, share = reordering.best_first_field(recipe.template, repetition, new_shares)
        if own_tokens * share > reordering.WORTH_A_CHANGE * totals["prompt_tokens"]:
            spared = own_tokens * share * (scope.times_the_table or 1)
            cost.advice = (
                f"Put {{{name}}} ahead of the template's other fields. It is long and repeats, so the prefix cache "
                f"would spare about {spared:,.0f} prompt tokens, {own_tokens * share / totals['prompt_tokens']:.0%} "
                "of them."
            )
    return cost


def most_requests(deployment: Deployment, requests: int, times_the_table: float | None) -> int:
    """Returns the most requests that the trial may send, for a table that needs so many.

    A server that is not vLLM is likely to bill for each.
    """
    of_the_job = requests * (times_the_table or 1)
    window = deployment.capacity.window
    windows, share = speed.USUAL_WINDOWS, _USUAL_SHARE
    if _is_vllm(deployment):
        windows = speed.MOST_WINDOWS
        if times_the_table is not None:
            share = 1.0
        elif _SHARE_TO_FILL_A_SERVER * of_the_job >= speed.USUAL_WINDOWS * window:
            share = _SHARE_TO_FILL_A_SERVER
    return int(min(max(_TRIED_AT_LEAST, share * of_the_job), max(1, of_the_job), windows * window))


def _is_vllm(deployment: Deployment) -> bool:
    return deployment.gpus_a_server is not None or deployment.info.version is not None


def _on_a_sample(
    requests: DataFrame, size: int, run: Callable[[Iterator[pd.DataFrame]], Iterator[pd.DataFrame]], form: type[Found]
) -> Found:
    # Keys are hashes, so the lowest are a random sample, and the same one each time.
    sample = requests.orderBy(F.xxhash64("key", "draw")).select("request").limit(size).repartition(1)
    return msgspec.json.decode(sample.mapInPandas(run, trial.SCHEMA).collect()[0][0], type=form)


def _share_of_repeated_blocks(requests: DataFrame) -> float:
    starts = "explode(transform(blocks, (block, i) -> xxhash64(slice(blocks, 1, i + 1)))) as prefix"
    blocks, distinct = requests.selectExpr(starts).agg(F.count("*"), F.count_distinct("prefix")).collect()[0]
    return float(1 - distinct / blocks)
