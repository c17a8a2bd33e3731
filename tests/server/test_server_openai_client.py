"""The official client against a real model."""

import json

import openai
import pytest
from pydantic import BaseModel
from server_support import started, user

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"model": SMOLLM2, "temperature": 0, "max_completion_tokens": 60}
CAPITAL = user("What is the capital of France?")


@pytest.fixture(scope="module")
def smollm2():
    with started("-hf", SMOLLM2, "--isq", "q8_0", "-c", 1024, "-cb", "--jinja", "--api-key", "secret") as server:
        yield server


@pytest.fixture(scope="module")
def chat(smollm2):
    return smollm2.openai("secret").chat.completions


def test_chat_whole_and_streamed(chat):
    whole = chat.create(messages=CAPITAL, **GREEDY)
    assert whole.choices[0].message.content.startswith("The capital of France is Paris")
    assert (whole.model, whole.object) == (SMOLLM2, "chat.completion")
    with chat.stream(messages=CAPITAL, stream_options={"include_usage": True}, **GREEDY | {"stop": "."}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert len(pieces) > 5 and "".join(pieces) == "The capital of France is Paris"
    assert streamed.usage.prompt_tokens == whole.usage.prompt_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens >= 32


def test_a_forced_tool_call_and_its_answer(chat):
    city = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
    function = {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": city | {"additionalProperties": False},
    }
    tools, messages = [{"type": "function", "function": function}], user("What is the weather in Paris?")
    forced = {"type": "function", "function": {"name": "get_weather"}}
    (choice,) = chat.create(messages=messages, tools=tools, tool_choice=forced, **GREEDY).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}]
    answer = chat.create(messages=messages, tools=tools, tool_choice="none", **GREEDY).choices[0].message
    assert "23" in answer.content and not answer.tool_calls


def test_a_json_schema(chat):
    class Capital(BaseModel):
        capital: str
        is_in_europe: bool

    parsed = chat.parse(messages=CAPITAL, response_format=Capital, **GREEDY).choices[0].message.parsed
    assert "Paris" in parsed.capital


def test_errors_become_the_clients_own(smollm2, chat):
    with pytest.raises(openai.AuthenticationError):
        smollm2.openai("wrong").chat.completions.create(messages=CAPITAL, **GREEDY)
    with pytest.raises(openai.BadRequestError, match="not for embeddings"):
        smollm2.openai("secret").embeddings.create(model=SMOLLM2, input="a")
    with pytest.raises(openai.BadRequestError, match="holds 1024") as too_long:
        chat.create(messages=user("word " * 2000), stream=True, **GREEDY)
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as unsupported:
        chat.create(messages=CAPITAL, modalities=["audio"], **GREEDY)
    assert (unsupported.value.param, unsupported.value.type) == ("modalities", "invalid_request_error")
