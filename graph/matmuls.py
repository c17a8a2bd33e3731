"""Products: by weights, with slots for the expressions around them, and between two computed values."""

from collections.abc import Iterator, Sequence
from itertools import compress, islice, zip_longest
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

from .dtypes import F32, FLOATS, I32
from .expressions import Expression, call, operand, operands
from .node import Op, require
from .ops import Map, f32
from .ranges import Range, projected
from .record import record
from .types import TensorType, broadcast

T = TypeVar("T")


@record
class Projection:
    """One result of a `Linear`: a product, or two that its epilogue joins, as a gate does."""

    biased: tuple[bool, ...] = (False,)
    """For each matrix."""
    epilogue: Expression | None = None
    """Pointwise. Its first operands are the products, with their scales and biases."""
    scaled: tuple[bool, ...] = ()
    """For each matrix, if any has a scale: a number that multiplies its product, before the bias is added."""
    factor: Literal["a", "b"] | None = None
    """Its matrix is the first or the second of an adapter's two thin ones."""

    @property
    def affine(self) -> list[tuple[int, str]]:
        """For each scale and bias in order: its matrix, and the function that joins it to that product."""
        flags = enumerate(zip_longest(self.scaled, self.biased))
        return [(n, function) for n, pair in flags for function in compress(("mul", "add"), pair)]

    @property
    def from_products(self) -> Expression:
        """From the bare products, the scales and biases, and the epilogue's other operands, to the result."""
        count, epilogue, affine = len(self.biased), self.epilogue or operand(0), self.affine
        products = operands(count)
        for number, (n, function) in enumerate(affine, count):
            products[n] = call(function, products[n], operand(number))
        return epilogue.of(*products, *operands(epilogue.arity - count, first=count + len(affine)))


class Projected(NamedTuple, Generic[T]):
    """The operands of one projection, in their order."""

    matrices: Sequence[T]
    affine: Sequence[T]
    """Scales and biases. Those of a stack have a row for each matrix."""
    others: Sequence[T]


class Unpacked(NamedTuple, Generic[T]):
    """The operands of a `Linear`, in their order."""

    x: Sequence[T]
    projections: Sequence[Projected[T]]
    chosen: T | None

    def flat(self) -> list[T]:
        projected = [each for projection in self.projections for group in projection for each in group]
        return [*self.x, *projected, *([] if self.chosen is None else [self.chosen])]


@record
class Linear(Op):
    """x · matrixᵀ · scale + bias. A stack of matrices has one for each head of [tokens, heads, width]."""

    projections: tuple[Projection, ...] = (Projection(),)
    prologue: Expression | None = None
    """Gives x from the first operands, on the way into the kernel."""
    routed: ClassVar[bool] = False
    row_by_row = takes_narrow = rounds_activations = True

    def refusable_as(self) -> tuple[str, ...]:
        slots = {"prologue": self.prologue, "epilogue": any(each.epilogue for each in self.projections)}
        return (self.name, *(slot for slot, filled in slots.items() if filled))

    def unpack(self, given: Sequence[T]) -> Unpacked[T]:
        rest: Iterator[T] = iter(given)
        x, projections = list(islice(rest, self.prologue.arity if self.prologue else 1)), []
        for each in self.projections:
            counts = len(each.biased), len(each.affine), each.epilogue.arity - len(each.biased) if each.epilogue else 0
            projections.append(Projected(*[list(islice(rest, count)) for count in counts]))
        return Unpacked(x, projections, next(rest) if self.routed else None)

    def weight_matrices(self, given: Sequence[T]) -> Sequence[T]:
        return [matrix for each in self.unpack(given).projections for matrix in each.matrices]

    def infer(self, *given: TensorType) -> tuple[TensorType, ...]:
        xs, projections, chosen = self.unpack(given)
        x, results = Map(self.prologue).infer(*xs) if self.prologue else xs[0], []
        for projection, (matrices, affine, others) in zip(self.projections, projections, strict=True):
            products, shape = [_product(x, matrix, chosen) for matrix in matrices], matrices[0].shape[:-1]
            for (_, function), each in zip(projection.affine, affine, strict=True):
                noun, wanted = ("bias", shape) if function == "add" else ("scale", (*shape[:-1], 1))
                require(each.dtype in FLOATS and each.shape == wanted, f"the {noun} must be {list(wanted)}")
            if epilogue := projection.epilogue:
                alike = {*products, Map(epilogue).infer(*products, *others)}
                suits = epilogue.suits_registers(len(products)) and len(alike) == 1
                require(suits, "an epilogue takes its products value by value, and keeps their shape")
            results.append(products[0])
        return tuple(results)

    def result_range(self, *given: Range) -> Range:
        return projected(given[0])


@record
class ExpertLinear(Linear):
    """Multiplies [tokens, width] or [tokens, used, width] by each chosen expert of [experts, rows, width]."""

    routed = True


def _product(x: TensorType, matrix: TensorType, chosen: TensorType | None) -> TensorType:
    require(x.dtype == F32 and matrix.dtype != I32, "it multiplies f32 values by a float or quantized weight")
    if chosen:
        require(chosen.dtype == I32 and len(chosen.shape) == 2, "the choice must be i32[tokens, used]")
        require(x.shape[:-1] in (chosen.shape[:1], chosen.shape), "values and choice must match")
        require(matrix.shape[2:] == x.shape[-1:], f"the experts must be [experts,rows,{x.shape[-1]}]")
        return f32(*chosen.shape, matrix.shape[1])
    if len(matrix.shape) == len(x.shape) == 3:
        require(matrix.shape[::2] == x.shape[1:], f"a matrix for each head must be [{x.shape[1]},rows,{x.shape[2]}]")
    else:
        require(matrix.shape[1:] == x.shape[-1:], f"the weight must be [rows,{x.shape[-1]}]")
    return f32(*x.shape[:-1], matrix.shape[-2])


@record
class Matmul(Op):
    """[…, m, k] times […, k, n], in f32. The leading axes broadcast."""

    row_by_row = reads_values = True

    def infer(self, *given: TensorType) -> TensorType:
        a, b = given
        require(a.dtype in FLOATS and b.dtype in FLOATS, "both operands must be floats")
        require(min(len(a.shape), len(b.shape)) > 1, "both operands need two axes or more")
        require(a.shape[-1] == b.shape[-2], f"the second operand must be […,{a.shape[-1]},columns]")
        return f32(*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
