"""Towers by name."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from functools import cache
from typing import Any

from ...graph import Builder, Node
from ...graph.record import record
from ..common.checkpoint import Names
from ..common.settings import Settings
from .params import TowerParams
from .patches import Patches, View
from .vit import TowerWeights


@record
class Tower:
    kind: str
    """GGUF's `clip.projector_type`."""
    architectures: Sequence[str]
    """Of the language models that it serves."""
    marker: str
    """What their chat templates print for an image."""
    build: Callable[[Builder, TowerParams, TowerWeights, Patches], Node]
    layout: Callable[[TowerParams, int, int], list[str | View]]
    """From a picture's height and width to what replaces the marker."""
    most_rows: Callable[[TowerParams], int]
    """Of any view."""
    defaults: Mapping[str, Any]
    """For the keys that GGUF files leave out."""
    model_types: Sequence[str]
    prefix: str
    """A pattern for the start of the tower's names in a checkpoint, which is taken off."""
    names: Names
    settings: Callable[[Settings, Settings], Mapping[str, Any]]
    """From `config.json` and the image processor's config."""
    gguf_names: Names = field(default_factory=dict)
    """For the tensors that a GGUF holds in another form than `build` reads."""


@cache
def towers() -> dict[str, Tower]:
    """Each file of this folder that has a `TOWER`."""
    package = importlib.import_module(__package__)
    modules = (importlib.import_module(f"{__package__}.{each.name}") for each in pkgutil.iter_modules(package.__path__))
    return {module.TOWER.kind: module.TOWER for module in modules if hasattr(module, "TOWER")}
