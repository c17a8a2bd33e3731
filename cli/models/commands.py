"""`seamline pull`, `list` and `rm`"""

import json
import sys
from typing import TYPE_CHECKING

import click

from ...errors import OptionError
from ...options import Options
from ..command import argument, command, flag
from ..output import notice, printable, result

if TYPE_CHECKING:
    from ...engine.local_models.listing import LocalModel

_takes_hub_name = argument("name", "NAME", "owner/repo or owner/repo:Q4_K_M.")


@command
@_takes_hub_name
@flag("no_mmproj", bool, "Leave out the repository's projector.")
def pull(name: str, no_mmproj: bool) -> None:
    """Download a model from the hub, or its newest version."""
    from ...engine.local_models import hub_changes

    for file in hub_changes.pull(name, Options(mmproj=False if no_mmproj else None)):
        for note in file.notes:
            notice(f"note: {note}")
        size = _size(sum(each.size for each in file.mapped_files()))
        result(printable(f"{file.name} is in the hub's cache ({size})."))
        file.close()


@command
@flag("as_json", bool, "Print JSON. Sizes are bytes.", "--json")
@flag("models_dir", str, "Also show the models in this folder.", metavar="DIR")
def list_models(as_json: bool, models_dir: str | None) -> None:
    """Show the models in the hub's cache and in Ollama's store. It uses no network."""
    from ...engine.local_models.listing import all_models, folder_models

    models = [*([] if models_dir is None else folder_models(models_dir)), *all_models()]
    if as_json:
        keys = ("id", "source", "place", "size", "problem", "kind")
        result(json.dumps([{key: getattr(model, key) for key in keys} for model in models], indent=2))
    elif not models:
        notice("There are no models here. Download one with `seamline pull owner/repo`.")
    else:
        rows = [(_one_line(each.id), _size(each.size), each.place, _remark(each)) for each in models]
        width = max(len(row[0]) for row in rows)
        for name, size, place, problem in [("ID", "SIZE", "PLACE", ""), *rows]:
            result(f"{name:{width}}  {size:>10}  {place:6}  {problem}".rstrip())


@command
@_takes_hub_name
@flag("yes", bool, "Do not ask first.", "--yes", "-y")
def rm(name: str, yes: bool) -> None:
    """Remove a model from the hub's cache. It asks first."""
    from ...engine.local_models.hub_changes import plan_removal

    removal = plan_removal(name)
    freed = _size(removal.strategy.expected_freed_size)
    if not yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise OptionError(f"There is no terminal to ask on, so {removal.name} stays. Add --yes to remove it.")
        for file in removal.files:
            notice(f"  {file}")
        notice(f"Remove {removal.name}, which frees {freed}? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            notice("Nothing was removed.")
            click.get_current_context().exit(1)
    removal.carry_out()
    result(printable(f"Removed {removal.name}, which freed {freed}."))


def _remark(model: "LocalModel") -> str:
    return _one_line(model.problem or ("a LoRA adapter" if model.kind == "adapter" else ""))


def _one_line(text: str) -> str:
    return " ".join(printable(text).splitlines())


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 1 << 30 else f"{nbytes / 2**20:.1f} MiB"
