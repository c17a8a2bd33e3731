"""Sampling: the best few of a row of logits, found in one pass over it, and a draw among them."""

from functools import reduce
from typing import NamedTuple

from ..dsl import (
    LOWEST,
    Float,
    Int,
    Kernel,
    Longs,
    Pointer,
    Value,
    Variable,
    Work,
    exp,
    f32,
    fold,
    i32,
    i64,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    target,
    when,
)
from ..dsl.values import f64

_BLOCK = 128
_SIZE_BITS, _INFINITY_BITS = 0x7FFFFFFF, 0x7F800000
_NO_KEY, _ABOVE_EVERY_KEY = -(2**63), 2**63 - 1
_DATA, _DIMENSIONS, _SHAPE, _STRIDES, _TYPE = 0, 1, 2, 3, 5  # 64-bit fields of `PyArrayObject`, after its header


class Chain(NamedTuple):
    top_p: Float
    log_min_p: Float
    coldness: Float
    """1 / temperature"""
    bans: Longs
    ban_count: Int


class Row(NamedTuple):
    """What a NumPy array must be like to be read."""

    size: Int
    drawable: Int
    """The logits after so many are padding."""
    header_bytes: Int
    float32: Int


@Kernel
def draw_token(
    work: Work, row: Row, chain: Chain, keys: Longs, sums: Longs, numbers: Longs, tokens: Longs, result: Longs
) -> None:
    """Rank the `work.stop` best `tokens` of a row, and draw among them with top-p, min-p and temperature.

    `work.first` is the address of a NumPy array, or 0 to keep the last ranking. Asking Python for its data would take
    as long as all the rest, so the fields are read here, as NumPy's C macros read them.

    `numbers` holds one in [0, 1), and the weight of which top-p is a share (0 for that of the ranked tokens). `result`
    gets the token or -1; how many were ranked, or -1 for an unfit array; and whether every logit is finite.
    """
    with when(work.first > 0):
        array = Pointer.at(work.first + row.header_bytes, i64)
        result[1] = -1
        with when((array + _DIMENSIONS).view(i32)[0].equals(1) & array[_TYPE].equals(row.float32)):
            size, stride = (Pointer.at(array[field], i64)[0] for field in (_SHAPE, _STRIDES))
            with when(size.equals(row.size) & stride.equals(4)):
                best, finite = _rank(Pointer.at(array[_DATA], f32), row.drawable, work.stop + chain.ban_count, keys)
                result[1], result[2] = minimum(_strike(best.keys, best.filled(), chain), work.stop), finite.to(i64)
                for place in loop(result[1]):
                    tokens[place] = _index(best.keys[place])
    result[0] = -1
    with when(result[1] > 0):
        uniform, whole = numbers.view(f64)[0], numbers.view(f64)[1]
        result[0] = tokens[_draw(keys + 1, result[1], chain, sums.view(f64), uniform, whole)]


def _strike(keys: Pointer, count: Value, chain: Chain) -> Value:
    """Remove the banned tokens, and count the others."""
    left = Variable(0)
    for place in loop(count):
        keys[left.value] = keys[place]
        allowed = Variable(1)
        for ban in loop(chain.ban_count):
            allowed.value = select(chain.bans[ban].equals(_index(keys[place])), 0, allowed.value)
        left.value += allowed.value
    return left.value


def _draw(keys: Pointer, count: Value, chain: Chain, sums: Pointer, uniform: Value, whole: Value) -> Value:
    def below_best(place: Value) -> Value:
        return _score(keys[place]) - _score(keys[0])

    def accumulate(count: Value, coldness: Value | float) -> Value:
        total = Variable(f64(0))
        for place in loop(count):
            total.value += exp(below_best(place) * coldness).to(f64)
            sums[place] = total.value
        return total.value

    ranked = accumulate(count, 1.0)
    mass, kept = select(whole > 0.0, whole, ranked) * chain.top_p.to(f64), Variable(1)
    for place in loop(1, count):
        in_top_p = (sums[place - 1] < mass) | (chain.top_p >= 1.0)
        kept.value += (in_top_p & (below_best(place) >= chain.log_min_p)).to(i64)
    point, chosen = accumulate(kept.value, chain.coldness) * uniform, Variable(0)
    for place in loop(kept.value - 1):
        chosen.value += (sums[place] <= point).to(i64)
    return chosen.value


def _rank(logits: Pointer, count: Value, wanted: Value, keys: Pointer) -> tuple["_Ranking", Value]:
    """The best logits above -inf, and whether all are finite. `keys` is scratch for 2 · `wanted` + 2.

    The best k logits lie in the k blocks with the best maxima, so only those blocks are read a second time.
    """
    lanes = target().lanes
    best, best_blocks = _Ranking(keys, wanted), _Ranking(keys + wanted + 1, wanted)
    whole = count - count % _BLOCK
    largest_size = Variable(i32(0, lanes))
    for start in loop(0, whole, _BLOCK):
        (logits + start + 8 * _BLOCK).prefetch(4 * _BLOCK)
        vectors = [(logits + start + offset).load(lanes) for offset in range(0, _BLOCK, lanes)]
        largest_size.value = maximum(largest_size.value, _largest([v.view(i32) & _SIZE_BITS for v in vectors]))
        best_blocks.offer(fold(_largest(vectors), maximum), start)

    last_block = best_blocks.keys[wanted - 1]
    floor = select(last_block > _NO_KEY, maximum(_score(last_block), LOWEST), LOWEST)
    for place in loop(best_blocks.filled()):
        block = _index(best_blocks.keys[place])
        for start in loop(block, block + _BLOCK, lanes):
            with when(fold((logits + start).load(lanes), maximum) >= floor):
                for token in loop(start, start + lanes):
                    with when(logits[token] >= floor):
                        best.offer(logits[token], token)
    for token in loop(whole, count):
        largest_size.value = maximum(largest_size.value, logits[token].view(i32) & _SIZE_BITS)
        with when(logits[token] >= floor):
            best.offer(logits[token], token)
    return best, fold(largest_size.value, maximum) < _INFINITY_BITS


class _Ranking:
    """The best `size` keys so far, best first. A key orders by score, and then by lower index."""

    def __init__(self, memory: Pointer, size: Value) -> None:
        self.keys, self._size = memory + 1, size
        self._offers = Variable(0)
        memory[0] = _ABOVE_EVERY_KEY
        for place in loop(size):
            self.keys[place] = _NO_KEY

    def offer(self, score: Value, index: Value) -> None:
        key = _ordered((score + 0.0).view(i32)).to(i64) << 32 | (_SIZE_BITS - index)  # -0 + 0 is 0
        with when(key > self.keys[self._size - 1]):
            place = Variable(self.filled() - (self._offers.value >= self._size).to(i64))
            with repeat_while(lambda: self.keys[place.value - 1] < key):
                self.keys[place.value] = self.keys[place.value - 1]
                place.value -= 1
            self.keys[place.value] = key
            self._offers.value += 1

    def filled(self) -> Value:
        return select(self._offers.value < self._size, self._offers.value, self._size)


def _ordered(bits: Value) -> Value:
    """A float's bits as an integer of the same order, and back."""
    return bits ^ (bits >> 31 & _SIZE_BITS)


def _score(key: Value) -> Value:
    return _ordered((key >> 32).to(i32)).view(f32)


def _index(key: Value) -> Value:
    return _SIZE_BITS - (key & _SIZE_BITS)


def _largest(vectors: list[Value]) -> Value:
    """The maximum, in four chains that do not wait for each other."""
    return reduce(maximum, [reduce(maximum, vectors[chain::4]) for chain in range(4)])
