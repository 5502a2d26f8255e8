"""`spark-llm estimate`: what another command would cost."""

from __future__ import annotations

from dataclasses import replace

from spark_llm.cli import verbs
from spark_llm.cli.config import FLAGS, Config
from spark_llm.cli.job import opened_job
from spark_llm.cli.messages import with_flags
from spark_llm.errors import ConfigError
from spark_llm.execution.task import Task
from spark_llm.operators.catalog import TASKS
from spark_llm.operators.estimate import choosing, estimate


def price_job(config: Config) -> None:
    scale = estimate.Job(config.rows, config.servers, config.price_per_gpu_hour)
    by_command = {verbs.command_of(kind): kind.verb for kind in TASKS.values()}
    kinds = estimate.kinds_named(by_command.get(config.verb or "", config.verb))

    def task_of(kind: type[Task]) -> Task:
        others = sorted(config.arguments.keys() - verbs.argument_flags(kind).keys())
        if others and not config.verb:
            raise ConfigError(f"{verbs.command_of(kind)} does not take --{others[0].replace('_', '-')}.")
        return verbs.task_of(kind, config, needs_output=False)

    tasks = choosing.fitting(kinds, [*config.arguments, *config.options], task_of)
    # Whether a plain template is to be embedded is known only once the server runs.
    first = choosing.the_one(tasks, check=lambda task: None, embeds=lambda: False)
    with opened_job(first, config, None) as job, job.llm as llm:
        others = [replace(task, template=job.task.template) for task in tasks[1:]]
        task = estimate.chosen(llm._backend, [job.task, *others], job.frames[0])
        found = estimate.estimate(llm._backend, task, job.frames[0], job.settings, scale, lambda report: None)
    for name, value in found._table():
        print(f"{name}: {with_flags(value, FLAGS) if name == 'advice' else value}")
    if found.cheaper:
        print(f"cheaper template: {found.cheaper.template!r}")
