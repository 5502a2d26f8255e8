"""What an executor knows about its host, engine and model. Checks and presets are functions of this."""

from __future__ import annotations

import json
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import psutil

from spark_llm.errors import ConfigError
from spark_llm.serving.executor.host import adapters, run_folder
from spark_llm.serving.executor.host.environment import engine_python, inherited_environment
from spark_llm.serving.executor.host.executor import Executor
from spark_llm.serving.executor.host.gpus import Gpu, choose_gpus, read_hardware
from spark_llm.serving.executor.host.ports import public_addresses
from spark_llm.serving.executor.host.run_folder import Claim
from spark_llm.serving.spec import Lease, ServerSpec

_PROBE_SECONDS = 20
_POOLING_SUFFIXES = ("BertModel", "RobertaModel", "ForSequenceClassification")


@dataclass(frozen=True)
class EngineFacts:
    python: str
    problem: str | None = None
    version: str | None = None
    distribution: str = "vllm"
    modules: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    architectures: list[str] = field(default_factory=list)
    model_types: list[str] = field(default_factory=list)
    torch: str | None = None
    torch_cuda: str | None = None
    torch_hip: str | None = None
    missing_build_tools: list[str] = field(default_factory=list)
    has_flashinfer_kernels: bool = True
    """Whether FlashInfer's sampler is installed in compiled form, or can be compiled."""
    cuda_library_folders: list[str] = field(default_factory=list)
    """Those of the CUDA packages that were installed with torch."""

    @property
    def is_cpu_build(self) -> bool:
        return "cpu" in self.distribution or "cpu" in (self.version or "")


@dataclass(frozen=True)
class ModelFacts:
    problem: str | None = None
    detail: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    weight_bytes: int | None = None
    download_bytes: int = 0
    identity: str | None = None
    modules_hash: str = ""
    """Of a sentence model's subfolders, such as 1_Pooling."""
    chat_template: str = ""
    cache_folder: str | None = None
    is_sentence_model: bool = False
    vocabulary_folder: str | None = None
    """Where a copy of gpt-oss's vocabulary lies; without one, vLLM downloads it at each start."""
    missing_weights: list[str] = field(default_factory=list)
    """The files that vLLM is sure to download."""

    @property
    def text_config(self) -> dict[str, Any]:
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def is_pooling(self) -> bool:
        names = self.config.get("architectures") or [""]
        return self.is_sentence_model or bool(names[0].endswith(_POOLING_SUFFIXES))


@dataclass(frozen=True)
class HostFacts:
    executor: str
    host: str
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str | None = None
    vendor: str | None = None
    driver: str | None = None
    driver_cuda: str | None = None
    engine: EngineFacts | None = None
    """None under `command`, which is never probed; so is `model`."""
    model: ModelFacts | None = None
    command_found: bool = True
    neighbours: tuple[Claim, ...] = ()
    is_running: bool = False
    """The executor already has a server of this spec."""
    cores: int = 1
    cpu_has_bfloat16: bool = False
    memory_bytes: int | None = None
    shm_bytes: int | None = None
    disk_bytes: int | None = None
    address_space_bytes: int | None = None
    variables: dict[str, str] = field(default_factory=dict)
    run_folder_problem: str | None = None
    host_gpus: int = 0
    public_addresses: tuple[str, ...] = ()
    adapters_without_config: tuple[str, ...] = ()
    reserved: Mapping[str, int] = field(default_factory=dict)
    """As in the Lease."""

    @property
    def on_cpu(self) -> bool:
        return self.engine is not None and self.engine.is_cpu_build

    @property
    def engine_version(self) -> str | None:
        return self.engine.version if self.engine else None


_VARIABLES = (
    "VLLM_ENABLE_CUDA_COMPATIBILITY",
    "TIKTOKEN_ENCODINGS_BASE",
    "HF_HUB_OFFLINE",
    "VLLM_CPU_KVCACHE_SPACE",
    "TRITON_CACHE_DIR",
    "VLLM_USE_FLASHINFER_SAMPLER",
)


@dataclass(frozen=True)
class Probes:
    """The facts that are slow to find."""

    engine: EngineFacts
    model: ModelFacts


def gather(lease: Lease, executor: Executor, patient: bool = False, known: Probes | None = None) -> HostFacts:
    """Gathers the facts of this host.

    A check can be skipped if a fact is slow to come. A launch cannot, so it is patient.
    """
    spec = lease.spec
    timeout = _PROBE_SECONDS * (6 if patient else 1)
    if problem := run_folder.problem():
        return HostFacts(executor.id, executor.host, run_folder_problem=problem)
    environment = inherited_environment(spec)
    engine = model = None
    if known:
        engine, model = known.engine, known.model
    elif spec.command is None:
        with ThreadPoolExecutor(1) as pool:
            probing = pool.submit(probe_model, spec, environment, timeout)
            engine, model = probe_engine(engine_python(spec), environment, timeout), probing.result()
    hardware = read_hardware()
    gpus: tuple[Gpu, ...] = ()
    gpu_problem = None
    try:
        variables = {**executor.unscoped(os.environ), **spec.env}
        gpus = choose_gpus(hardware, variables, spec.gpus_per_executor, executor.gpu_addresses)
    except ConfigError as error:
        gpu_problem = str(error)
    claims = run_folder.claims()
    own = [claim for claim in claims if (claim.spec_key, claim.executor) == (spec.key, executor.id)]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[1]
    return HostFacts(
        executor=executor.id,
        host=executor.host,
        gpus=gpus,
        gpu_problem=gpu_problem,
        vendor=hardware.vendor,
        driver=hardware.driver,
        driver_cuda=hardware.driver_cuda,
        engine=engine,
        model=model,
        command_found=not spec.command or bool(shutil.which(spec.command[0], path=environment.get("PATH"))),
        neighbours=tuple(claim for claim in claims if claim not in own),
        is_running=bool(own),
        cores=len(os.sched_getaffinity(0)),
        cpu_has_bfloat16="bf16" in Path("/proc/cpuinfo").read_text(),
        memory_bytes=psutil.virtual_memory().available,
        shm_bytes=_free_bytes("/dev/shm"),
        disk_bytes=_free_bytes(model.cache_folder) if model and model.cache_folder else None,
        address_space_bytes=None if address_space == resource.RLIM_INFINITY else address_space,
        variables={name: environment[name] for name in _VARIABLES if name in environment},
        host_gpus=len(hardware.gpus),
        public_addresses=public_addresses(),
        adapters_without_config=() if spec.command else adapters.without_config(spec),
        reserved=lease.reserved,
    )


def leave_probes(lease: Lease, executor: Executor, found: HostFacts, stamps: object) -> None:
    """Leaves a survey's probes for the launch that follows it. `stamps` are those of the files before the probes."""
    if found.engine and found.engine.version and found.model and not found.model.problem:
        note = json.dumps([lease.id, repr(stamps), asdict(Probes(found.engine, found.model))])
        executor.write_note(f"probes-{lease.spec.key}", note)


def take_probes(lease: Lease, executor: Executor, stamps: object) -> Probes | None:
    """Returns the probes of this lease's survey, once, and only if the model's files are as they were."""
    name = f"probes-{lease.spec.key}"
    note = executor.read_note(name)
    executor.write_note(name)
    with suppress(ValueError):  # there is none, or another task is writing it
        lease_id, earlier_stamps, found = json.loads(note or "")
        if (lease_id, earlier_stamps) == (lease.id, repr(stamps)):
            return Probes(EngineFacts(**found["engine"]), ModelFacts(**found["model"]))
    return None


def probe_engine(python: str, environment: Mapping[str, str], timeout: float) -> EngineFacts:
    script = resources.files(__package__).joinpath("installed_vllm.py").read_text()
    try:
        return EngineFacts(**_run([python, "-"], script, environment, timeout))
    except subprocess.TimeoutExpired:
        return EngineFacts(python)
    except (OSError, ValueError) as error:
        return EngineFacts(python, f"cannot be run ({getattr(error, 'strerror', None) or error})")


def probe_model(spec: ServerSpec, environment: Mapping[str, str], timeout: float) -> ModelFacts:
    args, commit = spec.engine_args, spec.commits.get(spec.model)
    question = "describe", spec.model, args.get("revision"), args.get("download_dir"), commit
    try:
        found = ask_about_files(question, environment, timeout)
    except subprocess.TimeoutExpired:
        found = {"problem": "unreadable", "detail": f"no answer in {timeout:g} s"}
    except (OSError, ValueError) as error:
        found = {"problem": "unreadable", "detail": str(error)}
    return ModelFacts(**{**found, **({"identity": f"{spec.model}@{commit}"} if commit else {})})


def ask_about_files(
    question: Sequence[object], environment: Mapping[str, str], timeout: float | None
) -> dict[str, Any]:
    """Calls a function of `model_files` in a process of its own, since the Hub's client reads its variables once."""
    ours = {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    return _run(
        [sys.executable, "-m", "spark_llm.serving.executor.host.model_files"],
        json.dumps(question, default=str),
        ours,
        timeout,
    )


def _run(command: list[str], text: str, environment: Mapping[str, str], timeout: float | None) -> dict[str, Any]:
    done = subprocess.run(
        command, input=text, env=environment, capture_output=True, text=True, timeout=timeout, check=False
    )
    if done.returncode or not done.stdout.strip():
        raise ValueError((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:200])
    return dict(json.loads(done.stdout.strip().splitlines()[-1]))


def _free_bytes(folder: str) -> int | None:
    for path in (Path(folder), *Path(folder).parents):
        try:
            return shutil.disk_usage(path).free
        except OSError:
            continue
    return None
