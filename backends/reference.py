"""The NumPy back end: slow, and the standard that the others are held to."""

from collections.abc import Sequence

import numpy as np

from ..errors import GraphError
from ..graph.alias import storage_of, weight_of
from ..graph.node import Node
from ..graph.ops import Cache
from ..graph.types import Sizes
from .definitions import Array, Operand, Stored, evaluate, is_defined
from .host_memory import HostMemoryBackend
from .interface import FINISHED, SUPPORTED, Bindings, Event, Executable, Support, Tensor


class ReferenceBackend(HostMemoryBackend):
    is_host = True

    def _supports_op(self, node: Node) -> Support:
        if not is_defined(node.op):
            return Support(f"{type(node.op).__name__} has no NumPy definition: give it a method evaluate(*arrays)")
        return SUPPORTED

    def compile(self, nodes: Sequence[Node], bindings: Bindings) -> Executable:
        def run(sizes: Sizes) -> Event:
            # Overflow shows in the results, which the scheduler's callers check.
            with np.errstate(all="ignore"):
                for node in nodes:
                    self.may_abandon()
                    self._run_node(node, bindings, sizes)
            return FINISHED

        return run

    def _run_node(self, node: Node, bindings: Bindings, sizes: Sizes) -> None:
        targets = [tensor.array(sizes) for tensor in bindings.results[node][node.op.caches_written :]]
        if targets and not any(target.size for target in targets):
            return
        operands = [_operand(source, bindings.results[source][0], sizes) for source in node.inputs]
        for target, result in zip(targets, self._evaluate(node, operands, sizes), strict=True):
            if np.shape(result) != target.shape:
                raise GraphError(f"{node.name}: its type rule says {target.shape}, but it gave {np.shape(result)}")
            target[...] = result

    def _evaluate(self, node: Node, operands: Sequence[Operand], sizes: Sizes) -> list[Array]:
        return evaluate(node.op, operands, sizes)


def _operand(node: Node, tensor: Tensor, sizes: Sizes) -> Operand:
    lasting = storage_of(node).node.op
    if weight_of(node) or (isinstance(lasting, Cache) and lasting.holds != "state"):
        return Stored(tensor.stored(), tensor.type.dtype)
    return tensor.array(sizes)
