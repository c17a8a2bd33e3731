"""Addressing for kernels that work on one row at a time."""

from typing import NamedTuple

from ..dsl import Floats, Int, Pointer, Size, Value


class Extent(NamedTuple):
    """The sizes of up to three leading axes, less the first, which the units of work imply."""

    second: Size
    third: Size

    def indices(self, row: Value, axes: int) -> list[Value]:
        inner: list[Value] = []
        for size in reversed(self[: axes - 1]):
            row, inner = row // size, [row % size, *inner]
        return [row, *inner]


class Matrix(NamedTuple):
    data: Floats
    stride: Int

    def row(self, index: Value) -> Pointer:
        return self.data + index * self.stride


class Heads(NamedTuple):
    """[tokens, heads, head size]"""

    data: Floats
    token_stride: Int
    head_stride: Int

    def at(self, token: Value, head: Value) -> Pointer:
        return self.data + (token * self.token_stride + head * self.head_stride)


def pieces(width: int, lanes: int) -> list[tuple[int, int]]:
    """The offset and length of each vector in a row whose width is fixed."""
    return [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
