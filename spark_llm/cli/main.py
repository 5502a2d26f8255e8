"""Commands and their flags."""

# ruff: noqa: UP045 (the typer of Databricks 15.4 cannot read `X | None`)

import io
import sys
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from spark_llm._version import __version__
from spark_llm.cli.config import FLAGS, PLURALS, SERVER_FLAGS, Config
from spark_llm.cli.messages import logging_with_flags, with_flags
from spark_llm.errors import SparkLLMError, first_line

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _taking(names: Iterable[str], arguments: Collection[str] = ()) -> Callable[[Any], Any]:
    """Adds these settings to a command's parameters. The command gets them as keyword arguments."""

    def parameter(name: str) -> Parameter:
        flag, spelt = FLAGS[name], {plural: singular for singular, plural in PLURALS.items()}.get(name, name)
        kind = str if name == "command" else list[str] if flag.kind in (list, dict) else flag.kind
        dashed = spelt.replace("_", "-")
        declared = f"--{dashed}/--no-{dashed}" if kind is bool else f"--{dashed}"
        option = typer.Option(declared, help=flag.help, metavar=flag.metavar, show_default=False)
        described = typer.Argument(help=flag.help) if name in arguments else option
        annotation = Annotated[Optional[kind], described]  # type: ignore[valid-type]
        return Parameter(spelt, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        parameters = [*map(parameter, names), *(one.replace(kind=Parameter.KEYWORD_ONLY) for one in own)]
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


_OF_EVERY_VERB = (
    *("input", "output", "prompt", *SERVER_FLAGS, "endpoint", "checkpoint", "checkpoint_interval"),
    *("limit", "dry_run", "overwrite"),
    *("format", "output_format", "encoding", "delimiter", "names", "where", "null_as", "max_error_rate", "on_error"),
    "mark_formulas",
)


def _add_verb(verb: str, text: str, own_flags: str) -> None:
    def command(config: ConfigFile = None, **flags: Any) -> None:
        from spark_llm.cli.run import run_job

        run_job(verb, Config.of({**flags, "config": config}))

    app.command(verb, help=text)(_taking((*_OF_EVERY_VERB, *own_flags.split()), ("input", "output"))(command))


_add_verb(
    "run",
    "Add a column `answer` to every row of INPUT, and write the result to OUTPUT.",
    "column system max_tokens temperature schema flatten choices allowed_media_domains truncate details",
)
_add_verb("embed", "Add a column `embedding` to every row.", "column dimensions truncate details")
_add_verb(
    "classify",
    "Add a column `label` to every row.",
    "labels column agreement confidence features system truncate details",
)
_add_verb(
    "filter", "Keep the rows for which --prompt gets a yes.", "recall precision confidence features system truncate"
)
_add_verb(
    "summarize",
    "Write one `summary` for each group of rows.",
    "instruction by order_by chunk_tokens column system max_tokens temperature schema flatten details",
)
_BATCH_FLAGS = ("input", "output", *SERVER_FLAGS, "endpoint", "checkpoint", "checkpoint_interval", "overwrite")


@app.command()
@_taking((*_BATCH_FLAGS, "encoding", "max_error_rate", "allowed_media_domains"), ("input", "output"))
def batch(config: ConfigFile = None, **flags: Any) -> None:
    """Run the requests of INPUT, a file in OpenAI's batch format, and write their results to OUTPUT."""
    from spark_llm.cli.batch import run_batch

    run_batch(Config.of({**flags, "config": config}))


@app.command()
@_taking(SERVER_FLAGS)
def doctor(
    name: Annotated[Optional[str], typer.Argument(help="The same as --model.", metavar="[MODEL]")] = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Check the cluster, its software and a model, without loading it."""
    from spark_llm.cli.session import manager_for, open_session

    settings = Config.of({**flags, "config": config, "model": flags["model"] or name})
    with open_session(settings) as spark:
        checks = ("model", "architecture", "model_fit", "disk") if settings.model is None else ()
        report = manager_for(spark, settings, settings.model or "/no-model-given", checks).check()
    print(with_flags(str(report)))
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def diagnose(file: Annotated[Path, typer.Argument(help="A vLLM log, or - for standard input.")]) -> None:
    """Say why a server failed, from its log."""
    from spark_llm.engine.diagnosis import diagnose as find_cause

    print(find_cause(Path("/dev/stdin") if str(file) == "-" else file) or "No failure was found in this log.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # prompts are shown in any locale
    try:
        with logging_with_flags():
            app(prog_name="spark-llm")
    except SystemExit as ended:
        if ended.code:  # Databricks takes even SystemExit(0) for a failure
            raise
    except SparkLLMError as error:
        sys.exit(f"spark-llm: {with_flags(str(error))}")
    except ModuleNotFoundError as error:
        sys.exit(f"spark-llm: {error}. Install this package with its [spark] extra, or run it under spark-submit.")
    except Exception as error:
        # Spark's errors come with a Java stack, whose innermost cause says the most.
        causes = [line for line in str(error).splitlines() if line.startswith("Caused by: ")]
        sys.exit(f"spark-llm: {first_line(error)}" + (f"\n{causes[-1][:400]}" if causes else ""))
