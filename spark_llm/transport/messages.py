"""What travels between a task and a server."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol
from urllib.parse import urlencode, urlsplit

import msgspec

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
SCORE = "/v1/score"
RERANK = "/v1/rerank"
RESPONSES = "/v1/responses"
MODERATIONS = "/v1/moderations"
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"
SIMULATED = "simulated"
"""The variant of the simulated engine, whose answers must never pass for a model's. It says so in a header."""
VARIANT_HEADER = "X-Spark-LLM-Variant"
OF_FILES = "files:"
"""How the version of an adapter begins that has no commit."""


class Failure(Enum):
    """How an attempt can end without an HTTP status that tells the truth."""

    NOT_SENT = "not sent"
    OUT_OF_FILES = "out of files"
    TIMED_OUT = "timed out"
    DISCONNECTED = "disconnected"
    NO_ANSWER = "no answer"
    UNREADABLE = "unreadable"
    """The model has answered, in a form that another attempt would not change."""
    CRASHED = "crashed"
    POISON_ROW = "poison row"


class Sender(NamedTuple):
    """The task that a request comes from."""

    call: str = ""
    """The verb's call, to which its counts belong."""
    stage: int | None = None
    identity: str = ""
    """Of the model that it takes the server to run."""
    wants_no_help: bool = False
    """Whether its requests must wait for the executor's own server, since it is measuring that one's speed."""


class Request(msgspec.Struct, array_like=True, gc=False):
    path: str
    body: bytes
    timeout: float = 600.0
    reusable: bool = False
    may_share: bool = False
    """Whether it may go in one request with others. Its last message is then a user's, and plain text."""
    sender: Sender = Sender()
    rows: int = 1
    """The sequences that it gives the engine."""


class Reply(NamedTuple):
    status: int | Failure
    body: bytes
    reused: bool = False

    @property
    def is_client_error(self) -> bool:
        return isinstance(self.status, int) and 400 <= self.status < 500

    @property
    def reason(self) -> str:
        """The server's explanation, in any of the shapes that vLLM's versions give it."""
        try:
            found = msgspec.json.decode(self.body)
        except (ValueError, RecursionError):
            found = self.body.decode(errors="replace").strip()
        found = found[0] if isinstance(found, list) and len(found) == 1 else found  # as Gemini's errors come
        while isinstance(found, dict):
            found = found.get("error") or found.get("message") or found.get("detail")
        return str(found or f"HTTP {self.status} without a message")[:600]


@dataclass(frozen=True)
class Address:
    url: str
    socket: str | None = None
    api_key: str | None = field(default=None, repr=False)
    has_v1: bool = True
    """Whether the routes of OpenAI's API lie under /v1 there."""
    api_version: str | None = None
    """Azure's."""

    def url_for(self, route: str) -> str:
        query = f"?{urlencode({'api-version': self.api_version})}" if self.api_version else ""
        return self.url + (route if self.has_v1 else route.removeprefix("/v1")) + query

    def key(self) -> str | None:
        return self.api_key

    @property
    def headers(self) -> dict[str, str]:
        return self.headers_with(self.key())

    def headers_with(self, key: str | None) -> dict[str, str]:
        given = {"Authorization": f"Bearer {key}"} if key else {}
        if key and self.api_version and not key.startswith("eyJ"):  # not a token of Entra's
            given = {"api-key": key}
        return {"Content-Type": "application/json", **given}

    def without_key(self, body: bytes) -> bytes:
        return without_key(body, self.api_key) if self.api_key else body

    @property
    def is_local(self) -> bool:
        if self.socket:
            return True
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def without_key(body: bytes, key: str) -> bytes:
    """Hides a key in a reply.

    A server may quote the request's headers in an error, as they are or escaped for JSON or a URL.
    """
    spelt = "".join(
        character if character.isalnum() else rf"(?:\\*{re.escape(character)}|(?i:(?:%|\\+u00){ord(character):02x}))"
        for character in key
    )
    # A short key can be part of an ordinary word.
    pattern = spelt if len(key) >= 8 else rf"(?<!\w){spelt}(?!\w)"
    return re.sub(pattern.encode(), b"[hidden]", body)


@dataclass(frozen=True)
class ServerInfo:
    model: str
    version: str | None = None
    """None where the server is not vLLM."""
    max_model_len: int | None = None
    route: str | None = None
    """The first inference route that answered, which tells what kind of model this is."""
    window: int = 1
    """The requests in flight that keep the server full."""
    weights: str | None = None
    """The repository or folder behind the served name."""
    identity: str = ""
    """A hash of the files and options that a server of ours loaded, without its adapters."""
    variant: str = ""
    """What also decides its answers, but is not in a checkpoint's keys: a hash of pooling modules, or SIMULATED."""
    commit: str | None = None
    """Of the model's repository, or a hash of its folder."""
    adapters: tuple[tuple[str, str], ...] = ()
    """The name of each, and its path on someone else's server or its version on ours."""
    sample_prompt: str = ""
    """A short chat as the server renders it, where it will say."""
    owner: str | None = None
    """What its list of models says, such as vllm or sglang. None if the model is not on the list."""
    refused_fields: tuple[str, ...] = ()
    """Of those that we send without being asked to."""
    markers: tuple[str, ...] = ()
    """The model's special tokens and its chat template's markup, other than those that all models are guarded from."""
    listed: tuple[str, ...] = ()
    """The names on its list of models."""
    gives_logits: bool = False
    """Whether it is known to give logits in place of log-probabilities."""
    identity_problem: str = ""
    """Why `identity` stands only for the model's name, where it should stand for its files."""
    cache_tokens: int | None = None
    """The size of its KV cache, where a server of ours says."""
    identities_with_adapters: tuple[str, ...] = ()
    """With all of its adapters, and then with ever fewer. A checkpoint of release 0.1.0 knows the model by one."""

    @property
    def is_simulated(self) -> bool:
        return self.variant == SIMULATED

    @property
    def loaded(self) -> str:
        """A name that is equal for two servers that give the same answers."""
        return next(iter(self.identities_with_adapters), self.identity) + self.variant


class Transport(Protocol):
    """Sends a request until the reply is final. A failure of the server is raised, never returned."""

    info: ServerInfo
    room_elsewhere: int
    """The requests that other servers would take now, beside those that fill this one."""

    async def send(self, request: Request) -> Reply: ...

    def report(self, counts: dict[str, int], examples: dict[str, str]) -> None:
        """Passes a task's counts, and one message for each kind of error, on towards the driver."""

    def end_of_input(self) -> None:
        """Says that from now on this task does not starve a server that has free places."""
