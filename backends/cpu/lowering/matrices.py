"""Ops that read a matrix of weights."""

from collections.abc import Sequence
from typing import cast

from ....graph import fused_ops
from ....graph.dtypes import F32
from ....graph.types import TensorType
from ...interface import aligned
from ..kernels import activations, experts, matmul, norms
from ..kernels import take_rows as take_rows_kernels
from ..kernels.activations import TILE_TOKENS
from ..kernels.matmul import TILE_SUMS, Epilogue, Stored
from ..kernels.tiles import MOST_BANDS
from ..layout import Layout, has_layout
from ..tasks import Count, Stage, Task
from .call import Call, Context, DeclinedError, Operand

_NO_MATRIX = (0, 0)
_UNITS_PER_THREAD = 2
_FEWEST_UNIT_TOKENS = 8


def linear(call: Call, context: Context) -> list[Stage]:
    x, weight, *bias = call.operands
    products = _Products(call, context, x)
    return products.stages(products.task([weight], call.results[0], bias))


def linear_add(call: Call, context: Context) -> list[Stage]:
    residual, x, weight, *bias = call.operands
    products, scale = _Products(call, context, x), cast(fused_ops.LinearAdd, call.op).scale
    return products.stages(products.task([weight], call.results[0], bias, residual=(residual, scale)))


def norm_linear(call: Call, context: Context) -> list[Stage]:
    op = cast(fused_ops.NormLinear, call.op)
    products = _Products(call, context, call.operands[0], norm=(call.operands[1], op.eps))
    maps = zip(op.maps(call.operands), call.results, strict=True)
    return products.stages(*(products.task([weight], out, bias) for (weight, *bias), out in maps))


def norm_gated_linear(call: Call, context: Context) -> list[Stage]:
    op, (x, norm_weight, gate, up) = cast(fused_ops.NormGatedLinear, call.op), call.operands
    if gate.type.dtype.quantized != up.type.dtype.quantized:
        raise DeclinedError("one of the gate's weights is quantized and the other is not")
    products = _Products(call, context, x, norm=(norm_weight, op.eps))
    return products.stages(products.task([gate, up], call.results[0], gate=op))


def expert_linear(call: Call, context: Context) -> list[Stage]:
    (x, weight, chosen), (out,) = call.operands, call.results
    products, stored = _Products(call, context, x), _stored(weight, context)
    (expert_count, _, _), (tokens, used) = weight.type.bounds, chosen.type.bounds
    pairs, one_token, bits = Count(chosen.type.shape[0], chosen.width), tokens == 1, products.bits_for(weight)
    order = (0, 0) if one_token else (context.scratch(4 * (expert_count + 1)), context.scratch(4 * pairs.bound))
    routing = (chosen.dense(), expert_count, used if len(x.type.shape) == 2 else 1, *order)
    # A hand-built graph may choose one expert several times for a token, so a tile may hold every pair.
    row_tiles = _row_tiles(weight, context, 1 if one_token else pairs.bound, copies=min(pairs.bound, expert_count))
    arguments = {
        "x": products.activations(bits),
        "weights": _weights(weight, context, row_tiles),
        "routing": routing,
        "out": (out.matrix(), 0, _NO_MATRIX, 0.0),
    }
    units = [pairs if one_token else Count(expert_count), Count(row_tiles)]
    if not one_token:
        products.preparation.append(Task(experts.sort_pairs(), {"routing": routing, "pairs": pairs}, [], 0))
    kernel = (matmul.expert_matvec if one_token else matmul.expert_matmul)(stored=stored, bits=bits)
    return products.stages(Task(kernel, arguments, units, weight.type.nbytes // expert_count * pairs.bound))


def take_rows(call: Call, context: Context) -> list[Stage]:
    (table, rows), (out,) = call.operands, call.results
    arguments: dict[str, object] = {"width": table.width, "rows": rows.dense(), "out": out.matrix()}
    if table.form == "value":
        kernel, arguments["table"] = take_rows_kernels.take_rows(), table.matrix()
    else:
        kernel = take_rows_kernels.take_weight_rows(stored=_stored(table, context))
        arguments["weights"] = _weights(table, context, _stored(table, context).layout.bands(table.type.bounds[-2]))
    return [[Task(kernel, arguments, out.row_units(), call.cost)]]


def _stored(weight: Operand, context: Context) -> Stored:
    if weight.form not in ("bands", "file"):
        raise DeclinedError("it multiplies only by weights, not by computed matrices")
    if not has_layout(weight.type.dtype):
        raise DeclinedError(f"it has no kernel for {weight.type.dtype} weights")
    return Stored(Layout(weight.type.dtype, context.isa.lanes), weight.form == "file")


def _row_tiles(weight: Operand, context: Context, tokens: int, copies: int) -> int:
    """As many bands to a unit as fit, while every thread still gets several units. Each tile runs `copies` times."""
    stored = _stored(weight, context)
    bands = stored.layout.bands(weight.type.bounds[-2])
    # Repacked bands are read from the cache, where more streams gain nothing.
    streams = 1 if stored.in_file and tokens == 1 else MOST_BANDS
    most = min(TILE_SUMS // (stored.layout.band_rows * min(tokens, TILE_TOKENS)), streams)
    wanted = -(-_UNITS_PER_THREAD * context.threads // copies)
    return min(max(-(-bands // most), wanted), bands)


def _unit_tokens(tokens: int, row_tiles: int, context: Context) -> int:
    """A matrix with few rows, as a router is, has too few units unless they share its tiles of tokens."""
    count = TILE_TOKENS
    while count > _FEWEST_UNIT_TOKENS and row_tiles * -(-tokens // count) < context.threads:
        count //= 2
    return count


def _weights(weight: Operand, context: Context, row_tiles: int) -> tuple[int, ...]:
    stored, rows = _stored(weight, context), weight.type.bounds[-2]
    unit_rows = -(-stored.layout.bands(rows) // row_tiles) * stored.layout.band_rows
    per_thread = aligned(stored.layout.matrix_bytes(unit_rows, weight.width)) * stored.in_file
    return weight.address, rows, row_tiles, context.scratch(per_thread * context.threads), per_thread


class _Products:
    """Matmuls of one operand. It is normed and quantized once, in a stage before them."""

    def __init__(self, call: Call, context: Context, x: Operand, norm: tuple[Operand, float] | None = None) -> None:
        self.preparation: list[Task] = []
        self._call, self._context, self._x, self._norm = call, context, x, norm
        self._tokens = x.row_count()
        self._prepared: dict[int, tuple[object, ...]] = {}

    def stages(self, *tasks: Task) -> list[Stage]:
        return [self.preparation, tasks]

    def bits_for(self, weight: Operand) -> int:
        return self._call.activation_bits if weight.type.dtype.quantized else 32

    def task(
        self,
        weights: Sequence[Operand],
        out: Operand,
        bias: Sequence[Operand] = (),
        residual: tuple[Operand, float] | None = None,
        gate: fused_ops.NormGatedLinear | None = None,
    ) -> Task:
        stored = tuple(_stored(weight, self._context) for weight in weights)
        bits, tokens = self.bits_for(weights[0]), self._tokens.bound
        row_tiles = _row_tiles(weights[0], self._context, tokens, copies=-(-tokens // TILE_TOKENS))
        unit_tokens = _unit_tokens(tokens, row_tiles, self._context)
        matrices = [_weights(weight, self._context, row_tiles) for weight in weights]
        added = (residual[0].matrix(), residual[1]) if residual else (_NO_MATRIX, 0.0)
        arguments = {
            "x": self.activations(bits),
            "weights": matrices[0],
            "up": matrices[-1],
            "out": (out.matrix(), bias[0].dense() if bias else 0, *added),
            "unit_tokens": unit_tokens,
        }
        epilogue = Epilogue(gate.kind if gate else None, bool(bias), residual is not None)
        kernel = matmul.matmul(stored=stored, bits=bits, epilogue=epilogue)
        units = [Count(row_tiles), self._x.row_count(per=unit_tokens)]
        return Task(kernel, arguments, units, sum(weight.type.nbytes for weight in weights) * self._tokens.bound)

    def activations(self, bits: int) -> tuple[object, ...]:
        if bits not in self._prepared:
            address, stride = self._floats() if bits == 32 else self._quantized(bits)
            self._prepared[bits] = (address, stride, self._tokens, self._x.width)
        return self._prepared[bits]

    def _floats(self) -> tuple[int, int]:
        x = self._x
        if self._norm:
            plain = TensorType(F32, x.type.shape)
            x = Operand(plain, plain.strides, address=self._context.scratch(plain.nbytes))
            weight, eps = self._norm
            arguments = {
                "extent": x.extent(),
                "x": self._x.rows(),
                "weight": weight.dense(),
                "eps": eps,
                "out": x.rows(),
            }
            self.preparation.append(Task(norms.rms_norm(), arguments, x.row_units(), 4 * plain.nbytes))
        address, stride = x.matrix()
        return address, 4 * stride

    def _quantized(self, bits: int) -> tuple[int, int]:
        x, tokens = self._x, self._tokens
        address = self._context.scratch(activations.quantized_bytes(tokens.bound, x.width, bits))
        stride = min(tokens.bound, TILE_TOKENS) * activations.slab_bytes(bits)
        weight, eps = (self._norm[0].dense(), self._norm[1]) if self._norm else (0, 0.0)
        arguments = {"x": x.matrix(), "norm_weight": weight, "eps": eps, "out": (address, stride, tokens, x.width)}
        kernel = activations.quantize(bits=bits, norm=self._norm is not None)
        self.preparation.append(Task(kernel, arguments, [tokens], 4 * x.type.nbytes))
        return address, stride
