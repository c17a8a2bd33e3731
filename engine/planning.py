"""Plans a model, and finds the changes that would make a refused one fit."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..backends.devices import open_devices
from ..backends.interface import Backend, BufferKind, rank_of
from ..errors import SeamlineError, UnsupportedError
from ..options import Options
from ..scheduler.fitting import fit
from ..scheduler.plan import Plan
from ..scheduler.planning import make_plan
from ..scheduler.trials import DECODE, Trial, Trials
from . import plan_cache
from .model import Model
from .prompt_cache.opening import prompt_cache_notes
from .speculative.draft_plan import limits_of_auto

_IN_THE_GRAPH = ("quantize", "cache_type_k", "cache_type_v")
_PINS = ("gpu_layers", "cpu_moe", "override_tensor", "kv_offload")
_FAR_FASTER = 1.25
_SHORT_CONTEXT = 1024
"""Less than fitting would choose on its own, but still of use."""


def plan_model(model: Model, devices: Sequence[Backend] = (), *, remedies: bool = True, cached: bool = False) -> Plan:
    """On the devices that the options name, unless they are given. `cached` is for a plan that is to be loaded."""
    options = model.options
    with _without_collection():
        devices = devices or open_devices(options.devices, options.threads, options.cuda_graphs)
        if (options.draft_model or model.drafts_itself) and any(rank_of(device.name) for device in devices):
            what = "The MTP block" if model.drafts_itself else "A draft model"
            raise UnsupportedError(f"{what} does not run across ranks. Use --draft lookup, or leave --draft out.")
        if options.prompt_cache and any(rank_of(device.name) for device in devices):
            raise UnsupportedError("A prompt cache on disk does not work across ranks. Leave --prompt-cache out.")
        entry = plan_cache.entry_for(model, devices) if cached else None
        known = plan_cache.recall(entry, model) if entry else {}
        plan = make_plan(model.workload(), devices, options, known)
        if entry and plan.fits and (DECODE, plan.trial.arrangement) not in known:
            plan_cache.keep(entry, model, plan)
        return replace(
            plan,
            choices=[*plan.choices, *model.notes(plan), *prompt_cache_notes(options, plan)],
            warnings=[*plan.warnings, *model.warnings(plan)],
            remedies=list(_remedies(model, plan)) if remedies and not plan.fits else (),
        )


def advised(model: Model, plan: Plan) -> Plan:
    """With hints. They take another search, which loading does not wait for."""
    with _without_collection():
        return replace(plan, hints=[*_hints(model, plan), *limits_of_auto(model.options, plan)])


def _hints(model: Model, plan: Plan) -> Iterator[str]:
    """Fitting gets back what the user pinned, at the same context."""
    from ..scheduler.speed.estimate import decode_for_choosing

    options, trial, usual = model.options, plan.trial, Options()
    pins = {name: getattr(usual, name) for name in _PINS if getattr(options, name) != getattr(usual, name)}
    has_cards = not all(device.is_host for device in trial.devices.values())
    if not (pins and plan.fits and plan.ranks == 1 and has_cards and DECODE in plan.phases):
        return
    on_host = (split.nodes for split in plan.phases[DECODE].splits if trial.devices[split.device].is_host)
    if not any(n.layer is not None or n.op.weight_matrices(n.inputs) for nodes in on_host for n in nodes):
        return
    if not (speed := decode_for_choosing(trial)):
        return
    free = _try(model, plan, replace(options, context=plan.context, batch=plan.batch, **pins))
    if free and free.fits() and (gain := (decode_for_choosing(free) or 0) / speed) >= _FAR_FASTER:
        flags = _flags({name: value or None for name, value in pins.items()}, free)
        yield f"{flags} fits too, with the same context, and should decode about {gain:.1f} times as fast"


@contextmanager
def _without_collection() -> Iterator[None]:
    """Passes make many nodes and few cycles: the collector would spend a third of the time finding nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _remedies(model: Model, plan: Plan) -> Iterator[str]:
    options = model.options
    enough_alone: set[str] = set()
    for changes in _candidates(model):
        if enough_alone & changes.keys() or all(getattr(options, name) == value for name, value in changes.items()):
            continue
        trial = _try(model, plan, replace(options, **changes)) if _could_help(changes, plan) else None
        if trial and trial.fits():
            yield _flags(changes, trial)
            enough_alone.update(changes)


def _candidates(model: Model) -> Iterator[dict[str, Any]]:
    """The gentlest first. None hands a choice back to fitting, or to the default."""
    options = model.options
    yield from ({name: None} for name in ("context", "gpu_layers", "cpu_moe", "batch", "snapshots", "tensor_split"))
    yield {"split_mode": "layer"}
    yield {"kv_offload": True}
    if options.override_tensor:
        yield {"override_tensor": None}
    if options.flash_attn == "off":
        yield {"flash_attn": "on"}
    yield from ({"cache_type_k": kind, "cache_type_v": kind} for kind in ("q8_0", "q4_0"))
    if not any(weight.type.dtype.quantized for weight in model.stored_weights.values()):
        yield from ({"quantize": label} for label in ("q8_0", "q4_k_m"))
    if options.context is not None and options.gpu_layers is not None:
        yield {"context": None, "gpu_layers": None}
    if (options.context or model.params.trained_context) > _SHORT_CONTEXT:
        yield {"context": _SHORT_CONTEXT}


def _could_help(changes: Mapping[str, Any], plan: Plan) -> bool:
    """Spares a search that must fail: it would not fit even with all memory pooled, and all that it shrinks gone."""
    trial = plan.trial
    if "quantize" in changes or any(device.settings.budget_is_probed for device in trial.devices.values()):
        return True
    shrinks_cache = any(name.startswith(("context", "cache", "batch", "snapshots")) for name in changes)
    kinds: tuple[BufferKind, ...] = ("compute", "cache") if shrinks_cache else ("compute",)
    shrinkable = sum(own.sizes[kind] for own in trial.footprints.values() for kind in kinds)
    return sum(map(trial.excess, plan.device_names)) <= shrinkable


def _try(model: Model, plan: Plan, options: Options) -> Trial | None:
    same_graphs = all(getattr(options, name) == getattr(model.options, name) for name in _IN_THE_GRAPH)
    try:
        workload = (model if same_graphs else model.with_options(options)).workload()
        return fit(Trials(workload, list(plan.trial.devices.values()), options))
    except SeamlineError:  # such as a cache type that does not suit the heads
        return None


def _flags(changes: Mapping[str, Any], trial: Trial) -> str:
    """What was handed back to fitting gets the value that fitting chose."""
    chosen = trial.arrangement
    found = {"context": chosen.context, "gpu_layers": sum(chosen.units), "batch": chosen.batch}
    found |= {"cpu_moe": chosen.cpu_moe, "snapshots": chosen.snapshots}
    return " ".join(_flag(name, found.get(name) if value is None else value) for name, value in changes.items())


def _flag(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    return f"no {flag}" if value is None else flag if value is True else f"{flag} {value}"
