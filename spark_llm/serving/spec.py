"""The small, picklable description of a server, and of one `start()` of it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from spark_llm.errors import ServerLostError
from spark_llm.transport.driver_link import DriverLink

SECRET_NAME = re.compile(r"TOKEN$|KEY$|SECRET|PASSWORD|CREDENTIAL", re.I)


@dataclass(frozen=True)
class ServerSpec:
    model: str
    engine_args: Mapping[str, Any] = field(default_factory=dict, repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    python: str | None = None
    command: tuple[str, ...] | None = field(default=None, repr=False)
    application: str = ""
    gpus_per_executor: int | None = None
    """None where Spark does not schedule GPUs; the server then gets all that it can see."""
    local_gpus: tuple[str, ...] = ()
    """The driver's GPU addresses, in local mode."""
    rapids_share: float = 0.0
    fallback_python: str | None = None
    """The driver's SPARK_LLM_VLLM_PYTHON, for executors that have no such variable."""
    keyless: bool = False
    executor_cores: int | None = None
    """None where an executor has all the cores of its host."""
    group_size: int = 1
    """The executors that one server spans."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """Of each repository that the server loads, as `start()` found it. Not part of `key`."""

    @cached_property
    def key(self) -> str:
        described = json.dumps({**asdict(self), "commits": None}, sort_keys=True, default=str)
        return hashlib.sha256(described.encode()).hexdigest()[:10]

    @property
    def is_simulated(self) -> bool:
        return "spark_llm.testing" in (self.command or ())

    @property
    def served_name(self) -> str:
        name = self.engine_args.get("served_model_name") or self.model
        return str(name if isinstance(name, str) else name[0])


@dataclass(frozen=True)
class Lease:
    id: str
    spec: ServerSpec
    link: DriverLink | None = None
    startup_timeout: float = 900.0
    idle_timeout: float | None = 1800.0
    stall_timeout: float = 120.0
    ships_logs: bool = False
    may_forward: bool = True
    """Whether another executor's server may take over from one that has failed."""
    shares_work: bool = True
    """Whether another executor's server may take requests that wait."""
    is_on_demand: bool = False
    reserved: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each GPU to leave for this program's embedding and scoring models, by their spec's key."""

    @property
    def stopped_conf(self) -> str:
        """The name of the setting that marks this lease as stopped.

        Session confs reach tasks as local properties, so even a new executor learns of `stop()`.
        """
        return f"spark.llm.stopped.{self.id}"

    def stopped_error(self, *, is_started_again: bool = False) -> ServerLostError:
        if is_started_again:
            return ServerLostError(
                f"This function was made before the servers for {self.spec.model} were stopped, and belongs to those "
                "earlier ones. Call llm.udf() again after start(), and make the column again."
            )
        return ServerLostError(
            f"The servers for {self.spec.model} were stopped before this DataFrame was evaluated. "
            "Spark is lazy: a UDF runs when the DataFrame is shown, collected or written, not when it is "
            "defined. Run that action inside the `with` block, before stop(), or use llm.generate(), "
            "whose result stays valid."
        )
