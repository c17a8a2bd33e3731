"""Bad requests, limits, and who may call."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server_support import CHAT, COMPLETE, read_response, refusal, started, user

from seamline.server.fields.schemas import ChatFields, CompletionFields

GOOD = {CHAT: {"messages": user("Hi"), "max_tokens": 2}, COMPLETE: {"prompt": "Hi", "max_tokens": 2}}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]


def nested(depth):
    return b'{"prompt": "a", "max_tokens": 1, "metadata": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "no NaN"),
        (b'{"prompt": "a", "logit_bias": {"1": -Infinity}}', "not valid JSON"),
        (b'{"prompt": "a", "json_schema": {"maximum": 1e999}}', "too large"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"prompt": "a\\ud83d"}', "lone surrogate"),
        (b'{"prompt": "a", "\\udc00": 1}', "lone surrogate"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (nested(65), "64 levels"),
        (nested(100_000), "64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body(server, body, words):
    status, _, message = refusal(server.http.post(COMPLETE, content=body))
    assert status == 400 and words in message


def test_bodies_at_the_edge_of_what_is_allowed(server):
    assert server.http.post(COMPLETE, content=nested(64)).status_code == 200
    assert server.http.post(COMPLETE, content=b"\xef\xbb\xbf" + nested(2)).status_code == 200
    assert server.http.post(COMPLETE, content=nested(2).ljust(1 << 20)).status_code == 200
    assert server.http.post(COMPLETE, content=iter([nested(2), b" "])).status_code == 200
    curl = {"content-type": "application/x-www-form-urlencoded"}
    assert server.http.post(COMPLETE, content=nested(2), headers=curl).status_code == 200


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"messages": None}, "needs the field messages"),
        (CHAT, {"messages": []}, "messages is []"),
        (CHAT, {"messages": user(IMAGE)}, "image_url"),
        (CHAT, {"messages": user("refuse")}, "Roles must alternate"),
        (CHAT, {"temperature": "0"}, "temperature is '0'; it must be a valid number"),
        (CHAT, {"temperature": -1, "stream": True}, "temperature is -1"),
        (CHAT, {"n": 33}, "n is 33; it must be less than or equal to 32"),
        (CHAT, {"stream_options": 3}, "stream_options is 3; it must be an object"),
        (CHAT, {"n": True}, "n is True"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "20"),
        (CHAT, {"stop": ["a"] * 65}, "up to 64 strings"),
        (CHAT, {"stop": "a" * 1025}, "1024 characters"),
        (CHAT, {"logit_bias": {"320": 1}}, "320"),
        (CHAT, {"mirostat": 2}, "does not support mirostat"),
        (CHAT, {"functions": [{"name": "f"}]}, "Use tools"),
        (CHAT, {"tool_choice": "required"}, "tools"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"json_schema": {"type": "no such"}, "stream": True}, "no such"),
        (COMPLETE, {"prompt": ""}, "empty"),
        (COMPLETE, {"prompt": 7}, "prompt is 7"),
        (COMPLETE, {"prompt": [1, 320]}, "320 is not a token id"),
        (COMPLETE, {"prompt": ["a"] * 17, "n": 2}, "more than 32 choices"),
        (CHAT, {"guided_json": {"type": "object"}}, "Use json_schema"),
        (CHAT, {"think": "false"}, "think is 'false'; it must be true, false"),
        (CHAT, {"echo": True}, "does not support echo"),
        (COMPLETE, {"tools": [{}]}, "does not support tools"),
        (COMPLETE, {"stop_token_ids": [7]}, "does not support stop_token_ids"),
        (COMPLETE, {"suffix": "end"}, "does not support suffix"),
        ("/tokenize", {"content": 7}, "content is 7"),
        ("/detokenize", {"tokens": [-1]}, "-1 is not a token id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field(server, route, fields, words):
    status, _, message = refusal(server.post(route, **GOOD.get(route, {}) | fields))
    assert status == 400 and words in message


KEYS = st.sampled_from(["type", "role", "content", "function", "name", "text", "json_schema", "schema", "0", ""])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(("route", "schema"), [(CHAT, ChatFields), (COMPLETE, CompletionFields)])
@settings(max_examples=200)
@given(data=st.data())
def test_any_value_of_any_field_is_served_or_refused_as_the_clients_fault(server, route, schema, data):
    field = data.draw(st.sampled_from(list(schema.model_fields)))
    response = server.post(route, **GOOD[route] | {"n_predict": 2, field: data.draw(JSON)})
    assert response.status_code == 200 or refusal(response)[0] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_longer_than_the_context_is_refused_with_both_numbers(server, stream):
    status, code, message = refusal(server.post(COMPLETE, prompt=["short", "a" * 513], stream=stream))
    assert (status, code) == (400, "context_length_exceeded") and "513" in message and "512" in message
    assert server.ok(COMPLETE, prompt="a" * 512, ignore_eos=True)["choices"][0]["finish_reason"] == "length"


def test_a_huge_prompt_is_refused_on_its_beginning(server):
    text = "a" * 8192 + "th" * 200_000
    for route, fields in ((COMPLETE, {"prompt": text}), (CHAT, {"messages": user([{"type": "text", "text": text}])})):
        status, code, message = refusal(server.post(route, **fields))
        assert (status, code) == (400, "context_length_exceeded") and "least 513" in message and "512" in message
    thought = {"role": "assistant", "content": "", "reasoning_content": text}
    server.ok(CHAT, messages=[*user("Hi"), thought, *user("Well?")], max_tokens=1)


def test_a_large_body_is_refused_before_it_has_all_come(server):
    assert refusal(server.http.post(COMPLETE, content=b" " * (1 << 22)))[:2] == (413, "request_too_large")
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\n".encode()
    endless_chunk = b"Transfer-Encoding: chunked\r\n\r\nffffffff\r\n" + b" " * ((1 << 20) + 1)
    for rest in (b"Content-Length: 1048577\r\n\r\n", endless_chunk):
        connection = server.socket()
        connection.sendall(head + rest)
        assert read_response(connection)[0] == 413


def test_an_unknown_route_lists_the_known_ones(server):
    for path in ("/page", "/docs", "/redoc", "/openapi.json", "/health/"):
        status, _, message = refusal(server.http.get(path))
        assert status == 404 and "POST /v1/chat/completions" in message
    assert refusal(server.http.get(CHAT))[0] == 405


def test_without_a_key_web_pages_are_kept_out(server):
    def post(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return server.http.post(COMPLETE, content=json.dumps(GOOD[COMPLETE]), headers=headers)

    assert refusal(post(origin="https://site.example"))[:2] == (403, "origin_not_allowed")
    assert refusal(post(origin="null"))[0] == 403
    assert refusal(post(content_type="text/plain"))[0] == 415
    for host in ("site.example:8080", "localhost.example", "127.0.0.1.example"):
        assert refusal(server.http.get("/plan", headers={"host": host}))[:2] == (403, "host_not_allowed")
    for host in ("localhost:1", "LOCALHOST", "[::1]:8080", "[::1]", "127.0.0.1"):
        assert post(host=host).status_code == 200
    preflight = {"origin": "https://site.example", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in server.http.options(COMPLETE, headers=preflight).headers


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client calls completions an old API
def test_keys_cors_an_alias_and_default_sampling(tiny, llm):
    page = "http://localhost:3000"
    flags = ("-t", 1, "--cors-origins", f"{page}/", "-a", "owner/name", "--temp", 0, "-n", 5)
    with started(tiny, *flags, environment={"SEAMLINE_API_KEY": "alpha,second"}) as server:
        assert server.http.get("/health").status_code == 200
        for path in ("/v1/models", "/metrics", "/plan", "/nothing"):
            assert refusal(server.http.get(path))[:2] == (401, "invalid_api_key")
        for offered in (b"Bearer alph", b"Bearer alpha,second", b"Bearer", b"alpha", b"Bearer \xe9"):
            assert (
                server.http.post(COMPLETE, json=GOOD[COMPLETE], headers={b"authorization": offered}).status_code == 401
            )
        assert server.http.get("/plan", headers={"x-api-key": "alpha", "host": "proxy.example"}).status_code == 200

        client = server.openai("second")
        answer = client.completions.create(model="any", prompt="Once")
        assert (answer.model, answer.choices[0].text) == (
            "owner/name",
            llm.generate("Once", temperature=0, max_tokens=5).text,
        )
        assert client.completions.create(model="any", prompt="Once", max_tokens=7).usage.completion_tokens == 7
        assert client.models.retrieve("owner/name").id == "owner/name"
        no_template = server.http.post(CHAT, json=GOOD[CHAT], headers={"x-api-key": "alpha"})
        assert refusal(no_template)[0] == 400 and "no chat template" in server.log

        def allowed(origin):
            asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
            return server.http.options(CHAT, headers={"origin": origin, **asked}).headers.get(
                "access-control-allow-origin"
            )

        assert (allowed(page), allowed("https://site.example")) == (page, None)
        assert "alpha" not in server.log


def test_a_refusal_names_the_model_without_its_folders(server, tiny):
    status, _, message = refusal(server.post("/detokenize", tokens=[999]))
    assert status == 400 and tiny.name in message and tiny.parent.name not in message


def test_a_prompt_that_is_too_long_is_refused_before_the_next_is_tokenized(server):
    assert "has 513 tokens" in refusal(server.post(COMPLETE, prompt=["a" * 513, "a" * 300_000]))[2]
