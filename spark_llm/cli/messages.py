"""The library's messages name Python's arguments. On the command line they name its flags."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from spark_llm.log import logger

_WORD = r"(?<![^\s(])"
_SPELLINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"skip_checks=\['(\w+)'\]": r"--skip-check \1",
    r"env=\{'HF_TOKEN': \.\.\.\}": "the environment variable HF_TOKEN",
    r"env=\{'(\w+)': '?([\w.]+)'?\}": r"--conf spark.executorEnv.\1=\2",
    r"env=(?![\w{])": "--conf spark.executorEnv.NAME=VALUE",
    r"python=( or SPARK_LLM_VLLM_PYTHON)?(?![\w/])": "SPARK_LLM_VLLM_PYTHON",
    r"api_key=?(?=\.)": "SPARK_LLM_API_KEY",
    r"null_as=''": "--null-as ''",
    r"(on_error|max_error_rate)='?(null|raise|1)\b'?": lambda found: f"{_flag(found[1])} {found[2]}",
    r"engine_args(?=[\s.,])": "--engine-arg",
    r"output=(?=[\s.,)])": "--column",
    r"Endpoint\(\.\.\., weights=('[^']*')\)": r"--weights \1",
    r"weights=(?=')": "--weights ",
    r"verb='(\w+)'": r"--verb \1",
    r"max_requests=(?=\d)": "--max-requests ",
    r"^(\w+_\w+|labels|rows|servers|verb|agreement|recall|precision|confidence)(?= must be)": lambda found: _flag(
        found[1]
    ),
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(message: str, flags: Collection[str]) -> str:
    """Replaces the names of arguments in a message by their flags.

    What is quoted from a server's log stays as it is.
    """
    lines = message.split("\n")
    spellings = {**_SPELLINGS, **{rf"{name}=(True|(?=[\s.,)]))": _flag(name) for name in flags}}
    for pattern, flag in spellings.items():
        lines = [
            line if line.startswith(("  ", "Evidence:")) else re.sub(_WORD + pattern, flag, line) for line in lines
        ]
    return "\n".join(lines)


@contextmanager
def logging_with_flags(flags: Collection[str]) -> Iterator[None]:
    def respell(record: logging.LogRecord) -> bool:
        record.msg, record.args = with_flags(record.getMessage(), flags), ()
        return True

    logger.addFilter(respell)
    try:
        yield
    finally:
        logger.removeFilter(respell)
