"""The models that `serve` offers, and their ids."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from ...engine.local_models.listing import LocalModel, all_models, file_id, folder_models, is_one_model
from ...errors import OptionError
from ...server.settings import IDLE_SECONDS, Entry, Settings
from ..output import notice
from .config_file import read_config


@dataclass(frozen=True)
class Catalog:
    entries: Sequence[Entry]
    is_alone: bool
    """Just one model was named. One that a search happens to find is not alone."""
    named: Collection[str]
    """The ids of those that were not found by a search, and so may need a download."""


def catalog_of(
    arguments: Sequence[str], settings: Settings, flags: Entry, public_name: Callable[[str], str]
) -> Catalog:
    tables = {} if settings.config is None else read_config(settings.config)
    stated = {name: table.source for name, table in tables.items() if table.source}
    folders = [each for each in arguments if not is_one_model(each)]
    folders += [] if settings.models_dir is None else [settings.models_dir]
    given = [each for each in arguments if each not in folders]
    is_alone = len(given) + len(stated) == 1 and not folders
    named = [(_id_of(public_name(each), each), each) for each in given] + [*stated.items()]
    found = [model for folder in folders for model in folder_models(folder)]
    usable = filter(_is_usable, found if folders or named else all_models())
    # A model that was named takes the place of one that was only found.
    sources = _by_id([(model.id, model.source) for model in usable if model.id not in dict(named)] + named)
    if not sources:
        where = f"in {', '.join(folders)}" if folders else "in the hub's cache or in Ollama's store"
        raise OptionError(f"There is no model {where}. Name one, or download one with `seamline pull owner/repo`.")
    for name in tables.keys() - sources.keys():
        remedy = f'Add model = "PATH", or use one of these ids: {", ".join(sources)}'
        raise OptionError(f"{tables[name].where}: no model has that id. {remedy}.")
    if settings.alias and not is_alone:
        raise OptionError("--alias names one model, and this server has several. Give them ids with --config.")
    if settings.models_memory_margin and is_alone:
        notice("--models-memory-margin changes nothing: there is one model. --devices sets its memory.")
    idle = (-1 if is_alone else IDLE_SECONDS) if settings.idle_seconds is None else settings.idle_seconds
    flags = replace(flags, idle_seconds=None if idle < 0 else idle)
    entries = [replace(flags, name=name, source=source) for name, source in sources.items()]
    entries = [tables[entry.name].over(entry) if entry.name in tables else entry for entry in entries]
    if is_alone:
        entries = [replace(entries[0], name=settings.alias or (public_name(given[0]) if given else entries[0].name))]
    return Catalog(entries, is_alone, dict(named))


def _id_of(public_name: str, source: str) -> str:
    return file_id(public_name) if os.path.isfile(os.path.expanduser(source)) else public_name


def _is_usable(model: LocalModel) -> bool:
    if model.kind == "adapter":  # it is served only if it is named, since it may need its base downloaded
        return False
    if problem := model.problem or (not model.id.isprintable() and "its name is not printable text"):
        notice(f"warning: {model.id} is not served: {problem}")
    return not problem


def _by_id(models: Sequence[tuple[str, str]]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for name, source in models:
        if os.path.realpath(sources.setdefault(name, source)) != os.path.realpath(source):
            raise OptionError(
                f"{sources[name]} and {source} would both have the id {name}. Rename one, or give ids with --config."
            )
        if source and not name.strip():
            raise OptionError(f"{source} would have an empty id. Give it one with --config.")
    return sources
