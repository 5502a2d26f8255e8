"""Arithmetic on a model's config and a GPU's memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from spark_llm.serving.executor.host.facts import HostFacts, ModelFacts
from spark_llm.serving.executor.host.gpus import Gpu
from spark_llm.serving.executor.host.run_folder import Claim
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import versions

GIB = 1 << 30
DEFAULT_SHARE = 0.9
"""vLLM's own is at least this."""
# Activations, CUDA graphs and buffers. Qwen2.5-14B at 0.5 of an 80 GB card left 1.6 GiB to them.
USUAL_OVERHEAD = 1.6 * GIB
SEQUENCES = 256
SMALLEST_SHARE = 0.1
# An embedding model holds a text in its KV cache for only a step or two.
_POOLING_CACHE_TOKENS = 32_768
_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
# With any of these the cache is smaller than layers x heads x size, by an amount that we cannot tell.
_UNUSUAL_ATTENTION = (
    *("kv_lora_rank", "attention_chunk_size", "hybrid_override_pattern", "attn_layer_period", "block_configs"),
    *("full_attention_interval", "layers_block_type", "full_attn_idxs", "num_kv_shared_layers", "auto_map"),
)
_SAVES_MEMORY = ("quantization", "cpu_offload_gb", "kv_cache_memory_bytes", "hf_overrides", "language_model_only")


def gpus_wanted(args: Mapping[str, Any], visible: int) -> int:
    tensor, pipeline, data = (args.get(name) for name in _PARALLELISM)
    others = (pipeline or 1) * (data or 1)
    return int((tensor or max(1, visible // others)) * others)


def tensor_parallelism(args: Mapping[str, Any], visible: int) -> int:
    return gpus_wanted(args, visible) // int((args.get(_PARALLELISM[1]) or 1) * (args.get(_PARALLELISM[2]) or 1))


def parallelism(spec: ServerSpec, visible: int) -> dict[str, Any]:
    """Returns `engine_args`, with a group's defaults: tensor parallelism inside an executor, and a pipeline across
    them.
    """
    args, each = dict(spec.engine_args), max(1, visible)
    if spec.group_size > 1:
        total, stages = each * spec.group_size, args.get("pipeline_parallel_size")
        tensor = args.get("tensor_parallel_size") or (max(1, total // stages) if stages else each)
        args.update(tensor_parallel_size=tensor, pipeline_parallel_size=stages or max(1, total // tensor))
    return args


def _first(config: Mapping[str, Any], *names: str) -> int | None:
    return next((config[name] for name in names if isinstance(config.get(name), int) and config[name]), None)


def attention_heads(model: ModelFacts) -> int | None:
    return _first(model.text_config, "num_attention_heads", "n_head")


def context_length(model: ModelFacts) -> int | None:
    return _first(model.text_config, "max_position_embeddings", "n_positions", "seq_length", "max_seq_len")


def stored_dtype(model: ModelFacts) -> str | None:
    return model.text_config.get("torch_dtype") or model.text_config.get("dtype")


def cache_bytes_a_token(model: ModelFacts, value_bytes: int, tensor: int = 1) -> int | None:
    """Returns the bytes of KV cache that a token takes on each GPU.

    A KV head is copied, not split, when there are more GPUs than heads.
    """
    config, heads = model.text_config, attention_heads(model)
    layers, width = _first(config, "num_hidden_layers", "n_layer"), _first(config, "hidden_size", "n_embd")
    if not (heads and layers and width):
        return None
    kv_heads = 1 if config.get("multi_query") else _first(config, "num_key_value_heads", "num_kv_heads") or heads
    size = _first(config, "head_dim") or width // heads
    return 2 * layers * max(1, kv_heads // tensor) * size * value_bytes


def has_plain_attention(model: ModelFacts) -> bool:
    config = model.text_config
    return not (
        any(config.get(name) for name in _UNUSUAL_ATTENTION)
        or any("mamba" in name or name.startswith(("ssm", "linear_")) for name in config)
        or (config.get("sliding_window") and config.get("use_sliding_window", True))
        or set(config.get("layer_types") or ()) - {"full_attention"}
    )


def changes_memory_use(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(name) for name in _SAVES_MEMORY)


def loaded_sizes(settings: Mapping[str, Any], model: ModelFacts) -> tuple[float, int]:
    """Returns the bytes of the weights as loaded, and of one value in the cache."""
    width = 4 if str(settings.get("dtype")) in ("float32", "float") else 2
    stored = {"float32": 4, "float16": 2, "bfloat16": 2}.get(stored_dtype(model) or "", width)
    scale = 1 if model.config.get("quantization_config") else width / stored
    return (model.weight_bytes or 0) * scale, 1 if "8" in str(settings.get("kv_cache_dtype")) else width


def cache_tokens(
    settings: Mapping[str, Any], facts: HostFacts, gpus: int | None = None, overhead: float = USUAL_OVERHEAD
) -> int | None:
    """Returns how many tokens the KV cache will hold under plain attention, with the model on this many GPUs."""
    model = facts.model
    if not (model and model.weight_bytes and facts.gpus and all(gpu.total_bytes for gpu in facts.gpus)):
        return None
    gpus = gpus or gpus_a_replica(settings, facts)
    weights, width = loaded_sizes(settings, model)
    stages = settings.get("pipeline_parallel_size") or 1
    token = cache_bytes_a_token(model, width, max(1, gpus // stages))
    share = settings.get("gpu_memory_utilization") or default_share(facts)
    budget = min(gpu.total_bytes or 0 for gpu in facts.gpus) * share
    return None if token is None else int((budget - weights / gpus - overhead) * stages // token)


def gpus_a_replica(settings: Mapping[str, Any], facts: HostFacts) -> int:
    return gpus_wanted(settings, len(facts.gpus)) // int(settings.get("data_parallel_size") or 1)


def length_that_fits(tokens: int) -> int:
    return tokens * 95 // 100 // 256 * 256


def default_share(facts: HostFacts) -> float:
    """Returns vLLM's own choice of gpu_memory_utilization."""
    if versions.has(facts.engine_version, "takes_the_whole_card"):
        return 1.0
    return 0.92 if versions.has(facts.engine_version, "takes_92_percent") else DEFAULT_SHARE


def sequences(settings: Mapping[str, Any], facts: HostFacts) -> int:
    """Returns the most requests that the server works on at once. A running server does not tell."""
    are_large = [(gpu.total_bytes or 0) >= 70 * GIB and "a100" not in (gpu.name or "").lower() for gpu in facts.gpus]
    takes_more = facts.engine and versions.has(facts.engine.version, "large_cards_take_more")
    default = 1024 if takes_more and are_large and all(are_large) else SEQUENCES
    if settings.get("performance_mode") == "throughput":
        default *= 2
    return int(settings.get("max_num_seqs") or default) * int(settings.get("data_parallel_size") or 1)


def is_pooling(spec: ServerSpec, facts: HostFacts) -> bool:
    """Returns whether the server gives embeddings or scores."""
    ways = {spec.engine_args.get(name) for name in ("runner", "task")}
    is_declared = bool(ways & {"pooling", "embed", "score", "classify"})
    return is_declared or bool(facts.model and facts.model.is_pooling and "generate" not in ways)


def _card_bytes(facts: HostFacts) -> int:
    """Returns the memory of the smallest GPU, or 0 if that is not known."""
    return 0 if facts.on_cpu else min((gpu.total_bytes or 0 for gpu in facts.gpus), default=0)


def _least_pooling_bytes(spec: ServerSpec, facts: HostFacts) -> float | None:
    if not (is_pooling(spec, facts) and facts.model and facts.model.weight_bytes and _card_bytes(facts)):
        return None
    return loaded_sizes(spec.engine_args, facts.model)[0] / gpus_a_replica(spec.engine_args, facts) + USUAL_OVERHEAD


def pooling_bytes(spec: ServerSpec, facts: HostFacts) -> int | None:
    """Returns what an embedding or scoring model wants of each GPU. None for other models, or if it is not known."""
    least = _least_pooling_bytes(spec, facts)
    if least is None or facts.model is None:
        return None
    if asked := spec.engine_args.get("gpu_memory_utilization"):
        return round(float(asked) * _card_bytes(facts))
    if not has_kv_cache(facts.model):
        return round(least)
    length = spec.engine_args.get("max_model_len")
    tokens = max(_POOLING_CACHE_TOKENS, length if isinstance(length, int) else context_length(facts.model) or 0)
    width = loaded_sizes(spec.engine_args, facts.model)[1]
    token = cache_bytes_a_token(facts.model, width, gpus_a_replica(spec.engine_args, facts))
    return None if token is None else round(least + USUAL_OVERHEAD + tokens * token)


def has_kv_cache(model: ModelFacts) -> bool:
    """Returns False for an encoder, such as BERT."""
    return not model.is_pooling or "num_key_value_heads" in model.text_config


def share_of(size: float, facts: HostFacts) -> float:
    """Returns the share of a GPU that holds so many bytes, rounded up to a hundredth."""
    return math.ceil(round(100 * size / _card_bytes(facts), 6)) / 100


def least_share(spec: ServerSpec, facts: HostFacts) -> float:
    """Returns the share of a GPU below which the server is not started."""
    least = _least_pooling_bytes(spec, facts)
    return SMALLEST_SHARE if least is None else min(SMALLEST_SHARE, share_of(least, facts))


def co_tenants(gpu: Gpu, facts: HostFacts) -> list[Claim]:
    return [claim for claim in facts.neighbours if gpu.identity in claim.gpus]


def share_left(gpu: Gpu, facts: HostFacts, spec: ServerSpec) -> float:
    """Returns the share of a GPU's memory that is still to be had.

    Promises count as well as use: a pool or a server that is still starting has yet to take its part.
    """
    running = co_tenants(gpu, facts)
    promised = spec.rapids_share + sum(claim.share or DEFAULT_SHARE for claim in running)
    to_come = facts.reserved.keys() - {spec.key, *(claim.spec_key for claim in running)}
    if _card_bytes(facts):  # each needs room for its CUDA context too
        promised += sum(share_of(facts.reserved[key] + GIB, facts) for key in to_come)
    free = gpu.free_bytes / gpu.total_bytes if gpu.total_bytes and gpu.free_bytes is not None else 1.0
    return max(0.0, round(min(free, 1 - promised), 4))


def share_that_fits(facts: HostFacts, spec: ServerSpec) -> float:
    """Leaves a GiB, or 3%, for the CUDA context, which vLLM takes before it measures what is free."""
    shares = [
        share_left(gpu, facts, spec) - max(0.03, GIB / gpu.total_bytes if gpu.total_bytes else 0) for gpu in facts.gpus
    ]
    return max(0.0, math.floor(round(min([DEFAULT_SHARE, *shares]) * 100, 6)) / 100)


def how_to_stop(claims: list[Claim], application: str) -> str:
    names = ", ".join(
        dict.fromkeys(
            f"{claim.model} ({'this session' if claim.application == application else claim.application}, "
            f"pid {claim.pid}" + (f", gpu_memory_utilization={claim.share:g})" if claim.share else ")")
            for claim in claims
        )
    )
    return (
        f"Running there: {names}. Call stop() on that manager, or ServerManager.stop_all(spark) for every "
        "server of this session. To run both, give each a smaller gpu_memory_utilization. An embedding or scoring "
        "model needs none if you start it first, since it takes only what its weights need."
    )
