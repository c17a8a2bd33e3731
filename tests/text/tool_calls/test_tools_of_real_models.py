import json

import pytest
from chat_support import OSLO, TOOLS, answer, function, hear, turn_of
from text_support import CONTROL, SMOLLM2, byte_tokenizer, user

import seamline
from seamline.benchmarks import llama_cpp

MARKERS = (
    "<|im_end|>",
    "<|eot_id|>",
    "</s>",
    "<|end_of_text|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<|tool_call|>",
)
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": OSLO[0], "arguments": OSLO[1]}}


def with_published(name):
    tokenizer = byte_tokenizer(dict.fromkeys(MARKERS, CONTROL), eos_token_id=258)
    tokenizer.chat_template = (llama_cpp.source() / "models" / "templates" / f"{name}.jinja").read_text("utf-8")
    return tokenizer


@pytest.mark.programs
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<tool_call>"),
        ("Qwen-Qwen3-0.6B", "<tool_call>"),
        ("Qwen-QwQ-32B", "<tool_call>"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "<tool_call>"),
        ("ibm-granite-granite-4.0", "<tool_call>"),
        ("ibm-granite-granite-3.3-2B-Instruct", "<|tool_call|>"),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name"'),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name"'),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "[TOOL_CALLS]"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[TOOL_CALLS]"),
    ],
)
def test_a_call_as_a_published_template_prints_it_is_read_back_and_can_be_forced(name, opening):
    tokenizer, calls = with_published(name), {"role": "assistant", "content": None, "tool_calls": [CALL]}
    messages = [*user("Hi"), calls, {"role": "tool", "tool_call_id": CALL["id"], "content": "It snows"}]
    prompt = turn_of(tokenizer, messages, tools=TOOLS).prompt
    text = tokenizer.decode(prompt)
    assert text.index(OSLO[1]) < text.index("It snows")
    said = tokenizer.encode(text[text.rindex(opening, 0, text.index(OSLO[1])) :], special=True)
    said = tokenizer.decode(said[: next(n for n, token in enumerate(said) if token in tokenizer.end_ids)])
    assert hear(tokenizer, turn_of(tokenizer, tools=TOOLS), said) == ("", "", [OSLO])
    forced = turn_of(tokenizer, tools=TOOLS, tool_choice="required")
    assert answer(tokenizer, forced, wish=said) == ("", "", [("weather", {"city": "Oslo"})])


@pytest.mark.programs
@pytest.mark.parametrize(
    "name",
    [
        "Qwen-QwQ-32B",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "GLM-4.7-Flash",
        "NVIDIA-Nemotron-Nano-v2",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    ],
)
def test_a_published_template_that_opens_the_thinking(name):
    tokenizer = with_published(name)
    turn = turn_of(tokenizer, chat_template_kwargs={"enable_thinking": True})
    assert hear(tokenizer, turn, "Hm.\n</think>\n\nYes.") == ("Yes.", "Hm.", [])


@pytest.mark.filterwarnings("ignore:The chat template of")
def test_a_model_that_knows_no_tools_makes_a_forced_call_and_reads_the_result():
    tools = [function("get_stock_price", {"symbol": {"type": "string"}})]
    messages, keywords = user("What is the price of ACME stock?"), {"tools": tools, "temperature": 0, "max_tokens": 64}
    with seamline.load(SMOLLM2, quantize="q8_0", context=512) as llm:
        reply = llm.chat(messages, tool_choice="required", **keywords)
        (call,) = reply.tool_calls
        assert reply.finish_reason == "tool_calls"
        assert "ACME" in json.loads(call["function"]["arguments"])["symbol"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "417"}
        final = llm.chat([*messages, reply.message, result], **keywords)
    assert final.finish_reason == "stop"
    assert "417" in final.text
