"""From a message with pictures to the reply's logits, against transformers."""

import numpy as np
import pytest
from tiny_models import KL_LIMIT, TOKENS, quick_for, worst_kl
from tiny_towers import (
    CONFIGS,
    asking,
    drawing,
    expected_reply_logits,
    noise,
    oracle_of,
    processed,
    processor_of,
    reply_logits,
    seeing_checkpoint,
    seeing_ggufs,
    with_processors_limits,
)

import seamline
from seamline.benchmarks.llama_cpp import SMOLVLM, smolvlm_ggufs

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
PARTS, REPLY = ("Compare ", noise(61, 40), " with", noise(17, 30, 1), noise(20, 20, 2), " and tell me."), TOKENS[:12]
EXACT = {"devices": "reference", "cache_type_k": "f32", "cache_type_v": "f32"}


def both_logits(folder, model, **options):
    expected, length = expected_reply_logits(oracle_of(folder), processed(processor_of(folder), *PARTS), REPLY)
    with seamline.load(model, **options) as llm:
        actual, prompt_tokens = reply_logits(llm, asking(*PARTS), REPLY)
    assert prompt_tokens == length
    return expected, actual


@pytest.mark.parametrize("name", CONFIGS)
def test_a_checkpoint_replies_as_in_transformers(name):
    folder = seeing_checkpoint(name)
    np.testing.assert_allclose(*both_logits(folder, folder, mmproj=True, **EXACT), atol=1e-3)


@pytest.mark.parametrize("name", quick_for(CONFIGS, "qwen3vl"))
@pytest.mark.parametrize("devices", quick_for(["cpu", "sim"], "cpu"))
def test_so_it_does_on_other_devices_in_several_steps(name, devices):
    folder = seeing_checkpoint(name)
    assert worst_kl(*both_logits(folder, folder, mmproj=True, devices=devices, batch=102)) < KL_LIMIT


@pytest.mark.programs
@pytest.mark.parametrize("name", CONFIGS)
def test_llama_cpps_files_reply_as_in_transformers(name, tmp_path):
    folder = seeing_checkpoint(name)
    model, projector = seeing_ggufs()[name]
    projector = with_processors_limits(folder, projector, tmp_path / "mmproj.gguf")
    assert worst_kl(*both_logits(folder, model, mmproj=projector, tokenizer=folder, **EXACT)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("container", ["safetensors", pytest.param("gguf", marks=pytest.mark.programs)])
def test_the_real_smolvlm_describes_a_picture_as_in_transformers(container):
    """Two tiles and the whole. At its usual size, this picture would have eight tiles."""
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    model, projector = smolvlm_ggufs("f16") if container == "gguf" else (SMOLVLM, True)
    parts = drawing(640, 300), "Describe the shapes and their colors."
    with seamline.load(model, mmproj=projector, devices="cpu", context=512, image_max_tokens=320) as llm:
        reply = llm.chat(asking(*parts), max_tokens=32, temperature=0)
        actual, prompt_tokens = reply_logits(llm, asking(*parts), reply.tokens)
        template = llm.tokenizer.chat_template
    assert all(word in reply.text.lower() for word in ("red", "circle", "blue", "square"))
    images = Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(SMOLVLM), 64, template)
    expected, length = expected_reply_logits(oracle_of(SMOLVLM), processed(processor, *parts), reply.tokens)
    assert prompt_tokens == length
    assert worst_kl(expected, actual) < 2e-3
