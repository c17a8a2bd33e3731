"""The gated linear recurrence: token by token, or chunk by chunk on tensor cores.

Chunks lie at fixed places in the step. A run's start and a store cut a chunk into pieces, which know nothing of each
other. For a piece that starts from the state S, with a token in each row:

    U  = β·V, or for the delta rule  solve · (V − from_start ⊙ K·S)
    Y  = from_start ⊙ Q·S + mix · U
    S ← from_start[last] · S + Kᵀ · (to_end ⊙ U)

`prepare_chunks` finds what does not depend on S, for all chunks side by side. A slot and a program hold Sᵀ, whose
rows lie as q and k do, and so every product here is transposed.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import begin_launch, loop_bound, round_to_tf32
from .runs import is_slot, next_run, next_store, read_slot, starts_run, write_slot


@triton.jit
def recur(
    state: tensor, loads: tensor, stores: tensor, count: tensor, operands: tl.tuple, prepared: tl.tuple, y: tensor,
    R: constexpr,
) -> None:  # fmt: skip
    """A program holds some columns of one head's state in registers. The grid's third axis shares out the runs."""
    begin_launch()
    head, tokens = tl.program_id(1), tl.load(count)
    column, row = tl.program_id(0) * R.columns + tl.arange(0, R.columns)[:, None], tl.arange(0, R.rows)[None, :]
    cells = state + (head * R.value_size + column) * R.key_size + row
    inside = (column < R.value_size) & (row < R.key_size)
    SIZE: constexpr = R.heads * R.key_size * R.value_size
    token = next_run(loads, tl.program_id(2), tokens, R.shares)
    while token < tokens:
        matrix = read_slot(cells, inside, tl.load(loads + token), R.slots, SIZE)
        start, end = token, next_run(loads, token + 1, tokens, 1)
        while token < end:
            stop = next_store(stores, token, end - 1, R.slots) + 1
            if R.chunk == 1:
                matrix = _by_tokens(matrix, operands, y, token, stop, head, column, R)
            else:
                matrix = _by_chunks(matrix, operands, prepared, y, token, stop, head, column, R)
            write_slot(cells, inside, tl.load(stores + stop - 1), matrix, R.slots, SIZE)
            token = stop
        token = next_run(loads, start + R.shares, tokens, R.shares)


@triton.jit
def _by_tokens(
    matrix: tensor, operands: tl.tuple, y: tensor, start: tensor, stop: tensor, head: tensor, column: tensor,
    R: constexpr,
) -> tensor:  # fmt: skip
    row = tl.arange(0, R.rows)[None, :]
    for index in range(loop_bound(stop - start)):
        token = start + index
        q, k = _query_and_key(operands, token, head, row, row < R.key_size, R)
        u = _read(operands, 2, token, head, column, column < R.value_size, R)
        matrix *= tl.exp(_read(operands, 3, token, head, 0, token < stop, R))
        if R.delta:
            u -= tl.sum(matrix * k, 1)[:, None]
        matrix += k * (u * _read(operands, 4, token, head, 0, token < stop, R))
        target = y + (token.to(tl.int64) * R.heads + head) * R.value_size + column
        tl.store(target, tl.sum(matrix * q, 1)[:, None], column < R.value_size)
    return matrix


@triton.jit
def _by_chunks(
    matrix: tensor, operands: tl.tuple, prepared: tl.tuple, y: tensor, start: tensor, stop: tensor, head: tensor,
    column: tensor, R: constexpr,
) -> tensor:  # fmt: skip
    place, row = tl.arange(0, R.chunk), tl.arange(0, R.rows)
    from_starts, to_ends, mixes, solves = prepared
    for chunk in range(loop_bound(start // R.chunk), loop_bound(tl.cdiv(stop, R.chunk))):
        token, first = chunk * R.chunk + place, (chunk * R.heads + head) * R.chunk
        present, entry = (token >= start) & (token < stop), first + place[None, :]
        own, pair = present[None, :], entry.to(tl.int64) * R.chunk + place[:, None]
        q, k = _query_and_key(operands, token[None, :], head, row[:, None], own & (row < R.key_size)[:, None], R)
        u = _read(operands, 2, token[None, :], head, column, own & (column < R.value_size), R)
        from_start, rounded = tl.load(from_starts + entry, own, 0.0), round_to_tf32(matrix)
        if R.delta:
            u = _dot(round_to_tf32(u - from_start * _dot(rounded, k)), tl.load(solves + pair, own, 0.0))
        result = from_start * _dot(rounded, q) + _dot(round_to_tf32(u), tl.load(mixes + pair, own, 0.0))
        target = y + (token[None, :].to(tl.int64) * R.heads + head) * R.value_size + column
        tl.store(target, result, own & (column < R.value_size))
        # Triton would not fetch the keys ahead if they were transposed in registers.
        held = present[:, None] & (row < R.key_size)[None, :]
        _, keys = _query_and_key(operands, token[:, None], head, row[None, :], held, R)
        matrix *= tl.load(from_starts + first + tl.minimum(stop - chunk * R.chunk, R.chunk) - 1)
        matrix += _dot(round_to_tf32(u * tl.load(to_ends + entry, own, 0.0)), keys)
    return matrix


@triton.jit
def prepare_chunks(
    loads: tensor, stores: tensor, count: tensor, operands: tl.tuple, prepared: tl.tuple, R: constexpr
) -> None:
    """Writes from_start, to_end, mix and solve. Without the delta rule, β is part of to_end and mix.

    Pieces are parted by choosing and never by a factor of 0, so that one sequence's NaN reaches no other.
    """
    begin_launch()
    chunk, head, tokens = tl.program_id(0), tl.program_id(1), tl.load(count)
    if chunk * R.chunk < tokens:
        place = tl.arange(0, R.chunk)
        token, late, early = chunk * R.chunk + place, place[:, None], place[None, :]
        present = token < tokens
        after_store = is_slot(tl.load(stores + token - 1, present & (token > 0), -1), R.slots)
        piece = tl.cumsum((starts_run(loads, token, present) | after_store).to(tl.int32), 0)
        together = piece[:, None] == piece[None, :]
        reaches, before = together & (early <= late), together & (early < late)

        # Each span has a sum of its own: a difference of running sums would lose a slow decay after a fast one.
        log_decay = _read(operands, 3, token, head, 0, present, R)
        spans = tl.where(before, log_decay[:, None], 0.0)
        decays, to_end = tl.exp(tl.cumsum(spans, 0)), tl.exp(tl.sum(spans, 0))
        from_start = tl.exp(tl.sum(tl.where(reaches, log_decay[None, :], 0.0), 1))

        mix, overlaps = _dot_products(operands, token[:, None], present[:, None], head, R)
        mix, beta = mix * decays, _read(operands, 4, token, head, 0, present, R)
        from_starts, to_ends, mixes, solves = prepared
        entry = (chunk * R.heads + head) * R.chunk + place
        pair = entry[:, None].to(tl.int64) * R.chunk + early
        if R.delta:
            overlaps = tl.where(before, beta[:, None] * decays * overlaps, 0.0)
            solve = _inverse(round_to_tf32(overlaps), together, R) * beta[None, :]
            tl.store(solves + pair, tl.where(reaches, round_to_tf32(solve), 0.0))
        else:
            mix, to_end = mix * beta[None, :], to_end * beta
        tl.store(from_starts + entry, from_start)
        tl.store(to_ends + entry, to_end)
        tl.store(mixes + pair, tl.where(reaches, round_to_tf32(mix), 0.0))


@triton.jit
def _dot_products(
    operands: tl.tuple, token: tensor, present: tensor, head: tensor, R: constexpr
) -> tuple[tensor, tensor]:
    """Q·Kᵀ and K·Kᵀ."""
    with_queries = tl.full((R.chunk, R.chunk), 0.0, tl.float32)
    with_keys = tl.full((R.chunk, R.chunk), 0.0, tl.float32)
    for first in range(0, R.key_size, R.depth):
        row = first + tl.arange(0, R.depth)[None, :]
        q, k = _query_and_key(operands, token, head, row, present & (row < R.key_size), R)
        with_queries += _dot(q, tl.trans(k))
        with_keys += _dot(k, tl.trans(k))
    return with_queries, with_keys


@triton.jit
def _inverse(lower: tensor, together: tensor, R: constexpr) -> tensor:
    """Of 1 + `lower`, which is strictly lower triangular: from the inverses of diagonal blocks that double in size."""
    apart = tl.arange(0, R.chunk)[:, None] ^ tl.arange(0, R.chunk)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for doubling in range(1, R.doublings):
        corners = tl.where(together, _dot(tl.where(apart >> doubling == 1, lower, 0.0), inverse), 0.0)
        inverse -= tl.where(together, round_to_tf32(_dot(inverse, round_to_tf32(corners))), 0.0)
    return inverse


@triton.jit
def _dot(a: tensor, b: tensor) -> tensor:
    """TF32 has the bits of f16 and the range of f32. Only q and k come unrounded, straight from memory."""
    return tl.dot(a, b, input_precision="tf32")


@triton.jit
def _query_and_key(
    operands: tl.tuple, token: tensor, head: tensor, row: tensor, mask: tensor, R: constexpr
) -> tuple[tensor, tensor]:
    key_head = head // R.group % R.key_heads
    return _read(operands, 0, token, key_head, row, mask, R), _read(operands, 1, token, key_head, row, mask, R)


@triton.jit
def _read(
    operands: tl.tuple, WHICH: constexpr, token: tensor, head: tensor, place: tensor, mask: tensor, R: constexpr
) -> tensor:
    """Of q, k, v, the log of the decay and β."""
    STRIDES: constexpr = R.strides[WHICH]
    offset = token.to(tl.int64) * STRIDES[0] + (head * STRIDES[1] + place * STRIDES[2])
    return tl.load(operands[WHICH] + offset, mask, 0.0)
