"""Checkpoints of format 1. How its keys are made must never change."""

from __future__ import annotations

import hashlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_llm.log import logger
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.parts import RowValues
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.serving.connectors import SupervisorConnector
from spark_llm.serving.driver.backends import Deployment
from spark_llm.serving.executor.host.environment import inherited_environment
from spark_llm.serving.executor.host.facts import probe_model
from spark_llm.serving.executor.host.model_files import files_in
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm.identity import options_that_count, profile
from spark_llm.spark import jobs

_SAMPLE = 1 << 20
_ENGINE_OPTIONS = (
    *("revision", "tokenizer", "tokenizer_revision", "quantization", "chat_template", "lora_modules", "hf_overrides"),
    *("generation_config", "override_generation_config", "default_chat_template_kwargs", "mm_processor_kwargs"),
    *("reasoning_parser", "kv_cache_dtype"),
)
_OPTIONS = (
    *("truncate", "null_as", "extra_body", "system", "examples", "choices", "allowed_media_domains", "chat"),
    *("thinking", "reasoning_effort", "adapter", "max_tokens", "seed"),
)
_SAMPLING = ("top_p", "top_k", "stop", "presence_penalty", "frequency_penalty", "repetition_penalty")
_MARK = "~q7z~"


def model_identity(spark: SparkSession, deployment: Deployment) -> dict[str, Any]:
    if not isinstance(deployment.connector, SupervisorConnector):
        return dict(json.loads(deployment.info.identity))
    spec = deployment.connector.lease.spec
    if spec.command:
        return {"model": spec.model}
    (identity,) = jobs.run_tasks(spark, partial(_probed, spec, deployment.info.identity), 1, "read the model's files")
    return dict(identity)


def _probed(spec: ServerSpec, loaded: str) -> dict[str, str | None]:
    """Identifies the model as format 1 did, on an executor.

    The model is None if its files are no longer those that the servers have loaded.
    """
    facts = probe_model(spec, inherited_environment(spec), timeout=120)
    if profile(spec, facts).identity != loaded:
        return {"model": None}
    return {"model": _folder_hash(Path(spec.model)) if os.path.exists(spec.model) else facts.identity or spec.model}


def fingerprint(recipe: TextRecipe, deployment: Deployment, model: dict[str, Any]) -> str:
    assert recipe.template
    given, args = dict(recipe.options), deployment.engine_args
    options = {name: given[name] for name in _OPTIONS if name in given}
    if sampling := {name: given[name] for name in _SAMPLING if name in given}:
        options["sampling"] = sampling
    engine_options = {name: _by_content(args[name]) for name in _ENGINE_OPTIONS if args.get(name)}
    described = {
        "model": {**model, **engine_options},
        "template": recipe.template.parts,
        "options": {**options, "temperature": float(recipe.temperature)},
        "per_row": recipe.per_row,
        "images": recipe.image_columns,
        "schema": recipe.schema and recipe.schema.fingerprint,
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()


def warn(deployment: Deployment) -> None:
    unrecorded = sorted(set(options_that_count(deployment.engine_args)) - set(_ENGINE_OPTIONS))
    logger.warning(
        "This call can use answers from a checkpoint of format 1. That format did not record dtype, load_format and "
        "some other engine options, nor whether the model's files had changed under a running server.%s "
        "If the run that wrote them differed in any of these, use a new checkpoint folder.",
        f" This call sets {', '.join(unrecorded)}." if unrecorded else "",
    )


def key(task: str, row: RowValues, recipe: Recipe) -> Column:
    """Returns a row's key in format 1.

    It is null for what that release mangled: a conversation, or a text with its mark.
    """
    fields, options = row.fields, row.options
    values = [column.alias(f"v{index}") for index, column in enumerate([*fields, *options])]
    texts = [F.when(F.typeof(one) == "binary", one.cast("string")).alias(f"t{at}") for at, one in enumerate(fields)]
    plain = inputs.to_json(values)
    is_mangled = plain.contains(_MARK)
    if recipe.template and recipe.template.is_bare_field:
        is_mangled |= plain.startswith('{"v0":[') & plain.contains('"role":') & plain.contains('"content":')
    keyed = inputs.to_json([*values, *texts], f"yyyy-MM-dd HH:mm:ss.SSSSSS'{_MARK}'")
    return F.when(~is_mangled, F.sha2(F.concat(F.lit(task), keyed), 256))


def sound_answers(stored: DataFrame, recipe: Recipe) -> DataFrame:
    """Leaves out what format 1's release stored although it was no answer, or no fault of the row's."""
    unsound = [
        F.col("error_kind").isin("timeout", "server_error"),
        (F.col("error_kind") == "bad_input") & F.col("error_message").rlike(r"(?i)\b404\b|not found"),
        (F.col("value") == "") & (F.col("reasoning").isNotNull() | (F.col("finish_reason") == "tool_calls")),
    ]
    if "max_tokens" not in recipe.options and "max_tokens" not in recipe.per_row:
        unsound.append(
            (F.col("finish_reason") == "length") & (F.col("completion_tokens") == 16) & F.col("context_limit").isNull()
        )
    for condition in unsound:
        stored = stored.where(~F.coalesce(condition, F.lit(False)))
    return stored


def _by_content(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_by_content(item) for item in value]
    if isinstance(value, str | os.PathLike):
        name, equals, path = os.fspath(value).rpartition("=")
        if os.path.exists(path):
            return name + equals + _folder_hash(Path(path))
    return value


def _folder_hash(path: Path) -> str:
    files = files_in(path)
    sizes = {file.name: file.stat().st_size for file in files}
    digest = hashlib.sha256(json.dumps(sizes).encode())
    for file in files:
        with file.open("rb") as stream:
            for offset in range(0, sizes[file.name], max(_SAMPLE, sizes[file.name] // 16)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE if sizes[file.name] <= 16 * _SAMPLE else _SAMPLE // 16))
    return digest.hexdigest()
