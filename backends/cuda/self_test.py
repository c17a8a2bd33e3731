"""Before a kind of card is first used, each family of kernels must give the reference's values on it.

A compiler can be wrong about one card's instructions, and that would show only as wrong tokens.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from triton.errors import TritonError

from ...errors import DeviceError, DoesNotFitError, OptionError
from ...formats.atomic import replace_when_done
from ...graph.alias import Storage, own_results, storage_of, weight_of
from ...graph.node import Graph, Node
from ...graph.ops import Input
from ...graph.splits import needs_kernel
from ..cpu.kernel_cache import cache_root
from ..host_memory import ArrayWeight
from ..interface import Backend, Best, Bindings, DeviceSettings, Tensor
from ..reference import ReferenceBackend
from ..source_files import source_files
from .described import Card
from .samples import COLUMNS, SAMPLES, Sample, as_in_a_large_model

OpenCard = Callable[[frozenset[str]], Card]
"""Given the families that are to be plain."""
_TOLERANCE = 0.03
"""Of the largest value. int8 activations are within half of it, and a wrong instruction is far outside."""
_SIZES = {COLUMNS.name: COLUMNS.bound}


class Fault(NamedTuple):
    what: str
    lasts: bool = True
    """Unlike an error of the driver, which may be gone at the next start."""


def plain_families(open_card: OpenCard, product: str) -> dict[str, str]:
    """Those that only their plain kernels get right, each with its fault. It raises if those are wrong too."""
    path = cache_root() / "cards" / f"{_digest(product)}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):
        return {family: str(what) for family, what in dict(json.loads(path.read_bytes())["plain"]).items()}
    faults: dict[str, Fault] = {}
    for family in SAMPLES:
        if fault := fault_of(family, open_card(frozenset(faults))):
            faults[family] = fault
            if again := fault_of(family, open_card(frozenset(faults))):
                raise DeviceError(
                    f"{product} fails Seamline's test of its {family} kernels: {fault.what}; with plain ones, "
                    f"{again.what}. Try another version of Triton than {triton.__version__}, or use devices=cpu."
                )
    plain = {family: fault.what for family, fault in faults.items()}
    if all(fault.lasts for fault in faults.values()):
        with suppress(OSError, OptionError):  # then the next start tests again
            path.parent.mkdir(parents=True, exist_ok=True)
            with replace_when_done(path) as partial:
                partial.write_text(json.dumps({"card": product, "plain": plain}), "utf-8")
    return plain


def fault_of(family: str, card: Card) -> Fault | None:
    outputs = SAMPLES[family](sample := Sample())
    graph = sample.g.finish(**{f"y{number}": node for number, node in enumerate(outputs)})
    expected = _results(ReferenceBackend(DeviceSettings("reference")), graph, sample, outputs)
    card.traits = replace(card.traits, tuning=as_in_a_large_model)
    try:
        card.allocate_staging(card.staging_size(0))
        for node, ours, right in zip(outputs, _results(card, graph, sample, outputs), expected, strict=True):
            if not (distance := np.abs(ours - right).max() / np.abs(right).max()) <= _TOLERANCE:
                operands = " and ".join(str(each.type) for each in node.inputs[:2])
                return Fault(f"{node.op.name} of {operands} is off by {distance:.0%}")
        return None if family != "rows" or _finds_the_best(card) else Fault("it picks the wrong logits")
    except DoesNotFitError as error:  # which says nothing of the kernels
        raise DeviceError(str(error)) from None
    except DeviceError as error:
        return Fault(str(error).partition(". ")[0], isinstance(error.__cause__, TritonError))
    finally:
        card.close()


def _results(device: Backend, graph: Graph, sample: Sample, outputs: list[Node]) -> list[NDArray[Any]]:
    """Every value has a buffer of its own."""
    held = {Storage(node, each): _tensor(device, node, each) for node in graph.nodes for each in own_results(node)}
    results: dict[Node, tuple[Tensor, ...]] = {}
    for node in graph.nodes:
        lasting = [node] if node.op.is_view else node.inputs[: node.op.caches_written]
        results[node] = tuple(
            held[each] for each in (*map(storage_of, lasting), *(Storage(node, n) for n in own_results(node)))
        )
    for node, values in sample.values.items():
        if isinstance(node.op, Input):
            device.upload(results[node][0], values, _SIZES)
        else:
            device.upload_weight(results[node][0], ArrayWeight(node.type, values))
    nodes = list(filter(needs_kernel, graph.nodes))
    sizes = {node: size for node in nodes if (size := device.scratch_size(node))}
    scratch = {node: Tensor(device.allocate("compute", size), 0, node.type, ()) for node, size in sizes.items()}
    device.compile(nodes, Bindings(results, scratch, {}))(_SIZES)
    return [device.download(results[node][0], _SIZES).copy() for node in outputs]


def _tensor(device: Backend, node: Node, result: int = 0) -> Tensor:
    kind, weight = node.types[result], weight_of(node)
    return Tensor(
        device.allocate("cache", device.stored_size(weight) if weight else kind.nbytes), 0, kind, kind.strides
    )


def _finds_the_best(card: Backend) -> bool:
    node = (sample := Sample()).floats(1, 5000)
    card.upload(tensor := _tensor(card, node), logits := sample.values[node], _SIZES)
    best = np.argsort(logits[0])[-40:]
    return bool((card.download_best(tensor, _SIZES, Best(40, 5000))[0, best] == logits[0, best]).all())


def _digest(product: str) -> str:
    """Of all that decides the machine code."""
    facts = product, torch.__version__, triton.__version__, os.environ.get("DISABLE_MMA_V3")
    sources = (Path(file).read_bytes() for file in source_files("backends/cuda"))
    return hashlib.sha256(b"".join([repr(facts).encode(), *sources])).hexdigest()[:32]
