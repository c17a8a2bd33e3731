"""Real server processes, each on a loopback port that the system chose for it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 180  # seconds; only a failing test waits this long
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PRINTABLE = {str(token): False for token in range(94, 320)}
"""A bias that leaves a tiny model only visible ASCII, so each token is a character and none ends the reply."""
ENDLESS = {"prompt": "a", "logit_bias": PRINTABLE}
LONG_CONTEXT = ("-c", 1 << 17)
"""No test lasts until `ENDLESS` has filled it."""


def user(content):
    return [{"role": "user", "content": content}]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def chunks_of(text):
    events = [event.removeprefix("data: ") for event in text.split("\n\n") if event.startswith("data: ")]
    return [event if event == "[DONE]" else json.loads(event) for event in events]


class Server:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file

    @property
    def log(self):
        return self._log_file.read_text("utf-8")

    def connect(self):
        until(lambda: "Serving" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = int(re.search(r"127\.0\.0\.1:(\d+)/v1", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def openai(self, key="none"):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct)

    def anthropic(self, key="none"):
        import anthropic  # slow to import, and few tests need it

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key=key, http_client=direct, **options)

    def post(self, route, **fields):
        return self.http.post(route, json=fields)

    def ok(self, route, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 200, response.text
        return chunks_of(response.text) if fields.get("stream") else response.json()

    def begin(self, route=COMPLETE, **fields):
        """The socket of a request that has been sent, and whose answer is left unread."""
        connection = self.socket()
        connection.sendall(raw_request(route, json.dumps(fields).encode()))
        return connection

    def socket(self):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"seamline_{name}"]
        assert samples or labels
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def is_idle(self):
        busy = self.metric("sequences_running") + self.metric("sequences_waiting")
        return not busy and self.metric("cache_pages_free") == self.metric("cache_pages")


def refusal(response):
    """The status, code and message of an error, which must have OpenAI's shape."""
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"], error["message"]


def raw_request(route, body):
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def read_response(connection):
    """The status and body. The socket is closed afterwards."""
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


@contextmanager
def started(*arguments, environment=None, prelude=None):
    """`prelude` is Python that the process runs first."""
    program = ["-c", f"{prelude}\nfrom seamline.cli.main import main\nmain()"] if prelude else ["-m", "seamline"]
    command = [sys.executable, *program, "serve", *map(str, arguments), "--port", "0"]
    variables = {name: value for name, value in os.environ.items() if name != "SEAMLINE_API_KEY"} | (environment or {})
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        server = Server(subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, env=variables), Path(log.name))
        try:
            server.connect()
            with server.http:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            server.process.kill()
            server.process.wait()
