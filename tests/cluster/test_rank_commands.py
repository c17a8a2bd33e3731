"""The commands over real ranks, and what happens to all when one of them fails."""

import json
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import httpx
import pytest
from launching import PATIENCE, free_port, separate_ranks, torchrun
from tiny_gguf import LLAMA, write_tiny

import seamline
from seamline.benchmarks.shapes import write_shape

TIMEOUT = 4
ENDLESS = ("--raw", "-p", "Once", "--ignore-eos", "--temp", "1", "-c", "100000", "-t", "1", "-ts", "1,1,1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model") / "tiny.gguf", replace(LLAMA, context=100000))


def errors(rank):
    return [line for line in rank.stderr.splitlines() if not line.startswith(("note: ", "warning: "))]


def test_run_on_two_nodes_prints_one_process_s_reply_on_the_first(model, tmp_path):
    with seamline.load(model, context=64) as llm:
        expected = llm.generate("Once", max_tokens=20, temperature=0, ignore_eos=True).text
    flags = ("--raw", "-p", "Once", "-n", "20", "--temp", "0", "--ignore-eos", "--devices", "cpu@720KiB")
    copy = shutil.copy(model, tmp_path / "copy.gguf")
    node = partial(torchrun, tmp_path, 1, "-m", "seamline", "run", nodes=2, port=free_port(), PYTHONUTF8="1")
    with node(model, *flags, "-c", "64") as first, node(copy, *flags, "-c", "99", node=1) as second:
        assert (first.status(), second.status()) == (0, 0), first.stderr
    assert first.stdout.split() == expected.split() != []
    assert "2 of 2 ranks used for layers" in first.stderr
    assert second.stdout == ""
    assert "warning: rank 1 takes context from rank 0: it is 64, not 99" in second.stderr


@pytest.mark.slow
def test_plan_gathers_what_each_rank_s_own_flags_offer(model, tmp_path):
    common = ("plan", model, "--json", "-c", "64", "--devices")
    with separate_ranks(tmp_path, (*common, "cpu@200KiB"), (*common, "cuda@1GiB,cpu@2GiB")) as (front, other):
        assert (front.status(), other.status()) == (1, 0), front.stderr  # rank 0 is too small even for the embedding
    found = [(d["name"], d["budget"], d["layers"]) for d in json.loads(front.stdout)["devices"]]
    assert found == [("rank0/cpu", 200 << 10, 0), ("rank1/cuda:0", 1 << 30, 3), ("rank1/cpu", 2 << 30, 0)]
    assert other.stdout == other.stderr == ""


def test_a_rank_with_another_file_is_named_by_all(model, tmp_path):
    def one_weight(name, data):
        data.flat[33] += name == "blk.1.ffn_up.weight"

    other = write_tiny(tmp_path / "tiny.gguf", replace(LLAMA, context=100000), one_weight)
    with separate_ranks(tmp_path, ("run", model, "-p", "Hi"), ("run", other)) as ranks:
        assert [rank.status() for rank in ranks] == [1, 1]
    for rank in ranks:
        (error,) = errors(rank)
        assert error.startswith(f"error: rank 1 has another model than rank 0: its {other} has the digest")
        assert rank.stdout == ""


@pytest.mark.parametrize(
    ("victim", "blow", "verdict"),
    [
        (1, signal.SIGSTOP, f"rank 1 has not answered for {TIMEOUT} seconds"),
        (0, signal.SIGKILL, "rank 0 has died"),
    ],
)
@pytest.mark.slow
def test_a_rank_that_is_killed_or_stopped_in_mid_reply_ends_all(model, tmp_path, victim, blow, verdict):
    with separate_ranks(tmp_path, *[("run", model, *ENDLESS)] * 3, SEAMLINE_RANK_TIMEOUT=str(TIMEOUT)) as ranks:
        ranks[0].wait_until(lambda: len(ranks[0].stdout) > 20)
        ranks[victim].popen.send_signal(blow)
        for rank in ranks[:victim] + ranks[victim + 1 :]:
            assert rank.status() == 1, rank.stderr
            (error,) = errors(rank)
            assert error.startswith(f"error: {verdict}")
        if sys.platform == "linux":  # where even a stopped one does not stay behind
            assert ranks[victim].status() == -signal.SIGKILL


@pytest.mark.slow
def test_a_server_outlasts_idleness_and_answers_503_when_a_rank_dies(model, tmp_path):
    command = ("serve", model, "--port", "0", "-c", "100000", "-t", "1", "-ts", "1,1")
    with separate_ranks(tmp_path, command, command, SEAMLINE_RANK_TIMEOUT=str(TIMEOUT)) as (front, other):
        front.wait_until(lambda: "/v1" in front.stderr)
        url = re.search(r"http://127\.0\.0\.1:\d+", front.stderr)[0]
        before = sum(other.popen.cpu_times()[:2])
        time.sleep(TIMEOUT + 2)
        assert sum(other.popen.cpu_times()[:2]) - before < 0.3  # a rank that polled would use seconds
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client, ThreadPoolExecutor() as pool:
            request = {"prompt": "Once", "ignore_eos": True}
            assert client.post("/v1/completions", json=request | {"max_tokens": 3}).status_code == 200
            endless = [pool.submit(client.post, "/v1/completions", json=request | {"max_tokens": 30000}) for _ in "ab"]
            front.wait_until(lambda: re.search(r"^seamline_sequences_running 2", client.get("/metrics").text, re.M))
            other.popen.kill()
            for response in (future.result() for future in endless):
                assert response.status_code == 503
                assert response.json()["error"]["message"].startswith("rank 1 has died")
        assert front.status() == 1
        assert errors(front)[-1].startswith("error: rank 1 has died")


@pytest.mark.slow
def test_a_server_with_no_request_ends_with_its_cluster(model, tmp_path):
    command = ("serve", model, "--port", "0", "-c", "64", "-t", "1", "-ts", "1,1")
    with separate_ranks(tmp_path, command, command) as (front, other):
        front.wait_until(lambda: "/v1" in front.stderr)
        other.popen.kill()
        assert front.status() == 1
        assert errors(front)[2:] == ["error: rank 1 has died, or its connection was cut. Start all the ranks again."]


@pytest.mark.slow
def test_under_torchrun_a_killed_rank_is_named_before_the_others_are_stopped(model, tmp_path):
    with torchrun(tmp_path, 3, "-m", "seamline", "run", model, *ENDLESS) as launch:
        launch.wait_until(lambda: len(launch.stdout) > 20)
        ranks = {process.environ()["RANK"]: process for process in launch.popen.children()}
        ranks["2"].kill()
        assert launch.status() != 0
        assert not [process for process in ranks.values() if process.is_running()]
    assert launch.stderr.count("error: rank 2 has died") == 2


@pytest.mark.slow
def test_a_rank_s_resident_memory_is_its_own_part(tmp_path):
    write_shape("qwen3-0.6b", "Q8_0", model := tmp_path / "large.gguf")
    options = {"context": 256, "batch": 32, "threads": 1, "tensor_split": "1,1,0"}
    part = seamline.plan(model, devices="rank2/cpu", parallel=4, **options).to_dict()["devices"][1]
    command = (
        "serve",
        model,
        "--port",
        "0",
        *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()),
    )
    with separate_ranks(tmp_path, *[command] * 3) as (front, loaded, empty):
        front.wait_until(lambda: "/v1" in front.stderr)
        more = loaded.popen.memory_info().rss - empty.popen.memory_info().rss
    slack = 64 << 20  # LLVM, and the kernels
    assert 3 * slack < part["weights"] < more + (8 << 20)
    assert more < part["weights"] + part["cache"] + part["compute"] + slack
