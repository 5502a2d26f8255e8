"""Batch LLM inference on Apache Spark, with one vLLM server on each executor."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from spark_llm._version import __version__ as __version__
from spark_llm.errors import ConfigError, InferenceError, ServerLostError, ServerStartError, SparkLLMError

if TYPE_CHECKING:
    from spark_llm.checkpoint.catalog import Checkpoint
    from spark_llm.endpoint import Endpoint
    from spark_llm.manager import Server, ServerManager
    from spark_llm.operators.documents.reading import read_documents
    from spark_llm.operators.estimate.estimate import Estimate
    from spark_llm.operators.evaluate.evaluate import evaluate
    from spark_llm.operators.evaluate.report import Evaluation
    from spark_llm.operators.matching.nearest import nearest
    from spark_llm.operators.udf.function import LLMFunction
    from spark_llm.serving.driver.checks.report import CheckReport, Finding
    from spark_llm.serving.vllm.diagnosis import Diagnosis, diagnose
    from spark_llm.stats import CallReport, Stats

__all__ = [
    "CallReport",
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
    "read_documents",
]

# Loaded on first use: supervisors and the command line import this package and need little of it.
_HOMES = {
    "CallReport": "stats",
    "CheckReport": "serving.driver.checks.report",
    "Checkpoint": "checkpoint.catalog",
    "Diagnosis": "serving.vllm.diagnosis",
    "Endpoint": "endpoint",
    "Estimate": "operators.estimate.estimate",
    "Evaluation": "operators.evaluate.report",
    "Finding": "serving.driver.checks.report",
    "LLMFunction": "operators.udf.function",
    "Server": "manager",
    "ServerManager": "manager",
    "Stats": "stats",
    "diagnose": "serving.vllm.diagnosis",
    "evaluate": "operators.evaluate.evaluate",
    "nearest": "operators.matching.nearest",
    "read_documents": "operators.documents.reading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spark_llm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"spark_llm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
