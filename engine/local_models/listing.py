"""Finds models by their files' names and sizes. Of a file's content it reads only the start."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ...errors import ModelFileError, OptionError, SeamlineError, SeamlineWarning
from ...formats.folders import LocalFolder, read_json
from ...formats.gguf_model import SHARD_NAME, gguf_models, shard_names
from ...formats.hub_cache import CachedRepository
from ...formats.hub_names import MAIN, shortest_name
from ...formats.ollama.store import stored_models
from ...formats.safetensors_model import ADAPTER_CONFIG, ADAPTER_FILE, INDEX, holds_checkpoint, weights_entry
from ...formats.sentence_modules import MODULES
from ...graph.record import record

if TYPE_CHECKING:
    from huggingface_hub import CachedRevisionInfo, HFCacheInfo

Place = Literal["hub", "ollama", "folder"]
Kind = Literal["model", "adapter"]
_GGUF_TYPE = re.compile(rb"general\.(?:type|architecture)\x08\0\0\0.\0{7}(adapter|mmproj|clip)", re.DOTALL)
"""Converters write these two keys first, so no vocabulary has to be parsed to find them."""
_DEEPEST_FOLDER = 2
"""LM Studio keeps a model in publisher/repository."""


@record
class LocalModel:
    id: str
    source: str
    """What `load` takes."""
    place: Place
    files: Sequence[Path]
    """Those of its weights."""
    problem: str | None = None
    kind: Kind = "model"

    @property
    def size(self) -> int:
        return sum(os.path.getsize(file) for file in self.files if os.path.isfile(file))


def all_models() -> list[LocalModel]:
    whole_first = sorted(hub_models(scan_hub_cache()), key=lambda model: model.problem is not None)
    newest = {model.id: model for model in reversed(whole_first)}
    return sorted([*newest.values(), *_ollama_models()], key=lambda model: (model.place, model.id.lower()))


def file_id(name: str) -> str:
    """A file's name without `.gguf`, and without a shard's numbers."""
    if shard := SHARD_NAME.fullmatch(name):
        return shard["stem"]
    return name[: -len(".gguf")] if name.lower().endswith(".gguf") else name


def is_one_model(name: str) -> bool:
    """Whether it is anything but a folder of models: one that `load` would not take, and that has some."""
    path = Path(os.path.expanduser(name))
    if not name or not os.path.isdir(path):
        return True
    files = LocalFolder(path).files
    return holds_checkpoint(files) or ADAPTER_CONFIG in files or len(gguf_models(files)) == 1 or not folder_models(name)


def folder_models(folder: str) -> list[LocalModel]:
    """Models that would share an id have their subfolders before it."""
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    try:
        os.listdir(root)
    except OSError as error:
        raise OptionError(f"Cannot list the folder {folder}: {error.strerror}. Name a folder of models.") from None
    found = list(_models_under(root, _DEEPEST_FOLDER))
    counts = Counter(model.id for model in found)

    def long_id(model: LocalModel) -> str:
        return "/".join([*Path(model.source).relative_to(root).parts[:-1], model.id])

    return [replace(model, id=long_id(model)) if counts[model.id] > 1 else model for model in found]


def scan_hub_cache() -> "HFCacheInfo | None":
    from huggingface_hub import constants, scan_cache_dir

    if not os.path.isdir(constants.HF_HUB_CACHE):
        return None
    try:
        cache = scan_cache_dir(constants.HF_HUB_CACHE)
    except (OSError, ValueError) as error:
        warnings.warn(f"The hub's cache cannot be read: {error}", SeamlineWarning, stacklevel=2)
        return None
    for fault in cache.warnings:
        if "models--" in str(fault):
            warnings.warn(f"A damaged part of the hub's cache is left out. {fault}", SeamlineWarning, stacklevel=2)
    return cache


def hub_models(cache: "HFCacheInfo | None") -> Iterator[LocalModel]:
    """Once for each revision that holds one, the main branch's first. Online, the name leads only to that."""
    for repo in (repo for repo in (cache.repos if cache else ()) if repo.repo_type == "model"):
        revisions = sorted(
            repo.revisions, key=lambda each: (MAIN not in each.refs, -each.last_modified, each.commit_hash)
        )
        cached = CachedRepository(repo.repo_id, MAIN)
        known = [
            on_the_hub.files if (on_the_hub := cached.remembered(each.commit_hash)) else file_names(each)
            for each in revisions
        ]
        for revision in revisions:
            for file, model in _models_among(revision.snapshot_path, file_names(revision), "hub"):
                name = shortest_name(repo.repo_id, file, known)
                yield replace(model, id=name, source=name if MAIN in revision.refs else model.source)


def file_names(revision: "CachedRevisionInfo") -> set[str]:
    return {file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files}


def _ollama_models() -> Iterator[LocalModel]:
    for name, blob in stored_models().items():
        if isinstance(blob, SeamlineError):
            yield LocalModel(name, name, "ollama", (), str(blob))
        else:
            yield LocalModel(name, name, "ollama", [blob], _problem([blob], b"GGUF"))


def _models_under(folder: Path, depth: int) -> Iterator[LocalModel]:
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        warnings.warn(f"{folder} is left out: {error.strerror}.", SeamlineWarning, stacklevel=2)
        return
    files = [entry.name for entry in entries if not os.path.isdir(entry)]
    yield from (model for _, model in _models_among(folder, files, "folder"))
    # The subfolders of an embedder are its layers.
    for entry in filter(os.path.isdir, entries if depth and MODULES not in files else ()):
        yield from _models_under(entry, depth - 1)


def _models_among(folder: Path, files: Collection[str], place: Place) -> Iterator[tuple[str | None, LocalModel]]:
    """Each with its GGUF file, or with None for a checkpoint. A projector is no model of its own."""
    if ADAPTER_CONFIG in files:
        weights = [folder / ADAPTER_FILE]
        yield None, LocalModel(folder.name, str(folder), place, weights, _problem(weights, b""), "adapter")
    elif holds_checkpoint(files):
        weights = [folder / name for name in _checkpoint_files(folder, files)]
        yield None, LocalModel(folder.name, str(folder), place, weights, _problem(weights, b""))
    for file in gguf_models(files):
        shards = [folder / name for name in shard_names(file)]
        model = LocalModel(file_id(file), str(folder / file), place, shards, _problem(shards, b"GGUF"))
        if (other := None if model.problem else _other_content(shards[0])) in (None, b"adapter"):
            yield file, replace(model, kind="adapter") if other else model


def _other_content(file: Path) -> bytes | None:
    with suppress(OSError), file.open("rb") as opened:
        return (found := _GGUF_TYPE.search(opened.read(1024))) and found[1]
    return None


def _checkpoint_files(folder: Path, files: Collection[str]) -> list[str]:
    entry = str(weights_entry(files))
    with suppress(ModelFileError):
        shards = (read_json(LocalFolder(folder), INDEX) or {}).get("weight_map") if entry == INDEX else None
        if isinstance(shards, dict) and shards:
            return sorted(set(map(str, shards.values())))
    return [entry]


def _problem(files: Sequence[Path], magic: bytes) -> str | None:
    if missing := [file for file in files if not os.path.isfile(file)]:
        return f"{missing[0].name} is missing"
    for file in files:
        try:
            with file.open("rb") as opened:
                if opened.read(len(magic)) != magic:
                    return f"{file.name} is not a GGUF file"
        except OSError as error:
            return f"{file.name} cannot be read: {error.strerror}"
    return None
