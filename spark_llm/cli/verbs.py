"""A verb's command: its flags, and the Task that their values make."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields

from spark_llm.cli.config import FLAGS, SERVER_FLAGS, Config
from spark_llm.errors import ConfigError
from spark_llm.execution.task import Task
from spark_llm.operators.catalog import TASKS
from spark_llm.requests.options import Flag

_OF_EVERY_VERB = (
    *("input", "output", *SERVER_FLAGS, "endpoint", "max_concurrency", "weights"),
    *("checkpoint", "checkpoint_interval", "max_requests", "retry_errors", "report"),
    *("limit", "dry_run", "overwrite", "encoding"),
)
_OF_TABLES = ("format", "output_format", "delimiter", "names", "mark_formulas")


def command_of(kind: type[Task]) -> str:
    return kind.command or kind.verb


def argument_flags(kind: type[Task]) -> dict[str, tuple[str, Flag]]:
    """Returns, by each flag's name, the argument that it sets and the flag."""
    flagged = [one for one in fields(kind) if one.metadata.get("flag")]
    return {one.metadata["spelt"] or one.name: (one.name, one.metadata["flag"]) for one in flagged}


def flags_of(kind: type[Task]) -> dict[str, Flag]:
    own = {spelt: flag for spelt, (_, flag) in argument_flags(kind).items()}
    shared = [*_OF_EVERY_VERB, *(_OF_TABLES if "prompt" in own else ()), *kind.option_names]
    if "schema" in kind.option_names:
        shared.append("flatten")
    if "calibrate" in own:
        shared += ["calibrate_on", "calibrate_encoding"]
    if "right" in own:
        shared.append("right_encoding")
    return {**own, **{name: FLAGS[name] for name in shared}}


OF_ALL_VERBS: Mapping[str, Flag] = {
    spelt: flag for kind in TASKS.values() for spelt, (_, flag) in argument_flags(kind).items()
}


def flags_of_estimate() -> dict[str, Flag]:
    """Returns every verb's flags, so that any command can be priced by changing its first word."""
    flags = {name: FLAGS[name] for name in ("verb", "rows", "servers", "price_per_gpu_hour")}
    for kind in TASKS.values():
        flags = {**flags_of(kind), **flags}
    return {name: flag for name, flag in flags.items() if name not in ("dry_run", "report")}


def task_of(kind: type[Task], config: Config, *, needs_output: bool = True) -> Task:
    flags = argument_flags(kind)
    needed = {"INPUT": config.input, "OUTPUT": config.output or not needs_output}
    needed["--model"] = bool(config.model or config.endpoint)
    needed.update({f"--{spelt}": config.arguments.get(spelt) for spelt in flags if flags[spelt][0] in kind.required()})
    if missing := [name for name, value in needed.items() if not value]:
        raise ConfigError(f"Missing {', '.join(missing)}. See spark-llm {command_of(kind)} --help.")
    if config.limit is not None and config.limit < 1:
        raise ConfigError("--limit must be 1 or more.")
    given = {name: config.arguments[spelt] for spelt, (name, _) in flags.items() if spelt in config.arguments}
    return kind(**given, options=config.options)
