import re
from dataclasses import replace

import pytest

from spark_llm import ConfigError
from spark_llm.serving.driver import preflight
from spark_llm.serving.driver.checks.conf_checks import check_conf
from spark_llm.serving.driver.checks.host_checks import check_hosts, check_versions
from spark_llm.serving.driver.checks.report import CheckReport
from spark_llm.serving.executor.host import installed_vllm
from spark_llm.serving.executor.host.run_folder import Claim
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import sizing
from spark_llm.spark.executors import Layout
from spark_llm.spark.settings import ClusterSettings
from tests.unit.facts import A100, GIB, T4, gpus, host

RAPIDS = {"spark.plugins": "com.nvidia.spark.SQLPlugin"}
TAGS = "spark.databricks.clusterUsageTags."


def cluster(conf=None, version="4.0.0"):
    return ClusterSettings({"spark.master": "spark://m:7077", **(conf or {})}, version)


def spec_for(settings, model="Qwen/Qwen2.5-14B-Instruct", **args):
    return ServerSpec(model, args, gpus_per_executor=settings.executor_gpus, rapids_share=settings.rapids_share)


def problems(findings):
    return [f"{found.level} {found}" for found in findings if found.level in ("error", "warning")]


@pytest.mark.parametrize(
    ("conf", "args", "expected"),
    [
        ({}, {}, None),
        (
            {"spark.dynamicAllocation.enabled": "TRUE"},
            {},
            r"error \[dynamic_allocation\].*on_demand=True.*enabled=false",
        ),
        ({f"{TAGS}clusterScalingType": "autoscaling"}, {}, r"error \[autoscaling\].*on_demand=True"),
        ({"spark.yarn.heterogeneousExecutors.enabled": "true"}, {}, r"error \[merged_executors\].*enabled=false"),
        ({"spark.executor.instances": "0"}, {}, r"error \[executors\].*instances=1"),
        ({"spark.cores.max": "2", "spark.executor.cores": "4"}, {}, r"error \[executors\].*cores.max=4"),
        ({"spark.task.cpus": "8", "spark.executor.cores": "4"}, {}, r"error \[slots\].*task.cpus=1"),
        ({"spark.task.resource.gpu.amount": "1"}, {}, r"error \[slots\].*executor.resource.gpu.amount=1"),
        ({"spark.task.resource.gpu.amount": "0", "spark.executor.resource.gpu.amount": "1"}, {}, None),
        ({}, {"gpu_memory_utilization": 90}, r"error \[gpu_memory\].*=0.9"),
        ({}, {"gpu_memory_utilization": "0.5"}, r"error \[gpu_memory\]"),
        (RAPIDS, {}, r"error \[gpu_memory\].*100%.*allocFraction=0.25.*pool=NONE"),
        (
            {**RAPIDS, "spark.rapids.memory.gpu.allocFraction": "0.4"},
            {"gpu_memory_utilization": 0.95},
            "utilization=0.55",
        ),
        ({**RAPIDS, "spark.rapids.memory.gpu.allocFraction": "0.4"}, {"gpu_memory_utilization": 0.6}, None),
        ({**RAPIDS, "spark.rapids.memory.gpu.pool": "NONE"}, {"gpu_memory_utilization": 0.9}, None),
        ({"spark.executor.resource.gpu.amount": "1"}, {"tensor_parallel_size": 2}, r"error .*size=1, or .*amount=2"),
        ({"spark.executor.resource.gpu.amount": "4"}, {"tensor_parallel_size": 2}, r"warning .*2 of an executor's 4"),
        ({"spark.executor.resource.gpu.amount": "4"}, {"data_parallel_size": 2}, None),
        ({}, {"max_num_seqs": "many"}, r"error \[engine_args\] max_num_seqs"),
        ({"spark.sql.execution.arrow.pyspark.enabled": "false"}, {}, None),
        ({"spark.sql.execution.arrow.maxRecordsPerBatch": "0"}, {}, r"warning \[arrow\]"),
        ({"spark.python.worker.reuse": "false"}, {}, r"warning \[worker_reuse\]"),
    ],
)
def test_configuration(conf, args, expected):
    found = problems(check_conf(cluster(conf), spec_for(cluster(conf), **args), on_demand=False))
    assert len(found) == bool(expected)
    assert not expected or re.search(expected, found[0])


def test_every_problem_comes_in_one_error_and_a_check_can_be_waived():
    settings = cluster({"spark.dynamicAllocation.enabled": "true"})
    spec = spec_for(settings, gpu_memory_utilization=2, host="0.0.0.0")
    findings = check_conf(settings, spec, on_demand=False)
    with pytest.raises(ConfigError, match=r"(?s)3 errors.*dynamic_allocation.*api_key.*gpu_memory_utilization"):
        CheckReport.of(findings).raise_for_errors()
    assert CheckReport.of(check_conf(settings, spec, on_demand=True), ["gpu_memory", "engine_args"]).ok


def test_executors_profiles_and_slots_follow_the_cluster_manager():
    def on(master, version="4.0.0", **conf):
        return cluster({"spark.master": master, **conf}, version)

    assert [on(m, v).allows_profiles for m, v in [("yarn", "3.5.0"), ("k8s://x", "3.5.1"), ("local[2]", "4.0.0")]] == [
        False,
        True,
        False,
    ]
    assert on("spark://m", **{"spark.executor.instances": "9"}).likely_executors is None
    assert on("spark://m", **{f"{TAGS}clusterWorkers": "3"}).likely_executors == 3
    assert on("local-cluster[2,4,2048]", **{"spark.executor.cores": "2"}).likely_executors == 4
    assert (
        on("yarn", **{"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": "0.5"}).slots(16)
        == 4
    )
    (short,) = preflight._check_layout(on("yarn", **{"spark.executor.instances": "4"}), Layout(3, 8, 24))
    assert "spark.executor.instances=3" in short.message


NEIGHBOUR = Claim("other/model", "k", "", "1", [A100.uuid], 0.9, 77, 0)
HIP = {"torch_cuda": None, "torch_hip": "6.3"}


@pytest.mark.parametrize(
    ("facts", "args", "expected"),
    [
        (host(), {}, None),
        (host(), {"gpu_memory_utilization": 0.5}, None),
        (
            host(engine={"problem": "has no vLLM"}),
            {},
            r"error \[vllm\] /env/bin/python has no vLLM.*SPARK_LLM_VLLM_PYTHON",
        ),
        (host(driver="550.1", driver_cuda="12.4"), {}, r"error \[driver\].*CUDA 13.0.*580"),
        (host(driver_cuda="12.2", engine={"torch_cuda": "12.8"}), {}, None),
        (host(vendor="hygon"), {}, r"error \[vendor_torch\].*DTK"),
        (host(vendor="hygon", engine={**HIP, "torch": "2.4.1+rocm6.1"}), {}, r"error \[vendor_torch\]"),
        (host(vendor="hygon", engine={**HIP, "torch": "2.4.1+das.opt1.dtk2504"}), {}, None),
        (host(vendor="amd", engine={**HIP, "torch": "2.4.1+rocm6.1"}), {}, None),
        (
            host(gpus=(replace(A100, free_bytes=45 * GIB),)),
            {"gpu_memory_utilization": 0.9},
            r"error \[gpu_memory\].*=0.53",
        ),
        (host(gpus=(replace(A100, free_bytes=45 * GIB),)), {}, None),
        (host(neighbours=(NEIGHBOUR,)), {}, r"error \[gpu_memory\].*other/model.*pid 77.*stop_all"),
        (host(neighbours=(replace(NEIGHBOUR, gpus=["GPU-other"]),)), {}, None),
        (host(gpus=(replace(A100, free_bytes=GIB),), is_running=True), {}, None),
        (host(), {"gpu_memory_utilization": 0.4}, None),
        (
            host(),
            {"gpu_memory_utilization": 0.4, "max_model_len": 32768},
            r"error \[model_fit\].*max_model_len=13\d\d\d.*use 2 GPUs",
        ),
        (host(), {"gpu_memory_utilization": 0.4, "max_model_len": 8192}, None),
        (host(), {"gpu_memory_utilization": 0.43, "max_model_len": 32768}, r"warning \[model_fit\]"),
        *(
            (host(config=unusual), {"gpu_memory_utilization": 0.4, "max_model_len": 32768}, None)
            for unusual in (
                {"kv_lora_rank": 512},
                {"block_configs": [{}]},
                {"text_config": {"full_attention_interval": 4}},
            )
        ),
        (host(gpus=(T4,), config={"block_configs": [{}]}), {}, r"error \[model_fit\].*no room for a KV cache"),
        (host(model={"weight_bytes": 75 * GIB}, engine={"version": "0.36.0"}), {}, None),
        (host(model={"weight_bytes": 75 * GIB}, engine={"version": "0.32.0"}), {}, r"error \[model_fit\].*=0.92"),
        (host(engine={"options": ["enable_x"]}), {"disable_x": True}, None),
        (host(gpus=(T4,)), {}, r"error \[model_fit\].*use 4 GPUs"),
        (host(gpus=(T4,)), {"quantization": "bitsandbytes"}, r"warning \[model_fit\]"),
        (host(gpus=(T4,), model={"weight_bytes": GIB}), {"dtype": "bfloat16"}, r"error \[precision\].*float16"),
        (host(gpus=(replace(A100, capability=7.0),)), {"quantization": "fp8"}, r"error \[precision\] fp8"),
        (host(gpus=gpus(3)), {}, r"error \[tensor_parallelism\].*40 attention heads.*size=2"),
        (host(gpus=gpus(2), shm_bytes=64 << 20), {}, r"error \[shared_memory\]"),
        (host(shm_bytes=64 << 20), {}, None),
        (host(address_space_bytes=4 * GIB), {}, r"error \[address_space\].*spark.executor.pyspark.memory"),
        (host(model={"download_bytes": 28 * GIB}, disk_bytes=GIB), {}, r"error \[disk\].*HF_HOME"),
        (host(model={"problem": "gated"}), {}, r"error \[model\].*HF_TOKEN"),
        (host(model={"problem": "missing_path"}), {}, r"error \[model\].*executor 1 on node"),
        (host(model={"problem": "unreadable", "weight_bytes": None}), {}, None),
        (host(config={"architectures": ["New"], "model_type": "new"}), {}, r"error \[architecture\].*Upgrade vLLM"),
        (host(config={"architectures": ["New"]}), {}, r"warning \[architecture\]"),
        (host(config={"model_type": "gpt_oss"}, engine={"version": "0.8.5+das"}), {}, r"error \[vllm\].*0.10.1"),
        (host(), {"max_model_length": 1}, r"error \[engine_args\].*Did you mean 'max_model_len'"),
        (host(), {"task": "generate"}, r"error \[engine_args\].*removed: use runner"),
    ],
)
def test_hosts(facts, args, expected):
    found = problems(check_hosts(cluster(), spec_for(cluster(), **args), [facts]))
    assert len(found) == bool(expected), found
    assert not expected or re.search(expected, found[0])


def test_the_cache_estimate_follows_from_the_models_published_shape():
    # Keys and values, in 48 layers of 8 heads of 128 two-byte numbers.
    token = 2 * 48 * 8 * 128 * 2
    for share, cards in ((0.5, 1), (0.9, 1), (0.9, 2)):
        tokens = sizing.cache_tokens({"gpu_memory_utilization": share}, host(gpus=gpus(cards)), cards, overhead=0)
        assert tokens == pytest.approx((cards * 79.25 * share - 27.57) * GIB / token, abs=2)


def test_containers_need_overhead():
    yarn = cluster({"spark.master": "yarn", "spark.executor.memory": "8g"})
    assert "spark.executor.memoryOverhead=8g" in problems(check_hosts(yarn, spec_for(yarn), [host()]))[0]
    roomy = cluster({"spark.master": "yarn", "spark.executor.memoryOverhead": "8192"})
    assert not problems(check_hosts(roomy, spec_for(roomy), [host()]))


def test_gpus_are_compared_by_uuid():
    isolated = host(executor="2", gpus=(replace(A100, uuid="GPU-bbbb"),))
    assert not problems(check_hosts(cluster(), spec_for(cluster()), [host(), isolated]))
    assert "[shared_gpu]" in problems(check_hosts(cluster(), spec_for(cluster()), [host(), host(executor="2")]))[0]


def test_a_fact_that_cannot_be_had_skips_its_check_and_says_so():
    facts = host(gpus=(replace(A100, total_bytes=None, free_bytes=None),), driver_cuda=None)
    report = CheckReport.of(check_hosts(cluster(), spec_for(cluster()), [facts]))
    assert report.ok
    assert {found.check for found in report.findings if found.level == "skipped"} == {
        "driver",
        "gpu_memory",
        "model_fit",
    }


def test_versions_that_differ_are_named():
    nodes = {"a": {"torch": "2", "vLLM": "0.8.5"}, "b": {"torch": "2", "vLLM": "0.9.0"}, "c": {"vLLM": None}}
    assert [(found.level, found.message.split()[0]) for found in check_versions(nodes)] == [("warning", "vLLM")]


def test_the_checks_know_groups():
    def said(size, facts, conf=(), **args):
        settings = ClusterSettings({"spark.master": "spark://m", **dict(conf)})
        spec = ServerSpec("m", args, gpus_per_executor=len(facts.gpus), group_size=size)
        found = check_conf(settings, spec, False) + check_hosts(settings, spec, [facts])
        return " ".join(f"[{one.check}] {one.message}" for one in found if one.level in ("error", "warning"))

    large = host(model={"weight_bytes": 135 * GIB})
    assert "executors_per_server=3" in said(1, host(model={"weight_bytes": 180 * GIB}))
    assert said(2, large) == said(2, large, tensor_parallel_size=2) == ""
    assert "needs 4 GPUs, and a group has 2" in said(2, large, tensor_parallel_size=4)
    assert "[public_address]" in said(2, replace(large, public_addresses=("a public one",)))
    assert "[encryption]" in said(2, large, {"spark.network.crypto.enabled": "true"})
    assert "needs vLLM 0.12" in said(2, host(engine={"version": "0.10.2"}))
    assert "[speculation]" in said(1, host(), {"spark.speculation": "true"})
    assert "use 1 of the 2 GPUs" in said(1, host(host_gpus=2))
    assert "hangs on a long row" in said(1, host(engine={"version": "0.19.1"}), max_model_len="auto")


def test_emr_merges_executors_unless_it_is_told_not_to():
    assert cluster({"spark.master": "yarn"}, "3.5.5-amzn-0").merges_executors
    assert not cluster({"spark.master": "yarn"}, "3.5.5").merges_executors
    assert not cluster(
        {"spark.master": "yarn", "spark.yarn.heterogeneousExecutors.enabled": "false"}, "3.5.5-amzn-0"
    ).merges_executors


def test_a_gpu_build_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.delenv("CC", raising=False)
    facts = host(engine={"missing_build_tools": installed_vllm.missing_build_tools()})
    (problem,) = problems(check_hosts(cluster(), spec_for(cluster()), [facts]))
    assert re.match(r"error \[compiler\].*lacks a C compiler.*Install gcc", problem)
