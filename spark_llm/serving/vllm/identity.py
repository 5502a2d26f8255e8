"""What decides a server's answers: its model's files, and the options of `vllm serve` that are not about speed."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spark_llm.serving.executor.host import adapters
from spark_llm.serving.executor.host.facts import ModelFacts
from spark_llm.serving.executor.host.model_files import (
    OF_ANOTHER_KIND,
    content_hash,
    describe,
    loadable_files,
    module_folders,
)
from spark_llm.serving.executor.host.repositories import tokenizer_commit
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.transport.messages import OF_FILES, SIMULATED, ServerInfo

_MOST_EARLIER_LISTS = 16
# An option that is not known to be harmless counts. Taking one off or putting one on changes checkpoint keys.
_SPEED_OR_SERVING = re.compile(
    "|".join(
        (
            # Memory and scheduling. A checkpoint has its own rule for answers that met max_model_len.
            r"(gpu|device)_memory_utilization|kv_cache_memory_bytes|max_model_len|block_size|swap_space|cpu_offload_\w+",
            r"max_num_\w+|num_gpu_blocks_override|async_scheduling|scheduling_policy|scheduler_\w+|performance_mode",
            r"(enable|disable)_(prefix_caching|chunked_prefill|sleep_mode|expert_parallel|custom_all_reduce)",
            r"prefix_caching_hash_algo|long_prefill_token_threshold|kv_offloading_\w+|mm_processor_cache_\w+",
            # Kernels and parallelism
            r"enforce_eager|compilation_config|optimization_level|\w*cudagraph\w*|attention_backend|speculative_config",
            r"\w+_parallel_\w+|distributed_\w+|numa_bind\w*",
            # Loading
            r"download_dir|hf_token|safetensors_\w+|use_tqdm_on_load|enable_lora|max_(cpu_)?loras|max_lora_rank",
            # The HTTP server
            r"host|port|api_key|served_model_name|api_server_count|renderer_num_workers|root_path|max_logprobs",
            r"allowed_\w+|allow_credentials|ssl_\w+|disable_fastapi_docs|enable_prompt_tokens_details",
            r"(enable|disable)_log_\w+|\w*uvicorn\w*|log_\w+|max_log_len|otlp_traces_endpoint|collect_detailed_traces",
        )
    )
)


@dataclass(frozen=True)
class ModelProfile:
    identity: str
    thinking: Thinking
    variant: str
    commit: str | None
    adapters: tuple[tuple[str, str], ...] = ()
    identity_problem: str = ""
    identities_with_adapters: tuple[str, ...] = ()

    def applied_to(self, info: ServerInfo) -> ServerInfo:
        return replace(
            info,
            identity=self.identity,
            variant=info.variant or self.variant,
            commit=self.commit,
            adapters=self.adapters,
            identity_problem=self.identity_problem,
            identities_with_adapters=self.identities_with_adapters,
        )


def options_that_count(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in engine_args.items()
        if value is not None and not _SPEED_OR_SERVING.fullmatch(name.split(".")[0].removeprefix("no_"))
    }


def profile(spec: ServerSpec, probed: ModelFacts | None) -> ModelProfile:
    """Returns the model's identity and its way of thinking.

    Under `command` nothing is probed, but a model that is a folder can still be read.
    """
    is_folder = os.path.exists(spec.model)
    model = probed or (ModelFacts(**describe(spec.model, None, None)) if is_folder else ModelFacts())
    options = _with_paths_replaced(options_that_count(spec.engine_args), content_hash)
    modules = options.pop("lora_modules", None)

    def identity(**more: Any) -> str:
        described = [model.identity or spec.model, {**options, **more}]
        return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()

    # Release 0.1.0 had the whole list in the identity, and a list grows at its end.
    lists = [] if modules is None else [modules]
    if isinstance(spec.engine_args.get("lora_modules"), list | tuple):
        lists += [modules[:count] for count in reversed(range(1, min(len(modules), _MOST_EARLIER_LISTS)))]
    variant = SIMULATED if spec.is_simulated else model.modules_hash + tokenizer_commit(spec)
    return ModelProfile(
        identity(),
        thinking_of(spec, model),
        variant,
        model.identity and model.identity.rpartition("@")[2],
        tuple((str(one.get("name")), _version(adapters.source_of(one), spec)) for one in adapters.listed(spec)),
        _identity_problem(model),
        tuple(identity(lora_modules=one) for one in lists),
    )


def _version(source: str, spec: ServerSpec) -> str:
    """Returns what tells an adapter from a retrained one: its commit, or else a hash of its files or of its name."""
    if source in spec.commits:
        return spec.commits[source]
    found = json.dumps(_with_paths_replaced(source, content_hash))
    return OF_FILES + hashlib.sha256(found.encode()).hexdigest()[:16]


def _identity_problem(model: ModelFacts) -> str:
    """Returns why a folder or a repository has no identity. A model from anywhere else has only its name."""
    is_unread = model.problem in ("unreadable", "rate_limited") and model.detail != OF_ANOTHER_KIND
    return model.detail or "it could not be read" if is_unread and not model.identity else ""


def thinking_of(spec: ServerSpec, model: ModelFacts | None) -> Thinking:
    template = model.chat_template if model else ""
    if given := spec.engine_args.get("chat_template"):
        template = Path(given).read_text("utf-8") if os.path.isfile(given) else str(given)
    config = model.config if model else {}
    if not template and not config:
        return Thinking.from_name(spec.model)
    return Thinking.from_files(config.get("model_type"), template)


def file_stamps(spec: ServerSpec) -> object:
    """Changes when a local file of the model, of an adapter or of another option does. It reads none of them."""

    def stamps(path: Path) -> object:
        return [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns)
            for folder in (path, *module_folders(path))
            for file in loadable_files(folder)
        ]

    return _with_paths_replaced([spec.model, options_that_count(spec.engine_args)], stamps), spec.commits


def _with_paths_replaced(value: Any, read: Callable[[Path], object]) -> Any:
    """Replaces each path in an option by what `read` gives for it.

    A path stays the same when what it holds changes. An adapter is given as name=path, or as JSON.
    """
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return {str(key): _with_paths_replaced(item, read) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_paths_replaced(item, read) for item in value]
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        for name, path in (("", text), text.partition("=")[::2]):
            with suppress(OSError):
                if os.path.exists(path):
                    return [name, read(Path(path))]
    return value
