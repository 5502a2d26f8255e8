"""Messages from tasks to the driver and to answer stores: one line of JSON each way, signed, never pickled."""

from __future__ import annotations

import hashlib
import hmac
import secrets
import socket
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from spark_llm.stats import Counts, ErrorRate
from spark_llm.transport.messages import ServerInfo

MAX_LINE = 4 << 20
Form = TypeVar("Form")


class Peer(msgspec.Struct, frozen=True):
    """Where a supervisor or an answer store listens for other executors."""

    host: str
    port: int


class Role(msgspec.Struct, frozen=True):
    """An executor's place in a group that one server spans. Rank 0 is the head, which takes the requests."""

    group: int
    rank: int


class ServerStatus(msgspec.Struct):
    instance: str
    """Tells a supervisor from the next one on its executor."""
    executor: str
    host: str
    state: str
    info: ServerInfo
    counts: Counts
    gpus: list[str]
    tasks: int
    log: str
    progress: str = ""
    pid: int | None = None
    url: str | None = None
    socket: str | None = None
    capacity: int | None = None
    api_key: str | None = None
    """Only one that we made up, for a port on loopback that the user asked for."""
    role: Role | None = None
    takes_requests: bool = True
    """False for a group's followers, and for an executor that no group needs."""
    peer: Peer | None = None
    queue: int = 0
    """The requests that wait inside vLLM."""
    bottleneck: str | None = None
    """`input` or `cache`, while that keeps the server from being full."""
    trouble: str = ""
    """The last crash with its evidence, or why the server has failed for good."""
    new_log: bytes = b""
    """With `log_dir`, what no earlier status has carried."""
    requests: int = 0
    """Those that this server has answered or is working on, for any executor."""
    shares_work: bool = False
    backlog_seconds: float = 0.0
    """For how long in all its executor has had more requests than it had room for."""


class Heartbeat(msgspec.Struct, tag=True):
    """Gets Instructions, which the driver holds back until it has news."""

    status: ServerStatus
    round: int | None = None


class LeaseQuery(msgspec.Struct, tag=True):
    """Gets Instructions at once."""


class Instructions(msgspec.Struct):
    stop: bool = False
    round: int | None = None
    """A new number asks for a fresh heartbeat."""
    log_lines: int = 0
    ended_calls: list[str] = []
    """Their tasks are to hand in what they have."""
    accepts_peers: bool = False
    """Until another executor needs its server, a supervisor does not listen on the network."""
    role: Role | None = None
    head: Peer | None = None


class PeerQuery(msgspec.Struct, tag=True):
    """From a supervisor that cannot answer its tasks itself. Gets PeerList."""

    executor: str


class PeerList(msgspec.Struct):
    peers: list[Peer] = []
    why_none: str | None = None
    """Set once it is of no use to wait for one."""


class HelperQuery(msgspec.Struct, tag=True):
    """From a supervisor whose requests wait for its server. Gets HelperList."""

    executor: str


class HelperList(msgspec.Struct):
    peers: list[Peer]
    seconds_valid: float


class QuotaRequest(msgspec.Struct, tag=True):
    """From a task of an Endpoint, with the counts since its last one. Gets a Grant."""

    task: str
    total: int
    holds: int
    is_done: bool = False
    counts: Counts = msgspec.field(default_factory=Counts)
    oldest_answer: float | None = None
    """The age in seconds of the oldest request that has been answered since the last one."""


class Grant(msgspec.Struct):
    requests: int
    interval: float
    ended_calls: list[str] = []
    oldest_answer: float | None = None
    """The same as in QuotaRequest, for the other tasks. They all stand in one queue."""


class EvaluationStart(msgspec.Struct, tag=True):
    """From a task in which a lazy UDF has got its first rows. Gets EvaluationPlan."""

    query: int | None
    stage: int
    function: str
    """Its name in Spark's plan."""
    names: list[str]
    """Those that stand in braces in a text which is no template."""


class EvaluationPlan(msgspec.Struct):
    scope: str
    """Names the query."""
    may_repeat: bool
    """Whether Spark may give a UDF of this query the same rows twice."""
    stores: list[Peer]
    """Those that share the query's answers between them. Empty until they have been chosen."""
    run: int
    """Equal for all tasks that compute the same stage."""
    place: int
    """Equal for a sort's two runs over its input."""
    column: str | None = None
    """One of the names, if the UDF stands beside a column of that name."""
    is_alone: bool = False
    """Whether the stage is known to have no other pandas UDF."""
    may_stop_early: bool = True
    """Whether Spark may end the task before it has read all answers, as under a limit."""


class StoreOffer(msgspec.Struct, tag=True):
    """Offers an executor's answer store for a query. Gets the list of the query's stores, once that is complete."""

    scope: str
    store: Peer


class StorePoll(msgspec.Struct, tag=True):
    """From an answer store, with the queries that it holds. Gets NeededScopes."""

    scopes: list[str]


class NeededScopes(msgspec.Struct):
    scopes: list[str] = []
    is_stopped: bool = False


class TaskEnd(msgspec.Struct, tag=True):
    """From a UDF that has had all of a partition. Gets the ErrorRate of the whole stage if this is its last one."""

    call: str
    query: int | None
    stage: int
    partition: int
    attempt: int
    rate: ErrorRate
    new_rows: int = 0
    repeated_rows: int = 0
    """The rows that no other evaluation of the query had, and those that one had. Both are 0 without a store."""
    use: str = ""


class Recall(msgspec.Struct, tag=True):
    """Asks an answer store for these keys. The first evaluation that names a key owns it. Gets StoreReply."""

    scope: str
    evaluation: str
    keys: list[bytes]
    counts_payers: bool = False


class Record(msgspec.Struct, tag=True):
    """Gives an answer store keys, their answers, and whether each was paid for. Gets StoreReply."""

    scope: str
    entries: list[tuple[bytes, bytes, bool]]


class Recalled(msgspec.Struct, array_like=True):
    answer: bytes | None = None
    """The first that was recorded for the key, before this message."""
    is_repeat: bool = False
    """Whether another evaluation owns the key."""
    is_payer: bool = False
    """Among an evaluation's repeats of a key, this is true as often as its answer was paid for."""


class StoreReply(msgspec.Struct):
    found: list[Recalled] = []
    """For as many of the keys as fit."""


_FromSupervisors = Heartbeat | LeaseQuery | PeerQuery | HelperQuery
_ToTheDriver = _FromSupervisors | QuotaRequest | EvaluationStart | StoreOffer | StorePoll | TaskEnd
Message = _ToTheDriver | Recall | Record


class Envelope(msgspec.Struct):
    recipient: str
    message: Message
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    on_close: bool = False
    """It counts only once the connection has closed, and gets no answer."""


def seal(secret: bytes, message: Any, context: bytes) -> bytes:
    body = msgspec.json.encode(message)
    return _signature(secret, context + body) + body + b"\n"


def unseal(secret: bytes, line: bytes, context: bytes, form: type[Form]) -> Form | None:
    signature, body = line[:64], line[64:].rstrip(b"\n")
    is_ours = hmac.compare_digest(signature, _signature(secret, context + body))
    return msgspec.json.decode(body, type=form) if is_ours else None


def _signature(secret: bytes, data: bytes) -> bytes:
    return hmac.new(secret, data, hashlib.sha256).hexdigest().encode()


@dataclass(frozen=True)
class DriverLink:
    host: str
    port: int
    secret: bytes = field(repr=False)
    recipient: str = ""

    def ask(self, message: Message, answer: type[Form], timeout: float = 10.0) -> Form | None:
        """Returns the driver's answer, or None if it cannot be reached. Each side's nonce rules out replays."""
        try:
            with socket.create_connection((self.host, self.port), timeout=min(timeout, 3.0)) as connection:
                connection.settimeout(timeout)
                with connection.makefile("rb") as reader:
                    line = seal(self.secret, Envelope(self.recipient, message), reader.readline(64))
                    connection.sendall(line)
                    return unseal(self.secret, reader.readline(MAX_LINE), line[:64], answer)
        except OSError:
            return None

    def own_address(self) -> str:
        """Returns this host's address on the way to the driver. Nothing is sent. Raises OSError."""
        family, _, _, _, driver = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.connect(driver)
            return str(trial.getsockname()[0])

    def tell_on_close(self, message: Message, timeout: float) -> socket.socket:
        """Sends a message that the driver hears when every process that holds the returned socket has ended.

        Raises OSError.
        """
        connection = socket.create_connection((self.host, self.port), timeout=timeout)
        with connection.makefile("rb") as reader:
            connection.sendall(seal(self.secret, Envelope(self.recipient, message, on_close=True), reader.readline(64)))
        return connection
