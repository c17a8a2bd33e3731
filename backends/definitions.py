"""What each op computes, in plain NumPy. Every other implementation is tested against this one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import GraphError
from ..formats.codec import decode, encode, row_chunks
from ..graph import fused_ops, ops
from ..graph.blame import blame
from ..graph.dtypes import I32, DType
from ..graph.node import Op
from ..graph.types import Sizes

Array = NDArray[Any]


@dataclass(frozen=True)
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


def evaluate(op: Op, operands: Sequence[Operand], sizes: Sizes, inner: Rounding = np.asarray) -> list[Array]:
    """The op's results. A written cache changes in place, and is left out. `inner` rounds values inside fused ops."""

    def part(op: Op, *operands: Operand) -> Array:
        return inner(evaluate(op, operands, sizes)[0])

    match op, operands:
        case fused_ops.Attention(), [queries, keys, table, sequences, positions, values]:
            scores = part(ops.Scores(op.window, op.columns), queries, keys, table, sequences, positions)
            scores = part(ops.Scale(op.scale), scores)
            if op.soft_cap:
                scores = part(ops.SoftCap(op.soft_cap), scores)
            weights = part(ops.Softmax(), part(ops.Mask(op.window), scores, positions))
            return [part(ops.Values(op.window), weights, values, table, sequences, positions)]
        case fused_ops.Gate(kind), [gate, up]:
            return [part(ops.Mul(), part(ops.Activation(kind), gate), up)]
        case fused_ops.NormLinear(eps), [x, weight, *_]:
            normed = part(ops.RmsNorm(eps), x, weight)
            return [part(ops.Linear(), normed, *weights) for weights in op.maps(operands)]
        case fused_ops.NormGatedLinear(eps, kind), _:
            halves = evaluate(fused_ops.NormLinear(eps, (False, False)), operands, sizes, inner)
            return evaluate(fused_ops.Gate(kind), halves, sizes, inner)
        case fused_ops.LinearAdd(scale), [residual, *linear]:
            return [part(ops.Add(), residual, part(ops.Scale(scale), part(ops.Linear(), *linear)))]
        case fused_ops.LinearActivation(kind), _:
            return [part(ops.Activation(kind), part(ops.Linear(), *operands))]
        case fused_ops.NormAdd(eps), [residual, *norm]:
            return [part(ops.Add(), residual, part(ops.RmsNorm(eps), *norm))]
        case fused_ops.RotateAndWrite(rotary, eps), [keys, values, slots, k, v, *_]:
            given, heads = op.named(operands), {"k": k}
            for name in "qk" if rotary else "":
                x = given[name] if eps is None else part(ops.RmsNorm(eps), given[name], given[f"{name}_norm"])
                divisors = [given["divisors"]] if "divisors" in given else []
                heads[name] = part(ops.Rope(rotary), x, given["positions"], *divisors) if rotary else x
            evaluate(ops.WriteRows(), [keys, heads["k"], slots], sizes)
            evaluate(ops.WriteRows(), [values, v, slots], sizes)
            return [heads["q"][:]] if rotary else []
        case ops.WriteRows(), [Stored() as cache, rows, slots]:
            cache.data[np.divmod(slots[:], ops.PAGE_CELLS)] = encode(rows[:], cache.dtype)
            return []
        case ops.TakeRows(), [table, rows]:
            return [table[rows[:]]]
        case ops.Linear(), [x, weight, *bias]:
            return [_linear(x[:], weight) + (bias[0][:] if bias else np.float32(0))]
        case ops.ExpertLinear(), [x, experts, chosen]:
            return [_expert_linear(x[:], experts, chosen[:])]
        case ops.Scores(window, columns), [queries, keys, *addressing]:
            return [_scores(queries[:], _visible_rows(keys, window, addressing), sizes[columns.name])]
        case ops.Values(window), [weights, Stored() as values, *addressing]:
            return [_values(weights[:], _visible_rows(values, window, addressing), values[0, 0].shape[-1])]
    results = _evaluate_dense(op, *(operand[:] for operand in operands))
    return list(results) if isinstance(results, tuple) else [results]


def _evaluate_dense(op: Op, x: Array, *rest: Array) -> Array | tuple[Array, ...]:
    match op:
        case ops.Copy():
            return x
        case ops.Add():
            return np.asarray(x + rest[0])
        case ops.Mul():
            return np.asarray(x * rest[0])
        case ops.Scale(factor):
            return x * np.float32(factor)
        case ops.Activation("silu"):
            return np.asarray(x / (1 + np.exp(-x)))
        case ops.Activation("gelu_tanh"):
            return np.asarray(0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))))
        case ops.Activation("relu"):
            return np.asarray(np.maximum(x, 0))
        case ops.SoftCap(cap):
            return np.asarray(cap * np.tanh(x / cap))
        case ops.Softmax():
            return _softmax(x)
        case ops.RmsNorm(eps):
            return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * rest[0])
        case ops.LayerNorm(eps):
            normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
            return np.asarray(normed * rest[0] + (rest[1] if len(rest) > 1 else 0))
        case ops.Rope():
            return _rope(op, x, *rest)
        case ops.Mask(window):
            seen = rest[0] + 1 if window is None else np.minimum(rest[0] + 1, window)
            return np.where(np.arange(x.shape[-1]) < seen[:, None, None], x, np.float32("-inf"))
        case ops.Route(used, renormalise):
            chosen = np.argsort(-x, axis=-1, kind="stable")[:, :used]
            weights = np.take_along_axis(_softmax(x), chosen, -1)
            return chosen.astype(np.int32), weights / weights.sum(-1, keepdims=True) if renormalise else weights
        case ops.CombineExperts():
            return np.asarray((x * rest[0][:, :, None]).sum(1))
    try:
        results: Array | tuple[Array, ...] = op.evaluate(x, *rest)
    except Exception as error:
        shapes = ", ".join(str(list(operand.shape)) for operand in (x, *rest))
        raise GraphError(f"{op.name} of {shapes}: {blame(error, type(op).__module__)}") from error
    return results


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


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
    angles = (positions.astype(np.float32)[:, None, None] * frequencies).astype(np.float64)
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
    table, sequences, positions = (operand[:] for operand in addressing)
    firsts = np.zeros_like(positions) if window is None else np.maximum(positions + 1 - window, 0)
    for sequence in np.unique(sequences):
        tokens = np.flatnonzero(sequences == sequence)
        start = firsts[tokens].min()
        page, cell = np.divmod(np.arange(start, positions[tokens].max() + 1), ops.PAGE_CELLS)
        rows = np.ascontiguousarray(cache[table[sequence, page], cell].transpose(1, 0, 2))
        for token in tokens:
            yield int(token), rows[:, firsts[token] - start : positions[token] + 1 - start]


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
        result[token] = (weights[token, :, :seen].reshape(cache_heads, -1, seen) @ values).reshape(-1, size)
    return result
