"""Products, and rows of matrices."""

from collections.abc import Sequence
from math import prod
from typing import cast

from ....graph.dtypes import I32
from ....graph.expressions import Expression, operand
from ....graph.matmuls import Linear, Projected, Projection
from ....graph.ops import Map
from ....graph.types import TensorType
from ...axes import broadcast_strides, leading_axes, with_trailing_axes
from ...interface import aligned
from ..kernels import activations, experts, matmul, value_product
from ..kernels import take_rows as take_rows_kernels
from ..kernels.activations import TILE_TOKENS
from ..kernels.matmul import TILE_SUMS, Product, Stored
from ..kernels.tiles import MOST_BANDS
from ..layout import has_layout, layout_of
from ..tasks import Count, Stage, Task
from .call import Call, Context, DeclinedError, Operand
from .expressions import access, formula, map_tasks, source, walk

_UNITS_PER_THREAD = 2
_FEWEST_UNIT_TOKENS = 8
_ACTIVATION_BITS = (8, 16)


def linear(call: Call, context: Context) -> list[Stage]:
    op = cast(Linear, call.op)
    xs, projections, chosen = op.unpack(call.operands)
    products = _Products(context, op.prologue or operand(0), xs, chosen, call.precision.activation_bits)
    tasks = [
        products.task(*each) for each in zip(op.projections, projections, map(_at_bounds, call.results), strict=True)
    ]
    return [products.preparation, tasks]


def matmul_of_values(call: Call, context: Context) -> list[Stage]:
    (a, b), (out,) = call.operands, call.results
    operands, rows = (a, b.contiguous_rows(), out), out.type.shape[-2]
    axes = leading_axes(out.type.shape, operands, trailing=2)
    if len(axes) > 2:
        raise DeclinedError("it takes at most four axes, besides those that can be merged")
    batches, height = [*(Count(axis.dim, axis.times) for axis in axes), Count(1)][:2], value_product.TILE_ROWS
    height = 1 if rows == 1 else height
    arguments: dict[str, object] = {"batches": batches[1], "rows": rows}
    for number, (name, x) in enumerate(zip(("a", "b", "out"), operands, strict=True)):
        strides = [*(axis.strides[number] for axis in axes), 0][:2]
        arguments[name] = source(x, [*strides, broadcast_strides(x, len(x.strides))[-2]])
    cost = out.type.nbytes * a.type.bounds[-1] // height
    return [[Task(value_product.multiply_values(height=height), arguments, [*batches, Count(rows, per=height)], cost)]]


def take_rows(call: Call, context: Context) -> list[Stage]:
    """Also copies a quantized weight, by taking all its rows."""
    (table, *rows), (out,) = call.operands, call.results
    if table.type.dtype == I32:  # they pass as bits
        table, out = (with_trailing_axes(x, 1) for x in (table, out))
    arguments: dict[str, object] = {"width": table.width, "rows": rows[0].dense() if rows else 0, "out": out.matrix()}
    if table.form == "value":
        kernel, arguments["table"] = take_rows_kernels.take_rows(), table.matrix()
    else:
        kernel = take_rows_kernels.take_weight_rows(stored=_stored(table, context), listed=bool(rows))
        arguments["weights"] = _weights(table, context, _stored(table, context).layout.bands(table.type.bounds[-2]))
    return [[Task(kernel, arguments, [out.row_count()], call.cost)]]


def _at_bounds(x: Operand) -> Operand:
    """Rows are evenly spaced only if those that a step lacks, after the first axis, are worked on too."""
    return x._replace(type=TensorType(x.type.dtype, (x.type.shape[0], *x.type.bounds[1:])))


def _stored(weight: Operand, context: Context) -> Stored:
    if weight.form not in ("bands", "file"):
        raise DeclinedError("its experts must be a weight, not a computed value")
    if not has_layout(weight.type.dtype):
        raise DeclinedError(f"it has no kernel for {weight.type.dtype} weights")
    return Stored(layout_of(weight.type.dtype, context.isa.lanes), weight.form == "file")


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
    steps = weight.file_steps if stored.in_file else (stored.layout.matrix_bytes(rows, weight.width), 0)
    return weight.address, *steps, rows, row_tiles, context.scratch(per_thread * context.threads), per_thread


class _Products:
    """Matmuls of one x. It is worked out and quantized once, in a stage before them."""

    def __init__(
        self, context: Context, prologue: Expression, xs: Sequence[Operand], chosen: Operand | None, least_bits: int
    ) -> None:
        self.preparation: list[Task] = []
        self._context, self._prologue, self._xs, self._chosen = context, prologue, xs, chosen
        kind = Map(prologue).infer(*(x.type for x in xs))
        self._x, self._least_bits = _at_bounds(Operand(kind, kind.strides)), least_bits
        self._activations: dict[int, tuple[object, ...]] = {}

    def task(self, projection: Projection, operands: Projected[Operand], out: Operand) -> Task:
        (matrices, affine, others), context, tokens = operands, self._context, self._x.type.bounds[0]
        bits, *other_bits = {self._bits_for(matrix) for matrix in matrices}
        if other_bits:
            raise DeclinedError("one of the gate's weights is quantized and the other is not")
        *stack, _, _ = matrices[0].type.bounds
        rows, pairs = walk(out.type.shape, others), out.row_count()
        accesses = [*(access(each)._replace(by_expert=bool(stack)) for each in affine), *map(access, others)]
        epilogue = formula(projection.from_products, accesses, len(rows.axes), given=len(matrices))
        product = Product(tuple(_stored(matrix, context) for matrix in matrices), bits, epilogue)
        arguments: dict[str, object] = {"others": [*(source(x, x.strides[:-1]) for x in affine), *rows.sources]}
        cost = sum(matrix.type.nbytes for matrix in matrices) // prod(stack) * pairs.bound
        if not stack:
            row_tiles = _row_tiles(matrices[0], context, pairs.bound, copies=-(-pairs.bound // TILE_TOKENS))
            arguments["unit_tokens"] = unit_tokens = _unit_tokens(pairs.bound, row_tiles, context)
            kernel, units = matmul.matmul(product=product), [Count(row_tiles), out.row_count(per=unit_tokens)]
        else:
            # A hand-built graph may choose one expert several times for a token, so a tile may hold every pair.
            row_tiles = _row_tiles(matrices[0], context, 1 if tokens == 1 else pairs.bound, min(pairs.bound, stack[0]))
            arguments["routing"] = self._routing(stack[0], pairs, sort=tokens > 1)
            kernel, units = experts.expert_matmul(product=product), [Count(stack[0]), Count(row_tiles)]
            if tokens == 1:
                kernel, units[0] = experts.expert_matvec(product=product, routed=self._chosen is not None), pairs
        weights = [_weights(matrix, context, row_tiles) for matrix in matrices]
        if bits not in self._activations:
            self._activations[bits] = self._prepared(bits)
        arguments["operands"] = (self._activations[bits], weights[0], weights[-1], out.matrix(), rows.extent)
        return Task(kernel, arguments, units, cost)

    def _bits_for(self, weight: Operand) -> int:
        enough = (
            [bits for bits in _ACTIVATION_BITS if bits >= self._least_bits] if weight.type.dtype.quantized else [32]
        )
        if not enough:
            raise DeclinedError(f"it rounds activations to at most {max(_ACTIVATION_BITS)} bits for quantized weights")
        return enough[0]

    def _routing(self, count: int, pairs: Count, *, sort: bool) -> tuple[int, ...]:
        chosen, context = self._chosen, self._context
        order = (context.scratch(4 * (count + 1)), context.scratch(4 * pairs.bound)) if sort else (0, 0)
        sharing = chosen.width if chosen and len(self._x.type.shape) == 2 else 1
        routing = (chosen.dense() if chosen else 0, count, sharing, *order)
        if sort:
            kernel = experts.sort_pairs(routed=chosen is not None)
            self.preparation.append(Task(kernel, {"routing": routing, "pairs": pairs}, [], 0))
        return routing

    def _prepared(self, bits: int) -> tuple[object, ...]:
        x, tokens, scratch = self._x, self._x.row_count(), self._context.scratch
        if bits == 32:
            if self._prologue is operand(0) and self._xs[0].strides == x.strides:
                x = x._replace(address=self._xs[0].address)
            else:
                x = x._replace(address=scratch(x.type.nbytes))
                self.preparation += map_tasks(self._prologue, self._xs, x)
            address, stride = x.matrix()
            return address, 4 * stride, tokens, x.width
        stride = min(tokens.bound, TILE_TOKENS) * activations.slab_bytes(bits)
        prepared = scratch(activations.quantized_bytes(tokens.bound, x.width, bits)), stride, tokens, x.width
        rows = walk(x.type.shape, self._xs)
        prologue = formula(self._prologue, [access(each) for each in self._xs], len(rows.axes))
        arguments = {"extent": rows.extent, "out": prepared, "operands": rows.sources}
        kernel = activations.quantize(bits=bits, prologue=prologue)
        self.preparation.append(Task(kernel, arguments, [tokens], 4 * x.type.nbytes))
        return prepared
