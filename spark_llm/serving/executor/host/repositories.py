"""The Hugging Face repositories that a server loads. `start()` pins each, so that none changes in mid-job."""

from __future__ import annotations

import os
import random
import re
import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import tenacity

from spark_llm.errors import ConfigError
from spark_llm.serving.executor.host import adapters
from spark_llm.serving.executor.host.environment import inherited_environment
from spark_llm.serving.executor.host.facts import ModelFacts, ask_about_files
from spark_llm.serving.spec import ServerSpec

_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SECONDS_TO_ASK = 60
_RATE_IS_LIMITED = "Hugging Face is limiting the rate of requests. Waiting."


def retrying_while_limited(
    is_limited: Callable[[Any], bool], seconds: float, say: Callable[[str], object]
) -> dict[str, Any]:
    """Returns tenacity's arguments for a call that is repeated while it meets HTTP 429, for so many seconds at most.

    The call then gives its last result.
    """
    return {
        "retry": tenacity.retry_if_result(is_limited),
        "stop": tenacity.stop_after_delay(seconds),
        # Many servers start at once, and must not all come back at once.
        "wait": lambda state: 2.0 ** min(state.attempt_number - 1, 6) * random.uniform(1, 2),
        "before_sleep": lambda state: state.attempt_number == 1 and say(_RATE_IS_LIMITED),
        "retry_error_callback": lambda state: state.outcome.result(),
    }


def resolve(spec: ServerSpec) -> dict[str, str] | None:
    """Returns the commit of each repository, where that can be told. None while the Hub limits the rate."""
    args = spec.engine_args
    wanted = dict.fromkeys(map(adapters.source_of, adapters.listed(spec)))
    wanted[str(args.get("tokenizer") or "")] = args.get("tokenizer_revision") or args.get("revision")
    wanted[spec.model] = args.get("revision")
    wanted = {name: one for name, one in wanted.items() if _REPOSITORY.fullmatch(name) and not os.path.exists(name)}
    if wanted:
        with suppress(OSError, ValueError, subprocess.TimeoutExpired):  # the checks then name the cause
            environment = inherited_environment(spec)
            if not environment.get("VLLM_USE_MODELSCOPE"):
                found = ask_about_files(("commits", wanted, args.get("download_dir")), environment, _SECONDS_TO_ASK)
                return None if found["is_limited"] else dict(found["commits"])
    return {}


def adapter_folders(spec: ServerSpec, timeout: float) -> dict[str, str] | None:
    """Downloads each adapter and returns its folder, since vLLM takes no revision for one.

    None while the Hub limits the rate.
    """
    wanted = {
        name: spec.commits[name] for name in map(adapters.source_of, adapters.listed(spec)) if name in spec.commits
    }
    try:
        return ask_about_files(("snapshots", wanted), inherited_environment(spec), timeout)["folders"] if wanted else {}
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"The adapters cannot be downloaded: {error}. Check their names and HF_TOKEN.") from None


def download_weights_meanwhile(spec: ServerSpec, model: ModelFacts | None) -> None:
    """Starts to download the weights, which vLLM would do only after its imports.

    The Hub's client locks each file, so vLLM waits for these and fetches none twice. It also reports any failure.
    """
    loads_as_usual = spec.engine_args.get("load_format") in (None, "auto", "safetensors")
    if not (model and model.missing_weights and loads_as_usual and spec.model in spec.commits):
        return
    files = spec.model, spec.commits[spec.model], spec.engine_args.get("download_dir"), model.missing_weights

    def download() -> None:
        with suppress(OSError, ValueError):
            ask_about_files(("download", *files), inherited_environment(spec), timeout=None)

    threading.Thread(target=download, name="spark-llm-download", daemon=True).start()


def pinned_arguments(spec: ServerSpec, folders: Mapping[str, str]) -> dict[str, Any]:
    """Returns options of `vllm serve` that stand in place of the user's. `folders` are those of `adapter_folders`."""
    args, pinned = spec.engine_args, dict[str, Any]()
    if spec.model in spec.commits:
        pinned["revision"] = spec.commits[spec.model]
    if (tokenizer := str(args.get("tokenizer") or spec.model)) != spec.model:
        # Left out, it would be the model's commit.
        unpinned = args.get("tokenizer_revision") or args.get("revision") or ("main" if pinned else None)
        pinned["tokenizer_revision"] = spec.commits.get(tokenizer, unpinned)
    if folders:
        pinned["lora_modules"] = [
            {**one, "path": folders.get(one["path"], one["path"])} for one in adapters.listed(spec)
        ]
    return pinned


def tokenizer_commit(spec: ServerSpec) -> str:
    """Returns the tokenizer's commit, or "" where the tokenizer is the model's own."""
    tokenizer = str(spec.engine_args.get("tokenizer") or spec.model)
    return "" if tokenizer == spec.model else spec.commits.get(tokenizer, "")


def served_names(spec: ServerSpec) -> tuple[str, ...]:
    """Returns the model's names, and then its adapters'."""
    given = spec.engine_args.get("served_model_name") or spec.model
    return *([given] if isinstance(given, str) else given), *adapters.names(spec)
