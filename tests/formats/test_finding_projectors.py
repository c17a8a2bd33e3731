"""A model's projector, in its hub repository, its folder or Ollama's store."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from model_edits import edited_gguf
from tiny_towers import written_ggufs

import seamline
from seamline.cli.main import execute


def tower_note(model, **options):
    notes = seamline.plan(model, devices="cpu", **options).choices
    return next((note for note in notes if "tower of" in note or "left out" in note), None)


@pytest.fixture
def seeing_repo(repo):
    model, projector = written_ggufs()
    for source, name in [(model, "tiny-F32"), (projector, "mmproj-tiny-F32"), (projector, "mmproj-tiny-f16")]:
        shutil.copy(source, repo / f"{name}.gguf")
    return repo


def test_a_repositorys_projector_comes_unasked_and_a_plan_downloads_nothing(hub, seeing_repo):
    assert "owner/repo:mmproj-tiny-f16.gguf" in tower_note("owner/repo")
    assert tower_note("owner/repo", mmproj=False) is None
    assert hub.whole_downloads == []
    seamline.load("owner/repo", devices="reference").close()
    assert hub.whole_downloads == ["tiny-F32.gguf", "mmproj-tiny-f16.gguf"]
    hub.requests.clear()
    assert "tower of" in tower_note("owner/repo") and hub.requests == []


def test_it_is_left_out_where_it_would_push_layers_off_a_card(hub, seeing_repo):
    options = {"context": 256, "batch": 128}
    used = seamline.plan("owner/repo", devices="sim", mmproj=False, **options).trial.used("sim:0")
    plan = seamline.plan("owner/repo", devices=f"sim@{used + 1024}B", **options)
    assert any("left out: it would push" in note for note in plan.choices)


def test_one_that_cannot_run_is_noted_and_not_downloaded(hub, seeing_repo):
    edited_gguf(written_ggufs()[1], seeing_repo / "mmproj-tiny-f16.gguf", keys={"projector_type": "pixtral"})
    seamline.load("owner/repo", devices="reference").close()
    assert hub.whole_downloads == ["tiny-F32.gguf"]
    hub.requests.clear()
    assert "left out" in (note := tower_note("owner/repo")) and "pixtral" in note
    assert hub.requests == []
    with pytest.raises(seamline.UnsupportedError, match="pixtral"):
        tower_note("owner/repo", mmproj=True)


@pytest.mark.parametrize("offline", [False, True])
def test_a_cached_model_loads_without_the_hub_though_its_projector_is_not_cached(
    hub, seeing_repo, monkeypatch, offline
):
    seamline.load("owner/repo", devices="reference", mmproj=False).close()
    hub.hangs_up = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with seamline.load("owner/repo", devices="reference") as llm:
        assert any("left out" in note for note in llm.plan.choices)


def test_pull_and_rm_take_the_projector_along(hub, seeing_repo, tmp_path):
    assert execute(["pull", "owner/repo"]) == 0
    assert hub.whole_downloads == ["tiny-F32.gguf", "mmproj-tiny-f16.gguf"]
    assert execute(["rm", "owner/repo", "--yes"]) == 0
    assert not list((tmp_path / "cache").rglob("*.gguf"))


def test_in_a_folder_it_waits_to_be_asked_and_is_known_by_the_models_name(tmp_path):
    model, projector = written_ggufs()
    for source, name in [(model, "b-2B-Q4_K_M"), (projector, "mmproj-a-2B-Q8_0"), (projector, "mmproj-b-2B-BF16")]:
        shutil.copy(source, tmp_path / f"{name}.gguf")
    assert tower_note(tmp_path / "b-2B-Q4_K_M.gguf") is None
    assert "mmproj-b-2B-BF16" in tower_note(tmp_path / "b-2B-Q4_K_M.gguf", mmproj=True)


def test_ollamas_projector_layer_is_used_and_its_own_form_of_a_tower_refused(tmp_path, monkeypatch):
    model, projector = written_ggufs()
    (blobs := tmp_path / "blobs").mkdir()
    (tags := tmp_path / "manifests/registry.ollama.ai/library/tiny").mkdir(parents=True)
    shutil.copy(model, blobs / "sha256-0")
    shutil.copy(projector, blobs / "sha256-1")
    edited_gguf(model, blobs / "sha256-2", tensors=lambda each: each.update({"v.post_ln": np.ones(8, np.float32)}))
    for tag, kinds in {"layer": {"model": 0, "projector": 1}, "inside": {"model": 2}}.items():
        layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{n}"} for k, n in kinds.items()]
        (tags / tag).write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert tower_note("ollama:tiny:layer") is None
    assert "sha256-1" in tower_note("ollama:tiny:layer", mmproj=True)
    with pytest.raises(seamline.UnsupportedError, match="Ollama's own form"):
        tower_note("ollama:tiny:inside", mmproj=True)
