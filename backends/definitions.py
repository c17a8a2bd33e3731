"""What each op computes, in plain NumPy. Every other implementation is tested against this one."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import GraphError
from ..formats.codec import decode, encode, row_chunks
from ..graph import fused_ops, ops
from ..graph.blame import blame
from ..graph.dtypes import I32, DType
from ..graph.expressions import Expression
from ..graph.formulas import SOFTMAX, SOFTMAX_WITH_SINK
from ..graph.matmuls import Linear, Matmul
from ..graph.node import Op
from ..graph.record import record
from ..graph.types import Sizes
from ..graph.within_ops import AttentionWithin, MaskWithin, ScoresWithin, ValuesWithin, Within

Array = NDArray[Any]


@record
class Stored:
    """A weight or cache in its own type. The last axis holds one row's bytes."""

    data: NDArray[np.uint8]
    dtype: DType

    def __getitem__(self, index: Any) -> Array:
        rows: NDArray[np.uint8] = self.data[index]
        if self.dtype == I32:
            return rows.view(np.int32)
        return decode(rows, self.dtype)


Operand = Array | Stored
Rounding = Callable[[Array], Array]


_DEFINED_HERE = (
    *(ops.Map, ops.Copy, ops.Rope, ops.Mask, ops.TopK, ops.TakeRows, ops.WriteRows, ops.Scores, ops.Values),
    *(Linear, Matmul, fused_ops.Attention, fused_ops.RotateAndWrite, Within),
)


def is_defined(op: Op) -> bool:
    """Any other op brings its own `evaluate`."""
    return isinstance(op, _DEFINED_HERE) or type(op).evaluate is not Op.evaluate


def evaluate(op: Op, operands: Sequence[Operand], sizes: Sizes, inner: Rounding = np.asarray) -> list[Array]:
    """The op's results. A written cache changes in place, and is left out. `inner` rounds values inside fused ops."""

    def part(op: Op, *operands: Operand) -> Array:
        return inner(evaluate(op, operands, sizes)[0])

    def filled(slot: Expression | None, operands: Sequence[Operand]) -> Array:
        return part(ops.Map(slot), *operands) if slot else operands[0][:]

    match op, operands:
        case ops.Map(expression), _:
            return [expression.evaluate([operand[:] for operand in operands])]
        case Linear(), _:
            xs, projections, chosen = op.unpack(operands)
            x, results = filled(op.prologue, xs), []
            for projection, (matrices, affine, others) in zip(op.projections, projections, strict=True):
                products = [inner(_product(x, matrix, chosen)) for matrix in matrices]
                rows = [each[:] if chosen is None else each[chosen[:]] for each in affine]
                results.append(filled(projection.from_products, [*products, *rows, *others]))
            return results
        case fused_ops.Attention(), [queries, keys, table, sequences, positions, values, *others]:
            at, others = (table, sequences, positions, *others[: op.ahead]), others[op.ahead :]
            scores = part(ops.Scores(op.window, op.columns, ahead=op.ahead), queries, keys, *at)
            scores = filled(op.modifier, [inner(scores * np.float32(op.scale)), *others[op.sinks :]])
            masked = part(ops.Mask(op.window), scores, *at[2:])
            weights = filled(SOFTMAX_WITH_SINK if op.sinks else SOFTMAX, [masked, *others[: op.sinks]])
            return [part(ops.Values(op.window, op.latent, ahead=op.ahead), weights, values, *at)]
        case AttentionWithin(), [queries, keys, values, *places]:
            return [_attention_within(op, queries[:], keys[:], values[:], places[1][:], inner)]
        case ScoresWithin(columns), [queries, keys, _, lengths]:
            return [_scores(queries[:], _rows_of_texts(keys[:], lengths[:]), sizes[columns.name])]
        case ValuesWithin(), [weights, values, _, lengths]:
            return [_values(weights[:], _rows_of_texts(values[:], lengths[:]), values[:].shape[-1])]
        case fused_ops.RotateAndWrite(rotary), _:
            keys, values, slots, v, ks, qs, rope = op.unpack(operands)
            k = filled(op.k_prologue, ks)
            evaluate(ops.WriteRows(), [keys, part(ops.Rope(rotary), k, *rope) if rotary else k, slots], sizes)
            evaluate(ops.WriteRows(), [values, v, slots], sizes)
            return [part(ops.Rope(rotary), filled(op.q_prologue, qs), *rope)] if rotary else []
        case ops.WriteRows(), [Stored() as cache, rows, slots]:
            cache.data[np.divmod(slots[:], ops.PAGE_CELLS)] = encode(rows[:], cache.dtype)
            return []
        case ops.TakeRows(), [table, rows]:
            return [table[rows[:]]]
        case ops.Scores(window, columns), [queries, keys, *addressing]:
            return [_scores(queries[:], _visible_rows(keys, window, addressing), sizes[columns.name])]
        case ops.Values(window, latent), [weights, Stored() as values, *addressing]:
            return [_values(weights[:], _visible_rows(values, window, addressing), latent or values[0, 0].shape[-1])]
    dense = _evaluate_dense(op, *(operand[:] for operand in operands))
    return list(dense) if isinstance(dense, tuple) else [dense]


def _evaluate_dense(op: Op, x: Array, *rest: Array) -> Array | tuple[Array, ...]:
    match op:
        case ops.Copy():
            return x
        case Matmul():
            return np.asarray(x @ rest[0])
        case ops.Rope():
            return _rope(op, x, *rest)
        case ops.Mask():
            return _masked(op, x, *rest)
        case ops.TopK(count):
            return np.lexsort((-x, ~np.isnan(x)))[..., :count].astype(np.int32)
    try:
        return op.evaluate(x, *rest)
    except Exception as error:
        shapes = ", ".join(str(list(operand.shape)) for operand in (x, *rest))
        raise GraphError(f"{op.name} of {shapes}: {blame(error, type(op).__module__)}") from error


def _product(x: Array, matrix: Operand, chosen: Operand | None) -> Array:
    if chosen is not None:
        return _expert_linear(x, matrix, chosen[:])
    if (matrix.data if isinstance(matrix, Stored) else matrix).ndim == 2:
        return _linear(x, matrix)
    return _expert_linear(x, matrix, np.broadcast_to(np.arange(x.shape[1]), x.shape[:2]))


def _linear(x: Array, weight: Operand) -> Array:
    rows = len(weight.data if isinstance(weight, Stored) else weight)
    return np.concatenate([x @ weight[chunk].T for chunk in row_chunks(rows, x.shape[-1])], axis=-1)


def _expert_linear(x: Array, experts: Operand, chosen: Array) -> Array:
    if x.ndim == 2:
        x = np.broadcast_to(x[:, None], (*chosen.shape, x.shape[-1]))
    rows = (experts.data if isinstance(experts, Stored) else experts).shape[1]
    result = np.empty((*chosen.shape, rows), np.float32)
    for expert in np.unique(chosen):
        result[chosen == expert] = x[chosen == expert] @ experts[expert].T
    return result


def _rope(op: ops.Rope, x: Array, positions: Array, divisors: Array | None = None) -> Array:
    rotary = op.rotary
    frequencies = rotary.frequencies() if divisors is None else rotary.frequencies() / divisors
    # The angle is rounded to f32, as it was when the models were trained.
    by_pair = positions[:, rotary.axes] if rotary.axes else positions[:, None]
    angles = (by_pair.astype(np.float32)[:, None] * frequencies).astype(np.float64)
    cos, sin = np.cos(angles) * rotary.magnitude, np.sin(angles) * rotary.magnitude
    half = rotary.dims // 2
    first, second = (..., slice(half)), (..., slice(half, 2 * half))
    if rotary.adjacent:
        first, second = (..., slice(0, 2 * half, 2)), (..., slice(1, 2 * half, 2))
    result = x.copy()
    result[first] = x[first] * cos - x[second] * sin
    result[second] = x[first] * sin + x[second] * cos
    return result


def _visible_rows(cache: Operand, window: int | None, addressing: Sequence[Operand]) -> Iterator[tuple[int, Array]]:
    """Each token's index, with the [heads, columns, head size] that it sees."""
    table, sequences, positions, *ahead = (operand[:] for operand in addressing)
    stops = sum(ahead, positions + 1)
    firsts = np.zeros_like(positions) if window is None else np.maximum(positions + 1 - window, 0)
    for sequence in np.unique(sequences):
        tokens = np.flatnonzero(sequences == sequence)
        start = firsts[tokens].min()
        page, cell = np.divmod(np.arange(start, stops[tokens].max()), ops.PAGE_CELLS)
        rows = np.ascontiguousarray(cache[table[sequence, page], cell].transpose(1, 0, 2))
        for token in tokens:
            yield int(token), rows[:, firsts[token] - start : stops[token] - start]


def _texts(lengths: Array) -> Iterator[slice]:
    start = 0
    while start < len(lengths):
        stop = min(start + max(int(lengths[start]), 1), len(lengths))
        yield slice(start, stop)
        start = stop


def _rows_of_texts(held: Array, lengths: Array) -> Iterator[tuple[int, Array]]:
    """As `_visible_rows`."""
    for text in _texts(lengths):
        rows = np.ascontiguousarray(held[text].transpose(1, 0, 2))
        yield from ((token, rows) for token in range(text.start, text.stop))


def _masked(op: ops.Mask, scores: Array, *places: Array) -> Array:
    (start, stop), column = (each[:, None, None] for each in op.span(*places)), np.arange(scores.shape[-1])
    return np.where((start <= column) & (column < stop), scores, np.float32("-inf"))


def _attention_within(op: AttentionWithin, q: Array, k: Array, v: Array, lengths: Array, inner: Rounding) -> Array:
    """One head of one text at a time, as all the scores of an image would take gigabytes."""
    result, group = np.empty((*q.shape[:2], v.shape[2]), np.float32), q.shape[1] // k.shape[1]
    for text, head in product(_texts(lengths), range(q.shape[1])):
        scores = inner(inner(q[text, head] @ k[text, head // group].T) * np.float32(op.scale))[:, None]
        scores = inner(op.modifier.evaluate([scores])) if op.modifier else scores
        masked = _masked(MaskWithin(op.window, op.causal), scores, np.arange(len(scores)), lengths[text])
        result[text, head] = inner(SOFTMAX.evaluate([masked]))[:, 0] @ v[text, head // group]
    return result


def _scores(queries: Array, visible: Iterator[tuple[int, Array]], columns: int) -> Array:
    tokens, heads, size = queries.shape
    scores = np.zeros((tokens, heads, columns), np.float32)
    for token, keys in visible:
        grouped = queries[token].reshape(len(keys), -1, size)
        scores[token, :, : keys.shape[1]] = (grouped @ keys.transpose(0, 2, 1)).reshape(heads, -1)
    return scores


def _values(weights: Array, visible: Iterator[tuple[int, Array]], size: int) -> Array:
    result = np.empty((*weights.shape[:2], size), np.float32)
    for token, values in visible:
        cache_heads, seen, _ = values.shape
        result[token] = (weights[token, :, :seen].reshape(cache_heads, -1, seen) @ values[..., :size]).reshape(-1, size)
    return result
