"""The engine's environment: what Spark and the platform hand down, made safe for vLLM."""

from __future__ import annotations

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from spark_llm.serving.executor.host.run_folder import root
from spark_llm.serving.spec import ServerSpec

_HARMFUL = (
    "OMP_NUM_THREADS",  # Spark sets it to a task's cores
    "OPENSSL_FORCE_FIPS_MODE",  # aborts OpenCV on Databricks
    "VLLM_PORT",  # Kubernetes injects a URL for a service named vllm
    "VLLM_API_KEY",
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",
    "PYTHON_WORKER_FACTORY_SECRET",
    "SPARK_LLM_PYTHONPATH",
)
_SPARK_ON_PATH = re.compile(r"(pyspark\.zip|py4j[^/]*\.zip|\.jar)$")
# Socket paths have 107 bytes, and Python's multiprocessing puts its own under TMPDIR.
_LONGEST_TMPDIR = 60


def engine_python(spec: ServerSpec) -> str:
    fallback = spec.fallback_python if spec.fallback_python and os.path.exists(spec.fallback_python) else None
    python = spec.python or os.environ.get("SPARK_LLM_VLLM_PYTHON") or fallback or sys.executable
    # Symbolic links stay as they are: resolving one would leave its virtual environment.
    return os.path.abspath(shutil.which(python) or python)


def inherited_environment(spec: ServerSpec) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _HARMFUL}
    path = os.environ.get("SPARK_LLM_PYTHONPATH", environment.get("PYTHONPATH", "")).split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(e for e in path if e and not _SPARK_ON_PATH.search(e))
    program = shutil.which(spec.command[0]) if spec.command else engine_python(spec)
    if program and spec.command is None and os.path.dirname(program) != os.path.dirname(sys.executable):
        environment.pop("PYTHONHOME", None)
        environment["PYTHONPATH"] = ""
    if not environment["PYTHONPATH"]:
        del environment["PYTHONPATH"]
    if program:
        # As activating its environment would: FlashInfer looks for ninja on PATH.
        environment["PATH"] = os.pathsep.join([os.path.dirname(program), environment.get("PATH", os.defpath)])
    _find_writable_home(environment)
    # A pod's uid may have no name, and torch asks for one.
    environment.setdefault("USER", environment.get("LOGNAME") or f"uid{os.getuid()}")
    temporary = environment.get("TMPDIR", "/tmp")
    if len(temporary) > _LONGEST_TMPDIR or not _is_writable(temporary):
        environment["TMPDIR"] = str(_private("tmp"))
    for option, name in (("hf_token", "HF_TOKEN"), ("api_key", "VLLM_API_KEY")):
        if isinstance(secret := spec.engine_args.get(option), str):
            environment[name] = secret
    return {**environment, **spec.env}


def _find_writable_home(environment: dict[str, str]) -> None:
    """Points HOME at a folder that can be written.

    YARN's HOME cannot be written, nor can a pod's, and vLLM keeps .cache, .config and .triton under it.
    """
    home = environment.get("HOME", "/nonexistent")
    cache = os.path.join(home, ".cache")
    has_cache = os.path.isdir(home) and _is_writable(cache)
    if not (has_cache and os.access(home, os.W_OK)):
        environment["HOME"] = str(_private("home"))
        if has_cache:  # a volume, which may hold the model
            environment.setdefault("XDG_CACHE_HOME", cache)
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        if name in environment and not _is_writable(environment[name]):
            del environment[name]


def _private(name: str) -> Path:
    folder = root() / name
    folder.mkdir(exist_ok=True)
    return folder


def _is_writable(folder: str) -> bool:
    with suppress(OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
