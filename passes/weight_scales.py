"""Applies each tensor `NAME.scale`, which multiplies the matrix `NAME.weight`. No architecture needs to know of it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod

from ..graph.builder import Builder
from ..graph.dtypes import FLOATS
from ..graph.matmuls import Linear
from ..graph.node import Graph, Node
from ..graph.ops import TakeRows, Weight
from ..graph.types import TensorType


def scales_among(unused: Collection[str], tensors: Mapping[str, TensorType]) -> dict[str, str]:
    """By the name of their weight. One that an architecture reads itself means something else."""
    pairs = ((name.removesuffix("scale") + "weight", name) for name in unused if name.endswith(".scale"))
    return {w: s for w, s in pairs if w in tensors and w not in unused and is_scale_of(tensors[w], tensors[s])}


def is_scale_of(weight: TensorType, scale: TensorType) -> bool:
    """It has one number for a matrix, and for a stack one for each matrix."""
    return len(weight.shape) in (2, 3) and scale.dtype in FLOATS and prod(scale.bounds) == prod(weight.bounds[:-2])


def apply_scales(graph: Graph, scales: Mapping[str, str], tensors: Mapping[str, TensorType]) -> Graph:
    if not scales:
        return graph
    g, new = Builder(), dict[Node, Node]()
    g._reserve_names(graph)

    def is_scaled(x: Node) -> bool:
        return isinstance(x.op, Weight) and x.op.key in scales

    def scale_of(weight: Node, axes: int) -> Node:
        name, stack = scales[weight.name], tensors[weight.name].shape[:-2]
        kind = tensors[name]
        return g._leaf(Weight(name, TensorType(kind.dtype, (*stack, *[1] * axes)), file_type=kind))

    def values_of(x: Node) -> Node:
        if not is_scaled(x):
            return new[x]
        kind = tensors[x.name]
        scaled = g.weight(x.name, kind.shape, kind.dtype) * scale_of(x, 2)
        return scaled if scaled.shape == x.shape else g.reshape(scaled, *x.shape)

    for node in graph.nodes:
        g.layer = node.layer
        match node.op, node.inputs:
            case Linear(projections=[projection]) as op, [x, matrix, *others] if is_scaled(matrix):
                scaling = replace(op, projections=(replace(projection, scaled=(True,)),))
                operands = (values_of(x), new[matrix], scale_of(matrix, 1), *map(values_of, others))
                new[node] = g._adopt(Node(scaling, operands, node.types, node.name, node.layer), operands)
            case TakeRows(), [table, rows] if is_scaled(table):
                new[node] = g._adopt(node, (new[table], new[rows])) * scale_of(table, 1)
            case _:
                new[node] = g._adopt(node, tuple(map(values_of, node.inputs)))
    return Graph.pruned(g._nodes, {name: new[node] for name, node in graph.outputs.items()})
