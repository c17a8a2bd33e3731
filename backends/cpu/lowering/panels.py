"""Products in 16-bit integers, where their mark allows them and they are faster."""

from dataclasses import replace
from typing import cast

from ....graph.dtypes import FLOATS, Q8_0
from ....graph.expressions import operand
from ....graph.matmuls import Linear
from ....graph.ops import Map
from ..isa import Isa
from ..kernels.panel_product import (
    MOST_TOGETHER,
    PANEL,
    ROW_BYTES,
    TURN,
    UNIT_ROWS,
    UNIT_TOKENS,
    PanelProduct,
    panel_matmul,
    round_panels,
)
from ..layout import layout_of
from ..tasks import Count, Stage, Task
from . import matrices
from .call import Call, Context, Operand
from .expressions import access, formula, source, walk

_NARROWEST = 256


def linear(call: Call, context: Context) -> list[Stage]:
    """An encoder has no decode to hurry, and bytes for activations would triple the error of q8_0 weights."""
    if not call.precision.rounds_weights:
        return matrices.linear(call, context)
    weights, projections = (
        call.op.weight_matrices(call.operands),
        cast(Linear, call.op).unpack(call.operands).projections,
    )
    alike = all(each.matrices[0].type == each.matrices[-1].type for each in projections)
    if alike and len(call.results[0].type.shape) == 2 and all(_pays(each, context.isa) for each in weights):
        return _in_panels(call, context)
    wide = call._replace(precision=replace(call.precision, activation_bits=16))
    return matrices.linear(wide if {each.type.dtype for each in weights} - {*FLOATS} == {Q8_0} else call, context)


def _in_panels(call: Call, context: Context) -> list[Stage]:
    op = cast(Linear, call.op)
    xs, projections, _ = op.unpack(call.operands)
    prologue = op.prologue or operand(0)
    kind = Map(prologue).infer(*(x.type for x in xs))
    tokens, width = kind.shape[0], kind.bounds[1]
    stride = Count(tokens, per=MOST_TOGETHER).bound * MOST_TOGETHER * ROW_BYTES
    x, rows = (context.scratch(-(-width // PANEL) * stride), stride, tokens, width), walk(kind.shape, xs)
    rounding = round_panels(prologue=formula(prologue, [access(each) for each in xs], len(rows.axes)))
    arguments: dict[str, object] = {"extent": rows.extent, "out": x, "operands": rows.sources}
    preparation, tasks = Task(rounding, arguments, [Count(tokens)], 4 * kind.nbytes), []
    for projection, (weights, affine, others), out in zip(op.projections, projections, call.results, strict=True):
        layout, rows = layout_of(weights[0].type.dtype, context.isa.lanes), walk(out.type.shape, others)
        epilogue = formula(projection.from_products, [*map(access, (*affine, *others))], len(rows.axes), len(weights))
        row_tiles = min(max(-(-out.width // UNIT_ROWS), 2 * context.threads), layout.bands(out.width))
        arguments = {
            "x": x,
            "weights": (weights[0].address, weights[-1].address, out.width, row_tiles),
            "result": out.matrix(),
            "extent": rows.extent,
            "others": [*(source(each, each.strides[:-1]) for each in affine), *rows.sources],
        }
        kernel = panel_matmul(product=PanelProduct(layout, len(weights), epilogue))
        units = [Count(tokens, per=UNIT_TOKENS), Count(row_tiles)]
        tasks.append(Task(kernel, arguments, units, len(weights) * out.type.nbytes * width // 4))
    return [[preparation], tasks]


def _pays(matrix: Operand, isa: Isa) -> bool:
    """Without VNNI, 512-bit vectors have no port to spare for the sums, and so are no faster than floats."""
    dtype, shape = matrix.type.dtype, matrix.type.bounds
    beats_floats = isa.dot == "vnni" or (isa.dot == "maddubs" and isa.lanes == 8)
    faster = beats_floats if dtype in FLOATS else dtype == Q8_0 and isa.dot in ("vnni", "maddubs")
    return faster and matrix.form == "bands" and len(shape) == 2 and shape[1] >= _NARROWEST and shape[1] % TURN == 0
