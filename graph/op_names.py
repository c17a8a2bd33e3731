"""The names of all that does work, by which a device can be told to refuse it."""

from . import fused_ops, matmuls, ops, state_ops, within_ops
from .expressions import CONCAT, FUNCTIONS, REDUCTIONS, TAKE
from .node import Op

COMPOSITES = (
    "activation",
    "clamp",
    "column_index",
    "distance",
    "layer_norm",
    "power",
    "rms_norm",
    "route_weights",
    "scale",
    "soft_cap",
    "softmax",
)
"""The builder's expressions of more than one function."""
_IDLE = (ops.Leaf, ops.View, ops.Transfer)
_ABSTRACT = (Op, ops.Rearrangement, ops.CacheRead, state_ops.Scan, within_ops.Within)


def op_names() -> list[str]:
    modules = (ops, matmuls, fused_ops, state_ops, within_ops)
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    working = (c.name for c in classes if issubclass(c, Op) and not issubclass(c, _IDLE) and c not in _ABSTRACT)
    return sorted({*working, *FUNCTIONS, *REDUCTIONS, CONCAT, TAKE, *COMPOSITES, "prologue", "epilogue"})
