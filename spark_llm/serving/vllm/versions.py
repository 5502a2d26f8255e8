"""Everything that differs between vLLM's versions, in one place.

The boundaries are the releases whose source was read: 0.5.0, 0.8.5, 0.10.1, 0.10.2, 0.12.0, 0.15.1, 0.19.0,
0.20.0, 0.28.0, 0.32.0, 0.35.0 and 0.36.0. Between two of them a feature counts as absent, which is safe on both sides.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from packaging.version import InvalidVersion, Version

from spark_llm.schema import grammar

NEWEST = "0.36.0"
PROBE_KEY = "q7"
# The command reads its own version by the name vllm, only to print it. The rest of vLLM must see the true name.
_SERVE_UNDER_ANY_NAME = (
    "from types import SimpleNamespace as Names; from vllm.entrypoints.cli import main as command; "
    "command.importlib = Names(metadata=Names(version=str)); command.main()"
)

_SINCE = {
    "negated_flags": "0.10.1",
    "uds": "0.10.1",
    "runner_flag": "0.10.1",
    "prompts_unlogged": "0.10.1",
    "reasoning_parser": "0.8.5",
    "reasoning_without_enable_flag": "0.10.1",
    "gpt_oss": "0.10.1",
    "ampere_picks_triton": "0.12.0",
    "task_flag": "0.8.5",
    "negated_caching_flags": "0.8.5",
    "whitespace_flag": "0.10.1",
    "structured_outputs": "0.12.0",
    "json_schema_in_chat": "0.8.5",
    "json_schema_in_completions": "0.12.0",
    "chat_template_kwargs": "0.8.5",
    "tokenize": "0.8.5",
    "base64_embeddings": "0.8.5",
    "logprob_token_ids": "0.28.0",
    "return_token_ids": "0.10.2",
    "api_server_count": "0.32.0",
    "large_cards_take_more": "0.8.5",
    "falls_back_to_float16": "0.10.1",
    "unbound_cpu_threads": "0.12.0",
    "cpu_grammars_in_bfloat16": "0.19.0",
    "cpu_blocks_of_32": "0.32.0",
    "automatic_context": "0.20.0",
    "several_nodes": "0.12.0",
    "token_ids_beside_speculation": "0.35.0",
    "fixed_port_with_data_parallel": "0.19.0",
    "all_schema_keywords": "0.28.0",
    "fits_max_tokens_to_context": "0.32.0",
    "bounded_whitespace": "0.32.0",
    "fixed_port_in_groups": "0.32.0",
    "no_iteration_timeout": "0.32.0",
    "takes_92_percent": "0.32.0",
    "takes_the_whole_card": "0.35.0",
}

# Options of `vllm serve` that are gone, and what to use in their place.
REPLACED_OPTIONS = {
    "task": "use runner ('generate' or 'pooling'), or leave it out",
    "disable_log_requests": "leave it out: prompts are not logged",
    "enable_reasoning": "leave it out: reasoning_parser is enough",
    "guided_decoding_backend": "use structured_outputs_config={'backend': ...}",
    "rope_scaling": "use hf_overrides",
    "swap_space": "leave it out",
}


@lru_cache(maxsize=256)
def has(version: str | None, feature: str) -> bool:
    """Returns whether a version of vLLM has a feature.

    Vendor suffixes are ignored. An unknown or development version counts as the newest.
    """
    try:
        release = Version((version or NEWEST).split("+")[0]).release
    except InvalidVersion:
        return True
    return release < (0, 2) or (*release, 0) >= Version(_SINCE[feature]).release


def has_serve_command(modules: list[str], distribution: str) -> bool:
    """Returns whether `vllm serve` works. The `vllm` command looks itself up by name, so it fails in renamed builds."""
    return "entrypoints.cli.main" in modules and distribution == "vllm"


def serve_arguments(distribution: str, model: str) -> list[str]:
    """Returns what follows `python` for `vllm serve` itself, which alone runs a group."""
    if distribution == "vllm":
        return ["-m", "vllm.entrypoints.cli.main", "serve", model]
    return ["-c", _SERVE_UNDER_ANY_NAME, "serve", model]


def launch_arguments(modules: list[str], distribution: str, model: str) -> list[str]:
    """Returns what follows `python`."""
    if has_serve_command(modules, distribution):
        return serve_arguments(distribution, model)
    launcher = "entrypoints.launchers.api_server.entry"
    module = launcher if launcher in modules else "entrypoints.openai.api_server"
    return ["-m", f"vllm.{module}", "--model", model]


def can_negate(version: str | None, option: str) -> bool:
    """Returns whether `--no-option` exists. Where it does not, the option is off unless given."""
    if option in ("enable_prefix_caching", "enable_chunked_prefill"):
        return has(version, "negated_caching_flags")
    return has(version, "negated_flags") and option not in ("disable_log_stats", "disable_log_requests")


def own_spelling(name: str, value: Any, options: Collection[str]) -> tuple[str, Any]:
    """Returns an option and its value as this version spells them.

    From 0.35 on, `enable_x` and `disable_x` are each other's opposites, and vLLM's files declare only one.
    """
    verb, _, rest = name.partition("_")
    opposite = {"enable": "disable_", "disable": "enable_"}.get(verb, "-") + rest
    is_alias = name not in options and opposite in options and isinstance(value, bool)
    return (opposite, not value) if is_alias else (name, value)


def quiet_arguments(version: str | None) -> dict[str, Any]:
    """Keeps prompts out of the log."""
    return {} if has(version, "prompts_unlogged") else {"disable_log_requests": True}


def json_spacing_arguments(version: str | None) -> dict[str, Any]:
    """Returns options without which a model under a schema can write white space until `max_tokens`.

    They fix it at one space. Newer versions take them to forbid that space too, and a small model then writes null in
    place of a string.
    """
    if has(version, "bounded_whitespace"):
        return {}
    if has(version, "structured_outputs"):
        return {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}
    if has(version, "whitespace_flag"):
        return {"guided_decoding_backend": "xgrammar", "guided_decoding_disable_any_whitespace": True}
    return {}


def schema_fields(version: str | None, schema: dict[str, Any], chat: bool) -> dict[str, Any]:
    """Returns the fields of a request that ask for a schema.

    The wrong field is accepted and ignored, so each version gets the one that it reads.
    """
    if not has(version, "all_schema_keywords"):
        schema = grammar.for_old_versions(schema)
    if has(version, "json_schema_in_chat" if chat else "json_schema_in_completions"):
        named = {"name": "answer", "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": named}}
    return {"guided_json": schema, "guided_whitespace_pattern": " ?"}


def bounded_schema_fields(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that ask for JSON with at most one blank or line break in a row.

    Only the back end xgrammar, which is the usual, takes it.
    """
    bounded = {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1}
    return {"response_format": {"type": "structural_tag", "format": bounded}}


def constraint_probe(version: str | None) -> dict[str, Any]:
    """Returns the fields of a completion request whose answer holds `PROBE_KEY` if the server enforces constraints.

    With a reasoning parser, vLLM starts a constraint only where the reasoning ends, which a raw prompt may never show.
    """
    schema = {"type": "object", "properties": {PROBE_KEY: {"type": "integer", "enum": [7]}}, "required": [PROBE_KEY]}
    return {"max_tokens": 12, "temperature": 0, **schema_fields(version, schema, chat=False)}


def choice_fields(version: str | None, labels: list[str], chat: bool) -> dict[str, Any]:
    if version is None:  # OpenAI's API has only schemas, only of objects, and only for chats
        label = {"label": {"type": "string", "enum": labels}}
        schema = {"type": "object", "properties": label, "required": ["label"], "additionalProperties": False}
        named = {"name": "answer", "schema": schema, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": named}} if chat else {}
    if has(version, "structured_outputs"):
        return {"structured_outputs": {"choice": labels}}
    return {"guided_choice": labels}
