"""`pull`, `list` and `rm`, over the cache that the hub's own client writes."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, scan_cache_dir
from model_file_samples import write_checkpoint
from tiny_gguf import write_tiny

from seamline.cli.main import execute
from seamline.engine.local_models.budgets import Budgets
from seamline.errors import ModelFileError
from seamline.options import Options


@pytest.fixture
def command(hub, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))

    def call(*arguments, typed=None, status=0):
        stdin = io.StringIO(typed or "y\n")
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", stdin)
        capsys.readouterr()
        assert execute([*map(str, arguments)]) == status
        return capsys.readouterr()[status != 0]

    return call


def listed(command, *flags):
    return {each["id"]: each for each in json.loads(command("list", "--json", *flags))}


def test_pull_list_and_rm_touch_only_what_is_named(hub, repo, quants, command):
    assert listed(command) == {}
    shutil.copy(repo / "Tiny-1.5B.Q4_K_M.gguf", repo / "Tiny-1.5B.Q6_K.gguf")  # one blob for both
    shutil.copytree(repo, repo.with_name("fork"))  # with the same commit
    names = ["owner/fork:Q8_0", "owner/repo:Q4_K_M", "owner/repo:Q6_K", "owner/repo:Q8_0"]
    for name in names:
        command("pull", name)
    hub.requests.clear()
    assert [*listed(command)] == names and all(name in command("list") for name in names)
    assert listed(command)[names[3]]["size"] == sum(file.stat().st_size for file in (repo / "Q8_0").iterdir())

    assert "several models" in command("rm", "owner/repo", "-y", status=1)
    assert "not cached" in command("rm", "owner/repo:Q4", "-y", status=1)
    assert "--yes" in command("rm", names[1], status=1)
    assert "Nothing was removed" in command("rm", names[1], typed="\n", status=1)
    assert [*listed(command)] == names
    for name in names[1:]:
        command("rm", name.lower(), typed="y\n")
        names.remove(name)
        assert [name for name, each in listed(command).items() if not each["problem"]] == names
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert ([each.repo_id for each in cache.repos], cache.warnings, hub.requests) == (["owner/fork"], [], [])


def test_pull_takes_a_newer_commit_and_rm_takes_both(hub, repo, command):
    write_checkpoint(repo, sharded=True)
    write_tiny(repo / "tiny-F32.gguf")
    for name in ("owner/repo:F32", "owner/repo"):
        command("pull", name)
    hub.commit = "b" * 40
    command("pull", "owner/repo")
    found = listed(command)
    assert found["owner/repo"]["source"] == "owner/repo" and Path(found["owner/repo:F32"]["source"]).is_file()
    assert {len(each.revisions) for each in scan_cache_dir(constants.HF_HUB_CACHE).repos} == {2}
    command("rm", "owner/repo", "--yes")
    assert [*listed(command)] == ["owner/repo:F32"]


def test_a_server_never_asks_the_hub_for_a_request(hub, repo, command):
    write_tiny(repo / "tiny-F32.gguf")
    command("pull", "owner/repo:F32")
    budgets = Budgets.of(Options())
    assert budgets.plan("owner/repo:F32", Options()).plan.fits
    command("rm", "owner/repo", "-y")
    hub.requests.clear()
    with pytest.raises(ModelFileError, match="seamline pull"):
        budgets.plan("owner/repo:F32", Options())
    assert hub.requests == []


def test_list_shows_folders_and_ollama_and_survives_damage(tmp_path, command):
    manifest = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1"}]}
    files = {
        "ollama/manifests/registry.ollama.ai/library/qwen/4b": json.dumps(manifest),
        "ollama/manifests/registry.ollama.ai/library/qwen/bad": "{",
        "ollama/blobs/sha256-1": "GGUF and more",
        "dir/good.gguf": "GGUF",
        "dir/page.gguf": "<html>",
        "dir/half-00002-of-00002.gguf": "GGUF",
        "cache/models--owner--broken/refs/main": "a",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "dir/gone.gguf").symlink_to("nowhere")
    found = listed(command, "--models-dir", tmp_path / "dir")
    assert {name: each["size"] for name, each in found.items() if not each["problem"]} == {
        "good": 4,
        "ollama:qwen:4b": 13,
    }
    assert {name for name in found if found[name]["problem"]} == {"page", "half", "gone", "ollama:qwen:bad"}
    assert "`ollama rm qwen:4b`" in command("rm", "ollama:qwen:4b", "-y", status=1)
    assert "is a path here" in command("rm", tmp_path / "dir/good.gguf", "-y", status=1)
    assert "Cannot list the folder" in command("list", "--models-dir", tmp_path / "absent", status=1)
    assert all((tmp_path / name).exists() for name in files)
