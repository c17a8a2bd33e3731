"""A model's tensors by their GGUF names. Looking one up adds its node to the graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import groupby

from ...errors import GraphError
from ...graph.builder import Builder
from ...graph.node import Graph, Node
from ...graph.ops import Weight
from ...graph.types import TensorType
from .mismatch import mismatch
from .params import Params

_WITHOUT_SUFFIX = ("ssm_a", "ssm_d", "scale")


def tensor_name(stem: str, suffix: str = "weight") -> str:
    """As GGUF has it."""
    return stem if suffix == "weight" and stem.rpartition(".")[2] in _WITHOUT_SUFFIX else f"{stem}.{suffix}"


@dataclass(frozen=True)
class Weights:
    """`w["attn_q"]` is the tensor `attn_q.weight`; within a block, `blk.N.attn_q.weight`.

    A bias that must be there is `w["ssm_dt.bias"]`. A matrix's `.scale` is applied without being asked for, unless
    the architecture reads it, as `w["ffn_gate_inp.scale"]`.
    """

    _builder: Builder
    params: Params
    _tensors: Mapping[str, TensorType]
    _index: int | None = None
    _ignored: set[str] = field(default_factory=set)
    _passes: Counter[int] = field(default_factory=Counter)

    def __getitem__(self, name: str) -> Node:
        node = self.get(name)
        if node is None:
            raise mismatch(
                f"{self.params.source} lacks the tensor {self._key(name)}, which its architecture needs.",
                self._remedy_for_absent(name),
            )
        return node

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._tensors

    def get(self, name: str) -> Node | None:
        return self._node(self._key(name))

    def bias(self, name: str) -> Node | None:
        return self._node(self._key(name, "bias"))

    def shaped(self, name: str, *shape: int) -> Node:
        """The weight, which the hyper-parameters say has this shape."""
        node = self[name]
        if node.shape != shape and (1, *node.shape) == shape:  # llama-quantize drops a first axis of 1
            return self._builder.reshape(node, *shape)
        if node.shape != shape:
            raise mismatch(
                f"In {self.params.source}, the tensor {node.name} has the shape {list(node.shape)}, but the "
                f"hyper-parameters ask for {list(shape)}.",
                "Check the width of the value that it is applied to, and the sizes that `p` gives. "
                "If a checkpoint stores it in another layout, name it with a Source.",
            )
        return node

    def ignore(self, name: str) -> None:
        """Leave a tensor unused on purpose, so that the plan does not warn of it."""
        self._ignored.add(self._key(name))

    def unused_by(self, graph: Graph) -> tuple[str, ...]:
        used = {node.name for node in graph.nodes if isinstance(node.op, Weight)} | self._ignored
        return tuple(name for name in self._tensors if name not in used)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator["Weights"]:
        """Each repeating layer's weights. Nodes that are added meanwhile belong to that layer.

        A loop goes through some layers again. Its passes share the layer's weights and device, but no cache or state.
        """
        layers = self.params.layers
        if not 0 <= start <= (stop := layers if stop is None else stop) <= layers:
            raise GraphError(f"there are no blocks from {start} up to {stop}: the model has {layers}")
        for index in range(start, stop):
            self._builder.layer = index
            self._passes[index] += 1
            yield replace(self, _index=index)
        self._builder.layer = None

    def _loop_notes(self) -> Iterator[str]:
        for passes, run in groupby(range(self.params.layers), self._passes.__getitem__):
            first, *others = run
            if passes > 1:
                which = f"layers {first} to {others[-1]} run" if others else f"layer {first} runs"
                yield f"{which} {passes} times: the weights are stored once, and each pass has its own cache"

    def block_after_last(self) -> "Weights":
        return replace(self, _index=self.params.layers)

    @property
    def index(self) -> int:
        """Of this block."""
        if self._index is None:
            raise ValueError("only a block has an index")
        return self._index

    @property
    def model(self) -> "Weights":
        """The tensors outside the blocks."""
        return replace(self, _index=None)

    def _remedy_for_absent(self, name: str) -> str:
        """A name that GGUF does not define is more likely a slip in the architecture than a fault of the file."""
        from gguf import TENSOR_NAMES

        defined = {each.removeprefix("blk.{bid}.") for each in TENSOR_NAMES.values()}
        close = [] if name in defined else get_close_matches(self._key(name), self._tensors, n=1, cutoff=0.85)
        if close:
            return f"Is {close[0]} meant?"
        return "Correct its name, or use w.get if it may be absent. A checkpoint needs it in the Checkpoint's `names`."

    def _key(self, name: str, suffix: str = "weight") -> str:
        stem = name if self._index is None else f"blk.{self._index}.{name}"
        spelled = f"{stem}.{suffix}"
        if spelled in self._tensors:
            return spelled
        return stem if name.endswith(".bias") else tensor_name(stem, suffix)

    def _node(self, key: str) -> Node | None:
        kind = self._tensors.get(key)
        return None if kind is None else self._builder.weight(key, kind.shape, kind.dtype)
