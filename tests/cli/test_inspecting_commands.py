"""`bench`, `check` and `graph`."""

import itertools
import re
import statistics
from types import SimpleNamespace

import pytest
from tiny_gguf import write_tiny

from seamline.engine.profiling import speed
from seamline.engine.session import Session


def test_bench_json_holds_medians(cli, tiny):
    done = cli("bench", tiny, "-p", 16, "-n", 4, "-r", 3, "--json")
    assert (done.status, done.err) == (0, "")
    for phase in ("prefill", "decode"):
        runs = done.json[f"{phase}_runs"]
        assert len(runs) == 3 and done.json[f"{phase}_tps"] == statistics.median(runs) > 0


@pytest.fixture
def one_second_runs(monkeypatch):
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def test_bench_sums_over_sequences_at_a_depth(cli, tiny, monkeypatch, one_second_runs):
    steps, step = [], Session.submit

    def recorded(session, feeds, *rest):
        steps.append([(len(session.cache.tokens[feed.sequence]), len(feed.tokens)) for feed in feeds])
        return step(session, feeds, *rest)

    monkeypatch.setattr(Session, "submit", recorded)
    figures = cli("bench", tiny, "-p", 8, "-n", 2, "-d", 40, "-r", 1, "--parallel", 3, "--json").json
    assert (figures["prefill_tps"], figures["decode_tps"], figures["depth"], figures["parallel"]) == (24, 6, 40, 3)
    assert [(40, 8)] in steps and steps[-2:] == [[(40, 1)] * 3, [(41, 1)] * 3]


def test_bench_gives_each_sequence_its_own_tokens(cli, tiny, monkeypatch):
    fed, step = [], Session.submit
    monkeypatch.setattr(Session, "submit", lambda self, feeds, *rest: fed.extend(feeds) or step(self, feeds, *rest))
    assert cli("bench", tiny, "-p", 8, "-n", 0, "-r", 1, "--parallel", 3).status == 0
    assert len({tuple(feed.tokens) for feed in fed}) == 3  # equal ones would share experts and pages


def test_bench_leaves_out_a_phase_of_no_tokens(cli, tiny, one_second_runs):
    assert cli("bench", tiny, "-p", 0, "-n", 4, "-r", 2).out.split()[:4] == ["decode", "4", "4.0", "tokens/s"]
    assert cli("bench", tiny, "-p", 4, "-n", 0, "--json").json["decode_tps"] is None


@pytest.mark.parametrize("devices", ["cpu", "sim"])
def test_check_passes_a_sound_model(cli, tiny, devices):
    status, out, _ = cli("check", tiny, "--devices", devices, "-p", "Some text")
    assert status == 0 and re.match(r"All \d\d nodes match the reference", out)


def test_check_names_the_node_that_overflows(cli, tmp_path):
    def large_scores(name, array):
        if name in ("blk.1.attn_q.weight", "blk.1.attn_k.weight"):
            array *= 200

    model = write_tiny(tmp_path / "large.gguf", edit=large_scores)
    status, out, _ = cli("check", model, "--devices", "sim", "--skip-passes", "precision")
    assert status == 1
    assert out.splitlines()[-1].startswith("blk.1.scores (scores on sim:0, prefill, unfused) is not finite")
    assert "not finite" not in cli("check", model, "--devices", "sim").out


def test_graph_shows_what_each_pass_did(cli, tiny):
    def after(stage):
        return cli("graph", tiny, "--devices", "sim", "-ngl", 2, "--after", stage).out

    marks = {"precision": "{f32}", "place": " sim:0 ", "fuse": "= attention", "split": "= transfer", "memory": " @ "}
    for before, stage in itertools.pairwise(["build", *marks]):
        assert marks[stage] in after(stage) and marks[stage] not in after(before)


def test_graph_of_one_layer_and_phase(cli, tiny):
    title, _, *lines = cli("graph", tiny, "--layer", 1, "--phase", "decode", "-np", 2).out.splitlines()
    assert title.startswith("# llama, layer 1, decode, after split; T <= 2, ")
    assert lines and all(line.startswith("%blk.1.") for line in lines)
    assert cli("graph", tiny, "--dot").out.startswith("digraph ")


def test_graph_warns_of_a_plan_that_does_not_fit(cli, tiny):
    status, out, err = cli("graph", tiny, "--devices", "cpu@1KiB")
    assert status == 0 and "\nreturn %" in out and "does not fit" in err
