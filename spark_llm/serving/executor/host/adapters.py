"""The LoRA adapters that a server loads: how they are named, and what vLLM must be told about them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from spark_llm.errors import ConfigError
from spark_llm.serving.spec import ServerSpec

_RANKS_OF_VLLM = (8, 16, 32, 64, 128, 256, 320, 512)
_MOST_ON_THE_GPU = 8
_MOST_IN_MEMORY = 64


def as_engine_args(adapters: object, engine_args: Mapping[str, Any], model: str) -> dict[str, list[str]]:
    """Checks a manager's `adapters`, and returns the option of `vllm serve` that names them."""
    if adapters is None:
        return {}
    if not isinstance(adapters, Mapping):
        raise ConfigError(
            f"adapters must be a dict such as {{'support': '/adapters/support'}}, not a {type(adapters).__name__}."
        )
    if adapters and engine_args.get("lora_modules"):
        raise ConfigError("Name the adapters either in adapters= or in the engine's lora_modules, and not in both.")
    own_names = engine_args.get("served_model_name") or model
    for name, source in adapters.items():
        if not isinstance(source, str | os.PathLike) or not str(source).strip():
            raise ConfigError(f"The adapter {name!r} must be a Hugging Face repository or a folder, not {source!r}.")
        if not isinstance(name, str) or not name.strip() or name.startswith(("-", "{")) or "=" in name:
            raise ConfigError(f"An adapter's name must be a text without =, such as 'support', not {name!r}.")
        if name in ([own_names] if isinstance(own_names, str) else own_names):
            raise ConfigError(f"The adapter {name!r} has the name of the model itself. Give it another.")
    return {"lora_modules": [_entry(name, os.fspath(source)) for name, source in adapters.items()]} if adapters else {}


def _entry(name: str, source: str) -> str:
    """Returns name=source, or JSON where vLLM could not split that."""
    entry = f"{name}={source}"
    return json.dumps({"name": name, "path": source}) if "," in entry or "=" in source else entry


def listed(spec: ServerSpec) -> list[dict[str, Any]]:
    """Parses `lora_modules`, where an adapter is given as name=path or as JSON."""
    given = spec.engine_args.get("lora_modules") or []
    found = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        with suppress(ValueError):  # vLLM names the mistake
            if isinstance(entry, Mapping):
                found.append(dict(entry))
            elif str(entry).startswith("{"):
                found.append(json.loads(entry))
            else:
                found.append(dict(zip(("name", "path"), str(entry).split("=", 1), strict=True)))
    return found


def source_of(adapter: Mapping[str, Any]) -> str:
    return str(adapter.get("path") or "")


def names(spec: ServerSpec) -> tuple[str, ...]:
    return tuple(adapter["name"] for adapter in listed(spec))


def largest_rank(spec: ServerSpec, downloaded: Mapping[str, str]) -> int | None:
    """Returns the largest rank in the adapters' configs, or None if none can be read."""
    ranks = []
    for source in map(source_of, listed(spec)):
        with suppress(OSError, ValueError, KeyError, TypeError):  # the checks or vLLM name the mistake
            config = json.loads(Path(downloaded.get(source, source), "adapter_config.json").read_bytes())
            ranks += [int(config["r"]), *map(int, (config.get("rank_pattern") or {}).values())]
    return max(ranks, default=None)


def without_config(spec: ServerSpec) -> tuple[str, ...]:
    """Returns the folders that are named as adapters, and hold none on this host."""
    sources = map(source_of, listed(spec))
    folders = [source for source in sources if source.startswith(("/", ".", "~")) or os.path.exists(source)]
    return tuple(folder for folder in folders if not Path(folder, "adapter_config.json").is_file())


def engine_options(spec: ServerSpec, rank: int | None, *, on_cpu: bool) -> dict[str, Any]:
    """Returns the options that let vLLM serve the adapters. `rank` is the largest among them."""
    count = len(listed(spec))
    if not count:
        return {}
    options: dict[str, Any] = {"enable_lora": True}
    if rank:
        options["max_lora_rank"] = next((one for one in _RANKS_OF_VLLM if one >= rank), rank)
    # Each place on the GPU takes memory for the largest rank, whether it is used or not.
    affordable = max(1, _RANKS_OF_VLLM[-1] // options.get("max_lora_rank", 1))
    # On a CPU, vLLM applies the adapter in its last place to the rows that have none, so that place must stay free.
    places = count + 1 if on_cpu else min(count, _MOST_ON_THE_GPU, affordable)
    options["max_loras"] = min(places, spec.engine_args.get("max_cpu_loras") or places)
    on_the_gpu = spec.engine_args.get("max_loras") or options["max_loras"]
    options["max_cpu_loras"] = max(on_the_gpu, min(count, _MOST_IN_MEMORY))
    return options
