"""ServerManager: one vLLM server on each executor."""

from __future__ import annotations

import inspect
import os
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import TYPE_CHECKING, Any

from spark_llm.display import counted, duration, html_table
from spark_llm.errors import ConfigError, ServerStartError, SparkLLMError, check_seconds, did_you_mean, first_line
from spark_llm.log import logger
from spark_llm.requests.options import OPTIONS
from spark_llm.serving.driver.backends import ManagedBackend
from spark_llm.serving.driver.checks.conf_checks import check_conf
from spark_llm.serving.driver.checks.report import CheckReport
from spark_llm.serving.driver.control import listener
from spark_llm.serving.driver.fleet import Fleet
from spark_llm.serving.driver.preflight import CHECK_NAMES, preflight
from spark_llm.serving.executor.host.adapters import as_engine_args
from spark_llm.serving.spec import SECRET_NAME, Lease, ServerSpec
from spark_llm.spark import spark_internals
from spark_llm.spark.executors import read_settings
from spark_llm.spark.settings import ClusterSettings
from spark_llm.transport.driver_link import Instructions, ServerStatus
from spark_llm.verbs import Verbs

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Server:
    """One executor's server. `state` is starting, ready, idle, waiting or failed."""

    executor: str
    host: str
    state: str
    pid: int | None
    gpus: tuple[str, ...]
    url: str | None
    """None for a private server, which listens on `socket`."""
    socket: str | None
    version: str | None
    api_key: str | None = field(default=None, repr=False)
    """The key of `url`, where `engine_args` has a port and no key."""
    group: int | None = None
    """Under `executors_per_server`, the number of the server that this executor is a part of."""
    rank: int = 0
    """Its place in that group. Only rank 0 takes requests."""


def _server(status: ServerStatus) -> Server:
    return Server(
        executor=status.executor,
        host=status.host,
        state=status.state,
        pid=status.pid,
        gpus=tuple(status.gpus),
        url=status.url,
        socket=status.socket,
        version=status.info.version,
        api_key=status.api_key,
        group=status.role.group if status.role else None,
        rank=status.role.rank if status.role else 0,
    )


class ServerManager(Verbs):
    """Starts one vLLM server on each executor, and gives Spark columns that use them.

    `engine_args` takes any option of `vllm serve`, and `env` the server's variables. `python` is the
    interpreter that has vLLM, and `command` stands in for `vllm serve`. With `on_demand`, an executor starts
    its server at its first task, which allows dynamic allocation. With `executors_per_server`, one server spans that
    many executors. `log_dir` keeps the servers' whole logs. `adapters` has a name for each LoRA adapter's folder or
    repository. docs/api.md has the rest.

        with ServerManager(spark, "Qwen/Qwen3-8B", engine_args={"max_model_len": 8192}) as llm:
            df.withColumn("answer", llm.udf()("prompt")).show()
    """

    def __init__(
        self,
        spark: SparkSession,
        model: str | os.PathLike[str],
        *,
        engine_args: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        python: str | os.PathLike[str] | None = None,
        command: Sequence[str | os.PathLike[str]] | None = None,
        on_demand: bool = False,
        executors_per_server: int = 1,
        log_dir: str | os.PathLike[str] | None = None,
        startup_timeout: float = 900.0,
        idle_timeout: float | None = 1800.0,
        stall_timeout: float = 120.0,
        skip_checks: Collection[str] = (),
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        **misplaced: Any,
    ) -> None:
        for name, value in misplaced.items():
            own = did_you_mean(name, set(inspect.signature(ServerManager).parameters) - {"misplaced"}, cutoff=0.8)
            instead = f" Options of a request go to the verb: llm.udf({name}=...)." if name in OPTIONS else ""
            shown = "..." if SECRET_NAME.search(name) else repr(value)[:40]
            engine = f" Options of vLLM go in engine_args={{{name!r}: {shown}}}."
            raise ConfigError(f"ServerManager has no setting {name!r}.{own or instead or engine}")
        if not hasattr(spark, "createDataFrame"):
            raise ConfigError(f"The first argument must be a SparkSession, not {type(spark).__name__}.")
        if not isinstance(model, str | os.PathLike) or not str(model).strip() or str(model).startswith("-"):
            raise ConfigError(f"model must be a Hugging Face repository or a folder, not {model!r}.")
        if command is not None and (isinstance(command, str) or not command or python):
            raise ConfigError(
                "command must be a list of words, such as ['vllm', 'serve'], and takes the place of python."
            )
        for name, mapping in (("engine_args", engine_args), ("env", env)):
            if not isinstance(mapping, Mapping | None):
                raise ConfigError(f"{name} must be a dict, not {type(mapping).__name__}.")
        if type(executors_per_server) is not int or executors_per_server < 1:
            raise ConfigError(f"executors_per_server must be a whole number, 1 or more, not {executors_per_server!r}.")
        if executors_per_server > 1 and on_demand:
            raise ConfigError(
                "A group's executors must start together, and under on_demand each comes and goes alone. Leave out "
                "on_demand, and use a fixed number of executors."
            )
        if not isinstance(log_dir, str | os.PathLike | None):
            raise ConfigError(f"log_dir must be the path of a folder, not a {type(log_dir).__name__}.")
        check_seconds("startup_timeout", startup_timeout)
        check_seconds("stall_timeout", stall_timeout)
        if idle_timeout is not None:
            check_seconds("idle_timeout", idle_timeout)
        self._waived = {skip_checks} if isinstance(skip_checks, str) else set(skip_checks or ())
        for name in self._waived - set(CHECK_NAMES):
            raise ConfigError(
                f"There is no check {name!r}.{did_you_mean(name, CHECK_NAMES)} Checks: {', '.join(CHECK_NAMES)}."
            )
        options = {_option_name(name): value for name, value in (engine_args or {}).items()}
        spec = ServerSpec(
            model=os.fspath(model),
            engine_args={**options, **as_engine_args(adapters, options, os.fspath(model))},
            env={name: str(value) for name, value in (env or {}).items()},
            python=None if python is None else os.fspath(python),
            command=None if command is None else tuple(map(str, command)),
            fallback_python=os.environ.get("SPARK_LLM_VLLM_PYTHON") or None,
            group_size=executors_per_server,
        )
        self._log_dir = None if log_dir is None else os.fspath(log_dir)
        self._on_demand = on_demand
        lease = Lease("", spec, None, startup_timeout, idle_timeout, stall_timeout, ships_logs=log_dir is not None)
        self._backend: ManagedBackend = ManagedBackend(spark, lease)

    def check(self) -> CheckReport:
        """Returns every error and warning about the configuration, the executors and the model. It starts nothing."""
        spark, cluster, lease = self._prepare()
        return preflight(spark, cluster, lease, self._on_demand, self._waived).report

    def start(self) -> ServerManager:
        """Checks the cluster, then starts the servers and waits until each has answered a real request."""
        backend = self._backend
        if backend.fleet and spark_internals.is_stopped(backend.fleet.spark):
            backend.fleet.stop()
        if (
            backend.fleet
            and not backend.fleet.heartbeats.is_stopped
            and all(s.state != "failed" for s in self.servers())
        ):
            return self
        began = time.monotonic()
        spark, cluster, lease = self._prepare()
        CheckReport.of(check_conf(cluster, lease.spec, self._on_demand), self._waived).raise_for_errors()
        found = preflight(spark, cluster, lease, self._on_demand, self._waived)
        found.report.raise_for_errors()
        for finding in found.report.findings:
            if finding.level == "warning":
                logger.warning("%s", finding)
            elif finding.level == "preset":
                logger.debug("Preset %s", finding.message)
        fleet = Fleet.adopt_or_create(spark, cluster, found, self._log_dir)
        self._backend = ManagedBackend(spark, found.lease, fleet)
        if backend.fleet and backend.fleet is not fleet:
            backend.fleet.control.mark_leases("started again")
        if self._on_demand:
            fleet.say_if_gpus_are_promised()
        else:
            try:
                fleet.start_servers(found.layout)
            except BaseException as error:
                if len(fleet.control.leases) == 1:
                    fleet.stop()
                else:  # an adoption that fails leaves the servers to the manager that started them
                    self._backend = backend
                if isinstance(error, SparkLLMError) or not isinstance(error, Exception):
                    raise
                raise ServerStartError(f"The job that starts the servers failed: {first_line(error)}") from error
            count = sum(server.rank == 0 for server in self.servers())
            fleet.say_if_context_is_short(found.surveys)
            logger.info("%s ready in %s.", counted(count, "server"), duration(time.monotonic() - began))
        fleet.monitor.progress.has_started = True
        return self

    def stop(self) -> None:
        """Ends the servers and all their processes. Safe to repeat."""
        if self._backend.fleet:
            self._backend.fleet.stop()

    @staticmethod
    def stop_all(spark: SparkSession) -> None:
        """Ends every server that this program started in the session, even if its manager is out of reach."""
        for fleet in Fleet.running(read_settings(spark).conf.get("spark.app.id", "")):
            fleet.stop()

    def servers(self) -> list[Server]:
        """Returns the servers that exist now, one for each executor."""
        return [
            _server(status)
            for status in (self._backend.fleet.control.refresh() if self._backend.fleet else [])
            if status.state not in ("stopped", "lost") and (status.role or status.takes_requests)
        ]

    def logs(self, lines: int = 100) -> dict[str, str]:
        """Returns the end of each server's log, by executor. After `stop()`, up to 200 lines remain."""
        statuses = self._backend.fleet.control.refresh(max(1, lines)) if self._backend.fleet else []
        return {status.executor: "\n".join(status.log.splitlines()[-lines:]) for status in statuses}

    def __enter__(self) -> ServerManager:
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop()
        super().__exit__(kind, error, trace)

    def __repr__(self) -> str:
        lease, is_stopped = self._backend.lease, self._backend.monitor().heartbeats.is_stopped
        state = "not started" if not lease.id else "stopped" if is_stopped else "started"
        return f"<ServerManager {lease.spec.model}, {state}>"

    def _repr_html_(self) -> str:
        rows = [
            (s.executor, s.host, s.state, ", ".join(s.gpus) or "none", s.pid, s.version, s.url or "private")
            for s in self.servers()
        ]
        header = ("executor", "host", "state", "GPUs", "pid", "vLLM", "address")
        return html_table(repr(self).strip("<>"), header if rows else (), rows)

    def _prepare(self) -> tuple[SparkSession, ClusterSettings, Lease]:
        spark = self._backend.spark
        if spark is None:
            raise ConfigError("Inside a task a manager offers only openai_client(). Start and stop it on the driver.")
        if spark_internals.is_stopped(spark):
            spark = _successor_of(spark)
        cluster = read_settings(spark)
        gpus = cluster.executor_gpus
        local_gpus: tuple[str, ...] = ()
        if cluster.manager == "local" and not cluster.is_connect and "gpu" in spark.sparkContext.resources:
            local_gpus = tuple(spark.sparkContext.resources["gpu"].addresses)
            gpus = len(local_gpus)
        application = cluster.conf.get("spark.app.id", "")
        spec = replace(
            self._backend.lease.spec,
            application=application,
            gpus_per_executor=gpus,
            local_gpus=local_gpus,
            executor_cores=cluster.executor_cores,
            rapids_share=cluster.rapids_share,
        )
        # Running servers keep their commits, or adopting them would restart them under another manager's job.
        running = [fleet.lease.spec for fleet in Fleet.running() if fleet.lease.spec.key == spec.key]
        spec = replace(spec, commits=running[0].commits if running else {})
        link = listener.open_link(cluster)
        # Rows would cross the network unencrypted on their way to another executor's server.
        shares_work = not cluster.encrypts_traffic
        lease = replace(
            self._backend.lease,
            id=secrets.token_hex(8),
            spec=spec,
            link=link,
            may_forward=shares_work or spec.group_size > 1,
            shares_work=shares_work,
            is_on_demand=self._on_demand,
            reserved=Fleet.reserved_bytes(application),
        )
        listener.receive(lease.link, lambda message: Instructions())
        return spark, cluster, lease


def _successor_of(stopped: SparkSession) -> SparkSession:
    if (spark := type(stopped).getActiveSession()) is None or spark_internals.is_stopped(spark):
        raise ConfigError("This manager's SparkSession was stopped. Start a new one, and then call start().")
    return spark


def _option_name(name: str) -> str:
    option, dot, key = name.lstrip("-").partition(".")
    return option.replace("-", "_") + dot + key
