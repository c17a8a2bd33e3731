import signal

import pytest
from prompt_cache_support import entries
from server_support import started, until
from tiny_gguf import some_tokens

import seamline

RUN = ("--raw", "-p", "x" * 70, "-n", 3, "--temp", 0)


def test_run_leaves_its_prefix_and_the_next_gives_the_same_reply(cli, tiny, tmp_path):
    first, second = (cli("run", tiny, *RUN, "--prompt-cache", tmp_path, "--prompt-cache-size", "1MiB") for _ in "12")
    assert (first.status, first.out) == (0, second.out) and "up to 1.0 MiB" in first.err
    with seamline.load(tiny, prompt_cache=tmp_path) as llm:
        assert llm.generate("x" * 70, max_tokens=1).cached_tokens >= 69


def test_a_session_file_of_llama_cpp_is_left_alone_and_any_other_file_is_refused(cli, tiny, tmp_path):
    (path := tmp_path / "session.bin").write_bytes(b"nsgg\t\0\0\0")
    status, _, error = cli("run", tiny, *RUN, "--prompt-cache", path, "--prompt-cache-all", "--prompt-cache-ro")
    assert status == 0 and error.count("changes nothing") == 3 and path.read_bytes() == b"nsgg\t\0\0\0"
    status, _, error = cli("run", tiny, *RUN, "--prompt-cache", tiny)
    assert status == 1 and "Name a folder" in error


def test_plan_describes_it_and_bench_says_that_it_has_no_use_for_it(cli, tiny, tmp_path):
    assert "prefixes are kept in" in cli("plan", tiny, "--prompt-cache", tmp_path / "new").out
    status, _, error = cli("bench", tiny, "-p", 40, "-n", 0, "--prompt-cache", tmp_path / "new")
    assert status == 0 and "--prompt-cache changes nothing" in error and not (tmp_path / "new").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_a_server_that_has_read_a_prompt_leaves_it_to_the_next(tiny, tmp_path, ending):
    request, replies = {"prompt": some_tokens(200), "max_tokens": 5, "temperature": 0, "logprobs": 3}, []
    for _ in range(2):
        with started(tiny, "--prompt-cache", tmp_path) as server:
            replies.append(server.http.post("/v1/completions", json=request).json())
            until(lambda: ending == signal.SIGTERM or len(entries(tmp_path, "kv")) == 7)
            server.process.send_signal(ending)
            server.process.wait()
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 199]
    assert replies[0]["choices"] == replies[1]["choices"]
