"""On cpu, a token's logits have the same bits however they came to be computed."""

from dataclasses import replace

import numpy as np
import pytest
from tiny_gguf import EXPERTS, LLAMA, WINDOWED, some_tokens, write_tiny
from wide_isas import OWN_ISAS, use_isa

import seamline
from seamline.backends.cpu import backend, uploads
from seamline.backends.cpu.isa import best_isa, runnable_isas
from seamline.engine.session import Feed

TOKENS = some_tokens(300)  # past the first segment of attention
VARIANTS = {
    "f32": (LLAMA, {}),
    "q8_0": (LLAMA, {"quantize": "q8_0"}),
    "q4_0-high-quantized-cache": (
        LLAMA,
        {"quantize": "q4_0", "precision": "high", "cache_type_k": "q8_0", "cache_type_v": "q4_0"},
    ),
    "unfused": (WINDOWED, {"flash_attn": "off"}),
    "window": (replace(WINDOWED, extra_keys={"attention.sliding_window": 100}), {"quantize": "q8_0"}),
    "experts": (EXPERTS, {"quantize": "q8_0"}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    shape, options = VARIANTS[request.param]
    path = write_tiny(tmp_path_factory.mktemp("determinism") / "model.gguf", shape)
    with seamline.load(path, threads=1, **options) as llm:
        return lambda **more: seamline.load(path, **options, **more), llm.logits(TOKENS)


@pytest.mark.parametrize(("threads", "batch"), [(2, 512), (3, 512), (1, 1), (3, 1), (8, 2), (2, 7), (3, 65), (2, 256)])
def test_any_threads_and_batch(variant, threads, batch):
    load, wanted = variant
    with load(threads=threads, batch=batch) as llm:
        assert np.array_equal(llm.logits(TOKENS), wanted)


@pytest.mark.parametrize(("streaming_tokens", "batch"), [(1, 7), (16, 7), (16, 70)])
def test_bands_read_in_either_order(variant, streaming_tokens, batch, monkeypatch):
    """The processor's maker decides which is used."""
    load, wanted = variant
    monkeypatch.setattr(backend, "best_isa", lambda: replace(best_isa(), streaming_tokens=streaming_tokens))
    with load(threads=1, batch=batch) as llm:
        assert np.array_equal(llm.logits(TOKENS), wanted)


def test_weights_uploaded_in_many_batches(variant, monkeypatch):
    load, wanted = variant
    monkeypatch.setattr(uploads, "_BATCH_BYTES", 20_000)
    with load(threads=3) as llm:
        assert np.array_equal(llm.logits(TOKENS), wanted)


def test_decode_after_a_reused_prefix(variant):
    load, wanted = variant
    with load(batch=64) as llm:
        session = llm._session
        session.extend(0, TOKENS[:250] + some_tokens(9, seed=1))
        assert session.cache.keep_prefix(0, TOKENS) == 250
        for position in range(250, 262):
            assert np.array_equal(session.extend(0, [TOKENS[position]]), wanted[position])


@pytest.mark.filterwarnings("ignore:the context of 1024 is longer")
def test_among_other_sequences(variant):
    load, wanted = variant
    with load(parallel=3, context=1024) as llm:
        session, done = llm._session, 0
        for count in (130, 1, 120, 1, 1, 20):
            noise = some_tokens(1 if count == 1 else 23, seed=done)
            feeds = [Feed(2, noise), Feed(1, TOKENS[done : done + count]), Feed(0, noise)]
            done += count
            assert np.array_equal(session.step(feeds, [0, len(noise) + count - 1])[1], wanted[done - 1])


@pytest.mark.parametrize(
    "isa", [pytest.param(n, marks=() if i in runnable_isas() else pytest.mark.slow) for n, i in OWN_ISAS.items()]
)
def test_on_each_instruction_set(isa, tmp_path, monkeypatch):
    use_isa(monkeypatch, isa)
    path = write_tiny(tmp_path / "model.gguf")
    with (
        seamline.load(path, quantize="q8_0", threads=3) as whole,
        seamline.load(path, quantize="q8_0", batch=1) as single,
    ):
        assert np.array_equal(whole.logits(TOKENS), single.logits(TOKENS))


def test_a_real_model():
    def logits(**options):
        with seamline.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0", context=128, **options) as llm:
            return llm.logits(llm.tokenizer.encode("Bits that never change make bugs that can be found. " * 7))

    wanted = logits(threads=1)
    assert np.array_equal(logits(threads=2, batch=1), wanted)
    assert np.array_equal(logits(threads=3, batch=19), wanted)


def test_sequences_take_turns_with_the_room_that_a_window_has_for_a_batch(tmp_path):
    path = write_tiny(tmp_path / "model.gguf", replace(WINDOWED, context=2048))
    with seamline.load(path, parallel=3, batch=300) as llm:
        wanted = llm.logits(TOKENS)[-1]
        llm._session.cache.clear()
        assert all(np.array_equal(llm._session.extend(sequence, TOKENS), wanted) for sequence in range(3))
