"""Each tower alone, against transformers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tiny_towers import (
    IDS,
    noise,
    oracle_of,
    processed,
    processor_of,
    projector_of,
    rows_of,
    seeing_checkpoint,
)

TOWERS = ("smolvlm", "gemma3", "gemma4", "gemma4-both-ways", "qwen3vl", "qwen35")
ROW_TOKENS = [IDS[token] for token in ("<image>", "<image_soft_token>", "<|image|>", "<|image_pad|>")]


def expected_rows(folder, pictures):
    """What the language model gets in the places of rows, with what deepstack adds."""
    model, inputs, seen = oracle_of(folder), processed(processor_of(folder), *pictures), {}
    text_model = getattr(model.model, "language_model", None) or model.model.text_model
    with text_model.register_forward_pre_hook(lambda _, __, keywords: seen.update(keywords), with_kwargs=True):
        model(**inputs)
    rows = seen["inputs_embeds"][0].numpy()[np.isin(inputs["input_ids"][0].numpy(), ROW_TOKENS)]
    return np.concatenate([rows, *(each.numpy() for each in seen.get("deepstack_visual_embeds") or ())], -1)


@pytest.mark.parametrize("name", TOWERS)
def test_rows_match_transformers(name):
    folder, pictures = seeing_checkpoint(name), [noise(90, 41), noise(9, 14)]
    actual = rows_of(projector_of(folder), pictures, devices="reference")
    np.testing.assert_allclose(actual, expected_rows(folder, pictures), atol=5e-4)


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4", "qwen3vl"])
def test_a_picture_of_any_shape_becomes_transformers_prompt(name):
    folder = seeing_checkpoint(name)
    projector, processor = projector_of(folder), processor_of(folder)
    row = {"gemma3": "<image_soft_token>"}.get(name, projector.marker)

    @settings(max_examples=25)
    @given(st.integers(1, 300), st.integers(4, 300))
    def check(width, height):
        picture = Image.new("RGB", (width, height))
        parts = projector.layout(picture)
        assert all(0 < part.count <= projector.most_rows for part in parts if not isinstance(part, str))
        ours = "".join(part if isinstance(part, str) else row * part.count for part in parts)
        theirs = processor.tokenizer.decode(processed(processor, picture)["input_ids"][0])
        assert theirs == processor.apply_chat_template(
            [{"role": "user", "content": [{"type": "image"}]}], add_generation_prompt=True
        ).replace(projector.marker, ours)

    check()


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4", "qwen3vl"])
@pytest.mark.parametrize("size", [(1, 1), (20000, 1), (2, 9000)])
def test_strips_that_transformers_refuses_stay_within_the_plan(name, size):
    projector = projector_of(seeing_checkpoint(name))
    for run in (part for part in projector.layout(Image.new("RGB", size)) if not isinstance(part, str)):
        arrays, sizes = run.inputs()
        assert 0 < sizes["N"] == run.count <= projector.most_rows and len(arrays["pixels"]) == sizes["P"]


def test_a_digest_tells_pictures_tiles_and_quantizations_apart():
    folder, picture = seeing_checkpoint("smolvlm"), Image.new("RGB", (60, 30))
    changed = picture.copy()
    changed.putpixel((59, 29), (0, 0, 1))

    def digests(image, **options):
        return [part.digest for part in projector_of(folder, **options).layout(image) if not isinstance(part, str)]

    assert digests(picture) == digests(picture.copy())
    every = [
        *digests(picture),
        *digests(changed),
        *digests(picture.resize((30, 60))),
        *digests(picture, quantize="q8_0"),
    ]
    assert len(set(every)) == len(every)


def test_quantize_applies_to_the_matrices_whose_rows_are_whole_blocks():
    folder, pictures = seeing_checkpoint("smolvlm"), [noise(20, 20)]
    projector = projector_of(folder, quantize="q8_0")
    names = ("blk.0.attn_q", "blk.1.ffn_up", "mm.model.fc", "blk.0.ffn_down", "patch_embd", "blk.0.ln1")
    types = [projector.weights[f"vision.{name}.weight"].type.dtype.name for name in names]
    assert types == ["q8_0", "q8_0", "q8_0", "f16", "f32", "f32"]
    assert np.corrcoef(rows_of(projector, pictures).ravel(), expected_rows(folder, pictures).ravel())[0, 1] > 0.999
