import json
import math
import sys
from functools import reduce

import jsonschema
import numpy as np
import pytest
from chat_support import (
    FAMILIES,
    OSLO,
    QWQ,
    TOOLS,
    UTC,
    answer,
    babble,
    function,
    named,
    text_of,
    tokenizer_of,
    turn_of,
)
from text_support import SMOLLM2, byte_tokenizer, hub_tokenizer

from seamline.engine.batching.samplers import new_sampler
from seamline.errors import OptionError, SeamlineWarning, UnsupportedError
from seamline.text import Sampling, TextStream
from seamline.text.sampling import constraint

pytestmark = pytest.mark.filterwarnings("ignore:The chat template of")
each_family = pytest.mark.parametrize("family", FAMILIES)

SCHEMA = {
    "type": "object",
    "properties": {
        "name é🦙": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
    },
    "$defs": {"pet": {"enum": ["cafe\u0301", "<|im_end|>", None]}},
    "required": ["name é🦙", "age", "pets"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
PARAMETERS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
SILENT = {"enable_thinking": False}
DECODED = [("weather", {"city": "Oslo"}), ("clock", {"utc": True})]


def chain_of_references(length):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


def completed(tokenizer, seed=0, **keywords):
    return "".join(map(TextStream(tokenizer, ()).push, babble(tokenizer, Sampling(**keywords), seed)))


@pytest.mark.parametrize("kind", ["qwen", "mistral list", SMOLLM2])
def test_random_logits_give_json_of_the_schema(kind):
    tokenizer = hub_tokenizer(kind) if kind == SMOLLM2 else tokenizer_of(kind)
    texts = {completed(tokenizer, seed, json_schema=SCHEMA, temperature=0) for seed in range(6)}
    assert len(texts) == 6
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_text_without_a_choice_comes_in_the_tokens_that_the_model_knows():
    for tokenizer in (hub_tokenizer(SMOLLM2), tokenizer_of("mistral list")):
        ids = babble(tokenizer, Sampling(grammar='root ::= " the quick HTTPServer"'))
        assert ids == tokenizer.encode(" the quick HTTPServer"[tokenizer.adds_bos :])


def test_a_gbnf_grammar_is_followed():
    grammar = 'root ::= pair ("," pair){2}\npair ::= "(" ([a-c] | pair) ")"'
    text = completed(tokenizer_of("qwen"), grammar=grammar, temperature=0)
    assert [len(part.strip("()")) for part in text.split(",")] == [1, 1, 1]
    assert text.count("(") == text.count(")") >= 3


def test_a_model_with_more_rows_than_tokens_never_draws_the_padding():
    tokenizer = tokenizer_of("qwen")
    sampler = new_sampler(Sampling(json_schema={"type": "boolean"}), tokenizer, 400, [])
    assert tokenizer.decode([sampler.sample(np.arange(400, dtype=np.float32))]) in ("t", "f")


@each_family
@pytest.mark.parametrize("choice", ["required", named("clock")])
def test_a_forced_call_is_made_whatever_the_model_wants(family, choice):
    tokenizer = tokenizer_of(family)
    turn = turn_of(tokenizer, tools=TOOLS, tool_choice=choice, chat_template_kwargs=SILENT, sampling={"temperature": 0})
    names = set()
    for seed in range(6):
        content, _, calls = answer(tokenizer, turn, seed, wish="Hello")
        assert calls and not content
        for name, arguments in calls:
            jsonschema.validate(arguments, PARAMETERS[name] | {"additionalProperties": False})
            names.add(name)
    assert names == ({"clock", "weather"} if choice == "required" else {"clock"})


@each_family
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("parallel", [True, False])
def test_parallel_tool_calls_decides_whether_a_second_call_may_follow(family, choice, parallel):
    tokenizer = tokenizer_of(family)
    turn = turn_of(tokenizer, tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel)
    wish = FAMILIES[family].spell([OSLO, UTC])
    assert answer(tokenizer, turn, wish=wish) == ("", "", DECODED if parallel else DECODED[:1])


@pytest.mark.parametrize(("family", "count"), [("qwen", 2), ("no tools", 1)])
def test_a_model_that_does_not_know_tools_is_forced_to_one_call_unless_more_are_asked_for(family, count):
    tokenizer = tokenizer_of(family)
    turn = turn_of(tokenizer, tools=TOOLS, tool_choice="required")
    assert answer(tokenizer, turn, wish=FAMILIES[family].spell([OSLO, UTC]))[2] == DECODED[:count]


@each_family
def test_a_strict_tool_leaves_text_free_but_not_its_arguments(family):
    tokenizer = tokenizer_of(family)
    turn = turn_of(tokenizer, tools=[function("clock", {"utc": {"const": 7}}, strict=True)])
    musing = "[TOOL" if "control" in family else "<tool_call>a"
    assert answer(tokenizer, turn, wish=f"<think>{musing}</think>Hello {{") == ("Hello {", musing, [])
    assert answer(tokenizer, turn, wish="Hello {") == ("Hello {", "", [])
    assert answer(tokenizer, turn, wish=FAMILIES[family].spell([UTC]))[2][0] == ("clock", {"utc": 7})
    after_thinking = answer(tokenizer, turn, wish="<think>a</think>\n\n" + FAMILIES[family].spell([UTC]))
    assert (after_thinking[1], after_thinking[2][0]) == ("a", ("clock", {"utc": 7}))


@pytest.mark.parametrize("family", ["qwen", "hermes with control tags"])
@pytest.mark.parametrize("template", [None, QWQ], ids=["closed", "opened"])
def test_a_schema_or_a_forced_call_follows_the_thinking(family, template):
    tokenizer = tokenizer_of(family, template)
    wish = "<think>" * (template is None) + "Not {json} <tool_call\n</think>\n\nHello"
    content, reasoning, _ = answer(tokenizer, turn_of(tokenizer, response_format=FORMAT), wish=wish)
    jsonschema.validate(json.loads(content), SCHEMA)
    assert reasoning == "Not {json} <tool_call"
    content, reasoning, calls = answer(
        tokenizer, turn_of(tokenizer, tools=TOOLS, tool_choice=named("clock")), wish=wish
    )
    assert (content, reasoning, [name for name, _ in calls]) == ("", "Not {json} <tool_call", ["clock"])
    silent = turn_of(tokenizer, sampling={"json_schema": SCHEMA}, chat_template_kwargs=SILENT)
    assert text_of(tokenizer, silent, babble(tokenizer, silent.sampling, wish=tokenizer.encode("<think>")))[0] == "{"


def test_with_tools_and_a_format_the_model_chooses_between_them():
    tokenizer = tokenizer_of("qwen")
    turn = turn_of(tokenizer, tools=TOOLS, response_format={"type": "json_object"})
    assert answer(tokenizer, turn, wish='{"a": [1]} and more') == ('{"a": [1]}', "", [])
    assert answer(tokenizer, turn, wish=FAMILIES["qwen"].spell([OSLO])) == ("", "", DECODED[:1])


def test_white_space_cannot_go_on_for_ever():
    tokenizer = tokenizer_of("qwen")
    turn = turn_of(tokenizer, response_format=FORMAT)
    assert " " * 21 not in answer(tokenizer, turn, wish="{\n" + " " * 99)[0]


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    tokenizer, unique = tokenizer_of("qwen"), {"ids": {"type": "array", "uniqueItems": True, "maxItems": 0}}
    with pytest.warns(SeamlineWarning, match="uniqueItems"):
        turn = turn_of(tokenizer, tools=[function("a", unique)], tool_choice=named("a"))
    assert answer(tokenizer, turn)[2] == [("a", {"ids": []})]
    with pytest.raises(OptionError, match="uniqueItems"):
        turn_of(tokenizer, tools=[function("a", unique, strict=True)])


@pytest.mark.parametrize(
    ("sampling", "fault"),
    [
        ({"json_schema": "object"}, "must be a JSON schema"),
        ({"json_schema": {"type": "word"}}, "cannot be used: Invalid type: word"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"$ref": "#"}}, "cannot be used"),
        ({"json_schema": {"type": "string", "pattern": "("}}, "cannot be used"),
        ({"json_schema": {"const": math.nan}}, "is not JSON"),
        ({"json_schema": {"const": {1}}}, "is not JSON"),
        ({"json_schema": {"const": "\ud800"}}, "is not JSON"),
        ({"json_schema": reduce(lambda inner, _: {"items": inner}, range(5000), {})}, "more than 64 deep"),
        ({"json_schema": {"enum": list(range(10**6))}}, "limit of 200,000 characters"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos cannot be combined"),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, "cannot be combined"),
        ({"grammar": "root ::= absent"}, "not valid GBNF"),
        ({"grammar": "root ::= " + "(" * 5000}, "not valid GBNF"),
        ({"grammar": "a" * 30_000}, "the limits are 500 and 20,000"),
        ({"grammar": "a ::= b\n" * 501}, "501 rules"),
        ({"json_schema": {"properties": {str(n): {} for n in range(1001)}}}, "1001 properties"),
        ({"json_schema": chain_of_references(3000)}, "3001 references"),
    ],
)
def test_a_bad_schema_or_grammar_is_refused_before_the_reply_begins(sampling, fault):
    with pytest.raises(OptionError, match=fault):
        turn_of(tokenizer_of("no tools"), sampling=sampling)


@pytest.mark.parametrize(
    "bad", ["json", {"type": "xml"}, {"type": "json_schema"}, {"type": "json_object", "schema": 1}]
)
def test_a_bad_response_format_is_refused(bad):
    with pytest.raises(OptionError, match="response_format"):
        turn_of(tokenizer_of("qwen"), response_format=bad)


def test_a_schema_within_the_limits_works_and_one_that_is_slow_fails(monkeypatch):
    tokenizer = tokenizer_of("no tools")
    assert completed(tokenizer, json_schema=chain_of_references(240), logit_bias={60: 50}) == "[]"
    assert completed(tokenizer, json_schema={"oneOf": [{"const": 1}, {"const": 2}]}) in ("1", "2")
    monkeypatch.setattr(constraint, "MAX_SECONDS_PER_TOKEN", -1)
    with pytest.raises(OptionError, match="for one token"):
        completed(tokenizer, json_schema={"type": "null"})


def test_preparing_a_grammar_gives_an_interrupt_no_callback_to_land_in(monkeypatch):
    tokenizer, spelled = tokenizer_of("qwen"), []
    turn_of(tokenizer, sampling={"json_schema": {}})
    monkeypatch.setattr(constraint._Spelled, "_merged", lambda self, text: spelled.append(text))
    sampler = new_sampler(Sampling(grammar='root ::= "no choice"'), tokenizer, tokenizer.vocab_size, [])
    assert not spelled
    sampler.sample(np.zeros(tokenizer.vocab_size, np.float32))
    assert spelled


def test_a_grammar_whose_tokens_are_all_banned_is_an_error():
    tokenizer = tokenizer_of("qwen")
    with pytest.raises(OptionError, match="no token that is not banned"):
        completed(tokenizer, grammar='root ::= "a"', logit_bias=[[*tokenizer.encode("a"), False]])


def test_what_a_schema_needs_is_named(monkeypatch):
    with pytest.raises(UnsupportedError, match="no end token"):
        completed(byte_tokenizer(), json_schema={})
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(UnsupportedError, match=r"server extra.*pip install.*llguidance"):
        completed(byte_tokenizer(eos_token_id=0), json_schema={})
    assert turn_of(tokenizer_of("qwen"), tools=TOOLS).sampling.lark is None


@each_family
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_though_all_are_in_the_prompt(family, mode):
    tokenizer = tokenizer_of(family)
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named("clock")]}}
    turn = turn_of(tokenizer, tools=TOOLS, tool_choice=choice, chat_template_kwargs=SILENT)
    assert turn.prompt == turn_of(tokenizer, tools=TOOLS, chat_template_kwargs=SILENT).prompt
    assert {name for name, _ in answer(tokenizer, turn, wish=FAMILIES[family].spell([OSLO]))[2]} == {"clock"}
    assert answer(tokenizer, turn, wish="Hello")[0] == ("Hello" if mode == "auto" else "")


@pytest.mark.parametrize(("parameters", "wanted"), [({}, {}), ({"properties": {}, "required": ["a"]}, {"a": 1})])
def test_a_forced_call_has_the_arguments_that_are_required_and_invents_none(parameters, wanted):
    tokenizer = tokenizer_of("qwen")
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    turn = turn_of(tokenizer, tools=tools, tool_choice=named("f"), chat_template_kwargs=SILENT)
    for wish in (wanted, wanted | {"b": 2}):
        ((_, arguments),) = answer(tokenizer, turn, wish=FAMILIES["qwen"].spell([("f", json.dumps(wish))]))[2]
        assert arguments.keys() == wanted.keys()
