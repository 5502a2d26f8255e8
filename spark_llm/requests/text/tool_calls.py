"""The options `tools` and `tool_choice` in a request, and the calls in its reply."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from spark_llm.errors import ConfigError, RowError, did_you_mean
from spark_llm.requests.options import Options
from spark_llm.schema.structured import Shape
from spark_llm.schema.validation import SchemaValidator, is_self_contained, refuse_constant

_CALL = Shape("struct", {"name": Shape("string"), "arguments": Shape("string")})
RESULT = Shape("struct", {"text": Shape("string"), "tool_calls": Shape("array", item=_CALL)})
NEEDS_A_PARSER = (
    "For tools, start the server with engine_args={'enable_auto_tool_choice': True, 'tool_call_parser': 'hermes'}, or "
    "with the parser that vLLM lists for your model."
)


def _functions(options: Options) -> list[Mapping[str, Any]]:
    """Returns the functions of the option `tools`. A tool may come with or without its envelope."""
    given = options.get("tools") or ()
    return [tool.get("function") or {key: value for key, value in tool.items() if key != "type"} for tool in given]


def request_fields(options: Options) -> dict[str, Any]:
    """Raises ConfigError for a choice that is not among the tools."""
    functions, choice = _functions(options), options.get("tool_choice") or "auto"
    if not functions:
        raise ConfigError("tool_choice needs tools=.")
    if choice not in ("auto", "required", "none"):
        name = choice if isinstance(choice, str) else choice.get("function", choice).get("name")
        if name not in (names := [function["name"] for function in functions]):
            raise ConfigError(
                f"tool_choice names {name!r}, which is not one of the tools.{did_you_mean(str(name), names)}"
            )
        choice = {"type": "function", "function": {"name": name}}
    return {"tools": [{"type": "function", "function": function} for function in functions], "tool_choice": choice}


def calls_in(given: Sequence[Any]) -> list[dict[str, str]]:
    """Returns a reply's calls, each with its `name`, and its `arguments` as text."""
    calls = []
    for call in given:
        function = call.get("function") if isinstance(call, dict) else None
        name, arguments = map((function if isinstance(function, dict) else {}).get, ("name", "arguments"))
        if arguments is None or arguments == "":
            arguments = "{}"
        calls.append(
            {"name": str(name), "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        )
    return calls


class CallChecker:
    """A server need not hold the model to `tool_choice`, nor to a tool's parameters."""

    def __init__(self, options: Options) -> None:
        self._choice = request_fields(options)["tool_choice"] if "tools" in options else "auto"
        self._parameters = {
            function["name"]: SchemaValidator(_rules(function.get("parameters"))) for function in _functions(options)
        }

    def check(self, calls: Sequence[Mapping[str, str]]) -> None:
        """Raises RowError for calls that were not asked for, or that no program could make."""
        named = None if isinstance(self._choice, str) else self._choice["function"]["name"]
        if not calls and (named or self._choice == "required"):
            raise RowError("invalid_output", "The model called no tool, though tool_choice demands a call.")
        for call in calls:
            if call["name"] not in self._parameters:
                raise RowError("invalid_output", "The model called a tool that it was not given.")
            if self._choice == "none" or named not in (None, call["name"]):
                raise RowError("invalid_output", f"The model called {call['name']}, which tool_choice rules out.")
            try:
                arguments = json.loads(call["arguments"], parse_constant=refuse_constant)
            except (ValueError, RecursionError):
                raise RowError("invalid_output", "The arguments of a tool call are not JSON.") from None
            if not isinstance(arguments, dict):
                raise RowError("invalid_output", "The arguments of a tool call are not a JSON object.")
            if problem := self._parameters[call["name"]].problem_of(arguments):
                raise RowError("invalid_output", f"The call of {call['name']} breaks its parameters {problem}.")


def _rules(parameters: Any) -> Mapping[str, Any]:
    """Returns the schema against which a call's arguments are checked.

    Servers take parameters that are not quite JSON Schema. Of those, only the required names are checked.
    """
    if not isinstance(parameters, dict):
        return {}
    if is_self_contained(parameters):
        return parameters
    required = parameters.get("required")
    return {"required": [name for name in required if isinstance(name, str)]} if isinstance(required, list) else {}
