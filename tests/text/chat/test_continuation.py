import json

import pytest
from chat_support import FAMILIES, HERMES, QWQ, TOOLS, answer, hear, tokenizer_of, turn_of
from text_support import SMOLLM2, transformers_tokenizer, user

from seamline.errors import OptionError, UnsupportedError

WITH_REASONING = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content | trim }}</think>{% endif %}{{ m.content }}<|im_end|>
{% endfor %}"""
SKIPS_THINKING = HERMES.replace("+ m.content", "+ '<think></think>' * (m.role == 'assistant') + m.content")
OPENING = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
SCHEMA["additionalProperties"] = False


def after(content="", **more):
    return [*user("Hi"), {"role": "assistant", "content": content, **more}]


def continued(tokenizer, messages, **keywords):
    return turn_of(tokenizer, messages, **{"continue_final_message": True} | keywords)


@pytest.mark.parametrize("content", ["The answer is", "The answer is ", "Hi", "1.\n"])
@pytest.mark.parametrize("family", ["qwen", "llama", "mistral named", "granite", "no tools or system"])
def test_the_prompt_is_what_transformers_renders(family, content):
    expected = transformers_tokenizer(SMOLLM2).apply_chat_template(
        after(content), chat_template=FAMILIES[family].template, continue_final_message=True, tokenize=False
    )
    tokenizer = tokenizer_of(family)
    assert continued(tokenizer, after(content)).prompt == tokenizer.encode(expected, special=True)


@pytest.mark.parametrize("family", ["qwen", "hermes with control tags"])
@pytest.mark.parametrize(
    ("template", "last", "ending"),
    [
        (HERMES, after("<think>\nSo"), "<think>\nSo"),
        (HERMES, after(reasoning_content="So"), "<think>\nSo"),
        (SKIPS_THINKING, after(reasoning_content="So"), "<think>\nSo"),
        (SKIPS_THINKING, after("<think>\nSo"), "<think>\nSo"),
        (SKIPS_THINKING.replace("<think></think>", "</think>"), after("\n<think>So"), "<think>So"),
        (WITH_REASONING, after(reasoning_content="So "), "<think>So"),
    ],
)
def test_thinking_goes_on(family, template, last, ending):
    tokenizer = tokenizer_of(family, template)
    turn = continued(tokenizer, last)
    assert turn.prompt == tokenizer.encode(OPENING + ending, special=True)
    assert hear(tokenizer, turn, " far.\n</think>\n\nYes") == ("Yes", " far.", [])


@pytest.mark.parametrize("content", ["Yes,", "<think>So.</think>Yes,", "So.</think>Yes,"])
def test_an_answer_goes_on_as_content(content):
    tokenizer = tokenizer_of("hermes with control tags", QWQ)
    turn = continued(tokenizer, after(content))
    assert turn.prompt == tokenizer.encode(OPENING + content, special=True)
    assert hear(tokenizer, turn, " and no") == (" and no", "", [])


def test_a_marker_in_the_unfinished_message_stays_text():
    tokenizer = tokenizer_of("qwen")
    wanted = tokenizer.encode(OPENING, special=True) + tokenizer.encode("a<|im_end|>")
    assert continued(tokenizer, after("a<|im_end|>")).prompt == wanted


@pytest.mark.parametrize("family", ["qwen", "hermes with plain tags"])
@pytest.mark.parametrize("begun", ["", "{", '{"ci', '{\n  "city": "K', '{"city": "Oslo"}'])
@pytest.mark.parametrize("thought", ["", "<think>So.</think>\n"])
def test_json_goes_on_within_its_schema(family, begun, thought):
    tokenizer = tokenizer_of(family)
    turn = continued(tokenizer, after(thought + begun), sampling={"json_schema": SCHEMA})
    assert json.loads(begun + answer(tokenizer, turn, wish="{")[0]) in ({"city": "Oslo"}, {"city": "Köln"})


def test_a_schema_waits_for_the_thinking_and_a_grammar_goes_on_too():
    tokenizer = tokenizer_of("qwen")
    turn = continued(tokenizer, after(reasoning_content="So"), sampling={"json_schema": {"const": 7}})
    assert answer(tokenizer, turn, wish=" far</think>no") == ("7", " far", [])
    turn = continued(tokenizer, after("one "), sampling={"grammar": 'root ::= "one two"'})
    assert answer(tokenizer, turn)[0] == "two"


@pytest.mark.parametrize(
    ("messages", "keywords", "fault"),
    [
        (user("Hi"), {}, "needs a last message from the assistant"),
        (after(tool_calls=[{"name": "clock"}]), {}, "without tool calls"),
        (after("a"), {"continue_final_message": 1}, "must be true, false"),
        (after("a"), {"continue_final_message": "reasoning_content"}, "has content"),
        (after("a"), {"tools": TOOLS, "tool_choice": "required"}, "forced tool call"),
        (after("a"), {"sampling": {"json_schema": SCHEMA}}, "not the start of a text"),
    ],
)
def test_what_cannot_be_continued_is_refused(messages, keywords, fault):
    tokenizer = tokenizer_of("qwen")
    with pytest.raises(OptionError, match=fault):
        answer(tokenizer, continued(tokenizer, messages, **keywords))


def test_a_template_that_cannot_be_continued_is_refused():
    with pytest.raises(OptionError, match="does not print the last message"):
        continued(tokenizer_of("qwen", "{{ messages[0].content }}"), after("a"))
    with pytest.raises(UnsupportedError, match="marks thinking in a way"):
        continued(
            tokenizer_of("qwen", WITH_REASONING.replace("</think>", " So: ").replace("<think>", "")),
            after(reasoning_content="a"),
        )
