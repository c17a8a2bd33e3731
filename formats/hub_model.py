"""Models named `owner/repo` or `owner/repo:QUANT`: which files they need, and when to ask the hub."""

import re
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import ModelFileError, SeamlineError, SeamlineWarning
from ..graph.record import record
from .file_tensor import FileTensor
from .folders import TOOL_TEMPLATE, LocalFolder, read_json
from .gguf_model import gguf_models, open_gguf
from .hub_cache import MAY_ASK_THE_HUB, CachedRepository, HubUnreachableError, Listing, cache_only
from .hub_names import MAIN, HubName, choose_gguf, exact_matches
from .model_file import ModelFile
from .safetensors_model import (
    CONFIG,
    SINGLE_FILE,
    TIKTOKEN_FILE,
    has_tokenizer,
    holds_checkpoint,
    open_safetensors,
    weights_entry,
)
from .sentence_modules import MODULES, module_configs
from .sources import AbsentFileError, MappedFile, Source

Check = Callable[[ModelFile], None]
_NEEDED_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    TIKTOKEN_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_FURTHER_FILES = (TOOL_TEMPLATE, "preprocessor_config.json", "processor_config.json")
"""An earlier download may lack these, and may work without."""
_WITHOUT_TOKENIZER_JSON = ("vocab.txt", "added_tokens.json")
TEXT_FILES = (*_NEEDED_FILES, *_FURTHER_FILES, *_WITHOUT_TOKENIZER_JSON)


@record
class HubFolder:
    name: str
    cache: CachedRepository
    listing: Listing
    download: bool

    @property
    def files(self) -> Collection[str]:
        return self.listing.files

    def open(self, name: str) -> Source:
        if self.download or self.cache.path(self.listing.commit, name).is_file():
            return self.open_whole(name)
        from .hub_client import RemoteFile

        return RemoteFile(self.name, self.listing.commit, name)

    def open_whole(self, name: str) -> Source:
        return MappedFile(self.fetch(name))

    def fetch(self, name: str) -> Path:
        path = self.cache.path(self.listing.commit, name)
        if path.is_file():
            return path
        from .hub_client import download

        return download(self.name, self.listing.commit, name)


def open_hub_model(
    name: HubName, *, download: bool, before_download: Check | None = None, refresh: bool = False
) -> ModelFile:
    """Use the cache if it has what is needed, else the hub, else a whole copy from another commit, else any part.

    With `refresh` the hub comes first.
    """
    cache = CachedRepository(name.repo, name.revision)
    downloaded = cache.downloaded()
    # Fetching one model moves the branch, and leaves the repository's other models in the commits before.
    others = [each for each in cache.snapshots() if each != downloaded] if name.revision == MAIN else []

    def whole_copy() -> ModelFile | None:
        copies = (_open_whole(name, cache, each) for each in [downloaded, *others] if each)
        return next((each for each in copies if each is not None), None)

    def open_listed(listing: Listing, *, lazy: bool = not download) -> ModelFile:
        if lazy and name.tag is None and any(holds_checkpoint(each.files) for each in others):
            lazy = whole_copy() is None  # weights that are out of reach must show now, while the copy can stand in
        folder = HubFolder(name.repo, cache, listing, download=False)
        opener = _opener(folder, name, lazy)
        model = opener(folder)
        if not download or _is_on_disk(model):
            return model
        if before_download:
            before_download(model)
        return opener(replace(folder, download=True))

    def open_newest() -> ModelFile:
        if downloaded is not None and not refresh:
            with suppress(AbsentFileError):
                if remembered := cache.remembered(downloaded.commit):
                    return open_listed(remembered)
                if _looks_whole(downloaded.files, name.tag) and not _may_lack_modules(cache, downloaded, name.tag):
                    return open_listed(downloaded, lazy=False)  # a missing shard must show while it can be fetched

        from .hub_client import fetch_listing

        try:
            listing = fetch_listing(name.repo, name.revision)
        except HubUnreachableError:
            model = whole_copy()
            if model is None and downloaded is not None:
                with suppress(AbsentFileError):
                    model = open_listed(_presume_weights(downloaded))
            if model is None:
                raise
            if refresh:
                why = f"The hub cannot be reached, or offline mode is on, so no newer version of {name} was looked for."
                warnings.warn(f"{why} Check the connection and HF_HUB_OFFLINE.", SeamlineWarning, stacklevel=2)
            return model
        model = open_listed(listing)
        _follow(name, cache, listing, downloaded)
        return model

    try:
        return open_newest()
    except ModelFileError as error:
        is_out_of_reach = isinstance(error, HubUnreachableError | AbsentFileError) or not MAY_ASK_THE_HUB.get()
        if refresh or not is_out_of_reach or (copy := whole_copy()) is None:
            raise
        return copy


def _open_whole(name: HubName, cache: CachedRepository, snapshot: Listing) -> ModelFile | None:
    """The model, if this commit has all of it on disk."""
    remembered = cache.remembered(snapshot.commit)
    if remembered or _looks_whole(snapshot.files, name.tag):
        folder = HubFolder(name.repo, cache, remembered or snapshot, download=False)
        with suppress(SeamlineError), cache_only():
            if _is_on_disk(model := _opener(folder, name, lazy=False)(folder)):
                return model
    return None


def _follow(name: HubName, cache: CachedRepository, listing: Listing, downloaded: Listing | None) -> None:
    from .hub_client import record_revision

    # Pointing the branch at a commit of which nothing is cached would hide an older download.
    if cached := [path for file in listing.files if (path := cache.path(listing.commit, file)).is_file()]:
        cache.remember(listing)
        if downloaded is None or downloaded.commit != listing.commit:
            smallest = min(cached, key=lambda path: path.stat().st_size)
            record_revision(name.repo, name.revision, smallest.relative_to(cache.path(listing.commit, "")).as_posix())


def _is_on_disk(model: ModelFile) -> bool:
    return all(isinstance(each, FileTensor) and isinstance(each.source, MappedFile) for each in model.tensors.values())


def _looks_whole(files: Collection[str], tag: str | None) -> bool:
    """Whether another program's download can be trusted without knowing what else the repository has."""
    if tag is not None:
        return bool(exact_matches(files, tag))
    return holds_checkpoint(files) and has_tokenizer(files)


def _may_lack_modules(cache: CachedRepository, downloaded: Listing, tag: str | None) -> bool:
    """transformers downloads an embedder without the files that say how it pools."""
    if tag is not None or any("_Pooling/" in file for file in module_configs(downloaded.files)):
        return False
    config = read_json(LocalFolder(cache.path(downloaded.commit, "")), CONFIG) or {}
    return MODULES in downloaded.files or bool(re.search(r"(?<!Head)Model'", str(config.get("architectures"))))


def _presume_weights(downloaded: Listing) -> Listing:
    """A cached tokenizer works offline. Whoever wants its weights must hear of the hub, not that there are none."""
    files = downloaded.files
    if CONFIG in files and not weights_entry(files) and not gguf_models(files):
        return Listing(downloaded.commit, files | {SINGLE_FILE})
    return downloaded


def _opener(folder: HubFolder, name: HubName, lazy: bool) -> Callable[[HubFolder], ModelFile]:
    """Settles which files are the model."""
    if name.tag is None and (not gguf_models(folder.files) or holds_checkpoint(folder.files)):
        for file in _NEEDED_FILES:
            if file in folder.files:
                folder.fetch(file)  # now, so that the model also works offline later
        further = {*_FURTHER_FILES, *_WITHOUT_TOKENIZER_JSON * ("tokenizer.json" not in folder.files)}
        for file in further.intersection(folder.files).union(module_configs(folder.files)):
            with suppress(HubUnreachableError):
                folder.fetch(file)
        return partial(open_safetensors, model_name=str(name), lazy=lazy)
    file, had_a_choice = choose_gguf(name, folder.files)
    notes = (f"{name} is {file}; write {name.repo}:QUANT or {name.repo}:FILE for another",) if had_a_choice else ()
    beside = [name.of_file(each) for each in folder.files]

    def opened(folder: HubFolder) -> ModelFile:
        model = open_gguf(folder, file, str(name))
        return replace(model, notes=(*notes, *model.notes), neighbours=beside.copy)

    return opened
