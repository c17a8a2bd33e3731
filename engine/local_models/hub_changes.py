"""Adds a model to the hub's cache, or removes one."""

import fnmatch
import os
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import ModelFileError, OptionError, SeamlineError, SeamlineWarning
from ...formats import ModelFile, open_model
from ...formats.hub_model import TEXT_FILES, open_hub_model
from ...formats.hub_names import MAIN, HubName, exact_matches, parse_hub_name
from ...formats.ollama.store import SCHEME
from ...formats.safetensors_model import ADAPTER_CONFIG, INDEX, weights_entry
from ...formats.sentence_modules import module_configs
from ...graph.record import record
from ...options import Options
from ..images.finding import PROJECTOR_NAME, open_projector
from ..loading import _with_companions
from ..model import Model
from ..weights.adapters.opening import base_of, is_adapter
from .listing import LocalModel, file_names, hub_models, scan_hub_cache

if TYPE_CHECKING:
    from huggingface_hub import CachedRevisionInfo, DeleteCacheStrategy

_MODULE_WEIGHTS = "[0-9]*_*/model.safetensors"


@record
class Removal:
    name: str
    files: list[Path]
    strategy: "DeleteCacheStrategy"
    whole_repository: "DeleteCacheStrategy"
    """Follows if nothing else is left by then, not even a part of a download."""

    def carry_out(self) -> None:
        try:
            self.strategy.execute()
            folders = [repo / part for repo in self.whole_repository.repos for part in ("blobs", "snapshots")]
            if all(path.is_dir() for folder in folders for path in folder.rglob("*")):
                self.whole_repository.execute()
        except OSError as error:
            raise ModelFileError(f"{self.name} cannot be removed: {error}. Check the cache's permissions.") from None
        if left := [file for file in self.files if os.path.lexists(file)]:  # the library only logs some failures
            raise ModelFileError(f"{left[0]} could not be removed. Check the cache's permissions.")


def pull(name: str, options: Options) -> list[ModelFile]:
    """The hub's newest version of it, or with a warning what is cached if the hub cannot be reached.

    An adapter's base and a repository's projector follow it.
    """
    hub_name = _hub_name(name, "Use `ollama pull`", "It can be run as it is")

    def warn_if_unusable(headers: ModelFile) -> None:
        try:
            if not is_adapter(headers):
                _with_companions(headers, Options(mmproj=False), Model.check, download=False).check()
        except SeamlineError as error:
            warnings.warn(f"It will not run as it is. {error}", SeamlineWarning, stacklevel=2)

    file = open_hub_model(hub_name, download=True, before_download=warn_if_unusable, refresh=True)
    try:
        return [file, *_companions(file, options)]
    except SeamlineError as error:
        warnings.warn(f"It will not run on its own. {error}", SeamlineWarning, stacklevel=2)
        return [file]


def fetch(model: str | None, options: Options) -> None:
    """Download whatever `load` would, and refuse what is not there."""
    for name in (options.draft_model, options.mmproj, *(path for path, _ in options.lora)):
        if isinstance(name, str):
            open_model(name).close()
    if options.tokenizer:
        open_model(options.tokenizer, download=False).close()
    if model:
        file = open_model(model)
        with closing(file), suppress(SeamlineError):  # the first request for it will tell of the fault
            for each in _companions(file, options):
                each.close()


def _companions(file: ModelFile, options: Options) -> list[ModelFile]:
    """The files that `load` would open with it, though nobody named them."""
    if base := base_of(file):
        return [open_model(base)]
    _, projector = open_projector(file, options, download=True, check=lambda it: Model(file, options, None, (), it))
    return [projector] if projector and projector is not file else []


def plan_removal(name: str) -> Removal:
    """From every revision, unless a link names one other than main. A blob stays while another file links to it."""
    by_ollama = f"Use `ollama rm {name.removeprefix(SCHEME)}`"
    wanted, cache = _hub_name(name, by_ollama, "Delete it as you would any file"), scan_hub_cache()
    repos = [each for each in (cache.repos if cache else ()) if each.repo_type == "model"]
    repo = next((each for each in repos if each.repo_id == wanted.repo), None)
    if not cache or not repo:
        raise ModelFileError(f"{wanted.repo} is not in the hub's cache. `seamline list` shows what is.")
    cache = replace(cache, repos=frozenset([repo]))  # a fork has the same commits, and they are not to go
    revisions = [each for each in repo.revisions if wanted.revision in (MAIN, each.commit_hash, *each.refs)]
    if not revisions and wanted.revision != MAIN:
        raise ModelFileError(
            f"The cache has no revision {wanted.revision} of {wanted.repo}. `hf cache ls --revisions` shows its own."
        )
    everything = {file.file_path: file for revision in revisions for file in revision.files}
    folders = {revision.snapshot_path for revision in revisions}
    within = [model for model in hub_models(cache) if folders.intersection(model.files[0].parents)]
    models = _named(wanted, revisions, within)
    paths = {path for model in models for path in model.files}
    if models[0].id == repo.repo_id:  # a checkpoint
        for revision in revisions:
            index = [INDEX] if weights_entry(file_names(revision)) == INDEX else []
            modules = [*module_configs(file_names(revision)), *fnmatch.filter(file_names(revision), _MODULE_WEIGHTS)]
            names = (*index, *modules, *TEXT_FILES, ADAPTER_CONFIG)
            paths |= {revision.snapshot_path / name for name in names}
    if {model.id for model in hub_models(cache)} == {models[0].id}:  # no other model is left to use them
        paths |= {path for path in everything if PROJECTOR_NAME.search(path.name)}
    chosen = sorted(paths & everything.keys())
    whole_repository = cache.delete_revisions(*(revision.commit_hash for revision in repo.revisions))
    return Removal(models[0].id, chosen, cache.delete_files(*(everything[path] for path in chosen)), whole_repository)


def _named(wanted: HubName, revisions: list["CachedRevisionInfo"], models: list[LocalModel]) -> list[LocalModel]:
    """One model, in each revision that has it. Nothing is guessed, as it would be for a download."""
    found = [model for model in models if model.id.lower() == str(wanted).lower()]
    if wanted.tag and not found:
        for revision in revisions:
            matches = {revision.snapshot_path / each for each in exact_matches(file_names(revision), wanted.tag)}
            found += [model for model in models if matches.intersection(model.files)]
    found = found or ([] if wanted.tag else models)
    if not models:
        raise ModelFileError(f"The cache has no model of {wanted.repo}. `hf cache rm` removes its other files.")
    if len({model.id for model in found}) != 1:
        choices = ", ".join(sorted({model.id for model in found or models}))
        raise ModelFileError(f"{wanted} is {'several models' if found else 'not cached'}. Name one of: {choices}.")
    return found


def _hub_name(name: str, for_ollama: str, for_a_path: str) -> HubName:
    if name.startswith(SCHEME):
        raise OptionError(f"{name} is in Ollama's store, which Seamline only reads. {for_ollama}.")
    if os.path.exists(os.path.expanduser(name)):
        raise OptionError(f"{name} is a path here, not a model of the hub. {for_a_path}.")
    if not (hub_name := parse_hub_name(name)):
        raise OptionError(
            f"{name!r} is no name on the hub. Write owner/repo or owner/repo:Q4_K_M. "
            "A model in a folder is a file like any other, and Ollama manages its own."
        )
    return hub_name


def names_no_path(name: str) -> bool:
    """Whether it is spelled as a model of the hub, or of Ollama."""
    return name.startswith(SCHEME) or parse_hub_name(name) is not None
