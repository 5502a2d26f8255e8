"""A command's settings, from its flags and its TOML file."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from spark_llm.cli.files.text_files import read_text
from spark_llm.errors import ConfigError, did_you_mean
from spark_llm.requests.options import OPTIONS, Flag

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PLURALS = {"engine_arg": "engine_args", "skip_check": "skip_checks"}
_SURE_COLON = re.compile(r":(?:\s|$)")


def _setting(
    kind: type, text: str, metavar: str | None = None, *, is_about_servers: bool = False, default: bool = False
) -> Any:
    metadata = {"flag": Flag(kind, text, metavar), "is_about_servers": is_about_servers}
    if kind in (list, dict):
        return field(default_factory=kind, metadata=metadata)
    return field(default=default if kind is bool else None, metadata=metadata)


_server_setting = partial(_setting, is_about_servers=True)


@dataclass(frozen=True)
class Config:
    """Each field is a flag and a key of the TOML file. So is each of the verbs' options that declares a flag."""

    input: str | None = _setting(str, "A .parquet, .jsonl, .json, .csv or .tsv path, or a table.")
    output: str | None = _setting(str, "The same. A local name gives one file, in input order.")
    model: str | None = _server_setting(str, "A Hugging Face repository, or a folder.", "NAME")
    engine_args: dict[str, Any] = _server_setting(dict, "An option of `vllm serve`. Repeatable.", "K=V")
    adapters: dict[str, Any] = _server_setting(dict, "A LoRA adapter to load. Repeatable.", "NAME=PATH")
    endpoint: list[str] = _setting(list, "Use a running server; its key is $SPARK_LLM_API_KEY.", "URL")
    max_concurrency: int | None = _setting(int, "The most requests in flight to --endpoint.", "N")
    weights: str | None = _setting(str, "Your name for the weights that --endpoint serves.", "NAME")
    checkpoint: str | None = _setting(str, "A folder of answers to resume from, and to keep.", "PATH")
    checkpoint_interval: float | None = _setting(float, "Commit about twice in this time. Default: 180.", "SECONDS")
    max_requests: int | None = _setting(int, "Stop before more requests than this are sent.", "N")
    retry_errors: bool = _setting(bool, "Ask again about the failures in --checkpoint.")
    report: str | None = _setting(str, "A JSON file for the run's counts, tokens and time.", "FILE")
    verb: str | None = _setting(str, "The command to price. Default: the one that the flags fit.", "NAME")
    rows: int | None = _setting(int, "Take INPUT for a sample of a table of this size.", "N")
    servers: int | None = _setting(int, "Price the job on this many servers.", "N")
    price_per_gpu_hour: float | None = _setting(float, "What a GPU costs for an hour.", "PRICE")
    limit: int | None = _setting(int, "Only the first rows.", "N")
    dry_run: bool = _setting(bool, "Check everything and show prompts. Starts no server.")
    overwrite: bool = _setting(bool, "Replace the output.")
    format: str | None = _setting(
        str, "INPUT's format, where its name does not say: csv, documents, table, ...", "NAME"
    )
    output_format: str | None = _setting(str, "The same for OUTPUT.", "NAME")
    encoding: str | None = _setting(str, "INPUT's encoding, if it is not Unicode: cp1252, ...", "NAME")
    right_encoding: str | None = _setting(str, "The same for --right.", "NAME")
    calibrate_encoding: str | None = _setting(str, "The same for --calibrate-on.", "NAME")
    delimiter: str | None = _setting(str, "The CSV input's delimiter. Default: detected.", "CHAR")
    names: list[str] = _setting(list, "The columns of a CSV input that has no header.", "A,B")
    mark_formulas: bool = _setting(
        bool, "In CSV, put ' before text that a spreadsheet would run. Default: on.", default=True
    )
    calibrate_on: str | None = _setting(str, "Rows like INPUT's, with the right answer in a column `label`.", "PATH")
    flatten: bool = _setting(bool, "Write the fields of --schema as columns.")
    command: list[str] = _server_setting(
        list, "What stands in for `vllm serve`, such as 'python -m spark_llm.testing'.", "WORDS"
    )
    master: str | None = _server_setting(str, "Spark's master. Default: spark-submit's, else local[*].", "URL")
    conf: dict[str, Any] = _server_setting(dict, "A Spark setting. Repeatable.", "K=V")
    on_demand: bool = _server_setting(bool, "Start servers at first use, which allows dynamic allocation.")
    executors_per_server: int | None = _server_setting(int, "The executors that one server spans. Default: 1.", "N")
    log_dir: str | None = _server_setting(str, "A folder that keeps the servers' whole logs.", "PATH")
    skip_checks: list[str] = _server_setting(list, "Waive a check by name. Repeatable.", "NAME")
    options: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    """Of the verbs, by the names of their flags."""
    files: list[str] = field(default_factory=list)
    """Those that settings were read from."""

    @classmethod
    def of(cls, flags: Mapping[str, Any], of_verbs: Mapping[str, Flag]) -> Config:
        """Reads the settings from the flags and from the file that they name.

        `of_verbs` are the flags of all verbs' arguments, since one file may serve several commands.
        """
        path, known = flags.get("config"), {**FLAGS, **of_verbs}
        values = _normalised(_read_toml(Path(path)), known) if path else {}
        given = {k: v for k, v in flags.items() if k != "config" and v not in (None, (), [])}
        for name, value in _normalised(given, known).items():
            values[name] = {**values.get(name, {}), **value} if isinstance(value, dict) else value
        files = [file for name, value in values.items() if (file := _file_of(name, value))]
        if path:
            files.append(str(path))
        options = {name: _read(name, values.pop(name)) for name in OPTIONS if name in values}
        arguments = {name: _read(name, values.pop(name)) for name in of_verbs if name in values}
        return cls(**values, options=options, arguments=arguments, files=files)

    @property
    def separator(self) -> str | None:
        return "\t" if self.delimiter in ("tab", "\\t") else self.delimiter


FLAGS: dict[str, Flag] = {
    **{one.name: one.metadata["flag"] for one in fields(Config) if one.metadata},
    **{name: option.flag for name, option in OPTIONS.items()},
}
SERVER_FLAGS = [one.name for one in fields(Config) if one.metadata.get("is_about_servers")]


def _file_of(name: str, value: Any) -> str | None:
    """Returns the file that holds a setting's value, if the setting names one."""
    if name in ("examples", "tools") or (name == "schema" and value.endswith(".json")):
        return str(value)
    if name in ("labels", "choices") and len(value) == 1 and value[0].lower().endswith((".txt", ".json")):
        return str(value[0])
    return None


def _read(name: str, value: Any) -> Any:
    """Returns a setting's value, from its file if it names one."""
    if (file := _file_of(name, value)) is None:
        return value
    if name in ("labels", "choices"):
        labels = read_labels(Path(file))
        return list(labels) if name == "choices" else labels
    text = read_text(Path(file))
    try:
        if name == "examples":
            return msgspec.json.decode(text, type=list[tuple[str | dict[str, Any], Any]])
        return msgspec.json.decode(text) if name == "tools" else text
    except msgspec.MsgspecError as error:
        what = "a list of [input, answer] pairs" if name == "examples" else "a JSON list of tools"
        raise ConfigError(f"{file} must hold {what}: {error}.") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None


def _normalised(values: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    kinds = {name: flag.kind for name, flag in flags.items()}
    result = {}
    for key, value in values.items():
        name = PLURALS.get(key.replace("-", "_"), key.replace("-", "_"))
        if name not in kinds:
            raise ConfigError(f"Unknown setting {key!r}.{did_you_mean(name, kinds)}")
        value = list(value) if isinstance(value, tuple) else value
        if kinds[name] is list and isinstance(value, str):
            value = shlex.split(value) if name == "command" else [value]
        if flags[name].metavar == "A,B" and isinstance(value, list) and len(value) == 1:
            value = [word.strip() for word in str(value[0]).split(",")]
        if kinds[name] is dict and isinstance(value, list):
            value = dict(_pair(key, str(entry)) for entry in value)
        if name == "schema" and isinstance(value, dict):
            value = json.dumps(value)
        if not isinstance(value, (int, float) if kinds[name] is float else kinds[name]):
            raise ConfigError(
                f"The setting {key!r} must be of type {kinds[name].__name__}, not {type(value).__name__}."
            )
        result[name] = _flat(value) if name == "conf" and isinstance(value, dict) else value
    return result


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Joins the names of nested tables with dots.

    TOML reads the dots in a bare spark.executor.cores as nested tables.
    """
    flat = {}
    for key, value in table.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _pair(flag: str, entry: str) -> tuple[str, Any]:
    name, equals, text = entry.partition("=")
    if not equals or not name:
        raise ConfigError(f"--{flag.replace('_', '-')} takes NAME=VALUE, and {entry!r} is not that.")
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return name, text
    # A revision such as 1e10 or 1.10 is text.
    return name, text if isinstance(value, float) and str(value) != text and "utilization" not in name else value


def read_labels(path: Path) -> list[str] | dict[str, str]:
    text = read_text(path)
    if path.suffix.lower() == ".txt":
        return _from_lines([line.strip() for line in text.splitlines() if line.strip()], path)
    try:
        labels: list[str] | dict[str, str] = msgspec.json.decode(text, type=list[str] | dict[str, str])
    except msgspec.MsgspecError as error:
        raise ConfigError(f"{path} must hold a list of labels, or an object of descriptions: {error}.") from None
    return labels


def _from_lines(lines: list[str], path: Path) -> dict[str, str]:
    """Reads a label from each line, with any description after a colon.

    A colon without a space after it may also be a part of the label, as in `topic:billing` or `10:30`.
    """
    starts = Counter(line.partition(":")[0] for line in dict.fromkeys(lines))
    labels = {}
    for line in lines:
        label, *rest = _SURE_COLON.split(line, maxsplit=1)
        start, colon, end = line.partition(":")
        is_in_label = starts[start] > 1 or (start[-1:].isdigit() and end[:1].isdigit())
        if colon and not rest and not is_in_label:
            if len(end.split()) == 1:
                raise ConfigError(
                    f"In {path}, {line[:80]!r} may be one label, or a label and its description. Put a space after "
                    "the colon for the second, or another colon at the end for the first."
                )
            label, rest = start, [end]
        labels[label.strip()] = "".join(rest).strip()
    return labels
