"""Plans every GGUF model of a repository or folder, from headers alone."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backends.devices import open_devices
from ..backends.interface import Backend
from ..errors import ModelFileError, OptionError, SeamlineError
from ..formats.folders import Folder, LocalFolder
from ..formats.gguf_model import gguf_models, open_gguf
from ..formats.hub_cache import CachedRepository
from ..formats.hub_model import HubFolder
from ..formats.hub_names import parse_hub_name, quant_label
from ..formats.sources import Source
from ..options import Options
from ..scheduler.plan import FORMAT, Plan
from .loading import _with_companions
from .model import Model
from .planning import plan_model
from .plugins import read_plugins

_MOST_MODELS = 100


@dataclass
class _Sized:
    """A folder that notes the size of each file that is opened."""

    folder: Folder
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def files(self) -> Collection[str]:
        return self.folder.files

    def open(self, name: str) -> Source:
        source = self.folder.open(name)
        self.sizes[name] = source.size
        return source

    def open_whole(self, name: str) -> Source:
        return self.folder.open_whole(name)


def compare(location: str, options: Options) -> dict[str, Any]:
    """A row for each model, the smallest first. One that cannot be planned has `error`, and comes last."""
    devices = open_devices(options.devices, options.threads, options.cuda_graphs)  # all rows get the same budgets
    read_plugins(options.plugin)
    folder = _folder(location)
    files = gguf_models(folder.files)
    if not files:
        raise ModelFileError(f"{location} has no GGUF models to compare. Leave --compare out, or name one that has.")
    if len(files) > _MOST_MODELS:
        raise ModelFileError(f"{location} has {len(files)} models; at most {_MOST_MODELS} are compared. Plan one.")
    rows = sorted(_rows(folder, files, options, devices), key=lambda row: (bool(row["error"]), row["size"] or 0))
    warnings = [text for device in devices for text in (*device.settings.missed, *device.settings.doubts)]
    return {"format": FORMAT, "models": rows, "warnings": warnings}


def _folder(location: str) -> Folder:
    if os.path.isdir(path := Path(os.path.expanduser(location)).absolute()):
        return LocalFolder(path)
    name = None if os.path.exists(path) else parse_hub_name(location)
    if name is None or name.tag:
        raise OptionError(f"--compare takes a whole repository, as owner/repo, or a folder, and {location} is neither.")
    from ..formats.hub_client import fetch_listing

    listing = fetch_listing(name.repo, name.revision)
    return HubFolder(name.repo, CachedRepository(name.repo, name.revision), listing, download=False)


def _rows(folder: Folder, files: list[str], options: Options, devices: list[Backend]) -> Iterator[dict[str, Any]]:
    labels = [quant_label(file) for file in files]
    start = f"{folder.path}{os.sep}" if isinstance(folder, LocalFolder) else f"{folder.name}:"
    neighbours = [start + name for name in folder.files]
    for file, label in zip(files, labels, strict=True):
        row: dict[str, Any] = {"file": file, "quant": label if labels.count(label) == 1 else file}
        row |= dict.fromkeys(("size", "fits", "layers", "card_layers", "cpu_moe", "context", "longest_context"))
        row |= dict.fromkeys(("mapped", "shortfall", "estimate", "no_estimate", "error"))
        try:
            opened = open_gguf(sized := _Sized(folder), file, f"{folder.name}:{file}")
            row["size"] = sum(sized.sizes.values())
            opened = replace(opened, neighbours=neighbours.copy)
            row |= _planned(_with_companions(opened, options, lambda _: None, download=False), devices)
        except SeamlineError as error:
            row["error"] = str(error)
        yield row


def _planned(model: Model, devices: list[Backend]) -> dict[str, Any]:
    plan = plan_model(model, devices, remedies=False)
    facts, chosen, longest = plan.to_dict(), plan.trial.arrangement, plan
    if plan.fits and model.options.context is not None:
        held = replace(model.options, context=None, gpu_layers=sum(chosen.units), cpu_moe=chosen.cpu_moe)
        longest = plan_model(model.with_options(held), devices, remedies=False)
    in_file = [op for own in plan.trial.footprints.values() for op in own.in_file if op.key in chosen.in_file]
    return {
        **{key: facts[key] for key in ("fits", "context", "estimate", "no_estimate")},
        "layers": len(plan.layers),
        "card_layers": sum(not plan.trial.devices[home].is_host for home in plan.layer_devices.values()),
        "cpu_moe": min(chosen.cpu_moe, len(plan.layers)),
        "longest_context": max(plan.context, longest.context * _as_good(longest, plan)) if plan.fits else None,
        "mapped": sum(op.type.nbytes for op in in_file),
        "shortfall": sum(device["shortfall"] for device in facts["devices"]),
    }


def _as_good(other: Plan, plan: Plan) -> bool:
    return other.fits and other.trial.arrangement.in_file <= plan.trial.arrangement.in_file
