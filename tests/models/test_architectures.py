"""Each built-in architecture, against transformers."""

import numpy as np
import pytest
from model_edits import exact_logits, logits_of
from tiny_models import BUILT_IN, KL_LIMIT, TOKENS, checkpoint, expected_logits, worst_kl

import seamline
from seamline.benchmarks.llama_cpp import SMOLLM2
from seamline.engine.plugins import find_architecture
from seamline.formats import ModelFile
from seamline.models.common.registry import registered

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
each_model = pytest.mark.parametrize("name", BUILT_IN)


def test_every_built_in_architecture_has_a_tiny_model():
    tested = {seamline.plan(checkpoint(name), devices="cpu").architecture for name in BUILT_IN}
    assert tested == {each.name for each in registered() if each.built_in and not each.encoder}


@each_model
@pytest.mark.parametrize("devices", ["cpu", "reference", "sim"])
def test_logits_match_transformers(name, devices):
    folder = checkpoint(name)
    assert worst_kl(expected_logits(folder), logits_of(folder, devices=devices)) < KL_LIMIT


@each_model
@pytest.mark.parametrize("fresh", [False, True], ids=["published", "freshly-saved"])
def test_logits_in_f32_match_closely_enough_to_show_an_epsilon(name, fresh):
    folder = checkpoint(name, fresh=fresh)
    np.testing.assert_allclose(exact_logits(folder, devices="cpu"), expected_logits(folder), atol=2e-4)


@each_model
def test_greedy_text_follows_transformers(name):
    folder, prompt = checkpoint(name), TOKENS[:30]
    with seamline.load(folder, devices="cpu", cache_type_k="f32", cache_type_v="f32") as llm:
        reply = llm.generate(list(prompt), max_tokens=8, temperature=0, ignore_eos=True)
        expected = expected_logits(folder, (*prompt, *reply.tokens))[len(prompt) - 1 : -1].copy()
        expected[:, list(llm.tokenizer.end_ids)] = -np.inf
    assert len(reply.tokens) == 8
    assert reply.tokens == expected.argmax(-1).tolist()


@pytest.mark.parametrize("repository", [SMOLLM2, "openai-community/gpt2"])
def test_real_model_matches_transformers(repository):
    text = (
        "The tide went out at six, and by noon the boats lay on their sides in the mud. Nobody had told the 12 gulls."
    )
    with seamline.load(repository, devices="cpu", context=64, precision="high", cache_type_k="f32") as llm:
        tokens = tuple(llm.tokenizer.encode(text))
        actual = llm.logits(tokens)
    assert worst_kl(expected_logits(repository, tokens), actual) < KL_LIMIT / 10


@pytest.mark.parametrize("name", sorted({each.name for each in registered() if each.built_in}))
def test_a_gguf_gets_the_file_of_its_name_whatever_was_imported(name):
    file = ModelFile("model.gguf", "gguf", {"general.architecture": name}, {}, lambda _: None)
    assert find_architecture(file, ()).module == f"seamline.models.{name.replace('-', '_')}"
