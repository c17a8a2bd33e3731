"""Reasoning, tool calls and a fault in mid-stream, from a model whose weights spell out a script."""

import json

import openai
import pytest
from scripted_model import CALLS, FAULT, write_scripted
from server_support import CHAT, COMPLETE, LONG_CONTEXT, refusal, started, until, user

CLOSING = {"logit_bias": {ord("}") - ord("!"): 5}, "max_tokens": 99}  # a grammar takes the model off its script
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
    }
]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model, tokenizer = write_scripted(tmp_path_factory.mktemp("scripted"))
    with started(model, "--tokenizer", tokenizer, "-t", 1, *LONG_CONTEXT, "--temp", 0) as server:
        yield server


def test_two_tool_calls_in_a_stream(scripted):
    chunks = scripted.openai().chat.completions.create(model="any", messages=user("?"), tools=TOOLS, stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [(call.index, call.type, call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        (0, "function", "weather", {"city": "Oslo"}),
        (1, "function", "weather", {"city": "Tromsø"}),
    ]
    assert calls[0].id and calls[1].id and calls[0].id != calls[1].id
    assert "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices) == "Two cities."
    assert "".join(choice.delta.content or "" for choice in choices) == "I will look."
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["tool_calls"]


def test_a_whole_reply_with_reasoning_and_calls(scripted):
    (choice,) = scripted.openai().chat.completions.create(model="any", messages=user("?"), tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Two cities.", "I will look.")
    assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["Oslo", "Tromsø"]
    assert choice.finish_reason == "tool_calls"
    single = scripted.ok(CHAT, messages=user("?"), tools=TOOLS, parallel_tool_calls=False, **CLOSING)
    assert len(single["choices"][0]["message"]["tool_calls"]) == 1
    assert (
        "tool_calls"
        not in scripted.ok(CHAT, messages=user("?"), tools=TOOLS, tool_choice="none")["choices"][0]["message"]
    )


@pytest.mark.parametrize("content", [{"content": None}, {}, {"content": ""}], ids=["null", "absent", "empty"])
def test_tool_history_is_encoded_once(scripted, content):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    answer = {"role": "tool", "tool_call_id": "a", "content": "rain"}
    history = [*user("?"), {"role": "assistant", "tool_calls": [call], **content}, answer]
    wanted = '[user]?[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    wanted += "[tool]rain[assistant]:"
    assert scripted.ok(CHAT, messages=history, max_tokens=1)["usage"]["prompt_tokens"] == len(wanted) - 1  # `th`


def test_a_last_message_is_continued(scripted):
    def going_on(last, **fields):
        messages = [*user("?"), {"role": "assistant", **last}]
        return scripted.post(CHAT, messages=messages, continue_final_message=True, **fields)

    def message(last, **fields):
        return going_on(last, stop="\n", **fields).json()["choices"][0]["message"]

    thought = message({"reasoning_content": "Well;"}, add_generation_prompt=False)
    assert (thought["reasoning_content"], thought["content"]) == ("Two cities.", "I will look.")
    assert message({"content": "So:"}) == {"role": "assistant", "content": "<think>Two cities.</think>I will look."}
    assert message({"content": '"Tro'}, json_schema={"const": "Tromsø"})["content"] == 'msø"'
    assert refusal(going_on({"content": "So"}, add_generation_prompt=True))[0] == 400
    assert "not the start" in refusal(going_on({"content": "So"}, json_schema={"const": 1}))[2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client calls completions an old API
def test_a_fault_in_mid_stream_is_told_and_harms_no_other_request(scripted):
    with scripted.begin(prompt="a", logit_bias={"64": 100}):
        until(lambda: scripted.metric("sequences_running") == 1)
        pieces = []
        with pytest.raises(openai.APIError, match="not finite"):
            for chunk in scripted.openai().completions.create(model="any", prompt="!", stream=True):
                pieces.append(chunk.choices[0].text)
        assert pieces == FAULT
        assert scripted.post(COMPLETE, prompt="!").status_code == 500
        assert scripted.ok(COMPLETE, prompt=":")["choices"][0]["text"] == "".join(CALLS)
        assert scripted.metric("sequences_running") == 1
    until(scripted.is_idle)
