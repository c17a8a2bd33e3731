from pathlib import Path

import pytest
from tiny_gguf import write_tiny

import seamline
from seamline.benchmarks import batching, prompt_cache, speculation
from seamline.benchmarks.processes import BenchmarkError


def test_engines_alternate_and_the_peer_gets_its_best_setting(monkeypatch):
    speeds, turns = {"seamline": 90, "-fa on": 30, "-fa off": 20, "-fa on -kvu": 45, "-fa off -kvu": 10}, []

    def timed(work, contender="seamline"):
        turns.append(contender)
        return speeds[contender]

    monkeypatch.setattr(batching, "time_seamline", timed)
    monkeypatch.setattr(batching, "time_llama_cpp", timed)
    row = batching.compare(batching.Workload(Path("m.gguf"), 1, 4, 8, 8), rounds=2)
    assert turns == [*speeds, *reversed(speeds)]
    assert row == ["4", "90.0 (90.0 to 90.0)", "45.0 (45.0 to 45.0)", "-fa on -kvu", "2.00"]


def test_only_decoded_tokens_are_counted(tmp_path, monkeypatch):
    clock = iter([10, 12])
    monkeypatch.setattr(batching, "perf_counter", clock.__next__)
    assert batching.time_seamline(batching.Workload(write_tiny(tmp_path / "m.gguf"), 1, 4, 9, 5)) == 4 * 5 / 2


@pytest.mark.programs
@pytest.mark.parametrize("setting", batching.PEER_SETTINGS)
def test_llama_batched_bench_takes_each_setting(tmp_path, setting):
    assert batching.time_llama_cpp(batching.Workload(write_tiny(tmp_path / "m.gguf"), 1, 4, 9, 5), setting) > 0


def test_speculation_is_timed_only_if_it_gives_the_same_reply(tmp_path):
    task = speculation.Task("Loop", [1, 2, 3], {"max_tokens": 20, "temperature": 0, "ignore_eos": True})
    path = write_tiny(tmp_path / "m.gguf")
    with seamline.load(path) as plain, seamline.load(path, draft=path, draft_tokens=1) as drafting:
        assert speculation.compare(plain, drafting, task, rounds=2)[:3] == ["Loop", "20", "10 of 10"]
        with pytest.raises(BenchmarkError, match="changed the reply"):
            speculation.compare(plain, drafting, task._replace(sampling={"max_tokens": 20}), rounds=1)


@pytest.mark.slow
def test_a_restart_is_timed_in_a_process_that_reads_the_first_ones_prefix(tiny, tmp_path, capsys):
    prompt_cache.main([str(tiny), "-p", "100", "-n", "4", "--rounds", "2", "--disk", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "after 100, of which 99 cached" in printed and "Decode of 4" in printed and not list(tmp_path.iterdir())
