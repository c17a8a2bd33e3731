"""The round trip through llama.cpp's collection of templates. What a model says is rendered by transformers."""

import json
import os
import re
import warnings
from contextlib import suppress
from functools import cache

import jsonschema
import pytest
from chat_support import answer, function, hear, parse, streamed, text_of, turn_of
from text_support import CONTROL, UNUSED, USER_DEFINED, byte_tokenizer, user

from seamline.benchmarks import llama_cpp

pytestmark = [pytest.mark.programs, pytest.mark.slow]

TEXT = {"type": "string", "description": "a"}
NESTED = {
    "type": "object",
    "description": "a",
    "properties": {"label": TEXT, "size": {"type": "integer"}, "open": {"type": "boolean"}},
    "additionalProperties": TEXT,
}
TOOLS = [
    function("write_file", {"code": TEXT, "path": TEXT}),
    function("plot", {"count": {"type": "integer"}, "log": {"type": "boolean"}, "step": {"type": "number"}}),
    function("nest", {"tree": NESTED}),
    function("move", {"steps": {"type": "integer"}}),
    function("now", {}),
]
LISTS = function("lists", {"names": {"type": "array", "items": TEXT}, "rows": {"type": "array", "items": NESTED}})
for each in (*TOOLS, LISTS):
    for schema in each["function"]["parameters"]["properties"].values():
        schema.setdefault("description", "a")
CODE = 'def f(a, b):\n\tif a < b and b > 0:\n        return {"k": [a, \'\\n\']}  # "so", then\n\n'
WRITE, PLOT = ("write_file", {"code": CODE, "path": "a b.py"}), ("plot", {"count": -3, "log": True, "step": 0.5})
CASES = [
    [WRITE],
    [PLOT],
    [("write_file", {"code": '  it\'s "Köln" 日本語 🦙 ', "path": "007"})],
    [("write_file", {"code": '{"a": 1}', "path": "true"})],
    [("write_file", {"code": "", "path": "1.50"})],
    [("nest", {"tree": {"label": "it's 12", "open": False, "size": 12}})],
    [("lists", {"names": ["1", "é"], "rows": [{"label": "2", "size": 2}, {"open": True}]})],
    [("lists", {"names": [], "rows": []})],
    [("now", {})],
    [PLOT, WRITE],
]
THINKING = {"enable_thinking": True, "reasoning_effort": "high"}
FALLING_BACK = {"meetkai-functionary-medium-v3.2"}
"""Its calls have no marker: a reply's first word names the tool, or the user."""
ENDS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>", "<|calls|>", "<|flush|>", "<|eot|>"),
    *("<turn|>", "<|tool_response>", "<seed:eos>", "<|END_OF_TURN_TOKEN|>", "[e~[", "<|ifm|im_end|>", "<SPECIAL_12>"),
    *("<|end_of_msg|>", "<end_of_sentence>", "<｜end▁of▁sentence｜>", "<|end_of_text|>", "<|role_end|>", "<sep>"),
    *("</assistant>", "<｜hy_eos:opensource｜>", "<|content_model_end_sampling|>", "<|assistant_end|>"),
)
MARKER = re.compile(r"\]<\]minimax\[>\[|｜DSML｜|<(?!/?｜DSML)[^<>\s=]+>|\[/?[A-Z_]{4,}\]")


@cache
def sources():
    return {
        path.stem: path.read_text("utf-8") for path in sorted((llama_cpp.source() / "models/templates").glob("*.jinja"))
    }


def rendered(source, messages, tools, prompting, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    named = {"bos_token": "<s>", "eos_token": "</s>", **THINKING}
    keywords = {"tools": tools, "chat_template": source, "add_generation_prompt": prompting}
    return render_jinja_template([messages], **keywords, **named | variables)[0][0]


def tools_for(calls):
    return [*TOOLS, LISTS] if calls and calls[0][0] == "lists" else TOOLS


def written(source, calls, thought="", content=""):
    """What the template prints after the question, less the prompt, or None if it does not print the message."""
    tools = tools_for(calls)
    for blank, encode in (("", dict), (None, dict), ("", json.dumps), (None, json.dumps)):
        message = {"role": "assistant", "content": content or blank, "reasoning_content": thought}
        message |= dict.fromkeys(("thinking", "reasoning") if thought else (), thought)
        if calls:
            message["tool_calls"] = [
                {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
                for n, (name, arguments) in enumerate(calls)
            ]
        with suppress(Exception):
            prompt = rendered(source, user("Question"), tools, True).rpartition("Question")[2]
            text = rendered(source, [*user("Question"), message], tools, False).rpartition("Question")[2]
            shared = os.path.commonprefix([prompt, text])  # noqa: RUF071
            if shared != prompt and shared.rfind("<") > shared.rfind(">"):
                shared = shared[: shared.rfind("<")]
            text = text.removeprefix(shared).removeprefix("<|CHATBOT_TOKEN|>")
            text = re.split("|".join(map(re.escape, (*ENDS, "<|START_OF_TURN_TOKEN|>"))), text)[0]
            text = re.sub(r', "id": "abcdefgh."|<\|content_text\|><\|end_message\|><\|message_model\|>', "", text)
            if all(name in text for name, _ in calls) and thought in text and content in text:
                return re.sub(r"(<\|end\|>|<\|message_sep\|>)\s*$", "", text)
    return None


@cache
def calling():
    return {name: source for name, source in sources().items() if written(source, [PLOT])}


@cache
def tokenizer_for(name, kind=CONTROL):
    """Every marker that the template prints is a token of this kind."""
    source = sources()[name]
    texts = (written(source, [PLOT], "Hm."), written(source, [], "Hm.", "Yes."), written(source, [PLOT]))
    keys = {"<count>", "<log>", "<step>", "</count>", "</log>", "</step>"}
    markers = {marker for text in texts for marker in MARKER.findall(text or "")} - keys
    markers |= {"<think>", "</think>", *re.findall(r"<\|\w+\|>", source)}
    ends = [end for end in ENDS if end in source]
    if "<|call|>" not in source and "<|calls|>" not in source:
        markers.discard("<|end|>")
    markers = dict.fromkeys(["</s>", "<s>", *ends], CONTROL) | dict.fromkeys(sorted(markers - {*ends}), kind)
    markers |= dict.fromkeys(("<|call|>", "<|return|>") if "<|end|>" in markers else (), CONTROL)
    markers |= {f"[PAD{n}]": UNUSED for n in range(128 - len(markers))}  # a sampler is compiled for each size
    tokenizer = byte_tokenizer(markers, eos_token_id=256, bos_token_id=257)
    tokenizer.chat_template = source
    return tokenizer


def own_turn(tokenizer, messages=None, **keywords):
    """A warning would mean the fallback."""
    with warnings.catch_warnings(action="error"):
        return turn_of(tokenizer, messages, chat_template_kwargs=THINKING, **keywords)


def after_thinking(turn, said):
    """A template's history may leave out the thinking that its prompt opens."""
    closer = turn.reply.think_tags[1]
    return closer + said if turn.reply.is_thinking and closer not in said else said


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def each_template(check, names=None):
    """The names are known only where the collection is installed, so they cannot be parameters."""
    faults = {}
    for name in sorted(calling().keys() - FALLING_BACK) if names is None else names:
        try:
            check(name, sources()[name])
        except Exception as fault:
            faults[name] = f"{type(fault).__name__}: {fault}".partition("\nassert")[0][:400].replace("\n", "⏎")
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())


def test_nearly_every_template_that_prints_calls_is_read_and_the_others_warn():
    assert len(calling()) >= 60
    assert len(FALLING_BACK) <= 0.1 * len(calling())
    for name in FALLING_BACK:
        with pytest.warns(match="described in the first message"):
            turn_of(tokenizer_for(name), tools=TOOLS)


def test_calls_come_back_from_text_with_another_models_tokenizer():
    tokenizer = byte_tokenizer()

    def check(name, source):
        for calls in CASES:
            if said := written(source, calls):
                with warnings.catch_warnings(action="error"):
                    message = tokenizer.parse_reply(said, tools_for(calls), source)
                read = [
                    (each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", ())
                ]
                assert (decoded(read), message["content"], message.get("reasoning_content")) == (calls, None, None), (
                    said
                )

    each_template(check)


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
def test_calls_come_back_from_tokens_wherever_the_text_is_cut(kind):
    def check(name, source):
        tokenizer = tokenizer_for(name, kind)
        for calls in CASES:
            if said := written(source, calls):
                turn = own_turn(tokenizer, tools=tools_for(calls))
                text = text_of(tokenizer, turn, tokenizer.encode(after_thinking(turn, said), special=True))
                content, reasoning, read = whole = parse(turn, [text])
                assert (content, reasoning, decoded(read)) == ("", "", calls), said
                assert parse(turn, text) == whole
                assert [(call.name, call.arguments) for call in streamed(turn, text)[1]] == read
                if calls == [PLOT]:
                    assert all(parse(turn, [text[:cut], text[cut:]]) == whole for cut in range(len(text)))

    each_template(check)


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
def test_thinking_text_and_calls_are_told_apart(kind):
    def check(name, source):
        tokenizer = tokenizer_for(name, kind)
        turn = own_turn(tokenizer, tools=TOOLS)
        for calls, thought, content in (
            ([], "Hm.", "Yes."),
            ([PLOT], "Hm.", ""),
            ([], "", "Yes."),
            ([PLOT], "Hm.", "Yes."),
        ):
            if said := written(source, calls, thought, content):
                heard = hear(tokenizer, turn, after_thinking(turn, said))
                assert (heard[0].strip(), heard[1], decoded(heard[2])) == (content, thought, calls), said

    each_template(check)


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_allows_what_the_template_prints(kind, choice):
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]

    def check(name, source):
        tokenizer = tokenizer_for(name, kind)
        turn = own_turn(tokenizer, tools=strict, tool_choice=choice)
        for calls, thought, content in (
            ([PLOT], "", ""),
            ([PLOT], "Hm.", ""),
            ([PLOT, ("move", {"steps": 2})], "", ""),
            ([], "Hm.", "Yes."),
        ):
            if (said := written(source, calls, thought, content)) and (calls or choice == "auto"):
                heard = answer(tokenizer, turn, wish=after_thinking(turn, said))
                assert (heard[0].strip(), *heard[1:]) == (content, thought, calls), said

    each_template(check)


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
def test_random_logits_make_valid_calls_and_json(kind):
    short = {"type": "string", "maxLength": 3}
    properties = {
        "a": short,
        "b": {"enum": ["x y", 4, None]},
        "c": {"type": "object", "properties": {"d": short}, "additionalProperties": False},
    }
    tool = function(
        "pick",
        {
            key: schema | {"description": "a", "type": schema.get("type", "string")}
            for key, schema in properties.items()
        },
        strict=True,
    )
    schema, keywords = tool["function"]["parameters"], {"tools": [tool], "parallel_tool_calls": False}

    def check(name, source):
        tokenizer = tokenizer_for(name, kind)
        turn = own_turn(tokenizer, tool_choice="required", **keywords)
        formatted = own_turn(tokenizer, response_format={"type": "json_object", "schema": schema}, **keywords)
        opener, closer = turn.reply.think_tags
        wish = ("" if turn.reply.is_thinking else turn.reply.layout.lead + opener) + "Hm." + closer
        for seed in range(3):
            content, _, [(_, arguments)] = answer(tokenizer, turn, seed, wish * turn.reply.may_think)
            assert not content
            jsonschema.validate(arguments, schema)
            content, _, calls = answer(tokenizer, formatted, seed, wish * turn.reply.may_think)
            jsonschema.validate(calls[0][1] if calls else json.loads(content), schema)

    each_template(check)


def test_an_agents_history_holds_what_the_model_wrote_and_the_results():
    def check(name, source):
        tokenizer = tokenizer_for(name)
        call = {"id": "abcdefgh0", "type": "function", "function": {"name": PLOT[0], "arguments": PLOT[1]}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "It worked"}
        calling = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
        thought = ""
        with suppress(Exception):
            messages = [*user("Question"), calling | {"thinking": "Hm.", "reasoning": "Hm."}, result]
            thought = "Hm." * ("Hm." in rendered(source, messages, TOOLS, True))
        for content in (None, "Yes."):
            turn = own_turn(tokenizer, [*user("Question"), calling | {"content": content}, result], tools=TOOLS)
            history = tokenizer.decode(turn.prompt).rpartition("Question")[2]
            assert re.search(f"{thought}.*plot.*-3.*It worked", history, re.DOTALL), history

    each_template(check)


def test_the_user_may_speak_right_after_a_result():
    calls = [{"id": "call_1", "type": "function", "function": {"name": "now", "arguments": "{}"}}]
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Noon"}
    messages = [*user("Question"), {"role": "assistant", "tool_calls": calls}, result, *user("Hurry")]

    def check(name, _):
        assert re.search("Noon.*Hurry", own_turn(tokenizer_for(name), messages, tools=TOOLS).text(), re.DOTALL)

    each_template(check)
