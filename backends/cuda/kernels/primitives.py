"""The few operations that need inline assembly, each with a twin for the interpreter, and shared arithmetic."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

if triton.knobs.runtime.interpret:

    def _bytes(words: tensor) -> NDArray[np.int8]:
        return np.ascontiguousarray(words.handle.data)[..., None].view(np.int8)

    def _like(model: tensor, data: NDArray[np.int32 | np.float32]) -> tensor:
        return tensor(type(model.handle)(data, model.dtype), model.type)

    def dot4(a: tensor, b: tensor, total: tensor) -> tensor:
        return _like(total, total.handle.data + (_bytes(a).astype(np.int32) * _bytes(b)).sum(-1, dtype=np.int32))

    def pick_bytes(low: tensor, high: tensor, selector: tensor) -> tensor:
        nibbles = selector.handle.data[..., None] >> np.arange(0, 16, 4) & 15
        picked = np.take_along_axis(np.concatenate([_bytes(low), _bytes(high)], -1), nibbles, -1)
        return _like(low, np.ascontiguousarray(picked).view(np.int32)[..., 0])

    def round_to_tf32(x: tensor) -> tensor:
        rounded = (x.handle.data.view(np.int32) + 0x1000 & -0x2000).view(np.float32)
        return _like(x, np.where(np.isnan(x.handle.data), x.handle.data, rounded))

    def loop_bound(value: tensor) -> tensor:
        """Some interpreters cannot turn a tensor into a loop's bound."""
        return value.handle.data.item()

    def let_next_start() -> None:
        return

    def wait_for_earlier() -> None:
        return

else:

    @triton.jit
    def dot4(a: tensor, b: tensor, total: tensor) -> tensor:
        """`total` plus the four products of signed bytes."""
        return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)

    @triton.jit
    def pick_bytes(low: tensor, high: tensor, selector: tensor) -> tensor:
        """Four of the eight bytes, each named by a nibble below 8."""
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )

    @triton.jit
    def round_to_tf32(x: tensor) -> tensor:
        """Tensor cores would cut the last bits off, which shrinks every product."""
        return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def loop_bound(value: tensor) -> tensor:
        return value

    @triton.jit
    def let_next_start() -> None:
        """Once all programs have said so, the next launch may take whatever room the card has left."""
        if cuda_capability_geq(9):
            gdc_launch_dependents()

    @triton.jit
    def wait_for_earlier() -> None:
        """Until then a program may read only what no launch writes, and may write nothing."""
        if cuda_capability_geq(9):
            gdc_wait()


@triton.jit
def begin_launch() -> None:
    """For a kernel that has nothing to do before its operands are ready."""
    let_next_start()
    wait_for_earlier()


@triton.jit
def arrives_last(counter: tensor, programs: tensor) -> tensor:
    """Of programs that share a result, the last sees what all of them stored before. None waits."""
    tl.debug_barrier()  # one thread counts for all
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def largest_magnitude(x: tensor, AXIS: constexpr) -> tensor:
    """Compared as integers, so that a NaN wins and reaches the result."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)


@triton.jit
def in_order(x: tensor) -> tensor:
    """Integers in the order of these floats, with a NaN above all."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return tl.where(x == x, bits ^ (bits >> 31 & 0x7FFFFFFF), 0x7FFFFFFF)


@triton.jit
def reciprocal(x: tensor) -> tensor:
    return tl.where(x < 1e-30, 0.0, 1.0 / x)


@triton.jit
def tanh(x: tensor) -> tensor:
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))))
    return tl.where(square < 0.04, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def softplus(x: tensor) -> tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (1.0 / 2.0 - small * (1.0 / 3.0 - small * (1.0 / 4.0 - small / 5.0))))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.05, series, tl.log(1.0 + small))


@triton.jit
def product(a: tensor, b: tensor, total: tensor, TILE: constexpr) -> tensor:
    """The tile's `dot` is f16, or one of Triton's precisions for f32."""
    if TILE.dot == "f16":
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=TILE.dot)
    return total


@triton.jit
def store_product(
    products: tl.tuple, others: tl.tuple, y: tensor, row: tensor, present: tensor, column: tensor, inside: tensor,
    expert: tensor, E: constexpr, STRIDE: constexpr,
) -> None:  # fmt: skip
    """Through the epilogue `E`, while the products are still in registers."""
    values = E.values(products, others, row, present, column, inside, expert)
    tl.store(y + row.to(tl.int64) * STRIDE + column, values, present & inside)
