"""Attention with no cache, within texts that lie end to end along the tokens.

Each op's last two operands place every token: its position in its text, and that text's length. Column j of a token's
scores is position j of its own text.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import formulas
from .dtypes import F32
from .expressions import COLUMN, Expression
from .node import Op, require
from .ops import Mask, f32, i32
from .ranges import PROJECTED, UNBOUNDED, Range
from .record import record
from .types import Symbol, TensorType


@record
class Within(Op):
    """Operands: something per token and head, keys or values, any others, the positions, and the lengths."""

    takes_narrow = rounds_activations = True

    def check(self, x: TensorType, held: TensorType, positions: TensorType, lengths: TensorType) -> None:
        by_head = all(each.dtype == F32 and len(each.shape) == 3 for each in (x, held))
        require(by_head and x.shape[0] == held.shape[0], "queries, keys and values must be f32[tokens, heads, size]")
        require(held.shape[1:] == held.bounds[1:], "keys and values must have a fixed number and size of heads")
        require(x.bounds[1] % held.bounds[1] == 0, "the heads must be a multiple of those of keys and values")
        require(positions == lengths == i32(x.shape[0]), "each token needs an i32 position and length")


@record
class ScoresWithin(Within):
    """Each query's product with the keys of its text; zero in the columns beyond."""

    columns: Symbol

    def infer(self, *operands: TensorType) -> TensorType:
        self.check(*operands)
        queries, keys = operands[:2]
        require(queries.shape[2] == keys.shape[2], "queries and keys must have one head size")
        return f32(*queries.shape[:2], self.columns)


@record
class MaskWithin(Mask):
    """A token sees those of its text that are less than `window` away; if `causal`, no later ones."""

    causal: bool = False

    def formula(self, arity: int) -> Expression:
        return formulas.mask_within(self.window, self.causal)

    def span(self, positions: NDArray[Any], *others: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        (lengths,) = others
        reach = self.window or lengths
        return np.maximum(positions + 1 - reach, 0), np.minimum(positions + (1 if self.causal else reach), lengths)


@record
class ValuesWithin(Within):
    """The weighted sum of the values of each token's text."""

    def result_range(self, *operands: Range) -> Range:
        return PROJECTED if operands[0].size <= 1 and operands[1].size <= PROJECTED.size else UNBOUNDED

    def infer(self, *operands: TensorType) -> TensorType:
        self.check(*operands)
        return f32(*operands[0].shape[:2], operands[1].shape[2])


@record
class AttentionWithin(Within):
    """The three, with the scale and softmax between them. Only the fuse pass makes it.

    Its operands are queries, keys, values, positions and lengths.
    """

    columns: Symbol
    scale: float
    window: int | None = None
    causal: bool = False
    modifier: Expression | None = None
    """Pointwise, of the scaled scores alone."""

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values, *places = operands
        require(keys.shape[1] == values.shape[1], "keys and values must have the same heads")
        if modifier := self.modifier:
            alone = modifier.arity == 1 and all(term.function != COLUMN for term in modifier.terms)
            require(alone and modifier.suits_registers(1), "a modifier takes each score, and nothing else")
        return ValuesWithin().infer(ScoresWithin(self.columns).infer(queries, keys, *places), values, *places)
