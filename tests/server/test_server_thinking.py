"""Thinking that is turned off, given a budget or left in the content, from a model that always thinks."""

import pytest
from scripted_model import TEMPLATE, write_scripted
from server_support import CHAT, refusal, started, user

import seamline
from seamline.cli.main import execute
from seamline.errors import OptionError

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}]
SWITCHES = "{{ enable_thinking }} {{ reasoning_effort }} {{ mood }} "


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    (folder / "chat.jinja").write_text(SWITCHES + TEMPLATE)
    model, tokenizer = write_scripted(folder)
    return model, "--tokenizer", tokenizer, "--chat-template-file", folder / "chat.jinja", "-t", 1, "--temp", 0


@pytest.fixture(scope="module")
def scripted(files):
    flags = ("--chat-template-kwargs", '{"mood": "glad"}', "--reasoning-effort", "low", "-rea", "--reasoning-budget", 9)
    with started(*files, *flags, "--stream-tool-calls", "--allowed-hosts", "Host.Docker.Internal") as server:
        yield server


def message(server, **fields):
    return server.ok(CHAT, messages=user("?"), **{"max_tokens": 5} | fields)["choices"][0]["message"]


@pytest.mark.parametrize(
    ("fields", "printed"),
    [
        ({}, "True low glad"),
        ({"chat_template_kwargs": {"mood": "sad", "enable_thinking": False}}, "False low sad"),
        ({"reasoning_effort": "high"}, "True high glad"),
        ({"reasoning_effort": "none"}, "False none glad"),
        ({"think": False}, "False low glad"),
        ({"think": "high"}, "True high glad"),
        ({"thinking_budget_tokens": 0}, "False low glad"),
    ],
    ids=str,
)
def test_flags_set_the_templates_variables_and_a_request_overrides_them(scripted, fields, printed):
    assert scripted.ok("/apply-template", messages=user("?"), **fields)["prompt"].startswith(printed + " ")


def test_a_budget_closes_the_thinking(scripted):
    assert message(scripted)["reasoning_content"] == "Two cities."
    tokens = scripted.ok(CHAT, messages=user("?"), reasoning_budget=0, max_tokens=9, logprobs=True)["choices"][0]
    assert "".join(each["token"] for each in tokens["logprobs"]["content"]) == "<think></think>"
    assert "reasoning_content" not in tokens["message"]


def test_the_servers_budget_is_a_limit(scripted):
    endless = {"messages": [*user("?"), {"role": "assistant", "content": "<think>"}], "continue_final_message": True}
    endless |= {"logit_bias": {ord("x") - ord("!"): 999}, "max_tokens": 20}
    for asked, given in ((3, 3), (50, 9), (-1, 9)):
        reply = scripted.ok(CHAT, **endless, reasoning_budget=asked)["choices"][0]["message"]
        assert (reply["reasoning_content"], reply["content"]) == ("x" * given, "x" * (13 - given))  # the closer takes 7


@pytest.mark.parametrize(("style", "reasoning"), [("none", ""), ("deepseek-legacy", "Two cities.")])
def test_thinking_may_stay_in_the_content(scripted, style, reasoning):
    whole = message(scripted, reasoning_format=style)
    assert (whole["content"], whole.get("reasoning_content", "")) == (
        "<think>Two cities.</think>I will look.",
        reasoning,
    )
    chunks = scripted.ok(CHAT, messages=user("?"), max_tokens=5, reasoning_format=style, stream=True)[:-1]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == whole["content"]


def test_a_flag_streams_arguments_as_they_are_written(scripted):
    request = {"model": "any", "messages": user("?"), "tools": TOOLS}
    with scripted.openai().chat.completions.stream(**request) as stream:
        parts = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        calls = stream.get_final_completion().choices[0].message.tool_calls
    whole = message(scripted, tools=TOOLS, max_tokens=99)["tool_calls"]
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        tuple(c["function"].values()) for c in whole
    ]
    assert len(calls) == 2 and {part.index for part in parts} == {0, 1}


def test_an_allowed_host_is_answered(scripted):
    assert scripted.http.get("/props", headers={"host": "host.docker.internal:8080"}).status_code == 200
    assert "--allowed-hosts" in refusal(scripted.http.get("/props", headers={"host": "other.internal"}))[2]


def test_run_prints_the_thinking_that_is_left(files, capsys):
    for flags, wanted in (("--reasoning=on", "<think>Two cities.</think>"), ("--reasoning=off", "<think></think>")):
        assert execute(list(map(str, ["run", *files, "-p", "?", "-n", 9, flags]))) == 0
        assert capsys.readouterr().out.startswith(wanted)


def test_python_takes_a_budget_too(files):
    with seamline.load(files[0], tokenizer=files[2], threads=1) as llm:
        assert llm.chat(user("?"), reasoning_budget=1, temperature=0, max_tokens=10).reasoning_content == "Two cities."
        assert llm.chat(user("?"), reasoning_effort="none", temperature=0, max_tokens=9).reasoning_content == ""
        with pytest.raises(OptionError, match="reasoning_budget is -2"):
            llm.chat(user("?"), reasoning_budget=-2)


@pytest.mark.parametrize(
    "flags",
    [
        ("--chat-template-kwargs", "[1]"),
        ("--chat-template-kwargs", '{"a": NaN}'),
        ("--reasoning-budget", "-2"),
        ("--reasoning-format", "other"),
        ("--allowed-hosts", "http://proxy:80"),
    ],
    ids=str,
)
def test_a_bad_flag_is_named_before_the_model_is_opened(flags, capsys):
    assert execute(["serve", "absent.gguf", *flags]) != 0
    assert flags[0] in capsys.readouterr().err
