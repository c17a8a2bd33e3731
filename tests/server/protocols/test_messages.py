"""/v1/messages, through Anthropic's own client, which checks each reply against its types."""

import json

import anthropic
import pytest
from protocol_support import CLOSING, PATCH, SCHEMA, cue, ignored, named_events
from pydantic import BaseModel
from scripted_model import CALLS, FAULT
from server_support import CHAT, PRINTABLE, user

from seamline.server.fields.bodies import checked_fields
from seamline.server.protocols.messages.request import MessagesFields, Translation

ROUTE = "/v1/messages"
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
ASK = {"model": "claude-any", "max_tokens": 128000, "messages": user("?")}


@pytest.fixture(scope="module")
def client(agent_server):
    return agent_server.anthropic("key").messages


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def streamed(**fields):
        with client.stream(**ASK | fields) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else lambda **fields: client.create(**ASK | fields)


def said(message):
    keys = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [getattr(block, keys[block.type]) for block in message.content]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def translated(**fields):
    return Translation(checked_fields(ASK | fields, MessagesFields))


def test_thinking_text_and_calls(ask):
    message = ask(tools=TOOLS, thinking={"type": "adaptive"})
    assert said(message) == ["Two cities.", "I will look.", {"city": "Oslo"}, {"city": "Tromsø"}]
    thinking, _, first, second = message.content
    assert thinking.signature and first.name == "weather" and first.id != second.id
    assert (message.stop_reason, message.stop_sequence, message.usage.output_tokens) == ("tool_use", None, len(CALLS))


def test_the_order_of_events(agent_server):
    events = named_events(agent_server.post(f"{ROUTE}?beta=true", **ASK, tools=TOOLS, stream=True))
    assert [events[0]["type"], *(each["type"] for each in events[-2:])] == [
        *("message_start", "message_delta", "message_stop")
    ]
    steps = [(each["index"], each["type"].removeprefix("content_block_")) for each in events[1:-2]]
    wanted = [(index, step) for index in range(4) for step in ("start", "delta", "stop")]
    assert sorted(steps, key=wanted.index) == steps and [*dict.fromkeys(steps)] == wanted
    assert [each["content_block"].get("input") for each in events if "content_block" in each] == [None, None, {}, {}]


def test_arguments_stream_as_they_are_written(client):
    tools = [{"name": "files.patch", "input_schema": {}}]

    def streamed(**fields):
        with client.stream(**ASK | fields, tools=tools, extra_body=cue("=")) as stream:
            return [event.partial_json for event in stream if event.type == "input_json"], stream.get_final_message()

    parts, message = streamed()
    assert len(parts) > 2 and said(message) == [json.loads("".join(parts))] == [{"input": PATCH}]
    start, cut = streamed(max_tokens=2)
    assert start and "".join(parts).startswith("".join(start)) and cut.stop_reason == "max_tokens"
    whole = client.create(**ASK | {"max_tokens": 2}, tools=tools, extra_body=cue("="))
    assert [block.type for block in whole.content] == ["text"]


def test_each_way_to_stop(ask):
    stopped = ask(stop_sequences=["never", "will"])
    assert (said(stopped)[-1], stopped.stop_reason, stopped.stop_sequence) == ("I ", "stop_sequence", "will")
    cut = ask(max_tokens=3)
    assert (said(cut), cut.stop_reason) == (["Two cities."], "max_tokens")
    assert ask().stop_reason == "end_turn"


def test_a_full_context_is_not_max_tokens(server):
    message = server.anthropic().messages.create(**ASK, extra_body={"logit_bias": PRINTABLE})
    assert message.stop_reason == "model_context_window_exceeded"


def test_tool_choice(ask):
    def calls(**choice):
        tools = [*TOOLS, {"name": "other", "input_schema": {}}]
        message = ask(
            tools=tools, tool_choice=choice, max_tokens=200, thinking={"type": "disabled"}, extra_body=CLOSING
        )
        return [block.name for block in message.content if block.type == "tool_use"]

    assert calls(type="none") == []
    assert len(calls(type="any", disable_parallel_tool_use=True)) == 1
    assert calls(type="tool", name="other") == ["other"]


def test_a_last_message_of_the_assistant_is_continued(ask):
    begun = [*user("?"), {"role": "assistant", "content": '"Tro'}]
    held = {"format": {"type": "json_schema", "schema": {"const": "Tromsø"}}}
    assert said(ask(messages=begun, output_config=held)) == ['msø"']


def test_structured_output(server):
    class Answer(BaseModel):
        is_wet: bool

    message = server.anthropic().messages.parse(**ASK, output_format=Answer, extra_body={"seed": 1})
    assert isinstance(message.parsed_output, Answer)


def test_the_same_reply_as_a_chat_completion(server):
    sampling = {"seed": 3, "temperature": 1.5, "top_k": 9, "top_p": 0.9, "max_tokens": 20, "logit_bias": PRINTABLE}
    chat = server.ok(CHAT, messages=[{"role": "system", "content": "Be\nbrief"}, *user("Hi")], **sampling)
    message = server.ok(ROUTE, system=[text("Be"), text("brief")], messages=user([text("Hi")]), **sampling)
    assert message["content"] == [text(chat["choices"][0]["message"]["content"])]


def test_usage_leaves_the_cached_tokens_out_whatever_the_billing_line(ask, client, request):
    def system(mark):
        return [text(f"x-anthropic-billing-header: cc_version=2.{mark};"), text(request.node.name[::-1] * 3)]

    first, second = (ask(system=system(mark)).usage for mark in "ab")
    whole = client.count_tokens(model="any", system=system("c"), messages=user("?")).input_tokens
    for usage in (first, second):
        assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == whole
    assert second.input_tokens < 33 < first.input_tokens


def test_history():
    call = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
    thought = {"type": "thinking", "thinking": "Hm", "signature": "x"}
    results = [
        text("And?"),
        {"type": "tool_result", "tool_use_id": "a", "content": [text("rain"), text("cold")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
    ]
    messages = [
        *user("One"),
        *user([text("Two")]),
        {"role": "system", "content": "Gone", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [thought, text("So"), call | {"id": "a"}, call | {"id": "b"}]},
        *user(results),
        {"role": "system", "content": "Stays", "clear_at": "next_user_message", "output_config": {"effort": "low"}},
    ]
    translation = translated(messages=messages, output_config={"effort": "high"})
    function = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    calls = [{"id": "a", **function}, {"id": "b", **function}]
    assert list(translation.messages()) == [
        *user("One\n\nTwo"),
        {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "rain\ncold"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: no"},
        *user("And?"),
        {"role": "system", "content": "Stays"},
    ]
    assert translation.settings["reasoning_effort"] == "low" and not translation.settings["continue_final_message"]


def test_thinking_has_a_switch_and_a_budget(ask):
    def thoughts(**thinking):
        message = ask(thinking=thinking, max_tokens=20, extra_body=CLOSING)
        return "".join(block.thinking for block in message.content if block.type == "thinking")

    assert thoughts(type="enabled", budget_tokens=1024) == "Two cities."
    assert thoughts(type="disabled") == ""
    assert translated(thinking={"type": "enabled", "budget_tokens": 2}).settings["reasoning_budget"] == 2


def test_a_deferred_tool_joins_without_spoiling_the_cache(client):
    tools = [{"name": "search", "input_schema": {}}, TOOLS[0] | {"defer_loading": True}]
    question = user("Which tool?" * 20)
    before = client.create(**ASK | {"messages": question}, tools=tools)
    assert before.stop_reason == "end_turn"  # the model writes calls of `weather`, and they stay text
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    search = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
    history = [*question, search, *user([found])]
    after = client.create(**ASK | {"messages": history}, tools=tools)
    assert after.stop_reason == "tool_use"
    assert after.usage.cache_read_input_tokens > before.usage.input_tokens + before.usage.cache_read_input_tokens - 33
    *_, first, again = translated(messages=[*history, *user([found])], tools=tools).messages()
    assert json.dumps(SCHEMA) in first["content"] and json.dumps(SCHEMA) not in again["content"]


def test_what_is_dropped_is_named(agent_server):
    harmless = {"metadata": {"user_id": "u"}, "cache_control": {}, "service_tier": "auto"}
    cached = user([text("?", cache_control={"type": "ephemeral"})])
    quiet = agent_server.post(ROUTE, **ASK | harmless | {"messages": cached})
    assert (quiet.status_code, ignored(quiet)) == (200, set())
    history = [*user("?"), {"role": "assistant", "content": [{"type": "redacted_thinking"}, text("A")]}, *user("?")]
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    fields = {"context_management": {}, "thinking": {"type": "adaptive", "display": "omitted"}, "tools": tools}
    assert ignored(agent_server.post(ROUTE, **ASK | fields | {"messages": history})) == {
        *("context_management", "thinking.display", "tools.web_search_20250305", "messages.content.redacted_thinking")
    }


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": user([{"type": "document"}])}, "blocks of type 'document' (in messages[0].content[0])"),
        ({"messages": user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "document"}]}])}, "docu"),
        ({"messages": user([{"type": "tool_use", "id": "a", "name": "f", "input": {}}])}, "of the assistant"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0] is"),
        ({"messages": []}, "messages is []"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools of type 'web_search_20250305'"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": ["f"]}, "tools[0] is 'f'"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
        ({"mcp_servers": [{}]}, "does not support mcp_servers"),
        ({"stop_sequences": [1]}, "stop_sequences is"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"messages": user("x" * 600)}, "prompt is too long"),
    ],
)
def test_refusals(server, fields, words):
    response = server.post(ROUTE, **ASK | fields, stream=True)
    message = response.json()["error"]["message"]
    assert response.json() == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    assert response.status_code == 400 and words in message


def test_a_prompt_that_overflows_can_be_counted(server):
    def count(length):
        return server.anthropic().messages.count_tokens(model="any", messages=user("x" * length)).input_tokens

    assert count(1001) == count(1) + 1000


def test_errors_from_outside_the_route_have_its_shape(agent_server, server):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        agent_server.anthropic("wrong").messages.create(**ASK)
    assert caught.value.body["error"]["type"] == "authentication_error"
    for response, kind in [
        (server.post(f"{ROUTE}/batches"), "not_found_error"),
        (server.http.get(ROUTE), "invalid_request_error"),
        (server.http.post(ROUTE, content="{"), "invalid_request_error"),
        (server.http.post(ROUTE, json=ASK, headers={"origin": "http://localhost:1"}), "permission_error"),
        (server.post(ROUTE, system="x" * (1 << 20)), "request_too_large"),
    ]:
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", kind)


def test_a_fault_in_mid_stream(client):
    pieces, failing = [], client.stream(**ASK, extra_body=cue("!"))
    with pytest.raises(anthropic.APIStatusError, match="not finite") as caught, failing as stream:
        pieces.extend(stream.text_stream)
    assert pieces == FAULT and caught.value.body["error"]["type"] == "api_error"


def test_anthropics_tool_runner_finishes_a_loop(agent_server):
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        asked.append(city)
        return "Rain"

    list(
        agent_server.anthropic("key").beta.messages.tool_runner(
            **ASK | {"max_tokens": 99}, tools=[weather], max_iterations=2
        )
    )
    assert asked[:2] == ["Oslo", "Tromsø"]


def test_a_malformed_call_ends_a_stream_with_an_error(client):
    request = ASK | {"tools": TOOLS, "extra_body": cue("~")}
    assert [block.type for block in client.create(**request | {"max_tokens": 9}).content] == ["text"]
    with pytest.raises(anthropic.APIStatusError, match="malformed tool call"), client.stream(**request) as stream:
        stream.get_final_message()


def test_an_empty_last_message_is_still_the_users_and_all_stops_hold():
    messages = [*user("?"), {"role": "assistant", "content": "a"}, *user([text("")])]
    settings = translated(messages=messages, stop="x", stop_sequences=["y"]).settings
    assert (settings["continue_final_message"], settings["stop"]) == (False, ["y", "x"])


@pytest.mark.parametrize("route", [f"{ROUTE}/count_tokens", "/apply-template"])
def test_counting_has_a_limit(server, route):
    response = server.post(route, messages=user("a" * 140_000))
    assert response.status_code == 400 and "more than 131072 tokens" in response.text
