"""Opens `ollama:NAME:TAG` where Ollama keeps it: a manifest for each name lists blobs, and one of them is a GGUF."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import ModelFileError, SeamlineError, UnsupportedError
from ..diagnosis import damaged, quoted
from ..folders import LocalFolder, read_json
from ..gguf_model import open_gguf
from ..model_file import ModelFile

SCHEME = "ollama:"
_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
"""A user's own, and that of the Linux service."""
_MANIFESTS = ("manifests-v2", "manifests")
"""The first counts."""
_IMPLIED = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?|^library/")
_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repeat_penalty": ("penalty_repeat", float),
    "repeat_last_n": ("penalty_last_n", int),
}
"""From a Modelfile's parameters to GGUF's keys under `general.sampling.`."""
_NOT_APPLIED = {"system": "SYSTEM", "messages": "MESSAGE", "template": "TEMPLATE"}
"""Layers, by their words in a Modelfile."""


def stored_models() -> dict[str, Path | SeamlineError]:
    """Each name's GGUF blob, or why it cannot be run."""
    found: dict[str, Path | SeamlineError] = {}
    for store in _stores():
        blobs = LocalFolder(store / "blobs")
        for name, manifest in ((SCHEME + name, manifest) for name, manifest in _manifests(store)):
            try:
                found.setdefault(name, blobs.path / _usable_layers(manifest, blobs, name)["model"])
            except SeamlineError as error:
                found.setdefault(name, error)
    return found


def _usable_layers(manifest: Path, blobs: LocalFolder, name: str) -> dict[str, str]:
    layers = _layers(read_json(LocalFolder(manifest.parent), manifest.name) or {}, blobs, name)
    if "adapter" in layers:
        raise UnsupportedError(f"{name} has an adapter, which Seamline cannot apply. Merge it into its model first.")
    if "model" not in layers:
        raise UnsupportedError(f"{name} holds no GGUF; it may be a cloud or MLX model. Pull a tag such as q4_K_M.")
    if absent := [layers[kind] for kind in ("model", "params") if kind in layers and layers[kind] not in blobs.files]:
        raise _lacks(name, absent[0])
    return layers


def open_ollama_model(name: str) -> ModelFile:
    store, manifest = _find(name)
    blobs = LocalFolder(store / "blobs")
    layers = _usable_layers(manifest, blobs, name)
    file = open_gguf(blobs, layers["model"], name)
    parameters = read_json(blobs, layers.get("params", "")) or {}
    sampling = {
        parameter: (f"general.sampling.{key}", kind(value))
        for parameter, (key, kind) in _SAMPLING_KEYS.items()
        if type(value := parameters.get(parameter, "")) in (int, kind) and abs(value) < 2**31
    }
    left = [word for kind, word in _NOT_APPLIED.items() if kind in layers]
    left += [f"PARAMETER {key[:40]}" for key in parameters if key not in sampling]
    notes = [f"of the Modelfile of {name}, these are not applied: {', '.join(left[:12])}"] if left else []
    return replace(file.with_metadata({**file.metadata, **dict(sampling.values())}), notes=(*file.notes, *notes))


def projector_blob(name: str) -> Path | None:
    """A model that was made from llama.cpp's files has its mmproj file as a layer."""
    store, manifest = _find(name)
    blobs = LocalFolder(store / "blobs")
    blob = _usable_layers(manifest, blobs, name).get("projector")
    if blob and blob not in blobs.files:
        raise _lacks(name, blob)
    return blobs.path / blob if blob else None


def _lacks(name: str, blob: str) -> ModelFileError:
    return ModelFileError(f"{name} lacks its blob {blob}. Run `ollama pull {name.removeprefix(SCHEME)}` again.")


def _find(name: str) -> tuple[Path, Path]:
    """The store and the manifest. The name is only compared, and never becomes a path."""
    stores = _stores()
    wanted, known = _short_name(name.removeprefix(SCHEME)), []
    for store in stores:
        for each, manifest in _manifests(store):
            if each.lower() == wanted.lower():
                return store, manifest
            known.append(each)
    choices = f"name one of: {', '.join(sorted(set(known))[:40])}" if known else "set OLLAMA_MODELS to a store's folder"
    raise ModelFileError(
        f"Ollama's store at {' or '.join(map(str, stores))} has no {quoted(wanted)}. Pull it with Ollama, or {choices}."
    )


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(each)).absolute() for each in ([chosen] if chosen else _USUAL_STORES)]


def _manifests(store: Path) -> Iterator[tuple[str, Path]]:
    for root in (store / folder for folder in _MANIFESTS):
        for path in filter(os.path.isfile, root.glob("*/*/*/[!.]*") if os.path.isdir(root) else ()):
            yield _short_name(f"{path.parent.relative_to(root).as_posix()}:{path.name}"), path


def _short_name(name: str) -> str:
    """As `ollama list` shows it."""
    return _IMPLIED.sub("", name) + ("" if ":" in name.rpartition("/")[2] else ":latest")


def _layers(manifest: dict[str, Any], blobs: LocalFolder, name: str) -> dict[str, str]:
    """Each kind's blob. A tag may list a manifest for each of Ollama's engines, of which only some were pulled."""
    if "manifests" in manifest:
        ggufs = [each for each in _entries(manifest, "manifests", name) if each.get("format") == "gguf"]
        ggufs.sort(key=lambda each: each.get("runner") != "llamacpp")
        manifest = next(filter(None, (read_json(blobs, _blob(each)) for each in ggufs)), {})
    return {str(each.get("mediaType")).rpartition(".")[2]: _blob(each) for each in _entries(manifest, "layers", name)}


def _entries(manifest: dict[str, Any], key: str, name: str) -> list[dict[str, Any]]:
    entries = manifest.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise damaged(name, f"its manifest has {quoted(entries)} as its {key}")
    return entries


def _blob(entry: dict[str, Any]) -> str:
    return str(entry.get("digest"))[:100].replace(":", "-")
