"""The logic of `python -m benchmarks.cpu`, on made-up figures. Nothing here judges a real speed."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from statistics import median
from xml.etree import ElementTree

import pytest
from gguf import GGUFReader
from tiny_gguf import HYBRID, write_tiny

import seamline
from seamline.benchmarks import ik_llama_cpp
from seamline.benchmarks.cpu import command, contest, further_peers, speed_rows, worker
from seamline.benchmarks.cpu.chart import chart
from seamline.benchmarks.cpu.engines import LLAMA_CPP, OURS, Setup, seamline_timer
from seamline.benchmarks.cpu.files import weights_of
from seamline.benchmarks.cpu.markdown import markdown
from seamline.benchmarks.cpu.results import Machine, Results
from seamline.benchmarks.cpu.targets import verdicts
from seamline.benchmarks.processes import BenchmarkError
from seamline.benchmarks.shapes import Shape, write_shape
from seamline.engine.session import Session
from seamline.models.common.step import STATE_STORES

SHAPE = Shape("llama", 1, 256, 256, 4, 2, 64, 300, 512, 1e4)
MiB = 1 << 20


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "tiny.gguf"
    write_shape(SHAPE, "Q8_0", path, fill=True)
    return path


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("targets") / "hybrid.gguf", replace(HYBRID, context=512))


def duel(prefill=2.0, decode=1.5, **more):
    """llama.cpp's medians are 100 and 10, and ours are these multiples of them. The means are far from the medians."""
    return {
        "tokens": {"prefill": 512, "decode": 64},
        "prefill": {OURS: [1, 100 * prefill, 9999], LLAMA_CPP: [100, 99, 5000]},
        "decode": {OURS: [10 * decode], LLAMA_CPP: [10]},
        **more,
    }


def speed(prefill=2.0, decode=1.5, parameters=2e9, mistral=None):
    figures = duel(prefill, decode, parameters=parameters, bytes_per_token=1e9, read_bandwidth=[5e9, 20e9, 21e9])
    figures["prefill"] |= {"mistral.rs": [mistral]} if mistral else {}
    figures["decode"] |= {"mistral.rs": [5]} if mistral else {}
    return figures | {"failures": {}}


def judged(rows, isa="avx2"):
    return {each.work: (each.measured, each.met) for each in verdicts(Results(Machine("CPU", isa, 2), rows))}


def test_turns_alternate_and_a_costly_phase_keeps_only_llama_cpps_better_setting(monkeypatch):
    monkeypatch.setattr(contest, "_SETTLE_SECONDS", 0)
    turns = []

    def timer(name, prefill, decode):
        speeds = {"prefill": iter(prefill), "decode": iter(decode)}
        return lambda phase: turns.append(f"{phase[0]}:{name}") or next(speeds[phase])

    theirs = {"on": timer("on", [20, 21, 22], [900, 100, 100]), "off": timer("off", [10], [200, 300, 400])}
    match = contest.Contest(timer("us", [1, 2, 3], [4, 5, 6]), theirs, {"prefill": 512, "decode": 64})
    for _ in range(3):
        match.play_round()
    assert " ".join(turns) == ("p:us p:on p:off d:us d:on d:off p:on p:us d:off d:on d:us p:us p:on d:us d:on d:off")
    figures = match.figures()
    assert figures["flash_attention"] == {"prefill": "on", "decode": "off"}
    assert figures["prefill"] == {OURS: [1, 2, 3], LLAMA_CPP: [20, 21, 22]}
    assert figures["decode"] == {OURS: [4, 5, 6], LLAMA_CPP: [200, 300, 400]}


@pytest.mark.parametrize(("isa", "met"), [("avx2", True), ("neondot", True), ("avxvnni", False), ("avx512vnni", False)])
def test_prefill_targets_depend_on_vnni(isa, met):
    table = judged({"speed": {"a": speed(prefill=1.2), "b": speed(prefill=4.8)}}, isa)
    assert table["Prefill of 512, geometric mean"] == ("2.40× (2 files, not the usual 8)", met)
    assert table["Prefill of 512, every file"] == ("1.20× (a, the worst of 2)", met)


def test_bandwidth_and_mistral_rs_are_judged_only_on_the_files_that_they_concern():
    row = {"small": speed(decode=0.1, parameters=1e8), "b": speed(decode=1.6, mistral=200), "c": speed(decode=1.9)}
    table = judged({"speed": row})
    assert table["Decode's share of the read bandwidth, from 0.6B up"] == ("80% (b, the worst of 2)", False)
    assert table["Decode's share of the read bandwidth, below that"] == ("5% (small)", False)
    assert table["Prefill of 512 against mistral.rs, every file that it runs"] == ("1.00× (b)", False)


def with_ik(figures, lead):
    for phase in ("prefill", "decode"):
        figures[phase]["ik_llama.cpp"] = [median(figures[phase][OURS]) / lead]
    return figures


def test_the_row_avx2_has_the_targets_of_a_processor_without_vnni():
    row = {"m": with_ik(speed(prefill=1.6, decode=1.7), 1.7)}
    table = judged({"speed": row, "avx2": row}, "avx512vnni")
    for work in ("Prefill of 512, geometric mean", "Prefill of 512 against ik_llama.cpp, geometric mean"):
        assert (table[work][1], table[f"On AVX2: {work}"][1]) == (False, True)
    assert table["On AVX2: Decode's share of the read bandwidth, from 0.6B up"] == ("85% (m)", False)


def test_the_row_avx2_holds_every_engine_to_it_and_leaves_out_those_that_cannot_be_held(tiny, monkeypatch):
    held = {}

    def engine(name, timers):
        return lambda setup, *_: held.update({name: setup.avx2_only}) or nullcontext(timers)

    def ik_build(name, tree, options, targets):
        held["ik"] = "-DGGML_NATIVE=ON" not in options and "-DGGML_AVX2=ON" in options
        return tiny.parent

    monkeypatch.setattr(speed_rows, "seamline_timer", engine("ours", lambda phase: 2))
    monkeypatch.setattr(speed_rows, "llama_cpp_timers", engine("theirs", {"on": lambda phase: 1}))
    monkeypatch.setattr(ik_llama_cpp, "cmake_build", ik_build)
    monkeypatch.setattr(
        further_peers, "run", lambda *_: json.dumps([{"n_prompt": n, "samples_ts": [1]} for n in (0, 9)])
    )
    figures = speed_rows.avx2(tiny, speed_rows.Settings(1, rounds=1, peers=list(further_peers.FURTHER_PEERS)))
    assert held == {"ours": True, "theirs": True, "ik": True}
    assert (list(figures["prefill"]), figures["failures"]) == ([OURS, LLAMA_CPP, "ik_llama.cpp"], {})


@pytest.mark.parametrize("row", ["speed", "avx2"])
def test_a_peer_that_cannot_be_built_stops_the_run_before_it_measures(row, tiny, tmp_path, monkeypatch):
    def no_compiler(*_):
        raise BenchmarkError("no compiler")

    monkeypatch.setattr(ik_llama_cpp, "cmake_build", no_compiler)
    monkeypatch.setattr(Machine, "here", lambda threads: Machine("CPU", "avx512vnni", threads))
    monkeypatch.setitem(command.ROWS, row, command.Row(lambda *_: pytest.fail("measured"), [str(tiny)]))
    with pytest.raises(SystemExit, match=r"no compiler\nik_llama\.cpp cannot be set up here"):
        command.main(["--rows", row, "--peers", "ik_llama.cpp", "--json", str(tmp_path / "figures.json")])


def other_rows(good):
    margin = 1.02 if good else 0.98
    kl = {"llama_cpp": 0.004, "tokens": 9}
    steps = {"1": [1], "4": [1.2 / margin], "8": [1.5 / margin]}
    return {
        "speed": {
            "m": with_ik(speed(1.5 * margin, 1.85 if good else 1.04, mistral=150), 1.6 * margin),
            "tiny": speed(1.5 * margin, 1.65 if good else 1.04, parameters=1e8),
        },
        "types": {"m": with_ik(speed(1.3 * margin, 1.3 * margin), margin)},
        "families": {"m": duel(1.8 * margin, 1.4 * margin)},
        "long-f16": {"m": duel(2 * margin, 2 * margin, depth=32768)},
        "long-q8_0": {"m": duel(2 * margin, 2 * margin, depth=32768)},
        "steps": {"m": {"seconds": steps, "limits": {"1": [1], "4": [1], "8": [1.2]}}},
        "dense": {"m": {"share": [0.85 * margin]}},
        "experts": {"m": {"share": [0.75 * margin]}},
        "depth-f16": {"m": duel(1.5 * margin, 1.5 * margin, depth=4096)},
        "depth-q8_0": {"m": duel(1.5 * margin, 1.5 * margin, depth=4096)},
        "hybrid": {"m": duel(2 * margin, 1.4 * margin, shares={"linear": 0.7, "recur": 0.1, "convolve": 0.1 / margin})},
        "hybrid-depth": {"m": duel(2 * margin, 1.4 * margin, depth=8192)},
        "busy": {"m": {"quiet": duel(decode=2), "busy": duel(decode=0.8 * margin)}},
        "start": {"m": {"warm": [0.6 / margin], LLAMA_CPP: [0.2], "cold": [10 / margin]}},
        "memory": {"m": {"planned": 900 * MiB, "peak": (900 + 250 / margin) * MiB}},
        "python": {"m": {"share": [0.05 / margin]}},
        "kl": {"m": {"kl": kl | {"seamline": 0.005 / margin}}},
        "high": {"m": duel(decode=margin, kl=kl | {"seamline": 0.0004 / margin})},
    }


def test_each_target_is_met_on_one_side_of_its_bound_missed_on_the_other_and_never_assumed():
    assert [work for work, (_, met) in judged(other_rows(True)).items() if not met] == []
    assert [work for work, (_, met) in judged(other_rows(False)).items() if met is not False] == [
        "Prefill of 512, every file"  # its bound is lower than the mean's
    ]
    for good in (True, False):
        with_vnni = judged(other_rows(good), "avx512vnni")
        assert [with_vnni[f"A step of {count} tokens over a step of one"][1] for count in (4, 8)] == [good, good]
    assert set(judged({}).values()) == {("", None)}


def test_the_tables_show_losses_other_sizes_and_peers_that_fail():
    rows = other_rows(False)
    rows["depth-f16"]["m"]["depth"] = 100
    rows["speed"]["n"] = speed() | {"failures": {"mistral.rs": "mistral.rs ended:\nno such architecture"}}
    text = markdown(Results(Machine("CPU", "avx2", 2), rows))
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["Decode at depth 100, f16 cache", "at least 1.50×", "1.47× (m)", "**missed**"] in lines
    assert ["m", "147", "**1.47** (0.0–2.0)", "1.57", "0.98", "10.4", "**1.04**", "1.57", "2.08", "52%"] in lines
    assert ["n", "200", "**2.00** (0.0–2.0)", "", "fails", "15.0", "**1.50**", "", "fails", "75%"] in lines
    assert ["m, at depth 8192", "196", "**1.96** (0.0–2.0)", "", "", "13.7", "**1.37**", "", "", ""] in lines
    assert ["m", "8", "1530.6", "1.53", "1.28"] in lines
    assert "- n: mistral.rs ended: no such architecture" in text
    assert "the native figures are also those for AVX2" in text


def test_the_charts_bars_are_to_scale_and_names_stay_text():
    drawn = ElementTree.fromstring(chart(Results(Machine("A&B", "avx2", 2), {"speed": {"<b>": speed(mistral=50)}})))
    ours, theirs, mistral = [float(bar.get("width")) for bar in drawn if bar.get("class") == "bar"][:3]
    assert (ours / theirs, mistral / theirs) == pytest.approx((2, 0.5))
    assert {"<b>", "200 (2.00×)", "mistral.rs"} <= {part.text for part in drawn}


@pytest.mark.parametrize("tied", [False, True])
def test_a_token_reads_neither_an_unused_embedding_nor_idle_experts(tmp_path, tied):
    shape = replace(SHAPE, tied=tied, extra_keys={"expert_count": 8, "expert_used_count": 2})
    write_shape(shape, "Q8_0", tmp_path / "m.gguf")
    tensors = GGUFReader(tmp_path / "m.gguf").tensors
    row = 256 // 32 * 34
    unread = 6 * 3 * 256 * row + (0 if tied else 299 * row)
    weights = weights_of(tmp_path / "m.gguf")
    assert weights.bytes_per_token == sum(tensor.n_bytes for tensor in tensors) - unread
    assert weights.parameters == sum(tensor.n_elements for tensor in tensors)


@pytest.mark.parametrize(("model", "depth"), [("tiny", 70), ("hybrid", 64)])
def test_our_turns_start_from_the_depth_which_is_filled_once(model, depth, request, monkeypatch):
    fed, submit = [], Session.submit

    def recorded(session, feeds, *rest):
        fed.append((len(session.cache.tokens[0]), len(feeds[0].tokens)))
        return submit(session, feeds, *rest)

    monkeypatch.setattr(Session, "submit", recorded)
    with seamline_timer(Setup(request.getfixturevalue(model), 1, prompt=40, generate=2, depth=depth)) as timer:
        fed.clear()
        for phase in ("prefill", "decode", "prefill") * 12:  # more snapshots than the pool holds
            timer(phase)
    assert fed == [(depth, 40), (depth, 1), (depth + 1, 1), (depth, 40)] * 12


def test_our_prefill_stores_as_many_states_as_a_request_does(hybrid, monkeypatch):
    stored, prepare = [], Session.prepare

    def recorded(*arguments):
        inputs, sizes = prepare(*arguments)
        stored.append([token for token, slot in enumerate(inputs[STATE_STORES]) if slot >= 0])
        return inputs, sizes

    monkeypatch.setattr(Session, "prepare", recorded)
    with seamline.load(hybrid, devices="cpu") as llm:
        llm.generate([7] * 300, max_tokens=1)
    requested = stored[0]
    with seamline_timer(Setup(hybrid, 1, prompt=300, generate=2)) as timer:
        timer("prefill")
    assert stored[-1] == requested and len(requested) > 1


@pytest.fixture
def measured(tiny, tmp_path, monkeypatch):
    """Runs the command on a row that only notes its calls, and whose third call is interrupted."""
    calls = []

    def measure(file, settings):
        calls.append(file.name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return {"planned": 0, "peak": len(calls) * MiB}

    def run(*flags):
        command.main(["--rows", "memory", "--json", str(tmp_path / "figures.json"), "-t", "1", *flags])
        return calls

    monkeypatch.chdir(tmp_path)
    for name in "abc":
        (tmp_path / name).touch()
    monkeypatch.setitem(command.ROWS, "memory", command.Row(measure, ["a", "b", "c"]))
    return run


def test_an_interrupted_run_resumes_and_one_figure_can_be_redone(measured, tmp_path, capsys):
    with pytest.raises(SystemExit, match="goes on from"):
        measured()
    assert measured() == ["a", "b", "c", "c"]
    assert measured("--files", "b", "--redo")[4:] == ["b"]
    saved = json.loads((tmp_path / "figures.json").read_text())["rows"]["memory"]
    assert {name: own["peak"] // MiB for name, own in saved.items()} == {"a": 1, "b": 5, "c": 4}
    assert "5 MiB (b, the worst of 3)" in capsys.readouterr().out


def test_figures_of_other_threads_are_not_mixed_in_and_another_file_is_not_overwritten(measured, tmp_path):
    measured("--files", "a")
    with pytest.raises(SystemExit, match=r"1 thread, and this is .* 3 threads"):
        measured("-t", "3")
    (tmp_path / "figures.json").write_text("[1]")
    with pytest.raises(SystemExit, match="holds no saved figures"):
        measured()
    assert (tmp_path / "figures.json").read_text() == "[1]"


@pytest.mark.parametrize(
    ("then", "message"), [("exit('no luck')", "peer ended with status 1: no luck"), ("input(); input()", "no answer")]
)
def test_a_peer_that_dies_or_hangs_is_reported(monkeypatch, then, message):
    script = f"print('chatter\\nanswer ready', flush=True); {then}"
    with worker.worker("peer", sys.executable, "-c", script) as ask, pytest.raises(BenchmarkError, match=message):
        monkeypatch.setattr(worker, "_PATIENCE_SECONDS", 0.2 if "input" in then else 600)
        ask("prefill")


@pytest.mark.programs
def test_the_real_rows_run_and_a_failing_peer_does_not_stop_them(tiny, tmp_path, monkeypatch, capsys):
    def fails(setup):
        raise BenchmarkError("it cannot")

    monkeypatch.setitem(further_peers.FURTHER_PEERS, "mistral.rs", fails)
    monkeypatch.setitem(further_peers.PREPARATIONS, "mistral.rs", lambda: None)
    monkeypatch.setattr(
        "seamline.benchmarks.cpu.engines._filled_cache_name", lambda s, on: tmp_path / f"{s.cache_type}{on}"
    )
    rows = ["speed", "depth-f16", "depth-q8_0", "busy", "memory", "types", "steps", "dense", "start"]
    flags = ["-t", "1", "-p", "16", "-n", "4", "-d", "40", "--rounds", "2", "--peers", "mistral.rs"]
    command.main(["--rows", *rows, "--files", str(tiny), "--json", str(tmp_path / "figures.json"), *flags])
    saved = {row: files[str(tiny)] for row, files in Results.read(tmp_path / "figures.json").rows.items()}
    assert list(saved) == rows and "- tiny: it cannot" in capsys.readouterr().out
    for figures in (saved["speed"], saved["depth-f16"], saved["depth-q8_0"], saved["busy"]["busy"]):
        assert [len(figures["decode"][engine]) for engine in (OURS, LLAMA_CPP)] == [2, 2]
    assert len(saved["speed"]["read_bandwidth"]) == 2
    assert saved["memory"]["peak"] > saved["memory"]["planned"] > 0
    assert list(saved["steps"]["seconds"]) == ["1", "4", "8", "16", "32"] and len(saved["dense"]["share"]) == 2
    assert [len(seconds) for seconds in saved["start"].values()] == [2, 2, 2]


@pytest.mark.programs
def test_the_hybrids_rows_run(hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr("seamline.benchmarks.cpu.engines._filled_cache_name", lambda _, on: tmp_path / on)
    flags = ["-t", "1", "-p", "16", "-n", "4", "-d", "40", "--rounds", "2", "--json", str(tmp_path / "figures.json")]
    command.main(["--rows", "hybrid", "hybrid-depth", "--files", str(hybrid), *flags])
    shallow, deep = (files[str(hybrid)] for files in Results.read(tmp_path / "figures.json").rows.values())
    assert sum(shallow["shares"].values()) == pytest.approx(1) and shallow["shares"]["recur"] > 0
    assert (deep["depth"], len(deep["decode"][LLAMA_CPP])) == (40, 2)
