import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from spark_llm import ConfigError
from spark_llm.serving.executor.host import gpus as gpu_facts
from spark_llm.serving.executor.host.environment import inherited_environment
from spark_llm.serving.executor.host.executor import Executor, find_executor
from spark_llm.serving.executor.host.gpus import Gpu, Hardware, choose_gpus
from spark_llm.serving.spec import ServerSpec
from tests.unit.facts import gpus


def test_a_variable_that_the_platform_narrowed_to_one_task_is_not_the_executors():
    child = subprocess.Popen(["sleep", "60"], env={"PATH": os.defpath})
    executor = Executor("1", "node", child.pid, 0, None, ("0", "1", "2", "3"), task_gpus=("2",))
    try:
        assert executor.unscoped({"CUDA_VISIBLE_DEVICES": "2"}) == {}
        assert executor.unscoped({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}) == {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    finally:
        child.kill()
        child.wait()


def test_another_interpreter_gets_its_own_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/spark/python/lib/pyspark.zip:/mine")
    other = inherited_environment(ServerSpec("m", python="/env/bin/python"))
    assert other["PATH"].startswith("/env/bin:")
    assert "PYTHONPATH" not in other
    assert inherited_environment(ServerSpec("m", python=sys.executable))["PYTHONPATH"] == "/mine"


@pytest.mark.parametrize(
    ("visible", "amount", "addresses", "expected"),
    [
        (None, 2, ["2", "3"], "2,3"),
        ("2,3", 1, ["1"], "3"),
        ("2,3", 1, ["3"], "3"),
        ("GPU-3,GPU-1", 2, [], "3,1"),
        (None, None, [], "0,1,2,3"),
        ("", None, [], ""),
        (None, 0, [], ""),
        (None, 2, ["1", "1"], ConfigError),
        ("2,3", 1, ["7"], ConfigError),
    ],
)
def test_an_executors_gpus_are_known_or_refused_never_guessed(visible, amount, addresses, expected):
    arguments = (
        Hardware("nvidia", gpus(4)),
        {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible},
        amount,
        addresses,
    )
    if expected is ConfigError:
        with pytest.raises(ConfigError):
            choose_gpus(*arguments)
    else:
        assert ",".join(gpu.device for gpu in choose_gpus(*arguments)) == expected


def test_a_card_that_hides_its_memory_is_still_described(monkeypatch):
    def memory(handle):
        if handle:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(total=8, free=5)

    answers = {"Init": None, "Shutdown": None, "DeviceGetCount": 2, "DeviceGetName": "A", "DeviceGetUUID": "GPU-a"}
    answers.update(
        DeviceGetCudaComputeCapability=(8, 6), SystemGetCudaDriverVersion=12040, SystemGetDriverVersion="550"
    )
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda handle: [0, 0])
    found = gpu_facts.read_hardware()
    assert found.driver_cuda == "12.4"
    assert [(gpu.free_bytes, gpu.capability) for gpu in found.gpus] == [(5, 8.6), (None, 8.6)]

    def one_slice(card, index):
        if index != 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return ""

    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda handle: [1, 1])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda handle: 7)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", one_slice)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda handle: "MIG-b" if handle == "" else "GPU-a")
    assert [(gpu.device, gpu.uuid, gpu.total_bytes) for gpu in gpu_facts.read_hardware().gpus] == [("0", "MIG-b", 8)]


def test_mig_slices_and_rocr_devices_are_gpus_of_their_own():
    slices = Hardware("nvidia", tuple(Gpu(name, name) for name in ("MIG-a", "MIG-b")))
    assert [gpu.identity for gpu in choose_gpus(slices, {}, 1, ["1"])] == ["MIG-b"]
    amd = Hardware("amd", tuple(Gpu(str(index)) for index in range(4)))
    for amount, addresses, expected in ((None, [], [("0", "2"), ("1", "3")]), (1, ["1"], [("1", "3")])):
        chosen = choose_gpus(amd, {"ROCR_VISIBLE_DEVICES": "2,3"}, amount, addresses)
        assert [(gpu.device, gpu.identity) for gpu in chosen] == expected


def test_a_pod_gets_a_name_for_its_executor_and_its_user_and_a_home(monkeypatch, tmp_path):
    java = SimpleNamespace(name=lambda: "java", pid=os.getpid(), cmdline=lambda: ["java", "--executor-id", "EXECID"])
    monkeypatch.setattr(psutil.Process, "parents", lambda process: [java])
    assert find_executor(ServerSpec("m")).id == socket.gethostname()

    for name in ("USER", "LOGNAME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda path, mode: path != str(tmp_path))
    found = inherited_environment(ServerSpec("m"))
    assert (found["USER"][:3], found["HOME"] != str(tmp_path), found["XDG_CACHE_HOME"]) == (
        "uid",
        True,
        f"{tmp_path}/.cache",
    )
