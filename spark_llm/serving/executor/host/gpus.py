"""The host's GPUs, and which of them are an executor's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from spark_llm.errors import ConfigError


@dataclass(frozen=True)
class Gpu:
    device: str
    """What goes into CUDA_VISIBLE_DEVICES. The rest is None where the driver's library cannot say."""
    uuid: str | None = None
    name: str | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    capability: float | None = None
    place: str | None = None
    """Its entry in ROCR_VISIBLE_DEVICES, within which `device` counts from 0."""

    @property
    def identity(self) -> str:
        """What tells this card from the host's others.

        Under isolation every executor's GPU has index 0, so an index is the last resort.
        """
        return self.uuid or self.place or self.device


@dataclass(frozen=True)
class Hardware:
    vendor: str | None = None
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    driver_cuda: str | None = None


def read_hardware() -> Hardware:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return _read_amd()
    try:
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            gpu, slices = Gpu(str(index)), []
            # A card in MIG mode, or one with unified memory, refuses some of these.
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
                names = str(index), pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                gpu = Gpu(*names, capability=major + minor / 10)
                slices = _mig_slices(handle, gpu)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                gpu = Gpu(*names, memory.total, memory.free, gpu.capability)
            gpus += slices or [gpu]
        if len(gpus) == 1:  # as in a pod with one slice; some vLLM versions crash on a UUID
            gpus = [replace(gpus[0], device="0")]
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        driver = pynvml.nvmlSystemGetDriverVersion()
        return Hardware("nvidia", tuple(gpus), driver, f"{cuda // 1000}.{cuda % 1000 // 10}")
    except pynvml.NVMLError:
        return Hardware("nvidia")
    finally:
        pynvml.nvmlShutdown()


def _mig_slices(card: object, whole: Gpu) -> list[Gpu]:
    """Returns the slices of a card that this process may use.

    Each is a GPU of its own, which CUDA knows by its UUID.
    """
    import pynvml

    slices = []
    with suppress(pynvml.NVMLError):
        is_sliced = pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card) if is_sliced else 0):
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
                uuid, memory = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
                slices.append(Gpu(uuid, uuid, whole.name, memory.total, memory.free, whole.capability))
    return slices


def _read_amd() -> Hardware:
    if not os.path.exists("/dev/kfd"):
        return Hardware()
    is_hygon = any(map(os.path.exists, ("/dev/mkfd", "/opt/hyhal", "/opt/dtk")))
    return Hardware("hygon" if is_hygon else "amd", tuple(Gpu(str(i)) for i in range(_count_kfd_gpus())))


def _count_kfd_gpus() -> int:
    count = 0
    for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/gpu_id"):
        with suppress(OSError):
            count += node.read_text().strip() != "0"
    return count


def choose_gpus(
    hardware: Hardware, environ: Mapping[str, str], amount: int | None, addresses: Sequence[str]
) -> tuple[Gpu, ...]:
    """Returns the GPUs that the server gets, or raises ConfigError.

    `amount` is what Spark gives an executor, and `addresses` as many of those as are known.
    """
    if hardware.vendor in ("amd", "hygon") and "ROCR_VISIBLE_DEVICES" in environ:
        places = [name.strip() for name in environ["ROCR_VISIBLE_DEVICES"].split(",") if name.strip()]
        hardware = replace(hardware, gpus=tuple(Gpu(str(index), place=one) for index, one in enumerate(places)))
        environ = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.device for gpu in hardware.gpus), **environ}
    inherited = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    if inherited is None:
        visible = [gpu.device for gpu in hardware.gpus]
    else:
        visible = [name.strip() for name in inherited.split(",") if name.strip() not in ("", "-1")]
    addresses = list(dict.fromkeys(addresses))
    if amount == 0:
        devices = []
    elif amount is None:
        devices = visible
    elif len(addresses) >= amount:
        has_slices = any(device.startswith("MIG-") for device in visible)
        devices = (
            addresses if inherited is None and not has_slices else [_within(visible, address) for address in addresses]
        )
    elif len(visible) == amount:
        devices = visible
    else:
        raise ConfigError(
            f"Cannot tell which GPUs are this executor's: Spark gives it {amount}, this task knows of "
            f"{len(addresses)} and {len(visible)} are visible. Set spark.task.resource.gpu.amount={amount}, "
            "or turn on the cluster manager's GPU isolation."
        )
    return tuple(_described(device, hardware) for device in devices)


def _within(visible: list[str], address: str) -> str:
    if address.isdigit() and int(address) < len(visible):
        return visible[int(address)]
    if address in visible:
        return address
    raise ConfigError(
        f"Spark's GPU address {address} is not among the {len(visible)} in CUDA_VISIBLE_DEVICES. "
        "Unset that variable on the workers, or make the discovery script count from 0 within it."
    )


def _described(device: str, hardware: Hardware) -> Gpu:
    """Returns what is known of a device. Some vLLM versions crash on a UUID, so one that we know becomes an index."""
    for gpu in hardware.gpus:
        if device == gpu.device or (device.startswith(("GPU-", "MIG-")) and (gpu.uuid or "").startswith(device)):
            return gpu
    return Gpu(device)
