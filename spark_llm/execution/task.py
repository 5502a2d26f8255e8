"""A Task: a verb's arguments, with their checks, their recipes, and how those are run."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, replace
from numbers import Real
from typing import Any, ClassVar, Protocol

from pyspark.sql import Column, DataFrame

from spark_llm.display import counted
from spark_llm.errors import ConfigError, RowError, check_seconds
from spark_llm.execution import plan
from spark_llm.execution.outcome import Result, no_failed_rows
from spark_llm.execution.runner import CallSettings, Requests, Runner
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import IDENTITY
from spark_llm.requests.frames.parts import parts_of
from spark_llm.requests.options import Flag, check_fixed_size, checked
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.requests.text.packing import LEAST_CHUNK_TOKENS
from spark_llm.serving.driver.backends import Backend, Defaults, ServedModels
from spark_llm.serving.vllm.markers import Markers
from spark_llm.stats import CallReport

Record = Callable[[CallReport], None]


def argument(flag: Flag | None = None, default: Any = MISSING, *, spelt: str | None = None) -> Any:
    """Returns a Task's field, with its flag on the command line. `spelt` is the flag's name, where that differs."""
    return field(default=default, metadata={"flag": flag, "spelt": spelt})


def output_argument(default: str) -> Any:
    return argument(Flag(str, f"The name of the new column. Default: {default}.", "NAME"), default, spelt="column")


def chunk_tokens_argument() -> Any:
    return argument(Flag(int, "The most text in one request. Default: what fits.", "N"), None)


@dataclass(frozen=True)
class Priced:
    """What `estimate` measures."""

    rows: int
    requests: Sequence[Requests]
    further_requests: int = 0
    """Those that depend on answers, and are taken to cost what the others do."""
    advice: str | None = None
    calibration: Sequence[Requests] = ()
    """Further requests, which do not grow with the table."""


def no_template() -> Any:
    """Returns the field `template` for a verb that takes none."""
    return field(default="", init=False)


class ColumnNames(Protocol):
    """How one input table spells its columns. Each method raises ConfigError for a name that it lacks."""

    position: str
    """The column that has the rows' order."""

    def column(self, name: str) -> str: ...

    def field(self, path: str) -> str: ...


@dataclass(frozen=True)
class Preview:
    """What a call would do, as far as can be told without a server."""

    headline: str
    """`{output}` in it stands for the place of the result."""
    prompts: Sequence[str | RowError | None]
    """The first few. None is a row that would be skipped."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Making one checks its arguments, as far as that needs neither Spark nor a server."""

    verb: ClassVar[str]
    option_names: ClassVar[Sequence[str]]
    command: ClassVar[str | None] = None
    """Its name on the command line, where that is not the verb."""
    template_argument: ClassVar[str] = "template"
    """What its method calls the template."""
    may_reorder_template: ClassVar[bool] = False
    """Whether a row is one prompt to a language model, so that `estimate` can try its paragraphs in another order."""
    keeps_failed_rows: ClassVar[bool] = True
    """Whether a row that fails still shows in the result."""
    input_structs: ClassVar[Sequence[str]] = ()
    """The result's columns that each hold a whole row of an input."""

    template: str = argument(Flag(str, "The template, such as 'Summarise: {review}'.", "TEMPLATE"), spelt="prompt")
    options: Any = field(default_factory=dict)
    """Once it is made, these are `Options` that have been checked."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", checked(self.options, self.option_names, self.verb))
        arguments = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "options"}
        check_fixed_size({**arguments, **self.options})
        self.check()

    @classmethod
    def required(cls) -> list[str]:
        return [one.name for one in fields(cls) if one.default is MISSING and one.default_factory is MISSING]

    @abstractmethod
    def check(self) -> None: ...

    @abstractmethod
    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        """Checks the arguments against the DataFrame, and returns a recipe for each new column, by its name."""

    def rows(self, df: DataFrame) -> DataFrame:
        """Returns the frame whose columns the recipes read."""
        return df

    def inputs(self) -> dict[str, tuple[str, ...] | None]:
        """Returns the fields that are read from each table, by its argument's name. None stands for lines of JSON."""
        return {"df": Template.parse(self.template).fields if self.template else None}

    def respelt(self, tables: Sequence[ColumnNames]) -> Task:
        """Returns the task with each column spelt as its table spells it. `tables` are in the order of `inputs`."""
        if not self.template:
            return self
        template, options = Template.parse(self.template), dict(self.options)
        respelt = replace(template, fields=tuple(map(tables[0].field, template.fields)))
        if "images" in options:
            options["images"] = [f"`{tables[0].column(name)}`" for name in options["images"] or ()]
        return replace(self, template=str(respelt), options=options)

    def kept_columns(self, columns: Sequence[str]) -> Sequence[str]:
        """Returns those of the input's columns that the result has too."""
        return columns

    def output_line(self) -> Column | None:
        """Returns a row of the result as a line of a file, for a verb whose results have a format of their own."""
        return None

    def preview(self, rows: DataFrame, recipe: Recipe, count: int, characters: int) -> Preview:
        """Returns the call's size and its first `count` prompts, of which only so many characters are needed."""
        (part,) = parts_of({"answer": recipe})
        keyed = plan.keyed(rows, [part])
        distinct = plan.stacked(keyed, [part], [*IDENTITY, "request"]).select(*IDENTITY).distinct().count()
        headline = f"{counted(keyed.count(), 'row')}, {distinct:,} distinct, would be written to {{output}}."
        return Preview(f"{headline} The first prompts:", first_prompts(rows, recipe, count))

    def check_input(self, rows: DataFrame, models: ServedModels | None) -> None:  # noqa: B027
        """Raises ConfigError for what a command can find out from the rows themselves, before it loads a model."""

    def check_untyped_input(self, rows: DataFrame) -> None:  # noqa: B027
        """Raises ConfigError for what is ambiguous where every input is CSV, whose values are all texts."""

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        return runner.answer(df, recipes)

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        requests = runner.requests(rows := runner.read(df, recipes))
        return Priced(requests.rows if "where" in self.options else rows.checksum.rows, [requests])

    @property
    def about(self) -> dict[str, Any]:
        """What a checkpoint's list of tasks says of the call, beside what the recipes say."""
        return {"verb": self.verb}

    def prepared(self, df: DataFrame, defaults: Defaults) -> tuple[DataFrame, dict[str, Recipe]]:
        """Returns the rows and the recipes, once all that can be checked without a request has been."""
        rows = self.rows(df)
        recipes = self.recipes(rows, defaults)
        for recipe in recipes.values():
            plan.check_columns(rows, recipe)
        return rows, recipes

    def call(self, backend: Backend, df: DataFrame, settings: CallSettings, record: Record) -> Result:
        check_frame(df)
        return self.call_prepared(backend, *self.prepared(df, backend.defaults(df.sparkSession)), settings, record)

    def call_prepared(
        self, backend: Backend, rows: DataFrame, recipes: Mapping[str, Recipe], settings: CallSettings, record: Record
    ) -> Result:
        """Runs the call. `record` gets its report, whether it succeeds or not."""
        runner = Runner(rows.sparkSession, backend, settings, self.about)
        try:
            with runner:
                result = self.run(runner, rows, recipes)
                if result.error() is None:
                    runner.verdicts.accept()
        except BaseException:
            record(report := runner.report())
            with suppress(Exception):  # Spark may be what has failed
                record(replace(report, failed=no_failed_rows(rows)))
            raise
        record(replace(runner.report(), failed=result.failed()))
        return result


def first_prompts(rows: DataFrame, recipe: Recipe, count: int) -> list[str | RowError | None]:
    (part,) = parts_of({"answer": recipe})
    prompts: list[str | RowError | None] = []
    for (request,) in plan.keyed(rows, [part]).select(part.name("request")).take(count):
        try:
            prompts.append(recipe.shown(inputs.decode(request), Markers(())))
        except RowError as error:
            prompts.append(error)
    return prompts


def call_settings(
    checkpoint: object, checkpoint_interval: float = 180.0, max_requests: int | None = None, retry_errors: bool = False
) -> CallSettings:
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise ConfigError(f"checkpoint must be the path of a folder, not a {type(checkpoint).__name__}.")
    check_seconds("checkpoint_interval", checkpoint_interval)
    if max_requests is not None and (type(max_requests) is not int or max_requests < 0):
        raise ConfigError(f"max_requests must be a whole number, 0 or more, not {max_requests!r}.")
    if not isinstance(retry_errors, bool):
        raise ConfigError(f"retry_errors must be True or False, not {retry_errors!r}.")
    if retry_errors and checkpoint is None:
        raise ConfigError("retry_errors=True asks again about the failures in a checkpoint. Pass that as checkpoint=.")
    path = None if checkpoint is None else os.fspath(checkpoint)
    return CallSettings(path, checkpoint_interval, max_requests, retry_errors=retry_errors)


def check_frame(df: Any) -> None:
    if not hasattr(df, "sparkSession"):
        library = type(df).__module__.split(".")[0].replace("builtins", "Python")
        raise ConfigError(
            f"Expected a Spark DataFrame, not a {library} {type(df).__name__}. Pass spark.createDataFrame(df)."
        )
    if df.isStreaming:
        raise ConfigError("This call runs at once, which a stream cannot. Use llm.udf(), or call it in foreachBatch.")


def check_new_column(output: object, taken: Sequence[str], argument: str = "output") -> None:
    if not isinstance(output, str) or not output:
        raise ConfigError(f"{argument} must be a column's name.")
    if output.lower() in map(str.lower, taken):
        raise ConfigError(
            f"The DataFrame already has a column {output!r}. Pass another name as {argument}=, or drop it."
        )


def check_chunk_tokens(tokens: object) -> None:
    if tokens is not None and (type(tokens) is not int or tokens < LEAST_CHUNK_TOKENS):
        raise ConfigError(f"chunk_tokens must be a whole number, {LEAST_CHUNK_TOKENS} or more, not {tokens!r}.")


def check_share(name: str, value: object, *, may_be_whole: bool = True) -> None:
    if value is None and may_be_whole:
        return
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and (0 < float(value) < 1 or (may_be_whole and value == 1))):  # type: ignore[arg-type]
        raise ConfigError(f"{name} must be a share between 0 and 1, such as 0.95, not {value!r}.")
