"""Describes a model from its config and file sizes, without its weights.

It runs as a process of its own, because the hub's client reads the server's variables once, on import.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

OF_ANOTHER_KIND = "not a folder or a Hugging Face repository"
_SAMPLE = 1 << 20
_BYTES_OF_A_TENSOR = 4096
# On a network disk a read takes milliseconds, and a large model has tens of thousands of tensors.
_READS_AT_ONCE = 64
_DOWNLOADS_AT_ONCE = 8
_READ_WHOLE = 128 << 20
_NOT_LOADED = re.compile(r"^\.|\.(log|out|jsonl|md|png)$|tfevents|^(trainer_state|optimizer|scheduler|rng_state)")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def weight_files(names: list[str]) -> list[str]:
    """Returns the files of weights that vLLM loads.

    Repositories often hold the same weights twice; vLLM loads one set.
    """
    top = [name for name in names if "/" not in name]
    sharded = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
    return (
        sharded
        or [name for name in top if name.endswith(".safetensors")]
        or [name for name in top if name.endswith(".bin") and name.startswith("pytorch_model")]
    )


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(file for file in path.iterdir() if file.is_file())


def loadable_files(path: Path) -> list[Path]:
    """Returns the files without the notes and logs that a training run leaves, and may still be writing."""
    return [file for file in files_in(path) if file == path or not _NOT_LOADED.search(file.name)]


def describe_config(path: Path) -> dict[str, Any]:
    return _contents(path, {file.name: file.stat().st_size for file in files_in(path)})


def describe_folder(path: Path) -> dict[str, Any]:
    modules = "".join(content_hash(folder)[:12] for folder in module_folders(path))
    return {**describe_config(path), "identity": content_hash(path), "modules_hash": modules}


def module_folders(path: Path) -> list[Path]:
    """Returns the subfolders that vLLM reads. Others may be a training run's checkpoints."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        names = [module["path"] for module in json.loads((path / "modules.json").read_text())]
        return [path / name for name in names if name and (path / name).is_dir()]
    return []


def content_hash(path: Path) -> str:
    """Hashes a model's files.

    Small files count whole. Of large ones every tensor is sampled, since a fine-tune may change only a few.
    """
    digest = hashlib.sha256()
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        for file in loadable_files(path):
            size = file.stat().st_size
            digest.update(json.dumps([file.name if file != path else "", size]).encode())
            with file.open("rb") as stream:
                if size <= _READ_WHOLE:
                    while chunk := stream.read(_SAMPLE):
                        digest.update(chunk)
                    continue
                starts = _tensor_middles(stream) if file.suffix == ".safetensors" else []
                with suppress(OSError, AttributeError):  # else each read fetches megabytes ahead
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                read = partial(os.pread, stream.fileno(), _BYTES_OF_A_TENSOR)
                for sample in pool.map(read, starts or range(0, size, size // 1024)):
                    digest.update(sample)
    return digest.hexdigest()


def _tensor_middles(stream: IO[bytes]) -> list[int]:
    length = int.from_bytes(stream.read(8), "little")
    try:
        header = json.loads(stream.read(min(length, _READ_WHOLE)))
        return sorted(8 + length + sum(one["data_offsets"]) // 2 for one in header.values() if "data_offsets" in one)
    except (ValueError, TypeError, AttributeError):
        return []


def commits(wanted: dict[str, str | None], download_dir: str | None) -> dict[str, Any]:
    """Returns the commit of each repository's revision, by the Hub or else by the cache. Unknown ones are left out."""
    import huggingface_hub as hub

    found, is_limited = {}, False
    for name, revision in wanted.items():
        try:
            found[name] = hub.HfApi().model_info(name, revision=revision, timeout=4).sha
        except Exception as error:
            try:
                found[name] = _ref(name, revision, download_dir).read_text().strip()
            except OSError:
                is_limited |= _status_of(error) == 429
    return {"commits": {name: commit for name, commit in found.items() if commit}, "is_limited": is_limited}


def snapshots(commits: dict[str, str]) -> dict[str, Any]:
    """Downloads whole repositories, and gives their folders. None while the Hub limits the rate."""
    import huggingface_hub as hub

    try:
        folders = {name: hub.snapshot_download(name, revision=commit) for name, commit in commits.items()}
    except Exception as error:
        if _status_of(error) != 429:
            raise
        return {"folders": None}
    for name, commit in commits.items():
        _note_commit(_ref(name, None, None), commit)
    return {"folders": folders}


def download(name: str, commit: str, download_dir: str | None, files: list[str]) -> dict[str, Any]:
    import huggingface_hub as hub

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(partial(hub.hf_hub_download, name, revision=commit, cache_dir=download_dir), files))
    return {}


def _note_commit(ref: Path, commit: str) -> None:
    """Writes a branch's commit into the cache.

    The Hub's client notes a branch's commit only when asked for the branch. A later start offline needs that.
    """
    with suppress(OSError):
        ref.parent.mkdir(parents=True, exist_ok=True)
        if not ref.exists() or ref.read_text() != commit:
            ref.write_text(commit)


def _status_of(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status_of(error.__cause__)


def _cache_of(name: str, download_dir: str | None) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(download_dir or HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"


def _ref(name: str, revision: str | None, download_dir: str | None) -> Path:
    return _cache_of(name, download_dir) / "refs" / (revision or "main")


def describe_repository(name: str, revision: str | None, download_dir: str | None) -> dict[str, Any]:
    import huggingface_hub as hub

    cache = _cache_of(name, download_dir)
    facts: dict[str, Any] = {"cache_folder": str(cache)}
    is_listed = False
    try:
        info = hub.HfApi().model_info(name, revision=revision, files_metadata=True, timeout=4)
        is_listed = True
        config = Path(hub.hf_hub_download(name, "config.json", revision=revision, etag_timeout=4))
    except Exception as error:
        cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str):
            snapshot = Path(cached).parent
            return {**facts, **describe_config(snapshot), "identity": f"{name}@{snapshot.name}"}
        problems = {"GatedRepoError": "gated", "RepositoryNotFoundError": "unknown", "HFValidationError": "unknown"}
        kind = {**problems, "RevisionNotFoundError": "revision"}.get(type(error).__name__, "unreadable")
        # A mirror of the hub says only this of a repository that it lacks.
        status = _status_of(error)
        if status == 429:
            kind = "rate_limited"
        elif kind == "unreadable" and status in (403, 404) and not is_listed and not _has_config(name, revision):
            kind = "unknown"
        return {**facts, "problem": kind, "detail": (str(error).strip().splitlines() or [""])[0][:200]}
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    hashes = {file.rfilename: file.lfs["sha256"] for file in info.siblings or () if file.lfs}

    def ask_about(file: str) -> None:
        with suppress(Exception):
            found = hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision), timeout=3)
            sizes[file], hashes[file] = found.size or 0, found.etag or ""

    def is_cached(file: str) -> bool:
        """Returns whether a file needs no download.

        A new commit has a new snapshot, whose unchanged files are the blobs that are there already.
        """
        blob = cache / "blobs" / hashes.get(file, "")
        return blob.is_file() or (cache / "snapshots" / str(info.sha) / file).exists()

    for file in [file for file in _TEMPLATE_FILES if file in sizes]:
        with suppress(Exception):
            hub.hf_hub_download(name, file, revision=config.parent.name, etag_timeout=4)
    weights = weight_files(list(sizes))
    with ThreadPoolExecutor(16) as pool:  # mirrors leave sizes and hashes out of the listing
        list(pool.map(ask_about, [file for file in weights if not (sizes[file] and file in hashes)]))
    missing = [file for file in weights if not is_cached(file)]
    facts.update(_contents(config.parent, sizes), identity=f"{name}@{info.sha}")
    facts["download_bytes"] = sum(sizes[file] for file in missing)
    if not any(file.startswith("consolidated") for file in sizes):  # else vLLM may load that set in place of ours
        facts["missing_weights"] = missing
    return facts


def _has_config(name: str, revision: str | None) -> bool:
    """Returns whether the repository's config.json can be had. Some mirrors serve files, and no listings."""
    import huggingface_hub as hub

    with suppress(Exception):
        return bool(hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision), timeout=4))
    return False


def _contents(folder: Path, sizes: dict[str, int]) -> dict[str, Any]:
    weights = [sizes[name] for name in weight_files(list(sizes))]
    facts: dict[str, Any] = {
        "weight_bytes": sum(weights) if weights and all(weights) else None,
        "is_sentence_model": "modules.json" in sizes,
        "vocabulary_folder": str(folder) if (folder / "o200k_base.tiktoken").exists() else None,
    }
    with suppress(OSError, ValueError):
        facts["config"] = dict(json.loads((folder / "config.json").read_text()))
    for file in reversed(_TEMPLATE_FILES):
        with suppress(OSError, ValueError, KeyError, TypeError):
            text = (folder / file).read_text("utf-8")
            # A tokenizer may have a list of templates, for tools and the like.
            facts["chat_template"] = str(json.loads(text)["chat_template"] or "") if file.endswith(".json") else text
    return facts


def describe(model: str, revision: str | None, download_dir: str | None, commit: str | None = None) -> dict[str, Any]:
    try:
        if os.path.exists(model):
            return describe_folder(Path(model))
    except OSError as error:
        return {"problem": "unreadable", "detail": str(error)}
    if model.startswith(("/", ".", "~", "dbfs:", "file:", "hdfs:")):
        return {"problem": "missing_path"}
    if ":" in model or model.count("/") > 1 or os.environ.get("VLLM_USE_MODELSCOPE"):
        return {"problem": "unreadable", "detail": OF_ANOTHER_KIND}
    found = describe_repository(model, commit or revision, download_dir)
    if commit and commit != revision and "config" in found:
        _note_commit(_ref(model, revision, download_dir), commit)
    return found


if __name__ == "__main__":
    asked, *arguments = json.load(sys.stdin)
    functions: dict[str, Any] = {one.__name__: one for one in (describe, commits, snapshots, download)}
    print(json.dumps(functions[asked](*arguments)))
