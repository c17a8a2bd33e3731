"""Adds LoRA adapters to a graph: x·Wᵀ becomes x·Wᵀ + (x·Aᵀ × scale)·Bᵀ. No architecture needs to know of it.

Each token has its own scale for each adapter, so requests with different adapters share a step. The new nodes are
ordinary products. Fusion runs x·Aᵀ beside x·Wᵀ, and gives the sum and what follows it to B as its epilogue.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from ..errors import UnsupportedError
from ..graph.builder import Builder
from ..graph.matmuls import Linear, Projection
from ..graph.node import Graph, Node
from ..graph.ops import Input, Map, TakeRows, Weight
from ..graph.types import Dim, TensorType

ADAPTER_SCALES = "adapter_scales"
"""An input: f32[tokens, adapters]."""
Use = Literal["product", "rows", "values"]
"""A weight is multiplied by, has rows looked up, or is a vector in an expression."""
_TIED = "token_embd.weight"
"""It may serve as the output matrix too. Each use has its own adapter, or none."""


def apply_adapters(
    graph: Graph, stems: Mapping[tuple[str, Use], str], tensors: Mapping[str, TensorType], count: int
) -> Graph:
    """`stems` goes from a weight and its use to the start of three names in `tensors`.

    They end in `.lora_a`, `.lora_b` and, for several adapters, `.lora_owners`: the adapter of each rank.
    """
    adapter, adapted = _Adapter(graph, tensors, count), {name for name, _ in stems}
    g, new = adapter.g, adapter.new
    for node in graph.nodes:
        g.layer, inputs = node.layer, [new[x] for x in node.inputs]
        after = None
        for position, x in enumerate(node.inputs):
            if not isinstance(x.op, Weight) or x.op.key not in adapted:
                continue
            use = _use(node, position)
            stem = stems.get((x.op.key, use)) if use else None
            if stem and use == "values":
                inputs[position] = inputs[position] + adapter.of_vector(stem, node)
            elif stem:
                after = stem
            elif use not in ("product", "rows") or x.op.key != _TIED:
                raise UnsupportedError(
                    f"An adapter changes {x.op.key}, but {node.name} reads it in a way that Seamline cannot adapt. "
                    "Merge the adapter with `seamline quantize --lora`."
                )
        if after and isinstance(node.op, Linear):
            low = adapter.product(node.op, after, "a", inputs[0], node)  # first, as it is one long unit of work
            new[node] = g._adopt(node, tuple(inputs)) + adapter.product(node.op, after, "b", low, node)
        elif after:
            low = g.take_rows(adapter.weight(after, "a"), inputs[1])
            new[node] = g._adopt(node, tuple(inputs)) + adapter.product(Linear(), after, "b", low, node)
        else:
            new[node] = g._adopt(node, tuple(inputs))
    return Graph.pruned(g._nodes, {name: new[node] for name, node in graph.outputs.items()})


def _use(node: Node, position: int) -> Use | None:
    match node.op, position:
        case Linear(), 1:
            return "product"
        case TakeRows(), 0:
            return "rows"
        case Map(), _ if len(node.inputs[position].shape) == 1 and len(node.shape) == 2:
            return "values"
    return None


class _Adapter:
    def __init__(self, graph: Graph, tensors: Mapping[str, TensorType], count: int) -> None:
        self.g, self.new = Builder(), dict[Node, Node]()
        self.g._reserve_names(graph)
        self._tensors, self._count = tensors, count
        self._tokens = next(x.shape[0] for x in graph.nodes if isinstance(x.op, Input) and x.name == "tokens")
        takes = [x.inputs for x in graph.nodes if isinstance(x.op, TakeRows) and x.inputs[0].shape[0] == self._tokens]
        self._choices = {rows.shape[0]: rows for _, rows in takes}
        """What picks the tokens that a value has rows for, if it has fewer."""

    def weight(self, stem: str, part: str) -> Node:
        kind = self._tensors[f"{stem}.lora_{part}"]
        return self.g.weight(f"{stem}.lora_{part}", kind.shape, kind.dtype)

    def product(self, like: Linear, stem: str, factor: Literal["a", "b"], x: Node, user: Node) -> Node:
        if factor == "b":
            x = x * self._scales(stem, x.shape[0], len(x.shape), user)
        chosen = [self.new[user.inputs[-1]]] if like.routed else []
        op, name = replace(like, projections=(Projection(factor=factor),)), stem.removesuffix(".weight")
        return self.g.apply(op, x, self.weight(stem, factor), *chosen, name=f"{name}.lora_{factor}")

    def of_vector(self, stem: str, user: Node) -> Node:
        """Its change, for each row."""
        low = self.weight(stem, "a") * self._scales(stem, user.shape[0], 2, user)
        return self.g.linear(low, self.weight(stem, "b"))

    def _scales(self, stem: str, rows: Dim, axes: int, user: Node) -> Node:
        """For each row, and for each rank if there are several adapters."""
        g, scales = self.g, self.g.input(ADAPTER_SCALES, [self._tokens, self._count])
        if rows != self._tokens:
            if self._choices.get(rows) not in self.new:
                raise UnsupportedError(
                    f"An adapter changes {stem}, but the rows of {user.name} are no tokens, so they have no scale. "
                    "Merge the adapter with `seamline quantize --lora`."
                )
            scales = g.take_rows(scales, self.new[self._choices[rows]])
        if axes > 2:
            scales = g.reshape(scales, rows, *[1] * (axes - 2), self._count)
        return g.take_along(scales, self.weight(stem, "owners")) if self._count > 1 else scales
