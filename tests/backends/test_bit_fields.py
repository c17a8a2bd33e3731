"""Where a block's bits lie in a band."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline.backends.cpu.bit_fields import QUADS, parts_of, unpack_quad
from seamline.backends.cpu.bit_moves import fields_of
from seamline.backends.cpu.layout import Layout
from seamline.formats.quants import BLOCK_FORMATS, PACKED_FORMATS


@given(st.integers(1, 8), st.binary(min_size=4 * QUADS, max_size=4 * QUADS))
def test_codes_of_any_width_come_back_from_as_many_words_as_they_have_bits(bits, data):
    quads = (np.frombuffer(data, np.uint8) & (1 << bits) - 1).view("<u4").tolist()
    words = [0] * bits
    for quad, codes in enumerate(quads):
        for part in parts_of(bits, quad):
            words[part.word] |= (codes & part.mask) >> part.lowest << part.shift
    assert [unpack_quad(bits, words.__getitem__, quad) for quad in range(QUADS)] == quads


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("dtype", [*BLOCK_FORMATS, *PACKED_FORMATS], ids=str)
def test_a_band_keeps_every_bit_of_a_block_and_reads_none_beyond_it(dtype, lanes):
    moves = [move for field in fields_of(Layout(dtype, lanes)) for move in field.moves]
    taken = {8 * source + place - up for source, up, mask in moves for place in range(32) if mask >> place & 1}
    assert taken == set(range(8 * dtype.block_bytes))
    assert all(0 <= move.source <= dtype.block_bytes - 4 for move in moves)
