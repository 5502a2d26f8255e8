"""Run by the engine's interpreter: describes its vLLM from the files, since importing it takes a minute.

That interpreter may be as old as Python 3.8 and has no spark_llm, so this script stands alone.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import sysconfig
from importlib import metadata, util
from pathlib import Path
from typing import Any

LAUNCHERS = ("cli.main", "launchers.api_server.entry", "openai.api_server")


def package_folder(name: str) -> Path | None:
    spec = util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def read(*paths: Path) -> str:
    return "\n".join(path.read_text(errors="replace") for path in paths if path.is_file())


def assigned(text: str, name: str) -> str | None:
    found = re.search(rf"^{name}\b[^\n]*= *['\"]([^'\"]+)['\"]", text, re.M)
    return found.group(1) if found else None


def options(vllm: Path) -> list[str]:
    """Returns vLLM's options: flags that are spelt out, and fields that become flags.

    It may give too many, never too few.
    """
    entrypoints = vllm / "entrypoints"
    front = read(*entrypoints.glob("*/cli_args.py"), *entrypoints.glob("cli/serve.py"))
    text = front + read(vllm / "engine/arg_utils.py")
    flags = re.findall(r"['\"]--([a-z][\w-]*)['\"]", text)
    fields = re.findall(r"^    ([a-z]\w*): ", text, re.M)
    return sorted({name.replace("-", "_") for name in flags + fields}) if front else []


def missing_build_tools() -> list[str]:
    """Returns what the host lacks for compiling.

    Triton builds a small Python module for each kernel that it launches.
    """
    compilers = [os.environ["CC"].split()[0]] if os.environ.get("CC", "").strip() else ["gcc", "clang"]
    # Debian's own scheme puts headers under /usr/local, where there are none.
    folders = sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")
    has = {
        "a C compiler": any(map(shutil.which, compilers)),
        "Python's headers": any(Path(folder, "Python.h").exists() for folder in folders),
    }
    return [name for name, is_there in has.items() if not is_there]


def has_nvcc() -> bool:
    """Looks where FlashInfer does. A variable that names a toolkit rules out the other places."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not home and shutil.which("nvcc"):
        return True
    return Path(home or "/usr/local/cuda", "bin/nvcc").exists()


def describe() -> dict[str, Any]:
    facts: dict[str, Any] = {"python": sys.executable}
    vllm, torch, transformers = map(package_folder, ("vllm", "torch", "transformers"))
    if vllm is None:
        return {**facts, "problem": "has no vLLM"}
    installed = [*vllm.parent.glob("vllm*.dist-info")]
    for distribution in [*map(metadata.PathDistribution, installed), *metadata.distributions(name="vllm")]:
        name = distribution.metadata["Name"].replace("_", "-")
        if re.fullmatch(r"vllm(-(cpu|rocm|tpu).*)?", name):
            facts.update(distribution=name, version=distribution.version)
            break
    facts["modules"] = [
        f"entrypoints.{name}" for name in LAUNCHERS if (vllm / f"entrypoints/{name.replace('.', '/')}.py").exists()
    ]
    facts["options"] = options(vllm)
    registry = read(vllm / "model_executor/models/registry.py", vllm / "model_executor/models/__init__.py")
    facts["architectures"] = sorted(set(re.findall(r"['\"]([A-Z]\w+)['\"]\s*:", registry)))
    if transformers:
        known = read(*transformers.glob("models/auto/*auto*.py"), vllm / "transformers_utils/config.py")
        facts["model_types"] = sorted({a or b for a, b in re.findall(r"\"([a-z][\w.-]*)\"|^ +(\w+)=", known, re.M)})
    if package_folder("triton"):
        facts["missing_build_tools"] = missing_build_tools()
    facts["has_flashinfer_kernels"] = bool(package_folder("flashinfer_jit_cache")) or has_nvcc()
    if torch:
        facts["cuda_library_folders"] = sorted(map(str, torch.parent.glob("nvidia/*/lib")))
        text = read(torch / "version.py")
        facts.update(
            torch=assigned(text, "__version__"), torch_cuda=assigned(text, "cuda"), torch_hip=assigned(text, "hip")
        )
        for installed_torch in map(metadata.PathDistribution, torch.parent.glob("torch-*.dist-info")):
            facts["torch"] = installed_torch.version if "+" in installed_torch.version else facts["torch"]
    return facts


if __name__ == "__main__":
    print(json.dumps(describe()))
