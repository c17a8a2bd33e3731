import json

import pytest
from chat_support import FAMILIES, OSLO, TOOLS, UTC, hear, tokenizer_of, turn_of
from hypothesis import given
from hypothesis import strategies as st

ODD_PIECES = [*'{}[]",:\\ \0é', "", "null", "NaN", "1e999", "9" * 5000, r"\ud800", "[" * 2000, '"name"', '"arguments"']
EDITS = st.lists(st.tuples(st.integers(0, 200), st.integers(0, 12), st.sampled_from(ODD_PIECES)), max_size=3)


@pytest.mark.filterwarnings("ignore:The chat template of")
@given(st.sampled_from(list(FAMILIES)), EDITS)
def test_a_damaged_call_is_text_or_a_call_whose_arguments_are_an_object(family, edits):
    said = FAMILIES[family].spell([OSLO, UTC])
    for place, removed, piece in edits:
        place %= len(said) + 1
        said = said[:place] + piece + said[place + removed :]
    tokenizer = tokenizer_of(family)
    content, reasoning, calls = hear(tokenizer, turn_of(tokenizer, tools=TOOLS), said, True)
    assert content or calls
    json.dumps([content, reasoning, calls], ensure_ascii=False).encode()
    assert all(isinstance(json.loads(arguments, parse_int=str), dict) for _, arguments in calls)
