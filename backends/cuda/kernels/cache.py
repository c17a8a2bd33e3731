"""Writes and reads the cache, and rotates heads on their way there.

A cache has one row for each slot and head. A quantized one keeps all its codes first, and its f16 scales after them.
Two 4-bit codes in a byte are neighbours.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import largest_magnitude, let_next_start, wait_for_earlier
from .rowwise import follow


@triton.jit
def cache_rows(table: tensor, position: tensor, live: tensor, head: tensor, HEADS: constexpr) -> tensor:
    """`table` points at one sequence's pages."""
    page = tl.load(table + position // 32, live, 0)
    return (page.to(tl.int64) * 32 + position % 32) * HEADS + head


@triton.jit
def read_cache(cache: tensor, scales: tensor, row: tensor, live: tensor, C: constexpr) -> tensor:
    """[rows, padded size], with zeros wherever there is nothing to read."""
    ROWS: constexpr = row.shape[0]
    row, live = row[:, None], live[:, None]
    if C.dtype == "q4_0":
        pair = tl.arange(0, C.padded // 2)[None, :]
        at = cache + row * (C.stride // 2) + C.start // 2 + pair
        packed = tl.load(at, live & (pair < C.size // 2), 0).to(tl.int32)
        values = tl.reshape(tl.join((packed & 15) - 8, (packed >> 4 & 15) - 8), (ROWS, C.padded))
    else:
        column = tl.arange(0, C.padded)[None, :]
        values = tl.load(cache + row * C.stride + C.start + column, live & (column < C.size), 0)
    if scales is not None:
        block = tl.arange(0, C.padded // 32)[None, :]
        at = scales + row * (C.stride // 32) + C.start // 32 + block
        scale = tl.load(at, live & (block < C.size // 32), 0.0).to(tl.float32)
        blocks = tl.reshape(values.to(tl.float32), (ROWS, C.padded // 32, 32))
        values = tl.reshape(blocks * scale[:, :, None], (ROWS, C.padded))
    return values


@triton.jit
def _write(cache: tensor, scales: tensor, row: tensor, live: tensor, values: tensor, C: constexpr) -> None:
    """Rounds as ggml does."""
    ROWS: constexpr = row.shape[0]
    if scales is not None:
        blocks = tl.reshape(values, (ROWS, C.padded // 32, 32))
        largest = largest_magnitude(blocks, 2)
        if C.dtype == "q8_0":
            scale = tl.div_rn(largest, 127.0)
        else:
            scale = tl.where(tl.max(blocks, 2) == largest, largest, -largest) * -0.125
        blocks *= tl.where(scale == 0, 0.0, tl.div_rn(1.0, scale))[:, :, None]
        values = tl.reshape(blocks, (ROWS, C.padded))
        block = tl.arange(0, C.padded // 32)[None, :]
        tl.store(scales + row * (C.size // 32) + block, scale.to(tl.float16), live & (block < C.size // 32))
    if C.dtype == "q4_0":
        low, high = tl.split(tl.reshape(tl.minimum((values + 8.5).to(tl.int32), 15), (ROWS, C.padded // 2, 2)))
        pair = tl.arange(0, C.padded // 2)[None, :]
        tl.store(cache + row * (C.size // 2) + pair, (low | high << 4).to(tl.int8), live & (pair < C.size // 2))
    else:
        if C.dtype == "q8_0":
            values = (values + tl.where(values < 0, -0.5, 0.5)).to(tl.int32)
        column = tl.arange(0, C.padded)[None, :]
        tl.store(cache + row * C.size + column, values.to(cache.dtype.element_ty), live & (column < C.size))


@triton.jit
def _heads(
    x: tl.tuple, y: tensor, scales: tensor, tile: tensor, count: tensor, slots: tensor, positions: tensor,
    frequencies: tensor, divisors: tensor, X: constexpr, C: constexpr, R: constexpr, ROWS: constexpr,
    EARLY: constexpr,
) -> None:  # fmt: skip
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, C.padded)[None, :]
    token = row // C.heads
    live = token < tl.load(count)
    if not EARLY:
        wait_for_earlier()
    if positions is not None:
        turns = column < R.dims
        if R.adjacent:
            pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
        else:
            pair, leads, partner = column % (R.dims // 2), column < R.dims // 2, (column + R.dims // 2) % R.dims
        frequency = tl.load(frequencies + pair, turns, 0.0)
        if divisors is not None:
            frequency = tl.div_rn(frequency, tl.load(divisors + pair, turns, 1.0).to(tl.float32))
        if R.axes > 0:  # the table goes on with each pair's axis
            token_axis = token * R.axes + tl.load(frequencies + R.dims // 2 + pair, turns, 0.0).to(tl.int32)
        else:
            token_axis = token
        angle = tl.load(positions + token_axis, live, 0).to(tl.float32) * frequency
        cosine, sine = tl.cos(angle), tl.sin(angle)
    if slots is not None:
        target = tl.load(slots + token, live, 0).to(tl.int64) * C.heads + row % C.heads
    else:
        target = row.to(tl.int64)
    if EARLY:
        wait_for_earlier()
    statistics = X.statistics(x, row, live)
    values = tl.where(live, X.values(statistics, x, row, live, column, column < C.size, 0), column * 0.0)
    if positions is not None:
        others = X.values(statistics, x, row, live, partner, turns, 0)
        turned = values * cosine + tl.where(leads, -others, others) * sine
        values = tl.where(turns, turned * R.magnitude, values)
    _write(y, scales, target, live, values, C)


@triton.jit
def rotate_and_write(
    q: tl.tuple, queries: tensor, k: tl.tuple, keys: tensor, key_scales: tensor,
    v: tl.tuple, values: tensor, value_scales: tensor,
    count: tensor, slots: tensor, positions: tensor, frequencies: tensor, divisors: tensor,
    QX: constexpr, KX: constexpr, VX: constexpr, Q: constexpr, K: constexpr, V: constexpr, R: constexpr,
    ROWS: constexpr, EARLY: constexpr, followers: tl.tuple, FOLLOWERS: constexpr, CODES: constexpr,
) -> None:  # fmt: skip
    """The grid's second axis goes through values, keys and queries. Each may be absent, or come from a prologue.

    With `EARLY`, the angles and slots are worked out while the launch before still runs.
    """
    let_next_start()
    tile, part = tl.program_id(0), tl.program_id(1)
    if values is not None:
        if part == 0:
            _heads(v, values, value_scales, tile, count, slots, None, None, None, VX, V, R, ROWS, EARLY)
        part -= 1
    if keys is not None:
        if part == 0:
            _heads(k, keys, key_scales, tile, count, slots, positions, frequencies, divisors, KX, K, R, ROWS, EARLY)
        part -= 1
    if queries is not None:
        if part == 0:
            _heads(q, queries, None, tile, count, None, positions, frequencies, divisors, QX, Q, R, ROWS, EARLY)
    if followers is not None:
        follow(followers, FOLLOWERS, CODES)
