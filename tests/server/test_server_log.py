"""What the server says of a request: its line in the log, its timings, and the fields that it ignored."""

import re
import subprocess
import sys

import httpx
import pytest
from server_support import CHAT, PRINTABLE, until, user
from tiny_gguf import some_tokens

from seamline.server.request_log import RequestLog

SHORT = {"max_tokens": 9, "seed": 5, "logit_bias": PRINTABLE}
LINE = (
    r"POST /completions 200 \| prompt (\d+) tokens, (\d+) cached, [\d.]+/s \| new 9 tokens, [\d.]+/s "
    r"\| first token after [\d.]+ s(.*)"
)


def test_a_line_for_each_request_says_where_a_long_prefix_was_lost(server):
    prompts = [f"Private, at {hour}:00. " + "".join(map(str, range(170))) for hour in ("09", "09", "10")]
    for prompt in prompts:
        server.ok("/completions", prompt=prompt, **SHORT)
    lines = until(lambda: len(found := re.findall(LINE, server.log)) == 3 and found)
    assert lines == [
        ("419", "0", ""),
        ("419", "418", ""),
        ("419", "12", " | differs from an earlier prompt at token 12"),
    ]
    assert "Private" not in server.log


def test_only_a_prompt_that_rejoins_an_earlier_one_was_almost_reused():
    log, text = RequestLog(print), some_tokens(2000)
    assert log.near_miss(text) is None
    assert log.near_miss(text + some_tokens(500, 1)) is None
    assert log.near_miss(text[:40] + some_tokens(2000, 2)) is None
    assert log.near_miss([*text[:700], 300, 301, *text[701:]]) == 700


def test_replies_carry_timings(server):
    fields = {"messages": user("%" * 50), **SHORT}
    cold, warm, declined = (server.ok(CHAT, **fields, cache_prompt=reuse)["timings"] for reuse in (False, True, False))
    assert [(each["cache_n"], each["prompt_n"]) for each in (cold, warm, declined)] == [(0, 68), (67, 1), (0, 68)]
    assert cold["prompt_per_second"] == pytest.approx(68_000 / cold["prompt_ms"])
    assert (cold["predicted_n"], cold["predicted_per_second"]) == (9, pytest.approx(8000 / cold["predicted_ms"]))

    def counts(**more):
        return [
            each["timings"]["predicted_n"]
            for each in server.ok(CHAT, **fields, stream=True, **more)
            if "timings" in each
        ]

    assert (counts(), counts(timings_per_token=True)) == ([9], [*range(1, 10), 9])


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_field_is_named_in_a_header_and_logged_once(server, stream):
    known = {"messages": user("Hi"), "stream": stream, "keep_alive": -1, "user": "u", **SHORT}
    assert "x-seamline-ignored" not in server.post(CHAT, **known).headers
    response = server.post(CHAT, **known, **{"novel": 1, "é\r\nx: y": 1, "verbosity": "low"})
    assert response.status_code == 200
    assert response.headers["x-seamline-ignored"] == "novel, %C3%A9%0D%0Ax:%20y, verbosity"
    many = server.post(CHAT, **known, **{f"{n}{'x' * 999}": 1 for n in range(500)})
    assert len(many.headers["x-seamline-ignored"]) < 1100
    until(lambda: "field 15xxx" in server.log)
    assert server.log.count("ignores the field novel.") == 1


@pytest.mark.slow
def test_a_log_that_nobody_reads_does_not_stop_the_server(tiny):
    command = [sys.executable, "-m", "seamline", "serve", tiny, "--port", "0", "-t", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "Serving" in line).split()[-1]
            with httpx.Client(timeout=60, trust_env=False) as http:
                for _ in range(2000):
                    assert http.post(f"{url}/completions", json={"prompt": "a", "max_tokens": 1}).status_code == 200
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
