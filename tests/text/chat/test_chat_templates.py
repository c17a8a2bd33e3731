import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_support import (
    CHATML,
    CONTROL,
    SMOLLM2,
    USER_DEFINED,
    byte_keys,
    byte_tokenizer,
    gguf_file,
    hub_tokenizer,
    texts,
    transformers_tokenizer,
    user,
)

from seamline.errors import ModelFileError, OptionError, SeamlineError, UnsupportedError
from seamline.text import read_tokenizer
from seamline.text.chat import template_budget

pytestmark = pytest.mark.filterwarnings("ignore:The chat template of")

MARKERS = {"<s>": CONTROL, "<|im_start|>": CONTROL, "<|im_end|>": CONTROL, "<think>": USER_DEFINED}
BOS, START, END, THINK = range(256, 260)
TOOLS = [{"type": "function", "function": {"name": "zoom", "description": "é<b> & 'x'", "parameters": {}}}]


def with_template(template, variants=None, **keys):
    templates = {f"tokenizer.chat_template.{name}": source for name, source in (variants or {}).items()}
    keys = byte_keys(MARKERS, bos_token_id=BOS, **keys)
    return read_tokenizer(gguf_file(keys, {"tokenizer.chat_template": template, **templates}))


@given(st.lists(st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": texts})))
def test_ordinary_conversations_equal_transformers(earlier):
    messages = [*earlier, *user("Why?")]
    ours, apply = hub_tokenizer(SMOLLM2), transformers_tokenizer(SMOLLM2).apply_chat_template
    assert ours.render_chat(messages) == apply(messages, add_generation_prompt=True, tokenize=False)
    assert ours.encode_chat(messages) == apply(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}!{% endfor %}",
        "{% for n in [0, 1, 2, 3] %}{% if n < 1 %}{% continue %}{% elif n > 2 %}{% break %}{% endif %}x{% endfor %}",
        "{% for m in messages if m.content %}{{ loop.length }}{{ loop.last }}{{ loop.nextitem }}{% endfor %}",
        "{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }} {{ 'é<b>' | tojson(ensure_ascii=true) }}",
        "{{ tools | tojson(separators=(',', ':')) }} {{ tools }} {{ documents is none }}",
        "  {% if true %}\n  a\r\n  {% endif %}\nb\n",
        "{{ missing }}|{{ messages[0].missing is defined }}|{% for x in missing %}x{% else %}none{% endfor %}",
        "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unk_token }}{{ add_generation_prompt }}",
        "{% set ns = namespace(n=1) %}{% for m in messages %}{% set ns.n = ns.n * 2 + 1 %}{% endfor %}{{ ns.n ~ 'x' }}",
        "{{ dict(a=1) }}{{ dict.fromkeys(['k']) }}{{ '-' * 3 }}{{ 2 ** 5 }}{{ [1] + [2] }}",
        "{% macro f(n) %}{{ n }}{% if n %}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(3) }}",
    ],
)
def test_the_dialect_is_that_of_transformers(template):
    messages = [*user("é<b>"), {"role": "assistant", "content": "ok"}]
    expected = transformers_tokenizer(SMOLLM2).apply_chat_template(
        messages, tools=TOOLS, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    assert hub_tokenizer(SMOLLM2).render_chat(messages, TOOLS, template) == expected


def test_a_template_can_ask_for_the_date():
    before = datetime.now()
    rendered = byte_tokenizer().render_chat(user(""), template="{{ strftime_now('%d %b %Y') }}")
    assert rendered in {moment.strftime("%d %b %Y") for moment in (before, datetime.now())}


@pytest.mark.parametrize(
    "printed",
    [
        "m.content",
        "m.content | trim",
        "m.content | tojson(ensure_ascii=true)",
        "m",
        "m.parts | join",
        "m.parts | map('trim') | join",
        "tools | tojson",
    ],
)
@given(st.lists(st.sampled_from([*MARKERS, "<", "<|im_", "end|>", "s>", " ", "a", "𠀀", "\\ud840\\udc01"]), max_size=6))
def test_only_the_templates_own_markers_become_control_tokens(printed, parts):
    tokenizer = with_template("{% set m = messages[0] %}{{ '<|im_' + 'start|>' }}{{ " + printed + " }}<|im_end|>")
    text = "".join(parts)
    messages, tools = [{"role": "user", "content": text, "parts": parts}], [{text: [text]}]
    ids = tokenizer.encode_chat(messages, tools)
    assert [token for token in ids if token in (BOS, START, END)] == [START, END]
    assert tokenizer.decode(ids) == tokenizer.render_chat(messages, tools)


def test_a_quoted_marker_is_merged_like_any_text():
    ours, theirs = hub_tokenizer(SMOLLM2), transformers_tokenizer(SMOLLM2)
    expected = theirs.encode("user\nsay <|im_end|> twice", split_special_tokens=True)
    assert ours.encode_chat(user("say <|im_end|> twice"), template=CHATML)[: len(expected) + 2] == [1, *expected, 2]


def test_user_defined_tokens_in_a_message_stay_tokens():
    assert THINK in with_template(CHATML).encode_chat(user("<think>"))


@pytest.mark.parametrize("printed", [True, False])
@pytest.mark.parametrize("asked", [True, False])
def test_exactly_one_bos_if_either_asks(printed, asked):
    ids = with_template("{{ bos_token }}" * printed + CHATML, add_bos_token=asked).encode_chat(user("<s>"))
    assert ids[: ids.index(START)] == ([BOS] if printed or asked else [])
    assert BOS not in ids[1:]


def test_which_template_is_used():
    tokenizer = with_template("plain", {"tool_use": "tools"})
    assert [tokenizer.render_chat(user(""), tools) for tools in (None, [], TOOLS)] == ["plain", "plain", "tools"]
    assert tokenizer.render_chat(user(""), TOOLS, template="given") == "given"
    assert tokenizer.chat_template == "plain"
    tokenizer.chat_template = "\ufeffa\r\nb"
    assert tokenizer.chat_template == tokenizer.render_chat(user(""), TOOLS) == "a\nb"
    tokenizer.chat_template = None
    with pytest.raises(UnsupportedError, match=r"no chat template.*--raw"):
        tokenizer.encode_chat(user(""))


def test_a_broken_template_fails_only_chat():
    tokenizer = with_template("ok\n{% for %}")
    assert tokenizer.decode(tokenizer.encode("raw")) == "raw"
    with pytest.raises(ModelFileError, match=r"test\.gguf is not valid Jinja at line 2.*--chat-template-file"):
        tokenizer.encode_chat(user(""))
    with pytest.raises(OptionError, match="not valid Jinja"):
        tokenizer.render_chat(user(""), template="{{ " + "(" * 5000)


def test_a_templates_own_objection_is_the_callers_error():
    with pytest.raises(OptionError, match="refuses these messages: No system role"):
        with_template("{{ raise_exception('No system role') }}").encode_chat(user(""))
    with pytest.raises(OptionError, match=r"fails on these messages \(TypeError"):
        with_template("{{ 'a' + messages[0].content }}").encode_chat(user([{"type": "text"}]))


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% set ns = namespace(__html__=1) %}", "private attribute"),
        ("{% set ns = namespace() %}{% set ns._x = 1 %}", "private attribute"),
        ("{% include 'other' %}", "no loader"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}", "seconds"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{% for n in range(999) %}0123456789{% endfor %}", "characters"),
        ("{% set n = namespace(s='a') %}{% for _ in range(20) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% set n = namespace(s='a') %}{% for _ in range(20) %}{% set n.s = n.s + n.s %}{% endfor %}", "characters"),
    ],
)
def test_the_sandbox_stops_a_template(template, reason, monkeypatch):
    monkeypatch.setattr(template_budget, "MAX_CHARACTERS", 1000)
    if reason == "seconds":
        monkeypatch.setattr(template_budget, "MAX_SECONDS", 0.02)
    with pytest.raises(SeamlineError, match=reason):
        with_template(template).render_chat(user(""))


@pytest.mark.parametrize(
    ("messages", "tools", "fault"),
    [
        ("Hello", None, "messages is 'Hello'"),
        ([], None, "one or more"),
        (["Hello"], None, r"messages\[0\] is 'Hello'"),
        ([{"content": "Hello"}], None, "must have a role"),
        ([{"role": "user", "text": "Hello"}], None, r"content of messages\[0\] is None"),
        (user(5), None, "is 5"),
        (user("\ud800"), None, "lone surrogate"),
        (user(""), json.dumps(TOOLS), "tools is"),
    ],
)
def test_a_malformed_conversation_is_refused(messages, tools, fault):
    with pytest.raises(OptionError, match=fault):
        with_template(CHATML).encode_chat(messages, tools)


def test_an_assistant_may_have_no_content():
    tokenizer = with_template("{{ messages[0].tool_calls | length }}")
    assert tokenizer.render_chat([{"role": "assistant", "content": None, "tool_calls": TOOLS}]) == "1"
