"""A small graph for each family of kernels, with the tiles and instructions that real models get."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.codec import decode, encode
from ...graph import Builder, Node, Rotary, Symbol
from ...graph.dtypes import F16, F32, I32, Q4_K, Q6_K, DType
from ...graph.expressions import operand
from ...graph.fused_ops import Attention
from ...graph.matmuls import Linear, Projection
from ...graph.ops import PAGE_CELLS
from ...graph.state_ops import FROM_ZERO, NO_SLOT
from ...graph.within_ops import AttentionWithin
from .lowering.tuning import Question

COLUMNS = Symbol("S", 3 * PAGE_CELLS)
_HEAD = 128


class Sample:
    """Its graph has no views, and needs no pass."""

    def __init__(self) -> None:
        self.g, self.values = Builder(), dict[Node, NDArray[Any]]()
        self._random = np.random.default_rng(0)

    def floats(self, *shape: int, low: float = -1, high: float = 1) -> Node:
        return self.given(self._random.uniform(low, high, shape).astype(np.float32))

    def given(self, values: NDArray[Any]) -> Node:
        dtype = F32 if values.dtype == np.float32 else I32
        self.values[node := self.g.input(f"x{len(self.values)}", values.shape, dtype)] = values
        return node

    def weight(self, dtype: DType, *shape: int) -> Node:
        node = self.g.weight(f"w{len(self.values)}", shape, dtype)
        if not dtype.quantized:
            self.values[node] = encode(self._random.uniform(-1, 1, shape).astype(np.float32), dtype)
            return node
        blocks = self._random.integers(0, 256, (1024, dtype.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(decode(blocks, dtype)).max(-1)
        chosen = self._random.choice(blocks[(sizes > 0.5) & (sizes < 8)], node.type.nbytes // dtype.block_bytes)
        self.values[node] = chosen.reshape(*shape[:-1], -1)
        return node


def as_in_a_large_model(question: Question) -> Mapping[str, Any]:
    """Lowering narrows the tiles of a small matrix, and does not share out a short context. This undoes both."""
    shape, usual = question.shape, question.usual
    if question.kind == "matvec" and shape["int8"]:
        return {"rows": 16 if shape["types"] == Q4_K.name else 8}
    if question.kind == "matmul" and (usual["tokens"], usual["rows"]) == (128, 64) and not shape["gated"]:
        return {"rows": 128, "depth": 64}
    return {"alone": 0} if question.kind == "attention" else {}


def _matmuls(s: Sample) -> list[Node]:
    g, gate, products = s.g, Linear((Projection((False, False), operand(0) * operand(1)),)), []
    for tokens, rows, columns in ((1, 32, 4096), (8, 32, 1024), (128, 128, 256)):
        x, (first, second) = s.floats(tokens, columns), (s.weight(Q4_K, rows, columns) for _ in range(2))
        products += [g.linear(x, first), g.linear(x, s.weight(Q6_K, rows, columns)), g.apply(gate, x, first, second)]
    products += [g.linear(s.floats(128, 128), s.weight(dtype, 128, 128)) for dtype in (F16, F32)]
    chosen = s.given(np.arange(128).reshape(-1, 1) % 2)
    return [*products, g.expert_linear(s.floats(128, 256), s.weight(Q4_K, 2, 32, 256), chosen)]


def _attention(s: Sample) -> list[Node]:
    g, cells, scale = s.g, np.arange(COLUMNS.bound), _HEAD**-0.5
    keys, values = (
        g.write_rows(
            g.cache(each, each, (3, PAGE_CELLS, 1, _HEAD), F16), s.floats(len(cells), 1, _HEAD), s.given(cells)
        )
        for each in ("keys", "values")
    )
    results = []
    for positions in (cells[-1:], cells[-64:]):
        addressing = s.given(np.arange(3)[None]), s.given(0 * positions), s.given(positions)
        queries = s.floats(len(positions), 4, _HEAD, low=-8, high=8)
        results.append(g.apply(Attention(None, COLUMNS, scale), queries, keys, *addressing, values))
    text = [s.floats(len(cells), 1, 64, low=-2, high=2) for _ in "qkv"]
    return [*results, g.apply(AttentionWithin(COLUMNS, scale), *text, s.given(cells), s.given(0 * cells + len(cells)))]


def _recurrence(s: Sample) -> list[Node]:
    state = s.g.state("state", (1, 1, _HEAD, _HEAD))
    addressing = s.given(np.array([FROM_ZERO] + [NO_SLOT] * 39)), s.given(np.full(40, NO_SLOT))
    q, k, v = (s.floats(40, 1, _HEAD, low=-0.1, high=0.1) for _ in "qkv")
    log_decay, beta = s.floats(40, 1, low=-0.1, high=0), s.floats(40, 1, low=0)
    return [s.g.recur(state, addressing, q, k, v, log_decay=log_decay, beta=beta, delta=True)]


def _rows(s: Sample) -> list[Node]:
    """Each but the last follows the launch before it."""
    g = s.g
    normed = g.rms_norm(g.tanh(s.floats(1, 256)), s.floats(256), 1e-5)
    return [g.top_k(normed, 4)[1], g.rope(s.floats(2, 2, _HEAD), s.given(np.array([1, 700])), Rotary(_HEAD))]


SAMPLES: dict[str, Callable[[Sample], list[Node]]] = {
    "rows": _rows,
    "matmul": _matmuls,
    "attention": _attention,
    "recurrence": _recurrence,
}
"""By the families of `lowering.FAMILIES`. All other ops are "rows"."""
