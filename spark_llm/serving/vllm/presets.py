"""Settings chosen from the model and the hardware. The user's own `engine_args` and `env` always win.

A preset needs evidence that it beats vLLM's own choice on that version and card.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from spark_llm.serving.executor.host.facts import HostFacts, ModelFacts
from spark_llm.serving.executor.host.gpus import Gpu
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import sizing, versions
from spark_llm.serving.vllm.identity import thinking_of
from spark_llm.serving.vllm.thinking import Thinking

_AS_GOOD_AS_EMPTY = 0.96
CPU_CAPACITY = 64
CPU_CONTEXT = 8192
_CPU_TOKENS_A_STEP = 2048
_CORES_AN_API_SERVER = 4
_MOST_API_SERVERS = 4
ENGINE_PATIENCE = 7 * 24 * 3600
"""Seconds for vLLM's own timeouts. They go by the clock, so only ours, which go by progress, may end a server."""
_TIMEOUTS_BETWEEN_PROCESSES = (
    "distributed_timeout_seconds",
    "cpu_distributed_timeout_seconds",
    "data_parallel_coordinator_startup_timeout_seconds",
)


@dataclass(frozen=True)
class Preset:
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name}: " + ", ".join(f"{k}={v}" for k, v in {**self.args, **self.env}.items())


def is_gpt_oss(spec: ServerSpec, facts: HostFacts) -> bool:
    return thinking_of(spec, facts.model) is Thinking.HARMONY


def _reasoning_parser(spec: ServerSpec, facts: HostFacts) -> str | None:
    thinking, model = thinking_of(spec, facts.model), facts.model or ModelFacts()
    if thinking is Thinking.HARMONY:
        return "openai_gptoss"
    if thinking is Thinking.ALWAYS and "[THINK]" not in model.chat_template:
        return "deepseek_r1"
    if thinking is Thinking.UNKNOWN:
        return "qwen3" if re.search(r"qwen3(?!.*(instruct|embed|rerank|base|coder))[^/]*$", spec.model, re.I) else None
    return "qwen3" if thinking is Thinking.OPTIONAL and "qwen3" in model.config.get("model_type", "") else None


def presets_for(spec: ServerSpec, facts: HostFacts) -> list[Preset]:
    """Returns the presets that apply, without the settings that the user or an earlier preset has made."""
    taken = {*spec.engine_args, *spec.env, *facts.variables}
    applied = []
    for preset in (*_for_hardware(spec, facts), *_for_model(spec, facts)):
        args = {name: value for name, value in preset.args.items() if name not in taken}
        env = {name: value for name, value in preset.env.items() if name not in taken}
        taken.update(args, env)
        if args or env:
            applied.append(Preset(preset.name, args, env))
    return applied


def _for_hardware(spec: ServerSpec, facts: HostFacts) -> Iterator[Preset]:
    version = facts.engine_version
    split = sizing.parallelism(spec, len(facts.gpus))
    if spec.group_size > 1:
        yield Preset("group", {name: split[name] for name in ("tensor_parallel_size", "pipeline_parallel_size")})
    if facts.engine and sizing.gpus_wanted(split, len(facts.gpus)) > 1:
        known = [name for name in _TIMEOUTS_BETWEEN_PROCESSES if name in facts.engine.options]
        yield Preset("timeouts", dict.fromkeys(known, ENGINE_PATIENCE))
    if facts.on_cpu:
        yield _cpu(spec, facts)
        return
    args: dict[str, Any] = {}
    if len(facts.gpus) > 1:
        args["tensor_parallel_size"] = sizing.tensor_parallelism(split, len(facts.gpus))
    fitting = sizing.share_that_fits(facts, spec)
    if wanted := sizing.pooling_bytes(spec, facts):
        args["gpu_memory_utilization"] = min(fitting, sizing.share_of(wanted, facts))
    elif any(_is_shared(gpu, spec, facts) for gpu in facts.gpus):
        args["gpu_memory_utilization"] = fitting
    yield Preset("gpus", args)
    if length := _context_that_fits({**args, **split}, facts):
        yield Preset("context", {"max_model_len": length})

    if (count := api_servers(spec, facts)) > 1:
        yield Preset("api-servers", {"api_server_count": count})

    if facts.vendor == "nvidia" and facts.engine and not facts.engine.has_flashinfer_kernels:
        yield Preset("no-nvcc", env={"VLLM_USE_FLASHINFER_SAMPLER": "0"})

    lacks_bfloat16 = any(gpu.capability and gpu.capability < 8 for gpu in facts.gpus)
    lacks_bfloat16 &= not versions.has(version, "falls_back_to_float16")
    config = facts.model.text_config if facts.model else {}
    # vLLM refuses float16 for these, and picks float32 by itself.
    overflows = str(config.get("model_type")).startswith(("gemma2", "gemma3", "glm4", "plamo2"))
    if lacks_bfloat16 and not overflows and (not facts.model or sizing.stored_dtype(facts.model) in (None, "bfloat16")):
        yield Preset("no-bfloat16", {"dtype": "float16"})
    if facts.vendor == "hygon":
        triton = {} if versions.has(version, "structured_outputs") else {"VLLM_USE_TRITON_FLASH_ATTN": "1"}
        yield Preset("hygon-dcu", {"dtype": "float16"}, triton)


def _is_shared(gpu: Gpu, spec: ServerSpec, facts: HostFacts) -> bool:
    has_others = sizing.co_tenants(gpu, facts) or facts.reserved.keys() - {spec.key}
    return bool(has_others) or sizing.share_left(gpu, facts, spec) < _AS_GOOD_AS_EMPTY


def _context_that_fits(settings: dict[str, Any], facts: HostFacts) -> int | str | None:
    """Returns the value for max_model_len, or None to leave it unset.

    Left to itself, vLLM refuses to start if one request of the model's whole context would not fit.
    """
    model = facts.model
    # An encoder has no KV cache, and some take any max_model_len as a wish for more than they were trained on.
    if not facts.engine or not model or not sizing.has_kv_cache(model):
        return None
    if versions.has(facts.engine.version, "automatic_context"):
        return "auto"
    is_known = sizing.has_plain_attention(model) and not sizing.changes_memory_use(settings)
    tokens = sizing.cache_tokens(settings, facts, overhead=2 * sizing.USUAL_OVERHEAD) if is_known else None
    return sizing.length_that_fits(tokens) if tokens and 1024 < tokens < (sizing.context_length(model) or 0) else None


def api_servers(spec: ServerSpec, facts: HostFacts) -> int:
    """Returns the number of API processes to start.

    One API process cannot feed a GPU with short rows. Only `vllm serve` starts more, and a wrapper may not be it.
    """
    engine = facts.engine
    can_start_more = (
        engine
        and versions.has_serve_command(engine.modules, engine.distribution)
        and versions.has(engine.version, "api_server_count")
    )
    if not can_start_more or facts.on_cpu or "data_parallel_size" in spec.engine_args:
        return 1
    return max(1, min(_MOST_API_SERVERS, (spec.executor_cores or facts.cores) // _CORES_AN_API_SERVER))


def _cpu(spec: ServerSpec, facts: HostFacts) -> Preset:
    model = facts.model or ModelFacts()
    version = facts.engine_version
    args: dict[str, Any] = {"max_num_seqs": CPU_CAPACITY, "enforce_eager": True}
    # In older builds the first request with a schema crashes the engine, unless its logits are float32.
    if not (facts.cpu_has_bfloat16 and versions.has(version, "cpu_grammars_in_bfloat16")):
        args["dtype"] = "float32"
    length = sizing.context_length(model) or 0
    if length > CPU_CONTEXT:
        length = args["max_model_len"] = CPU_CONTEXT
    if isinstance(spec.engine_args.get("max_model_len"), int):
        length = spec.engine_args["max_model_len"]
    # Only whole blocks are reused, and the CPU's own 128 tokens are more than most prompts share.
    if versions.has(version, "cpu_blocks_of_32") and sizing.has_plain_attention(model) and not model.is_pooling:
        args["block_size"] = 32
    one_context = (sizing.cache_bytes_a_token(model, 4) or 0) * length
    # Left to itself the engine pins every server to the first core and claims most of the memory.
    bind = "nobind" if versions.has(version, "unbound_cpu_threads") else "all"
    env = {"VLLM_CPU_OMP_THREADS_BIND": bind, "OMP_NUM_THREADS": str(facts.cores)}
    if spec.group_size > 1:  # eager mode skips the warm-up that gives a later stage its buffers
        args.update(enforce_eager=None, compilation_config={"mode": 1, "backend": "eager"})
        env["TORCHDYNAMO_DISABLE"] = "1"
    # With a seed, a prompt that is read in parts crashes the engine. To read it whole, a step must hold the context.
    given = {**args, **spec.engine_args}
    may_be_longer = "hf_overrides" in given or model.text_config.get("rope_scaling")
    is_known = given["max_model_len"] == length if "max_model_len" in given else not may_be_longer
    if length > 0 and is_known and not model.is_pooling and "max_num_batched_tokens" not in given:
        args.update(enable_chunked_prefill=False, max_num_batched_tokens=max(length, _CPU_TOKENS_A_STEP))
    # A separate worker process, and threads that spin while they wait, take cores from the model and from Spark.
    env.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_WAIT_POLICY="PASSIVE")
    if "kv_cache_memory_bytes" not in spec.engine_args:
        env["VLLM_CPU_KVCACHE_SPACE"] = str(max(1, math.ceil(2 * one_context / sizing.GIB)))
    return Preset("cpu", args, env)


def _for_model(spec: ServerSpec, facts: HostFacts) -> Iterator[Preset]:
    version = facts.engine_version
    if facts.model and facts.model.is_pooling and "generate" not in spec.engine_args.values():
        if versions.has(version, "runner_flag") and "task" not in spec.engine_args:
            yield Preset("pooling", {"runner": "pooling"})
        return
    gpt_oss = is_gpt_oss(spec, facts)
    if gpt_oss:
        yield from _gpt_oss(spec, facts, version)
    if parser := _reasoning_parser(spec, facts):
        if versions.has(version, "reasoning_without_enable_flag"):
            # gpt-oss's own parser came later than the model; until then vLLM parts the channels itself.
            if not gpt_oss or versions.has(version, "structured_outputs"):
                yield Preset("reasoning", {"reasoning_parser": parser})
        elif versions.has(version, "reasoning_parser") and parser == "deepseek_r1":
            yield Preset("reasoning", {"reasoning_parser": parser, "enable_reasoning": True})
    if not any(name.startswith(("guided_decoding", "structured_outputs")) for name in spec.engine_args):
        yield Preset("json-spacing", versions.json_spacing_arguments(version))


def _gpt_oss(spec: ServerSpec, facts: HostFacts, version: str | None) -> Iterator[Preset]:
    is_ampere = any(gpu.capability and 8 <= gpu.capability < 9 for gpu in facts.gpus)
    if is_ampere and not versions.has(version, "ampere_picks_triton"):
        yield Preset("gpt-oss", env={"VLLM_ATTENTION_BACKEND": "TRITON_ATTN_VLLM_V1"})
    if facts.model and facts.model.vocabulary_folder:
        yield Preset("gpt-oss-vocabulary", env={"TIKTOKEN_ENCODINGS_BASE": facts.model.vocabulary_folder})
