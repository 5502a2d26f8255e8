"""`estimate`: what a verb would cost. Spark counts over all rows, and one server tries a sample."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

from pyspark.sql import DataFrame

from spark_llm.display import Table, counted, duration
from spark_llm.errors import ConfigError, leaving_task
from spark_llm.execution.outcome import no_failed_rows
from spark_llm.execution.runner import CallSettings, Requests, Runner
from spark_llm.execution.task import Priced, Record, Task, call_settings, check_frame
from spark_llm.operators.catalog import TASKS
from spark_llm.operators.estimate import choosing
from spark_llm.operators.estimate.part_cost import PartCost, Scope, part_cost
from spark_llm.operators.estimate.reordering import Cheaper
from spark_llm.operators.with_columns import WithColumns
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.connectors import Connector
from spark_llm.serving.driver.backends import Backend, Deployment
from spark_llm.spark import jobs
from spark_llm.transport.messages import EMBEDDINGS

_EXAMPLE_SHOWN = 2000
_OF_A_SAMPLE = (
    "A sample cannot show the whole table's duplicates and shared prefixes, which make it cheaper, nor its rare long "
    "rows, which make it dearer."
)


@dataclass(frozen=True)
class Job:
    """What an estimate is scaled to. None stands for the table as it is, the servers as they are, and no price."""

    rows: int | None = None
    servers: int | None = None
    price_per_gpu_hour: float | None = None

    def __post_init__(self) -> None:
        for name in ("rows", "servers"):
            count = getattr(self, name)
            is_whole = isinstance(count, Integral) or (isinstance(count, float) and count.is_integer())
            if count is not None and not (is_whole and not isinstance(count, bool) and count >= 1):
                raise ConfigError(f"{name} must be a whole number, 1 or more, not {count!r}.")
        price: object = self.price_per_gpu_hour
        is_number = isinstance(price, Real) and not isinstance(price, bool)
        if price is not None and not (is_number and 0 <= float(price) < float("inf")):  # type: ignore[arg-type]
            raise ConfigError(f"price_per_gpu_hour must be a number, 0 or more, not {price!r}.")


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
    cost: float | None = None
    """In the currency of `price_per_gpu_hour`."""
    servers: int = 1
    cheaper: Cheaper | None = None
    trial_requests: int = 0
    """Those that the estimate itself has sent."""
    filled_server: bool = True
    """Whether those were enough to fill a server. If not, `seconds` is likely too high."""

    def _table(self) -> list[tuple[str, str]]:
        doubt = "" if self.filled_server else ", or less, since the trial was too small to fill one"
        table = [("rows", f"{self.rows:,}"), ("requests", f"{self.requests:,}")]
        if self.stored_requests:
            table.append(("already in the checkpoint", f"{self.stored_requests:,}"))
        table += [
            ("duplicates", f"{self.duplicate_share:.0%}"),
            ("shared prefixes", f"{self.prefix_share:.0%}"),
            ("prompt tokens", f"about {self.prompt_tokens:,}"),
            ("completion tokens", f"about {self.completion_tokens:,}"),
            ("rows too long", f"about {self.too_long_rows:,}"),
            ("time", f"about {duration(self.seconds)} on {counted(self.servers, 'server')}{doubt}"),
        ]
        if self.cost is not None:
            table.append(("cost", f"about {self.cost:,.2f}"))
        table.append(("sent for this estimate", counted(self.trial_requests, "request")))
        if cheaper := self.cheaper:
            gain = f"spares {cheaper.saving:.0%} of the computed prompt tokens"
            same = f"the same answer for {cheaper.agreement:.0%} of {counted(cheaper.rows, 'row')}"
            table.append(("cheaper", f"another order of the template {gain}, with {same}"))
        if self.advice:
            table.append(("advice", self.advice))
        if self.example:
            more = " ..." if self.example[_EXAMPLE_SHOWN:] else ""
            table.append(("one request", repr(self.example[:_EXAMPLE_SHOWN]) + more))
        return table


def estimate_call(backend: Backend, verb: str | None, given: Mapping[str, Any], job: Job, record: Record) -> Estimate:
    """Prices a call, from the arguments of its verb's method by their names."""
    arguments = {name: value for name, value in given.items() if value is not None}
    df = arguments.pop("df") if "df" in arguments else arguments.pop("left", None)
    check_frame(df)
    of_the_call = ("checkpoint_interval", "max_requests", "retry_errors")
    settings = call_settings(
        arguments.pop("checkpoint", None), **{name: arguments.pop(name) for name in of_the_call if name in arguments}
    )
    if "columns" in arguments or isinstance(arguments.get("template"), Mapping) or verb == WithColumns.verb:
        columns = arguments.pop("columns", None) or arguments.pop("template", None)
        task: Task = WithColumns(columns=columns, connector=backend.connector, options=arguments)
    else:
        tasks = choosing.fitting(kinds_named(verb), arguments, partial(choosing.task_of, given=arguments))
        task = chosen(backend, tasks, df)
    return estimate(backend, task, df, settings, job, record)


def kinds_named(verb: str | None) -> list[type[Task]]:
    """Returns the verb's kind of task, or without a verb all kinds."""
    if verb is not None and verb not in TASKS:
        raise ConfigError(f"verb must be one of {', '.join([*TASKS, WithColumns.verb])}, not {verb!r}.")
    return list(TASKS.values()) if verb is None else [TASKS[verb]]


def chosen(backend: Backend, tasks: Sequence[Task], df: DataFrame) -> Task:
    """Returns the one of the tasks that fits the table and the model."""

    def embeds() -> bool:
        deployment = backend.deployment(df.sparkSession)
        ask = partial(_route, deployment.connector)
        return bool((deployment.info.route or jobs.run_tasks(df.sparkSession, ask, 1, "estimate")[0][0]) == EMBEDDINGS)

    def check_columns(task: Task) -> None:
        """Tells a question about one row from one about two, without an error of Spark's in the log."""
        columns = {name.lower() for name in df.columns}
        for field in task.inputs()["df"] or ():
            name = field.replace("`", "")
            if not {name.lower(), name.lower().partition(".")[0]} & columns:
                raise ConfigError(f"The template reads {name!r}, a column that the DataFrame lacks.")

    return choosing.the_one(tasks, check_columns, embeds)


def estimate(backend: Backend, task: Task, df: DataFrame, settings: CallSettings, job: Job, record: Record) -> Estimate:
    defaults = backend.defaults(df.sparkSession)
    rows, recipes = task.prepared(df, defaults)
    times_the_table = None
    if job.rows is not None:
        if not (sample_rows := df.count()):
            raise ConfigError("The sample has no rows, so nothing can be scaled to rows=.")
        times_the_table = job.rows / sample_rows

    def with_template(template: str) -> Recipe:
        (recipe,) = replace(task, template=template).recipes(rows, defaults).values()
        return recipe

    scope = Scope(times_the_table, settings.max_requests)
    if task.may_reorder_template:
        scope = replace(scope, template=task.template, with_template=with_template)
    with Runner(df.sparkSession, backend, settings, task.about) as runner:
        if settings.checkpoint is None:  # where a platform keeps no copies, an estimate can do without
            runner.workspace.elsewhere = nullcontext
        began = time.monotonic()
        priced = task.priced(runner, rows, recipes)
        seconds_to_read = time.monotonic() - began
        costs = _costs(runner, priced.requests, scope)
        of_calibration = _costs(runner, priced.calibration, Scope(None, settings.max_requests))
    paid = sum((cost.paid for cost in (*costs, *of_calibration)), Counter[str]())
    report = replace(runner.report(), verb="estimate", failed=no_failed_rows(df))
    record(replace(report, **paid))  # type: ignore[arg-type]
    found = _summed(priced, costs, of_calibration, times_the_table, job, runner.deployment, seconds_to_read)
    return replace(found, trial_requests=paid["requests"])


def _costs(runner: Runner, stages: Sequence[Requests], scope: Scope) -> list[PartCost]:
    costs = []
    for requests in stages:
        for part in requests.parts if requests.load.requests else ():
            unanswered = requests.frame.where(f"part = {part.number} and request is not null")
            if cost := part_cost(runner, unanswered, part.recipe, scope):
                costs.append(cost)
    return costs


def _summed(
    priced: Priced,
    costs: Sequence[PartCost],
    of_calibration: Sequence[PartCost],
    times_the_table: float | None,
    job: Job,
    deployment: Deployment,
    seconds_to_read: float,
) -> Estimate:
    total = Counter[str]()
    for requests in priced.requests:
        total.update(rows=requests.rows, distinct=requests.count, stored=requests.count - requests.load.requests)
    for cost in costs:
        total.update(cost.totals)
    times = times_the_table or 1
    scale = times * (1 + priced.further_requests / max(1, total["requests"]))
    for cost in of_calibration:
        total.update({name: figure / scale for name, figure in cost.totals.items()})
    stored_once = sum(one.count - one.load.requests for one in priced.calibration)
    servers = int(job.servers or deployment.servers)
    once = max((cost.findings.seconds_to_fill_and_empty for cost in costs), default=0.0)
    seconds = total["seconds"] * scale / servers + once + seconds_to_read if total["requests"] else 0.0
    gpu_hours = seconds / 3600 * servers * (deployment.gpus_a_server or 1)

    advice = [priced.advice, *(cost.advice for cost in costs)]
    if times > 1:
        advice.append(_OF_A_SAMPLE)
    return Estimate(
        rows=round(priced.rows * times),
        requests=round(total["requests"] * scale),
        duplicate_share=1 - total["distinct"] / total["rows"] if total["rows"] else 0.0,
        prefix_share=total["shared_tokens"] / total["prompt_tokens"] if total["prompt_tokens"] else 0.0,
        prompt_tokens=round(total["prompt_tokens"] * scale),
        completion_tokens=round(total["completion_tokens"] * scale),
        too_long_rows=round(total["too_long"] * times),
        seconds=seconds,
        advice=" ".join(filter(None, advice)) or None,
        stored_requests=round(total["stored"] * times) + stored_once,
        example=next(filter(None, (cost.findings.example for cost in costs)), None),
        cost=None if job.price_per_gpu_hour is None else gpu_hours * float(job.price_per_gpu_hour),
        servers=servers,
        filled_server=all(cost.findings.is_of_a_full_server for cost in costs),
        cheaper=next(filter(None, (cost.cheaper for cost in costs)), None),
    )


def _route(connector: Connector) -> tuple[str | None]:
    async def ask() -> str | None:
        async with connector.open() as transport:
            return transport.info.route

    with leaving_task():
        return (asyncio.run(ask()),)
