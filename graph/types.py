"""Tensor types, whose sizes are numbers or bounded symbols."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

from ..errors import GraphError
from .dtypes import DType
from .lazy import lazy

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Equal arguments give the same object. Passes compare and hash types all the time, and identity is fastest."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        hashable = not keywords and not any(isinstance(argument, list) for argument in arguments)
        known = _instances.get((cls, *arguments)) if hashable else None
        if known is None:
            made = super().__call__(*arguments, **keywords)
            known = _instances.setdefault((cls, *vars(made).values()), made)
        return known


@dataclass(frozen=True, eq=False)
class Symbol(metaclass=Interned):
    """A size that changes from step to step. Memory is planned for `bound`."""

    name: str
    bound: int

    def __repr__(self) -> str:
        return self.name


Dim = int | Symbol
Shape = tuple[Dim, ...]
Sizes = Mapping[str, int]
"""The value of each symbol in one step, by name."""


def upper_bound(dim: Dim) -> int:
    return dim.bound if isinstance(dim, Symbol) else dim


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbol suits only itself and 1."""
    result: list[Dim] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        larger = list(dict.fromkeys(size for size in sizes if size != 1))
        if len(larger) > 1:
            raise GraphError(
                f"the sizes {larger[0]} and {larger[1]} do not broadcast: counted from the last axis, "
                "sizes must be equal or 1"
            )
        result.append(larger[0] if larger else 1)
    return tuple(reversed(result))


@dataclass(frozen=True, eq=False)
class TensorType(metaclass=Interned):
    """A row-major shape: the last axis is the innermost."""

    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if not all(isinstance(dim, (Symbol, Integral)) for dim in self.shape):
            raise GraphError(f"each size in {self.shape} must be a whole number or a Symbol")
        object.__setattr__(self, "shape", tuple(dim if isinstance(dim, Symbol) else int(dim) for dim in self.shape))

    @lazy
    def bounds(self) -> tuple[int, ...]:
        """The shape with each symbol at its bound."""
        return tuple(upper_bound(dim) for dim in self.shape)

    @lazy
    def nbytes(self) -> int:
        return self.dtype.nbytes(prod(self.bounds))

    @lazy
    def strides(self) -> tuple[int, ...]:
        """In values. They follow the bounds, so that addresses stay the same from step to step."""
        return tuple(prod(self.bounds[axis + 1 :]) for axis in range(len(self.shape)))

    def resolve(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[dim.name] if isinstance(dim, Symbol) else dim for dim in self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
