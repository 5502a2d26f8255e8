"""`estimate`: what a verb would cost. Spark counts over all rows, and one server tries a sample."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.display import Table, duration
from spark_llm.errors import ConfigError, leaving_task
from spark_llm.execution import plan
from spark_llm.execution.runner import Requests, Runner
from spark_llm.execution.task import Task, call_settings, check_frame
from spark_llm.operators.catalog import TASKS
from spark_llm.operators.estimate import trial
from spark_llm.operators.with_columns import WithColumns
from spark_llm.requests.frames.parts import Part
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.connectors import Connector
from spark_llm.serving.driver.backends import Backend
from spark_llm.spark import jobs
from spark_llm.transport.messages import EMBEDDINGS

_COUNTED = 1000
_SAMPLE_BYTES = 128 << 20
_TRIED_AT_LEAST = 16
_TRIED_SHARE = 0.02
_WORTH_REORDERING = 0.1
_EXAMPLE_SHOWN = 2000
_VERB_OF_ARGUMENT = {
    **dict.fromkeys(("right", "how", "best"), "join"),
    **dict.fromkeys(("candidates", "on", "trial"), "deduplicate"),
    "labels": "classify",
    **dict.fromkeys(("evidence", "composed", "min_probability", "max_withheld_rate"), "extract"),
    "instruction": "summarize",
    **dict.fromkeys(("recall", "precision", "probability", "threshold"), "filter"),
}


@dataclass(frozen=True)
class Estimate(Table):
    rows: int = 0
    requests: int = 0
    """Those that would be sent, which leaves out what the checkpoint has."""
    duplicate_share: float = 0.0
    """Of the rows, those that repeat an earlier row's request."""
    prefix_share: float = 0.0
    """Of the prompt tokens, those that a server's prefix cache should hold already."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    too_long_rows: int = 0
    """Duplicates count once."""
    seconds: float = 0.0
    advice: str | None = None
    """Such as how another order of the template's fields would spare the GPU."""
    stored_requests: int = 0
    example: str | None = None
    """One request, as the model will see it."""

    def _table(self) -> list[tuple[str, str]]:
        table = [("rows", f"{self.rows:,}"), ("requests", f"{self.requests:,}")]
        if self.stored_requests:
            table.append(("already in the checkpoint", f"{self.stored_requests:,}"))
        table += [
            ("duplicates", f"{self.duplicate_share:.0%}"),
            ("shared prefixes", f"{self.prefix_share:.0%}"),
            ("prompt tokens", f"about {self.prompt_tokens:,}"),
            ("completion tokens", f"about {self.completion_tokens:,}"),
            ("rows too long", f"about {self.too_long_rows:,}"),
            ("time", f"roughly {duration(self.seconds)}"),
        ]
        if self.advice:
            table.append(("advice", self.advice))
        if self.example:
            more = " ..." if self.example[_EXAMPLE_SHOWN:] else ""
            table.append(("one request", repr(self.example[:_EXAMPLE_SHOWN]) + more))
        return table


def estimate(
    backend: Backend, df: DataFrame, template: Any, verb: str | None, checkpoint: object, arguments: Mapping[str, Any]
) -> Estimate:
    check_frame(df)
    task = _task(backend, df, template, verb, arguments)
    rows, recipes = task.prepared(df, backend.defaults(df.sparkSession))
    total, advice, examples = Counter[str](), [], []
    with Runner(df.sparkSession, backend, call_settings(checkpoint), task.about) as runner:
        if checkpoint is None:  # where a platform keeps no copies, an estimate can do without
            runner.workspace.elsewhere = nullcontext
        priced = task.priced(runner, rows, recipes)
        for requests in priced.requests:
            total.update(rows=requests.rows, distinct=requests.count, stored=requests.count - requests.load.requests)
            for part in requests.parts if requests.load.requests else ():
                cost, own_advice, example = _of_part(runner, requests, part)
                total.update(cost)
                advice += [own_advice] if own_advice else []
                examples += [example] if example else []
    scale = 1 + priced.further_requests / max(1, total["requests"])
    return Estimate(
        rows=priced.rows,
        requests=round(total["requests"] * scale),
        duplicate_share=1 - total["distinct"] / total["rows"] if total["rows"] else 0.0,
        prefix_share=total["shared_tokens"] / total["prompt_tokens"] if total["prompt_tokens"] else 0.0,
        prompt_tokens=round(total["prompt_tokens"] * scale),
        completion_tokens=round(total["completion_tokens"] * scale),
        too_long_rows=round(total["too_long"]),
        seconds=total["seconds"] * scale / runner.deployment.capacity.servers,
        advice=" ".join(filter(None, [priced.advice, *advice])) or None,
        stored_requests=total["stored"],
        example=examples[0] if examples else None,
    )


def _task(backend: Backend, df: DataFrame, template: Any, verb: str | None, arguments: Mapping[str, Any]) -> Task:
    if isinstance(template, Mapping) or verb == WithColumns.verb:
        return WithColumns(columns=template, connector=backend.connector, options=arguments)
    named = [owner for name, owner in _VERB_OF_ARGUMENT.items() if name in arguments]
    verb = verb or next(iter(named), None)
    if verb is None:
        deployment = backend.deployment(df.sparkSession)
        ask = partial(_route, deployment.connector)
        route = deployment.info.route or jobs.run_tasks(df.sparkSession, ask, 1, "estimate")[0][0]
        verb = "embed" if route == EMBEDDINGS else "generate"
    if verb not in TASKS:
        raise ConfigError(f"verb must be one of {', '.join([*TASKS, WithColumns.verb])}, not {verb!r}.")
    kind = TASKS[verb]
    names = {one.name for one in fields(kind) if one.init} - {"options"}
    own = {name: value for name, value in {**arguments, "template": template}.items() if name in names}
    if "output" in names:
        own.setdefault("output", "_spark_llm_answer")  # a column of the usual name is no obstacle to an estimate
    if missing := [name for name in kind.required() if name not in own]:
        raise ConfigError(f"An estimate for {verb} needs {missing[0]}=.")
    not_priced = ("checkpoint_interval", "max_requests")
    options: Any = {name: value for name, value in arguments.items() if name not in (*names, *not_priced)}
    return kind(**own, options=options)


def _of_part(runner: Runner, requests: Requests, part: Part) -> tuple[dict[str, float], str | None, str | None]:
    """Returns what its unanswered requests would cost, any advice, and one of them."""
    workspace, deployment = runner.workspace, runner.deployment
    unanswered = requests.frame.where(f"part = {part.number} and request is not null")
    load = plan.Load.of(*workspace.totals(unanswered, **plan.MEASURES))
    if not (count := load.requests):
        return {}, None, None
    prefixes = unanswered.selectExpr(
        "explode(transform(blocks, (block, i) -> xxhash64(slice(blocks, 1, i + 1)))) prefix"
    )
    blocks, distinct = prefixes.agg(F.count("*"), F.count_distinct("prefix")).collect()[0]
    tried = int(min(max(_TRIED_AT_LEAST, _TRIED_SHARE * count), 4 * deployment.capacity.sequences))
    # Keys are hashes, so the lowest are a random sample, and the same one each time.
    sample = unanswered.orderBy(F.xxhash64("key", "draw")).select("request")
    sample = sample.limit(max(1, int(min(_COUNTED, _SAMPLE_BYTES / load.mean_bytes)))).repartition(1)
    uncached = replace(part.recipe, options={**part.recipe.options, "cache": False})  # a cached answer takes no time
    mean = sample.mapInPandas(partial(trial.measure, uncached, deployment.connector, tried), trial.SCHEMA).collect()[0]
    own = mean.prompt_tokens - mean.shared_tokens
    cost = {name: count * mean[name] for name in ("prompt_tokens", "completion_tokens", "too_long", "seconds")}
    cost["requests"] = count * (1 - mean.skipped)
    cost["shared_tokens"] = mean.shared_tokens * (count - 1) + count * own * (1 - distinct / blocks)
    field, saving = _best_first_field(unanswered, part.recipe)
    advice, spared = None, count * own * saving
    if spared > _WORTH_REORDERING * cost["prompt_tokens"]:
        advice = (
            f"Put {{{field}}} ahead of the template's other fields. It is long and repeats, so the prefix cache would "
            f"spare about {spared:,.0f} prompt tokens, {spared / cost['prompt_tokens']:.0%} of them."
        )
    return cost, advice, mean.example


def _best_first_field(requests: DataFrame, recipe: Recipe) -> tuple[str, float]:
    """Returns the field that would gain most at the front, and the share of text that would then be cached."""
    if len(recipe.fields) < 2 or recipe.template is None:
        return "", 0.0
    values = [F.get_json_object("request", f"$.v{index}") for index in range(len(recipe.fields))]
    measures = [
        F.struct(
            F.avg(F.octet_length(value)),
            F.approx_count_distinct(value),
            F.approx_count_distinct(F.xxhash64(*values[: at + 1])),
        )
        for at, value in enumerate(values)
    ]
    count, *fields = requests.agg(F.count("*"), *measures).collect()[0]
    # A field is computed once for each distinct start of the prompt up to its end; at the front, once for each value.
    gains = [(size or 0) * (min(count, starts) - alone) for size, alone, starts in fields]
    best = max(range(1, len(gains)), key=gains.__getitem__)
    losses = sum((size or 0) * (min(count, fields[best][2]) - starts) for size, _, starts in fields[:best])
    return recipe.fields[best], (gains[best] - losses) / max(1, count * sum(size or 0 for size, _, _ in fields))


def _route(connector: Connector) -> tuple[str | None]:
    async def ask() -> str | None:
        async with connector.open() as transport:
            return transport.info.route

    with leaving_task():
        return (asyncio.run(ask()),)
