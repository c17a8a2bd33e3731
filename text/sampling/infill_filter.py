"""llama.cpp's `infill` sampler, which ends a completion of code as soon as the model is unsure."""

from itertools import permutations

import numpy as np

from ..tokenizer.vocabulary import Vocabulary
from .candidates import Positions, Scores

MOST_CANDIDATES = 128
"""Every pair of them is compared."""
_LEAST_SHARE = 0.2


def infill_filter(vocabulary: Vocabulary, tokens: Positions, scores: Scores) -> tuple[Positions, Scores]:
    order = np.argsort(-scores, kind="stable")
    tokens, scores = tokens[order], scores[order]
    shares = np.exp(scores - scores[0])
    shares /= shares.sum()
    ends = np.isin(tokens, list(vocabulary.end_ids))
    if 3 * len(tokens) * shares[ends].sum() > shares[~ends].sum():
        return tokens[ends], scores[ends]
    # A token and one that begins with it are the same guess, so the likelier gets both shares.
    spelled = [b"" if vocabulary.is_control(token) else vocabulary.token_bytes(token) for token in tokens.tolist()]
    for short, long in permutations(range(len(tokens)), 2):
        if spelled[short] and spelled[long].startswith(spelled[short]) and shares[short] and shares[long]:
            winner, loser = (long, short) if shares[long] > shares[short] else (short, long)
            shares[winner], shares[loser] = shares[winner] + shares[loser], 0
    likely = ~ends & (shares >= _LEAST_SHARE)
    if not likely.any():
        return (np.array([min(vocabulary.end_ids)]), scores[:1]) if vocabulary.end_ids else (tokens[:1], scores[:1])
    kept = ends | (likely & (shares >= shares[ends | likely].sum() / (likely.sum() + 1)))
    return tokens[kept], scores[kept]
