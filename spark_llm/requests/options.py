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
    flag: Flag
    in_key: bool = True
    """Whether it goes into a checkpoint's keys as it is. Unset it does not, so a new option keeps old keys valid."""
    per_row: bool = False
    """Whether it may be a Column. SQL passes such options in the order of their declaration."""
    is_sent: bool = False
    """Whether it is a field of the request, under the same name."""
    default: Any = None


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
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str | Mapping) for pair in value
    )


def _is_json_object(value: Any) -> bool:
    try:
        return isinstance(value, Mapping) and bool(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError):
        return False


def _are_tools(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and all(map(_is_json_object, value))):
        return False
    functions = [tool.get("function", tool) for tool in value]
    names = [function.get("name") if isinstance(function, Mapping) else None for function in functions]
    return _texts(names) and len(set(names)) == len(names)


def _are_labels(value: Any) -> bool:
    return _texts(value) and 1 < len(set(value)) == len(value) <= limits.LABELS


_BOOL: Rule = (lambda value: isinstance(value, bool), "True or False")
_COUNT: Rule = (_number(1, 2**31, Integral), "a whole number, 1 or more")
_TEXT: Rule = (_is_text, "a string")
_PENALTY: Rule = (_number(-2, 2), "between -2 and 2")
_CHECKED_LATER: Rule = (lambda value: True, "")
LABELS: Rule = (_are_labels, f"a list of two or more different, non-empty strings, and at most {limits.LABELS:,}")
_AS_IN_VLLM = Flag(float, "As in vLLM.", "X")


# fmt: off
class CommonOptions(TypedDict, total=False):
    """`truncate` and `null_as` are among the conditions of a stored answer, and not in its key."""

    truncate: Annotated[bool, Option(
        _BOOL, Flag(bool, "Shorten rows that do not fit the context."), in_key=False, default=False)]
    null_as: Annotated[str | None, Option(
        _TEXT, Flag(str, "Text for an empty field. Default: the row is not sent.", "TEXT"), in_key=False)]
    details: Annotated[bool, Option(
        _BOOL, Flag(bool, "Make the answer a struct, with tokens and the row's error."), in_key=False)]
    on_error: Annotated[Literal["null", "raise"], Option(
        (lambda value: value in ("null", "raise"), "'null' or 'raise'"),
        Flag(str, "raise: stop at the first row that fails. null: go on without it.", "null|raise"), in_key=False)]
    max_error_rate: Annotated[float | None, Option(
        (_number(0, 1), "a share between 0 and 1"), Flag(float, "Fail if a larger share of rows does.", "SHARE"),
        in_key=False)]
    where: Annotated[Any, Option(
        (lambda value: is_column(value) or _is_text(value), "a Column or a condition in SQL"),
        Flag(str, "Send only the rows for which this SQL condition holds.", "SQL"), in_key=False)]
    cache: Annotated[bool, Option(_BOOL, Flag(bool, "Use the executors' reply cache. Default: on."), in_key=False)]
    timeout: Annotated[float | None, Option(
        (_number(1e-3, 1e9), "a positive number of seconds"), Flag(float, "The time for one attempt.", "SECONDS"),
        in_key=False)]
    extra_body: Annotated[Mapping[str, Any] | None, Option(
        (_is_json_object, "a dict of JSON values"), Flag(dict, "Another field of each request. Repeatable.", "K=V"))]


class EmbedOptions(CommonOptions, total=False):
    dimensions: Annotated[int | None, Option(
        _COUNT, Flag(int, "A shorter vector, where the model allows one.", "N"), is_sent=True)]


class TextOptions(CommonOptions, total=False):
    """Those typed `Any` may be a Column, or one of several kinds of schema.

    The recipe puts `schema`, `images` and `temperature` into the keys, once it has worked out what they mean. A
    checkpoint has a column for `max_tokens`.
    """

    system: Annotated[Any, Option(_TEXT, Flag(str, "The system prompt.", "TEXT"), per_row=True)]
    max_tokens: Annotated[Any, Option(
        _COUNT, Flag(int, "Cut answers at this length, and keep them.", "N"), in_key=False, per_row=True, is_sent=True)]
    seed: Annotated[Any, Option(
        (_number(-(2**63), 2**63 - 1, Integral), "a 64-bit whole number"), Flag(int, "Makes sampling repeat.", "N"),
        per_row=True, is_sent=True)]
    adapter: Annotated[Any, Option(_TEXT, Flag(str, "A LoRA adapter that the server has.", "NAME"), per_row=True)]
    examples: Annotated[Sequence[tuple[Any, Any]] | None, Option(
        (_pairs, "a list of (input, answer) pairs"), Flag(str, "A .json file of [input, answer] pairs.", "FILE"))]
    schema: Annotated[Any, Option(
        _CHECKED_LATER, Flag(str, "The answer's type: DDL, JSON Schema, or a .json file.", "SCHEMA"), in_key=False)]
    choices: Annotated[Sequence[str] | None, Option(
        LABELS, Flag(list, "Labels with commas between them, or a .txt or .json file of them.", "A,B"))]
    images: Annotated[Any, Option(_CHECKED_LATER, Flag(list, "Columns of images or their URLs.", "A,B"), in_key=False)]
    allowed_media_domains: Annotated[Sequence[str] | None, Option(
        (_texts, "a list of host names"), Flag(list, "A host to fetch media from. Repeatable.", "HOST"), in_key=False)]
    chat: Annotated[bool | None, Option(_BOOL, Flag(bool, "Use the chat template. Default: if the model has one."))]
    thinking: Annotated[bool | None, Option(_BOOL, Flag(bool, "Let the model think. Default: only if it must."))]
    reasoning_effort: Annotated[str | None, Option(
        (_is_text, "a string such as 'low', 'medium' or 'high'"), Flag(str, "How long to think.", "LEVEL"),
        is_sent=True)]
    temperature: Annotated[Any, Option(
        (_number(0, 1e9), "0 or more"), Flag(float, "Default: 0.", "T"), in_key=False, per_row=True, is_sent=True)]
    n: Annotated[int | None, Option(
        (_number(1, limits.SAMPLES, Integral), f"a whole number from 1 to {limits.SAMPLES:,}"),
        Flag(int, "Give an array of this many answers. It needs a temperature.", "N"), in_key=False)]
    tools: Annotated[Sequence[Mapping[str, Any]] | None, Option(
        (_are_tools, "a list of tools as OpenAI's API takes them, each with a name of its own"),
        Flag(str, "A .json file of tools that the model may call.", "FILE"))]
    tool_choice: Annotated[str | Mapping[str, Any] | None, Option(
        (lambda value: _is_text(value) or _is_json_object(value), "'auto', 'required', 'none' or a tool's name"),
        Flag(str, "auto, required, none, or the name of the tool to call.", "NAME"))]
    logprobs: Annotated[bool, Option(
        _BOOL, Flag(bool, "Put each token and its log-probability in --details."), default=False)]
    top_p: Annotated[float | None, Option((_number(1e-12, 1), "above 0 and at most 1"), _AS_IN_VLLM, is_sent=True)]
    top_k: Annotated[int | None, Option(
        (_number(-1, 2**31, Integral), "a whole number; -1 for no limit"), Flag(int, "As in vLLM.", "N"), is_sent=True)]
    stop: Annotated[str | Sequence[str] | None, Option(
        (lambda value: _texts([value] if _is_text(value) else value), "a non-empty string, or a list"),
        Flag(list, "A text that ends the answer. Repeatable.", "TEXT"), is_sent=True)]
    presence_penalty: Annotated[float | None, Option(_PENALTY, _AS_IN_VLLM, is_sent=True)]
    frequency_penalty: Annotated[float | None, Option(_PENALTY, _AS_IN_VLLM, is_sent=True)]
    repetition_penalty: Annotated[float | None, Option((_number(1e-12, 1e9), "above 0"), _AS_IN_VLLM, is_sent=True)]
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
        ("top_logprobs prompt_logprobs", "For that, send whole requests with llm.batch()."),
        ("response_format guided_json json_schema", "Pass schema= a DDL string, a Pydantic model or a JSON Schema."),
        ("guided_choice labels", "Pass choices=, or use llm.classify()."),
        ("regex guided_regex", "Pass schema={'type': 'string', 'pattern': '^...$'}."),
        ("output", "It adds no column that you could name."),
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
_NOT_IN_EXTRA_BODY = (
    "model",
    "messages",
    "prompt",
    "input",
    "stream",
    "max_completion_tokens",
    "top_logprobs",
    "prompt_logprobs",
)
OF_FREE_ANSWERS = ("n", "tools", "tool_choice", "logprobs")
"""Only `udf` and `generate` take these."""


def names_of(options: type, but: Collection[str] = ()) -> tuple[str, ...]:
    return tuple(name for name in options.__annotations__ if name not in but)


def checked(options: Mapping[str, Any], allowed: Collection[str], verb: str) -> Options:
    """Checks a verb's options, and returns those that are set.

    vLLM ignores a field that it does not know, so a misspelling has to be caught here.
    """
    for name, value in options.items():
        if name in OPTIONS and name not in allowed and value is not None:
            raise ConfigError(f"{verb} does not take {name}=. Leave it out, or use a verb that does.")
        if name not in OPTIONS:
            raise ConfigError(f"{verb} has no option {name!r}.{_hint(name, allowed, verb)}")
    given = {name: value for name, value in options.items() if value is not None and value is not OPTIONS[name].default}
    check_fixed_size(given)
    problems = [
        f"{name} must be {OPTIONS[name].rule[1]}, not {shown(value)}."
        for name, value in given.items()
        if not (OPTIONS[name].rule[0](value) or (OPTIONS[name].per_row and is_column(value)))
    ]
    if problems:
        raise ConfigError(" ".join(problems))
    for name in given.get("extra_body", ()):
        is_sent = name in OPTIONS and (OPTIONS[name].is_sent or OPTIONS[name].per_row or name in ("n", "logprobs"))
        if is_sent and name != "reasoning_effort":
            raise ConfigError(f"extra_body cannot set {name!r}. Pass it as an option: {name}=...")
        if name in _NOT_IN_EXTRA_BODY:
            raise ConfigError(
                f"extra_body cannot set {name!r}: no column would hold what it changes.{_INSTEAD.get(name, '')}"
            )
    return cast(
        Options,
        {
            name: value if name == "schema" else _plain(value)
            for name, value in given.items()
            if not _is_empty(value) or name == "schema"
        },
    )


def check_fixed_size(arguments: Mapping[str, Any]) -> None:
    """Raises ConfigError if the text that every request would hold is more than one request may."""
    sizes = {name: _characters(value) for name, value in arguments.items() if name != "schema"}  # it has its own limit
    if sum(sizes.values()) > limits.ROW_CHARACTERS:
        largest = max(sizes, key=sizes.__getitem__)
        raise ConfigError(
            f"{largest} has {sizes[largest]:,} characters, and all the text in one request may have "
            f"{limits.ROW_CHARACTERS:,}. Shorten it."
        )


def _characters(value: Any) -> int:
    size, waiting = 0, [value]
    for one in waiting:
        if isinstance(one, str):
            size += len(one)
        elif isinstance(one, Mapping | list | tuple):
            size += len(one)  # so that a value which holds itself ends the loop too
            if size <= limits.ROW_CHARACTERS:
                waiting += [*one, *one.values()] if isinstance(one, Mapping) else one
    return size


def _hint(name: str, known: Collection[str], verb: str) -> str:
    if verb.endswith("udf") and name in ("checkpoint", "checkpoint_interval", "max_requests", "output"):
        return " A UDF is lazy. Pass it to llm.generate() or llm.with_columns()."
    if "extra_body" not in known:
        return did_you_mean(name, known) or " Put it in the requests' bodies."
    if name in _FIELDS_OF_VLLM:
        return f" To send the server that field, use extra_body={{{name!r}: ...}}."
    return _INSTEAD.get(name) or did_you_mean(name, known) or f" The options: {', '.join(sorted(known))}."


def request_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if OPTIONS[name].is_sent}


def _is_empty(value: Any) -> bool:
    return isinstance(value, tuple | list | dict) and not value


def _plain(value: Any) -> Any:
    """Converts NumPy's numbers and other mappings into the types that JSON encoders take."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return json.loads(json.dumps(dict(value))) if isinstance(value, Mapping) else value


def shown(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, Mapping) else repr(value)[:80]
