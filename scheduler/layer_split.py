"""Divides layers among cards."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from .trials import Arrangement, Trial, Trials

_MOST_REBALANCINGS = 3


def share_out(trials: Trials, wanted: Arrangement, units: int) -> Trial:
    """By the user's shares, or else on the fewest cards that hold them. The result may not fit."""
    options, cards = trials.options, trials.cards
    if options.tensor_split:
        return trials.run(replace(wanted, units=by_shares(options.tensor_split, len(cards), units)))
    preferred = sorted(cards, key=lambda card: -room_of(trials, card))
    if cards and (options.main_gpu is not None or options.split_mode == "none"):
        main = cards[options.main_gpu or 0]
        preferred = [main] + [card for card in preferred if card != main and options.split_mode != "none"]
    trial = _on_cards(trials, wanted, units, preferred[:1])
    lasting = sum(sum(trial.footprints[card].by_layer.values()) for card in preferred[:1])
    for count in range(2, len(preferred) + 1):
        worth_trying = count == len(preferred) or sum(room_of(trials, card) for card in preferred[:count]) > lasting
        if not trial.fits(cards) and worth_trying:
            trial = _on_cards(trials, wanted, units, preferred[:count])
    return trial


def room_of(trials: Trials, card: str) -> float:
    device = trials.devices[card]
    return 2.0**60 if device.settings.budget is None else max(device.settings.budget - device.reserve, 1)


def by_shares(shares: Sequence[float], cards: int, units: int) -> tuple[int, ...]:
    ends = list(accumulate(shares))
    counts = Counter(bisect_right(ends, unit * ends[-1] / units) for unit in range(units))
    return tuple(counts[card] for card in range(cards))


def _on_cards(trials: Trials, wanted: Arrangement, units: int, chosen: Sequence[str]) -> Trial:
    """In proportion to their memory; if that overflows one, filled up by what the trial showed each layer to take."""
    shares = [room_of(trials, card) if card in chosen else 0 for card in trials.cards]
    trial = trials.run(replace(wanted, units=by_shares(shares, len(shares), units) if chosen else ()))
    for _ in range(_MOST_REBALANCINGS):
        counts = None if len(chosen) < 2 or trial.fits(trials.cards) else _filled(trials, trial, chosen)
        if counts is None or counts == trial.arrangement.units:
            break
        trial = trials.run(replace(wanted, units=counts))
    return trial


def _filled(trials: Trials, trial: Trial, chosen: Sequence[str]) -> tuple[int, ...] | None:
    target = next(iter(trial.phases.values())).target
    homes: dict[int | None, str] = dict(sorted(target.layers.items()))
    homes |= {None: target.head} if target.head else {}
    sizes = [trial.footprints[card].by_layer[layer] for layer, card in homes.items()]
    compute = max(trial.footprints[card].sizes["compute"] for card in chosen)
    counts = dict.fromkeys(trials.cards, 0)
    for card in (card for card in reversed(trials.cards) if card in chosen):
        own = trial.footprints[card]
        pinned = sum(size for layer, size in own.by_layer.items() if homes.get(layer) != card)
        room = room_of(trials, card) - (own.sizes["compute"] or compute) - pinned
        while sizes and sizes[-1] <= room:
            room -= sizes.pop()
            counts[card] += 1
    return None if sizes else tuple(counts.values())
