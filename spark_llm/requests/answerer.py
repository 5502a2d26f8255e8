"""What every kind of answerer shares: sending a request, and telling the row's failure from the job's."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from spark_llm import limits
from spark_llm.errors import InferenceError, RowError, out_of_credit
from spark_llm.requests.answer import Answer
from spark_llm.requests.options import Options
from spark_llm.serving.vllm import versions
from spark_llm.serving.vllm.markers import Markers
from spark_llm.transport import replies
from spark_llm.transport.messages import TOKENIZE, Failure, Reply, Request, Transport

Form = TypeVar("Form")

_encode = msgspec.json.Encoder(decimal_format="number").encode

TOO_MUCH_TEXT = f"The row's prompt has over {limits.ROW_CHARACTERS:,} characters. Split it into several rows."
_WHAT_HAPPENED = {
    "timeout": "The request timed out",
    "server_error": "The server kept failing on this row",
    "too_long": "The prompt is too long for the model's context",
    "bad_input": "The server refused the row",
}


class Refused(RowError):
    """The server's final word on a request. Whose fault it is, `Answerer.blame` decides."""

    def __init__(self, reply: Reply) -> None:
        self.status, self.reason = reply.status, reply.reason
        if reply.status in (Failure.TIMED_OUT, 408, 504):
            kind = "timeout"
        elif not reply.is_client_error or reply.status in (402, 403) or replies.is_lost_route(reply.status, reply.body):
            kind = "server_error"
        else:
            kind = "too_long" if reply.status == 413 or replies.says_too_long(reply.body, self.reason) else "bad_input"
        if isinstance(reply.status, int):
            message = f"{_WHAT_HAPPENED[kind]} (HTTP {reply.status}). The server said: {self.reason}"
        elif reply.status in (Failure.NO_ANSWER, Failure.UNREADABLE):
            message = f"The replies for this row held no answer. The server said: {self.reason}"
        else:
            message = self.reason  # no server spoke
        # Only these statuses speak of the request itself. An adapter that is unknown today may be loaded tomorrow.
        super().__init__(kind, message, is_passing=reply.status not in (400, 413, 415, 422, Failure.POISON_ROW))


class Answerer:
    """Turns rows into answers. A subclass builds the requests of one kind of task."""

    def __init__(self, options: Options, transport: Transport) -> None:
        self.options = options
        self.info = transport.info
        self.width = self.info.window
        """The calls of `answer` that fill the server."""
        self.can_tokenize = self.info.version is not None and versions.has(self.info.version, "tokenize")
        self.markers = Markers(self.info.markers)
        self._transport = transport
        self._check: asyncio.Task[None] | None = None
        self._checked_at = 0.0

    async def answer(self, rows: Sequence[list[Any]]) -> list[Answer]:
        raise NotImplementedError

    async def cost(self, values: list[Any]) -> tuple[int, bool] | None:
        """Returns the prompt tokens that a row would be charged, and whether it is too long. None for a null row."""
        raise NotImplementedError

    async def shown(self, values: list[Any]) -> str | None:
        """Returns the row's prompt as the model gets it, where the server can say. Else None."""
        return None

    async def shared_tokens(self) -> int:
        """Returns how many tokens at the start of a prompt are the same for all rows."""
        return 0

    async def count_tokens(self, prompt: dict[str, Any]) -> int:
        """Counts the tokens of a request's prompt fields, or guesses them where the server cannot count."""
        if not self.can_tokenize:
            return len(str(prompt.get("messages", prompt.get("prompt"))).encode(errors="replace")) * 2 // 7
        return (await self.post(TOKENIZE, {"model": self.info.model, **prompt}, replies.Tokenized))[0].count

    async def trivial(self) -> None:
        """Sends a harmless row with the job's options."""
        raise NotImplementedError

    def advice(self, refusal: Refused) -> str:
        return "Change the option that the server names."

    async def post(
        self,
        path: str,
        body: dict[str, Any],
        form: type[Form],
        *,
        reusable: bool = True,
        may_share: bool = False,
        rows: int = 1,
    ) -> tuple[Form, bool]:
        """Returns the reply, and whether it was reused. Raises Refused for any status but 200."""
        try:
            encoded = _encode(body)
        except (TypeError, ValueError, OverflowError) as error:
            raise RowError("bad_input", f"The row cannot be sent as JSON ({type(error).__name__}).") from None
        tokens = body.get("max_tokens") or body.get("max_completion_tokens")
        # Half a second a token leaves room for a slow server; a hung one is noticed long before.
        timeout = self.options.get("timeout") or 600 + 0.5 * (
            tokens if isinstance(tokens, int) and tokens > 0 else 1024
        )
        reply = await self._transport.send(
            Request(path, encoded, timeout, reusable and self.options.get("cache", True), may_share, rows=rows)
        )
        if reply.status != 200:
            raise Refused(reply)
        return replies.decode(reply.body, form), reply.reused

    async def blame(self, error: RowError) -> RowError:
        """Raises InferenceError if the job is at fault. Else returns the error, which is then the row's."""
        if isinstance(error, Refused):
            # A key, a model or a balance can run out in mid-job, so an old success proves little.
            lasts = 10 if error.status not in (401, 402, 403, 404) else 0.5
            stale = error.kind != "too_long" and time.monotonic() - self._checked_at > lasts
            if self._check is None or (stale and self._check.done() and not self._check.exception()):
                self._check = asyncio.create_task(self._check_job())
                self._check.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._check)
            if error.status == 401:
                raise InferenceError("The server refused the key (HTTP 401). Pass the right api_key.")
        return error

    async def _check_job(self) -> None:
        try:
            await self.trivial()
        except Refused as refusal:
            if refusal.status == 402:
                raise InferenceError(out_of_credit(refusal.reason)) from None
            what = (
                "crashes the server"
                if refusal.status == Failure.POISON_ROW
                else f"gets HTTP {refusal.status}"
                if isinstance(refusal.status, int)
                else "fails"
            )
            advice = "Pass the right api_key." if refusal.status in (401, 403) else self.advice(refusal)
            raise InferenceError(
                f"No row can succeed: {refusal.reason.rstrip('.')}.\n"
                f"Even a trivial prompt with these options {what} on {self.info.model}. {advice}"
            ) from None
        except RowError:
            pass  # the server took the request; what it made of a trivial prompt does not matter
        self._checked_at = time.monotonic()


def check_size(characters: int) -> None:
    if characters > limits.ROW_CHARACTERS:
        raise too_much_text()


def too_much_text() -> RowError:
    return RowError("too_long", TOO_MUCH_TEXT)


def incomplete(what: str) -> Refused:
    return Refused(Reply(Failure.NO_ANSWER, f"The server's reply lacks {what}.".encode()))
