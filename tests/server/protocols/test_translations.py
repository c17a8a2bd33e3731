"""What holds for Messages and Responses alike."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from protocol_support import SCHEMA
from server_support import ENDLESS, LONG_CONTEXT, started, until, user

TEXT = {"type": "text", "text": "a"}
TOOL = {"name": "f", "description": "d", "input_schema": SCHEMA, "input_examples": [{}], "strict": False}
REFERENCE = {"type": "tool_reference", "name": "f", "tool_name": "f"}
MESSAGE = {
    "system": [TEXT],
    "tools": [TOOL | {"defer_loading": True}, TOOL | {"name": "g"}, {"type": "bash_20250124"}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low"},
    "stop_sequences": ["x"],
    "messages": [
        *user([TEXT]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        *user([{"type": "tool_result", "tool_use_id": "a", "content": [REFERENCE]}]),
        {"role": "system", "content": [{"type": "tool_removal", "tool": REFERENCE}], "output_config": {"effort": "a"}},
        {
            "role": "system",
            "content": [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}}],
        },
    ],
}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA}
RESPONSE = {
    "tools": [{"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "custom", "name": "c"}]}],
    "tool_choice": "auto",
    "text": {"format": {"type": "text"}},
    "input": [
        {"type": "additional_tools", "tools": [FUNCTION]},
        {"type": "message", "id": "m", "role": "user", "content": [TEXT]},
        {"type": "reasoning", "id": "r", "summary": [TEXT], "encrypted_content": "seamline:"},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
        {"type": "tool_search_output", "call_id": "a", "tools": [FUNCTION | {"name": "g"}]},
    ],
}
BODIES = {"/v1/messages/count_tokens": MESSAGE, "/v1/responses/input_tokens": RESPONSE}
VALUES = [None, True, 1, "", "é", [], [[]], [{}], {}, {"type": {}}]


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


def changed(body, place, value):
    parent = body = copy.deepcopy(body)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    return body


@pytest.mark.parametrize("route", BODIES)
@given(st.data())
def test_any_value_anywhere_is_taken_or_refused_in_words(agent_server, route, data):
    body = BODIES[route]
    assert agent_server.ok(route, **body)["input_tokens"]
    place, value = (data.draw(st.sampled_from(choices)) for choices in (list(places(body)), VALUES))
    assert agent_server.post(route, **changed(body, place, value)).status_code in (200, 400, 404)


def test_a_stream_that_waits_has_events_and_not_only_comments(tiny, template):
    hurried = "from seamline.server.transport import front\nfront._TICK_SECONDS = 0.02"
    flags = ("--chat-template-file", template, "-t", 1, "--parallel", 1, *LONG_CONTEXT)
    with started(tiny, *flags, prelude=hurried) as server, server.begin(**ENDLESS):
        until(lambda: server.metric("sequences_running") == 1)
        for route, fields, wanted in [
            ("/v1/messages", {"messages": user("?")}, ["message_start", "ping", "ping"]),
            ("/v1/responses", {"input": "?"}, ["response.created", "response.in_progress", "response.in_progress"]),
        ]:
            with server.http.stream("POST", route, json=fields | {"stream": True}) as response:
                lines = (line for line in response.iter_lines() if line and not line.startswith("data: "))
                assert [next(lines) for _ in wanted] == [f"event: {name}" for name in wanted]
