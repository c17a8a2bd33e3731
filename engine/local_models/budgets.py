"""Models that share a process. Each is planned against the same budgets, whatever else is loaded at the time."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...backends.devices import open_devices
from ...backends.interface import Backend, rank_of
from ...errors import OptionError, SeamlineError, UnsupportedError
from ...formats.hub_cache import cache_only
from ...graph.record import record
from ...options import Options
from ...scheduler.plan import Plan
from ...text import Sampling, Tokenizer, recommended_sampling, resolve_sampling
from ..llm import LLM
from ..loading import describe, llm_of, needed_tokenizer
from ..model import Model
from ..planning import plan_model

_CACHE_SHARE, _LEAST_SHARED_CONTEXT, _CONTEXT_STEP = 4, 8192, 256
"""Unless a context is asked for, a model's cache gets a quarter of a device, but no less than this many cells."""

Bytes = Mapping[str, int]
"""For each device."""


@record
class Planned:
    """A model that is ready to load, and holds no memory of a device yet."""

    model: Model
    plan: Plan
    tokenizer: Tokenizer

    def load(self) -> LLM:
        return llm_of(self.model, self.plan, self.tokenizer)

    def sampling(self, keywords: Mapping[str, Any]) -> Sampling:
        return resolve_sampling(recommended_sampling(self.model.file), keywords)


class Budgets:
    """Free memory is measured once: later it would count the loaded models as another program's."""

    def __init__(self, devices: Iterable[Backend], margin: int = 0) -> None:
        devices = list(devices)
        self.host = next(device.name for device in devices if device.is_host)
        self.spans_ranks = any(rank_of(device.name) for device in devices)
        self._settings = {
            device.name: replace(device.settings, budget=budget and max(budget - margin, 0))
            for device in devices
            for budget in [device.settings.budget]
        }
        self.limits = {name: each.budget for name, each in self._settings.items()}
        """None is unlimited."""
        self._reserves = {device.name: device.reserve for device in devices}
        self._thread_owners: dict[int, Backend] = {}

    @classmethod
    def of(cls, options: Options, margin: int = 0) -> "Budgets":
        budgets = cls(_devices_of(options), margin)
        if budgets.spans_ranks:
            raise UnsupportedError("devices names several ranks, and a server over ranks has one model. Name one.")
        return budgets

    def hold(self, needs: Iterable[Bytes]) -> bool:
        """Whether these models fit together. A card's reserve is for the process, and so counts once."""
        needs = list(needs)
        used = {name: sum(need.get(name, 0) for need in needs) for name in self.limits}
        return all(not size or size <= self._room(name) for name, size in used.items())

    def devices_for(self, options: Options) -> list[Backend]:
        """A model's own `devices` may leave some out, or give them less memory."""
        devices = _devices_of(options)
        host = next(device for device in devices if device.is_host)
        for device in devices:
            if device.name not in self._settings or host.name != self.host:
                name = host.name if device.name in self._settings else device.name
                raise OptionError(f"devices names {name}, which the server does not use. Add it to --devices.")
            own, shared = device.settings, self._settings[device.name]
            if own.budget is None or own.budget_is_probed or (shared.budget is not None and shared.budget < own.budget):
                device.settings = replace(own, budget=shared.budget, budget_is_probed=shared.budget_is_probed)
        return devices

    def plan(self, source: str, options: Options, *, is_alone: bool = False) -> Planned:
        """From what is on this machine. The plan may not fit."""
        with cache_only():
            model, choices = _described(source, options, is_alone)
            tokenizer = needed_tokenizer(model.file, options := model.options)
        plan = plan_model(model, self._sharing_threads(options))
        if options.context is None and not is_alone and plan.fits and (context := self._modest_context(plan)):
            shorter = model.with_options(replace(options, context=context))
            if (modest := plan_model(shorter, self._sharing_threads(options))).fits:
                choice = f"context lowered to {context} to leave room for other models; -c or `context` sets it"
                model, plan = shorter, replace(modest, choices=[choice, *modest.choices])
        return Planned(model, replace(plan, choices=[*choices, *plan.choices]) if choices else plan, tokenizer)

    def close(self) -> None:
        for device in self._thread_owners.values():
            device.close()

    def _sharing_threads(self, options: Options) -> list[Backend]:
        """With a pool each, one model's idle workers would spin on the cores that another's need."""
        devices = self.devices_for(options)
        host = next(device for device in devices if device.name == self.host)
        if host.threads not in self._thread_owners:
            self._thread_owners[host.threads] = next(each for each in _devices_of(options) if each.is_host)
        host.share_threads(self._thread_owners[host.threads])
        return devices

    def _room(self, name: str) -> float:
        limit = self.limits[name]
        return float("inf") if limit is None else limit - self._reserves[name]

    def _modest_context(self, plan: Plan) -> int | None:
        caches = {name: own.sizes["cache"] for name, own in plan.trial.footprints.items()}
        excess = max((size * _CACHE_SHARE / self._room(name) for name, size in caches.items() if size), default=0)
        context = max(int(plan.context / max(excess, 1)) // _CONTEXT_STEP * _CONTEXT_STEP, _LEAST_SHARED_CONTEXT)
        return context if excess > 1 and context < plan.context else None


def _described(source: str, options: Options, is_alone: bool) -> tuple[Model, list[str]]:
    """A server's flags hold for all its models, but --vision and -c are not meant for those that cannot obey."""
    choices = []
    try:
        model = describe(source, options, download=True, finds_projector=True)
    except SeamlineError:
        if is_alone or options.mmproj is not True:
            raise
        model = describe(source, replace(options, mmproj=False), download=True)
        choices.append("it reads no images, since it has no tower that runs; `seamline plan --vision` says why")
    if not is_alone and model.purpose != "generation" and (options.context or 0) > model.params.trained_context:
        model = model.with_options(replace(model.options, context=None))
        choices.append(f"it keeps its own limit on a text, since it cannot read {options.context} tokens")
    return model, choices


def need_of(plan: Plan) -> Bytes:
    """A host's counts that of the back end beside it too."""
    return {name: plan.trial.used(name) for name in plan.device_names}


def _devices_of(options: Options) -> list[Backend]:
    return open_devices(options.devices, options.threads, options.cuda_graphs)
