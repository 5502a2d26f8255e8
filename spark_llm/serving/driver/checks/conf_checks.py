"""Checks of Spark's configuration and the spec. They need no Spark job. Each is known by its name."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from spark_llm.serving.driver.checks.report import Finding, error, warning
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import sizing
from spark_llm.spark.settings import MERGES_EXECUTORS, RAPIDS, ClusterSettings

Findings = Iterator[Finding]
_WHOLE_NUMBERS = ("max_num_seqs", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "port")
_OF_GROUPS = {"nnodes", "node_rank", "master_addr", "master_port", "headless", "distributed_executor_backend"}


def dynamic_allocation(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if cluster.says("spark.dynamicAllocation.enabled", "true"):
        yield error(
            "Dynamic allocation is on, and Spark runs no barrier stage under it. Pass on_demand=True, or set "
            "spark.dynamicAllocation.enabled=false and a fixed spark.executor.instances."
        )


def autoscaling(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if cluster.is_autoscaling:
        yield error(
            "This Databricks cluster autoscales, so its executors come and go. Pass on_demand=True, or turn "
            "autoscaling off and set num_workers."
        )


def merged_executors(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if cluster.merges_executors and cluster.promised_executors != 1:
        yield error(
            "EMR may merge several executors into one, and the start would wait for executors that never come. Set "
            f"{MERGES_EXECUTORS}=false."
        )


def resource_profile(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if cluster.manager in ("yarn", "k8s") and cluster.executor_gpus and cluster.version < (3, 5, 1):
        yield warning(
            f"Spark {cluster.spark_version} has no task resource profiles on {cluster.manager}, so the start "
            "needs every slot of the cluster to be free. Spark 3.5.1 lifts that."
        )


def executors(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    instances = cluster.number("spark.executor.instances")
    if instances is not None and instances < 1 and not cluster.is_dynamic:
        yield error(f"spark.executor.instances is {instances:g}. Set spark.executor.instances=1 or more.")
    cap, cores = cluster.number("spark.cores.max"), cluster.number("spark.executor.cores") or 1
    if cap is not None and cap < cores and cluster.manager == "standalone":
        yield error(f"spark.cores.max={cap:g} leaves room for no executor. Set spark.cores.max={cores:g} or more.")


def slots(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    cores = cluster.executor_cores
    if cores and cluster.task_cpus > cores:
        yield error(
            f"spark.task.cpus={cluster.task_cpus:g} is above an executor's {cores} cores. Set spark.task.cpus=1."
        )
    share, gpus = cluster.number("spark.task.resource.gpu.amount") or 0, cluster.executor_gpus or 0
    if share > gpus and cluster.manager != "local":
        yield error(
            f"spark.task.resource.gpu.amount={share:g} is above an executor's {gpus} GPUs, so no task can run. "
            f"Set spark.executor.resource.gpu.amount={math.ceil(share)}."
        )


def engine_args(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    args = spec.engine_args
    for name in _WHOLE_NUMBERS:
        if args.get(name) is not None and not _is_count(args[name]):
            yield error(f"{name} is {args[name]!r}. Set it to a whole number, 1 or more.")
    for name in ("model", "uds", "ssl_keyfile", "ssl_certfile"):
        if name in args:
            yield error(f"engine_args cannot set {name}: spark_llm chooses how it reaches the server. Remove it.")
    if not isinstance(args.get("api_key", ""), str):
        yield error("api_key must be one string.")
    has_key = args.get("api_key") or spec.env.get("VLLM_API_KEY")
    if args.get("host") not in (None, "127.0.0.1", "localhost", "::1"):
        if not has_key:
            yield error(f"host={args['host']!r} opens the server to the network. Set api_key in engine_args too.")
        yield warning("vLLM's key leaves routes such as /invocations open. Put a firewall or proxy before `host`.")
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if name in spec.env and (cluster.executor_gpus or 0) > 0:
            yield warning(f"Spark's GPU addresses are read as indexes into the {name} of env=. Leave it out.")


def gpu_memory(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    share, pool = spec.engine_args.get("gpu_memory_utilization"), cluster.rapids_share
    if share is not None and (isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1):
        yield error(
            f"gpu_memory_utilization is {share!r}; it is a share, above 0 and at most 1. "
            "Set gpu_memory_utilization=0.9, or leave it out."
        )
    elif pool and (share or sizing.SMALLEST_SHARE) + pool > 1 + 1e-9:
        lower = f"Set gpu_memory_utilization={0.95 - pool:.2g}, or set" if pool <= 0.8 else "Set"
        smaller = round(0.95 - (share or 0.7), 2)
        shrink = f"{RAPIDS}allocFraction={smaller:g} (and minAllocFraction=0), or " if smaller > 0 else ""
        wanted = f"gpu_memory_utilization={share:g}" if share else "vLLM"
        yield error(
            f"The RAPIDS pool takes {pool:.0%} of each GPU ({RAPIDS}allocFraction), which leaves too little for "
            f"{wanted}. {lower} {shrink}{RAPIDS}pool=NONE."
        )


def tensor_parallelism(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if spec.gpus_per_executor is not None and has_valid_numbers(spec):
        yield from compare_gpus(spec, spec.gpus_per_executor)


def compare_gpus(spec: ServerSpec, gpus: int) -> Findings:
    wanted = sizing.gpus_wanted(sizing.parallelism(spec, gpus), gpus)
    if spec.group_size > 1:
        if wanted != (total := max(gpus, 1) * spec.group_size):
            yield error(
                f"The parallelism in engine_args needs {wanted} GPUs, and a group has {total}. Leave it out, or make "
                f"tensor_parallel_size times pipeline_parallel_size {total}."
            )
    elif wanted > max(gpus, 1):
        yield error(
            f"The parallelism in engine_args needs {wanted} GPUs, and an executor has {gpus}. Set "
            f"tensor_parallel_size={max(gpus, 1)}, or spark.executor.resource.gpu.amount={wanted}, or "
            f"executors_per_server={math.ceil(wanted / max(gpus, 1))}."
        )
    elif wanted < gpus:
        yield warning(
            f"The server will use {wanted} of an executor's {gpus} GPUs. Set tensor_parallel_size={gpus}, or "
            f"spark.executor.resource.gpu.amount={wanted} for more executors."
        )


def groups(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if spec.group_size == 1:
        return
    if cluster.is_connect:
        yield error(
            "A group's members must reach the driver, which Spark Connect does not allow. Use a classic session."
        )
    if (spec.engine_args.get("data_parallel_size") or 1) != 1:
        yield error("Groups are the data parallelism here. Leave data_parallel_size out, and use more executors.")
    for name in _OF_GROUPS & spec.engine_args.keys():
        yield error(f"engine_args cannot set {name} beside executors_per_server, which chooses it. Remove it.")


def encryption(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if spec.group_size > 1 and cluster.encrypts_traffic:
        yield error(
            "This cluster encrypts its traffic, and a group's members send rows to one another unencrypted. If the "
            "network itself is private, pass skip_checks=['encryption']."
        )


def speculation(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if cluster.says("spark.speculation", "true"):
        yield warning(
            "Under spark.speculation, Spark runs a slow task a second time, and its rows are paid for twice. "
            "Set spark.speculation=false."
        )


def arrow(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    # Pandas UDFs use Arrow whatever spark.sql.execution.arrow.pyspark.enabled says, and the window spans
    # batches, so only an unbounded batch does harm.
    key = "spark.sql.execution.arrow.maxRecordsPerBatch"
    if (rows := cluster.number(key)) is not None and not 0 < rows <= 1_000_000:
        yield warning(f"{key}={rows:.0f} lets a worker hold a whole partition in memory. Set {key}=10000.")


def worker_reuse(cluster: ClusterSettings, spec: ServerSpec) -> Findings:
    if cluster.says("spark.python.worker.reuse", "false"):
        yield warning(
            "Each task will import pandas anew, a second in which a server with one task idles. "
            "Set spark.python.worker.reuse=true if tasks are short."
        )


def has_valid_numbers(spec: ServerSpec) -> bool:
    share = spec.engine_args.get("gpu_memory_utilization")
    return isinstance(share, int | float | None) and all(
        spec.engine_args.get(name) is None or _is_count(spec.engine_args[name]) for name in _WHOLE_NUMBERS
    )


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


BARRIER_CHECKS = (dynamic_allocation, autoscaling, merged_executors, resource_profile)
CHECKS = (
    executors,
    slots,
    engine_args,
    gpu_memory,
    tensor_parallelism,
    groups,
    encryption,
    speculation,
    arrow,
    worker_reuse,
)


def check_conf(cluster: ClusterSettings, spec: ServerSpec, on_demand: bool) -> list[Finding]:
    checks = CHECKS if on_demand else BARRIER_CHECKS + CHECKS
    return [replace(finding, check=check.__name__) for check in checks for finding in check(cluster, spec)]
