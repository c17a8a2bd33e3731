"""The pool's decisions, with models that are only their sizes."""

import asyncio
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from seamline.backends.devices import open_devices
from seamline.engine.local_models.budgets import Budgets
from seamline.errors import ModelFileError
from seamline.options import Options
from seamline.server.models import pool as pools
from seamline.server.models.keep_alive import seconds_of
from seamline.server.refusals import ApiError
from seamline.server.service import Service
from seamline.server.settings import Entry, Settings


class Pretended(Budgets):
    def __init__(self, needs):
        super().__init__(open_devices("sim@100B,reference@100B"))
        self.needs, self.loaded, self.events, self.broken = needs, set(), [], set()

    def plan(self, name, options, is_alone):
        def load():
            if name in self.broken:
                raise ModelFileError(f"/home/someone/{name} is damaged.")
            self.loaded.add(name)
            self.events.append(f"+{name}")
            for device in self.limits:
                assert sum(self.needs[each].get(device, 0) for each in self.loaded) <= 100
            return SimpleNamespace(close=lambda: (self.loaded.remove(name), self.events.append(f"-{name}")))

        need = self.needs[name]
        facts = {"fits": self.hold([need]), "context": 1, "choices": [], "refusal": lambda: "too large"}
        plan = SimpleNamespace(trial=SimpleNamespace(used=need.get), device_names=need, **facts)
        return SimpleNamespace(
            plan=plan, load=load, model=SimpleNamespace(purpose="generation", projector=None, predicts=True)
        )


@pytest.fixture
def run(monkeypatch):
    """Runs a scenario that gets `held(name)`, and the loads and unloads so far."""
    monkeypatch.setattr(pools, "collect_garbage", bool)

    def run(scenario, most=0, broken=(), **sizes):
        budgets = Pretended({n: size if isinstance(size, dict) else {"reference": size} for n, size in sizes.items()})
        budgets.broken = broken
        services = [Service(Entry(name, name, Options(), {}, {}), Settings(), None) for name in sizes]
        pool = pools.Pool(services, False, most, bool)
        pool.budgets = budgets

        @asynccontextmanager
        async def held(name):
            async with pool.holding(pool.named(name), lambda ticket: asyncio.wait([ticket])):
                assert name in budgets.loaded
                yield
                assert name in budgets.loaded

        pool.open()
        try:
            asyncio.run(asyncio.wait_for(scenario(held, pool), 60))
            return " ".join(budgets.events)
        finally:
            pool.close()

    return run


def in_turn(names):
    async def scenario(held, pool):
        for name in names:
            async with held(name):
                pass

    return scenario


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def use(held, name, done):
    async with held(name):
        done.append(name)


def test_the_least_recently_used_leaves(run):
    assert run(in_turn("abacb"), a=40, b=40, c=40) == "+a +b -b +c -a +b"


def test_only_those_leave_whose_room_is_needed(run):
    assert run(in_turn("abcd"), a={"sim:0": 90}, b=10, c=60, d=60) == "+a +b +c -c +d"


def test_a_count_limits_them_too(run):
    assert run(in_turn("abc"), most=2, a=1, b=1, c=1) == "+a +b -a +c"


@pytest.mark.parametrize(("name", "code"), [("huge", "model_does_not_fit"), ("bad", "model_load_failed")])
def test_a_model_that_fails_disturbs_no_other(run, name, code):
    async def scenario(held, pool):
        for _ in range(2):
            await use(held, "a", [])
            with pytest.raises(ApiError) as raised:
                await use(held, name, [])
            assert raised.value.code == code and "someone" not in str(raised.value)

    assert run(scenario, broken=["bad"], a=40, huge=101, bad=40) == "+a"


def test_an_idle_model_leaves_before_an_older_busy_one(run):
    async def scenario(held, pool):
        async with held("a"):
            await in_turn("bc")(held, pool)

    assert run(scenario, a=40, b=40, c=40) == "+a +b -b +c"


@pytest.mark.parametrize("gives_up", [False, True])
def test_later_requests_for_a_busy_model_wait_behind_one_that_needs_its_room(run, gives_up):
    async def scenario(held, pool):
        done = []
        async with held("a"):
            waiting = asyncio.ensure_future(use(held, "b", done))
            await until(lambda: pool.named("a").is_leaving)
            later = [asyncio.ensure_future(use(held, "a", done)) for _ in range(3)]
            await until(lambda: len(pool.named("a").waiting) == 3)
            if gives_up:
                waiting.cancel()
                await asyncio.gather(*later)
        await asyncio.gather(*later)
        assert "".join(done) == ("aaa" if gives_up else "baaa")

    assert run(scenario, a=60, b=60) == ("+a" if gives_up else "+a -a +b -b +a")


@pytest.mark.parametrize("seed", range(5))
def test_requests_that_come_and_go_at_random_all_end(run, seed):
    rng = random.Random(seed)

    async def scenario(held, pool):
        async def request(name):
            async with held(name):
                pool.named(name).idle_seconds = rng.choice([None, 0])
                await asyncio.sleep(rng.random() / 500)

        tasks = []
        for _ in range(200):
            tasks.append(asyncio.ensure_future(request(rng.choice("abcde"))))
            await asyncio.sleep(rng.random() / 1000)
            if rng.random() < 0.3:
                rng.choice(tasks[-5:]).cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() or task.result() is None for task in tasks)
        assert not any(each.requests or each.waiting for each in pool.residents.values())

    assert "-" in run(scenario, a=30, b=50, c=90, d={"sim:0": 70, "reference": 10}, e={"sim:0": 40})


@pytest.mark.parametrize(
    ("value", "seconds"), [(0, 0), (1.5, 1.5), ("90", 90), ("1h30m", 5400), ("500ms", 0.5), (-1, None), ("-1m", None)]
)
def test_keep_alive_is_read_as_ollama_reads_it(value, seconds):
    assert seconds_of(value) == seconds


@pytest.mark.parametrize("value", [True, "", "soon", "5 m", "1h30", [], {}])
def test_any_other_keep_alive_is_refused(value):
    with pytest.raises(ApiError, match="keep_alive is"):
        seconds_of(value)
