"""Drops the rows whose logits nobody wants, as early as the mathematics allows."""

from ..graph import ops
from ..graph.alias import alias_of
from ..graph.node import Graph, Node, result_types
from ..graph.types import Dim
from .target import Compilation


def drop_rows(graph: Graph, compilation: Compilation) -> Graph:
    """Moves a `take_rows` up through ops that treat each row alone.

    In a decoder that is to just after the last attention or, if layers share caches, just after the last cache write.
    """
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.TakeRows) and isinstance(node.inputs[1].op, ops.Input) and node.inputs[0].inputs:
            narrowed = _wanted_only_by(node, graph)
            return _take_first(node, narrowed, graph) if narrowed else graph
    return graph


def _wanted_only_by(take: Node, graph: Graph) -> set[Node]:
    rows, outputs = take.inputs[0].shape[0], set(graph.outputs.values())
    if isinstance(rows, int) or take.type.bounds[0] >= rows.bound:  # as in decode, where every row is wanted
        return set()
    kept_whole = outputs | {node for node in graph.nodes if _stays_with_its_write(node, graph, outputs)}
    while True:
        narrowed = {take}
        for node in reversed(graph.nodes):
            if node not in kept_whole and narrowed.issuperset(graph.users[node]) and _treats_rows_alone(node, rows):
                narrowed.add(node)
        narrowed.remove(take)
        blocked = {node for node in narrowed for x in node.inputs if x not in narrowed and not _can_enter(x, rows)}
        if not blocked:
            return narrowed
        kept_whole |= blocked


def _stays_with_its_write(node: Node, graph: Graph, outputs: set[Node]) -> bool:
    """A cache's only attention, whose queries are made and rotated together with the keys.

    Also a read of a version that is replaced later, as what is narrowed may run again after the step.
    """
    if not isinstance(node.op, ops.CacheRead):
        return False
    cache = node.inputs[1]
    return cache not in outputs or sum(type(user.op) is type(node.op) for user in graph.users[cache]) == 1


def _can_enter(node: Node, rows: Dim) -> bool:
    """Only matrices of floats and vectors of integers can have rows taken from them."""
    if not _has_rows(node, rows):
        return len(node.types) == 1  # a result that is picked has the rows of its source
    alias = alias_of(node)
    suits = node.types in ((ops.f32(rows, node.shape[-1]),), (ops.i32(rows),))
    return suits and alias is not None and alias.strides[-1] == 1


def _has_rows(node: Node, rows: Dim) -> bool:
    return node.shape[0] == rows


def _treats_rows_alone(node: Node, rows: Dim) -> bool:
    # Integers address rows, as positions do, unless the op reads them as values.
    shapes = [node.shape, *(x.shape for x in node.inputs if x.type != ops.i32(rows) or node.op.reads_values)]
    # A first axis of `rows` must mean rows: not a vector along the last axis, nor one that is summed over.
    return node.op.row_by_row and _has_rows(node, rows) and all(rows not in s[1:] and s != (rows,) for s in shapes)


def _take_first(take: Node, narrowed: set[Node], graph: Graph) -> Graph:
    table, wanted = take.inputs
    nodes, new = [wanted], {wanted: wanted}
    taken: dict[Node, Node] = {}
    for node in graph.nodes:
        if node is take:
            new[node] = new[table]
        elif node in narrowed:
            for x in node.inputs:
                if x not in narrowed and x not in taken and _has_rows(x, table.shape[0]):
                    operands = (new[x], wanted)
                    taken[x] = Node(take.op, operands, result_types(take.op, operands), f"{x.name}.rows", node.layer)
                    nodes.append(taken[x])
            inputs = tuple(taken.get(x) or new[x] for x in node.inputs)
            op = node.op.with_rows(wanted.shape[0]) if isinstance(node.op, ops.View) else node.op
            new[node] = Node(op, inputs, result_types(op, inputs), node.name, node.layer)
            nodes.append(new[node])
        elif node is not wanted:
            inputs = tuple([new[x] for x in node.inputs])
            new[node] = node if inputs == node.inputs else node.with_inputs(inputs)
            nodes.append(new[node])
    return Graph(tuple(nodes), {name: new[node] for name, node in graph.outputs.items()})
