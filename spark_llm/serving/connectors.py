"""What the driver sends to a task so that it can open a transport: to its executor's server, or to an Endpoint."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import httpx

from spark_llm.errors import ConfigError, ServerLostError, leaving_task
from spark_llm.serving.executor import tasks
from spark_llm.serving.executor.supervisor.client import SupervisorClient, awaiting_input, ensure
from spark_llm.serving.spec import Lease
from spark_llm.serving.vllm import server_probe
from spark_llm.transport.driver_link import DriverLink
from spark_llm.transport.messages import Address, Sender, ServerInfo, Transport


@dataclass(frozen=True)
class SupervisorConnector:
    lease: Lease
    identity: str = ""
    """Of the model that answers are stored under. A server that has loaded another refuses the requests."""
    wants_no_help: bool = False

    @property
    def link(self) -> DriverLink | None:
        return self.lease.link

    def leads_to(self, other: Connector) -> bool:
        return isinstance(other, SupervisorConnector) and other.lease.spec.key == self.lease.spec.key

    def open(self, call: str = "") -> AbstractAsyncContextManager[SupervisorClient]:
        from pyspark import TaskContext

        if (context := TaskContext.get()) is None or not self.lease.id:
            raise ConfigError(
                "openai_client() is for use inside a Spark task, on a started manager: the servers are private to "
                "their executors. To call one from the driver, set host, port and api_key in engine_args."
            )
        if state := context.getLocalProperty(self.lease.stopped_conf):
            raise self.lease.stopped_error(is_started_again=state == "started again")
        sender = Sender(call, context.stageId(), self.identity, self.wants_no_help)
        return ensure(self.lease, tasks.this_executor(self.lease), sender)

    def to_one_server(self) -> SupervisorConnector:
        return dataclasses.replace(self, wants_no_help=True)

    def awaiting_input(self) -> AbstractContextManager[None]:
        return awaiting_input(self.lease, tasks.this_executor(self.lease))

    def address(self) -> Address:
        async def ask() -> Address:
            async with self.open() as client:
                if client.address is None:
                    raise ServerLostError(
                        "openai_client() reaches only this executor's own server, and it has none: it has failed, or "
                        "this is a follower under executors_per_server. Use llm.batch(), which reaches any."
                    )
                return client.address

        # A thread of its own, since the caller's may be running an event loop.
        with leaving_task(), ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, ask()).result()


@dataclass(frozen=True)
class EndpointConnector:
    addresses: tuple[Address, ...]
    model: str | None
    max_concurrency: int
    info: ServerInfo | None = None
    link: DriverLink | None = None
    weights: str | None = None
    """The user's name for them."""

    def described(self) -> EndpointConnector:
        """Returns the connector with its `info`, unless the servers cannot be reached from here.

        The executors may still reach them.
        """
        with suppress(httpx.HTTPError):
            info = server_probe.describe_any(self.addresses, self.model, may_differ=bool(self.weights))
            return dataclasses.replace(self, info=info)
        return self

    def serves_the_same(self) -> bool:
        """Returns whether `info` still holds, as far as the first server that answers can tell."""
        for address in self.addresses:
            with suppress(httpx.HTTPError, ConfigError), server_probe.connect(address) as client:
                now, known = server_probe.describe(client, self.model), self.info
                lasting = ("weights", "variant", "adapters", "max_model_len", "listed")
                return all(getattr(now, name) == getattr(known, name) for name in lasting)
        return True

    def leads_to(self, other: Connector) -> bool:
        return isinstance(other, EndpointConnector) and (other.addresses, other.model) == (self.addresses, self.model)

    @asynccontextmanager
    async def open(self, call: str = "") -> AsyncIterator[Transport]:
        from spark_llm.serving.endpoint_transport import EndpointTransport

        may_differ = bool(self.weights)
        describe = partial(server_probe.wait_for_description, self.addresses, self.model, may_differ=may_differ)
        info = self.info or await asyncio.to_thread(describe)
        info = dataclasses.replace(info, window=self.max_concurrency)
        transport = EndpointTransport(self.addresses, info, self.link, call, may_differ=may_differ)
        try:
            yield transport
        finally:
            await transport.close()

    def to_one_server(self) -> EndpointConnector:
        """Returns the connector as it is, since all its URLs together count as one server."""
        return self

    def awaiting_input(self) -> AbstractContextManager[None]:
        return nullcontext()

    def address(self) -> Address:
        return secrets.choice(self.addresses)


Connector = SupervisorConnector | EndpointConnector
