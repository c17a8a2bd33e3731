"""Projectors that do not suit their model, or that hold what no tower reads."""

import json

import numpy as np
import pytest
from model_edits import edited_checkpoint, edited_gguf
from tiny_models import checkpoint
from tiny_towers import noise, projector_of, rows_of, seeing_checkpoint, written_ggufs

import seamline

ONES = np.ones(64, np.float32)


def edited(tmp_path, **changes):
    return edited_gguf(written_ggufs()[1], tmp_path / "mmproj.gguf", **changes)


def swap_up_and_down(tensors):
    for up in [name for name in tensors if "ffn_up" in name]:
        down = up.replace("up", "down")
        tensors[up], tensors[down] = tensors[down], tensors[up]


@pytest.mark.parametrize(
    "changes",
    [
        {"tensors": swap_up_and_down, "keys": {"use_gelu": None}},
        {
            "tensors": lambda tensors: tensors.update({"a.blk.0.ln1.weight": ONES, "mm.a.fc.weight": ONES}),
            "keys": {"audio.block_count": 1, "projector_type": None, "vision.projector_type": "idefics3"},
        },
    ],
    ids=["early-names", "with-sound"],
)
def test_other_forms_of_a_file_give_the_same_rows(tmp_path, changes):
    expected = rows_of(projector_of(seeing_checkpoint("smolvlm")), [noise(40, 9)], devices="reference")
    projector = projector_of(written_ggufs()[0], edited(tmp_path, **changes))
    np.testing.assert_allclose(rows_of(projector, [noise(40, 9)], devices="reference"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"projector_type": "pixtral"}}, "kind 'pixtral'.*one of these: gemma3"),
        ({"keys": {"projector_type": "gemma3"}}, "a projector for gemma3, but .* is llama"),
        ({"keys": {"has_vision_encoder": False}}, "for sound alone"),
        ({"keys": {"vision.projection_dim": 128}}, "of width 128, but .* has 64"),
        ({"keys": {"vision.window_size": 112}}, "does not use.*clip.vision.window_size"),
        ({"keys": {"use_silu": True}}, "clip.use_silu is True"),
        ({"keys": {"use_gelu": False}}, "clip.use_gelu"),
        ({"keys": {"vision.image_std": [0.0, 1.0, 1.0]}}, "image_std"),
        ({"keys": {"vision.image_resize_algo": "area"}}, "image_resize_algo"),
        ({"keys": {"vision.image_size": 4096}}, "the limit is 16,384"),
        ({"keys": {"vision.image_size": 28}}, "a multiple of 8"),
        ({"keys": {"vision.preproc_image_size": 100000}}, "preproc_image_size"),
        ({"keys": {"vision.attention.head_count": 5}}, "has the shape"),
        ({"keys": {"vision.block_count": 1}}, "does not use.*blk.1"),
        ({"tensors": lambda tensors: tensors.update({"v.class_embd": ONES})}, "does not use.*class_embd"),
        ({"tensors": lambda tensors: tensors.pop("v.post_ln.weight")}, "lacks the tensor post_ln.weight"),
        ({"tensors": lambda tensors: tensors.update({"v.post_ln.weight": ONES[:8]})}, "does not suit the idefics3"),
    ],
)
def test_a_projector_is_refused_by_what_is_wrong(tmp_path, changes, message):
    with pytest.raises(seamline.SeamlineError, match=message):
        seamline.plan(written_ggufs()[0], mmproj=edited(tmp_path, **changes), devices="cpu")


def test_a_projector_is_refused_for_a_model_of_the_same_shape_that_never_saw_images():
    with pytest.raises(seamline.ModelFileError, match=r"with the token <image>, which .* lacks"):
        seamline.plan(checkpoint("llama"), mmproj=written_ggufs()[1], devices="cpu")


def test_a_projector_must_have_the_models_deepstack_layers():
    with pytest.raises(seamline.ModelFileError, match=r"has 2 deepstack layers, but .* takes 0"):
        seamline.plan(seeing_checkpoint("qwen35"), mmproj=seeing_checkpoint("qwen3vl"), devices="cpu")


def test_a_model_is_no_projector_and_need_not_have_one(tiny):
    for model, mmproj, message in [
        (tiny, tiny, "is no projector"),
        (tiny, True, "no mmproj file beside it"),
        (checkpoint("llama"), True, "has no vision tower"),
    ]:
        with pytest.raises(seamline.SeamlineError, match=message):
            seamline.plan(model, mmproj=mmproj, devices="cpu")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"do_pan_and_scan": True}, "do_pan_and_scan"),
        ({"resample": 9}, "resample"),
        (None, "lacks preprocessor_config"),
    ],
)
def test_a_processor_is_followed_or_refused(tmp_path, keys, message):
    folder = edited_checkpoint(seeing_checkpoint("gemma3"), tmp_path / "model")
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys)) if keys else path.unlink()
    seamline.plan(folder, devices="cpu")
    with pytest.raises(seamline.SeamlineError, match=message):
        seamline.plan(folder, mmproj=True, devices="cpu")


@pytest.mark.parametrize(("name", "usual", "limited"), [("smolvlm", 90, 45), ("gemma4", 64, 49), ("qwen3vl", 36, 49)])
def test_image_max_tokens_replaces_the_processors_limit(name, usual, limited):
    def tokens(**options):
        parts = projector_of(seeing_checkpoint(name), **options).layout(noise(200, 200))
        return sum(part.count for part in parts if not isinstance(part, str))

    assert (tokens(), tokens(image_max_tokens=50)) == (usual, limited)


def test_image_max_tokens_is_refused_where_it_cannot_hold():
    with pytest.raises(seamline.OptionError, match="a picture takes 36"):
        projector_of(seeing_checkpoint("gemma3"), image_max_tokens=20)
    with pytest.raises(seamline.OptionError, match="4096 or less"):
        projector_of(seeing_checkpoint("qwen3vl"), image_max_tokens=5000)


def test_image_max_tokens_that_a_tower_cannot_use_is_noted():
    assert "has no effect" in projector_of(seeing_checkpoint("gemma3"), image_max_tokens=50).notes[-1]
    assert "has no effect" not in projector_of(seeing_checkpoint("qwen3vl"), image_max_tokens=50).notes[-1]


def test_a_smolvlm_file_without_a_size_for_pictures_has_the_published_four_tiles_a_side(tmp_path):
    projector = projector_of(written_ggufs()[0], edited(tmp_path, keys={"vision.preproc_image_size": None}))
    assert sum(not isinstance(part, str) for part in projector.layout(noise(9, 9))) == 4 * 4 + 1
