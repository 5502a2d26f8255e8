"""Batch LLM inference on Apache Spark, with one vLLM server on each executor."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from spark_llm._version import __version__ as __version__
from spark_llm.errors import ConfigError, InferenceError, ServerLostError, ServerStartError, SparkLLMError

if TYPE_CHECKING:
    from spark_llm.checks.report import CheckReport, Finding
    from spark_llm.endpoint import Endpoint
    from spark_llm.engine.diagnosis import Diagnosis, diagnose
    from spark_llm.evaluation.evaluate import evaluate
    from spark_llm.evaluation.report import Evaluation
    from spark_llm.manager import Server, ServerManager
    from spark_llm.operators.estimate import Estimate
    from spark_llm.operators.nearest import nearest
    from spark_llm.operators.udf import LLMFunction
    from spark_llm.stats import Stats
    from spark_llm.table.checkpoint.catalog import Checkpoint

__all__ = [
    "CheckReport",
    "Checkpoint",
    "ConfigError",
    "Diagnosis",
    "Endpoint",
    "Estimate",
    "Evaluation",
    "Finding",
    "InferenceError",
    "LLMFunction",
    "Server",
    "ServerLostError",
    "ServerManager",
    "ServerStartError",
    "SparkLLMError",
    "Stats",
    "diagnose",
    "evaluate",
    "nearest",
]

# Loaded on first use: supervisors and the command line import this package and need little of it.
_HOMES = {
    "CheckReport": "checks.report",
    "Checkpoint": "table.checkpoint.catalog",
    "Diagnosis": "engine.diagnosis",
    "Endpoint": "endpoint",
    "Estimate": "operators.estimate",
    "Evaluation": "evaluation.report",
    "Finding": "checks.report",
    "LLMFunction": "operators.udf",
    "Server": "manager",
    "ServerManager": "manager",
    "Stats": "stats",
    "diagnose": "engine.diagnosis",
    "evaluate": "evaluation.evaluate",
    "nearest": "operators.nearest",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spark_llm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"spark_llm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
