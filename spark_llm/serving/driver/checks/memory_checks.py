"""Checks that the server fits: in the GPU, the host, the container and the disk."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from spark_llm.serving.driver.checks.report import Finding, error, skipped, warning
from spark_llm.serving.executor.host.facts import HostFacts
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import sizing
from spark_llm.serving.vllm.presets import presets_for
from spark_llm.serving.vllm.sizing import GIB
from spark_llm.spark.settings import ClusterSettings

Findings = Iterator[Finding]
_PROCESS_BYTES = 2 * GIB
_LARGEST_GROUP = 64
_USEFUL_CONTEXT = 4096


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def _settings(spec: ServerSpec, facts: HostFacts) -> dict[str, Any]:
    chosen = {
        name: value for preset in presets_for(spec, facts) for name, value in {**preset.args, **preset.env}.items()
    }
    return {**chosen, **facts.variables, **spec.env, **spec.engine_args}


def gpu_memory(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    if facts.on_cpu or facts.is_running:
        return
    asked = spec.engine_args.get("gpu_memory_utilization")
    fits = sizing.share_that_fits(facts, spec)
    least = sizing.least_share(spec, facts)
    for gpu in facts.gpus[: sizing.gpus_wanted(spec.engine_args, len(facts.gpus))]:
        left = sizing.share_left(gpu, facts, spec)
        if gpu.total_bytes is None:
            yield skipped("The GPU's free memory cannot be read.")
        is_too_little = asked > left if asked else (fits < least and left < least + 0.1)
        if is_too_little:
            wanted = f"gpu_memory_utilization={asked:g}" if asked else "another server"
            lower = f"Set gpu_memory_utilization={fits:g}, or leave it out. " if fits >= least else ""
            if co_tenants := sizing.co_tenants(gpu, facts):
                holder = sizing.how_to_stop(co_tenants, spec.application)
            elif facts.reserved.keys() - {spec.key}:
                holder = "The rest is kept for an embedding or scoring model of this program."
            elif spec.rapids_share:
                holder = "The RAPIDS pool holds part of it: lower spark.rapids.memory.gpu.allocFraction."
            else:
                holder = "nvidia-smi there shows what holds the rest."
            yield error(f"{left:.0%} of GPU {gpu.device} is free, too little for {wanted}. {lower}{holder}")


def model_fit(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    model = facts.model
    if facts.on_cpu or facts.is_running or not facts.gpus or (model and model.is_pooling):
        return
    settings = _settings(spec, facts)
    share = settings.get("gpu_memory_utilization")
    if share is not None and share < sizing.SMALLEST_SHARE and "gpu_memory_utilization" not in spec.engine_args:
        return
    if not model or (likely := sizing.cache_tokens(settings, facts)) is None:
        yield skipped("The model's shape or size, or the GPU's memory, is not known.")
        return
    # Where the cache's size is unknown, or vLLM fits the length itself, only the weights can be judged.
    asked, is_plain = settings.get("max_model_len"), sizing.has_plain_attention(model)
    length = asked if isinstance(asked, int) else sizing.context_length(model) if asked is None else 1
    length = max(1, length or 1) if is_plain else 1
    if likely >= length:
        return
    # The version in which vLLM went from 0.9 to 0.92 is not known.
    largest_share = share or max(0.92, sizing.default_share(facts))
    at_best = sizing.cache_tokens({**settings, "gpu_memory_utilization": largest_share}, facts, overhead=0) or 0
    is_sure = at_best < length and not sizing.changes_memory_use(settings)
    gpus, heads, share = (
        sizing.gpus_a_replica(settings, facts),
        sizing.attention_heads(model) or 1,
        share or sizing.default_share(facts),
    )
    wider = (
        n for n in (2, 4, 8) if n > gpus and heads % n == 0 and (sizing.cache_tokens(settings, facts, n) or 0) >= length
    )
    fixes = [f"set max_model_len={sizing.length_that_fits(likely)}"] if likely >= 512 else []
    if (more := next(wider, None)) is not None:
        fixes.append(f"use {more} GPUs (spark.executor.resource.gpu.amount={more}, tensor_parallel_size={more})")
    for size in range(spec.group_size + 1, _LARGEST_GROUP + 1):
        split = {"tensor_parallel_size": len(facts.gpus), "pipeline_parallel_size": size}
        if (sizing.cache_tokens({**settings, **split}, facts) or 0) >= max(length, _USEFUL_CONTEXT):
            fixes.append(f"spread it over several executors with executors_per_server={size}")
            break
    if share < sizing.share_that_fits(facts, spec):
        fixes.append(f"raise gpu_memory_utilization to {sizing.share_that_fits(facts, spec):g}")
    room = f"room for about {likely:,} tokens of KV cache, and one request can need {length:,}"
    co_tenants = [claim for gpu in facts.gpus for claim in sizing.co_tenants(gpu, facts)]
    yield (error if is_sure else warning)(
        f"{_gib(model.weight_bytes or 0)} of weights at gpu_memory_utilization={share:g} "
        f"{'leave' if is_sure else 'may leave'} {room if likely > 0 else 'no room for a KV cache'}. "
        f"To fit, {', or '.join(fixes or ['use a quantized or smaller model'])}."
        + (f" {sizing.how_to_stop(co_tenants, spec.application)}" if co_tenants else "")
    )


def host_memory(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    needed: float = _PROCESS_BYTES * (
        int(_settings(spec, facts).get("api_server_count") or 1) + max(1, len(facts.gpus))
    )
    if facts.on_cpu and facts.model:
        settings = _settings(spec, facts)
        weights = sizing.loaded_sizes(settings, facts.model)[0]
        needed = _PROCESS_BYTES + weights + float(settings.get("VLLM_CPU_KVCACHE_SPACE", 0)) * GIB
        if facts.memory_bytes and needed > facts.memory_bytes and not facts.is_running:
            others = sizing.how_to_stop(list(facts.neighbours), spec.application) if facts.neighbours else ""
            yield (error if weights > facts.memory_bytes else warning)(
                f"The server needs about {_gib(needed)} and the host has {_gib(facts.memory_bytes)} free. "
                f"Use a smaller model or a larger host. {others}".strip()
            )
    if cluster.manager in ("yarn", "k8s"):
        factor = cluster.number("spark.executor.memoryOverheadFactor") or (0.4 if cluster.manager == "k8s" else 0.1)
        default = max(384 << 20, factor * (cluster.size("spark.executor.memory") or GIB))
        overhead = cluster.size("spark.executor.memoryOverhead") or default
        if overhead < needed:
            yield warning(
                f"vLLM needs about {_gib(needed)} outside the JVM and the container allows {_gib(overhead)}, so "
                f"it may be killed. Set spark.executor.memoryOverhead={math.ceil(needed / GIB) + 4}g."
            )


def address_space(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    limit = facts.address_space_bytes
    if limit and limit < 1024 * GIB:
        # torch and its libraries alone map several GiB; CUDA reserves far more than it uses.
        is_sure = facts.engine and limit < (4 if facts.on_cpu else 8) * GIB
        yield (error if is_sure else warning)(
            f"Python workers may map {_gib(limit)}, and vLLM inherits that limit. Unset "
            "spark.executor.pyspark.memory, and add its amount to spark.executor.memoryOverhead."
        )


def shared_memory(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    if sizing.gpus_wanted(spec.engine_args, len(facts.gpus)) < 2 or facts.on_cpu:
        return
    if facts.shm_bytes is None:
        yield skipped("The size of /dev/shm cannot be read.")
    elif facts.shm_bytes < GIB:
        is_sure = facts.shm_bytes <= 64 << 20 and "NCCL_SHM_DISABLE" not in spec.env and not facts.is_running
        yield (error if is_sure else warning)(
            f"/dev/shm has {facts.shm_bytes >> 20} MiB free, and tensor parallelism needs about a GiB. Mount an "
            "emptyDir with medium Memory there (spark.kubernetes.executor.podTemplateFile), or use --shm-size=8g."
        )


def disk(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    wanted = facts.model.download_bytes if facts.model else 0
    if wanted and facts.disk_bytes is not None and wanted > facts.disk_bytes:
        yield error(
            f"The download is {_gib(wanted)} and the cache's disk has {_gib(facts.disk_bytes)} free. "
            "Pass env={'HF_HOME': ...} with a folder on a larger disk."
        )


CHECKS = (gpu_memory, model_fit, host_memory, address_space, shared_memory, disk)
