"""The public surface, the shipped configurations and the generated page."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import spark_llm
from spark_llm.requests.options import Options
from spark_llm.serving.driver.checks.conf_checks import check_conf
from spark_llm.serving.driver.checks.host_checks import check_hosts
from spark_llm.serving.driver.preflight import CHECK_NAMES
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm.versions import NEWEST
from spark_llm.spark.settings import ClusterSettings
from tests.support import ROOT
from tests.unit.facts import gpus, host


def test_the_public_names():
    errors = ["ConfigError", "InferenceError", "ServerLostError", "ServerStartError", "SparkLLMError"]
    returned = ["CallReport", "CheckReport", "Estimate", "Evaluation", "Finding", "LLMFunction", "Server", "Stats"]
    assert all(isinstance(getattr(spark_llm, name), type) for name in returned)
    assert set(spark_llm.__all__) == {
        *errors,
        "Checkpoint",
        "Diagnosis",
        "Endpoint",
        "ServerManager",
        "diagnose",
        "evaluate",
        "nearest",
        "read_documents",
        *returned,
    }
    assert all(issubclass(getattr(spark_llm, name), spark_llm.SparkLLMError) for name in errors)
    verbs = {"udf", "embed_udf", "score_udf", "generate", "with_columns", "embed", "estimate", "openai_client", "stats"}
    verbs |= {"classify", "filter", "summarize", "batch", "extract", "join", "deduplicate", "last_call", "chunk"}
    own = {"start", "stop", "stop_all", "check", "servers", "logs"}
    for kind, names in ((spark_llm.Endpoint, verbs), (spark_llm.ServerManager, verbs | own)):
        assert {name for name in dir(kind) if not name.startswith("_")} == names


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import spark_llm", "pyspark pandas aiohttp httpx openai"),
        ("from spark_llm import ServerManager, Endpoint", "pyspark pandas openai vllm torch"),
        (
            "import spark_llm.serving.executor.supervisor.daemon, spark_llm.requests.text.generation",
            "pyspark pandas vllm torch",
        ),
    ],
)
def test_imports_stay_light(statement, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"], text=True)
    assert not set(unwanted.split()) & set(loaded.split())


def test_the_docs_are_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/troubleshooting.py"], text=True)
    assert (ROOT / "docs/troubleshooting.md").read_text() == generated
    for page, names in (("api.md", Options.__annotations__), ("checks.md", CHECK_NAMES)):
        assert not [name for name in names if f"`{name}`" not in (ROOT / "docs" / page).read_text()]


@pytest.mark.parametrize(
    ("platform", "master"),
    [
        ("standalone", "spark://m"),
        ("yarn-emr", "yarn"),
        ("dataproc", "yarn"),
        ("kubernetes", "k8s://m"),
        ("rapids", "spark://m"),
        ("databricks", "spark://m"),
    ],
)
def test_each_shipped_configuration_passes_our_checks(platform, master):
    folder = ROOT / "conf" / platform
    if platform == "databricks":
        conf = json.loads((folder / "cluster.json").read_text())["spark_conf"]
    else:
        conf = dict(re.findall(r"^(spark\S*?)[ =]+(.*)$", (folder / "spark-defaults.conf").read_text(), re.M))
    cluster = ClusterSettings({"spark.master": master, **conf})
    spec = ServerSpec("m", gpus_per_executor=cluster.executor_gpus, rapids_share=cluster.rapids_share)
    findings = check_conf(cluster, spec, False) + check_hosts(cluster, spec, [host(gpus=gpus(cluster.executor_gpus))])
    assert [found for found in findings if found.level != "preset"] == []
    assert cluster.slots(8) > 1


def test_gpu_discovery(tmp_path):
    def discover(**variables):
        environment = {"PATH": f"{tmp_path}:{tmp_path / 'tools'}", "KFD_NODES": str(tmp_path), **variables}
        done = subprocess.run([ROOT / "conf/get-gpus.sh"], env=environment, capture_output=True, text=True)
        return json.loads(done.stdout)["addresses"] if done.returncode == 0 else done.stderr

    (tmp_path / "tools").mkdir()
    for tool in ("cat", "grep", "seq", "tr"):
        os.symlink(shutil.which(tool), tmp_path / "tools" / tool)
    assert "no GPU found" in discover()
    for node, gpu_id in enumerate((0, 4020, 51)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "gpu_id").write_text(f"{gpu_id}\n")
    assert discover() == ["0", "1"]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU 0: A\\n  MIG 1g\\nGPU 1: A\\nGPU 2: A\\n'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert discover() == ["0", "1", "2"]
    assert discover(CUDA_VISIBLE_DEVICES="GPU-ab") == discover(ROCR_VISIBLE_DEVICES="3") == ["0"]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU 0: A\\n  MIG 1g\\n  MIG 1g\\n'")
    assert discover() == ["0", "1"]


def tools(folder, **scripts):
    """An environment in which these programs are stand-ins. Each also prints its command line."""
    for name, script in scripts.items():
        (folder / name).write_text(f'#!/bin/bash\necho "${{0##*/}} $*" >&2\n{script}\n')
        (folder / name).chmod(0o755)
    places = {"INSTALL_ROOT": folder / "data", "INSTALL_LINKS": folder / "opt", "METADATA": folder / "metadata"}
    return {"PATH": f"{folder}:{os.defpath}", **places}


@pytest.mark.parametrize(
    ("arguments", "user", "driver", "expected"),
    [
        (
            ["s3://b/w.whl"],
            1000,
            "550.1",
            ["sudo -E", "aws s3 cp s3://b/w.whl", "pip install /tmp/w.whl", "install vllm==0.19.1\n"],
        ),
        ([], 0, "580.65", ["gsutil cp gs://b/w.whl", "pip install /tmp/w.whl", f"pip install vllm=={NEWEST}\n"]),
        (
            ["w.whl"],
            0,
            "",
            ["nvidia-smi names no driver", "install vllm==0.19.1\n", "apt-get install -y -qq gcc python3.12-dev"],
        ),
    ],
    ids=["EMR", "Dataproc", "no driver yet"],
)
def test_the_install_script_among_stand_ins(tmp_path, arguments, user, driver, expected):
    stand_ins = {"aws": "", "gsutil": "", "pip": "", "id": f"echo ${{AS:-{user}}}", "sudo": 'AS=0 exec "${@:2}"'}
    python = f"[ $1 = -c ] && echo 3.12 && exit; mkdir -p $3/bin; cp {tmp_path}/pip $3/bin"
    stand_ins.update({"nvidia-smi": f"echo {driver}", "python3.12": python, "apt-get": ""})
    environment = tools(tmp_path, **stand_ins, metadata="[[ $1 == *wheel ]] && echo gs://b/w.whl")
    done = subprocess.run([ROOT / "conf/install.sh", *arguments], env=environment, capture_output=True, text=True)
    assert (done.returncode, [line for line in expected if line not in done.stderr]) == (0, []), done.stderr
    assert (tmp_path / "opt/vllm").readlink() == tmp_path / "data/vllm"


def test_the_submit_script_adds_to_the_platforms_settings(tmp_path):
    command, environment = [ROOT / "conf/submit.sh", "yarn-emr", "job.py"], tools(tmp_path, **{"spark-submit": ""})
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    assert (f"--conf spark.files={ROOT}/conf/get-gpus.sh " in said, said.endswith(" job.py\n")) == (True, True)


def test_the_install_script_fetches_prebuilt_kernels_where_vllm_can_and_goes_on_if_that_fails(tmp_path):
    python = f"[ $1 = -c ] && echo 3.12 && exit; mkdir -p $3/bin; cp {tmp_path}/pip {tmp_path}/vllm $3/bin"
    stand_ins = {"pip": "", "id": "echo 0", "vllm": "exit 1", "python3.12": python, "apt-get": "", "metadata": ""}
    command, environment = [ROOT / "conf/install.sh", "w.whl"], tools(tmp_path, **stand_ins)
    for has_the_command in (False, True):
        if has_the_command:
            (folder := tmp_path / "data/vllm/lib/python3.12/site-packages/vllm/entrypoints/cli").mkdir(parents=True)
            (folder / "download_kernels.py").touch()
        said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
        assert ("vllm download-kernels" in said, "could not be fetched" in said) == (has_the_command,) * 2
