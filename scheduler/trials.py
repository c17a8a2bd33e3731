"""Tries out one arrangement of a model on the devices, by running the passes. There is no other formula for memory."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import repeat

from ..backends.interface import Backend, local_name, rank_of
from ..errors import OptionError
from ..graph.matmuls import ExpertLinear
from ..graph.node import Graph, Node, Placement
from ..graph.ops import Transfer, Weight
from ..graph.record import record
from ..options import Options
from ..passes.phase import Phase
from ..passes.target import Target
from .cache.parts import staging_bytes
from .footprint import CachePart, Footprint, footprints

PREFILL, DECODE = "prefill", "decode"
SHORT_PREFILL = "short"
"""A phase for batches too small to repay streaming weights. It exists only beside a prefill that streams."""
DRAFT = "draft "
"""Before the names of a draft model's phases."""
MTP = "mtp"
"""The phase in which a model's own block drafts."""
SHORT_HEAD = ", short head"
"""After the name of a drafter's phase that gives only the logits of common tokens."""
VISION = "vision"
"""The phase of a vision tower and its projector."""


@record
class Workload:
    """A language model, or one hand-built graph."""

    name: str
    phases: Sequence[str]
    """The one that needs most memory comes first."""
    graph: Callable[[str, int, int, int], Graph]
    """Of a phase, for a context, a batch and a number of snapshots."""
    layers: Sequence[int]
    default_context: int = 0
    trained_context: int = 0
    """0 if it has no context."""
    mapped: frozenset[str] = frozenset()
    """The weights that could run from their file."""
    repeat_input: str | None = None
    default_snapshots: Callable[[int, int, bool], int] = lambda context, batch, on_cards: 0
    tables: frozenset[str] = frozenset()
    """Large weights of which a token reads one row. They stay in their file whatever the room."""
    least_batch: int = 1
    """Fitting goes no lower, and starts there if that is more than usual."""


@record
class Arrangement:
    context: int
    batch: int
    units: tuple[int, ...]
    """How many layers each card has, the output head counting as the last. The host has those before them."""
    cpu_moe: int = 0
    streams: bool = True
    in_file: frozenset[str] = frozenset()
    homes: tuple[str, ...] = ()
    """In a cluster: the device of each layer, and last that of the output head."""
    snapshots: int = 0
    input_on_card: bool = False
    """Tokens are looked up on the card of the first layer."""

    def displaces_more_than(self, other: "Arrangement") -> bool:
        """From cards to the host, or from the host to their file."""
        return sum(self.units) < sum(other.units) or self.cpu_moe > other.cpu_moe or bool(self.in_file - other.in_file)


KnownPhases = Mapping[tuple[str, Arrangement], Phase]
"""By name and arrangement: those that were compiled and verified earlier, for the same workload and options."""


@dataclass
class Trial:
    arrangement: Arrangement
    devices: Mapping[str, Backend]
    phases: dict[str, Phase] = field(default_factory=dict)
    footprints: dict[str, Footprint] = field(default_factory=dict)

    def used(self, name: str) -> int:
        """A rank's host back ends share one memory."""
        hosts = [n for n, device in self.devices.items() if device.is_host and rank_of(n) == rank_of(name)]
        return sum(self.footprints[n].total for n in (hosts if name in hosts else [name]))

    def cache_bytes(self, part: CachePart, names: Sequence[str] | None = None) -> int:
        return sum(self.footprints[name].cache_parts[part] for name in (self.devices if names is None else names))

    def excess(self, name: str) -> float:
        """The bytes over a device's budget; negative if it has room. An unused device needs no reserve."""
        device, used = self.devices[name], self.used(name)
        if device.settings.budget is None:
            return -float("inf")
        return (
            used + device.reserve - device.settings.budget if used else min(device.reserve - device.settings.budget, 0)
        )

    def fits(self, names: Sequence[str] | None = None) -> bool:
        return all(self.excess(name) <= 0 for name in (self.devices if names is None else names))


class Trials:
    def __init__(
        self, workload: Workload, devices: Sequence[Backend], options: Options, known: KnownPhases | None = None
    ) -> None:
        self.workload, self.options = workload, options
        self.devices = {device.name: device for device in devices}
        self.known = known or {}
        self.cards = [device.name for device in devices if not device.is_host]
        self.hosts = sorted({rank_of(d.name): d.name for d in reversed(devices) if d.is_host}.values(), key=rank_of)
        """One for each rank."""
        self.host = self.hosts[0]
        self.clustered = len(self.hosts) > 1
        self.graph = lru_cache(maxsize=4)(workload.graph)
        self.thorough = False
        self.ways_to_make_room: dict[str, float] = {}
        """If fitting weighed moving "experts" against moving "layers": the decode speed that it expects of each."""
        self._latest: dict[str, Phase] = {}
        _check_card_options(options, self.cards, len(self.hosts))

    @property
    def head_card(self) -> str | None:
        """In a cluster, the card of rank 0 that may hold the output head."""
        options = self.options
        allowed = [card for card, share in zip(self.cards, options.tensor_split or repeat(1), strict=False) if share]
        main = self.cards[options.main_gpu or 0 :][:1]
        allowed = [card for card in (main if options.split_mode == "none" else allowed) if rank_of(card) == 0]
        if options.main_gpu is not None and main[0] in allowed:
            return main[0]
        return max(allowed, key=lambda card: self.devices[card].settings.budget or 2**60, default=None)

    def with_decode(self, trial: Trial) -> Trial:
        if DECODE not in trial.phases:
            self._add_phase(trial, DECODE)
        return trial

    def run(self, arrangement: Arrangement) -> Trial:
        """Unless `thorough`, only the first phase, which nearly always decides. `complete` adds the rest."""
        trial = Trial(arrangement, self.devices)
        self._add_phase(trial, self.workload.phases[0])
        return self.complete(trial) if self.thorough else trial

    def complete(self, trial: Trial) -> Trial:
        prefill = trial.phases.get(PREFILL)
        for name in (*self.workload.phases, *[SHORT_PREFILL] * bool(prefill and borrowed_weights(prefill))):
            if name not in trial.phases:
                self._add_phase(trial, name)
        return trial

    def _add_phase(self, trial: Trial, name: str) -> None:
        if known := self.known.get((name, trial.arrangement)):
            trial.phases[name] = replace(known, target=replace(known.target, devices=self.devices))
        else:
            trial.phases[name] = self._latest[name] = self._compiled(name, trial.arrangement)
        trial.footprints = footprints(trial.phases.values(), self.devices)
        if self.options.prompt_cache:
            host = trial.footprints[self.host]
            host.disk_staging = staging_bytes((phase.graph for phase in trial.phases.values()), trial.arrangement.batch)
            host.sizes["compute"] += sum(host.disk_staging)

    def _compiled(self, name: str, arrangement: Arrangement) -> Phase:
        from ..passes.pipeline import run_passes  # a start from known phases needs no pass

        options = self.options
        graph = self.graph(name, arrangement.context, arrangement.batch, arrangement.snapshots)
        homes = [card for card, count in zip(self.cards, arrangement.units, strict=True) for _ in range(count)]
        homes = list(arrangement.homes) or homes
        head = homes.pop() if len(homes) > len(self.workload.layers) else None
        streams = arrangement.streams and name not in (DECODE, VISION) and not name.startswith((DRAFT, MTP))
        # A draft model has no layers, and so nothing that comes before them.
        tables = dict.fromkeys(self.workload.tables, Placement(self.host, "the input stays on the host"))
        pins = {} if name.startswith(DRAFT) else self._pins(graph, arrangement)
        target = Target(
            self.devices,
            layers=dict(zip(reversed(self.workload.layers), reversed(homes), strict=False)),
            head=head,
            input=homes[0] if arrangement.input_on_card else None,
            pins=tables | pins if name.startswith(DRAFT) or arrangement.input_on_card else pins,
            in_file=arrangement.in_file | self.workload.tables,
            stream_through=self.main_card(arrangement) if streams else None,
            kv_offload=options.kv_offload,
            fuse_attention=options.flash_attn != "off",
            activation_bits=16 if options.precision == "high" else 8,
            skip_passes=frozenset(options.skip_passes),
        )
        latest = self._latest.get(name)
        earlier = latest if latest and latest.stages["build"] is graph else None
        return run_passes(graph, target, self.workload.repeat_input, earlier)

    def main_card(self, arrangement: Arrangement) -> str | None:
        if self.options.main_gpu is not None:
            return self.cards[self.options.main_gpu]
        shares = arrangement.units if any(arrangement.units) else self.options.tensor_split or [1] * len(self.cards)
        return next((card for card, share in zip(self.cards, shares, strict=False) if share), None)

    def _pins(self, graph: Graph, arrangement: Arrangement) -> dict[str, Placement]:
        cpu_moe = arrangement.cpu_moe
        if not cpu_moe and not self.options.override_tensor:
            return {}
        by = "by the user (cpu_moe)" if self.options.cpu_moe else "by fitting, to make room on the cards"
        pins = {
            key: Placement(self.host, f"pinned {by}") for key, layer in expert_weights(graph).items() if layer < cpu_moe
        }
        sizes = arrangement.context, arrangement.batch, arrangement.snapshots
        graphs = [self.graph(name, *sizes) for name in self.workload.phases if name in (PREFILL, MTP, VISION)] or [
            graph
        ]
        keys = [node.op.key for each in graphs for node in each.nodes if isinstance(node.op, Weight)]
        for pin in reversed(self.options.override_tensor):  # the first that matches wins
            pattern, _, device = pin.rpartition("=")
            placement = Placement(self._device_named(device), f"pinned by the user ({pin})")
            matches = list(filter(re.compile(pattern).search, keys))
            if not matches:
                examples = ", ".join(keys[:1] + keys[-4:])
                raise OptionError(
                    f"The override_tensor pattern {pattern!r} matches no tensor. They have names like {examples}."
                )
            pins |= dict.fromkeys(matches, placement)
        adapters = {key: pins[matrix] for key in keys if (matrix := key.partition(".lora_")[0]) in pins}
        return adapters | pins

    def _device_named(self, spelling: str) -> str:
        name = re.sub(r":?([0-9]+)$", r":\1", spelling.lower())
        if name in ("cpu", local_name(self.host)):
            return self.host
        cards = [card for card in self.cards if local_name(card) in (name, f"{name}:0")]
        if len(cards) == len(self.hosts):
            return cards[0]
        known = ", ".join([*self.cards, *self.hosts])
        rule = " A pin holds on the rank that has the tensor's layer, so every rank needs that device." * self.clustered
        raise OptionError(f"override_tensor names the device {spelling!r}, but the devices are: {known}.{rule}")


def borrowed_weights(phase: Phase) -> list[Node]:
    """The transfers that bring a weight to another device for one step."""
    return [n for n in phase.graph.nodes if isinstance(n.op, Transfer) and isinstance(n.inputs[0].op, Weight)]


def expert_weights(graph: Graph) -> dict[str, int]:
    """Each stack of experts or of their biases, with its layer."""
    routed = (node for node in graph.nodes if isinstance(node.op, ExpertLinear))
    return {x.name: node.layer or 0 for node in routed for x in node.inputs if isinstance(x.op, Weight)}


def _check_card_options(options: Options, cards: Sequence[str], ranks: int) -> None:
    present = f"devices has {len(cards)} ({', '.join(cards)})" if cards else "devices has no accelerator"
    if options.tensor_split and ranks > 1 and not cards:
        if len(options.tensor_split) > ranks:
            raise OptionError(
                f"tensor_split has {len(options.tensor_split)} shares, but there are {ranks} ranks. Give one for each."
            )
    elif options.tensor_split and len(options.tensor_split) > len(cards):
        raise OptionError(
            f"tensor_split has {len(options.tensor_split)} shares, but {present}. Give one share per card."
        )
    if options.main_gpu is not None and options.main_gpu >= len(cards):
        raise OptionError(f"main_gpu is {options.main_gpu}, counting from 0, but {present}.")
