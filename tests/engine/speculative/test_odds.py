"""The length of drafts, on machines and texts that are simulated."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline.engine.speculative.lookup import Lookup
from seamline.engine.speculative.odds import Bet, HitRate, StepCosts

pytestmark = pytest.mark.usefixtures("timed_drafts")


def gain(slope, chance, guess, tokens=4000):
    """Over plain decoding, where the machine slows to half, jitters, and is sometimes held up."""
    rng, costs, rate = random.Random(0), StepCosts(), HitRate(0.7)
    made = spent = 0
    while made < tokens:
        _, length = Bet(costs, 1).best(rate.chance, 7, costs.guess)
        hits = next((n for n in range(length) if rng.random() >= chance), length)
        rate.record(hits, hits < length) if length else rate.rest()
        pace = (1 + made / tokens) * rng.uniform(0.9, 1.1)
        costs.record(
            1 + length,
            (1 + slope * length) * pace * (1 if rng.random() > 0.02 else 20),
            length > 0,
            bool(length) * guess * pace,
        )
        made, spent = made + 1 + hits, spent + 1 + (slope + guess) * length
    return made / spent


@pytest.mark.parametrize("guess", [0.02, 0.2, 1])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("slope", [0.03, 0.3, 1])
def test_drafts_come_near_the_best_fixed_length_and_hardly_lose(slope, chance, guess):
    best = max(sum(chance**k for k in range(n + 1)) / (1 + (slope + guess) * n) for n in range(8))
    assert gain(slope, chance, guess) > max(0.9 * best, 0.98)


def test_a_slow_spell_does_not_end_drafting_for_good():
    costs = StepCosts()
    for _ in range(8):
        costs.record(1, 1, False, 0)
        costs.record(2, 9, True, 9)
    assert Bet(costs, 1).best(0.9, 7, costs.guess)[1] == 0
    for _ in range(8000):
        costs.record(1, 1, False, 0)
    assert Bet(costs, 1).best(0.9, 7, costs.guess)[1] > 2


def test_guesses_pay_less_beside_other_replies_and_not_at_all_beside_a_prompt():
    lengths = [Bet(StepCosts(), tokens).best(0.8, 7)[1] for tokens in (1, 8, 100)]
    assert lengths[0] > lengths[1] > lengths[2] == 0


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 9))
def test_lookup_guesses_what_followed_an_earlier_match(tokens, stride):
    lookup = Lookup()
    for text in (tokens[:end] for end in range(1, len(tokens) + 1, stride)):
        ends = [end for n in (3, 8) for end in range(n, len(text)) if text[end - n : end] == text[-n:]]
        assert bool(lookup.chance(text)) == bool(ends)
        assert not ends or lookup.guesses(text, 1) == [text[ends[-1]]]


def test_lookup_learns_its_chance_without_drafting():
    noise, lookups = random.Random(0).choices(range(8), k=3000), (Lookup(), Lookup())
    for end in range(2800, 3000):
        chances = lookups[0].chance(noise[:end]), lookups[1].chance((noise[:100] * 30)[:end])
    assert chances[0] < 0.25 and chances[1] > 0.95
