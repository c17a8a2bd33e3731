"""A graph as text: one typed line per node."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from .expressions import Expression
from .node import Graph, Node
from .ops import Leaf, Map
from .types import Symbol

_WIDEST_ALIGNED = 72


def format_graph(graph: Graph, layer: int | None = None) -> str:
    if layer is not None:
        return format_nodes([node for node in graph.nodes if node.layer == layer])
    return f"{format_nodes(graph.nodes)}\nreturn {' '.join(f'%{node.name}' for node in graph.outputs.values())}"


def format_nodes(nodes: Sequence[Node]) -> str:
    rows = [_columns(node) for node in nodes]
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_ALIGNED), default=0)
        for column in zip(*rows, strict=True)
    ]
    return "\n".join(" ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _columns(node: Node) -> tuple[str, ...]:
    words = [node.op.name]
    if node.inputs:
        words.append(", ".join(f"%{operand.name}" for operand in node.inputs))
    if isinstance(node.op, Map):
        words.append(repr(node.op.expression))
    elif not isinstance(node.op, Leaf):
        words += _attributes(node.op)
    if node.precision and node.precision.wide:
        words.append("{f32}")
    if node.precision and node.precision.activation_bits > 8:
        words.append(f"{{a{node.precision.activation_bits}}}")
    if node.precision and node.precision.rounds_weights and node.op.weight_matrices(node.inputs):
        words.append("{w16}")
    where = (f" {node.placement.device}", f" {node.placement.reason}") if node.placement else ("", "")
    return f"%{node.name}", f": {', '.join(map(repr, node.types))}", f"= {' '.join(words)}", *where


def _attributes(holder: Any) -> list[str]:
    """Those that are set, and differ from their defaults."""
    values = ((field, getattr(holder, field.name)) for field in fields(holder) if field.name != "type")
    return [f"{field.name}={_attribute(value)}" for field, value in values if not _is_usual(value, field.default)]


def _is_usual(value: object, default: object) -> bool:
    return value is None or (type(value) is type(default) and value == default)


def _attribute(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, tuple):
        return f"({','.join(map(_attribute, value))})"
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, (Symbol, Expression)):
        return f"({','.join(_attributes(value))})"
    return str(value)
