"""Ops that only the fuse pass makes, each standing for a few plain ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from .dtypes import FLOATS
from .expressions import Expression
from .node import Op, require
from .ops import CacheRead, Map, Rope, Values, WriteRows, f32
from .record import record
from .rotary import Rotary
from .types import Symbol, TensorType

T = TypeVar("T")


@dataclass(frozen=True)
class Attention(CacheRead):
    """Scores, their scale and modifier, mask, softmax and values.

    Its operands are the first five of Scores, the value cache, any `ahead`, any sinks, and the modifier's own.
    """

    columns: Symbol
    scale: float
    modifier: Expression | None = None
    """Pointwise. Its first operand is the scaled scores."""
    sinks: bool = False
    latent: int | None = None
    """As in `Values`. The value cache is then the key cache again."""

    @property
    def cache_operands(self) -> tuple[tuple[int, str], ...]:
        return (1, "keys"), (5, "keys" if self.latent else "values")

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, table, sequences, positions, values, *others = operands
        ahead, others = others[: self.ahead], others[self.ahead :]
        self.check(queries, keys, table, sequences, positions, *ahead)
        require(queries.shape[2] == keys.shape[3], "queries and keys must have one head size")
        require(keys.shape[:3] == values.shape[:3], "keys and values must have the same pages and heads")
        scores = f32(*queries.shape[:2], self.columns)
        sinks, others = others[: self.sinks], others[self.sinks :]
        shapes = (scores.shape[1], 1), (*scores.shape[:2], 1)
        require(all(x.dtype in FLOATS and x.shape in shapes for x in sinks), "a sink is a float for a head")
        if self.modifier:
            suits = self.modifier.suits_registers(1) and Map(self.modifier).infer(scores, *others) == scores
            require(suits, "a modifier takes the scores value by value, and keeps their shape")
        return Values(self.window, self.latent).infer(scores, values, table, sequences, positions)


class Heads(NamedTuple, Generic[T]):
    """The operands of a `RotateAndWrite`, in their order. Without a rope, the last three are empty."""

    keys: T
    values: T
    slots: T
    v: T
    k: Sequence[T]
    q: Sequence[T]
    rope: Sequence[T]
    """The positions, and any divisors."""


@record
class RotateAndWrite(Op):
    """All that lies between a layer's projections and its attention: rope, and both cache writes.

    Results: the next versions of the keys and of the values, then the queries if there is a rope.
    """

    rotary: Rotary | None
    k_prologue: Expression | None = None
    q_prologue: Expression | None = None
    """What comes before the rope, such as a norm of each head."""
    caches_written = 2
    cache_operands = ((0, "keys"), (1, "values"))

    def unpack(self, operands: Sequence[T]) -> Heads[T]:
        keys, values, slots, v = operands[:4]
        rest = iter(operands[4:])
        k, q = (list(islice(rest, each.arity if each else 1)) for each in (self.k_prologue, self.q_prologue))
        return Heads(keys, values, slots, v, k, q, list(rest))

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        keys, values, slots, v, ks, qs, rope = self.unpack(operands)
        k = Map(self.k_prologue).infer(*ks) if self.k_prologue else ks[0]
        caches = WriteRows().infer(keys, k, slots), WriteRows().infer(values, v, slots)
        if not self.rotary:
            return caches
        q = Map(self.q_prologue).infer(*qs) if self.q_prologue else qs[0]
        Rope(self.rotary).infer(k, *rope)
        return (*caches, Rope(self.rotary).infer(q, *rope))
