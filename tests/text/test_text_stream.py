import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_support import CONTROL, UNUSED, USER_DEFINED, byte_tokenizer, gguf_file, sentencepiece_keys, texts

from seamline.text import TextStream, read_tokenizer

MARKERS = {"<|im_start|>": CONTROL, "<think>": USER_DEFINED, "[PAD258]": UNUSED}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    if request.param == "byte-level":
        return byte_tokenizer(MARKERS)
    return read_tokenizer(gguf_file(sentencepiece_keys(MARKERS)))


def streamed(tokenizer, ids, stop=(), after=()):
    stream = TextStream(tokenizer, stop, after)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


def streamed_pieces(pieces, stop):
    """Streams a token for each of `pieces`."""
    distinct = list(dict.fromkeys(pieces))
    tokenizer = byte_tokenizer(dict.fromkeys(distinct, USER_DEFINED))
    return streamed(tokenizer, [256 + distinct.index(piece) for piece in pieces], stop)


def test_a_character_of_four_tokens_streams_once_and_whole(tokenizer):
    ids = tokenizer.encode("a🦙")
    assert streamed(tokenizer, ids)[0][-5:] == ["", "", "", "🦙", ""]
    for missing in (1, 2, 3):
        assert "".join(streamed(tokenizer, ids[:-missing])[0]) == "a"
        assert "".join(streamed(tokenizer, ids[-missing:], after=ids[:-missing])[0]) == "🦙"


def test_bytes_that_can_never_be_a_character_are_replaced():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("🦙")[:2] + tokenizer.encode("a")
    assert "".join(streamed(tokenizer, ids)[0]) == tokenizer.decode(ids) == "\ufffda"


@given(text=texts, cut=st.integers(0, 30))
def test_prompt_and_continuation_join_to_the_whole_text(tokenizer, text, cut):
    ids = tokenizer.encode(text, add_bos=tokenizer.adds_bos)
    prompt, _ = streamed(tokenizer, ids[:cut])
    continuation, _ = streamed(tokenizer, ids[cut:], after=ids[:cut])
    assert "".join(prompt + continuation) == text


def test_control_tokens_and_padding_print_nothing(tokenizer):
    control, think, unused = range(tokenizer.vocab_size - 3, tokenizer.vocab_size)
    ids = [control, unused, tokenizer.vocab_size + 5, *tokenizer.encode("the"), think]
    assert "".join(streamed(tokenizer, ids)[0]) == "the<think>"
    assert streamed(tokenizer, [think, control, think], ["<|im_start|>"]) == (["<think>", "", "", ""], True)


def test_a_stop_string_across_tokens():
    assert streamed_pieces(["a E", "N", "D b", "c"], ["END"]) == (["a ", "", "", "", ""], True)
    assert streamed_pieces(["a E"], ["END"]) == (["a ", "E"], False)
    assert streamed_pieces(["a E", "N", "EN", "x"], ["END"]) == (["a ", "", "EN", "ENx", ""], False)


@given(st.lists(st.text("abé", min_size=1, max_size=4)), st.lists(st.text("abé", min_size=1, max_size=5), max_size=3))
def test_stopping_does_not_depend_on_where_tokens_are_cut(pieces, stops):
    text = "".join(pieces)
    expected = text, False
    for end in reversed(range(len(text) + 1)):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)], True
    printed, stopped = streamed_pieces(pieces, stops)
    assert ("".join(printed), stopped) == expected


@pytest.mark.parametrize(
    ("written", "stop", "printed"),
    [
        ("a\n<|sep|>b", "\n<|sep|>", "a"),
        ("a<|sep|>user b", "<|sep|>user", "a"),
        ("a<|sep|>\n<|end|>b", "<|sep|>\n<|end|>", "a"),
        ("a<|sep|>b\nc", "\n<|sep|>", None),
        ("a\n<|end|>b", "\n<|sep|>", None),
        ("a<|sep|>us", "<|sep|>user", None),
        ("a<|sep|>b", "sep", None),
        ("aE<|sep|>NDb", "END", "a"),
    ],
)
@pytest.mark.parametrize("others", [[], ["x<|sep|>x", "y<|end|>y"]])
def test_a_stop_string_may_join_text_to_control_tokens(written, stop, printed, others):
    tokenizer = byte_tokenizer({"<|sep|>": CONTROL, "<|end|>": CONTROL})
    pieces, stopped = streamed(tokenizer, tokenizer.encode(written, special=True), [stop, *others])
    whole = written.replace("<|sep|>", "").replace("<|end|>", "")
    assert ("".join(pieces), stopped) == (printed or whole, printed is not None)
