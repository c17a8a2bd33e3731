"""Sets up a session's prompt cache, and says in the plan what it will do."""

import os
from collections.abc import Iterator
from functools import partial

from ...errors import OptionError
from ...graph.ops import PAGE_CELLS
from ...options import Options
from ...scheduler.cache.kv_cache import PagedCache
from ...scheduler.cache.parts import part_sizes, snapshot_bytes
from ...scheduler.loaded import Loaded
from ...scheduler.plan import Plan, mebibytes
from ...scheduler.trials import DECODE, DRAFT
from ..model import Model
from .prompt_cache import PromptCache
from .store import Store
from .writer import Writer


def open_store(options: Options) -> Store | None:
    return Store(options.prompt_cache, options.prompt_cache_limit) if options.prompt_cache else None


def new_writer(model: Model, loaded: Loaded, store: Store) -> Writer:
    from .key import are_unchanged, weight_files  # slow to import, and most runs have no use for it

    files = [*weight_files(model), *(weight_files(model.draft) if model.draft else ())]
    return Writer(store, loaded.disk_staging()[1], partial(are_unchanged, files))


def open_prompt_cache(
    model: Model, phases: list[str], cache: PagedCache, loaded: Loaded, writer: Writer
) -> PromptCache:
    from .key import Key

    graphs = [loaded.plan.phases[name].graph for name in phases]
    key = Key(model, loaded.plan, graphs, writer.store)
    return PromptCache(key.digest, key.memos, part_sizes(graphs[0]), cache, loaded, phases[0], writer)


def prompt_cache_notes(options: Options, plan: Plan) -> Iterator[str]:
    """It touches no file."""
    if not (folder := options.prompt_cache):
        return
    if os.path.exists(path := os.path.expanduser(folder)) and not os.path.isdir(path):
        raise OptionError(f"prompt_cache is {folder}, which is a file. Name a folder; it is made if it is absent.")
    sizes = [part_sizes(plan.phases[name].graph) for name in (DECODE, DRAFT + DECODE) if name in plan.phases]
    token, snapshot = sum(each.get(None, 0) for each in sizes) // PAGE_CELLS, sum(map(snapshot_bytes, sizes))
    staging = sum(sum(own.disk_staging) for own in plan.trial.footprints.values())
    costs = [f"{mebibytes(size)} a {unit}" for size, unit in ((token, "token"), (snapshot, "snapshot")) if size]
    yield (
        f"prefixes are kept in {folder}, up to {mebibytes(options.prompt_cache_limit)}: {' and '.join(costs)}, "
        f"through {mebibytes(staging)} of the host's compute memory"
    )
