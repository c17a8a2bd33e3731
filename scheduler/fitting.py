"""Finds the best arrangement that fits. It changes only what the user left open, in this order:

snapshots, and the context down to LEAST_CONTEXT; experts or layers to the host, whichever should decode faster;
streaming weights through a card; beyond the host's probed memory, weights left in their file; and last, the batch and
the last few snapshots. A card that then has room for the embedding gets that too, which costs nothing if it is tied.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf

from ..graph.ops import TakeRows, Weight
from ..options import DEFAULT_BATCH, MOST_CONTEXT
from .layer_split import by_shares, share_out
from .rank_split import spread_out
from .trials import DECODE, Arrangement, Trial, Trials, expert_weights

LEAST_CONTEXT = 4096
_ROOMY_CONTEXT, _FEW_SNAPSHOTS = 32768, 4
"""A model with state reuses nothing without snapshots, so it keeps all down to this context, and then a few."""
_CONTEXT_STEP = 256
_SMALLER_BATCHES = (256, 128, 32)
_INTERPOLATIONS = 4
_CLEAR_GAIN = 1.1
"""Estimates are rough, so layers move in the place of experts only if they promise this much."""
_PAGE_CACHE_SHARE = 1 / 16
"""Of the host's memory. Once experts stay in their file, this much is left for the pages of those in use."""


def wanted_arrangement(trials: Trials) -> Arrangement:
    """What would run if memory were no object. Its layers are not shared out yet."""
    options, workload = trials.options, trials.workload
    context = workload.default_context if options.context is None else options.context or workload.trained_context
    batch = max(options.batch or max(DEFAULT_BATCH, workload.least_batch), options.parallel)
    context = min(context, MOST_CONTEXT)
    on_cards = bool(trials.cards) and options.kv_offload and options.gpu_layers != 0
    snapshots = workload.default_snapshots(context, batch, on_cards) if options.snapshots is None else options.snapshots
    return Arrangement(context, batch, (), options.cpu_moe or 0, snapshots=snapshots)


def wanted_units(trials: Trials) -> int:
    head = not trials.clustered or trials.head_card is not None
    everything, asked = len(trials.workload.layers) + head, trials.options.gpu_layers
    return everything if asked is None or asked < 0 else min(asked, everything)


def fit(trials: Trials) -> Trial:
    """If nothing fits, the arrangement that came closest with the batch as asked."""
    trial, layers = _fit_layers(trials), len(trials.workload.layers)
    is_model = trials.workload.trained_context and not trials.clustered
    if is_model and trial.fits() and sum(trial.arrangement.units) >= layers > 0:
        other = trials.run(replace(trial.arrangement, input_on_card=True))
        if other.fits() and trials.complete(other).fits() and _is_as_smooth(other, trial):
            return other
    return trial


def _is_as_smooth(other: Trial, trial: Trial) -> bool:
    """A large table stays on the host, and the work around its look-up may then cross twice."""
    pairs = ((phase, trial.phases[name]) for name, phase in other.phases.items() if name in trial.phases)
    return all(new.fallbacks == old.fallbacks and len(new.splits) <= len(old.splits) for new, old in pairs)


def _fit_layers(trials: Trials) -> Trial:
    wanted = wanted_arrangement(trials)
    first = _Search(trials).run(wanted)
    shortfall = sum(max(first.excess(name), 0) for name in trials.devices)
    # The batch sizes the arena, and the caches of sliding windows.
    windows = any(getattr(node.op, "window", None) for phase in first.phases.values() for node in phase.graph.nodes)
    at_stake = sum(own.sizes["compute"] + own.sizes["cache"] * windows for own in first.footprints.values())
    spare = first.cache_bytes("snapshots") if trials.options.snapshots is None else 0
    if 0 < shortfall <= spare:
        counts = range(first.arrangement.snapshots - 1, -1, -1)
        attempts = (_Search(trials).run(replace(wanted, snapshots=count)) for count in counts)
        if trial := next((each for each in attempts if each.fits()), None):
            return trial
    wanted = replace(wanted, snapshots=0) if spare else wanted
    if 0 < shortfall < at_stake + spare and trials.options.batch is None and trials.workload.trained_context:
        for batch in (
            batch for batch in _SMALLER_BATCHES if batch >= max(trials.options.parallel, trials.workload.least_batch)
        ):
            trial = _Search(trials).run(replace(wanted, batch=batch))
            if trial.fits():
                return trial
    return first


class _Search:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.options, self.cards = trials, trials.options, trials.cards
        self._share_out = spread_out if trials.clustered else share_out

    def run(self, wanted: Arrangement) -> Trial:
        trial = self._search(wanted)
        if trial.fits() and not self.trials.complete(trial).fits():  # a later phase needs more than the first
            self.trials.thorough = True
            trial = self._search(wanted)
        return self.trials.complete(trial)

    def _search(self, wanted: Arrangement) -> Trial:
        self.trials.ways_to_make_room = {}
        trial = self._share_out(self.trials, wanted, wanted_units(self.trials))
        for relieve in (self._shrink_cache, self._make_room, self._stop_streaming):
            if not trial.fits(self.cards):
                trial = relieve(trial)
        shrunk = (trial.arrangement.context, trial.arrangement.snapshots) != (wanted.context, wanted.snapshots)
        if shrunk and not any(trial.footprints[card].sizes["cache"] for card in self.cards):
            whole = self._vary(trial, context=wanted.context, snapshots=wanted.snapshots)  # no card gained by less
            trial = whole if whole.fits(self.cards) else trial
        hosts = self.trials.hosts
        if not trial.fits(hosts):
            trial = self._shrink_cache(trial, list(self.trials.devices), hosts)
        for host in hosts:
            if self.trials.devices[host].settings.budget_is_probed:
                trial = self._leave_in_file(trial, host)
        return trial

    def _vary(self, trial: Trial, **changes: int) -> Trial:
        units = changes.pop("units", sum(trial.arrangement.units))
        return self._share_out(self.trials, replace(trial.arrangement, **changes), units)  # type: ignore[arg-type]

    def _shrink_cache(self, trial: Trial, devices: Sequence[str] = (), gauge: Sequence[str] = ()) -> Trial:
        if self.options.snapshots is None and trial.cache_bytes("snapshots", gauge or self.cards):
            has_state = bool(trial.cache_bytes("state"))
            trial = self._lower_context(trial, _ROOMY_CONTEXT, devices, gauge) if has_state else trial
            counts = range(_FEW_SNAPSHOTS * has_state, trial.arrangement.snapshots + 1)
            if len(counts) > 1 and not trial.fits(devices or self.cards):
                trial = self._last_fitting(counts, lambda n: self._vary(trial, snapshots=n), trial, devices, gauge)
        fits = trial.fits(devices or self.cards)
        return trial if fits else self._lower_context(trial, LEAST_CONTEXT, devices, gauge)

    def _lower_context(self, trial: Trial, least: int, devices: Sequence[str], gauge: Sequence[str]) -> Trial:
        context = trial.arrangement.context
        if self.options.context is not None or context <= least:
            return trial
        steps = range(least, context + _CONTEXT_STEP, _CONTEXT_STEP)
        cache = trial.cache_bytes("kv_cache", gauge or self.cards)
        likely = (context * self._share_that_fits(trial, cache, gauge) - least) // _CONTEXT_STEP
        return self._last_fitting(steps, lambda n: self._vary(trial, context=n), trial, devices, gauge, int(likely))

    def _make_room(self, full: Trial) -> Trial:
        trial = self._move_experts(full)
        trial = trial if trial.fits(self.cards) else self._move_layers(trial)
        had_a_choice = trial.arrangement.cpu_moe > full.arrangement.cpu_moe and self.options.gpu_layers is None
        if not had_a_choice or self.trials.clustered or DECODE not in self.trials.workload.phases:
            return trial
        from .speed.estimate import decode_for_choosing

        if not trial.fits(self.cards) or not (by_experts := decode_for_choosing(self.trials.with_decode(trial))):
            return trial
        # A search takes several trials, so its likely result must look good first.
        units = by_shares(full.arrangement.units, len(self.cards), self._likely_units(full))
        by_layers = decode_for_choosing(
            self.trials.with_decode(Trial(replace(full.arrangement, units=units), full.devices))
        )
        if by_layers and by_layers > by_experts * _CLEAR_GAIN:
            other = self.trials.with_decode(self._move_layers(full))
            by_layers = decode_for_choosing(other) if other.fits() else None
            trial = other if by_layers and by_layers > by_experts * _CLEAR_GAIN else trial
        self.trials.ways_to_make_room = {"experts": by_experts, "layers": by_layers} if by_layers else {}
        return trial

    def _move_experts(self, trial: Trial) -> Trial:
        first = self.trials.workload.phases[0]
        experts = expert_weights(trial.phases[first].stages["build"])
        if not experts or self.options.cpu_moe is not None:
            return trial
        fewer_and_fewer = range(max(experts.values()) + 1, -1, -1)
        moved = self._last_fitting(fewer_and_fewer, lambda value: self._vary(trial, cpu_moe=value), trial)
        return moved if self._excess(moved, ()) < self._excess(trial, ()) or moved.fits(self.cards) else trial

    def _move_layers(self, trial: Trial) -> Trial:
        if self.options.gpu_layers is not None:
            return trial
        counts, likely = range(sum(trial.arrangement.units) + 1), self._likely_units(trial)
        return self._last_fitting(counts, lambda n: self._vary(trial, units=n), trial, likely=likely)

    def _likely_units(self, trial: Trial) -> int:
        lasting = sum(sum(trial.footprints[card].by_layer.values()) for card in self.cards)
        return int(sum(trial.arrangement.units) * self._share_that_fits(trial, lasting, ()))

    def _share_that_fits(self, trial: Trial, nbytes: int, gauge: Sequence[str]) -> float:
        """Of these bytes, if nothing else changed. It is only where a search starts."""
        return min(max(1 - self._excess(trial, gauge) / max(nbytes, 1), 0), 1)

    def _stop_streaming(self, trial: Trial) -> Trial:
        """Borrowed weights take room on a card too."""
        plain = self._vary(trial, streams=False, units=wanted_units(self.trials))
        plain = plain if plain.fits(self.cards) else self._move_layers(plain)
        return plain if plain.fits(self.cards) else trial

    def _leave_in_file(self, trial: Trial, host: str) -> Trial:
        while (excess := trial.excess(host)) > 0:
            graph = next(iter(trial.phases.values())).stages["build"]
            multiplied = {x.name for node in graph.nodes if not isinstance(node.op, TakeRows) for x in node.inputs}
            experts, in_file = expert_weights(graph), set(trial.arrangement.in_file)
            resident = [op for op in trial.footprints[host].offsets if isinstance(op, Weight)]
            movable = [op for op in resident if op.key in self.trials.workload.mapped and not op.dense]
            if not movable:
                break
            # Tables and experts go first: a step reads only a little of them.
            movable.sort(key=lambda op: (op.key in multiplied, experts.get(op.key, inf), -op.type.nbytes))
            page_cache = (self.trials.devices[host].settings.budget or 0) * _PAGE_CACHE_SHARE
            for op in movable:
                if excess + page_cache * (op.key in experts and bool(in_file & experts.keys())) <= 0:
                    break
                in_file.add(op.key)
                excess -= op.type.nbytes
            trial = self.trials.run(replace(trial.arrangement, in_file=frozenset(in_file)))
        return trial

    def _last_fitting(
        self,
        values: range,
        attempt: Callable[[int], Trial],
        failed: Trial,
        devices: Sequence[str] = (),
        gauge: Sequence[str] = (),
        likely: int = 0,
    ) -> Trial:
        """`values` take more and more memory, and `failed` stands for the last. If none fits, gives the first.

        `devices` must fit, and the memory of those in `gauge` guides the search; both are the cards by default.
        `likely` is the index to try first.
        """
        devices = devices or self.cards
        bad, high, guesses = failed, len(values) - 1, 0
        for low in (*(index for index in (likely, likely - 1) if 0 < index < high), 0):
            good = attempt(values[low])
            if good.fits(devices):
                break
            bad, high = good, low
        else:
            return good
        while high - low > 1:
            # Memory is nearly linear in each of these values, so interpolating takes two trials as a rule.
            room, lack = -self._excess(good, gauge), self._excess(bad, gauge)
            share = room / (room + lack) if guesses < _INTERPOLATIONS and 0 <= room < 2**60 and lack > 0 else 0.5
            middle = min(max(low + int(share * (high - low)), low + 1), high - 1)
            trial, guesses = attempt(values[middle]), guesses + 1
            if trial.fits(devices):
                low, good = middle, trial
            else:
                high, bad = middle, trial
        return good

    def _excess(self, trial: Trial, gauge: Sequence[str]) -> float:
        """Layers can move to a card that has room, unless the user's options hold them."""
        excesses = [trial.excess(name) for name in gauge or self.cards]
        return max(excesses) if self.options.tensor_split or self.options.split_mode == "none" else sum(excesses)
