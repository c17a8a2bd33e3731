"""The causal depthwise convolution."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import begin_launch, store_product
from .rowwise import follow
from .runs import next_run, next_store, read_slot, starts_run, write_slot


@triton.jit
def convolve(
    state: tensor, loads: tensor, stores: tensor, count: tensor, x: tensor, weights: tl.tuple, others: tl.tuple,
    y: tensor, C: constexpr, E: constexpr, followers: tl.tuple, FOLLOWERS: constexpr, CODES: constexpr,
) -> None:  # fmt: skip
    """A program has a tile of tokens and channels, and all the slots of the runs that start among its tokens.

    So no program reads what another writes, though a run may end in the slot that it came from.
    """
    begin_launch()
    first, tokens = tl.program_id(0) * C.rows, tl.load(count)
    channel = tl.program_id(1) * C.columns + tl.arange(0, C.columns)[None, :]
    x += channel * C.x_column
    if C.length >= C.taps:
        _within_step(loads, x, weights, others, y, first + tl.arange(0, C.rows)[:, None], tokens, channel, C, E)
    last = tl.minimum(first + C.rows, tokens)
    start = next_run(loads, first, last, 1)
    while start < last:
        end = next_run(loads, start + 1, tokens, 1)
        _with_slots(state + channel, tl.load(loads + start), stores, x, weights, others, y, start, end, channel, C, E)
        start = end
    if followers is not None:
        follow(followers, FOLLOWERS, CODES)


@triton.jit
def _factor(
    weights: tl.tuple, token: tensor, channel: tensor, tap: tensor, mask: tensor, present: tensor, C: constexpr
) -> tensor:
    """The weight, plus any dynamic tap of the tokens that are present."""
    factor = tl.load(weights[0] + channel * C.weight_row + tap * C.weight_column, mask, 0.0).to(tl.float32)
    if C.head_size:
        at = weights[1] + token.to(tl.int64) * C.token_stride + channel // C.head_size * C.head_stride
        factor = factor + tl.load(at + (C.taps - 1 - tap) * C.tap_stride, mask & present, 0.0)
    return factor


@triton.jit
def _within_step(
    loads: tensor, x: tensor, weights: tl.tuple, others: tl.tuple, y: tensor, token: tensor, tokens: tensor,
    channel: tensor, C: constexpr, E: constexpr,
) -> None:  # fmt: skip
    """The tokens that see nothing from before their run."""
    TAPS: constexpr = C.taps
    present, inside = token < tokens, channel < C.channels
    for back in tl.static_range(TAPS - 1):
        present &= ~starts_run(loads, token - back, present)
    total = tl.full((C.rows, C.columns), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        seen = tl.load(x + (token + (tap + 1 - C.taps)).to(tl.int64) * C.x_row, present & inside, 0.0)
        total += seen * _factor(weights, token, channel, tap, inside, present, C)
    store_product((total,), others, y, token, present, channel, inside, 0, E, C.channels)


@triton.jit
def _with_slots(
    state: tensor, load: tensor, stores: tensor, x: tensor, weights: tl.tuple, others: tl.tuple, y: tensor,
    start: tensor, end: tensor, channel: tensor, C: constexpr, E: constexpr,
) -> None:  # fmt: skip
    """A run's first tokens, and its stores. A row keeps its token as the window slides, and meets each tap in turn."""
    PAST: constexpr = C.taps - 1
    row, inside = tl.arange(0, C.padded_taps)[:, None], channel < C.channels
    earlier = read_slot(state + row * C.channels, inside & (row < PAST), load, C.slots, PAST * C.channels)
    cells, token = inside & (row < C.taps), start
    while token < end:
        tap = (row + C.taps - (token - start) % C.taps) % C.taps
        source = token - PAST + tap
        seen = tl.load(x + source.to(tl.int64) * C.x_row, cells & (source >= start), 0.0)
        seen = tl.where(source >= start, seen, earlier)
        if token < start + PAST:
            terms = seen * _factor(weights, token, channel, tap, cells, token < end, C)
            total = tl.sum(terms, 0)[None, :]
            store_product((total,), others, y, token, token < end, channel, inside, 0, E, C.channels)
        kept = state + (tap - 1) * C.channels
        write_slot(kept, cells & (tap > 0), tl.load(stores + token), seen, C.slots, PAST * C.channels)
        token += 1
        if token >= start + PAST:
            token = next_store(stores, token, end, C.slots)
