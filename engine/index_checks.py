"""Checks the indices that a hand-built graph is given. Native kernels trust them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import GraphError, OptionError
from ..graph import ops
from ..graph.indices import index_limits
from ..graph.node import Graph, Node
from ..graph.types import Symbol, TensorType, upper_bound
from ..graph.within_ops import ScoresWithin


class IndexChecks:
    def __init__(self, graph: Graph) -> None:
        self._uses = [node for node in graph.nodes if index_limits(node.op, node.inputs, {})]
        self._texts = {(x.inputs[2:], x.shape[2]): x for x in graph.nodes if isinstance(x.op, ScoresWithin)}
        """One for all the layers that share their places and columns."""

    def check(self, arrays: Mapping[str, NDArray[Any]], sizes: dict[str, int]) -> None:
        """Also sets each symbol of attention's columns to what the positions need."""
        given = set(sizes)
        for node in self._uses:
            for operand, limit in index_limits(node.op, node.inputs, sizes).items():
                indices = node.inputs[operand]
                values = _values(indices, arrays, sizes, limit, node)
                if values is not None and values.size and not 0 <= values.min() <= values.max() < limit:
                    held = f"{values.min()} to {values.max()}"
                    raise OptionError(f"{indices.name} holds {held}, but {node.name} takes 0 to {limit - 1}.")
            if isinstance(node.op, (ops.Scores, ops.Values)):
                columns = node.shape[2] if isinstance(node.op, ops.Scores) else node.inputs[0].shape[2]
                positions = _values(node.inputs[4], arrays, sizes, 0, node)
                seen = np.array(upper_bound(columns)) if positions is None else positions + 1
                seen = np.minimum(seen, node.op.window or seen)
                if node.op.ahead:
                    seen = seen + _ahead(node, arrays, sizes)
                _fit_columns(node, columns, int(seen.max(initial=1)), sizes, given)
        for node in self._texts.values():
            _fit_columns(node, node.shape[2], _longest_text(node, arrays, sizes), sizes, given)


def _given(node: Node, operand: int, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[str, int]) -> NDArray[Any]:
    values = _values(node.inputs[operand], arrays, sizes, 0, node)
    if values is None:
        raise GraphError(f"{node.name} cannot take {node.inputs[operand].name}, which is computed: make it an input")
    return values.astype(np.int64)


def _ahead(node: Node, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[str, int]) -> NDArray[Any]:
    positions, ahead = (_given(node, operand, arrays, sizes) for operand in (4, 5))
    cells = node.inputs[2].type.resolve(sizes)[1] * ops.PAGE_CELLS
    if (ahead < 0).any() or (positions + ahead >= cells).any():
        raise OptionError(f"{node.inputs[5].name} must be 0 or more, and stay within the page table's {cells} cells.")
    return ahead


def _longest_text(node: Node, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[str, int]) -> int:
    positions, lengths = (_given(node, operand, arrays, sizes) for operand in (2, 3))
    starts = np.flatnonzero(np.append(True, positions[1:] == 0)[: len(positions)])
    counts = np.diff(starts, append=len(positions))
    expected = np.arange(len(positions)) - np.repeat(starts, counts), np.repeat(counts, counts)
    if (wrong := np.flatnonzero((positions != expected[0]) | (lengths != expected[1]))).size:
        token = wrong[0]
        raise OptionError(
            f"{node.name} takes whole texts, end to end. Token {token} has position {positions[token]} of "
            f"{lengths[token]}, but is at {expected[0][token]} of {expected[1][token]}."
        )
    return int(counts.max(initial=1))


def _fit_columns(node: Node, columns: int | Symbol, needed: int, sizes: dict[str, int], given: set[str]) -> None:
    available = sizes[columns.name] if isinstance(columns, Symbol) and columns.name in given else upper_bound(columns)
    if needed > available:
        raise OptionError(f"A token of {node.name} sees {needed} positions, but there are only {available} columns.")
    if isinstance(columns, Symbol):
        sizes[columns.name] = max(needed, sizes.get(columns.name, 0))


def _values(
    node: Node, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[str, int], limit: int, user: Node
) -> NDArray[Any] | None:
    """None for indices that the graph computes itself."""
    match node.op:
        case ops.Leaf(key):
            return arrays[key]
        case ops.TopK():
            if node.inputs[0].type.bounds[-1] > limit > 0:
                raise GraphError(f"{node.name} chooses among more than the {limit} that {user.name} has")
        case ops.TakeRows():  # its rows were checked before
            table, rows = (_values(x, arrays, sizes, limit * (x is node.inputs[0]), user) for x in node.inputs)
            if table is not None and rows is None:
                raise GraphError(f"{user.name} takes indices that {node.name} looks up by computed rows: give them")
            return None if table is None else table[rows]
        case ops.Copy() | ops.Reshape() | ops.Permute() | ops.Slice():
            source = _values(node.inputs[0], arrays, sizes, limit, user)
            return None if source is None else _viewed(source, node.op, node.type, sizes)
    return None


def _viewed(values: NDArray[Any], op: object, kind: TensorType, sizes: Mapping[str, int]) -> NDArray[Any]:
    match op:
        case ops.Permute(axes):
            return values.transpose(axes)
        case ops.Slice(axis, start, stop):
            return np.take(values, range(start, stop), axis)
    return values.reshape(kind.resolve(sizes))
