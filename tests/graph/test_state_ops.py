"""The definitions of the convolution and the recurrence, against closed forms that carry no state."""

import numpy as np
import pytest
from op_cases import addressing_of

from seamline.graph.state_ops import FROM_ZERO, Convolve, Recur

TOKENS = 12


def in_three_steps(op, slot_shape, *operands, shared=()):
    """The second step goes on in place, past a snapshot. The third resumes from that."""
    state, results = np.full((3, *slot_shape), np.nan, np.float32), [None] * TOKENS
    for first, run in ((0, (FROM_ZERO, 2, {1: 0})), (2, (0, 7, {3: 2, 6: 0})), (6, (2, 6, {}))):
        span = slice(first, first + run[1])
        addressing = map(np.array, addressing_of([run]))
        results[span] = op.evaluate(state, *addressing, *(x[span].astype(np.float32) for x in operands), *shared)
    return np.array(results)


@pytest.mark.parametrize("taps", [2, 4])
def test_the_convolution_is_numpys(taps):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((TOKENS, 5)), rng.standard_normal((5, taps))
    wanted = np.stack([np.convolve(x[:, c], weight[c, ::-1])[:TOKENS] for c in range(5)], axis=1)
    np.testing.assert_allclose(in_three_steps(Convolve(), (taps - 1, 5), x, shared=[weight]), wanted, atol=1e-5)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(("tiled", "key_heads"), [(False, (0, 0, 0, 1, 1, 1)), (True, (0, 1, 0, 1, 0, 1))])
def test_the_recurrence_is_linear_attention(delta, tiled, key_heads):
    rng = np.random.default_rng(0)
    (q, k), v = rng.standard_normal((2, TOKENS, 2, 4)) / 2, rng.standard_normal((TOKENS, 6, 3))
    log_decay, beta = rng.uniform(-0.2, 0, (TOKENS, 6)), rng.uniform(0, 1, (TOKENS, 6))
    actual = in_three_steps(Recur(delta, tiled), (6, 4, 3), q, k, v, log_decay, beta)
    for head, key_head in enumerate(key_heads):
        queries, keys, total = q[:, key_head], k[:, key_head], np.cumsum(log_decay[:, head])
        decays, rates = np.tril(np.exp(total[:, None] - total)), beta[:, head, None]
        overlaps = np.tril(rates * decays * (keys @ keys.T), -1) * delta
        written = np.linalg.solve(np.eye(TOKENS) + overlaps, rates * v[:, head])
        np.testing.assert_allclose(actual[:, head], (decays * (queries @ keys.T)) @ written, atol=1e-5)
