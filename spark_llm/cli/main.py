"""Commands and their flags."""

# ruff: noqa: UP045 (the typer of Databricks 15.4 cannot read `X | None`)

import io
import sys
from collections.abc import Callable, Mapping
from functools import cache
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from spark_llm._version import __version__
from spark_llm.cli.config import FLAGS, PLURALS, SERVER_FLAGS, Config
from spark_llm.cli.messages import logging_with_flags, with_flags
from spark_llm.errors import SparkLLMError, first_line
from spark_llm.requests.options import Flag

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _taking(flags: Mapping[str, Flag]) -> Callable[[Any], Any]:
    """Adds these settings to a command's parameters. The command gets them as keyword arguments."""

    def parameter(name: str) -> Parameter:
        flag, spelt = flags[name], {plural: singular for singular, plural in PLURALS.items()}.get(name, name)
        kind = str if name == "command" else list[str] if flag.kind in (list, dict) else flag.kind
        dashed = spelt.replace("_", "-")
        declared = f"--{dashed}/--no-{dashed}" if kind is bool else f"--{dashed}"
        option = typer.Option(declared, help=flag.help, metavar=flag.metavar, show_default=False)
        described = typer.Argument(help=flag.help) if name in ("input", "output") else option
        annotation = Annotated[Optional[kind], described]  # type: ignore[valid-type]
        return Parameter(spelt, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        parameters = [*map(parameter, flags), *(one.replace(kind=Parameter.KEYWORD_ONLY) for one in own)]
        command.__signature__ = Signature(parameters)
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


ConfigFile = Annotated[
    Optional[Path], typer.Option(help="A TOML file with any of these settings. Flags win.", metavar="FILE")
]


@app.callback(invoke_without_command=True)
def about(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    submit_script: Annotated[
        bool, typer.Option("--submit-script", help="Print the file to give to spark-submit.")
    ] = False,
) -> None:
    """Batch LLM inference on Apache Spark."""
    if version or submit_script:
        print(__version__ if version else Path(__file__).with_name("submit.py"))
        raise typer.Exit


@cache
def _add_verbs() -> Mapping[str, Flag]:
    """Gives the flags of their arguments. They need PySpark, which the other commands can do without."""
    from spark_llm.cli import verbs
    from spark_llm.operators.catalog import TASKS

    def add(kind: Any) -> None:
        def command(config: ConfigFile = None, **flags: Any) -> None:
            from spark_llm.cli.run import run_job

            settings = Config.of({**flags, "config": config}, verbs.OF_ALL_VERBS)
            run_job(verbs.task_of(kind, settings), settings)

        app.command(verbs.command_of(kind), help=kind.__doc__)(_taking(verbs.flags_of(kind))(command))

    for kind in TASKS.values():
        add(kind)

    @app.command()
    @_taking(verbs.flags_of_estimate())
    def estimate(config: ConfigFile = None, **flags: Any) -> None:
        """Say what another command would cost with these flags. One server answers a sample, and nothing is written."""
        from spark_llm.cli.pricing import price_job

        price_job(Config.of({**flags, "config": config}, verbs.OF_ALL_VERBS))

    return verbs.OF_ALL_VERBS


@app.command()
@_taking({name: FLAGS[name] for name in SERVER_FLAGS})
def doctor(
    name: Annotated[Optional[str], typer.Argument(help="The same as --model.", metavar="[MODEL]")] = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Check the cluster, its software and a model, without loading it."""
    from spark_llm.cli.session import manager_for, open_session
    from spark_llm.cli.verbs import OF_ALL_VERBS

    settings = Config.of({**flags, "config": config, "model": flags["model"] or name}, OF_ALL_VERBS)
    with open_session(settings) as spark:
        checks = ("model", "architecture", "model_fit", "disk") if settings.model is None else ()
        report = manager_for(spark, settings, settings.model or "/no-model-given", checks).check()
    print(with_flags(str(report), FLAGS))
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def diagnose(file: Annotated[Path, typer.Argument(help="A vLLM log, or - for standard input.")]) -> None:
    """Say why a server failed, from its log."""
    from spark_llm.serving.vllm.diagnosis import diagnose as find_cause

    print(find_cause(Path("/dev/stdin") if str(file) == "-" else file) or "No failure was found in this log.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # prompts are shown in any locale
    flags = set(FLAGS)
    try:
        if sys.argv[1:2] not in (["diagnose"], ["--version"], ["--submit-script"]):
            flags = {*flags, *_add_verbs()}
        with logging_with_flags(flags):
            app(prog_name="spark-llm")
    except SystemExit as ended:
        if ended.code:  # Databricks takes even SystemExit(0) for a failure
            raise
    except SparkLLMError as error:
        sys.exit(f"spark-llm: {with_flags(str(error), flags)}")
    except ModuleNotFoundError as error:
        sys.exit(f"spark-llm: {error}. Install this package with its [spark] extra, or run it under spark-submit.")
    except Exception as error:
        # Spark's errors come with a Java stack, whose innermost cause says the most.
        causes = [line for line in str(error).splitlines() if line.startswith("Caused by: ")]
        sys.exit(f"spark-llm: {first_line(error)}" + (f"\n{causes[-1][:400]}" if causes else ""))
