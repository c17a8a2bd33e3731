import pytest

from seamline.benchmarks import images


def test_engines_alternate_and_the_peer_gets_its_best_setting():
    turns = []

    def timer(name, seconds):
        return lambda: turns.append(name) or images.Timing(seconds, 64, 7)

    timers = {"on": timer("on", 6), "off": timer("off", 3), images.OURS: timer(images.OURS, 2)}
    assert images.race(timers, rounds=2) == ["64", "2.00", "3.00", "off", "yes", "1.50"]
    assert turns == [*timers, *reversed(timers)]


def test_unlike_numbers_of_tokens_are_not_compared():
    timers = {"on": lambda: images.Timing(6, 64, 7), images.OURS: lambda: images.Timing(2, 32, 7)}
    with pytest.raises(images.BenchmarkError, match=r"32 tokens of the picture, and llama\.cpp 64"):
        images.race(timers, rounds=1)
