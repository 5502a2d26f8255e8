"""Waits for the executors, gathers their facts in one light job, and runs every check."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tenacity import Retrying

from spark_llm.display import counted
from spark_llm.errors import ServerStartError
from spark_llm.log import logger
from spark_llm.serving.driver.checks import conf_checks, host_checks
from spark_llm.serving.driver.checks.report import CheckReport, Finding
from spark_llm.serving.executor import tasks
from spark_llm.serving.executor.host import repositories
from spark_llm.serving.spec import Lease
from spark_llm.spark import jobs
from spark_llm.spark.executors import Layout, read_layout
from spark_llm.spark.settings import ClusterSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

CHECK_NAMES = sorted(
    {check.__name__ for check in (*conf_checks.BARRIER_CHECKS, *conf_checks.CHECKS, *host_checks.CHECKS)}
    | set(host_checks.ACROSS_HOSTS)
)
# Seconds after the application's start, or the last arrival, in which another executor may still come.
_PATIENCE = {"yarn": 300.0, "k8s": 600.0}
_STANDALONE_PATIENCE = 30.0
_SETTLED = 5.0


@dataclass(frozen=True)
class Preflight:
    report: CheckReport
    lease: Lease
    """With the commits that were found."""
    layout: Layout = Layout(0, 0, 0)
    surveys: tuple[tasks.Survey, ...] = ()


def preflight(
    spark: SparkSession, cluster: ClusterSettings, lease: Lease, on_demand: bool, waived: Collection[str]
) -> Preflight:
    spec = lease.spec
    findings = conf_checks.check_conf(cluster, spec, on_demand)
    blocking = {found.check for found in findings if found.level == "error"} - set(waived)
    if blocking & {"executors", "slots", "groups"} or not conf_checks.has_valid_numbers(spec):
        return Preflight(CheckReport.of(findings, waived), lease)
    use_barrier = not on_demand and not cluster.is_dynamic
    layout, surveys = Layout(0, 0, 0), []
    try:
        if use_barrier:
            layout = _wait_for_executors(spark, cluster, lease)
            findings += _check_layout(cluster, layout)
            if layout.slots:
                lease = _with_commits(spark, lease)
                surveys = jobs.on_each_executor(spark, cluster, layout, partial(tasks.survey, lease), "check", 60)
        else:
            if not (layout := read_layout(spark, cluster)).executors:
                layout = _ask_for_an_executor(spark, cluster, lease)
            if layout.executors:
                lease = _with_commits(spark, lease)
                surveys = jobs.run_tasks(spark, partial(tasks.survey, lease), layout.executors, "check", timeout=60)
            else:
                findings += _check_layout(cluster, layout)
    except jobs.MissingPackages as error:
        findings.append(Finding("error", str(error), "packages"))
    except jobs.NoSlots:
        if use_barrier:
            message = (
                f"The barrier needs {layout.executors} free executors, and other jobs hold their slots. "
                "Wait for those jobs, or pass on_demand=True."
            )
            findings.append(Finding("error", message, "slots"))
        else:
            findings.append(Finding("skipped", "No executor was free, so none was checked.", "executors"))
            if not spec.command and not lease.spec.commits:
                lease = replace(lease, spec=replace(spec, commits=repositories.resolve(spec) or {}))
    by_executor = {survey.facts.executor: survey for survey in surveys}
    findings += host_checks.check_hosts(cluster, spec, [survey.facts for survey in by_executor.values()])
    findings += _check_groups(spec.group_size, list(by_executor.values()))
    nodes = {f"executor {name}": survey.versions for name, survey in by_executor.items()}
    findings += host_checks.check_versions(nodes)
    return Preflight(CheckReport.of(findings, waived), lease, layout, tuple(by_executor.values()))


def _with_commits(spark: SparkSession, lease: Lease) -> Lease:
    """Returns the lease with the commit of each repository.

    One executor asks the Hub, since the driver may have another network, token or cache.
    """
    if lease.spec.command is not None or lease.spec.commits:
        return lease

    def ask() -> Any:
        return jobs.run_tasks(spark, partial(tasks.commits, lease), 1, "find the model's commit", timeout=120)[0][0]

    policy = repositories.retrying_while_limited(lambda commits: commits is None, lease.startup_timeout, logger.info)
    commits = Retrying(**policy)(ask)
    if commits is None:
        raise ServerStartError(
            f"Hugging Face has answered HTTP 429 for {lease.startup_timeout:g} s. Pass env={{'HF_TOKEN': ...}}, or "
            "download the model beforehand and pass its folder."
        )
    return replace(lease, spec=replace(lease.spec, commits=commits))


def _patience(cluster: ClusterSettings, lease: Lease) -> float:
    usual = _PATIENCE.get(cluster.manager, 300.0 if cluster.promised_executors else _STANDALONE_PATIENCE)
    return min(usual, max(lease.startup_timeout, _SETTLED))


def _ask_for_an_executor(spark: SparkSession, cluster: ClusterSettings, lease: Lease) -> Layout:
    """Waits for a first executor. Under dynamic allocation only a waiting task makes one come."""
    logger.info("Waiting up to %.0f s for a first executor.", seconds := _patience(cluster, lease))
    with suppress(jobs.NoSlots):
        task = partial(tasks.identify, lease)
        jobs.run_tasks(spark, task, 1, "wait for an executor", timeout=seconds + 60, patience=seconds)
    return read_layout(spark, cluster)


def _check_groups(size: int, surveys: Sequence[tasks.Survey]) -> Iterator[Finding]:
    if size == 1:
        return
    if len(surveys) % size:
        fitting = ", ".join(str(count) for count in range(1, len(surveys) + 1) if len(surveys) % count == 0)
        message = (
            f"{counted(len(surveys), 'executor')} cannot be divided into groups of executors_per_server={size}. Use "
            f"{size * math.ceil(len(surveys) / size)} executors, or one of these values: {fitting}."
        )
        yield Finding("error", message, "groups")
    for survey in surveys:
        where = (f"{survey.facts.executor} on {survey.facts.host}",)
        if not survey.reaches_driver:
            message = (
                "A group's members must reach the driver. Open a port to them, and name it in spark.llm.driver.port."
            )
            yield Finding("error", message, "groups", where)
        elif survey.unreachable:
            message = (
                f"It cannot connect to executor {survey.unreachable[0]} of its group. Open all ports between them."
            )
            yield Finding("error", message, "groups", where)


def _wait_for_executors(spark: SparkSession, cluster: ClusterSettings, lease: Lease) -> Layout:
    expected, patience = cluster.likely_executors, _patience(cluster, lease)
    age = 0 if cluster.is_connect else time.time() - spark.sparkContext.startTime / 1000
    layout, changed_at, said = _count(spark, cluster, lease), time.monotonic() - age, False
    while not expected or layout.executors < expected:
        # Executors that are granted together register within moments of each other.
        limit = patience if expected or not layout.executors else _SETTLED
        if time.monotonic() - changed_at > limit and (layout.executors or said):
            break
        if not said:
            said = True
            logger.info("Waiting for executors: %d of %s are up.", layout.executors, expected or "an unknown number")
            changed_at = max(changed_at, time.monotonic() - limit + _SETTLED)
        time.sleep(0.25)
        latest = _count(spark, cluster, lease)
        if latest.executors > layout.executors:
            changed_at = time.monotonic()
        layout = latest
    return layout


def _count(spark: SparkSession, cluster: ClusterSettings, lease: Lease) -> Layout:
    layout = read_layout(spark, cluster)
    if not cluster.is_connect:
        return layout
    executors = len(set(jobs.scatter(spark, layout, partial(tasks.identify, lease), "count the executors")))
    cores = max(1, layout.cores * layout.executors // executors)
    return replace(layout, executors=executors, cores=cores, slots=executors * cluster.slots(cores))


def _check_layout(cluster: ClusterSettings, layout: Layout) -> list[Finding]:
    promised = cluster.promised_executors
    if not layout.executors:
        message = (
            "No executor has registered. Lower spark.executor.cores, spark.executor.memory or "
            "spark.executor.resource.gpu.amount to what one worker has free, or add workers."
        )
        if cluster.can_resize:
            message += " If the cluster is only busy, pass skip_checks=['executors'] to wait in its queue."
        return [Finding("error", message, "executors")]
    if layout.slots < layout.executors:
        message = f"An executor has {layout.cores} cores, too few for a task. Set spark.task.cpus=1."
        return [Finding("error", message, "slots")]
    if promised and layout.executors < promised:
        message = (
            f"{layout.executors} of {promised} executors are up, too few for the barrier. "
            f"Set spark.executor.instances={layout.executors}, or pass on_demand=True."
        )
        return [Finding("error", message, "slots")]
    instances = cluster.number("spark.executor.instances")
    if instances and instances > layout.executors and cluster.manager == "standalone":
        message = (
            f"spark.executor.instances={instances:g}, and the master gave {layout.executors}: it goes by its "
            "workers, spark.cores.max and spark.executor.cores."
        )
        return [Finding("warning", message, "executors")]
    return []
