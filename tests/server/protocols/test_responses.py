"""/v1/responses, through OpenAI's own client."""

import json
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from protocol_support import CLOSING, PATCH, SCHEMA, cue, ignored, named_events
from pydantic import BaseModel, TypeAdapter
from scripted_model import CALLS, FAULT
from server_support import CHAT, PRINTABLE, refusal, user

from seamline.server.fields.bodies import checked_fields
from seamline.server.protocols.responses.request import ResponseFields, Translation
from seamline.server.protocols.responses.store import Store, Stored
from seamline.server.settings import Settings

ROUTE = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a.*"}
FILES = {
    "type": "namespace",
    "name": "files",
    "description": "On disk.",
    "tools": [{"type": "custom", "name": "patch", "format": GRAMMAR}],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
ASK = {"model": "gpt-any", "input": "?", "max_output_tokens": 200}
EVENTS = TypeAdapter(list[ResponseStreamEvent])


@pytest.fixture(scope="module")
def client(agent_server):
    return agent_server.openai("key").responses


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def streamed(**fields):
        with client.stream(**ASK | fields) as stream:
            return stream.get_final_response()

    return streamed if request.param == "streamed" else lambda **fields: client.create(**ASK | fields)


def events_of(server, **fields):
    """Checked against the client's types, which the client itself does not do."""
    events = named_events(server.post(ROUTE, **ASK | fields, stream=True))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return EVENTS.validate_python(events)


def translated(**fields):
    return Translation(SimpleNamespace(settings=Settings()), checked_fields(fields, ResponseFields))


def test_reasoning_text_and_calls(ask):
    response = ask(tools=TOOLS)
    reasoning, message, *calls = response.output
    assert (reasoning.content[0].text, message.role, response.output_text) == (
        "Two cities.",
        "assistant",
        "I will look.",
    )
    assert [(call.name, json.loads(call.arguments)["city"]) for call in calls] == [
        *(("weather", "Oslo"), ("weather", "Tromsø"))
    ]
    assert calls[0].call_id != calls[1].call_id and len({item.id for item in response.output}) == 4
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (len(CALLS), 3)
    assert (response.status, usage.total_tokens) == ("completed", usage.input_tokens + len(CALLS))


def test_the_order_of_events(agent_server):
    events = events_of(agent_server, tools=TOOLS, parallel_tool_calls=False, **CLOSING)
    names = [event.type.removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name, following in zip(names, [*names[1:], None], strict=True) if name != following] == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert "".join(event.delta for event in events if event.type.endswith("arguments.delta")) == output[-1].arguments


def test_a_custom_tool_in_a_namespace(ask, agent_server):
    (call,) = ask(tools=[FILES], extra_body=cue("=")).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", PATCH)
    events = events_of(agent_server, tools=[FILES], **cue("="))
    parts = [event.delta for event in events if event.type.endswith("input.delta")]
    assert len(parts) > 2 and "".join(parts) == PATCH
    description = translated(input="?", tools=[FILES]).functions["files.patch"]["description"]
    assert "a.*" in description and "On disk." in description


def test_a_custom_call_that_is_cut_off_is_never_done(agent_server):
    *events, last = events_of(agent_server, tools=[FILES], max_output_tokens=2, **cue("="))
    assert [event.type for event in events if event.type.endswith("done")] == []
    assert [(item.status, item.input) for item in last.response.output] == [("incomplete", 'a "line')]


def test_a_tool_that_the_client_finds_joins_without_spoiling_the_cache(ask):
    before = ask(input="Which tool?" * 20, tools=[SEARCH], extra_body=cue("+"))
    (call,) = before.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "rain"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": TOOLS}
    after = ask(input=[found], tools=[SEARCH], previous_response_id=before.id)
    assert after.output[-1].name == "weather"
    assert after.usage.input_tokens_details.cached_tokens > before.usage.input_tokens - 33


def test_tool_choice(ask):
    def calls(choice):
        tools = [*TOOLS, {"type": "function", "name": "other"}]
        fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}, "extra_body": CLOSING}
        response = ask(tools=tools, tool_choice=choice, **fields)
        return [item.name for item in response.output if item.type == "function_call"]

    other = {"type": "function", "name": "other"}
    assert [item.type for item in ask(tools=TOOLS, tool_choice="none").output] == ["reasoning", "message"]
    assert calls(other) == calls({"type": "allowed_tools", "mode": "required", "tools": [other]}) == ["other"]


def test_a_reply_that_is_cut_off(agent_server):
    last = events_of(agent_server, max_output_tokens=3)[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert Response.model_validate(agent_server.ok(ROUTE, input="?", max_output_tokens=3)).status == "incomplete"


def test_structured_output(server):
    class Answer(BaseModel):
        is_wet: bool

    response = server.openai().responses.parse(**ASK, text_format=Answer, extra_body={"seed": 1})
    assert isinstance(response.output_parsed, Answer)


def test_the_same_reply_as_a_chat_completion(server):
    sampling = {"seed": 3, "temperature": 1.5, "top_p": 0.9, "logit_bias": PRINTABLE}
    chat = server.ok(CHAT, messages=[{"role": "system", "content": "Be brief"}, *user("Hi")], max_tokens=20, **sampling)
    response = server.ok("/responses", instructions="Be brief", input="Hi", max_output_tokens=20, **sampling)
    assert Response.model_validate(response).output_text == chat["choices"][0]["message"]["content"]
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]


def test_a_conversation_by_id_by_reference_and_in_full(ask, client):
    first = ask(input="Tell me. " * 20, instructions="Not carried over.", tools=TOOLS)
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "rain"} for each in first.output[2:]]
    second = ask(input=results, previous_response_id=first.id, tools=TOOLS)

    def count(**fields):
        return client.input_tokens.count(tools=TOOLS, **fields).input_tokens

    in_full = [*user("Tell me. " * 20), *first.output, *results]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    assert second.usage.input_tokens == count(input=in_full) == count(input=[in_full[0], *references, *results])
    assert client.retrieve(first.id).output_text == "I will look." and second.previous_response_id == first.id

    client.delete(first.id)
    third = ask(previous_response_id=second.id, tools=TOOLS)
    assert third.usage.input_tokens == count(input=[*in_full, *second.output, *user("?")])
    assert second.usage.input_tokens - 33 < third.usage.input_tokens_details.cached_tokens < third.usage.input_tokens


def test_what_is_not_stored(client):
    deleted = client.create(**ASK)
    assert client.retrieve(deleted.id) == deleted
    client.delete(deleted.id)
    for response in (deleted, client.create(**ASK, store=False)):
        for use in (client.retrieve, client.delete):
            with pytest.raises(openai.NotFoundError):
                use(response.id)
        with pytest.raises(openai.NotFoundError):
            client.create(model="any", input=[{"id": response.output[0].id}])
        with pytest.raises(openai.BadRequestError, match="whole conversation") as caught:
            client.create(**ASK, previous_response_id=response.id)
        assert caught.value.code == "previous_response_not_found"


def test_the_store_is_bounded_in_count_and_bytes():
    store = Store(most_responses=3, most_bytes=100)

    def kept_after(name, size):
        store.put(name, Stored(b"h" * (size - 2), {"item": b"i"}, b"e"))
        return "".join(each for each in "gfedcba" if store.get(each))  # the highest is now the least recently used

    assert [kept_after(name, 10) for name in "abcd"] == ["a", "ba", "cba", "dba"]
    assert kept_after("e", 101) == "dba"
    assert kept_after("f", 90) == "fa"
    store.delete("f")
    assert kept_after("g", 90) == "ga"


def test_history():
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [{**FILES, "name": "functions"}]},
        {"role": "developer", "content": [{"type": "input_text", "text": "Two"}]},
        *user("Three"),
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Four"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "namespace": "functions", "input": "x"},
        {"type": "function_call", "call_id": "b", "name": "f", "namespace": "n", "arguments": '{"cut": "o'},
        {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "done"}]},
        {"type": "additional_tools", "role": "developer", "tools": TOOLS},
    ]
    translation = translated(instructions="One", input=items)
    *messages, last = translation.messages()
    calls = [
        {"id": "a", "type": "function", "function": {"name": "patch", "arguments": {"input": "x"}}},
        {"id": "b", "type": "function", "function": {"name": "n.f", "arguments": {}}},
    ]
    assert messages == [
        {"role": "system", "content": "One\n\nTwo"},
        *user("Three\n\nFour"),
        {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "done"},
    ]
    assert last["role"] == "system" and json.dumps(SCHEMA) in last["content"]
    assert {name: each.get("unlisted") for name, each in translation.functions.items()} == {
        "patch": None,
        "weather": True,
    }


def test_reasoning_comes_back_as_encrypted_content_alone(client):
    reasoning = client.create(**ASK, store=False, include=["reasoning.encrypted_content"]).output[0]
    item = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    assert next(translated(input=[item]).messages())["reasoning_content"] == "Two cities."


def test_what_is_dropped_is_named(agent_server):
    harmless = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "client_metadata": {}, "background": False}
    quiet = agent_server.post(ROUTE, **ASK, **harmless, include=["web_search_call.results"])
    assert (quiet.json()["metadata"], ignored(quiet)) == ({"a": "b"}, set())
    items = [*user("?"), {"type": "reasoning", "encrypted_content": "gAAA"}, {"type": "web_search_call"}]
    fields = {
        "tools": [FILES, {"type": "web_search"}],
        "reasoning": {"summary": "auto", "effort": "high"},
        "truncation": "auto",
    }
    assert ignored(agent_server.post(ROUTE, input=items, **fields)) == {
        *("tools.format", "tools.web_search", "reasoning.summary", "reasoning.effort", "truncation"),
        *("input.encrypted_content", "input.web_search_call"),
    }


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"input": user([{"type": "input_audio"}])}, "unsupported_parameter", "'input_audio' (in input[0].content[0])"),
        ({"input": [{"type": "compaction"}]}, "unsupported_parameter", "items of type 'compaction'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "invalid_value", "`call_id`"),
        ({"input": []}, "invalid_value", "one or more"),
        ({"background": True}, "unsupported_parameter", "background"),
        ({"conversation": "c"}, "unsupported_parameter", "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "unsupported_parameter", "logprobs"),
        ({"tools": [{"type": "web_search"}]}, "unsupported_parameter", "'web_search'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "invalid_value", "tools[0] is"),
        ({"tools": [FILES | {"name": "n" * 127}]}, "invalid_value", "at most 126"),
        ({"tool_choice": {"type": "web_search"}}, "invalid_value", "tool_choice is"),
        ({"text": {"format": {"type": "json_schema"}}}, "invalid_value", "text.format is"),
        ({"input": "x" * 600}, "context_length_exceeded", "context holds"),
    ],
)
def test_refusals(server, fields, code, words):
    status, found, message = refusal(server.post(ROUTE, **ASK | fields, stream=True))
    assert (status, found) == (400, code) and words in message


def test_a_fault_in_mid_stream(client, agent_server):
    pieces = []
    with pytest.raises(openai.APIError, match="not finite"), client.stream(**ASK, extra_body=cue("!")) as stream:
        pieces.extend(event.delta for event in stream if event.type == "response.output_text.delta")
    assert pieces == FAULT
    failed = events_of(agent_server, **cue("!"))[-1].response
    assert (failed.status, failed.error.code) == ("failed", "server_error")
