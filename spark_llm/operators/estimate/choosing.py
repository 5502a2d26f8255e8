"""Which verb an estimate is about."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from spark_llm.errors import ConfigError
from spark_llm.execution.task import Task

_OF_A_PLAIN_TEMPLATE = ("generate", "embed")


def task_of(kind: type[Task], given: Mapping[str, Any]) -> Task:
    """Makes a task from the arguments of its verb's method, apart from the table and the call's settings."""
    arguments = dict(given)
    if kind.template_argument != "template" and kind.template_argument in arguments:
        if "template" in arguments:
            raise ConfigError(f"Pass either a template or {kind.template_argument}=, and not both.")
        arguments["template"] = arguments.pop(kind.template_argument)
    names = _own_names(kind)
    own = {name: value for name, value in arguments.items() if name in names}
    if "output" in names:
        own.setdefault("output", "_spark_llm_answer")  # a column of the usual name is no obstacle to an estimate
    if missing := [name for name in kind.required() if name not in own]:
        needed = kind.template_argument if missing[0] == "template" else missing[0]
        raise ConfigError(f"An estimate for {kind.verb} needs {needed}=.")
    return kind(**own, options={name: value for name, value in arguments.items() if name not in names})


def fitting(kinds: Iterable[type[Task]], given: Collection[str], make: Callable[[type[Task]], Task]) -> list[Task]:
    """Returns a task for each verb that takes the arguments, whose names are `given`.

    If none does, it raises the error of the verb that knows the most of them.
    """
    tasks, errors = [], []
    for kind in kinds:
        try:
            tasks.append(make(kind))
        except ConfigError as error:
            known = set(given) & {*_own_names(kind), *kind.option_names, kind.template_argument}
            errors.append((len(known), error))
    if not tasks:
        raise max(errors, key=lambda pair: pair[0])[1]
    return [task for task in tasks if task.verb in _OF_A_PLAIN_TEMPLATE] or tasks


def the_one(tasks: Sequence[Task], check: Callable[[Task], object], embeds: Callable[[], bool]) -> Task:
    """Returns the task that is meant. `check` raises ConfigError for one that does not fit the table."""
    if tuple(task.verb for task in tasks) == _OF_A_PLAIN_TEMPLATE:
        return tasks[1] if embeds() else tasks[0]
    if len(tasks) == 1:
        return tasks[0]
    left, errors = [], []
    for task in tasks:
        try:
            check(task)
            left.append(task)
        except ConfigError as error:
            errors.append(error)
    if not left:
        raise errors[0]
    if len(left) > 1:
        verbs = " and ".join(task.verb for task in left)
        raise ConfigError(f"These arguments fit {verbs}, whose costs differ. Say which, as in verb={left[0].verb!r}.")
    return left[0]


def _own_names(kind: type[Task]) -> set[str]:
    return {one.name for one in fields(kind) if one.init} - {"options"}
