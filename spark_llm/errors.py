"""The exception tree, and how an error finds its way back through Spark."""

from __future__ import annotations

import difflib
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class SparkLLMError(Exception):
    """The base of every error that spark_llm raises."""


class ConfigError(SparkLLMError):
    """A setting, option or input is wrong."""


class OverMaxRequests(ConfigError):
    """A step of a call would pass `max_requests`. None of its requests has been sent."""


class ServerStartError(SparkLLMError):
    """A server did not become ready."""


class ServerLostError(SparkLLMError):
    """A server is gone and will not come back."""


class InferenceError(SparkLLMError):
    """The job's requests cannot succeed, or more rows failed than it allows."""

    result: DataFrame | None = None
    """What the call would have returned, where it ran to its end."""
    failed: DataFrame | None = None
    """The rows that failed, each with its `error`."""


ROW_ERROR_KINDS = ("too_long", "bad_input", "cut_off", "invalid_output", "timeout", "server_error")


class RowError(Exception):
    """One row's failure. It becomes the `error` field of `details` and never reaches the user as raised."""

    def __init__(self, kind: str, message: str, *, is_passing: bool = False) -> None:
        """Describes one row's failure.

        What a server or a validator said goes last in `message`, after "The server said: " or the like.
        """
        super().__init__(message)
        self.kind = kind
        self.is_passing = is_passing
        """Whether the same row may succeed later, so that a checkpoint must try it again."""


def call_ended() -> SparkLLMError:
    """Returns the error for the tasks of a call that the driver is ending. Another error is the cause."""
    return SparkLLMError("The call has been ended.")


def without_quotation(message: str) -> str:
    """Shortens a row's error for a log or an exception.

    Other people's words may quote the row, so they stay in `details`.
    """
    return re.split(r" ?The (?:server|validator) said: ", message, maxsplit=1)[0]


ERRORS_BY_NAME: dict[str, type[SparkLLMError]] = {error.__name__: error for error in SparkLLMError.__subclasses__()}
ERRORS_BY_NAME["SparkLLMError"] = SparkLLMError

_FOOTER = "\n(raised in a Spark task on "
_WRAPPED = re.compile(rf"spark_llm\.errors\.({'|'.join(ERRORS_BY_NAME)}): (.*?){re.escape(_FOOTER)}", re.S)


@contextmanager
def leaving_task() -> Iterator[None]:
    """Marks where our message ends, since Spark hands the driver only the text of a traceback."""
    try:
        yield
    except SparkLLMError as error:
        if _FOOTER in str(error):
            raise
        raise type(error)(f"{error}{_FOOTER}{socket.gethostname()})") from None


def as_raised_in_task(error: SparkLLMError) -> str:
    """Returns the text by which `unwrap` knows an error of ours, for one that a Spark expression raises."""
    return f"spark_llm.errors.{type(error).__name__}: {error}{_FOOTER}an executor)"


def without_footer(message: str) -> str:
    return message.partition(_FOOTER)[0]


def unwrap(error: BaseException | None) -> SparkLLMError | None:
    """Returns the error of ours inside one of Spark's, if there is one."""
    if error is None or isinstance(error, SparkLLMError):
        return None
    found = _WRAPPED.search(str(error))
    return ERRORS_BY_NAME[found[1]](found[2]) if found else None


@contextmanager
def unwrapping() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if ours := unwrap(error):
            raise ours from None
        raise


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """Returns Spark's message without the Java stack."""
    text = str(getattr(error, "java_exception", None) or error).strip()
    return text.splitlines()[0].split(" SQLSTATE")[0][:600] if text else type(error).__name__


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigError(f"{name} must be a positive number of seconds, not {value!r}.")


def out_of_credit(reason: str) -> str:
    return (
        f"The account has no credit or quota left (HTTP 402 or insufficient_quota): {reason.rstrip('.')}.\n"
        "Waiting will not help. Add credit or raise the quota, then make the call again."
    )
