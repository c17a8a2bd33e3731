"""Rotates the inputs of matrices that are stored after a Hadamard rotation. No architecture needs to know of it.

With signs D, and H the normalised Walsh-Hadamard matrix of each block of columns, a file holds W·D·H in place of W.
Both are their own inverses, so W·x is the stored matrix times H·D·x, and a row of a table is D·H times the stored one.
"""

from collections.abc import Mapping
from functools import cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from ..errors import UnsupportedError
from ..graph.builder import Builder
from ..graph.matmuls import Linear
from ..graph.node import Graph, Node
from ..graph.ops import TakeRows, Weight
from ..graph.record import record

PREFIX = "prism.hadamard."


@record
class Rotation:
    block: int
    """A power of two."""
    signs: Mapping[int, list[int]]
    """By the width of a matrix. Empty if they are all 1."""
    matrices: frozenset[str]
    regrouped: Mapping[str, tuple[int, int]]
    """Matrices whose input has so many runs of so many heads, while their columns have the runs interleaved."""

    @property
    def sides(self) -> tuple[int, int]:
        """H is the Kronecker product of two of these sizes. So a block of 1024 costs 64 multiplications a value."""
        inner = min(self.block, max(32, 1 << self.block.bit_length() // 2))
        return self.block // inner, inner

    def constants(self) -> dict[str, NDArray[np.float32]]:
        """The weights that the rotated graph reads, each as a vector."""
        vectors = {f"{PREFIX}signs.{width}": np.array(signs, np.float32) for width, signs in self.signs.items()}
        for side in self.sides:
            matrix = np.ones((1, 1), np.float32)
            while len(matrix) < side:
                matrix = np.block([[matrix, matrix], [matrix, -matrix]])
            vectors[f"{PREFIX}matrix.{side}"] = matrix.ravel()
        return vectors


def apply_rotation(graph: Graph, rotation: Rotation) -> Graph:
    g, new = Builder(), dict[Node, Node]()
    g._reserve_names(graph)

    @cache  # Q, K and V keep one input, and so still fuse
    def rotated(x: Node, heads: tuple[int, int] | None) -> Node:
        if heads:
            runs = g.reshape(x, x.shape[0], *heads, x.type.bounds[-1] // prod(heads))
            x = g.reshape(g.permute(runs, 0, 2, 1, 3), *x.shape)
        return _transformed(g, _signed(g, x, rotation), rotation)

    for node in graph.nodes:
        g.layer, inputs = node.layer, [new[x] for x in node.inputs]
        names = [x.op.key if isinstance(x.op, Weight) and x.op.key in rotation.matrices else None for x in node.inputs]
        match node.op, names:
            case Linear(), [None, str(name), *others] if not any(others):
                new[node] = g._adopt(node, (rotated(inputs[0], rotation.regrouped.get(name)), *inputs[1:]))
            case TakeRows(), [str(), None]:
                new[node] = _signed(g, _transformed(g, g._adopt(node, tuple(inputs)), rotation), rotation)
            case _ if not any(names):
                new[node] = g._adopt(node, tuple(inputs))
            case _:
                raise UnsupportedError(
                    f"{next(filter(None, names))} is stored rotated, which Seamline undoes only for a matmul or a "
                    f"look-up of rows, but {node.name} reads it. Use a version of the model in a type such as Q4_K_M."
                )
    return Graph.pruned(g._nodes, {name: new[node] for name, node in graph.outputs.items()})


def _signed(g: Builder, x: Node, rotation: Rotation) -> Node:
    width = x.type.bounds[-1]
    return x * g.weight(f"{PREFIX}signs.{width}", (width,)) if rotation.signs else x


def _transformed(g: Builder, x: Node, rotation: Rotation) -> Node:
    def matrix(side: int) -> Node:
        return g.reshape(g.weight(f"{PREFIX}matrix.{side}", (side * side,)), side, side)

    (outer, inner), rows, width = rotation.sides, x.shape[0], prod(x.type.bounds[1:])
    y = g.matmul(g.reshape(x, rows, width // inner, inner), matrix(inner))
    if outer > 1:
        y = g.matmul(matrix(outer), g.reshape(y, rows, width // rotation.block, outer, inner))
    normalised: Node = g.reshape(y, *x.shape) * rotation.block**-0.5
    return normalised
