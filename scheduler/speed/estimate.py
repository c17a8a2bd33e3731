"""Adds up the time of a step, node by node, and tells what takes most of it."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...graph.node import Node
from ...graph.ops import CacheRead, Input, TakeRows, Transfer, Weight
from ...graph.record import record
from ...graph.splits import does_work
from ...graph.state_ops import Scan
from ...graph.types import Sizes, Symbol, upper_bound
from ...graph.within_ops import AttentionWithin, ScoresWithin, ValuesWithin
from ...models.common.step import OUTPUTS, TOKENS
from ...passes.phase import Phase
from ..trials import DECODE, PREFILL, Trial
from .op_costs import Cost, cost_of, share_read
from .rates import ATTENTION, DISK_BYTES, TRANSFER_SECONDS, Rates, fixed_rates, product_kind

_MEMORY_BOUND = 1.5
"""One token's products are timed as their weights come from memory. Within this factor of reading, they wait for it."""


class Speed(NamedTuple):
    tokens_per_second: float
    limit: str
    """What takes the largest part of the time."""
    share: float


@record
class Estimate:
    """For one sequence, without drafts."""

    speeds: Mapping[tuple[str, bool], Speed]
    """By phase, and whether the context is full."""
    sources: Mapping[str, str]
    """Of each device's rates."""

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for (phase, full), speed in self.speeds.items():
            stem = phase + "_full" * full
            found |= {f"{stem}_tps": float(f"{speed.tokens_per_second:.3g}"), f"{stem}_limit": speed.limit}
        return found | {"rates": dict(self.sources)}


def working_devices(trial: Trial) -> list[str]:
    used = {split.device for name in (PREFILL, DECODE) for split in trial.phases[name].splits}
    return [name for name in trial.devices if name in used]


def product_kinds(trial: Trial, device: str) -> set[str]:
    nodes = (node for name in (PREFILL, DECODE) for node in trial.phases[name].graph.nodes if node.device == device)
    return {product_kind(x.type.dtype) for node in nodes for x in node.op.weight_matrices(node.inputs)}


def estimate(trial: Trial, rates: Mapping[str, Rates]) -> Estimate:
    speeds = {}
    for full in (False, True):
        for name in (PREFILL, DECODE):
            tokens = _most_tokens(trial.phases[name]) if name == PREFILL else 1
            depth = max(trial.arrangement.context - tokens, 0) * full
            speeds[name, full] = speed_of(trial, name, rates, tokens, depth)
    sources = {name: rates[name].source for name in working_devices(trial)}
    if _paged_share(trial):
        sources["disk"] = f"{DISK_BYTES / 1e9:g} GB/s (assumed)"
    return Estimate(speeds, sources)


def decode_for_choosing(trial: Trial) -> float | None:
    """Tokens a second with the context half full, at fixed rates. None if a device has none."""
    known = {split.device: fixed_rates(trial.devices[split.device]) for split in trial.phases[DECODE].splits}
    rates = {name: own for name, own in known.items() if own}
    if len(rates) < len(known):
        return None
    return speed_of(trial, DECODE, rates, 1, trial.arrangement.context // 2).tokens_per_second


def speed_of(trial: Trial, name: str, rates: Mapping[str, Rates], tokens: int, depth: int) -> Speed:
    """Of a step that adds so many tokens to a sequence of that length. Devices take turns, so their times add up."""
    nodes, paged = trial.phases[name].graph.nodes, _paged_share(trial)
    symbols = {dim for node in nodes for dim in node.type.shape if isinstance(dim, Symbol)}
    sizes = {symbol.name: min(depth + tokens, symbol.bound) for symbol in symbols} | {TOKENS: tokens, OUTPUTS: 1}
    seconds: dict[str, float] = defaultdict(float)
    known: dict[Hashable, dict[str, float]] = {}
    for node in filter(does_work, nodes):
        key = node.op, node.device, *((x.type, x.device, _in_file(x)) for x in node.inputs)  # layers are alike
        if key not in known:
            read = partial(_typical_operand, node, sizes, depth)
            device = trial.devices[node.device]
            known[key] = _seconds(node, cost_of(node, sizes, device, read), trial, rates, sizes)
            if paged and not isinstance(node.op, TakeRows):
                mapped = sum(x.type.nbytes * share_read(node, x, read) for x in node.inputs if _in_file(x))
                known[key]["the disk"] = mapped * paged / DISK_BYTES
        for limit, time in known[key].items():
            seconds[limit] += time
    total, limit = sum(seconds.values()), max(seconds, key=seconds.__getitem__)
    return Speed(tokens / total, limit, seconds[limit] / total)


def _seconds(node: Node, cost: Cost, trial: Trial, rates: Mapping[str, Rates], sizes: Sizes) -> dict[str, float]:
    if isinstance(node.op, Transfer):
        cards = [name for name in (node.device, node.inputs[0].device) if not trial.devices[name].is_host]
        return {f"the link to {card}": TRANSFER_SECONDS + cost.bytes / rates[card].link_bytes for card in cards}
    own, shape = rates[node.device], node.type.resolve(sizes)
    single = sizes[TOKENS] == 1 or shape[0] == 1
    macs = own.single_macs if single else own.batch_macs
    matrices = [(x.type.dtype, prod(x.type.bounds)) for x in node.op.weight_matrices(node.inputs)]
    if matrices and cost.macs:
        wide = 2 if node.precision and node.precision.activation_bits > 8 and not single else 1
        each = sum(count * (wide if kind.quantized else 1) / macs[product_kind(kind)] for kind, count in matrices)
        arithmetic = cost.macs * each / sum(count for _, count in matrices)
    else:
        arithmetic = cost.macs / macs[ATTENTION]
    memory = cost.bytes / own.read_bytes
    limit = "memory" if arithmetic < memory * (_MEMORY_BOUND if single else 1) else "arithmetic"
    return {f"{limit} of {node.device}": max(memory, arithmetic), f"launches on {node.device}": own.node_seconds}


def _typical_operand(node: Node, sizes: Sizes, depth: int, operand: Node) -> NDArray[Any]:
    """The indices that decide a node's work, for one sequence and a router that favours no expert."""
    shape = operand.type.resolve(sizes)
    if isinstance(node.op, Scan):
        return np.zeros(1, int)
    if isinstance(node.op, CacheRead):
        return depth + np.arange(shape[0]) if operand is node.inputs[4] else np.zeros(shape[0], int)
    if isinstance(node.op, (ScoresWithin, ValuesWithin, AttentionWithin)):  # texts as long as the columns
        columns = node.inputs[0].shape[-1] if isinstance(node.op, ValuesWithin) else node.op.columns
        length = min(upper_bound(columns), shape[0])
        return np.full(shape[0], length) if operand is node.inputs[-1] else np.arange(shape[0]) % length
    experts = (node.op.weight_matrices(node.inputs) or node.inputs)[0].type.bounds[0]
    return np.arange(max(round(experts * (1 - (1 - min(shape[-1] / experts, 1)) ** prod(shape[:-1]))), 1))


def _in_file(node: Node) -> bool:
    return isinstance(node.op, Weight) and node.op.in_file


def _paged_share(trial: Trial) -> float:
    """Of the weights that stay in their file, those for which the system has no room either."""
    host = next(name for name, device in trial.devices.items() if device.is_host)
    if not trial.arrangement.in_file:
        return 0
    mapped = sum(op.type.nbytes for op in trial.footprints[host].in_file if op.key in trial.arrangement.in_file)
    return min(max(1 + trial.excess(host) / max(mapped, 1), 0), 1)


def _most_tokens(phase: Phase) -> int:
    return next(n.type.bounds[0] for n in phase.graph.nodes if isinstance(n.op, Input) and n.name == "tokens")
