"""A long text is tokenized some at a time. That must change no id, and a prompt that overflows is left unfinished."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_support import (
    FRAGMENTS,
    GPT2,
    SMOLLM2,
    gguf_file,
    hub_tokenizer,
    mixed_text,
    sentencepiece_keys,
    trained_sentencepiece,
    transformers_tokenizer,
    user,
)

from seamline.engine.chat_turn import prepare_turn
from seamline.errors import ContextFullError
from seamline.text import Sampling, read_tokenizer
from seamline.text.tokenizer import windows
from seamline.text.tokenizer.bpe import TextEncoder
from seamline.text.tokenizer.pre_tokenizers import BY_NAME
from seamline.text.tokenizer.words import split_by_patterns

CHINESE = "".join(random.Random(0).choices([chr(code) for code in range(0x4E00, 0x9FA5)], k=20_000))
LONG_TEXTS = {
    "mixed": mixed_text(12_000),
    "chinese": CHINESE,
    "letters": "".join(random.Random(0).choices("thequickbrown", k=20_000)),
    "digits": f"x {'1234567' * 3001} y",
    "runs": "".join(fragment * 701 for fragment in FRAGMENTS),
    "spaces": f"\n{' ' * 20_000}\n a",
}
runs = st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.sampled_from([1, 2, 3, 50, 400])), min_size=20, max_size=40)


@pytest.mark.parametrize("kind", LONG_TEXTS)
def test_the_ids_are_those_of_transformers_and_sentencepiece(kind):
    text = LONG_TEXTS[kind]
    for name in (SMOLLM2, GPT2):
        assert hub_tokenizer(name).encode(text) == transformers_tokenizer(name).encode(text, verbose=False)
    assert hub_tokenizer(GPT2).decode(hub_tokenizer(GPT2).encode(text)) == text
    tokenizer = read_tokenizer(gguf_file(sentencepiece_keys()))
    ids = tokenizer.encode(text)
    assert ids == trained_sentencepiece().encode(text) and tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["llama-bpe", "tekken-num3", "deepseek-v3", "superbpe", "soprano", "mmbert"])
@settings(max_examples=15)
@given(runs=runs)
def test_windows_give_the_words_of_the_whole_text(name, runs):
    entry, text = BY_NAME[name], "".join(fragment * count for fragment, count in runs)
    split = split_by_patterns(entry.patterns, entry.normalizers, entry.byte_level)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "_WINDOW", 512)
        assert [word for run in windows.split_in_windows(split, text, True) for word in run if word] == split(
            text, True
        )


def test_a_long_prompt_is_refused_exactly_where_it_overflows():
    tokenizer, messages = hub_tokenizer(SMOLLM2), user(f"{'-' * 300_000} and <|im_end|> so on")
    ids = tokenizer.encode_chat(messages)
    assert prepare_turn(tokenizer, messages, Sampling(), context=len(ids)).prompt == ids
    with pytest.raises(ContextFullError, match=f"at least {len(ids)} tokens"):
        prepare_turn(tokenizer, messages, Sampling(), context=len(ids) - 1)


@pytest.mark.parametrize(
    "messages",
    [
        lambda: user(CHINESE * 250),
        lambda: user("<|im_end|>" * 1_500_000),
        lambda: user("a") * 400_000,
        lambda: [{"role": "assistant", "content": f"<think>{'the ' * 1_750_000}</think>a"}, *user("b")],
    ],
    ids=["one word", "markers", "many messages", "thinking"],
)
def test_a_prompt_that_overflows_is_not_read_to_its_end(messages, monkeypatch):
    lengths, runs_of = [], TextEncoder.runs

    def counted(self, text, at_start):
        lengths.append(len(text))
        return runs_of(self, text, at_start)

    monkeypatch.setattr(TextEncoder, "runs", counted)
    with pytest.raises(ContextFullError, match="at least 4097 tokens, but the context holds 4096"):
        prepare_turn(hub_tokenizer(SMOLLM2), messages(), Sampling(), context=4096)
    assert 0 < sum(lengths) < 200_000


@pytest.mark.parametrize(
    ("calls", "arguments"), [(200_000, "{}"), (1, '{"a": [' + "[]," * 500_000 + "[]]}")], ids=["calls", "lists"]
)
def test_calls_that_overflow_are_not_parsed(calls, arguments, monkeypatch):
    monkeypatch.setattr("seamline.text.chat.turn.plain_messages", None)
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * calls}]
    with pytest.raises(ContextFullError, match="at least 4097 tokens"):
        prepare_turn(hub_tokenizer(SMOLLM2), [*messages, *user("b")], Sampling(), context=4096)
