"""The filters of the sampler chain. Each takes the scores still in the running and returns the positions to keep."""

import math

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Scores = NDArray[np.float64]
Positions = NDArray[np.intp]

LOWEST = float(np.finfo(np.float32).min)
_GROUP_SIZE = 64


def softmax(scores: Scores) -> Scores:
    weights: Scores = np.exp(scores - scores.max())
    weights /= weights.sum()
    return weights


def at_least(logits: Logits, floor: float) -> Positions:
    """The tokens that reach `floor` and are not banned."""
    narrowed = np.float32(max(floor, LOWEST))
    return np.flatnonzero(logits > narrowed if float(narrowed) < floor else logits >= narrowed)


def top_k(logits: Logits, k: int) -> Positions:
    """The `k` best tokens that are not banned, lower ids winning ties; all of them if `k` is 0."""
    floor = LOWEST
    groups = len(logits) // _GROUP_SIZE
    if 0 < k <= groups:
        # At least k logits reach the k-th best of the groups' maxima, and few more do. Finding that bound takes one
        # vectorised pass, several times less than partitioning the whole vocabulary.
        maxima = logits[: groups * _GROUP_SIZE].reshape(_GROUP_SIZE, groups).max(axis=0)
        floor = np.partition(maxima, -k)[-k]
    elif 0 < k < len(logits):
        floor = np.partition(logits, -k)[-k]
    tokens = at_least(logits, float(floor))
    return tokens[best(logits[tokens], k)] if 0 < k < len(tokens) else tokens


def ranked(logits: Logits, k: int) -> Positions:
    """`top_k`, best first."""
    tokens = top_k(logits, k)
    return tokens[np.argsort(-logits[tokens], kind="stable")]


def best(scores: Scores | Logits, count: int) -> Positions:
    """The `count` best, earlier ones winning ties, in their own order."""
    if count >= len(scores):
        return np.arange(len(scores))
    return _down_to(scores, np.partition(scores, -count)[-count], count)


def _down_to(scores: Scores | Logits, last: float, count: int) -> Positions:
    kept = np.flatnonzero(scores >= last)
    surplus = len(kept) - count
    return np.delete(kept, np.flatnonzero(scores[kept] == last)[-surplus:]) if surplus else kept


def typical(scores: Scores, mass: float, least: int = 1) -> Positions:
    """The tokens whose surprise is nearest to the entropy, until they hold more than `mass`."""
    probabilities = softmax(scores)
    # Surprise and entropy hold the same normaliser, so it cancels.
    order = np.argsort(np.abs(scores - (probabilities * scores).sum()), kind="stable")
    return order[: max(least, np.searchsorted(probabilities[order].cumsum(), mass, side="right") + 1)]


def top_p(scores: Scores, mass: float, least: int = 1, total: float | None = None) -> Positions:
    """The fewest best tokens that hold at least `mass`.

    `total` is the weight of all tokens, the best one's being 1, if the unlikely ones have been left out of `scores`.
    """
    descending = np.sort(scores)[::-1]  # sorting values is several times faster than sorting positions
    cumulative = np.exp(descending - descending[0]).cumsum()
    count = int(np.searchsorted(cumulative, mass * (total or cumulative[-1]))) + 1
    count = min(max(count, least), len(scores))
    return _down_to(scores, descending[count - 1], count)


def min_p(scores: Scores, share: float, least: int = 1) -> Positions:
    """The tokens with at least `share` of the best one's probability."""
    kept = np.flatnonzero(scores >= scores.max() + math.log(share))
    return kept if len(kept) >= least else best(scores, least)


def exclude_top_choices(scores: Scores, threshold: float, least: int = 1) -> Positions:
    """XTC: of the tokens whose probability reaches `threshold`, only the least likely stays."""
    keep = softmax(scores) < threshold
    top_choices = np.flatnonzero(~keep)
    if len(top_choices):
        keep[top_choices[scores[top_choices].argmin()]] = True
    return np.flatnonzero(keep) if keep.sum() >= least else np.arange(len(scores))


def sigma_floor(logits: Logits, best_logit: float, sigmas: float) -> float:
    """So many standard deviations under the best logit."""
    return best_logit - sigmas * float(logits[logits > -np.inf].std(dtype=np.float64))


def entropy_share(scores: Scores) -> float:
    """The entropy, as a share of the most that so many tokens can have."""
    probabilities = softmax(scores)
    probabilities = probabilities[probabilities > 0]
    return float(-(probabilities * np.log(probabilities)).sum()) / math.log(len(scores)) if len(scores) > 1 else 0.0
