import json
from itertools import pairwise

import pytest
from chat_support import FAMILIES, OSLO, QWQ, TOOLS, UTC, hear, parse, streamed, text_of, tokenizer_of, turn_of
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("ignore:The chat template of")
each_family = pytest.mark.parametrize("family", FAMILIES)


def heard(family, said, template=None, special=True, **keywords):
    tokenizer = tokenizer_of(family, template)
    return hear(tokenizer, turn_of(tokenizer, **({"tools": TOOLS} | keywords)), said, special)


@each_family
def test_two_calls_have_their_own_indices_and_ids(family):
    tokenizer = tokenizer_of(family)
    turn = turn_of(tokenizer, tools=TOOLS)
    text = text_of(tokenizer, turn, tokenizer.encode(FAMILIES[family].spell([OSLO, UTC]), special=True))
    parser = turn.parser()
    deltas = [delta for delta in [*map(parser.push, text), parser.finish()] if delta]
    first, second = (call for delta in deltas for call in delta.tool_calls)
    assert [(call.index, call.name, call.arguments) for call in (first, second)] == [(0, *OSLO), (1, *UTC)]
    assert first.id != second.id
    assert [parser.finish_reason(reason) for reason in ("stop", "length")] == ["tool_calls", "length"]
    calls = [first.to_dict(), second.to_dict()]
    assert parser.whole().to_message() == {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize(
    ("family", "said", "expected"),
    [
        ("qwen", 'Wait.\n<tool_call>{"name":"clock"}</tool_call>\nDone.', ("Wait.\nDone.", "", [("clock", "{}")])),
        ("qwen", '<tool_call>\n{"arguments": {"utc": true}, "name": "clock"}', ("", "", [UTC])),
        ("qwen", '<tool_call>{"name": "clock", "arguments": {"utc": true}}\n</tool_ca', ("", "", [UTC])),
        ("qwen", r'<tool_call>{"name": "clock", "arguments": "{\"utc\": true}"}</tool_call>', ("", "", [UTC])),
        ("qwen", '<think>\nHm.\n</think>\n\n<tool_call>{"name": "clock"}</tool_call>', ("", "Hm.", [("clock", "{}")])),
        ("qwen", '<think><tool_call>{"name": "clock"}</think>No.', ("No.", '<tool_call>{"name": "clock"}', [])),
        ("llama", '<|python_tag|>{"type": "function", "name": "clock", "parameters": {"utc": true}}', ("", "", [UTC])),
        ("llama", '{"name": "clock", "parameters": {"utc": true}}\n{"a": 1}', ('{"a": 1}', "", [UTC])),
        ("mistral list", '[TOOL_CALLS] [{"name": "clock", "arguments": {"utc": true}, "id": "1"}]', ("", "", [UTC])),
        ("mistral named", 'So.[TOOL_CALLS]clock[ARGS]{"utc": true}', ("So.", "", [UTC])),
        ("granite", '<tool_call>[{"arguments": {"utc": true}, "name": "clock"}]', ("", "", [UTC])),
    ],
)
def test_variants_that_models_write(family, said, expected):
    assert heard(family, said) == expected


@each_family
def test_arguments_keep_their_spelling_and_may_hold_markers(family):
    markers = "".join(marker for marker in FAMILIES[family].markers if "CALL" in marker.upper() or "tag" in marker)
    arguments = r'{"a":"}]\"\\", "b": [1e999, 0.10000000000000000001, {}], "c": "é\ud800 MARKERS</tool_call>"}'
    call = ("clock", arguments.replace("MARKERS", markers))
    content, _, [(name, text)] = heard(family, FAMILIES[family].spell([call]))
    assert (content, name, text.replace("> <", "><").replace("] <", "]<")) == ("", *call)


@each_family
@pytest.mark.parametrize(
    "call",
    [("clock", '{"utc": tru}'), ("clock", "[1]"), ("clock", '{"a": NaN}'), ("clock", '{"a": "'), ("launch", "{}")],
)
def test_a_malformed_call_comes_back_as_content(family, call):
    tokenizer, said = tokenizer_of(family), FAMILIES[family].spell([call]) + " \n"
    assert heard(family, said) == (tokenizer.decode(tokenizer.encode(said, special=True)), "", [])


@pytest.mark.parametrize("broken", ["<tool_call>oops", '<tool_call>{"name": "clo'])
def test_calls_beside_a_malformed_one_are_found(broken):
    call = FAMILIES["qwen"].spell([UTC])
    assert heard("qwen", f"{call}\n{broken} {call}") == (broken, "", [UTC, UTC])


def test_a_list_of_calls_counts_only_as_a_whole_unless_its_parts_go_out():
    tokenizer, said = tokenizer_of("granite"), FAMILIES["granite"].spell([OSLO, UTC])[:-5]
    turn = turn_of(tokenizer, tools=TOOLS)
    assert heard("granite", said) == (said, "", [])
    _, [call] = streamed(turn, text_of(tokenizer, turn, tokenizer.encode(said, special=True)))
    assert (call.name, call.arguments) == OSLO


@pytest.mark.parametrize("family", ["hermes with control tags", "mistral list", "mistral named", "granite"])
def test_the_spelling_of_a_control_token_is_only_text(family):
    said = "<think>" * ("control" in family) + FAMILIES[family].spell([UTC])
    assert heard(family, said, special=False) == (said, "", [])


@pytest.mark.parametrize("keywords", [{"tools": None}, {"tool_choice": "none"}])
def test_without_tools_text_is_untouched_and_not_held_back(keywords):
    said = " \n" + FAMILIES["qwen"].spell([UTC]) + " <think>a</think> "
    assert heard("qwen", said, **keywords) == (said, "", [])
    assert turn_of(tokenizer_of("qwen"), **keywords).parser().push("a <tool").content == "a <tool"


@pytest.mark.parametrize("family", ["qwen", "hermes with control tags"])
@pytest.mark.parametrize(
    ("template", "thinking", "said", "expected"),
    [
        (None, True, "<think>\nA\n\nB\n</think>\n\nC</think>", ("C</think>", "A\n\nB")),
        (None, True, "<think>Cut sho", ("", "Cut sho")),
        (None, True, "Plain", ("Plain", "")),
        (QWQ, True, "A\n</think>\n\nB", ("B", "A")),
        (QWQ, True, "<think>A</think>B", ("B", "A")),
        (QWQ, True, "Cut sho", ("", "Cut sho")),
        (QWQ, False, "Plain", ("Plain", "")),
    ],
    ids=lambda value: "opened" if value is QWQ else None,
)
def test_thinking_is_reasoning_content(family, template, thinking, said, expected):
    keywords = {"tools": None, "chat_template_kwargs": {"enable_thinking": thinking}}
    assert heard(family, said, template, **keywords) == (*expected, [])


def test_mistrals_tags_for_thinking():
    template = FAMILIES["mistral named"].template + "{# [THINK] #}"
    assert heard("mistral named", "[THINK]A[/THINK]B", template) == ("B", "A", [])


@each_family
@settings(max_examples=60)
@given(st.data())
def test_the_result_is_the_same_wherever_the_text_is_cut(family, data):
    tokenizer, spell = tokenizer_of(family), FAMILIES[family].spell
    turn, call = turn_of(tokenizer, tools=TOOLS), spell([OSLO])
    parts = [call, spell([UTC, OSLO]), call[:-1], call[:14], call[14:], "<think>", "</think>", "<|python_tag|>"]
    said = "".join(data.draw(st.lists(st.sampled_from([*parts, *'a \n<{}[]";\\']), max_size=8)))
    text = text_of(tokenizer, turn, tokenizer.encode(said, special=True))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    whole = parse(turn, [text])
    assert parse(turn, text) == whole
    assert parse(turn, [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]) == whole
    json.dumps(whole, ensure_ascii=False).encode()  # no stand-in for a control token is left
    if not whole[2] and not said.lstrip().startswith("<think>"):
        assert whole[0] == tokenizer.decode(tokenizer.encode(said, special=True))
