"""Keeps a loaded model's compiled phases on disk, so that the next start skips building, passes and verifying.

Fitting still runs against the memory that is free now, and only takes a phase from here if it arrives at the same
arrangement. An entry is a pickle in the kernel cache, whose machine code is trusted as much.
"""

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from copyreg import __newobj__  # type: ignore[attr-defined]
from dataclasses import is_dataclass, replace
from typing import Any

import psutil

from ..backends.cpu import kernel_cache
from ..backends.interface import Backend, rank_of
from ..backends.source_files import COMPILER, ROOT, source_files
from ..errors import OptionError
from ..graph.dtypes import DTYPES, DType
from ..graph.node import Node
from ..graph.types import Interned
from ..scheduler.plan import Plan
from ..scheduler.trials import DECODE, KnownPhases
from .model import Model

SWITCH_VARIABLE = "SEAMLINE_PLAN_CACHE"
_KEPT_STAGES = ("build", "split")
"""Only `seamline graph` shows those between, and it plans anew."""

_PROCESS_START = 0.0
with suppress(OSError, psutil.Error):
    _PROCESS_START = psutil.Process().create_time()  # now, since a fork has its parent's code


def entry_for(model: Model, devices: Sequence[Backend]) -> str | None:
    """A name that changes with all that the phases depend on. None where more than this can be known has a say.

    That is other files and code than the model's and ours, and a card's tuned tiles.
    """
    switch = os.environ.get(SWITCH_VARIABLE, "").strip().lower() or "on"
    if switch not in ("on", "off"):
        raise OptionError(f"{SWITCH_VARIABLE} is {switch!r}; it must be on or off.")
    on_one_host = all(device.is_host and not rank_of(device.name) for device in devices)
    if switch == "off" or not on_one_host or not model.is_plain or not (source := _source_stamps()):
        return None
    file = model.file
    facts = (
        (source, sys.version),
        [(each.name, each.threads, each.arithmetic(), sorted(each.settings.refused_ops)) for each in devices],
        (model.options, file.name, [each.stat.st_mtime_ns for each in file.mapped_files()], model.stored.settings),
        {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.")},
        [(name, weight.type, bool(weight.window)) for name, weight in model.weights.items()],
    )
    return f"plan_{hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]}"


def recall(entry: str, model: Model) -> KnownPhases:
    """The model also gets back the graph that its session reads."""
    stored = kernel_cache.read(entry)
    if stored is None:
        return {}
    arrangement, built, phases = pickle.loads(stored)
    model.known_graphs[DECODE, arrangement.context, arrangement.batch, arrangement.snapshots, None] = built
    return {(name, arrangement): phase for name, phase in phases.items()}


def keep(entry: str, model: Model, plan: Plan) -> None:
    phases = {
        name: replace(
            phase, target=replace(phase.target, devices={}), stages={key: phase.stages[key] for key in _KEPT_STAGES}
        )
        for name, phase in plan.phases.items()
    }
    stored = io.BytesIO()
    _Pickler(stored).dump((plan.trial.arrangement, model.planned_graph(plan), phases))
    kernel_cache.write(entry, stored.getvalue())


class _Pickler(pickle.Pickler):
    """What compares by identity comes back as the same object. Builders and lazy attributes are left out."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Node):  # a graph lists each after its inputs, so this never recurses far
            return Node, (
                value.op,
                value.inputs,
                value.types,
                value.name,
                value.layer,
                value.precision,
                value.placement,
            )
        if kind is DType:
            return _dtype_named, (value.name,)
        if not is_dataclass(kind) or not hasattr(value, "__dict__"):
            return NotImplemented
        fields = {name: each for name, each in vars(value).items() if name in kind.__dataclass_fields__}
        return (kind, tuple(fields.values())) if isinstance(kind, Interned) else (__newobj__, (kind,), fields)


def _dtype_named(name: str) -> DType:
    return DTYPES[name]


def _source_stamps() -> list[tuple[str, int, int]] | None:
    """By size and time, as Python tells whether its bytecode is current. None if this process may run older code."""
    try:
        facts = {file: os.stat(file) for file in (str(ROOT / "options.py"), *source_files(*COMPILER))}
    except OSError:
        return None
    if max(max(each.st_mtime, each.st_ctime) for each in facts.values()) >= _PROCESS_START:
        return None
    return [(file, each.st_size, each.st_mtime_ns) for file, each in facts.items()]
