"""A digest of all that decides the bits in a model's cache, other than the tokens."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path

from ...backends.host_memory import ArrayWeight
from ...backends.host_probe import usable_cores
from ...formats import ModelFile
from ...formats.sources import MappedFile
from ...graph.node import Graph, Op
from ...graph.ops import Cache, Input, Pick, Weight
from ...graph.types import Symbol
from ...scheduler.plan import Plan
from ..cluster.identity import version
from ..model import Model
from ..plugins import rewrites_for
from ..progress import byte_progress
from ..speculative.draft_plan import DRAFT_KEY
from .store import FORMAT, Store, entry_name

_LEFT_OUT = frozenset((
    # These change no bits,
    *("context", "batch", "parallel", "threads", "snapshots", "draft_tokens", "cuda_graphs", "strict"),
    *("tokenizer", "chat_template_file", "prompt_cache", "prompt_cache_size"),
    # and what these change shows in the graphs.
    *("devices", "gpu_layers", "tensor_split", "split_mode", "main_gpu", "override_tensor", "cpu_moe", "kv_offload"),
    *("draft", "plugin", "pooling", "mmproj"),
))  # fmt: skip
"""So an option that is added later is part of the key, until it is known not to matter."""
_PIECE, _SAMPLES, _SAMPLE = 16 << 20, 16, 4096
_SETTLED_NS = 2 * 10**9
"""A file that changed less long ago could change again without a new time: some file systems count in two seconds."""


class Key:
    def __init__(self, model: Model, plan: Plan, graphs: Iterable[Graph], store: Store) -> None:
        self.memos: list[str] = []
        """The entries that remember the files' digests."""
        graphs = list(graphs)
        used = sorted({node.device for graph in graphs for node in graph.nodes})
        facts = {
            "format": (FORMAT, sys.byteorder),
            "code": (version(), _plugin_digests(model, graphs)),
            "options": {name: value for name, value in vars(model.options).items() if name not in _LEFT_OUT},
            "devices": {name: plan.trial.devices[name].arithmetic() for name in used},
            "graphs": sorted({_graph_digest(graph) for graph in graphs}),
            "files": [self._file_digest(file, store) for file in weight_files(model)],
            "configs": [file.metadata for file in _own_files(model) if file.container != "gguf"],
            "constants": {
                name: _digest(weight.rows(slice(None)).tobytes())
                for name, weight in model.all_weights.items()
                if isinstance(weight, ArrayWeight) and not name.startswith(DRAFT_KEY)
            },
        }
        self.digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).digest()

    def _file_digest(self, file: MappedFile, store: Store) -> str:
        """Of every byte. It is worked out once, and remembered under what the system changes with any write."""
        now, opened, digest = time.time_ns(), file.stat, bytearray(32)
        samples = b"".join(file.read(file.size * index // _SAMPLES, _SAMPLE) for index in range(_SAMPLES))
        name = entry_name(hashlib.sha256(repr(_stamp(opened)).encode() + samples).digest(), 0, "file")
        self.memos.append(name)
        if not store.read(name, memoryview(digest)):
            digest[:] = _hash_of(file)
            with suppress(OSError):
                has_settled = now - max(opened.st_mtime_ns, opened.st_ctime_ns) > _SETTLED_NS
                if has_settled and _stamp(os.stat(file.path)) == _stamp(opened):
                    store.write(name, memoryview(digest), now)
        return digest.hex()


def weight_files(model: Model) -> list[MappedFile]:
    return [source for file in _own_files(model) for source in file.mapped_files()]


def _own_files(model: Model) -> list[ModelFile]:
    """A draft model has a cache and a key of its own."""
    return [file for file in model.files if not (model.draft and file is model.draft_file)]


def are_unchanged(files: Iterable[MappedFile]) -> bool:
    """A file that was removed, or replaced by another, is still mapped as it was."""
    for file in files:
        with suppress(OSError):
            then, now = file.stat, os.stat(file.path)
            if os.path.samestat(then, now) and (then.st_size, then.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
                return False
    return True


def _stamp(facts: os.stat_result) -> tuple[int, ...]:
    """A program can set the time of modification back, but not that of change."""
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _hash_of(file: MappedFile) -> bytes:
    def of_piece(start: int) -> bytes:
        count = min(_PIECE, file.size - start)
        digest = hashlib.sha256(file.view(start, count).data).digest()
        file.release(start, count)
        advance(count)
        return digest

    with byte_progress("Hashing", file.size) as advance, ThreadPoolExecutor(usable_cores()) as pool:
        return hashlib.sha256(b"".join(pool.map(of_piece, range(0, file.size, _PIECE)))).digest()


def _plugin_digests(model: Model, graphs: Iterable[Graph]) -> list[str]:
    modules = {model.architecture.module, *(each.module for each in rewrites_for(model.options.plugin))}
    modules |= {type(node.op).__module__ for graph in graphs for node in graph.nodes if not node.op.built_in}
    paths = (getattr(sys.modules.get(module), "__file__", None) for module in modules)
    return sorted(_digest(Path(path).read_bytes()) for path in paths if path and os.path.isfile(path))


def _graph_digest(graph: Graph) -> str:
    """Without the sizes that the context, the batch and the number of sequences give it."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    lines = (
        (*_described(node.op), [numbers[each] for each in node.inputs], node.device, node.precision)
        for node in graph.nodes
    )
    return _digest(repr(list(lines)).encode())


def _described(op: Op) -> Iterator[object]:
    yield op.name
    match op:
        case Input():
            yield op.key
        case Cache():
            yield from (op.key, op.type.dtype.name, op.type.shape[1:], op.holds, op.window)
        case Pick():  # its type is its operand's, which may count slots
            yield op.index
        case Weight():  # one that stays in its file gives the same bits
            yield from (op.key, op.type, op.file_type)
        case _:
            yield _exactly(op)


def _exactly(value: object) -> object:
    """A `repr` may round a constant, or leave out an array's middle."""
    if is_dataclass(value) and not isinstance(value, Symbol | type):
        return [type(value).__name__, *(_exactly(getattr(value, field.name)) for field in fields(value))]
    if isinstance(value, tuple | list):
        return [*map(_exactly, value)]
    return tolist() if (tolist := getattr(value, "tolist", None)) else value


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
