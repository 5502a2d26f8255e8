"""What the verbs need from a ServerManager or an Endpoint, and how each of the two supplies it."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from spark_llm.errors import ConfigError
from spark_llm.serving.connectors import Connector, EndpointConnector, SupervisorConnector
from spark_llm.serving.driver.control import listener
from spark_llm.serving.driver.fleet import Fleet
from spark_llm.serving.driver.monitor import Monitor
from spark_llm.serving.executor.host import adapters
from spark_llm.serving.executor.host.facts import ModelFacts
from spark_llm.serving.executor.host.model_files import describe_config
from spark_llm.serving.executor.host.repositories import served_names
from spark_llm.serving.spec import Lease, ServerSpec
from spark_llm.serving.vllm.identity import thinking_of
from spark_llm.serving.vllm.sizing import SEQUENCES
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.spark import spark_internals
from spark_llm.spark.executors import read_layout, read_settings
from spark_llm.transport.messages import ServerInfo

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_describing = threading.Lock()


@dataclass(frozen=True)
class Defaults:
    """What goes into a recipe besides the verb's own arguments."""

    thinking: Thinking = Thinking.UNKNOWN
    spark: SparkSession | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    server: ServerInfo | None = None
    """None stands for a recent vLLM."""


@dataclass(frozen=True)
class Capacity:
    servers: int
    slots: int
    """Tasks that run at once, on all executors together."""
    sequences: int
    """Requests that one server works on at once."""
    window: int
    """Requests that one server is sent at once."""


@dataclass(frozen=True)
class ServedModels:
    names: tuple[str, ...]
    """The call's own model comes first."""
    stands_in: bool
    """Whether the user has chosen that one, so that it may answer a request which names another."""
    adapters: tuple[str, ...] = ()


@dataclass(frozen=True)
class Deployment:
    """The servers as they are now, for planning a call over a whole table."""

    connector: Connector
    capacity: Capacity
    info: ServerInfo
    """Its `identity` is what checkpoints know the model by."""
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    unverified_urls: tuple[str, ...] = ()
    """Those of an Endpoint whose weights neither its server nor its user has named."""
    models: ServedModels | None = None
    knows_its_weights: bool = True
    """False where other weights could answer under the same identity."""
    servers: int = 1
    """As many as there are now. `capacity` counts more on a cluster that can grow."""
    gpus_a_server: int | None = None
    """None for an Endpoint. A server without a GPU counts as having one."""


class Backend(Protocol):
    @property
    def connector(self) -> Connector: ...

    @property
    def models(self) -> ServedModels | None:
        """The models that are served, or None where the driver cannot ask."""

    def defaults(self, spark: SparkSession | None = None) -> Defaults:
        """Raises ConfigError if the servers cannot be used. `spark` is the DataFrame's session, if there is one."""

    def deployment(self, spark: SparkSession) -> Deployment: ...

    def monitor(self, *, fresh: bool = False) -> Monitor:
        """Returns the monitor. With `fresh`, it has heard from every server first."""


@dataclass
class ManagedBackend:
    spark: SparkSession | None
    lease: Lease
    fleet: Fleet | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"lease": self.lease, "spark": None, "fleet": None}

    @property
    def connector(self) -> SupervisorConnector:
        if self.fleet is None:
            return SupervisorConnector(self.lease)
        # A server that starts on demand must leave room for the managers that were started after its own.
        return SupervisorConnector(replace(self.lease, reserved=Fleet.reserved_bytes(self.lease.spec.application)))

    @property
    def models(self) -> ServedModels:
        return ServedModels(served_names(self.lease.spec), stands_in=True, adapters=adapters.names(self.lease.spec))

    def defaults(self, spark: SparkSession | None = None) -> Defaults:
        fleet, domains = self._started(), self.lease.spec.engine_args.get("allowed_media_domains")
        options = {"allowed_media_domains": [domains] if isinstance(domains, str) else domains} if domains else {}
        ready = (status.info for status in fleet.heartbeats.statuses() if status.info.route)
        return Defaults(
            (fleet.profile or fleet.read_profile()).thinking, spark or self.spark, options, next(ready, None)
        )

    def deployment(self, spark: SparkSession) -> Deployment:
        fleet, spec = self._started(), self.lease.spec
        ready = [status for status in fleet.control.refresh() if status.state == "ready" and status.takes_requests]
        if len(executors := {status.info.loaded: status.executor for status in ready}) > 1:
            raise ConfigError(
                f"The servers on executors {' and '.join(executors.values())} have loaded different files for "
                f"{spec.model}. Make the files the same everywhere, then call stop() and start()."
            )
        # A running server says what it loaded. One that starts later will load the files as they are now.
        if ready:
            info, sequences = ready[0].info, ready[0].capacity
        else:
            profile, context = fleet.read_profile(), spec.engine_args.get("max_model_len")
            info = profile.applied_to(ServerInfo(spec.model, None, context if isinstance(context, int) else None))
            sequences = spec.engine_args.get("max_num_seqs")
        layout = fleet.control.layout()
        servers, slots = max(1, layout.executors // spec.group_size), max(1, layout.slots)
        present = servers
        gpus = spec.group_size * (spec.gpus_per_executor or max((len(one.gpus) for one in ready), default=0) or 1)
        if fleet.cluster.can_resize:
            # A backlog of tasks is what makes the cluster grow.
            servers, slots = 2 * servers + 2, (2 * servers + 2) * max(1, slots // servers)
        sequences = sequences or SEQUENCES
        capacity = Capacity(servers, slots, sequences, window=sequences + sequences // 2)
        connector = replace(self.connector, identity=info.loaded)
        is_known = bool(info.commit) or info.is_simulated
        return Deployment(
            connector,
            capacity,
            info,
            spec.engine_args,
            models=self.models,
            knows_its_weights=is_known,
            servers=present,
            gpus_a_server=gpus,
        )

    def monitor(self, *, fresh: bool = False) -> Monitor:
        if self.fleet and fresh:
            self.fleet.control.refresh()
        return self.fleet.monitor if self.fleet else Monitor()

    def _started(self) -> Fleet:
        if self.fleet and spark_internals.is_stopped(self.fleet.spark):
            raise ConfigError(
                "The SparkSession was stopped, and its servers with it. Start a new one, then call start()."
            )
        if self.fleet is None or self.fleet.heartbeats.is_stopped:
            state = "was stopped" if self.fleet else "has not been started"
            raise ConfigError(f"This ServerManager {state}. Use it inside its `with` block, or call start() first.")
        return self.fleet


@dataclass
class EndpointBackend:
    connector: EndpointConnector
    _monitor: Monitor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"connector": self.connector, "_monitor": None}

    @property
    def models(self) -> ServedModels | None:
        if (info := self.connector.info) is None:
            return None
        names = tuple(dict.fromkeys((info.model, *info.listed)))
        return ServedModels(names, stands_in=bool(self.connector.model), adapters=tuple(dict(info.adapters)))

    def defaults(self, spark: SparkSession | None = None) -> Defaults:
        from pyspark.sql import SparkSession

        with suppress(Exception):
            spark = spark or SparkSession.active()
        info = self._describe(spark, again=False)
        weights = info.weights or info.model
        if os.path.isdir(weights):
            return Defaults(
                thinking_of(ServerSpec(weights), ModelFacts(**describe_config(Path(weights)))),
                spark,
                {},
                self.connector.info,
            )
        guesses = Thinking.from_prompt(info.sample_prompt), Thinking.from_name(weights), Thinking.from_name(info.model)
        return Defaults(
            next((guess for guess in guesses if guess is not Thinking.UNKNOWN), Thinking.UNKNOWN),
            spark,
            {},
            self.connector.info,
        )

    def deployment(self, spark: SparkSession) -> Deployment:
        info, limit = self._describe(spark, again=True), self.connector.max_concurrency
        named, urls = self.connector.weights, tuple(sorted(address.url for address in self.connector.addresses))
        # To name the weights after the model is to vouch for what the server says.
        weights = named if named not in (None, info.model) else info.weights
        identity = json.dumps({"model": info.model or self.connector.addresses[0].url, "weights": weights})
        is_reported = info.weights and (info.version or info.weights != info.model)
        capacity = Capacity(1, min(max(1, read_layout(spark, read_settings(spark)).slots), limit), limit, limit)
        info = replace(info, identity=identity, commit=weights)
        is_known = bool(named or is_reported)
        return Deployment(self.connector, capacity, info, {}, () if is_known else urls, self.models, is_known)

    def monitor(self, *, fresh: bool = False) -> Monitor:
        return self._monitor or Monitor()

    def _describe(self, spark: SparkSession | None, again: bool) -> ServerInfo:
        """Returns what the servers say of themselves.

        With `again`, it notices that the server has been given another model since it was last asked.
        """
        with _describing:  # two threads' first calls must end up with one link, and so with one quota
            connector = self.connector
            if connector.info is None or (again and not connector.serves_the_same()):
                connector = connector.described()
            if spark is not None and self._monitor is None:
                self._monitor = Monitor(spark)
                connector = replace(connector, link=listener.open_link(read_settings(spark)))
                listener.receive(connector.link, self._monitor.receive)
            self.connector = connector
        return connector.info or ServerInfo(connector.model or "")
