"""The engine's command line and environment, as a function of the spec and the host's facts."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from spark_llm.errors import ConfigError
from spark_llm.serving.executor.host import adapters, repositories
from spark_llm.serving.executor.host.facts import HostFacts
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import sizing, versions
from spark_llm.serving.vllm.presets import ENGINE_PATIENCE, Preset, presets_for
from spark_llm.transport.messages import Address

# These go by environment, where other users cannot read them.
_SECRET_OPTIONS = ("api_key", "hf_token")
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")


@dataclass(frozen=True)
class Member:
    """One engine of a group."""

    rank: int
    master_host: str
    master_port: int
    own_address: str
    interface: str | None


@dataclass(frozen=True)
class Place:
    """What sets one server apart from the others on its host."""

    socket: str
    port: int
    internal_port: int
    cache_slot: int
    api_key: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    """For a port that was given no key."""
    member: Member | None = None
    adapter_folders: Mapping[str, str] = field(default_factory=dict)
    adapter_rank: int | None = None


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str] = field(repr=False)
    address: Address
    public_url: str | None
    capacity: int
    share: float | None
    presets: list[Preset]


def listens_on_port(spec: ServerSpec, facts: HostFacts) -> bool:
    asked = spec.keyless or any(spec.engine_args.get(name) is not None for name in ("host", "port"))
    return asked or not versions.has(facts.engine_version, "uds")


def plan_launch(spec: ServerSpec, facts: HostFacts, inherited: Mapping[str, str], place: Place) -> Launch:
    engine, version = facts.engine, facts.engine_version
    if problem := facts.run_folder_problem or facts.gpu_problem:
        raise ConfigError(problem)
    if engine and engine.problem:
        raise ConfigError(f"{engine.python} {engine.problem}. Pass python= an interpreter that has vLLM.")
    presets = presets_for(spec, facts)
    args: dict[str, Any] = versions.quiet_arguments(version)
    if engine and "disable_uvicorn_access_log" in engine.options:
        args["disable_uvicorn_access_log"] = True
    environment = {**inherited, **_own_variables(facts, inherited, place)}
    for preset in presets:
        args.update(preset.args)
        environment.update(preset.env)
    args.update(adapters.engine_options(spec, place.adapter_rank, on_cpu=facts.on_cpu))
    args.update(_translated(spec, facts), **repositories.pinned_arguments(spec, place.adapter_folders))
    if member := place.member:
        args.update(_group_arguments(spec, member))
        environment.update(_group_variables(member, inherited))
    # Several processes of one engine would then try the same ports at the same time.
    is_data_parallel = (args.get("data_parallel_size") or 1) > 1
    if (is_data_parallel and not versions.has(version, "fixed_port_with_data_parallel")) or (
        member and not versions.has(version, "fixed_port_in_groups")
    ):
        del environment["VLLM_PORT"]
    environment.update({name: value for name, value in spec.env.items() if not name.endswith("VISIBLE_DEVICES")})
    share = args.get("gpu_memory_utilization")
    if (
        share is not None
        and share < sizing.least_share(spec, facts)
        and "gpu_memory_utilization" not in spec.engine_args
    ):
        co_tenants = [claim for gpu in facts.gpus for claim in sizing.co_tenants(gpu, facts)]
        fix = sizing.how_to_stop(co_tenants, spec.application) if co_tenants else "Free it, or shrink the RAPIDS pool."
        raise ConfigError(f"The GPU's memory is taken. {fix}")

    if member and member.rank:
        address, public_url = Address("http://localhost", place.socket), None  # nothing listens there
    elif listens_on_port(spec, facts):
        host = args.get("host") or "127.0.0.1"
        args.update(host=host, port=place.port)
        if not spec.keyless:
            environment.setdefault("VLLM_API_KEY", place.api_key)
        near, far = {"0.0.0.0": ("127.0.0.1", facts.host), "::": ("::1", facts.host)}.get(host, (host, host))
        address = Address(_url(near, place.port), api_key=environment.get("VLLM_API_KEY"))
        public_url = _url(far, place.port)
    else:
        args["uds"] = place.socket
        address, public_url = Address("http://localhost", place.socket, environment.get("VLLM_API_KEY")), None

    if engine:
        start = versions.serve_arguments if member else partial(versions.launch_arguments, engine.modules)
        head = [engine.python, *start(engine.distribution, spec.model)]
    else:
        head = [*(spec.command or ()), spec.model]
    command = head + flags(args, version)
    return Launch(command, environment, address, public_url, sizing.sequences(args, facts), share, presets)


def _group_arguments(spec: ServerSpec, member: Member) -> dict[str, Any]:
    args: dict[str, Any] = {"nnodes": spec.group_size, "node_rank": member.rank, "distributed_executor_backend": "mp"}
    args.update(master_addr=member.master_host, master_port=member.master_port)
    return {**args, "headless": True, "api_server_count": None, "host": None, "port": None} if member.rank else args


def _group_variables(member: Member, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns variables that keep the engines' ports to the driver's network, as far as vLLM allows."""
    variables = {"VLLM_HOST_IP": member.own_address}
    if member.interface:
        variables.update(GLOO_SOCKET_IFNAME=member.interface, NCCL_SOCKET_IFNAME=f"={member.interface}")
    return {name: inherited.get(name, value) for name, value in variables.items()}


def flags(args: Mapping[str, Any], version: str | None) -> list[str]:
    """Writes options as flags, with dashes and whole JSON strings, which every version takes.

    None leaves an option out.
    """
    words: list[str] = []
    for name, value in args.items():
        option, dot, key = name.partition(".")
        flag = f"--{option.replace('_', '-')}{dot}{key}"
        if value is None or name in _SECRET_OPTIONS:
            continue
        if value is True:
            words.append(flag)
        elif value is False:
            if versions.can_negate(version, name):
                words.append(f"--no-{flag[2:]}")
        elif isinstance(value, list | tuple) and name not in _JSON_LISTS:
            words += [flag, *map(_word, value)] if value else []
        else:
            word = _word(value)
            words += [f"{flag}={word}"] if word.startswith("-") else [flag, word]
    return words


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list | tuple) else str(value)


def _translated(spec: ServerSpec, facts: HostFacts) -> dict[str, Any]:
    version, options = (facts.engine.version, facts.engine.options) if facts.engine else (None, [])
    args = dict(versions.own_spelling(name, value, options) for name, value in spec.engine_args.items())
    # Only the adapter for NVIDIA's example carries an old option over; elsewhere the check names it.
    if spec.keyless and "task" in args and versions.has(version, "runner_flag"):
        task = args.pop("task")
        if task != "auto":
            args.setdefault("runner", "generate" if task == "generate" else "pooling")
    elif spec.keyless and not versions.has(version, "task_flag"):
        args.pop("task", None)
    return args


def cache_root(inherited: Mapping[str, str]) -> str:
    home = inherited.get("XDG_CACHE_HOME") or os.path.join(inherited.get("HOME", "/tmp"), ".cache")
    return inherited.get("VLLM_CACHE_ROOT", f"{home}/spark_llm")


def _own_variables(facts: HostFacts, inherited: Mapping[str, str], place: Place) -> dict[str, str]:
    # A slot's caches outlast the job and the pod, so the next start need not compile again. The first slot is the
    # root itself, which an image may have filled.
    cache = cache_root(inherited) + (f"/slot-{place.cache_slot}" if place.cache_slot else "")
    variables = {
        "VLLM_PORT": str(place.internal_port),
        "VLLM_CACHE_ROOT": cache,
        "TORCHINDUCTOR_CACHE_DIR": inherited.get("TORCHINDUCTOR_CACHE_DIR", f"{cache}/inductor"),
        "TRITON_CACHE_DIR": inherited.get("TRITON_CACHE_DIR", f"{cache}/triton"),
        "VLLM_RPC_BASE_PATH": os.path.dirname(place.socket),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(ENGINE_PATIENCE),
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(ENGINE_PATIENCE),
        "PYTHONUNBUFFERED": "1",
    }
    if not versions.has(facts.engine_version, "no_iteration_timeout"):
        variables["VLLM_ENGINE_ITERATION_TIMEOUT_S"] = str(ENGINE_PATIENCE)
    # The platform's path may lead to another CUDA. Parts of cuBLAS would then come from each.
    if facts.engine and facts.engine.cuda_library_folders and inherited.get("LD_LIBRARY_PATH"):
        folders = [*facts.engine.cuda_library_folders, inherited["LD_LIBRARY_PATH"]]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    devices = ",".join(gpu.device for gpu in facts.gpus)
    if devices or facts.vendor:
        variables["CUDA_VISIBLE_DEVICES"] = devices
        # Our indexes are in the driver's order; CUDA's own puts the fastest card first.
        variables["CUDA_DEVICE_ORDER"] = inherited.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if facts.vendor in ("amd", "hygon") or "HIP_VISIBLE_DEVICES" in inherited:
        variables["HIP_VISIBLE_DEVICES"] = devices
    return variables


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
