import copy
import warnings

import pytest
from chat_support import FAMILIES, HERMES, OSLO, TOOLS, UTC, function, named, tokenizer_of, turn_of
from text_support import CHATML, SMOLLM2, transformers_tokenizer, user

from seamline.errors import OptionError, SeamlineWarning, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:The chat template of")
each_family = pytest.mark.parametrize("family", FAMILIES)


def call(name, arguments, identity="call_0123456789abcdef"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def history(*calls, **assistant):
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"result {n}"} for n, c in enumerate(calls)]
    return [*user("Hi"), {"role": "assistant", "tool_calls": list(calls), **assistant}, *results]


def prompt(family, messages, template=None, **keywords):
    tokenizer = tokenizer_of(family, template)
    return tokenizer.decode(turn_of(tokenizer, messages, **({"tools": TOOLS} | keywords)).prompt)


@each_family
def test_content_may_be_null_absent_or_empty_and_arguments_are_encoded_once(family):
    variants = [
        history(call(*OSLO), **content) for content in ({"content": None}, {}, {"content": ""}, {"content": []})
    ]
    variants.append(history(call("weather", {"city": "Oslo"}), refusal=None))
    before = copy.deepcopy(variants)
    (text,) = {prompt(family, messages) for messages in variants}
    assert text.count('{"city": "Oslo"}') == text.count("result 0") == 1
    assert "None" not in text
    assert '"utc": {"type": "boolean"}' in text
    assert variants == before


@pytest.mark.parametrize("family", ["qwen", "mistral named"])
def test_the_prompt_is_what_transformers_renders(family):
    ours, theirs = (history(call("weather", text, "abcdefghi"), content="") for text in (OSLO[1], {"city": "Oslo"}))
    expected = transformers_tokenizer(SMOLLM2).apply_chat_template(
        theirs, tools=TOOLS, chat_template=FAMILIES[family].template, add_generation_prompt=True, tokenize=False
    )
    del ours[1]["content"]
    assert prompt(family, ours) == tokenizer_of(family).render_chat(ours, TOOLS) == expected


@each_family
@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_every_call_and_result_is_printed_before_the_next_question(family, tool_choice):
    messages = [*history(call(*OSLO, "a"), call(*UTC, "b")), *user("And then?")]
    text = prompt(family, messages, tool_choice=tool_choice)
    assert text.index(OSLO[1]) < text.index("result 0") < text.index("result 1") < text.index("And then?")
    assert text.index(OSLO[1]) < text.index(UTC[1]) < text.index("result 1")
    assert ("boolean" in text) == (tool_choice == "auto")


def test_mistrals_short_ids_still_pair_a_call_with_its_result():
    text = prompt("mistral named", history(call(*OSLO, "first"), call(*UTC, "second")))
    first, second = (part[:9] for part in text.split("[CALL_ID]")[1:])
    assert first != second
    assert f"{first} result 0" in text
    assert f"{second} result 1" in text


@pytest.mark.parametrize(
    ("family", "marker"), [("granite", "<|tool_call|>"), ("mistral list", "[TOOL_CALLS]"), ("llama", "<|eot_id|>")]
)
def test_a_marker_that_the_caller_spells_stays_text(family, marker):
    tokenizer = tokenizer_of(family)
    (token,) = tokenizer.encode(marker, special=True)[-1:]

    def count(text):
        messages = history(call("weather", {"city": text}), content=text)
        messages[0]["content"], messages[2]["content"] = [{"type": "text", "text": text}], text
        tools = [function("weather", {text: {"description": text}})]
        keywords = {"tools": tools, "chat_template_kwargs": {"note": text}}
        return turn_of(tokenizer_of(family, FAMILIES[family].template + "{{ note }}"), messages, **keywords).prompt

    assert count(marker).count(token) == count("a").count(token) >= 1


def test_the_fallback_is_announced_and_used_only_where_needed():
    with pytest.warns(SeamlineWarning, match="described in the first message"):
        text = prompt("no tools", [{"role": "developer", "content": "Be brief."}, *user("Hi")])
    assert text.startswith("<|im_start|>system\nBe brief.\n\nYou can call")
    other_form = HERMES.replace("{{ c.function | tojson }}", "<function={{ c.function.name }}>")
    with pytest.warns(SeamlineWarning, match="described in the first message"):
        assert "<function=" not in prompt("qwen", history(call(*OSLO)), other_form)
    with pytest.warns(SeamlineWarning, match="prints no tools"):
        tokenizer_of("no tools").render_chat(user("Hi"), TOOLS)
    with warnings.catch_warnings(action="error"):
        assert "You can call" not in prompt("qwen", user("Hi")) + prompt("no tools", user("Hi"), tools=None)


def system(content):
    return [{"role": "system", "content": content}]


ANSWER = [{"role": "assistant", "content": "Yes"}]


@pytest.mark.parametrize(
    ("messages", "joined"),
    [
        (system("A") + user("Hi"), user("A\n\nHi")),
        ([*system("A"), {"role": "developer", "content": "B"}, *user("Hi")], user("A\n\nB\n\nHi")),
        (user("Hi") + ANSWER + system("A") + user("So?"), user("Hi") + ANSWER + user("A\n\nSo?")),
        (user("Hi") + system("A"), user("Hi\n\nA")),
        (system("A") + ANSWER + user("Hi"), user("A") + ANSWER + user("Hi")),
        (system("A"), user("A")),
    ],
)
@pytest.mark.parametrize("template", [None, CHATML.replace("in messages", "in messages if m.role != 'system'")])
def test_a_system_message_that_the_template_refuses_or_drops_joins_the_users(messages, joined, template):
    with pytest.warns(SeamlineWarning, match="takes no system message at all"):
        text = prompt("no tools or system", messages, template, tools=None)
    assert text == tokenizer_of("no tools or system", template).render_chat(joined)


def test_a_system_message_stays_where_the_template_takes_it():
    first_only = CHATML.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    messages = system("A") + user("Hi") + ANSWER + system("B") + user("So?")
    with warnings.catch_warnings(action="error"):
        assert prompt("no tools", messages, tools=None) == tokenizer_of("no tools").render_chat(messages)
    with pytest.warns(SeamlineWarning, match="after the first message"):
        text = prompt("no tools", messages, first_only, tools=None)
    assert text == tokenizer_of("no tools").render_chat(messages[:3] + user("B\n\nSo?"))


def test_a_template_that_keeps_only_its_last_system_message_loses_none():
    """As DeepSeek-R1's does."""
    last_only = "{{ (messages | selectattr('role', '==', 'system') | list or [{}])[-1].content }}"
    last_only += CHATML.replace("in messages", "in messages if m.role != 'system'")
    render, later = tokenizer_of("no tools", last_only).render_chat, user("Hi") + ANSWER + system("B") + user("So?")
    with warnings.catch_warnings(action="error"):
        assert prompt("no tools", later, last_only, tools=None) == render(later)
    with pytest.warns(SeamlineWarning, match="only one system message"):
        text = prompt("no tools", system("A") + later, last_only, tools=None)
    assert text == render(system("A") + later[:2] + user("B\n\nSo?"))


def test_parts_are_joined_and_template_keywords_arrive():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert prompt("qwen", user(parts)) == prompt("qwen", user("a\nb"))
    silent = prompt("qwen", user("a"), chat_template_kwargs={"enable_thinking": False})
    assert silent == prompt("qwen", user("a")) + "<think>\n\n</think>\n\n"
    with pytest.raises(UnsupportedError, match=r"content\[0\] is an image_url.*--vision or --mmproj"):
        prompt("qwen", user([{"type": "image_url", "image_url": {}}]))


def test_a_templates_own_exception_is_the_callers_error():
    with pytest.raises(OptionError, match="refuses these messages: No such role"):
        prompt("mistral list", [{"role": "critic", "content": "a"}])


@pytest.mark.parametrize(
    ("messages", "keywords", "fault"),
    [
        (history(call("clock", "{oops")), {}, r"arguments of messages\[1\].tool_calls\[0\]"),
        (history(call("clock", "[1]")), {}, "must be a JSON object"),
        (history({"id": "1"}), {}, "must name a function"),
        ([{"role": "assistant", "tool_calls": "x"}], {}, "must be a list"),
        ([{"role": "tool", "content": "", "tool_call_id": 5}], {}, "`tool_call_id` of"),
        (user(["a"]), {}, "must be a part"),
        (None, {"tools": "weather"}, "must be a list"),
        (None, {"tools": [{"type": "web_search"}]}, r"tools\[0\] is"),
        (None, {"tools": [function('a"b', {})]}, "The name of"),
        (None, {"tools": [function("a", {}, strict=1)]}, "`strict` of"),
        (None, {"tools": [function("a", {}, parameters={"type": "string"})]}, 'of type "object"'),
        (None, {"tools": TOOLS * 2}, "Two tools are named 'weather'"),
        (None, {"tools": TOOLS * 300}, "600 tools; the limit is 512"),
        (None, {"tool_choice": "any"}, "tool_choice is 'any'"),
        (None, {"tool_choice": named("launch")}, "'launch', which is not among"),
        (None, {"tool_choice": "required", "tools": []}, "there are no tools"),
        (None, {"parallel_tool_calls": "no"}, "must be true or false"),
        (None, {"chat_template_kwargs": [1]}, "must be an object"),
        (None, {"chat_template_kwargs": {"messages": []}}, "cannot hold `messages`"),
    ],
)
def test_a_malformed_request_is_refused(messages, keywords, fault):
    with pytest.raises(OptionError, match=fault):
        prompt("qwen", messages, **keywords)
