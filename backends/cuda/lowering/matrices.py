"""Matmuls, and rows of matrices."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, cast

from ....graph.dtypes import BF16, F32, I32
from ....graph.expressions import operand
from ....graph.matmuls import Linear
from ....graph.node import Precision
from ....graph.ops import Map
from ....graph.record import record
from ....graph.types import Dim
from ...axes import with_trailing_axes
from ..layout import SLAB, Layout, layout_of
from .call import (
    Call,
    Context,
    Count,
    Counters,
    DeclinedError,
    Launch,
    LibraryProduct,
    Operand,
    Pointer,
    Work,
    fixed_width,
    optional,
    power_of_two,
    row_count,
    row_total,
    tiles,
)
from .expressions import Formula, Slot
from .followers import NO_FOLLOWERS
from .rowwise import map_launches
from .tiles import (
    MATVEC_TOKENS,
    TENSOR_CORES,
    MatmulTile,
    Matrices,
    exact_dot,
    matmul_tile,
    matvec_tile,
)

_SIDE_BY_SIDE = 3
_LIBRARY_ROWS = 1024
"""So many rows are unpacked for cuBLAS at a time, so that it finds them in the cache."""


class Target(NamedTuple):
    """One result, from one matrix or from the two of a gate."""

    result: Operand
    matrices: Sequence[Operand]
    epilogue: Slot


@record
class Product:
    x: Operand
    """As the prologue gives it. It lies nowhere."""
    prologue: Formula
    targets: Sequence[Target]
    chosen: Operand | None
    precision: Precision

    @property
    def matrices(self) -> list[Operand]:
        return [matrix for each in self.targets for matrix in each.matrices]

    @property
    def gated(self) -> bool:
        return any(len(each.matrices) > 1 for each in self.targets)

    @property
    def sharing(self) -> int:
        """How many choices of experts have one row of x."""
        return self.chosen.width if self.chosen and len(self.x.type.shape) == 2 else 1

    def dot(self, context: Context) -> str:
        """f16, unless that would lose what the weights or the precision mark ask to keep."""
        dtypes = {matrix.type.dtype for matrix in self.matrices}
        if self.precision.activation_bits > 8 or F32 in dtypes:
            return exact_dot(context)
        if BF16 in dtypes:  # tf32 has its range, and the digits of f16
            return "tf32" if context.capability >= TENSOR_CORES else exact_dot(context)
        return "f16"

    def described(self, context: Context) -> Matrices:
        layouts, types = [_layout(each) for each in self.matrices], [each.type.dtype.name for each in self.matrices]
        # Bytes would triple the error of an encoder's q8_0 weights.
        allowed = self.precision.activation_bits <= 8 and not self.precision.rounds_weights and not context.plain
        may_round = allowed and all(layout.bits for layout in layouts)
        return Matrices(layouts, "+".join(types), self.gated, may_round, len(self.matrices[0].type.shape) == 3)

    def groups(self) -> list["Product"]:
        """What one launch takes: a gate, or a few matrices side by side."""
        single = [each for each in self.targets if len(each.matrices) == 1]
        runs = [single[start : start + _SIDE_BY_SIDE] for start in range(0, len(single), _SIDE_BY_SIDE)]
        return [replace(self, targets=run) for run in (*runs, *([each] for each in self.targets if each.matrices[1:]))]

    def arguments(self, sides: int = _SIDE_BY_SIDE) -> dict[str, Any]:
        """Those that the matvec and the matmuls share."""
        up = self.matrices[1] if self.gated else None
        arguments: dict[str, Any] = {"up": optional(up), "UP": up and _layout(up)}
        arguments |= dict.fromkeys(f"{name}{side}" for name in "yweLE" for side in range(sides))
        for side, (result, (matrix, *_), epilogue) in enumerate(self.targets):
            arguments |= {f"y{side}": result.dense, f"w{side}": matrix.dense, f"L{side}": _layout(matrix)}
            arguments |= {f"e{side}": epilogue.operands, f"E{side}": epilogue.code}
        return arguments

    def row_tiles(self, rows: int) -> int:
        return sum(tiles(each.result.width, rows) for each in self.targets)


def _layout(weight: Operand) -> Layout:
    if not weight.is_weight:
        raise DeclinedError("its experts must be a weight, not a computed value")
    return layout_of(weight.type)


def linear(call: Call, context: Context) -> list[Work]:
    op = cast(Linear, call.op)
    (xs, projections, chosen), prologue, targets = op.unpack(call.operands), op.prologue or operand(0), []
    for projection, (matrices, affine, others), y in zip(op.projections, projections, call.results, strict=True):
        by_expert = len(affine) if len(matrices[0].type.shape) == 3 else 0
        epilogue = Formula(projection.from_products, (*affine, *others), y.type.shape, len(matrices), by_expert)
        targets.append(Target(y, matrices, epilogue.slot))
    kind = Map(prologue).infer(*(x.type for x in xs))
    # Before its scale, a product may be far beyond the range of its result.
    precision = replace(call.precision, wide=True) if any(each.scaled for each in op.projections) else call.precision
    product = Product(Operand(kind, kind.strides), Formula(prologue, tuple(xs), kind.shape), targets, chosen, precision)
    # An adapter's floats would rule out int8 and f16 for the matrices beside them.
    factors = [each.factor for each in op.projections]
    kinds = ([t for t, f in zip(targets, factors, strict=True) if f == factor] for factor in dict.fromkeys(factors))
    return [work for kind in kinds for work in _multiply(replace(product, targets=kind), context)]


def _multiply(product: Product, context: Context) -> list[Work]:
    if any(len(matrix.type.shape) == 3 for matrix in product.matrices):
        return _by_stack(product, context)
    tokens = row_total(product.x, context)
    if tokens <= MATVEC_TOKENS:
        return _matvec(product, tokens, context)
    tile = matmul_tile(product.described(context), tokens, product.dot(context), context)
    prepare = _prepare(product, tile, context)
    if tile.method == "library":
        return [prepare, *_by_library(product, prepare, tile, context)]
    prepared = {
        "x": prepare.arguments["prepared"],
        "T": tile,
        "shared": None,
        **_taken(prepare, "scales", "inner", "count"),
    }
    grids = [(tiles(tokens, tile.tokens), group.row_tiles(tile.rows), tile.parts) for group in product.groups()]
    if tile.parts > 1:
        sums = max(map(prod, grids)) * tile.tokens * tile.rows * (1 + product.gated)
        prepared["shared"] = (context.scratch(sums, "float32"), Counters())
    work: list[Work] = [prepare]
    for group, grid in zip(product.groups(), grids, strict=True):
        work.append(Launch("matmul.matmul", grid, prepared | group.arguments(), tile.warps, tile.stages))
    return work


def _taken(launch: Launch, *names: str) -> dict[str, Any]:
    return {name: launch.arguments[name] for name in names}


def _matvec(product: Product, tokens: int, context: Context, heads: int = 1) -> list[Work]:
    x, prologue, work = product.x, product.prologue.deferring_slot, list[Work]()
    if prologue is None:  # too much work for every program to repeat
        x = x._replace(address=context.scratch(row_total(x, context) * x.width, "float32").address)
        work = map_launches(product.prologue.expression, product.prologue.operands, x, context)
        prologue = cast(Slot, Formula(operand(0), (x,), x.type.shape).deferring_slot)
    shared = {"x": prologue.operands, "X": prologue.code, **row_count(x), "tokens": tokens}
    shared |= {"chosen": optional(product.chosen), "SHARING": product.sharing, "HEADS": heads, **NO_FOLLOWERS}
    for group in product.groups():
        tile = matvec_tile(group.described(context), tokens, context)
        grid, arguments = (tokens * group.row_tiles(tile.rows * tile.turns),), shared | group.arguments() | {"T": tile}
        work.append(Launch("matvec.matvec", grid, arguments, max(tile.span // 32, 1), registers=tile.registers))
    return work


def _prepare(product: Product, tile: MatmulTile, context: Context) -> Launch:
    tokens, prologue = row_total(product.x, context), product.prologue.slot
    rows, width = context.row_tile(max(tile.stride, *(x.width for x in product.prologue.operands)))
    arguments = row_count(product.x) | {"x": prologue.operands, "X": prologue.code, "COLUMNS": product.x.width}
    arguments |= {"STRIDE": tile.stride, "ROWS": rows, "WIDTH": width}
    if tile.method == "int8":
        kernel, element, scales = "matmul.quantize", "int8", 3 * tile.stride // SLAB
    else:
        kernel, element, scales = "matmul.prepare", "float16" if tile.dot == "f16" else "float32", 1
    arguments["prepared"] = context.scratch(tokens * tile.stride, element)
    arguments["scales"] = context.scratch(tiles(tokens, 16) * 16 * scales, "float32")
    return Launch(kernel, (tiles(tokens, rows),), arguments)


def _by_library(product: Product, prepare: Launch, tile: MatmulTile, context: Context) -> list[Work]:
    tokens = row_total(product.x, context)
    most = min(_LIBRARY_ROWS, max(each.result.width for each in product.targets))
    unpacked, element = (
        context.scratch(most * tile.stride, "float16"),
        "float32" if product.precision.wide else "float16",
    )
    outputs = [context.scratch(tokens * most, element) for _ in range(1 + product.gated)]
    rows, width = context.row_tile(most)
    work: list[Work] = []
    for result, matrices, epilogue in product.targets:
        for first in range(0, result.width, most):
            count = min(most, result.width - first)
            piece = unpacked._replace(nbytes=2 * count * tile.stride)
            parts = [output._replace(nbytes=output.nbytes // most * count) for output in outputs[: len(matrices)]]
            for matrix, part in zip(matrices, parts, strict=True):
                work.append(_unpack(matrix, _layout(matrix), None, first, count, piece, tile.stride, context))
                work.append(LibraryProduct(prepare.arguments["prepared"], piece, part, tile.stride))
            arguments = _taken(prepare, "scales", "inner", "count") | {"first": first, "columns": count}
            arguments |= {"products": parts[0], "up": parts[-1], "y": result.dense, "others": epilogue.operands}
            arguments |= {"E": epilogue.code, "STRIDE": result.width, "ROWS": rows, "WIDTH": width}
            work.append(Launch("matmul.finish_library_product", (tiles(tokens, rows),), arguments))
    return work


def _by_stack(product: Product, context: Context) -> list[Work]:
    """By each token's chosen experts, or by a matrix for each head."""
    if len(product.targets) > 1:
        raise DeclinedError("it multiplies by one stack of matrices at a time")
    y, experts = product.targets[0].result, product.matrices[0].type.bounds[0]
    used = fixed_width(product.chosen) if product.chosen else experts
    choices = row_total(y, context)
    if choices <= max(MATVEC_TOKENS * used, experts):  # few experts are chosen twice
        return _matvec(product, choices, context, 1 if product.chosen else experts)
    each = min(power_of_two(choices // experts), 64)
    tile = matmul_tile(product.described(context), each, product.dot(context), context)
    prepare = _prepare(product, tile, context)
    lists = {"order": context.scratch(choices, "int32"), "spans": context.scratch(2 * experts, "int32")}
    sorting = {"chosen": optional(product.chosen), "count": Count(y.type.shape[0]), "USED": used, "WIDTH": 1024}
    sorting["CHOICES"] = y.type.bounds[0] * used
    arguments = {"x": prepare.arguments["prepared"], "scales": prepare.arguments["scales"], **lists, "T": tile}
    arguments |= {"SHARING": product.sharing, "EXPERTS": experts, "PADDED": power_of_two(experts + 1)}
    grid = (choices // tile.tokens + experts, product.row_tiles(tile.rows))
    return [
        prepare,
        Launch("matmul.sort_choices", (experts,), sorting | lists),
        Launch("matmul.grouped_matmul", grid, arguments | product.arguments(sides=1), tile.warps, tile.stages),
    ]


def take_rows(call: Call, context: Context) -> list[Work]:
    (table, indices), (result,) = call.operands, call.results
    if table.type.dtype == I32:
        table, result = (with_trailing_axes(x, 1) for x in (table, result))
    if table.strides[1] != 1 and table.width > 1:
        raise DeclinedError("it takes rows whose values are neighbours")
    layout = layout_of(table.type) if table.is_weight else replace(layout_of(table.type), stride=table.strides[0])
    return [_unpack(table, layout, indices.dense, 0, indices.type.shape[0], result.dense, result.width, context)]


def copy(call: Call, context: Context) -> list[Work]:
    (weight,), (result,) = call.operands, call.results
    if not weight.type.dtype.encoded:
        return map_launches(operand(0), call.operands, result, context)
    return [_unpack(weight, _layout(weight), None, 0, row_total(weight, context), result.dense, result.width, context)]


def _unpack(
    table: Operand,
    layout: Layout,
    indices: Pointer | None,
    first: int,
    count: Dim,
    y: Pointer,
    stride: int,
    context: Context,
) -> Launch:
    width = min(max(power_of_two(stride), 32), 1024)
    (rows,) = context.tuned("unpack", {"columns": width}, rows=4096 // width)
    arguments = {"w": table.pointer, "indices": indices, "first": first, "count": Count(count), "y": y}
    arguments |= {"L": layout, "STRIDE": stride, "ROWS": rows, "WIDTH": width}  # type: ignore[dict-item]
    return Launch("matmul.unpack_rows", (tiles(context.most(count), rows), tiles(stride, width)), arguments)
