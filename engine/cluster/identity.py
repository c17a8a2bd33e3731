"""What the ranks of a cluster compare before they trust one another's numbers."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from ...backends.host_memory import ArrayWeight, upload_spans
from ...backends.interface import WeightData, rank_of
from ...backends.source_files import COMPILER, source_files
from ...formats import ModelFile
from ...graph.dtypes import DTYPES
from ...graph.ops import Weight
from ...scheduler.trials import Trial

SAMPLED_BYTES = 256 << 20
"""Enough to refuse another model quickly. `weight_checksums` finds the rest, once it is known who holds what."""
_DIGITS = 12


@cache
def version() -> str:
    """With a hash of the source, since two checkouts have one number."""
    digest, number = hashlib.sha256(), "unreleased"
    for file in source_files(*COMPILER):
        digest.update(Path(file).read_bytes().replace(b"\r\n", b"\n"))
    with suppress(metadata.PackageNotFoundError):
        number = metadata.version("seamline")
    return f"{number}+{digest.hexdigest()[:_DIGITS]}"


def model_digest(file: ModelFile, *, with_weights: bool) -> str:
    """Of the header, and of each tensor: all of it in a small model, else its start, middle and end."""
    tensors = sorted(file.tensors.items())
    header = [file.metadata, [(name, repr(tensor.type)) for name, tensor in tensors]]
    digest = hashlib.sha256(json.dumps(header, sort_keys=True, default=_plain).encode())
    small = sum(tensor.type.nbytes for _, tensor in tensors) <= SAMPLED_BYTES
    piece = SAMPLED_BYTES // (3 * len(tensors))
    # A checkpoint may carry tensors that no model reads, such as masks, in types that cannot be read.
    readable = [tensor for _, tensor in tensors if tensor.type.dtype.name in DTYPES]
    for tensor in readable if with_weights else ():
        data = tensor.data().reshape(-1)
        if small or len(data) <= 3 * piece:
            digest.update(data.data)
        else:
            for start in (0, (len(data) - piece) // 2, len(data) - piece):
                digest.update(data[start : start + piece].data)
        tensor.release()
    return digest.hexdigest()[:_DIGITS]


def weight_checksums(
    weights: Mapping[str, WeightData], trial: Trial, rank: int, progressed: Callable[[], None]
) -> dict[str, int]:
    """Of every byte of the weights that one rank holds. CRC-32 finds damage, and keeps up with a disk."""
    held = (own for name, own in trial.footprints.items() if rank_of(name) == rank)
    keys = (op.key for own in held for op in (*own.offsets, *own.in_file) if isinstance(op, Weight))
    # Those that are worked out from the header may differ in the last bit between two machines.
    checksums = {key: 0 for key in keys if not isinstance(weights[key], ArrayWeight)}
    for key in checksums:
        for _, _, rows in upload_spans(weights[key].type, None):
            checksums[key] = zlib.crc32(weights[key].rows(rows).data, checksums[key])
        weights[key].release()
        progressed()
    return checksums


def _plain(value: object) -> object:
    return list(value) if isinstance(value, Iterable) else repr(value)


def part_digest(trial: Trial, rank: int) -> str:
    """Of one rank's nodes and memory."""
    nodes = [
        (name, node.name, node.op.name, node.device, repr(node.types), [x.name for x in node.inputs])
        for name, phase in trial.phases.items()
        for node in phase.graph.nodes
        if any(rank_of(each.device) == rank for each in (node, *node.inputs))
    ]
    sizes = {name: own.sizes for name, own in trial.footprints.items() if rank_of(name) == rank}
    return hashlib.sha256(json.dumps([nodes, sizes]).encode()).hexdigest()[:_DIGITS]
