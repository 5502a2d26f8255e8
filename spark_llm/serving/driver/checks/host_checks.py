"""Checks of the software and the model on each executor, as pure functions of the facts gathered there."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from spark_llm.errors import did_you_mean
from spark_llm.serving.driver.checks import memory_checks
from spark_llm.serving.driver.checks.conf_checks import compare_gpus
from spark_llm.serving.driver.checks.report import Finding, error, skipped, warning
from spark_llm.serving.executor.host.facts import HostFacts
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import sizing, versions
from spark_llm.serving.vllm.presets import is_gpt_oss, presets_for
from spark_llm.spark.settings import ClusterSettings

Findings = Iterator[Finding]
_UNPROBED = "`command` is never probed."
_DRIVER_FOR_CUDA = {"12": 525, "13": 580}
# Below the first capability no version of vLLM has kernels; below the second only some have.
_QUANTIZATION_NEEDS = {"fp8": (7.5, 8.0), "mxfp4": (7.5, 8.0), "awq": (7.0, 7.5), "gptq": (6.0, 6.0)}


def vllm(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    engine = facts.engine
    if not facts.command_found and spec.command:
        yield error(f"{spec.command[0]} is not a program on the executor. Correct command=.")
    elif engine is None:
        yield skipped(f"{_UNPROBED} The engine, its options and the model are not checked.")
    elif engine.problem:
        yield error(
            f"{engine.python} {engine.problem}. Install vLLM there (pip install vllm), or name an interpreter "
            "that has it with python= or SPARK_LLM_VLLM_PYTHON."
        )
    elif engine.version is None:
        yield skipped("vLLM's version cannot be read; the newest is assumed.")
    elif is_gpt_oss(spec, facts) and not versions.has(engine.version, "gpt_oss"):
        yield error(f"gpt-oss needs vLLM 0.10.1 or later, and this is {engine.version}. Upgrade vLLM.")
    elif spec.group_size > 1 and not versions.has(engine.version, "several_nodes"):
        yield error(f"executors_per_server needs vLLM 0.12 or later, and this is {engine.version}. Upgrade vLLM.")


def run_folder(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    if facts.run_folder_problem:
        yield error(facts.run_folder_problem)


def public_address(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    if spec.group_size > 1 and facts.public_addresses:
        yield error(
            f"This host has the public address {facts.public_addresses[0]}, and vLLM's ports between a group's members "
            "have no key. Use hosts without one. If a firewall closes them, pass skip_checks=['public_address']."
        )


def device(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    engine = facts.engine
    if facts.gpu_problem:
        yield error(facts.gpu_problem)
    elif engine and engine.torch_cuda and not facts.on_cpu and not facts.gpus and facts.vendor in (None, "nvidia"):
        # A unified-memory board or a vendor's CUDA work-alike may have no NVML and still work.
        yield warning(
            "This vLLM is built for CUDA, and no GPU was found. Set spark.executor.resource.gpu.amount=1 on "
            "hosts with GPUs, or install vLLM's CPU build."
        )
    elif facts.on_cpu and facts.vendor and facts.gpus:
        yield warning("This vLLM is the CPU build, so the GPU will idle. Pass python= a GPU build's interpreter.")


def driver(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    built = facts.engine.torch_cuda if facts.engine else None
    if facts.vendor != "nvidia" or facts.on_cpu or not facts.engine:
        return
    if not built or not facts.driver_cuda:
        yield skipped("The CUDA version of torch or of the driver cannot be read.")
    elif int(built.split(".")[0]) > int(facts.driver_cuda.split(".")[0]):
        major = built.split(".")[0]
        has_bridge = "VLLM_ENABLE_CUDA_COMPATIBILITY" in facts.variables
        yield (warning if has_bridge else error)(
            f"torch is built for CUDA {built}, and driver {facts.driver} reaches only CUDA {facts.driver_cuda}. "
            f"Upgrade the driver to {_DRIVER_FOR_CUDA.get(major, 'a newer release')} or later, or install vLLM's "
            f"wheel for CUDA {facts.driver_cuda.split('.')[0]}."
        )


def compiler(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    if facts.engine and facts.engine.missing_build_tools and not facts.on_cpu:
        missing = " and ".join(facts.engine.missing_build_tools)
        may_do_without = "TRITON_CACHE_DIR" in facts.variables or spec.engine_args.get("enforce_eager")
        yield (warning if may_do_without else error)(
            f"Triton compiles kernels as vLLM starts, and {facts.engine.python} lacks "
            f"{missing}. Install gcc, and that Python's -dev or -devel package."
        )


def vendor_torch(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    engine = facts.engine
    if not engine or not engine.torch or facts.vendor not in ("amd", "hygon") or facts.on_cpu:
        return
    is_hygon = facts.vendor == "hygon"
    if not engine.torch_hip or (is_hygon and "+rocm" in engine.torch and not re.search("das|dtk", engine.torch)):
        yield error(
            f"torch {engine.torch} is an upstream build, and this host needs {'Hygon DTK' if is_hygon else 'ROCm'}'s. "
            "Restore the vendor's torch, and install other packages with pip's --no-deps."
        )


def engine_args(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    engine = facts.engine
    if engine is None or engine.problem:
        return
    if not engine.options:
        yield skipped("vLLM's options cannot be read from its files.")
        return
    is_automatic = spec.engine_args.get("max_model_len") in ("auto", -1)
    if is_automatic and not versions.has(engine.version, "automatic_context"):
        yield error(f"vLLM {engine.version} hangs on a long row under an automatic max_model_len. Set it to a number.")
    known = {*engine.options, "api_key", "hf_token", *(["task"] if spec.keyless else [])}
    for name, value in spec.engine_args.items():
        stem = versions.own_spelling(name, value, known)[0].split(".")[0]
        if value is None or stem in known or stem.removeprefix("no_") in known:
            continue
        instead = versions.REPLACED_OPTIONS.get(name)
        advice = f" It was removed: {instead}." if instead else did_you_mean(name, engine.options) or " Remove it."
        yield error(f"vLLM {engine.version} has no option {name!r}.{advice}")


def model(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    if not facts.model or not facts.model.problem:
        return
    token = "pass env={'HF_TOKEN': ...} with a token that has access"
    problems = {
        "missing_path": f"{spec.model} does not exist there. Put the model on every executor, or on a shared mount.",
        "gated": f"{spec.model} is gated. Accept its terms on Hugging Face, and {token}.",
        "unknown": f"There is no folder or repository {spec.model}. Correct the name. If it is private, {token}.",
        "revision": f"{spec.model} has no such revision. Correct revision in engine_args.",
    }
    if facts.model.problem in problems:
        yield error(problems[facts.model.problem])
    else:
        yield skipped(f"The model's files cannot be read ({facts.model.detail}).")


def adapters(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    for folder in facts.adapters_without_config:
        yield error(
            f"The adapter {folder} has no adapter_config.json there. Name the folder that PEFT has saved, and put it "
            "on every executor or on a shared mount."
        )


def architecture(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    engine, config = facts.engine, facts.model.config if facts.model else {}
    names = config.get("architectures")
    if not engine or not engine.architectures or not names or set(names) & set(engine.architectures):
        return
    if "hf_overrides" not in spec.engine_args and "model_impl" not in spec.engine_args:
        # vLLM can fall back on transformers' code, the model's own, or a plug-in's.
        is_sure = engine.model_types and config.get("model_type") not in engine.model_types and "auto_map" not in config
        yield (error if is_sure else warning)(
            f"vLLM {engine.version} does not list {names[0]}, so the model may be newer than it. Upgrade vLLM."
        )


def tensor_parallelism(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    if facts.on_cpu:
        return
    if spec.gpus_per_executor is None and (facts.gpus or spec.command or facts.vendor):
        yield from compare_gpus(spec, len(facts.gpus))
    heads = sizing.attention_heads(facts.model) if facts.model else None
    size = sizing.tensor_parallelism(sizing.parallelism(spec, len(facts.gpus)), len(facts.gpus))
    if heads and heads % size:
        best = max(n for n in range(1, size) if heads % n == 0)
        yield error(
            f"The model's {heads} attention heads cannot be split {size} ways. Set tensor_parallel_size={best}."
        )


def precision(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    gpu = min(facts.gpus, key=lambda gpu: gpu.capability or 99, default=None)
    if not gpu or not gpu.capability or facts.on_cpu:
        return
    card = f"{gpu.name} (compute capability {gpu.capability:.1f})"
    if spec.engine_args.get("dtype") == "bfloat16" and gpu.capability < 8:
        yield error(f"{card} has no bfloat16. Leave dtype out, or set it to 'float16'.")
    stored = (facts.model.config.get("quantization_config") or {}) if facts.model else {}
    method = spec.engine_args.get("quantization") or stored.get("quant_method")
    least, usual = _QUANTIZATION_NEEDS.get(str(method), (0, 0))
    if gpu.capability < usual:
        yield (error if gpu.capability < least else warning)(
            f"{method} weights need compute capability {usual:.1f} on most vLLM versions, and this is {card}. "
            "Use a GPTQ or unquantized checkpoint, or a newer GPU."
        )


def harmony_vocabulary(cluster: ClusterSettings, spec: ServerSpec, facts: HostFacts) -> Findings:
    has_copy = "TIKTOKEN_ENCODINGS_BASE" in facts.variables or (facts.model and facts.model.vocabulary_folder)
    seems_offline = "HF_HUB_OFFLINE" in facts.variables or (facts.model and not facts.model.cache_folder)
    if is_gpt_oss(spec, facts) and seems_offline and not has_copy:
        yield warning(
            "gpt-oss downloads o200k_base.tiktoken at each start. Without internet access, put that file in "
            "the model's folder, or in one that env={'TIKTOKEN_ENCODINGS_BASE': ...} names."
        )


CHECKS = (
    *(vllm, device, driver, compiler, vendor_torch, engine_args, model, architecture, tensor_parallelism, precision),
    *(run_folder, public_address, harmony_vocabulary, adapters, *memory_checks.CHECKS),
)
ACROSS_HOSTS = ("packages", "versions", "shared_gpu", "idle_gpu")


def check_hosts(cluster: ClusterSettings, spec: ServerSpec, hosts: Sequence[HostFacts]) -> list[Finding]:
    findings = []
    for facts in hosts:
        where = (f"{facts.executor} on {facts.host}",)
        for check in (run_folder,) if facts.run_folder_problem else CHECKS:
            findings += [replace(f, check=check.__name__, executors=where) for f in check(cluster, spec, facts)]
        findings += [Finding("preset", str(preset), "presets", where) for preset in presets_for(spec, facts)]
    return [*findings, *_shared_gpus(spec, hosts), *_idle_gpus(cluster, hosts)]


def _idle_gpus(cluster: ClusterSettings, hosts: Sequence[HostFacts]) -> Findings:
    """Warns of cards that no executor has. Elsewhere than on standalone, the other cards may be another job's."""
    used: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
    for facts in hosts if cluster.manager == "standalone" and not cluster.is_dynamic else ():
        used[facts.host, facts.host_gpus].update(gpu.identity for gpu in facts.gpus)
    if short := [(host, len(gpus), count) for (host, count), gpus in used.items() if 0 < len(gpus) < count]:
        message = (
            "The servers use {1} of the {2} GPUs on {0}. To use all, give the worker all of them "
            "(spark.worker.resource.gpu.amount), and set spark.executor.cores to its cores for each GPU."
        )
        yield Finding("warning", message.format(*short[0]), "idle_gpu")


def _shared_gpus(spec: ServerSpec, hosts: Sequence[HostFacts]) -> Findings:
    users = defaultdict(list)
    for facts in hosts:
        for gpu in facts.gpus:
            if gpu.uuid and not facts.on_cpu:
                users[gpu.uuid].append(f"{facts.executor} on {facts.host}")
    share = spec.engine_args.get("gpu_memory_utilization") or sizing.DEFAULT_SHARE
    for executors in users.values():
        if len(executors) > 1 and len(executors) * share + spec.rapids_share > 1:
            fitting = int((0.95 - spec.rapids_share) / len(executors) * 100) / 100
            message = (
                f"{len(executors)} executors would start a server on the same GPU. Give each its own with "
                f"spark.executor.resource.gpu.amount=1, or set gpu_memory_utilization={fitting:g}."
            )
            yield Finding("error", message, "shared_gpu", tuple(executors))


def check_versions(by_node: Mapping[str, Mapping[str, str | None]]) -> Findings:
    """Warns of each package whose version differs between nodes.

    `by_node` gives each node's versions by package. Another spark_llm is refused before a survey can run.
    """
    for package in sorted({name for found in by_node.values() for name in found}):
        nodes = {version: node for node, found in by_node.items() if (version := found.get(package))}
        if len(nodes) > 1:
            listed = ", ".join(f"{version} ({node})" for version, node in nodes.items())
            message = f"{package} differs between nodes: {listed}. Install one version everywhere."
            yield Finding("warning", message, "versions")
