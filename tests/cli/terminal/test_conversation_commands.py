"""The commands and the files of a conversation, without a terminal."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_model import write_scripted

import seamline
from seamline.cli.terminal.commands import Chat
from seamline.engine.conversation import Conversation
from seamline.engine.conversation.files import load_conversation, save_conversation

VERSION_1 = """{"format": "seamline-conversation", "version": 1, "messages": [
  {"role": "system", "content": "Tromsø"}, {"role": "user", "content": "one"},
  {"role": "assistant", "content": "1", "reasoning_content": "Hm."}]}
"""


@pytest.fixture(scope="module")
def llm(tiny, template):
    with seamline.load(tiny, chat_template_file=template, threads=1, context=96) as loaded:
        yield loaded


@pytest.fixture
def chat(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Chat(Conversation(llm, [], {"max_tokens": 2, "logit_bias": {64: 100}}), str)


def enter(chat, *lines):
    """The texts of the conversation afterwards."""
    for line in lines:
        if turn := chat.take(line):
            list(turn.stream)
            chat.conversation.record(turn)
    return [message["content"] for message in chat.conversation.messages]


def test_each_command_changes_what_it_says(chat, tmp_path, capsys):
    assert enter(chat, "/system Be brief.", "one") == ["Be brief.", "one", "aa"]
    assert enter(chat, "/set max-tokens 3", "/retry") == ["Be brief.", "one", "aaa"]
    assert enter(chat, "/save 'my chat.json'", "/clear") == ["Be brief."]
    (tmp_path / "notes").write_text("x\r\ny\r\n", "utf-16", newline="")
    assert enter(chat, '/system ""', "/read notes", "two", "six") == ["two\n\nx\ny", "aaa", "six", "aaa"]
    assert enter(chat, "/load my chat.json") == ["Be brief.", "one", "aaa"]
    enter(chat, "/set temp=.5", "/set max_tokens -1", "/set stop User:", "/set logit_bias default")
    capsys.readouterr()
    enter(chat, "/set")
    assert capsys.readouterr().err == 'temperature is 0.5\nstop is "User:"\n'


@pytest.mark.parametrize("text", ["/etc/hosts?", "/* a */", "// b", "/usr is what", "/no_think", "/", '"""a""" b'])
def test_other_text_with_a_slash_or_a_fence_is_a_message(chat, text):
    assert enter(chat, text)[0] == text


def test_a_space_or_a_fence_makes_a_command_a_message(chat):
    assert enter(chat, " /clear", '"""\n/help\nme\n"""')[::2] == ["/clear", "/help\nme"]


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("/claer", "", "Did you mean /clear"),
        ("/exit", "", "Ctrl-D ends"),
        ("/clear the table", "", "put a space before it"),
        ("/save", "", "/save FILE"),
        ("/set temprature 1", "", "Did you mean temperature"),
        ("/set temperature hot", "", "finite number"),
        ('/set logit_bias {"9999": 1}', "", "ids run from"),
        ("/set grammar nonsense", "", "grammar"),
        ("/system " + "x" * 100, "", "context holds 96"),
        ("/read absent", "", "Cannot read"),
        ("/read a\0b", "", "NUL"),
        ("/load file", "{", "not JSON"),
        ("/load file", "7", "no list of messages"),
        ("/load file", '[{"role": "user", "content": 1}]', r"In file: The content of messages\[0\]"),
        ("/load file", '[{"role": "bot", "content": "a"}]', "must be one of"),
        ("/load file", '[{"role": "user", "content": "\\ud800"}]', "encoding"),
        ("/load file", VERSION_1.replace('n": 1', 'n": 2'), "version 2"),
        ("/save file", VERSION_1.replace('n": 1', 'n": 2'), "Give another name"),
        ("/save file", '{"messages": []}', "Give another name"),
        ("/save file", "GGUF\0", "Give another name"),
        ("/save absent/file", "", "Create the folder"),
    ],
)
def test_an_error_leaves_the_conversation_and_the_files(chat, tmp_path, line, content, message):
    (tmp_path / "file").write_text(content, "utf-8")
    before = enter(chat, "one"), dict(chat.conversation.keywords)
    with pytest.raises(seamline.SeamlineError, match=message):
        chat.take(line)
    assert (enter(chat), chat.conversation.keywords) == before
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == [content]


def test_a_file_that_is_too_long_does_not_block_later_messages(chat, tmp_path):
    (tmp_path / "long").write_text("x" * 200)
    with pytest.raises(seamline.ContextFullError):
        enter(chat, "/read long", "one")
    assert enter(chat, "two") == ["two", "aa"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_however_it_was_saved(chat, tmp_path, encoding):
    (tmp_path / "old").write_text(VERSION_1, encoding, newline="\r\n")
    enter(chat, "/load old", "/save old")
    assert json.loads((tmp_path / "old").read_text("utf-8")) == json.loads(VERSION_1)


def test_turns_that_leave_the_prompt_are_still_saved(chat, tmp_path):
    messages = [{"role": role, "content": "12345"} for _ in range(500) for role in ("user", "assistant")]
    (tmp_path / "long").write_text(json.dumps(messages))
    enter(chat, "/load long")
    assert chat.take("12345").dropped == 500 - (96 - 2 - len("<u>12345\n<a>")) // len("<u>12345\n<a>12345\n")
    assert len(enter(chat, "12345")) == 1002


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "assistant", "text", "é\n"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["messages", "role", "content", "tool_calls", "type", "format"]), inner)
        | st.fixed_dictionaries({"role": st.just("assistant"), "content": inner})
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(value=JSON)
def test_any_json_is_refused_or_survives_saving(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("json") / "file"
    path.write_text(json.dumps(value))
    try:
        messages = load_conversation(str(path))
    except seamline.OptionError as error:
        assert str(path) in str(error)
    else:
        save_conversation(f"{path}.json", messages)
        assert load_conversation(f"{path}.json") == messages


@pytest.mark.parametrize("as_events", [False, True])
def test_thinking_goes_back_to_a_template_of_channels(tmp_path, as_events):
    template = (
        "{% for m in messages %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}"
        "<|end|>{% endif %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
        "{{ raise_exception('Tags in content') if '<|channel|>' in m.content }}{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    said = ["<|channel|>analysis<|message|>", "Hm.", "<|end|><|start|>assistant<|channel|>final<|message|>", "Yes."]
    model, tokenizer = write_scripted(tmp_path, {"t": said}, template)
    with seamline.load(model, tokenizer=tokenizer, threads=1, context=512) as llm:
        chat = Chat(Conversation(llm, [], {"temperature": 0}, as_events), str)
        assert enter(chat, "one", "two") == ["one", "Yes.", "two", "Yes."]
        assert chat.conversation.messages[1]["reasoning_content"] == "Hm."


def test_another_conversation_is_replaced_only_when_asked_twice(chat, tmp_path):
    (tmp_path / "old chat").write_text(VERSION_1)
    enter(chat, "one")
    with pytest.raises(seamline.OptionError, match="again to replace it"):
        enter(chat, r"/save old\ chat")
    assert (tmp_path / "old chat").read_text() == VERSION_1
    assert enter(chat, "/save old chat", "/clear", "/load old chat") == ["one", "aa"]
