"""The paged cache against a model of memory, in which each cell remembers the prefix that was written to it."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from seamline.graph.ops import PAGE_CELLS
from seamline.models.common.step import StepLimits
from seamline.scheduler.cache.kv_cache import PagedCache
from seamline.scheduler.cache.page_pool import PagePool

CONTEXT, BATCH, SEQUENCES, WINDOW = 400, 50, 3, 40
LIMITS = StepLimits(BATCH, 1, CONTEXT, BATCH, SEQUENCES)
sequences = st.integers(0, SEQUENCES - 1)


def new_cache(*windows):
    return PagedCache({window: LIMITS.pages(window) for window in windows}, SEQUENCES, CONTEXT)


def write(cache, sequence, tokens):
    for start in range(0, len(tokens), BATCH):
        assert cache.reserve(sequence, len(tokens[start : start + BATCH]))
        cache.append(sequence, tokens[start : start + BATCH])


class Pages(RuleBasedStateMachine):
    def __init__(self, windows):
        super().__init__()
        self.cache, self.cells, self.seen = new_cache(*windows), {}, [[]]

    @rule(sequence=sequences, counts=st.lists(st.integers(1, BATCH), min_size=1, max_size=5), token=st.integers(0, 1))
    def grow(self, sequence, counts, token):
        cached = self.cache.tokens[sequence]
        for count in counts:
            if len(cached) + count > CONTEXT:
                break
            if not self.cache.reserve(sequence, count):
                assert sum(map(len, self.cache.tokens)) + count > CONTEXT, "the context was promised"
                break
            start = len(cached)
            self.cache.append(sequence, [token] * count)
            for pool in self.cache.pools:
                for position, slot in enumerate(pool.slots(sequence, start, start + count), start):
                    assert pool.references[slot // PAGE_CELLS] == 1, "a page that is written has one holder"
                    self.cells[pool.window, slot] = cached[: position + 1]
        self.seen.append(cached.copy())

    @rule(sequence=sequences, which=st.integers(1, 4), less=st.integers(0, 80), last=st.integers(0, 2))
    def resume(self, sequence, which, less, last):
        earlier = self.seen[-min(which, len(self.seen))]
        prompt = [*earlier[: max(len(earlier) - less, 0)], last]
        length = self.cache.resume(sequence, prompt)
        assert length < len(prompt) and self.cache.tokens[sequence] == prompt[:length]

    @rule(sequence=sequences, less=st.integers(0, 80))
    def cut(self, sequence, less):
        before = self.cache.tokens[sequence].copy()
        wanted = max(len(before) - less, 0)
        length = self.cache.cut(sequence, wanted)
        assert length <= wanted and self.cache.tokens[sequence] == before[:length]

    @rule(sequence=sequences, keep=st.booleans())
    def release(self, sequence, keep):
        self.cache.release(sequence, keep=keep)

    @invariant()
    def every_visible_cell_holds_its_own_prefix(self):
        for pool in self.cache.pools:
            for sequence, cached in enumerate(self.cache.tokens):
                first = max(len(cached) + 1 - (pool.window or CONTEXT + 1), 0)
                for position, slot in enumerate(pool.slots(sequence, first, len(cached)), first):
                    assert self.cells[pool.window, slot] == cached[: position + 1]

    @invariant()
    def each_page_is_held_or_idle_or_blank(self):
        for pool in self.cache.pools:
            held = Counter(int(row[entry]) for row, own in zip(pool.table, pool.held, strict=True) for entry in own)
            assert pool.references == [held[page] for page in range(len(pool.references))]
            idle = [pool.page_of[block] for block in pool.idle]
            assert sorted([*held, *idle, *pool.blank]) == list(range(len(pool.references)))

    def teardown(self):
        for sequence in range(SEQUENCES):
            self.cache.release(sequence)
        assert all(pool.free_pages == LIMITS.pages(pool.window) for pool in self.cache.pools)


@pytest.mark.parametrize("windows", [(None,), (None, WINDOW), (WINDOW,)], ids=str)
def test_any_history_leaves_every_sequence_its_own_cells(windows):
    run_state_machine_as_test(lambda: Pages(windows), settings=settings(max_examples=50, stateful_step_count=40))


def test_the_prefix_that_was_used_longest_ago_is_evicted_first_and_from_its_end():
    cache, prompts = new_cache(None), [[token] * 160 for token in range(4)]  # 15 pages hold three
    for prompt in prompts[:3]:
        write(cache, 0, prompt)
        cache.release(0)
    assert cache.resume(0, [*prompts[0], 9]) == 160
    cache.release(0)
    write(cache, 0, prompts[3][:64])
    assert [cache.resume(1, [*prompt, 9]) for prompt in prompts[:3]] == [160, 96, 160]


def test_a_page_in_use_is_shared_only_when_full_and_an_idle_one_to_the_token():
    cache, tokens = new_cache(None), list(range(80))
    write(cache, 0, tokens)
    assert cache.resume(1, [*tokens, 0]) == 64
    assert cache.pools[0].free_pages == LIMITS.pages(None) - 3
    cache.release(0)
    assert cache.resume(0, [*tokens[:75], 0]) == 75


def test_a_branch_spares_what_follows_and_a_repeated_prompt_does_not():
    cache, tokens = new_cache(None), list(range(100))
    write(cache, 0, tokens)
    assert cache.resume(0, [*tokens[:40], 0]) == 32
    assert cache.resume(0, [*tokens, 0]) == 100
    assert cache.resume(0, tokens[:40]) == 39


@pytest.mark.parametrize("windows", [(None,), (None, WINDOW), (WINDOW,)], ids=str)
def test_the_tree_does_not_outgrow_the_pages(windows):
    cache = new_cache(*windows)
    for token in range(100):
        write(cache, 0, [token] * 300)
        cache.release(0)
    assert len(cache._root.children) <= 2


def test_a_branch_takes_over_the_page_of_a_prefix_that_it_would_evict_anyway():
    cache, tokens = new_cache(None), list(range(CONTEXT))
    write(cache, 0, tokens)
    assert cache.resume(0, tokens[:40] + [0] * 200) == 40


def test_a_change_that_ctrl_c_cuts_short_leaves_no_page_held(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = new_cache(None)
    write(cache, 0, [1] * 100)
    cache.release_all()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PagePool, "forget", interrupt)
        write(cache, 0, [2] * CONTEXT)
    cache.release_all()
    assert cache.resume(0, [1] * 101) == 0, "what was being changed cannot be trusted"
    assert cache.pools[0].free_pages == LIMITS.pages(None)
