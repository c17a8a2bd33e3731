"""Who gets the page, and whose origin may call."""

import asyncio

import pytest
from server_support import refusal, started
from starlette.responses import Response

from seamline.server.guard import Guard
from seamline.server.page.routes import FILES
from seamline.server.settings import Settings


def status_for(host, origin, on_loopback, **settings):
    """The guard alone, with no socket."""
    sent = []

    async def send(message):
        sent.append(message)

    headers = [(b"host", host.encode()), (b"origin", origin.encode())]
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": headers}
    asyncio.run(Guard(Response(), Settings(**settings), on_loopback)(scope, None, send))
    return sent[0]["status"]


@pytest.mark.parametrize("on_loopback", [True, False])
@pytest.mark.parametrize(
    ("host", "origin", "settings", "status"),
    [
        ("localhost:8080", "http://localhost:8080", {}, 200),
        ("[::1]:8080", "http://[::1]:8080", {}, 200),
        ("192.0.2.1:8080", "http://192.0.2.1:8080", {}, 200),
        ("box.example", "https://box.example", {"allowed_hosts": ["box.example"]}, 200),
        ("localhost:8080", "http://localhost:8080", {"ui": False}, 403),
        ("localhost:8080", "http://localhost:3000", {}, 403),
        ("localhost:8080", "http://localhost:8080.site.example", {}, 403),
        ("localhost:8080", "null", {}, 403),
        ("192.0.2.1:8080", "http://192.0.2.2:8080", {}, 403),
        ("rebound.example:8080", "http://rebound.example:8080", {}, 403),
        ("rebound.example:8080", "http://rebound.example:8080", {"allowed_hosts": ["*"]}, 403),
    ],
)
def test_only_the_pages_own_origin_passes(host, origin, settings, status, on_loopback):
    assert status_for(host, origin, on_loopback, **settings) == status


def test_the_files_need_no_key_and_all_else_does(agent_server):
    wrong = {"x-api-key": "wrong"}
    for path in FILES:
        response = agent_server.http.get(path, headers=wrong)
        policy = dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))
        assert response.status_code == 200 and set(policy.values()) == {"'none'", "'self'"}
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    for path in ("/page/markdown", "/page/routes.py", "/page/%2e%2e/plan", "/memory"):
        assert agent_server.http.get(path, headers=wrong).status_code == 401
    assert agent_server.http.post("/page/markdown", json={"text": "a"}, headers=wrong).status_code == 401


def test_the_markdown_route_explains_a_bad_request(server):
    assert server.ok("/page/markdown", text="*é*") == {"html": "<p><em>é</em></p>\n"}
    assert refusal(server.post("/page/markdown", text=1))[:2] == (400, "invalid_value")
    assert refusal(server.post("/page/markdown", text="a" * 140_000))[0] == 413


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "environment"), [(["--no-webui"], {}), ([], {"LLAMA_ARG_UI": "0"})])
def test_the_page_can_be_turned_off(tiny, flags, environment):
    with started(tiny, "-t", 1, *flags, environment=environment) as server:
        for response in (server.http.get("/"), server.http.get("/page/main.js"), server.post("/page/markdown")):
            assert refusal(response)[:2] == (404, "unknown_url")
