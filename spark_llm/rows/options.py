"""Every option of every verb, declared once: its type, its check, its part in a checkpoint's keys, and its flag."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypedDict, cast, get_type_hints

from spark_llm import limits
from spark_llm.errors import ConfigError, did_you_mean

Rule = tuple[Callable[[Any], bool], str]


@dataclass(frozen=True)
class Flag:
    """How a setting shows on the command line."""

    kind: Any
    help: str
    metavar: str | None = None


@dataclass(frozen=True)
class Option:
    rule: Rule
    in_key: bool = True
    """Whether it goes into a checkpoint's keys as it is. Unset it does not, so a new option keeps old keys valid."""
    per_row: bool = False
    """Whether it may be a Column. SQL passes such options in the order of their declaration."""
    is_sent: bool = False
    """Whether it is a field of the request, under the same name."""
    default: Any = None
    flag: Flag | None = None


def _number(low: float, high: float, kind: type = Real) -> Callable[[Any], bool]:
    def accepts(value: Any) -> bool:
        return not isinstance(value, bool) and bool(isinstance(value, kind) and low <= _plain(value) <= high)

    return accepts


def is_column(value: object) -> bool:
    return type(value).__name__ == "Column" and type(value).__module__.startswith("pyspark")


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) and item for item in value)


def _pairs(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and _is_text(pair[0]) for pair in value
    )


def _is_json_object(value: Any) -> bool:
    try:
        return isinstance(value, Mapping) and bool(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError):
        return False


def _are_labels(value: Any) -> bool:
    return _texts(value) and 1 < len(set(value)) == len(value) <= limits.LABELS


_BOOL: Rule = (lambda value: isinstance(value, bool), "True or False")
_COUNT: Rule = (_number(1, 2**31, Integral), "a whole number, 1 or more")
_TEXT: Rule = (_is_text, "a string")
_PENALTY: Rule = (_number(-2, 2), "between -2 and 2")
_CHECKED_LATER: Rule = (lambda value: True, "")


# fmt: off
class CommonOptions(TypedDict, total=False):
    truncate: Annotated[bool, Option(
        _BOOL, default=False, flag=Flag(bool, "Shorten rows that do not fit the context."))]
    null_as: Annotated[str | None, Option(
        _TEXT, flag=Flag(str, "Text for an empty field. Default: the row is not sent.", "TEXT"))]
    details: Annotated[bool, Option(
        _BOOL, in_key=False, flag=Flag(bool, "Make the answer a struct, with tokens and the row's error."))]
    on_error: Annotated[Literal["null", "raise"], Option(
        (lambda value: value in ("null", "raise"), "'null' or 'raise'"), in_key=False,
        flag=Flag(str, "raise: stop at the first row that fails. null: go on without it.", "null|raise"))]
    max_error_rate: Annotated[float | None, Option(
        (_number(0, 1), "a share between 0 and 1"), in_key=False,
        flag=Flag(float, "Fail if a larger share of rows does.", "SHARE"))]
    where: Annotated[Any, Option(
        (lambda value: is_column(value) or _is_text(value), "a Column or a condition in SQL"), in_key=False,
        flag=Flag(str, "Send only the rows for which this SQL condition holds.", "SQL"))]
    cache: Annotated[bool, Option(_BOOL, in_key=False)]
    timeout: Annotated[float | None, Option((_number(1e-3, 1e9), "a positive number of seconds"), in_key=False)]
    extra_body: Annotated[Mapping[str, Any] | None, Option((_is_json_object, "a dict of JSON values"))]


class EmbedOptions(CommonOptions, total=False):
    dimensions: Annotated[int | None, Option(
        _COUNT, is_sent=True, flag=Flag(int, "A shorter vector, where the model allows one.", "N"))]


class TextOptions(CommonOptions, total=False):
    """Those typed `Any` may be a Column, or one of several kinds of schema.

    The recipe puts `schema`, `images` and `temperature` into the keys, once it has worked out what they mean. A
    checkpoint has a column for `max_tokens`.
    """

    system: Annotated[Any, Option(_TEXT, per_row=True, flag=Flag(str, "The system prompt.", "TEXT"))]
    max_tokens: Annotated[Any, Option(
        _COUNT, in_key=False, per_row=True, is_sent=True,
        flag=Flag(int, "Cut answers at this length, and keep them.", "N"))]
    seed: Annotated[Any, Option(
        (_number(-(2**63), 2**63 - 1, Integral), "a 64-bit whole number"), per_row=True, is_sent=True)]
    adapter: Annotated[Any, Option(_TEXT, per_row=True)]
    examples: Annotated[Sequence[tuple[str, Any]] | None, Option((_pairs, "a list of (prompt, answer) pairs"))]
    schema: Annotated[Any, Option(
        _CHECKED_LATER, in_key=False,
        flag=Flag(str, "The answer's type: DDL, JSON Schema, or a .json file.", "SCHEMA"))]
    choices: Annotated[Sequence[str] | None, Option(
        (_are_labels, f"a list of two or more different, non-empty strings, at most {limits.LABELS:,}"),
        flag=Flag(list, "Labels with commas between them, or a .txt or .json file of them.", "A,B"))]
    images: Annotated[Any, Option(_CHECKED_LATER, in_key=False)]
    allowed_media_domains: Annotated[Sequence[str] | None, Option(
        (_texts, "a list of host names"), flag=Flag(list, "A host to fetch media from. Repeatable.", "HOST"))]
    chat: Annotated[bool | None, Option(_BOOL)]
    thinking: Annotated[bool | None, Option(_BOOL)]
    reasoning_effort: Annotated[str | None, Option(
        (_is_text, "a string such as 'low', 'medium' or 'high'"), is_sent=True)]
    temperature: Annotated[float | None, Option(
        (_number(0, 1e9), "0 or more"), in_key=False, is_sent=True, flag=Flag(float, "Default: 0.", "T"))]
    top_p: Annotated[float | None, Option((_number(1e-12, 1), "above 0 and at most 1"), is_sent=True)]
    top_k: Annotated[int | None, Option(
        (_number(-1, 2**31, Integral), "a whole number; -1 for no limit"), is_sent=True)]
    stop: Annotated[str | Sequence[str] | None, Option(
        (lambda value: _texts([value] if _is_text(value) else value), "a non-empty string, or a list"), is_sent=True)]
    presence_penalty: Annotated[float | None, Option(_PENALTY, is_sent=True)]
    frequency_penalty: Annotated[float | None, Option(_PENALTY, is_sent=True)]
    repetition_penalty: Annotated[float | None, Option((_number(1e-12, 1e9), "above 0"), is_sent=True)]
# fmt: on


class BatchOptions(TypedDict, total=False):
    """The rest is in each request's body."""

    allowed_media_domains: Sequence[str] | None
    on_error: Literal["null", "raise"]
    max_error_rate: float | None
    cache: bool
    timeout: float | None


class Options(TextOptions, EmbedOptions, total=False):
    """Any verb's options. Those that `checked` gives leave out what is unset."""


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}
_INSTEAD = {
    name: f" {advice}"
    for names, advice in (
        ("tools tool_choice n logprobs top_logprobs", "For that, send whole requests with llm.batch()."),
        ("response_format guided_json json_schema", "Pass schema= a DDL string, a Pydantic model or a JSON Schema."),
        ("guided_choice labels", "Pass choices=, or use llm.classify()."),
        ("regex guided_regex", "Pass schema={'type': 'string', 'pattern': '^...$'}."),
        ("checkpoint checkpoint_interval output", "A UDF is lazy. Pass it to llm.generate() or llm.with_columns()."),
        ("max_completion_tokens max_new_tokens", "Pass max_tokens=."),
        ("model", "The model belongs to the ServerManager or Endpoint. For a LoRA adapter, pass adapter=."),
        ("max_model_len dtype gpu_memory_utilization", "Put it in the engine_args of the ServerManager."),
    )
    for name in names.split()
}
_FIELDS_OF_VLLM = (
    *("min_p", "min_tokens", "logit_bias", "ignore_eos", "stop_token_ids", "bad_words", "user", "priority"),
    *("chat_template_kwargs", "mm_processor_kwargs", "structured_outputs", "skip_special_tokens", "cache_salt"),
)
_NOT_IN_EXTRA_BODY = ("model", "messages", "prompt", "input", "stream", "n", "max_completion_tokens")


def checked(options: Mapping[str, Any], allowed: type) -> Options:
    """vLLM ignores a field that it does not know, so a misspelling has to be caught here."""
    for name in options:
        if name not in allowed.__annotations__:
            raise ConfigError(f"Unknown option {name!r}.{_hint(name, allowed.__annotations__)}")
    given = {name: value for name, value in options.items() if value is not None and value is not OPTIONS[name].default}
    problems = [
        f"{name} must be {OPTIONS[name].rule[1]}, not {_shown(value)}."
        for name, value in given.items()
        if not OPTIONS[name].rule[0](value)
    ]
    if problems:
        raise ConfigError(" ".join(problems))
    for name in given.get("extra_body", ()):
        if name in OPTIONS and (OPTIONS[name].is_sent or OPTIONS[name].per_row) and name != "reasoning_effort":
            raise ConfigError(f"extra_body cannot set {name!r}. Pass it as an option: {name}=...")
        if name in _NOT_IN_EXTRA_BODY:
            raise ConfigError(
                f"extra_body cannot set {name!r}: a row gets one answer to one request.{_INSTEAD.get(name, '')}"
            )
    return cast(
        Options, {name: _plain(value) for name, value in given.items() if is_column(value) or value not in ((), [], {})}
    )


def _hint(name: str, known: Collection[str]) -> str:
    if name in OPTIONS:
        return did_you_mean(name, known) + " It belongs to another verb."
    if "extra_body" not in known:
        return did_you_mean(name, known) or " Put it in the requests' bodies."
    as_it_is = f" To send the server that field, use extra_body={{{name!r}: ...}}." * (name in _FIELDS_OF_VLLM)
    return _INSTEAD.get(name) or as_it_is or did_you_mean(name, known) or f" The options: {', '.join(sorted(known))}."


def request_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if OPTIONS[name].is_sent}


def _plain(value: Any) -> Any:
    """NumPy's numbers and other mappings as the types that JSON encoders take."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return json.loads(json.dumps(dict(value))) if isinstance(value, Mapping) else value


def _shown(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, Mapping) else repr(value)[:80]
