"""Divides layers among the ranks of a cluster.

Layers run in the order of the ranks, and within a rank on its host before its cards. The embedding and the output head
stay on rank 0: one row of the residual stream then comes back for each token, and not a row of logits.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, product

from ..backends.interface import rank_of
from .layer_split import by_shares, room_of
from .trials import Arrangement, Trial, Trials

_MOST_TRIALS = 8
Counts = dict[str, int]
"""The layers of each host and card."""


def spread_out(trials: Trials, wanted: Arrangement, units: int) -> Trial:
    """By the user's shares, or else on the fewest ranks that hold them, as evenly as memory allows. It may not fit."""
    spreader = _Spreader(trials, wanted, units)
    counts = spreader.even(spreader.card_choices[-1], spreader.host_choices[-1])
    tried = {tuple(counts.values()): spreader.run(counts)}
    for _ in range(_MOST_TRIALS):
        counts = spreader.likeliest()
        if known := tried.get(key := tuple(counts.values())):
            trial = known
            break
        trial = tried[key] = spreader.run(counts)
        if trial.fits():
            break
    return next((each for each in (trial, *tried.values()) if each.fits()), trial)


class _Spreader:
    """It guesses from what earlier trials showed each layer and each device to take. Only a trial says what fits."""

    def __init__(self, trials: Trials, wanted: Arrangement, units: int) -> None:
        self.trials, self.wanted, self.layers = trials, wanted, list(trials.workload.layers)
        self.holders = sorted((*trials.hosts, *trials.cards), key=rank_of)
        self.rooms = {name: room_of(trials, name) for name in self.holders}
        self.on_cards = min(units, len(self.layers)) if trials.cards else 0
        self.head = trials.head_card if units > len(self.layers) else None
        self.shares = {name: float(trials.devices[name].threads) for name in trials.hosts}
        self.shares |= {card: self.rooms[card] for card in trials.cards}
        self.ordered = trials.cards or trials.hosts if trials.options.tensor_split else []
        """Those whose shares the user gave."""
        self.shares |= dict.fromkeys(self.ordered, 0.0)
        self.shares |= dict(zip(self.ordered, trials.options.tensor_split or (), strict=False))
        self.card_choices = self._choices(trials.cards) if self.on_cards else [[]]
        self.host_choices = self._choices(trials.hosts) if self.on_cards < len(self.layers) else [[]]
        self._sizes: dict[tuple[str, int], tuple[int, int]] = {}
        """A layer's bytes on a device that held it, and beside that on the rank's host."""
        self._head_bytes = 0
        self._sums: dict[str, list[list[int]]] = {}
        self._besides: dict[tuple[str, bool, int | None], int] = {}
        """A device's other bytes, by whether it has layers and how many ranks do. None is for any other number:
        a low guess, since that costs only a trial, and a high one would pass over a division that fits."""

    def _choices(self, names: Sequence[str]) -> list[list[str]]:
        """Sets of devices, by rising number of ranks. The last is all that may be used."""
        options, cards = self.trials.options, self.trials.cards
        if names[0] in self.ordered:
            return [[name for name in names if self.shares[name]]]
        main = cards[options.main_gpu or 0] if names[0] in cards else None
        if main and options.split_mode == "none":
            return [[main]]
        main = None if options.main_gpu is None else main
        totals: Counter[int] = Counter()
        for name in names:
            totals[rank_of(name)] += int(self.rooms[name])
        by_room = sorted(names, key=lambda name: (-totals[rank_of(name)], rank_of(name), -self.rooms[name]))
        # Every step passes through rank 0 anyway, so layers there cost no further hop. But the head takes room there.
        zero, others = ([name for name in by_room if bool(rank_of(name)) == other] for other in (False, True))
        orders = [zero + others, others + zero]
        if main:
            orders = [sorted(by_room, key=lambda name: (name != main, rank_of(name) != rank_of(main)))]
        starts = {frozenset(order[:count]): order[:count] for order in orders for count in range(1, len(names) + 1)}
        return sorted(starts.values(), key=lambda chosen: (*_cost(chosen), len(chosen)))

    def even(self, cards: Sequence[str], hosts: Sequence[str]) -> Counts:
        counts = dict.fromkeys(self.holders, 0)
        for chosen, layers in ((cards, self.on_cards), (hosts, len(self.layers) - self.on_cards)):
            if chosen:
                names = [name for name in self.holders if name in chosen]
                counts |= zip(names, by_shares([self.shares[n] for n in names], len(names), layers), strict=True)
        return counts

    def run(self, counts: Counts) -> Trial:
        homes = [name for name, count in counts.items() for _ in range(count)]
        units = tuple(counts[card] + (card == self.head) for card in self.trials.cards)
        trial = self.trials.run(replace(self.wanted, units=units, homes=(*homes, self.head or self.trials.host)))
        self._learn(trial, counts, homes)
        return trial

    def _learn(self, trial: Trial, counts: Counts, homes: Sequence[str]) -> None:
        held: dict[str, Counter[int | None]] = {name: Counter() for name in self.holders}
        for name, footprint in trial.footprints.items():
            held[self.trials.hosts[rank_of(name)] if trial.devices[name].is_host else name].update(footprint.by_layer)
        for layer, home in zip(self.layers, homes, strict=True):
            host = self.trials.hosts[rank_of(home)]
            self._sizes[home, layer] = held[home][layer], held[host][layer] * (host != home)
        latest = [self._sizes[home, layer] for layer, home in zip(self.layers, homes, strict=True)]
        for name in self.holders:
            guesses = latest if name in self.trials.cards else [(sum(pair), 0) for pair in latest]
            sizes = [self._sizes.get((name, n), guess) for n, guess in zip(self.layers, guesses, strict=True)]
            self._sums[name] = [[0, *accumulate(column)] for column in zip(*sizes, strict=True)]
        self._head_bytes = held[self.head or self.trials.host][None]
        in_layers, ranks = self._in_layers(counts), _ranks(counts)
        for name, count in counts.items():
            other = self._besides[name, bool(count), ranks] = trial.used(name) - in_layers[name]
            own = trial.footprints[name]
            self._besides[name, bool(count), None] = other - own.mailbox_bytes - own.arena // 4
            self._besides.setdefault((name, not count, None), held[name][None])

    def _in_layers(self, counts: Counts) -> Counter[str]:
        loads: Counter[str] = Counter()
        start = 0
        for name, count in counts.items():
            for holder, sums in zip((name, self.trials.hosts[rank_of(name)]), self._sums[name], strict=False):
                loads[holder] += sums[start + count] - sums[start]
            start += count
        return loads

    def _excesses(self, counts: Counts) -> dict[str, float]:
        loads, ranks = self._in_layers(counts), _ranks(counts)
        for name, count in counts.items():
            loads[name] += self._besides.get((name, bool(count), ranks), self._besides[name, bool(count), None])
        return {name: max(loads[name] - self.rooms[name], 0) for name in counts}

    def _lack(self, excesses: Mapping[str, float]) -> tuple[float, float]:
        """Fitting relieves the cards first, so they count first."""
        return sum(excesses[card] for card in self.trials.cards), sum(excesses.values())

    def likeliest(self) -> Counts:
        choices = list(product(self._roomy(self.card_choices), self._roomy(self.host_choices)))
        found: dict[tuple[str, ...], list[tuple[tuple[float, float], Counts]]] = {}
        for cards, hosts in sorted(choices, key=lambda choice: self._ranks_needed([*choice[0], *choice[1]])):
            counts = self._settled(cards, hosts)
            if not any(lack := self._lack(self._excesses(counts))):
                return counts
            found.setdefault(tuple(cards), []).append((lack, counts))
        # Hosts are chosen for their own sake: a card that cannot stream a host's weights is relieved by fitting.
        best = (min(each, key=lambda pair: pair[0][1] - pair[0][0]) for each in found.values())
        return min(best, key=lambda pair: pair[0])[1]

    def _ranks_needed(self, chosen: Sequence[str]) -> tuple[int, bool]:
        """Rank 0 counts even with no layer, unless the others could hold its head too. It may as well be a stage."""
        count, without_front = _cost(chosen)
        whole = self._sums[chosen[0]][0][-1] + self._head_bytes + sum(self._besides[n, True, None] for n in chosen)
        return count + (without_front and sum(self.rooms[name] for name in chosen) < whole), without_front

    def _roomy(self, choices: Sequence[Sequence[str]]) -> Iterator[Sequence[str]]:
        """Leaves out those that would be too small even if every layer were the smallest."""
        smallest = min(size for size, _ in self._sizes.values())
        for chosen in choices[:-1]:
            layers = self.on_cards if chosen[0] in self.trials.cards else len(self.layers) - self.on_cards
            if sum(self.rooms[name] for name in chosen) >= layers * smallest:
                yield chosen
        yield choices[-1]

    def _settled(self, cards: Sequence[str], hosts: Sequence[str]) -> Counts:
        """From an even share, layers move off the devices that overflow for as long as that helps."""

        def merit(counts: Counts) -> tuple[tuple[float, float], float]:
            unevenness = sum(counts[name] ** 2 / self.shares[name] for name in (*cards, *hosts))
            return self._lack(self._excesses(counts)), unevenness

        counts = self.even(cards, hosts)
        while True:
            excesses = self._excesses(counts)
            moves = [
                counts | {giver: counts[giver] - 1, taker: counts[taker] + 1}
                for chosen in (cards, hosts)
                for giver, taker in product(chosen, chosen)
                if giver != taker and counts[giver] and giver not in self.ordered
                if excesses[giver] or excesses[self.trials.hosts[rank_of(giver)]]
            ]
            best = min(moves, key=merit, default=counts)
            if merit(best)[0] >= self._lack(excesses):
                return counts
            counts = best


def _cost(chosen: Sequence[str]) -> tuple[int, bool]:
    ranks = set(map(rank_of, chosen))
    return len(ranks), 0 not in ranks


def _ranks(counts: Counts) -> int:
    return len({rank_of(name) for name, count in counts.items() if count})
