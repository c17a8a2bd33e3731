"""Finds a step's runs and stores on the card, so that one graph serves any mix of sequences."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....graph import state_ops

_NO_SLOT = tl.constexpr(state_ops.NO_SLOT)
_SEARCHED = tl.constexpr(128)
"""Tokens at a time."""


@triton.jit
def is_slot(slot: tensor, SLOTS: constexpr) -> tensor:
    return (slot >= 0) & (slot < SLOTS)


@triton.jit
def starts_run(loads: tensor, token: tensor, present: tensor) -> tensor:
    return present & ((tl.load(loads + token, present, 0) != _NO_SLOT) | (token == 0))


@triton.jit
def next_run(loads: tensor, first: tensor, end: tensor, STEP: constexpr) -> tensor:
    """The first token of range(first, end, STEP) that starts a run, or else `end`."""
    found = end
    while first < found:
        token = first + STEP * tl.arange(0, _SEARCHED)
        found = tl.min(tl.where(starts_run(loads, token, token < end), token, end), 0)
        first += STEP * _SEARCHED
    return found


@triton.jit
def next_store(stores: tensor, first: tensor, end: tensor, SLOTS: constexpr) -> tensor:
    """The first token of range(first, end) that stores, or else `end`."""
    found = end
    while first < found:
        token = first + tl.arange(0, _SEARCHED)
        found = tl.min(tl.where(is_slot(tl.load(stores + token, token < end, _NO_SLOT), SLOTS), token, end), 0)
        first += _SEARCHED
    return found


@triton.jit
def read_slot(cells: tensor, inside: tensor, slot: tensor, SLOTS: constexpr, SIZE: constexpr) -> tensor:
    """`cells` point into slot 0. What is no slot reads as zeros."""
    held = tl.load(cells + slot.to(tl.int64) * SIZE, inside & is_slot(slot, SLOTS), 0.0)
    tl.debug_barrier()  # another thread of this program may be the one that overwrites a cell
    return held


@triton.jit
def write_slot(cells: tensor, inside: tensor, slot: tensor, held: tensor, SLOTS: constexpr, SIZE: constexpr) -> None:
    tl.store(cells + slot.to(tl.int64) * SIZE, held, inside & is_slot(slot, SLOTS))
