"""Each kind of form, from a template that was written for this test. The replies are spelled by hand."""

import json
import re
from dataclasses import dataclass
from functools import cache

import jsonschema
import pytest
from chat_support import FAMILIES, answer, function, hear, parse, streamed, text_of, tokenizer_of, turn_of
from hypothesis import given, settings
from hypothesis import strategies as st
from text_support import CONTROL, UNUSED, byte_tokenizer, user

from seamline.errors import OptionError, SeamlineWarning
from seamline.text.tool_calls.scanner import Scanner

pytestmark = pytest.mark.filterwarnings("error")

_TURNS = """{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.tool_call_id }}{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_EACH, _VALUE = "{% for k, v in f.arguments.items() %}", "{{ v if v is string else v | tojson }}"
_QUOTING = """{% macro s(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}
{%- for k, e in v.items() %}{{ k }}:{{ s(e) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[
{%- for e in v %}{{ s(e) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_NESTING = """{% macro s(v) %}{% if v is mapping %}{% for k, e in v.items() %}<|n|><{{ k }}>{{ s(e) }}<|n|></{{ k }}>
{%- endfor %}{% elif v is string %}{{ v }}{% elif v is sequence %}{% for e in v %}<|n|><li>{{ s(e) }}<|n|></li>
{%- endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
CHANNELS = """{{ tools | tojson if tools }}{% for m in messages %}{% if m.thinking %}
<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}{{ raise_exception('Both') if m.thinking and m.content }}
{{- ' to=functions.' + f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
{%- else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
CODE = '  if a < b:\n\tprint("é")\n'


@dataclass(frozen=True)
class Form:
    template: str
    said: str
    """A call of `run`, with the arguments `RUN`."""


def _form(call, said, macros=""):
    return Form(macros + _TURNS.replace("CALL", call), said)


FORMS = {
    "parameters": _form(
        f"<tool_call>\n<function={{{{ f.name }}}}>\n{_EACH}<parameter={{{{ k }}}}>\n{_VALUE}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>",
        f"<tool_call>\n<function=run>\n<parameter=code>\n{CODE}\n</parameter>\n<parameter=n>\n3\n</parameter>\n"
        '<parameter=tags>\n["7"]\n</parameter>\n</function>\n</tool_call>',
    ),
    "keys and values": _form(
        f"<|go|>{{{{ f.name }}}}{_EACH}<|k|>{{{{ k }}}}<|v|>{_VALUE}<|/v|>{{% endfor %}}<|/go|>",
        f'<|go|>run<|k|>code<|v|>{CODE}<|/v|><|k|>n<|v|>3<|/v|><|k|>tags<|v|>["7"]<|/v|><|/go|>',
    ),
    "nested tags": _form(
        '<|go|><use tool="{{ f.name }}">{{ s(f.arguments) }}<|n|></use>',
        f'<|go|><use tool="run"><|n|><code>{CODE}<|n|></code><|n|><n>3<|n|></n>'
        "<|n|><tags><|n|><li>7<|n|></li><|n|></tags><|n|></use>",
        _NESTING,
    ),
    "python": _form(
        f"<|go|>[{{{{ f.name }}}}({_EACH}{{{{ k }}}}={{{{ v | tojson }}}}{{{{ ', ' if not loop.last }}}}"
        "{% endfor %})]<|/go|>",
        f'<|go|>[run(code={json.dumps(CODE, ensure_ascii=False)}, n=3, tags=["7"])]<|/go|>',
    ),
    "own quotes": _form(
        "<|go|>call:{{ f.name }}{{ s(f.arguments) }}<|/go|>",
        f"<|go|>call:run{{code:<|q|>{CODE}<|q|>,n:3,tags:[<|q|>7<|q|>]}}<|/go|>",
        _QUOTING,
    ),
    "named ids": _form(
        "<|go|>{{ c.id }}<|v|>{{ f.arguments | tojson }}<|/go|>",
        f'<|go|>functions.run:0<|v|>{{"code": {json.dumps(CODE, ensure_ascii=False)}, "n": 3, "tags": ["7"]}}<|/go|>',
    ),
    "list in tags": _form(
        "{{ '<tool_calls>[' if loop.first else ', ' }}{{ f | tojson }}{{ ']</tool_calls>' if loop.last }}",
        f'<tool_calls>[{{"name": "run", "arguments": {{"code": {json.dumps(CODE, ensure_ascii=False)}, "n": 3, '
        '"tags": ["7"]}}]</tool_calls>',
    ),
    "channels": Form(
        CHANNELS,
        "<|channel|>commentary to=functions.run <|constrain|>json<|message|>"
        f'{{"code": {json.dumps(CODE, ensure_ascii=False)}, "n": 3, "tags": ["7"]}}',
    ),
}
RUN = {"code": CODE, "n": 3, "tags": ["7"]}
PROPERTIES = {"code": {"type": "string"}, "n": {"type": "integer"}, "tags": {"items": {"type": "string"}}}
TOOLS = [function("run", PROPERTIES)]
ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
each_form = pytest.mark.parametrize("form", FORMS)


@cache
def tokenizer_for(form):
    template = FORMS[form].template if form in FORMS else form
    markers = dict.fromkeys(["<|im_end|>", "<|return|>", "<|call|>", "<|constrain|>"], CONTROL)
    markers |= dict.fromkeys(re.findall(r"<\|/?\w+\|>", template), CONTROL)
    markers |= {f"[PAD{n}]": UNUSED for n in range(12 - len(markers))}  # a sampler is compiled for each size
    tokenizer = byte_tokenizer(markers)
    tokenizer.chat_template = template
    return tokenizer


def heard(form, said, tools=TOOLS, special=True):
    tokenizer = tokenizer_for(form)
    content, reasoning, calls = hear(tokenizer, turn_of(tokenizer, tools=tools), said, special)
    return content, reasoning, [(name, json.loads(arguments)) for name, arguments in calls]


def shown(form, said):
    tokenizer = tokenizer_for(form)
    turn = turn_of(tokenizer, tools=TOOLS)
    return turn, text_of(tokenizer, turn, tokenizer.encode(said, special=True))


def thinking(form, thought):
    return f"{ANALYSIS}{thought}{NEXT}" if form == "channels" else f"<muse>{thought}</muse>"


@each_form
def test_a_call_is_read_after_thinking_and_can_be_forced(form):
    tokenizer, said = tokenizer_for(form), thinking(form, "Hm.") + FORMS[form].said
    assert heard(form, said) == ("", "Hm.", [("run", RUN)])
    assert answer(tokenizer, turn_of(tokenizer, tools=TOOLS, tool_choice="required"), wish=said) == heard(form, said)


@each_form
def test_parse_reply_needs_only_the_text_and_the_template(form):
    ending = "<|call|>" if form == "channels" else "<|im_end|>\n"
    message = byte_tokenizer().parse_reply(
        thinking(form, "Hm.") + FORMS[form].said + ending, TOOLS, FORMS[form].template
    )
    (call,) = message.pop("tool_calls")
    assert message == {"role": "assistant", "content": None, "reasoning_content": "Hm."}
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("run", RUN)


def test_parse_reply_reads_the_models_own_template_and_refuses_bad_input():
    tokenizer = tokenizer_of("qwen")
    assert tokenizer.parse_reply("Yes. <|im_end|>") == {"role": "assistant", "content": "Yes. "}
    opened = FAMILIES["qwen"].template + "{{ '<think>' if enable_thinking else '<think></think>' }}"
    assert tokenizer.parse_reply("Hm.</think>Yes.", template=opened)["reasoning_content"] == "Hm."
    assert tokenizer.parse_reply("Yes.", template=opened)["content"] == "Yes."
    for arguments, fault in (
        ((b"a",), "must be a str"),
        (("a", "run"), "must be a list"),
        (("a", None, "{%"), "Jinja"),
    ):
        with pytest.raises(OptionError, match=fault):
            tokenizer.parse_reply(*arguments)


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"parameters", "list in tags"}))
def test_the_spelling_of_a_control_token_is_only_text(form):
    assert heard(form, FORMS[form].said, special=False) == (FORMS[form].said, "", [])


@each_form
def test_a_call_that_is_cut_short_or_names_no_tool_is_content_unless_its_parts_went_out(form):
    said = FORMS[form].said
    cut, unknown = said[: said.index("print")], said.replace("run", "ran")
    assert [heard(form, text) for text in (cut, unknown)] == [(cut, "", []), (unknown, "", [])]
    deltas, calls = streamed(*shown(form, cut))
    assert not calls and not any(delta.content for delta in deltas)
    written = "".join(part.arguments for delta in deltas for part in delta.call_parts)
    assert written == ('{"code": ' if form == "python" else r'{"code": "  if a < b:\n\t')


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "3", 3),
        ({"type": "string"}, "3", "3"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "\n\n a \n\n", "\n a \n"),
        ({"type": "string"}, "a</parameter> b", "a</parameter> b"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "three", "three"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1] and more", "[1] and more"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/code"}, "1", "1"),
        ({"$ref": "#/properties/n"}, "1", 1),
        ({"$ref": "#/absent"}, "1", 1),
        ({"type": "object"}, "{'a': [True, None, \"it's\"],}", {"a": [True, None, "it's"]}),
        ({}, "1.5", 1.5),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_text_parameter_gets_its_type_from_the_schema(schema, text, value):
    said = f"<tool_call><function=f><parameter=n>{text}</parameter></function></tool_call>"
    tools = [function("f", {"n": schema, "code": {"type": "string"}})]
    assert heard("parameters", said, tools) == ("", "", [("f", {"n": value})])


@pytest.mark.parametrize(("form", "closer"), [("parameters", "\n</parameter>"), ("keys and values", "<|/v|>")])
def test_a_value_that_is_left_open_never_swallows_what_follows(form, closer):
    said, tools = FORMS[form].said, [*TOOLS, function("other", {"x": {}})]
    other = said.replace("run", "other").replace("code", "x")
    for broken in (said.replace(closer, "", 1), *("".join(said.rsplit(closer, 1)) + each for each in (said, other))):
        assert all(call == RUN for name, call in heard(form, broken, tools)[2] if name == "run")
        assert heard(form, broken, tools)[0]
    assert heard(form, said.replace("tags", "n"))[2] == []


def test_a_value_may_quote_a_whole_call():
    said = FORMS["parameters"].said
    assert heard("parameters", said.replace(CODE, said)) == ("", "", [("run", RUN | {"code": said})])


def test_the_opening_tag_may_be_left_out_before_an_offered_tool():
    said = "So.\n<function=run><parameter=n>3</parameter></function></tool_call>"
    assert heard("parameters", said) == ("So.", "", [("run", {"n": 3})])
    assert heard("parameters", said.replace("run", "ran")) == (said.replace("run", "ran"), "", [])


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"channels"}))
def test_a_call_in_thinking_counts_only_if_the_reply_ends_there(form):
    said = FORMS[form].said
    assert heard(form, f"<muse>Hm.\n{said}\n") == ("", "Hm.", [("run", RUN)])
    assert heard(form, f"<muse>{said} or not") == ("", f"{said} or not", [])
    assert heard(form, f"<muse>{said}</muse>No.") == ("No.", said, [])
    unfinished = said[: said.index("print")].rstrip()
    assert heard(form, f"<muse>{unfinished}</muse>No.") == ("No.", unfinished, [])


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        (r"'a\n\x41\d\'é'", "a\nA\\d'é"),
        (r'"\ud83e\udd99"', "🦙"),
        ("'it's'", "it's"),
        ('"""a\n"b"\\t"""', 'a\n"b"\t'),
        ('"print("a", end="\\n")"', 'print("a", end="\\n")'),
        ("'a\n\\n'", "a\n\\n"),
    ],
)
def test_a_python_string_that_is_no_valid_literal_is_taken_as_it_stands(spelled, value):
    assert heard("python", f"<|go|>[run(code={spelled}, n=3,)]<|/go|>")[2] == [("run", {"code": value, "n": 3})]


def test_channels_are_reasoning_content_and_calls():
    assert heard("channels", f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}Yes.", None) == ("Yes.", "A\n\nB", [])
    said = f"<|channel|>commentary<|message|>Wait.{NEXT} to=functions.run<|channel|>commentary json<|message|>{{}}"
    assert heard("channels", said) == ("Wait.", "", [("run", {})])
    tokenizer = tokenizer_for("channels")
    turn = turn_of(tokenizer, sampling={"json_schema": {"const": 7}})
    assert answer(tokenizer, turn, wish=f"{ANALYSIS}A{NEXT}No.") == ("7", "A", [])
    assert (turn.reply.think_tags, turn.reply.may_think, turn.reply.is_thinking) == ((ANALYSIS, NEXT), True, False)


@pytest.mark.parametrize(
    ("last", "ending", "wish", "expected"),
    [
        ({"content": "["}, f"{FINAL}[", "", ("7]", "")),
        ({"content": ""}, FINAL, "", ("[7]", "")),
        ({"content": "", "reasoning_content": "So"}, f"{ANALYSIS}So", f" far{NEXT}{FINAL}", ("[7]", " far")),
    ],
)
def test_a_channel_can_be_continued(last, ending, wish, expected):
    tokenizer, messages = tokenizer_for("channels"), [*user("Hi"), {"role": "assistant", **last}]
    turn = turn_of(tokenizer, messages, {"grammar": 'root ::= "[7]"'}, continue_final_message=True)
    assert tokenizer.decode(turn.prompt).endswith(f"<|start|>assistant{ending}")
    assert answer(tokenizer, turn, wish=wish)[:2] == expected


@each_form
def test_an_agents_next_prompt_extends_the_last_with_what_the_model_wrote(form):
    tokenizer, said = tokenizer_for(form), FORMS[form].said
    if form == "channels":
        said = " to=functions.run<|channel|>commentary json<|message|>" + said.partition("<|message|>")[2]
    said = thinking(form, "Hm.") + said
    message = tokenizer.parse_reply(said, TOOLS)
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Done"}
    last, following = (
        turn_of(tokenizer, each, tools=TOOLS).prompt for each in (user("Hi"), [*user("Hi"), message, result])
    )
    wanted = last + tokenizer.encode(said, special=True)
    assert following[: len(wanted)] == wanted
    assert ("functions.run:0Done" if form == "named ids" else "Done") in tokenizer.decode(following)


def test_thinking_and_text_are_joined_for_a_template_that_refuses_both_before_a_call():
    tokenizer = tokenizer_for("channels")
    message = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [{"name": "run"}]}
    assert f"{ANALYSIS}Hm.\n\nWait.{NEXT}" in tokenizer.decode(
        turn_of(tokenizer, [*user("Hi"), message], tools=TOOLS).prompt
    )


def test_a_variable_about_tools_may_choose_the_form():
    first, second = FORMS["parameters"], FORMS["keys and values"]
    tokenizer = tokenizer_for(f"{{% if tool_style %}}{first.template}{{% else %}}{second.template}{{% endif %}}")
    for style, said in ((True, first.said), (False, second.said)):
        assert hear(tokenizer, turn_of(tokenizer, tools=TOOLS, chat_template_kwargs={"tool_style": style}), said)[2]


@pytest.mark.parametrize("change", ["v | trim", "v | replace('<', '&lt;')"])
def test_a_form_that_fails_the_round_trip_is_not_trusted(change):
    template = FORMS["parameters"].template.replace("{{ v if", f"{{{{ {change} if")
    with pytest.warns(SeamlineWarning, match="described in the first message"):
        turn_of(tokenizer_for(template), tools=TOOLS)


WORD = {"type": "string", "pattern": r"^[a-c/]\d$"}
DEMANDING = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "format": "date"},
        "mode": {"enum": ["none", 4, None, {"a": ["b"]}]},
        "pair": {"type": "array", "prefixItems": [WORD], "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "node": {"$ref": "#/$defs/node"},
        "never": False,
        "short": {"type": "string", "minLength": 1, "maxLength": 2},
    },
    "required": ["pair"],
    "$defs": {"node": {"type": "object", "properties": {"word": WORD, "next": {"$ref": "#/$defs/node"}}}},
}


@pytest.mark.parametrize("form", ["parameters", "keys and values", "nested tags", "python", "own quotes"])
def test_random_logits_give_arguments_of_the_schema(form):
    tokenizer, keys = tokenizer_for(form), set()
    tools = [function("run", {}, parameters=DEMANDING, strict=True)]
    turn = turn_of(tokenizer, tools=tools, tool_choice="required", parallel_tool_calls=False)
    for seed in range(12):
        content, _, [(_, arguments)] = answer(tokenizer, turn, seed, wish="<muse></muse>")
        assert not content
        jsonschema.validate(arguments, DEMANDING, format_checker=jsonschema.FormatChecker())
        keys |= arguments.keys()
    assert keys == DEMANDING["properties"].keys() - {"never"}


def test_a_strict_tool_holds_after_free_text_even_without_the_opening_tag():
    tokenizer = tokenizer_for("parameters")
    turn = turn_of(tokenizer, tools=[function("run", {"n": {"const": 7}}, strict=True)], parallel_tool_calls=False)
    assert answer(tokenizer, turn, wish="So. <function=run>\n<parameter=n>\n3") == ("So.", "", [("run", {"n": 7})])


def test_what_a_form_cannot_enforce_is_refused_only_for_a_strict_tool():
    tokenizer, properties = tokenizer_for("parameters"), {"a": {"type": "string", "format": "ipv6"}}
    with pytest.warns(SeamlineWarning, match="format"):
        turn_of(tokenizer, tools=[function("f", properties)], tool_choice="required")
    with pytest.raises(OptionError, match="`format` cannot be enforced in this model's form"):
        turn_of(tokenizer, tools=[function("f", properties, strict=True)])


@each_form
@settings(max_examples=30)
@given(st.data())
def test_damaged_calls_give_the_same_result_wherever_the_text_is_cut(form, data):
    said = FORMS[form].said
    places = st.integers(0, len(said))
    stretches = st.tuples(places, places).map(lambda ends: said[min(ends) : max(ends)])
    pieces = stretches | st.sampled_from([said, thinking(form, ""), "<muse>", ANALYSIS, FINAL, NEXT, *"\n \\'\"<{[("])
    turn, text = shown(form, "".join(data.draw(st.lists(pieces, max_size=5))))
    whole = parse(turn, [text])
    assert parse(turn, text) == whole
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])
    json.dumps(whole, ensure_ascii=False).encode()  # no stand-in for a control token is left
    at_once, by_character = ([call.arguments for call in streamed(turn, each)[1]] for each in ([text], text))
    assert at_once == by_character


@each_form
def test_a_long_reply_is_not_held_or_read_again(form, monkeypatch):
    said, held, push = FORMS[form].said, [], Scanner.push
    monkeypatch.setattr(Scanner, "push", lambda self, piece: (push(self, piece), held.append(len(self._text))))
    long = said.replace("print", "a < b " * 500)
    turn, text = shown(form, thinking(form, long + " " * 3000) + long + said[:30] * 100)
    held.clear()
    parse(turn, [text[start : start + 20] for start in range(0, len(text), 20)])
    assert max(held) < 400
