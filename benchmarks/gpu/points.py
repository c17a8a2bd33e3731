"""Where speed is measured, and the form in which every engine's figures are kept."""

from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import seamline

from ..shapes import tensor_dims
from .setting import Model, Workload

RATES, LLAMA_CPP = "rates", "llama.cpp"
Figures = dict[str, Any]


class Point(NamedTuple):
    model: Model
    depth: int = 0
    sequences: int = 1

    @property
    def name(self) -> str:
        return f"{self.model.name}, depth {self.depth}, {self.sequences} sequence{'s' * (self.sequences > 1)}"

    def figures(self, engine: str, prefill: list[float], decode: list[float]) -> Figures:
        """With the bytes that a step of decode must read, and the operations of a prompt's token in its matmuls."""
        shape = self.model.shape
        cell = 4 * shape.kv_heads * shape.head_size * sum(map(shape.attends, range(shape.layers)))
        return {
            "point": [self.model.name, self.depth, self.sequences],
            "engine": engine,
            "prefill": prefill,
            "decode": decode,
            "bytes": _matrix_bytes(self.model.file) + cell * self.depth * self.sequences,
            "operations": 2 * sum(prod(dims) for name, dims in tensor_dims(shape) if name.startswith("blk.")),
        }


def points(workload: Workload) -> list[Point]:
    """The quickest first."""
    dense = [Point(workload.dense, depth, count) for depth in workload.depths for count in workload.sequences]
    return sorted([*dense, Point(workload.hybrid)], key=lambda point: point.depth * point.sequences)


@cache
def _matrix_bytes(file: Path) -> int:
    """An embedding that is only looked up is not among them."""
    phase, *_ = seamline.plan(file, devices="cuda@1TiB", context=32, batch=1).phases.values()
    return sum(matrix.type.nbytes for node in phase.graph.nodes for matrix in node.op.weight_matrices(node.inputs))
