import json
import re
import warnings

import jsonschema
import numpy as np
import pytest
from chat_support import answer, function, named, tokenizer_of, turn_of
from hypothesis import given
from hypothesis import strategies as st
from text_support import SMOLLM2, hub_tokenizer

from seamline.engine.batching.samplers import new_sampler
from seamline.errors import OptionError, SeamlineWarning
from seamline.text import Sampling
from seamline.text.chat.turn import grammar_of, with_response_format

TOKENIZER = tokenizer_of("qwen")
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
A, B = {"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}
SILENT = {"enable_thinking": False}


def response_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **more}}


def loosely(schema):
    return with_response_format(Sampling(temperature=0), response_format(schema))


def accepted(schema, values):
    lark = grammar_of(TOKENIZER, loosely(schema))

    def is_accepted(value):
        constraint = TOKENIZER._grammars.start(lark, TOKENIZER.vocab_size)
        for token in TOKENIZER.encode(json.dumps(value)):
            if not constraint.allowed()[token]:
                return False
            constraint.advance(token)
        return constraint.allowed()[min(TOKENIZER.end_ids)]

    return [value for value in values if is_accepted(value)]


def stubborn(sampling, start, digit, tokenizer=TOKENIZER):
    """The reply of a model that writes `start`, and then one digit for as long as it may."""
    sampler, wish, ids = new_sampler(sampling, tokenizer, tokenizer.vocab_size, []), tokenizer.encode(start), []
    liking = np.zeros(tokenizer.vocab_size, np.float32)
    liking[tokenizer.encode('"}]Z')], liking[list(tokenizer.end_ids)], liking[tokenizer.encode(digit)] = 1, 2, 3
    while len(ids) < 200:
        logits = liking.copy()
        logits[wish[len(ids) :][:1]] = 4
        if (token := sampler.sample(logits)) in tokenizer.end_ids:
            break
        ids.append(token)
    return tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", **A}, [{}, {"a": 1}], [{"a": 1, "x": 1}, {"x": 1}]),
        ({"properties": {"in": A}}, [{"in": {"a": 1}}], [{"in": {"x": 1}}]),
        ({"type": "array", "items": A}, [[{"a": 1}]], [[{"x": 1}]]),
        ({"prefixItems": [A, B]}, [[{"a": 1}, {"b": 1}]], [[{"b": 1}]]),
        ({"$ref": "#/definitions/a", "definitions": {"a": A}}, [{"a": 1}], [{"x": 1}]),
        ({"properties": {"next": {"$ref": "#"}}}, [{"next": {"next": {}}}], [{"next": {"x": 1}}]),
        ({"anyOf": [A, B, {"type": "null"}]}, [{"a": 1}, {"b": 1}, None], [{"x": 1}]),
        ({"allOf": [A, B]}, [{"a": 1, "b": 1}], [{"a": 1, "b": 1, "x": 1}]),
        ({"allOf": [{"$ref": "#/$defs/a"}], **B, "$defs": {"a": A}}, [{"a": 1, "b": 1}], [{"a": 1, "x": 1}]),
        ({**A, "oneOf": [B, {"required": ["a"]}]}, [{"a": 1, "b": 1}, {"a": 1}], [{"a": 1, "x": 1}]),
        ({"additionalProperties": A}, [{"x": {"a": 1}}], [{"x": {"x": 1}}]),
        ({**A, "patternProperties": {"^x": STRING}}, [{"a": 1, "x1": ""}], [{"y": ""}, {"x": 1}]),
        ({**A, "required": ["x"]}, [{"x": 1}], [{"x": 1, "y": 1}]),
        ({**A, "additionalProperties": True}, [{"a": 1, "x": 1}], [{"a": ""}]),
        ({**A, "additionalProperties": STRING}, [{"a": 1, "x": ""}], [{"x": 1}]),
        ({"type": "object"}, [{"x": {"y": 1}}], [1]),
        ({"const": A}, [A], [A | {"additionalProperties": False}]),
        ({"properties": {"properties": INTEGER, "not": INTEGER}}, [{"properties": 1, "not": 1}], [{"x": 1}]),
    ],
)
def test_an_object_that_lists_its_properties_gets_no_others_unless_the_schema_asks(schema, good, bad):
    assert accepted(schema, good + bad) == good


@pytest.mark.parametrize(
    ("schema", "start", "digit", "reply"),
    [
        (INTEGER, "", "7", "7{19}"),
        (INTEGER, "-", "7", "-7{19}"),
        (INTEGER | {"minimum": 5}, "", "7", "7{19}"),
        (INTEGER | {"multipleOf": 10}, "", "7", "7{17}0"),
        ({"type": "number"}, "1.", "7", r"1\.7{19}"),
        ({"type": "number"}, "1e-", "7", "1e-777"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "0.", "7", r"0\.7{19}"),
        ({"type": "number", "exclusiveMinimum": 0}, "0.", "0", r"0\.0{19}[1-9]"),
        ({"type": "object"}, '{"x\\\\":[', "7", r'\{"x\\\\":\[7{19}\]\}'),
        ({"const": 10**30}, "", "7", "10{30}"),
        (STRING | {"maxLength": 40}, '"\\" ', "7", r'"\\" 7{38}"'),
        (STRING | {"format": "time"}, '"12:00:00.', "7", r'"12:00:00\.7{14}Z"'),
    ],
)
def test_numbers_end_but_digits_in_a_string_are_free(schema, start, digit, reply):
    assert re.fullmatch(reply, stubborn(Sampling(temperature=0, json_schema=schema), start, digit))


def test_numbers_end_in_a_call_but_not_in_thinking_or_under_gbnf():
    turn = turn_of(TOKENIZER, tools=[function("f", {"n": INTEGER}, strict=True)], sampling={"temperature": 0})
    musing = '"' + "1" * 30
    wish = f'<think>{musing}</think>\n\n<tool_call>\n{{"name": "f", "arguments": {{"n": {"7" * 30}'
    assert answer(TOKENIZER, turn, wish=wish)[1:] == (musing, [("f", {"n": int("7" * 19)})])
    assert stubborn(Sampling(temperature=0, grammar="root ::= [0-9]{1,30}"), "", "7") == "7" * 30


def test_numbers_end_with_a_real_vocabulary():
    assert stubborn(Sampling(temperature=0, json_schema=INTEGER), "", "7", hub_tokenizer(SMOLLM2)) == "7" * 19


UNENFORCEABLE = [
    ("pattern", STRING | {"pattern": "^(?=.*1).+$"}, "a1"),
    ("pattern", STRING | {"pattern": r"\bword\b"}, "word"),
    ("pattern", STRING | {"pattern": r"^(a)\1$"}, "aa"),
    ("format", STRING | {"format": "path"}, "/tmp"),
    ("m..imum", INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1),
    ("enum", INTEGER | {"enum": [2**53 + 1]}, 2**53 + 1),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 2]),
    ("contains", {"type": "array", "contains": INTEGER}, [1]),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}}, {"x": 1}),
    ("patternProperties", {"type": "object", "patternProperties": {"(?!a)": {}}, **A}, {"x": 1}),
    ("not", STRING | {"not": {"const": ""}}, "x"),
    ("if|then", {"type": "object", **A, "if": {"required": ["a"]}, "then": {"required": ["x"]}}, {"a": 1, "x": 1}),
    ("dependentRequired", {"type": "object", **A, "dependentRequired": {"a": ["x"]}}, {"a": 1, "x": 1}),
    ("ref", STRING | {"$ref": "other.json"}, "x"),
]


@pytest.mark.parametrize(("keyword", "part", "value"), UNENFORCEABLE)
def test_a_keyword_that_cannot_be_enforced_is_skipped_unless_strict(keyword, part, value):
    tool = function("f", {"it": part})
    schema = tool["function"]["parameters"]
    with pytest.warns(SeamlineWarning, match=keyword):
        assert accepted(schema, [{"it": value}, {"it": None}, {}]) == [{"it": value}]
    with pytest.warns(SeamlineWarning, match=keyword):
        turn = turn_of(TOKENIZER, tools=[tool], tool_choice=named("f"), chat_template_kwargs=SILENT)
    wish = f'<tool_call>\n{{"name": "f", "arguments": {json.dumps({"it": value})}}}\n</tool_call>'
    assert answer(TOKENIZER, turn, wish=wish)[2] == [("f", {"it": value})]
    for strict in (
        {"tools": [function("f", {"it": part}, strict=True)]},
        {"response_format": response_format(schema, strict=True)},
        {"sampling": {"json_schema": schema}},
    ):
        with pytest.raises(OptionError, match=f"({keyword})` cannot be enforced at #/properties/it"):
            turn_of(TOKENIZER, **strict)


@pytest.mark.parametrize(
    ("keyword", "part"),
    [
        ("type", {"type": "any"}),
        ("type", {"type": ["string", None]}),
        ("properties", {"type": "object", "properties": None}),
        ("properties", {"properties": {"a": INTEGER, "required": ["a"]}}),
        ("items", {"type": "array", "items": "string"}),
        ("additionalProperties", {"additionalProperties": "false"}),
        ("anyOf", {"anyOf": ["string", "null"]}),
        ("$ref", {"$ref": "#/$defs/left_out"}),
    ],
)
def test_a_mistake_in_the_schema_of_a_tool_is_skipped_unless_strict(keyword, part):
    properties = {"n": {"const": 7}, "odd": part}
    parameters = {"type": "object", "properties": properties, "required": ["n"]}
    given = json.dumps(parameters)

    def call(**more):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]
        return answer(TOKENIZER, turn_of(TOKENIZER, tools=tools, tool_choice=named("f"), chat_template_kwargs=SILENT))

    with pytest.warns(SeamlineWarning, match=re.escape(f"`{keyword}` cannot be enforced")):
        [(name, arguments)] = call()[2]
    assert (name, arguments["n"], json.dumps(parameters)) == ("f", 7, given)
    with pytest.raises(OptionError, match="schema"):
        call(strict=True)
    with pytest.raises(OptionError, match="schema"):
        grammar_of(TOKENIZER, loosely(parameters))


def test_the_keywords_beside_a_skipped_one_are_still_enforced():
    with pytest.warns(SeamlineWarning, match="pattern"):
        assert accepted(STRING | {"pattern": "(?=a)", "maxLength": 1}, ["b", "aa"]) == ["b"]


@pytest.mark.parametrize("more", [{}, {"additionalProperties": True}])
def test_an_object_may_have_as_many_optional_properties_as_the_limit_says(more):
    schema = {"properties": {f"key_{n}": INTEGER for n in range(1000)}, **more}
    good = [{}, {"key_0": 1, "key_500": 2, "key_999": 3}]
    assert accepted(schema, [*good, {"key_999": ""}]) == good


LEAVES = [INTEGER, STRING, {}, {"type": ["null", "integer"]}, {"minimum": 1}, {"enum": [0, "", None]}, {"const": 1}]
keys = st.sampled_from("ab")
schemas = st.recursive(
    st.sampled_from([*LEAVES, {"$ref": "#/$defs/shared"}]),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner})
        | st.fixed_dictionaries(
            {"type": st.just("object"), "properties": st.dictionaries(keys, inner), "additionalProperties": inner},
            optional={"required": st.lists(keys, unique=True)},
        )
        | st.builds(
            lambda name, some, own: own | {name: some},
            st.sampled_from(["anyOf", "allOf"]),
            st.lists(inner, min_size=1, max_size=2),
            inner,
        )
    ),
    max_leaves=6,
)
SCALARS = [None, 0, 1, ""]
VALUES = [*SCALARS, [], {}, *(held for each in SCALARS for held in ([each], {"a": each}, {"b": each}, {"x": each}))]


@given(schemas, st.sampled_from(LEAVES))
def test_merging_keeps_the_meaning_of_a_schema_that_says_what_else_its_objects_may_hold(schema, shared):
    schema = schema | {"$defs": {"shared": shared}}
    valid = [value for value in VALUES if jsonschema.Draft202012Validator(schema).is_valid(value)]
    try:
        with warnings.catch_warnings(action="error"):
            found = accepted(schema, VALUES)
    except OptionError:
        found = []
    assert found == valid
