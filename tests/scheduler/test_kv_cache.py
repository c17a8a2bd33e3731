"""The cache against a model of memory, in which each cell and slot remembers the prefix that was written to it."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from seamline.graph.ops import PAGE_CELLS
from seamline.graph.state_ops import FROM_ZERO, NO_SLOT
from seamline.models.common.step import StepLimits
from seamline.scheduler.cache.kv_cache import PagedCache
from seamline.scheduler.cache.snapshots import Kind, Markers

CONTEXT, BATCH, SEQUENCES, WINDOW, DRAFTED = 400, 50, 3, 40, 3
LIMITS = StepLimits(BATCH, 1, CONTEXT, BATCH, SEQUENCES)
TURN, THINK, THOUGHT = 7, 8, 9
MARKERS = Markers({TURN}, {THINK})
sequences = st.integers(0, SEQUENCES - 1)


def new_cache(*windows, state=False, snapshots=0, copy_page=lambda *_: None, context=CONTEXT):
    limits = StepLimits(BATCH, 1, context, BATCH, SEQUENCES, snapshots=snapshots)
    slots = state * (SEQUENCES + DRAFTED + snapshots)
    return PagedCache(
        {window: limits.pages(window) for window in windows}, SEQUENCES, context, copy_page, slots, snapshots
    )


def write(cache, sequence, tokens):
    for start in range(0, len(tokens), BATCH):
        chunk = tokens[start : start + BATCH]
        assert cache.reserve(sequence, len(chunk))
        if cache.states:
            cache.state_addressing(sequence, len(chunk))
        cache.append(sequence, chunk)


def request(cache, prompt, reply=(), markers=MARKERS):
    """Gives how many tokens were cached."""
    cached = cache.resume(0, prompt)
    cache.plan_snapshots(0, prompt, markers)
    write(cache, 0, prompt[cached:])
    write(cache, 0, list(reply))
    cache.release(0)
    return cached


class Memory(RuleBasedStateMachine):
    def __init__(self, windows, state, snapshots):
        super().__init__()
        self.cache = new_cache(*windows, state=state, snapshots=snapshots, copy_page=self.copy_page)
        self.cells, self.slots, self.seen = {}, {FROM_ZERO: []}, [[]]

    def copy_page(self, window, source, target):
        for cell in range(PAGE_CELLS):
            self.cells[window, target * PAGE_CELLS + cell] = self.cells.get((window, source * PAGE_CELLS + cell))

    def step(self, counts, token, tentative=0, completes=True):
        """Gives the sequences that took part."""
        cache, fed = self.cache, {}
        for sequence, count in counts.items():
            if len(cache.tokens[sequence]) + count <= CONTEXT:
                if cache.reserve(sequence, count, tentative):
                    fed[sequence] = [token] * (count - 1) + [TURN if count % 5 == 0 else token]
                elif not cache.states:
                    assert sum(map(len, cache.tokens)) + sum(counts.values()) > CONTEXT, "the context was promised"
        addressing = {s: cache.state_addressing(s, len(fed[s])) for s in fed} if cache.states else {}
        stored = Counter(slot for _, stores in addressing.values() for slot in stores if slot != NO_SLOT)
        for sequence, tokens in fed.items():
            start, text = len(cache.tokens[sequence]), cache.tokens[sequence] + tokens
            for pool in cache.pools:
                for position, slot in enumerate(pool.slots(sequence, start, len(text)), start):
                    assert pool.references[slot // PAGE_CELLS] == 1, "a page that is written has one holder"
                    self.cells[pool.window, slot] = text[: position + 1]
            if cache.states:
                (load, *_), stores = addressing[sequence]
                assert self.slots[load] == text[:start]
                assert max(stored.values()) == 1 and stored[load] == stores.count(load), "runs work side by side"
                self.slots |= {slot: text[:length] for length, slot in enumerate(stores, start + 1) if slot != NO_SLOT}
            if completes:
                cache.append(sequence, tokens)
                self.seen.append(text)
        return fed

    @rule(steps=st.lists(st.dictionaries(sequences, st.integers(1, BATCH)), max_size=4), token=st.integers(0, 1))
    def grow(self, steps, token):
        for counts in steps:
            self.step({sequence: max(count // len(counts), 1) for sequence, count in counts.items()}, token)

    @rule(sequence=sequences, drafted=st.integers(1, DRAFTED), wrong=st.integers(0, DRAFTED), fed=st.integers(0, 1))
    def speculate(self, sequence, drafted, wrong, fed):
        if self.step({sequence: fed + drafted}, 1, tentative=drafted):
            length = len(self.cache.tokens[sequence]) - min(wrong, drafted)
            assert self.cache.cut(sequence, length) == length

    @rule(sequence=sequences, count=st.integers(1, 3))
    def abandon_a_step(self, sequence, count):
        self.step({sequence: count}, 3, completes=False)
        self.cache.release_all()

    @rule(
        sequence=sequences,
        which=st.integers(1, 6),
        less=st.integers(0, 2) | st.integers(0, 80),
        more=st.integers(1, 40),
    )
    def resume(self, sequence, which, less, more):
        earlier = self.seen[-min(which, len(self.seen))]
        prompt = [*earlier[: max(len(earlier) - less, 0)], *[more % 3] * more]
        length = self.cache.resume(sequence, prompt)
        assert length < len(prompt) and self.cache.tokens[sequence] == prompt[:length]
        if self.cache.takes_snapshots:
            self.cache.plan_snapshots(sequence, prompt, MARKERS)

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
    def every_visible_cell_and_state_holds_its_own_prefix(self):
        for sequence, cached in enumerate(self.cache.tokens):
            assert not self.cache.states or self.slots[self.cache.states.current[sequence]] == cached
            for pool in self.cache.pools:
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
            assert pool.pins.keys() <= pool.page_of.keys()

    def teardown(self):
        self.cache.release_all()
        assert all(pool.free_pages == len(pool.references) for pool in self.cache.pools)
        assert not self.cache.states or set(self.cache.states.held()) == {FROM_ZERO}


KINDS = [
    *(((None,), False, 0), ((None, WINDOW), False, 0), ((None, WINDOW), False, 4), ((WINDOW,), False, 1)),
    *(((None,), True, 0), ((None,), True, 4), ((None, WINDOW), True, 4), ((), True, 2)),
]


@pytest.mark.parametrize(("windows", "state", "snapshots"), KINDS, ids=str)
def test_any_history_leaves_every_sequence_its_own_cells_and_state(windows, state, snapshots):
    machine = lambda: Memory(windows, state, snapshots)  # noqa: E731
    run_state_machine_as_test(machine, settings=settings(max_examples=30, stateful_step_count=40))


def test_the_prefix_that_was_used_longest_ago_is_evicted_first_and_from_its_end():
    cache, prompts = new_cache(None), [[token] * 160 for token in range(4)]  # 15 pages hold three
    for prompt in prompts[:3]:
        write(cache, 0, prompt)
        cache.release(0)
    assert cache.resume(0, [*prompts[0], 9]) == 160
    cache.release(0)
    write(cache, 0, prompts[3][:64])
    assert [cache.resume(1, [*prompt, 9]) for prompt in prompts[:3]] == [160, 96, 160]


def test_a_branch_resumes_to_the_token_and_spares_what_follows():
    cache, tokens = new_cache(None), list(range(100))
    write(cache, 0, tokens)
    assert cache.resume(1, [*tokens, 0]) == 100, "from a page that another is writing"
    assert cache.resume(0, [*tokens[:40], 0]) == 40
    assert cache.resume(0, tokens[:40]) == 39
    assert cache.resume(0, [*tokens, 0]) == 100


@pytest.mark.parametrize(("windows", "state", "snapshots"), KINDS, ids=str)
def test_the_tree_does_not_outgrow_the_pools(windows, state, snapshots):
    cache = new_cache(*windows, state=state, snapshots=snapshots)
    for token in range(10, 110):
        request(cache, [token] * 300)
    assert len(cache.tree.root.children) <= (2 if None in windows else 8)


def test_a_branch_takes_over_the_page_of_a_prefix_that_it_would_evict_anyway():
    cache, tokens = new_cache(None), list(range(CONTEXT))
    write(cache, 0, tokens)
    assert cache.resume(0, tokens[:40] + [0] * 200) == 40


def turn(token, length):
    return [TURN, *[token] * length]


@pytest.mark.parametrize("kind", [{"state": True}, {}], ids=["state", "window"])
@pytest.mark.parametrize("drops_thinking", [False, True])
def test_a_long_conversation_resumes_at_its_end_at_late_messages_and_at_its_opening(kind, drops_thinking):
    cache = new_cache(None, *[WINDOW] * (not kind), snapshots=16, context=16384, **kind)
    history, starts, known = turn(10, 150), [], 0
    for number in range(20):
        starts.append(len(history))
        history += turn(20 + number, 70) + turn(11, 2)
        thinking, answer = [THINK, *[12] * 90], [50 + number] * 40
        assert request(cache, [*history, THINK], thinking[1:] + answer) == known
        known = len(history) if drops_thinking else len(history + thinking + answer)
        history += answer if drops_thinking else thinking + answer
    for start in (starts[-1], starts[-2], starts[0]):
        assert start <= request(cache, history[: start + 9] + [99] * 20) <= start + 9


@pytest.mark.parametrize("kind", [{"state": True}, {}], ids=["state", "window"])
def test_a_text_without_messages_resumes_at_an_interval_and_then_where_prompts_part(kind):
    cache, text = new_cache(None, *[WINDOW] * (not kind), snapshots=16, context=16384, **kind), list(range(10, 3010))
    request(cache, text)
    assert request(cache, text[:1300] + [1] * 900) >= 1024  # a window may still have its pages
    assert request(cache, text[:1300] + [2] * 900) == 1300
    assert request(cache, text) == len(text) - 1


@pytest.mark.parametrize("opening", [[], [THINK], [THINK, THOUGHT]], ids=["plain", "thinking", "empty-thinking"])
def test_conversations_that_take_turns_keep_their_ends_in_a_full_pool(opening):
    cache = new_cache(None, state=True, snapshots=16, context=65536)
    markers = Markers({TURN}, {THINK, THOUGHT}, THINK, THOUGHT)
    histories, known = [turn(100 + each, 1500) for each in range(5)], [0] * 5
    for number in range(8):
        for each, history in enumerate(histories):
            history += turn(20 + number, 60 + 70 * ((number + each) % 5)) + turn(11, 2)
            thinking, answer = [*[12] * 90, THOUGHT] * (opening == [THINK]), [50 + number] * 140
            assert request(cache, history + opening, thinking + answer, markers) >= known[each]
            known[each] = len(history) if opening else len(history + answer)
            history += answer


def test_a_snapshot_inside_a_page_outlives_the_text_that_first_followed_it():
    cache, opening = PagedCache({None: 4}, 1, 128, lambda *_: None, state_slots=5, snapshots=4), list(range(10, 80))
    write(cache, 0, opening)
    cache.take_snapshot(0, Kind.OPENING)
    for token in range(100, 108):
        assert cache.resume(0, opening + [token] * 50) == 70
        write(cache, 0, [token] * 50)
