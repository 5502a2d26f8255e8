"""The calling convention of NVIDIA's Spark example, so that its notebooks run with one import changed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from spark_llm.errors import ConfigError
from spark_llm.manager import ServerManager

__all__ = ["VLLMServerManager"]


class _KeylessManager(ServerManager):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._backend.lease = replace(self._backend.lease, spec=replace(self._backend.lease.spec, keyless=True))


class VLLMServerManager:
    """Servers on loopback ports without a key, which any user of the host can call. See docs/migrating.md."""

    def __init__(self, model_name: str, model_path: str | None = None) -> None:
        self.model_name = model_name
        self.model_path = model_path
        self._manager: ServerManager | None = None
        self._urls: dict[str, str] = {}

    @property
    def host_to_http_url(self) -> dict[str, str]:
        """Each host's URL, for a task to look up by `socket.gethostname()`."""
        if not self._urls:
            raise ConfigError("No servers are running. Call start_servers() first.")
        return dict(self._urls)

    def start_servers(
        self, wait_retries: int = 180, wait_timeout: float = 5, **vllm_options: Any
    ) -> dict[str, tuple[int, list[int]]]:
        """Gives `{hostname: (pid, [port, ...])}`. The two waits multiply to the time allowed without progress."""
        from pyspark.sql import SparkSession

        try:
            spark = SparkSession.active()
        except Exception:
            raise ConfigError("There is no active SparkSession. Create one before start_servers().") from None
        if {"host", "api_key"} & set(vllm_options):
            raise ConfigError("These servers are keyless, on loopback. For host or api_key, use ServerManager.")
        manager = _KeylessManager(
            spark,
            self.model_path or self.model_name,
            engine_args={**vllm_options, "served_model_name": self.model_name},
            startup_timeout=wait_retries * wait_timeout,
            idle_timeout=None,  # a plain HTTP call could not wake a server
        )
        if self._manager and self._manager._backend.lease.spec.engine_args != manager._backend.lease.spec.engine_args:
            self.stop_servers()
        self._manager, self._urls = manager.start(), {}
        started: dict[str, tuple[int, list[int]]] = {}
        for server in manager.servers():
            if server.url and server.pid:
                self._urls.setdefault(server.host, server.url)
                started.setdefault(server.host, (server.pid, []))[1].append(int(server.url.rpartition(":")[2]))
        return started

    def stop_servers(self) -> list[bool]:
        """Stops the servers, and returns for each whether it confirmed its end."""
        manager, self._manager, self._urls = self._manager, None, {}
        if manager is None:
            return []
        count = len(manager.servers())
        manager.stop()
        return [bool(manager._backend.fleet and manager._backend.fleet.confirmed_stop)] * count
