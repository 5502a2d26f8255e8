"""What a checkpoint records of each task: its model, template and options, and its last use. Never a row or a key."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.checkpoint.folder import TASK_NAME_LENGTH, Folder, new_name
from spark_llm.display import counted
from spark_llm.errors import ConfigError
from spark_llm.requests.conditions import digest
from spark_llm.requests.frames.columns import ddl
from spark_llm.requests.options import OPTIONS
from spark_llm.requests.recipe import Recipe
from spark_llm.schema.conversion import spark_type
from spark_llm.serving.driver.backends import Deployment
from spark_llm.serving.spec import SECRET_NAME
from spark_llm.serving.vllm.identity import options_that_count
from spark_llm.spark.file_system import files_under
from spark_llm.transport.messages import OF_FILES, SIMULATED, ServerInfo

COLUMNS = dict.fromkeys(("verb", "model", "commit", "template", "options", "engine_args"), "string")
OLDER_TASKS = "older_tasks"
"""One more column: the tasks of older formats that hold this one's answers under another name."""
_TASKS_COMPARED = 20
_ALIKE = 0.7
_SHOWN_AROUND = 25
_NAMED = "named"
_NAME_OF_A_USE = re.compile(r"(?P<time>.+?)(?:-of-(?P<entry>\w+))?-use-(?P<variant>[^-]*)-(?P<source>[^-]*)")


@dataclass(frozen=True, order=True)
class Use:
    """One call's record in a task's folder. What the next call must know of it is in its name."""

    time: str
    variant: str
    source: str
    """A hash of an Endpoint's URLs, where nothing else tells its weights from others."""
    entry: str = ""
    """The task under which this one is listed: itself, or the one that it is a stage of. Release 0.1.0 wrote none."""

    @classmethod
    def new(cls, folder: Folder, recipe: Recipe, deployment: Deployment) -> Use:
        info, urls = deployment.info, deployment.unverified_urls
        adapters = _adapters_that_count(recipe, info, earlier_identity(folder, recipe, info))
        variant = SIMULATED if info.is_simulated else digest([info.variant, adapters])
        listed = recipe.stage_of or recipe
        entry = listed.fingerprint(earlier_identity(folder, listed, info) or info.identity)[:TASK_NAME_LENGTH]
        return cls(new_name(), variant, digest(urls) if urls else _NAMED, entry)

    @classmethod
    def all_of(cls, folder: Folder, task: str) -> list[Use]:
        """Returns the task's uses, the oldest first."""
        found = filter(None, map(_NAME_OF_A_USE.fullmatch, folder.in_task(task)))
        return sorted(cls(**one.groupdict("")) for one in found)

    def __str__(self) -> str:
        entry = f"-of-{self.entry}" if self.entry else ""
        return f"{self.time}{entry}-use-{self.variant}-{self.source}"


def earlier_identity(folder: Folder, recipe: Recipe, info: ServerInfo) -> str | None:
    """Returns the model's identity with its adapters, if the folder has the recipe's task under that."""
    return next((one for one in info.identities_with_adapters if folder.has(recipe.fingerprint(one))), None)


def _adapters_that_count(recipe: Recipe, info: ServerInfo, identity_with_adapters: str | None) -> object:
    """Returns the versions of the adapters that a task's notes rest on, where its identity does not have them."""
    known = info.identities_with_adapters
    in_identity = 0
    if identity_with_adapters:
        place = known.index(identity_with_adapters)
        in_identity = len(known) - place if place else len(info.adapters)
    if "adapter" in recipe.per_row:  # a note does not say which adapter its row has
        others = sorted(info.adapters[in_identity:])
        return others if known and others else None
    version = dict(info.adapters).get(recipe.options.get("adapter") or "")
    return None if in_identity and version and version.startswith(OF_FILES) else version


def described(recipe: Recipe, deployment: Deployment, about: Mapping[str, Any]) -> dict[str, str | None]:
    """Returns the description of a task, as COLUMNS.

    `about` has the verb, and may have a template and options that stand for the recipe's.
    """
    recipe = recipe.stage_of or recipe
    options = {name: value for name, value in recipe.options.items() if OPTIONS[name].in_key or name == "temperature"}
    options.update(dict.fromkeys(recipe.per_row, "a column"), **about.get("options", {}))
    if examples := options.get("examples"):  # they are rows
        options["examples"] = f"{counted(len(examples), 'example')}, {digest(examples)}"  # type: ignore[arg-type]
    if "extra_body" in options:
        options["extra_body"] = _without_texts(options["extra_body"])
    if recipe.schema:
        options["schema"] = f"{spark_type(recipe.result).simpleString()}, {digest(recipe.schema.fingerprint)}"
    if recipe.image_columns:
        options["images"] = counted(recipe.image_columns, "column")
    engine_args = options_that_count(deployment.engine_args)
    engine_args = {name: digest(value) if SECRET_NAME.search(name) else value for name, value in engine_args.items()}
    return {
        "verb": about["verb"],
        "model": deployment.info.model,
        "commit": deployment.info.commit,
        "template": about.get("template") or (recipe.template and str(recipe.template)),
        "options": json.dumps(options, sort_keys=True, default=str, ensure_ascii=False),
        "engine_args": json.dumps(engine_args, sort_keys=True, default=str, ensure_ascii=False),
    }


def _without_texts(value: Any) -> Any:
    """Replaces each text by its hash. A text in `extra_body` may be a key."""
    if isinstance(value, Mapping):
        return {name: _without_texts(item) for name, item in value.items()}
    return value if value is None or isinstance(value, int | float) else digest(value)


def record(folder: Folder, task: str, use: Use, description: Mapping[str, str | None], tasks: int) -> None:
    """Writes a use with its description. Several Spark tasks write it, to prove that the nodes share the folder."""
    values = [F.lit(value).cast("string").alias(name) for name, value in description.items()]
    place = f"{folder.of_task(task)}/{use}"
    folder.write(folder.spark.range(tasks, numPartitions=tasks).select(*values), place)
    # On a disk of each node's own, Spark reports success all the same.
    if len(files_under(folder.spark, folder.path_of(place)) or ()) != tasks:
        raise ConfigError(
            f"checkpoint={folder.path} is not one folder for the whole cluster: the driver cannot see what executors "
            "wrote there. Use shared storage, such as s3a://, hdfs:// or a mount that every node has."
        )


@dataclass(frozen=True)
class Entry:
    """What `Checkpoint.tasks()` shows as one task: the stages of one call."""

    tasks: set[str]
    last_use: Use
    last_task: str


def entries(folder: Folder) -> dict[str, Entry]:
    """Returns the entries that have a description, by name. A stage that two calls share is in both."""
    found: dict[str, Entry] = {}
    uses = [(use, task) for task in folder.tasks() for use in Use.all_of(folder, task)]
    former_stages = _former_stages(folder, uses)
    for use, task in sorted(uses):
        if use.entry or task not in former_stages:
            name = use.entry or task
            found[name] = Entry({task, *(found[name].tasks if name in found else ())}, use, task)
    return found


def _former_stages(folder: Folder, uses: Sequence[tuple[Use, str]]) -> set[str]:
    """Returns the tasks that release 0.1.0 listed by themselves, and that the same call has since used as a stage."""
    tasks = {task for use, task in uses if not use.entry} & {task for use, task in uses if use.entry not in ("", task)}
    if not tasks:
        return set()
    found = folder.read([f"{folder.of_task(task)}/{use}" for use, task in uses if task in tasks], ddl(COLUMNS))
    calls = found.selectExpr("split_part(file, '/', -3) as task", "verb", "template").distinct()
    return {row.task for row in calls.groupBy("task").count().where("count = 1").collect()}


def read(folder: Folder, described: Mapping[str, Entry]) -> DataFrame:
    """Returns the name of each entry as `task`, and its COLUMNS. There may be several equal rows for one."""
    places = [f"{folder.of_task(entry.last_task)}/{entry.last_use}" for entry in described.values()]
    entry = r"nullif(regexp_extract(split_part(file, '/', -2), '-of-(\\w+)-use-', 1), '')"
    found = folder.read(places, ddl(COLUMNS))
    return found.selectExpr(f"coalesce({entry}, split_part(file, '/', -3)) as task", *COLUMNS)


def older_tasks(folder: Folder, task: str) -> set[str]:
    places = [f"{folder.of_task(task)}/{use}" for use in Use.all_of(folder, task)]
    rows = folder.read(places, f"{OLDER_TASKS} string").collect() if places else []
    return {name for row in rows for name in (row[OLDER_TASKS] or "").split()}


def how_it_differs(folder: Folder, new: Mapping[str, str | None], others: Sequence[str]) -> str | None:
    """Says how a new task differs from the likest recent one of its verb, leaving out `others`, if any is alike."""
    known = {name: entry for name, entry in entries(folder).items() if name not in others}
    recent = dict(sorted(known.items(), key=lambda item: item[1].last_use)[-_TASKS_COMPARED:])
    olds = [row.asDict() for row in read(folder, recent).collect() if row.verb == new["verb"]] if recent else []
    if not (alike := [old for old in olds if _likeness(old["template"], new["template"]) >= _ALIKE]):
        return None
    old = min(alike, key=lambda old: (len(_differences(old, new)), -_likeness(old["template"], new["template"])))
    differences = _differences(old, new) or ["a file that the model or an engine option reads"]
    day = recent[old["task"]].last_use.time[:8]
    return f"the task {old['task']}, last used on {day}, in {'; and in '.join(differences)}"


def _likeness(old: str | None, new: str | None) -> float:
    return difflib.SequenceMatcher(None, (old or "")[:2000], (new or "")[:2000], autojunk=False).ratio()


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def flat(one: Mapping[str, Any]) -> dict[str, Any]:
        plain = {f"the {name}": one[name] for name in ("model", "commit", "template")}
        return {**plain, **json.loads(one["options"]), **json.loads(one["engine_args"])}

    before, now = flat(old), flat(new)
    pairs = {name: (before.get(name), now.get(name)) for name in {**before, **now}}
    changed = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    return [f"{name}: {_near_change(a, b)} there, {_near_change(b, a)} here" for name, (a, b) in changed.items()]


def _near_change(value: Any, other: Any) -> str:
    if not (isinstance(value, str) and isinstance(other, str)):
        return "unset" if value is None else repr(value)[: 4 * _SHOWN_AROUND]
    same = next((at for at, pair in enumerate(zip_longest(value, other)) if pair[0] != pair[1]), 0)
    start = max(0, same - _SHOWN_AROUND)
    end = start + 3 * _SHOWN_AROUND
    return f"{'...' if start else ''}{value[start:end]!r}{'...' if value[end:] else ''}"
