"""What holds for Messages and Responses alike."""

import copy
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from protocol_support import SCHEMA
from server_support import ENDLESS, LONG_CONTEXT, started, until, user

from seamline.errors import SeamlineError
from seamline.server.fields.bodies import checked_fields
from seamline.server.protocols.messages.reply import message_job
from seamline.server.protocols.messages.request import MessagesFields
from seamline.server.protocols.responses.reply import response_job
from seamline.server.protocols.responses.request import ResponseFields
from seamline.server.protocols.responses.store import Store
from seamline.server.settings import Settings
from seamline.text import Sampling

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


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


@pytest.mark.filterwarnings("ignore::seamline.errors.SeamlineWarning")
@pytest.mark.parametrize(
    ("body", "schema", "prepare"), [(MESSAGE, MessagesFields, message_job), (RESPONSE, ResponseFields, response_job)]
)
@settings(max_examples=300)
@given(st.data())
def test_any_value_anywhere_is_taken_or_refused_in_words(llm, body, schema, prepare, data):
    roomy = SimpleNamespace(tokenizer=llm.tokenizer, plan=SimpleNamespace(context=1 << 14))
    service = SimpleNamespace(
        llm=roomy, name="m", settings=Settings(), responses=Store(), sampling=lambda _: Sampling()
    )
    assert prepare(service, checked_fields(body, schema)).requests
    parent = body = copy.deepcopy(body)
    *path, last = data.draw(st.sampled_from(list(places(body))))
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(st.sampled_from([None, True, 1, "", "é", [], [[]], [{}], {}, {"type": {}}]))
    with suppress(SeamlineError):
        prepare(service, checked_fields(body, schema))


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
