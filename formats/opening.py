"""From whatever names a model to its `ModelFile`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import ModelFileError, OptionError
from .folders import LocalFolder, read_text
from .gguf_model import SHARD_NAME, gguf_models, open_gguf
from .hub_names import parse_hub_name
from .model_file import ModelFile
from .ollama.store import SCHEME, open_ollama_model
from .safetensors_header import looks_like_safetensors
from .safetensors_model import ADAPTER_CONFIG, CONFIG, INDEX, holds_checkpoint, open_safetensors
from .sources import MappedFile


def open_model(
    source: str | os.PathLike[str],
    *,
    download: bool = True,
    before_download: Callable[[ModelFile], None] | None = None,
) -> ModelFile:
    """Open a GGUF file, a model's folder, a `tokenizer.json`, `owner/repo[:QUANT]`, a link to the hub or `ollama:NAME`.

    No weight is read. With `download=False`, a hub model that is not cached has headers and text files but no data.
    `before_download` gets it in that state, and may raise.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise OptionError(f"{source!r} names no model. Give a path, or a hub name such as owner/repo.")
    name = os.fsdecode(source)
    path = Path(os.path.expanduser(name)).absolute()  # text files are read later, perhaps from another directory
    if os.path.isdir(path):
        return _open_folder(LocalFolder(path), name)
    if os.path.exists(path):
        return _open_file(path, name)
    if os.path.islink(path):
        raise ModelFileError(f"{name} is a link to {os.readlink(path)}, which does not exist. Mend the link.")
    if isinstance(source, str) and name.startswith(SCHEME):
        return open_ollama_model(name)
    if isinstance(source, str) and (hub_name := parse_hub_name(name)):
        from .hub_model import open_hub_model

        return open_hub_model(hub_name, download=download, before_download=before_download)
    raise ModelFileError(
        f"{name} does not exist. Name a GGUF file, a folder with {CONFIG} and safetensors, "
        "or a hub model as owner/repo or owner/repo:Q4_K_M."
    )


def _open_folder(folder: LocalFolder, name: str) -> ModelFile:
    models = gguf_models(folder.files)
    if not models or holds_checkpoint(folder.files) or ADAPTER_CONFIG in folder.files:
        return open_safetensors(folder, name)
    if len(models) > 1:
        raise ModelFileError(f"{name} holds several GGUF models. Name one of them: {', '.join(models)}.")
    return _open_local_gguf(folder, models[0], name)


def _open_file(path: Path, name: str) -> ModelFile:
    folder = LocalFolder(path.parent)
    suffix = path.suffix.lower()
    if path.name in (CONFIG, INDEX, ADAPTER_CONFIG):
        return open_safetensors(folder, name)
    if suffix == ".json":
        return ModelFile(name, "safetensors", {}, {}, partial(_read_beside_tokenizer, folder, path.name))
    if suffix == ".safetensors" or looks_like_safetensors(MappedFile(path).read(0, 16)):
        is_shard = INDEX in folder.files or "-of-" in path.name
        return open_safetensors(folder, name, entry=None if is_shard else path.name)
    if not SHARD_NAME.fullmatch(path.name) and SHARD_NAME.fullmatch(path.resolve().name):
        path = path.resolve()  # a short link to a shard, whose fellows lie beside its target
    return _open_local_gguf(LocalFolder(path.parent), path.name, name)


def _open_local_gguf(folder: LocalFolder, file: str, name: str) -> ModelFile:
    return replace(open_gguf(folder, file, name), neighbours=lambda: [str(folder.path / each) for each in folder.files])


def _read_beside_tokenizer(folder: LocalFolder, tokenizer: str, name: str) -> str | None:
    # A path to tokenizer_config.json and the like means the tokenizer that it belongs to.
    is_companion = tokenizer.endswith(("_config.json", "_map.json"))
    return read_text(folder, tokenizer if name == "tokenizer.json" and not is_companion else name)
