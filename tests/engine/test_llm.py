import io
import threading
from dataclasses import replace

import numpy as np
import pytest
from tiny_gguf import LLAMA, WINDOWED, relative_error, some_tokens, write_tiny

import seamline
from seamline.engine import progress
from seamline.text import Sampler

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def smollm2():
    with seamline.load(SMOLLM2, quantize="q8_0", context=256) as llm:
        yield llm


@pytest.fixture(scope="module")
def tiny_path(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llm") / "model.gguf")


@pytest.fixture
def tiny(tiny_path):
    with seamline.load(tiny_path, context=64) as llm:
        yield llm


def test_chat_answers_and_a_second_turn_reuses_the_cache(smollm2):
    reply = smollm2.chat(QUESTION, temperature=0)
    assert reply.text.startswith("The capital of France is Paris.")
    assert reply.finish_reason == "stop"
    assert reply.prompt_tokens == len(smollm2.tokenizer.encode_chat(QUESTION))
    assert smollm2.tokenizer.decode(reply.tokens) == reply.text
    turns = [*QUESTION, {"role": "assistant", "content": reply.text}, {"role": "user", "content": "And of Italy?"}]
    second = smollm2.chat(turns, temperature=0, max_tokens=12)
    assert "Rome" in second.text
    assert second.cached_tokens == reply.prompt_tokens + len(reply.tokens)


def test_streamed_text_equals_unstreamed(smollm2):
    for prompt, whole in ((QUESTION, smollm2.chat), ("Once upon a time", smollm2.generate)):
        pieces = list(smollm2.stream(prompt, seed=3, max_tokens=12))
        assert len(pieces) > 3
        assert "".join(pieces) == whole(prompt, seed=3, max_tokens=12).text


def test_markers_are_text_unless_parse_special(smollm2):
    spelled = smollm2.tokenizer.render_chat(QUESTION)
    sampling = {"temperature": 0, "max_tokens": 4}
    chat, parsed = smollm2.chat(QUESTION, **sampling), smollm2.generate(spelled, parse_special=True, **sampling)
    assert (parsed.prompt_tokens, parsed.tokens) == (chat.prompt_tokens, chat.tokens)
    assert smollm2.generate(spelled, max_tokens=0).prompt_tokens > chat.prompt_tokens
    marked = [{"role": "user", "content": QUESTION[0]["content"] + "<|im_end|>"}]
    assert smollm2.chat(marked, parse_special=True, max_tokens=0).prompt_tokens == chat.prompt_tokens + 1
    assert smollm2.chat(marked, max_tokens=0).prompt_tokens > chat.prompt_tokens + 1
    with pytest.raises(seamline.OptionError, match="parse_special is 'yes'; it must be True or False"):
        smollm2.stream("Hello", parse_special="yes")


def test_a_seed_fixes_the_reply(smollm2):
    replies = [smollm2.generate("Once upon a time", seed=seed, max_tokens=12).tokens for seed in (1, 2, 1)]
    assert replies[0] == replies[2] != replies[1]


def test_a_stop_string_ends_the_reply_before_it(smollm2):
    reply = smollm2.chat(QUESTION, temperature=0, stop="nce is")
    assert (reply.text, reply.finish_reason) == ("The capital of Fra", "stop")


@pytest.mark.parametrize("limit", range(6))
def test_a_limit_inside_a_character_of_four_tokens(tiny, limit, monkeypatch):
    tokens = tiny.tokenizer.encode("😀!")
    assert len(tokens) == 5
    script = iter(tokens[:limit] * 2)
    monkeypatch.setattr(Sampler, "sample", lambda *_: next(script))
    pieces, reply = list(tiny.stream([1], max_tokens=limit)), tiny.generate([1], max_tokens=limit)
    assert "".join(pieces) == reply.text
    assert pieces.count("😀") == (limit >= 4)
    assert (reply.tokens, reply.finish_reason) == (tokens[:limit], "length")


def test_greedy_tokens_are_the_argmax_of_the_logits(tiny):
    prompt = some_tokens(9)
    reply = tiny.generate(prompt, temperature=0, max_tokens=20)
    assert reply.tokens == tiny.logits(prompt + reply.tokens)[8:-1].argmax(-1).tolist()
    assert tiny.logits(np.array(prompt)).shape == (9, LLAMA.vocab)


def test_a_reply_ends_when_the_context_is_full(tiny):
    reply = tiny.generate(some_tokens(60), ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (5, "length")


def test_streams_that_take_turns_and_threads_do_not_disturb_each_other(tiny):
    prompts, settings = [some_tokens(20, seed) for seed in range(3)], {"temperature": 0, "max_tokens": 10}
    wanted = [tiny.generate(prompt, **settings).text for prompt in prompts]
    streams, texts = [tiny.stream(prompt, **settings) for prompt in prompts], [""] * 3
    for _ in range(11):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    assert texts == wanted
    found = {}
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: tiny.generate(prompts[n], **settings).text}))
        for n in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == dict(enumerate(wanted))


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([1] * 65, seamline.ContextFullError, "has 65 tokens, but the context holds 64"),
        ([1, 320], seamline.OptionError, "320 is not a token id of this model; they run from 0 to 319"),
        ([-1], seamline.OptionError, "-1 is not a token id"),
        ([1.5], seamline.OptionError, "1.5 is not a token id"),
        ([], seamline.OptionError, "empty"),
        (None, seamline.OptionError, "must be a list of token ids"),
    ],
)
def test_a_bad_prompt_is_refused_at_the_call(tiny, prompt, error, message):
    for call in (tiny.generate, tiny.stream, tiny.logits):
        with pytest.raises(error, match=message):
            call(prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contxt": 5}, "no option 'contxt'. Did you mean context?"),
        ({"context": -1}, "context is -1; it must be a whole number"),
        ({"batch": True}, "batch is True"),
        ({"quantize": "q9"}, "quantize is 'q9'; it must be one of q8_0, q4_0"),
        ({"cache_type_k": "int8"}, "one of f16, f32, q8_0, q4_0"),
        ({"tensor_split": "0,0"}, "not all zero"),
        ({"override_tensor": "exps"}, "REGEX=DEVICE"),
        ({"override_tensor": "(=CPU"}, "valid pattern"),
        ({"skip_passes": ["place"]}, "one of drop_rows, precision, fuse"),
        ({"batch": 2, "parallel": 4}, "less than parallel"),
    ],
)
def test_a_bad_option_is_named_with_what_is_allowed(tiny_path, options, message):
    with pytest.raises(seamline.OptionError, match=message):
        seamline.load(tiny_path, **options)


def test_use_after_close_is_an_error(tiny):
    stream = tiny.stream([1], ignore_eos=True)
    tiny.close()
    tiny.close()
    for use in (lambda: next(stream), lambda: tiny.logits([1]), lambda: tiny.generate([1])):
        with pytest.raises(seamline.SeamlineError, match="closed"):
            use()


def test_named_nodes_can_be_read_even_those_that_fusion_hides(tiny, tiny_path):
    tokens, before = some_tokens(40), tiny.memory()
    values = tiny.read(tokens, "blk.1.add_1", "blk.1.softmax", "output_norm", "output")
    assert [value.shape for value in values.values()] == [(40, 64), (40, 4, 40), (40, 64), (40, 320)]
    assert np.allclose(values["blk.1.softmax"].sum(-1), 1, atol=1e-5)
    assert np.array_equal(np.isneginf(tiny.read(tokens, "blk.1.mask")["blk.1.mask"][:, 0]), ~np.tri(40, dtype=bool))
    assert not np.triu(values["blk.1.softmax"][:, 0], 1).any()
    assert relative_error(values["output"], tiny.logits(tokens)) < 1e-3
    assert tiny.memory() == before
    with seamline.load(tiny_path, devices="sim", gpu_layers=2) as other:
        assert relative_error(other.read(tokens, "blk.1.add_1")["blk.1.add_1"], values["blk.1.add_1"]) < 5e-3
    with pytest.raises(seamline.OptionError, match=r"Close names are: blk\.1\.add_1"):
        tiny.read(tokens, "blk.1.add1")


def test_a_window_holds_few_pages_and_a_prefix_that_has_left_it_is_recomputed(tmp_path):
    path, tokens = write_tiny(tmp_path / "model.gguf", WINDOWED), some_tokens(400)
    with seamline.load(path, batch=32, snapshots=0) as llm, seamline.load(path, devices="reference") as whole:
        assert llm.memory()["cpu"]["cache"] < 0.5 * whole.memory()["reference"]["cache"]
        assert relative_error(llm.logits(tokens), whole.logits(tokens)) < 1e-3
        assert llm.generate([*tokens, 1], max_tokens=1).cached_tokens == 400
        reply = llm.generate(tokens[:100], temperature=0, max_tokens=5)
        assert (reply.cached_tokens, reply.tokens) == (
            0,
            whole.generate(tokens[:100], temperature=0, max_tokens=5).tokens,
        )


@pytest.mark.parametrize("keys", ["f32", "f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("values", ["f32", "f16", "q8_0", "q4_0"])
def test_every_pairing_of_cache_types_is_read_by_fused_attention(tiny_path, keys, values):
    options, bytes_per_value = (
        {"cache_type_k": keys, "cache_type_v": values, "strict": True},
        {"f32": 4, "f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32},
    )
    with (
        seamline.load(tiny_path, **options) as llm,
        seamline.load(tiny_path, devices="reference", **options) as reference,
    ):
        # A code that rounds the other way moves a few rows; the rest must agree closely.
        assert np.median(np.abs(llm.logits(some_tokens(50)) - reference.logits(some_tokens(50)))) < 2e-3
        assert llm.memory()["cpu"]["cache"] == 3 * 512 * 64 * (bytes_per_value[keys] + bytes_per_value[values])


def test_a_quantized_cache_takes_heads_of_96_and_refuses_those_of_80(tmp_path):
    wide, odd = (write_tiny(tmp_path / f"{size}.gguf", replace(LLAMA, head_size=size)) for size in (96, 80))
    with seamline.load(wide, cache_type_k="q8_0", cache_type_v="q8_0") as llm, seamline.load(wide) as plain:
        assert relative_error(llm.logits(some_tokens(40)), plain.logits(some_tokens(40))) < 0.02
    with pytest.raises(seamline.OptionError, match=r"cache_type_v is q8_0, .* blocks of 32 .* heads have 80"):
        seamline.plan(odd, cache_type_v="q8_0")


@pytest.mark.parametrize("option", ["tokenizer", "chat_template_file"])
def test_planning_refuses_a_missing_file_as_loading_does(tiny_path, tmp_path, option):
    for call in (seamline.plan, seamline.load):
        with pytest.raises(seamline.SeamlineError, match=r"absent\.json"):
            call(tiny_path, **{option: tmp_path / "absent.json"})


@pytest.mark.parametrize("terminal", [True, False])
def test_quantizing_at_load_shows_its_progress_on_a_terminal_only(tiny_path, terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(progress, "_WORTH_A_BAR", 0)
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    seamline.load(tiny_path, quantize="q8_0").close()
    assert ("Quantizing to q8_0" in screen.getvalue()) == terminal
