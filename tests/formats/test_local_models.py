"""`pull`, `list` and `rm`, over the cache that the hub's own client writes."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from model_file_samples import assert_holds, write_checkpoint
from tiny_adapters import adapter
from tiny_embedders import embedder
from tiny_gguf import write_tiny
from tiny_models import checkpoint

from seamline.cli.main import execute
from seamline.engine.local_models.budgets import Budgets
from seamline.engine.local_models.hub_changes import plan_removal
from seamline.errors import ModelFileError
from seamline.formats import open_model
from seamline.formats.hub_cache import cache_only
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


def cached():
    """Each file, after the first letter of its commit."""
    root = Path(constants.HF_HUB_CACHE, "models--owner--repo", "snapshots")
    files = [path.relative_to(root).parts for path in root.rglob("*") if path.is_file()]
    return {"/".join([commit[0], *rest]) for commit, *rest in files}


def commit_of(model):
    return {Path(each.name).parent.name[0] for each in model.mapped_files()}


def link(commit, file):
    return f"https://huggingface.co/owner/repo/blob/{commit * 40}/{file}"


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


def test_a_second_quant_of_a_newer_commit_leaves_the_first_loadable(hub, repo, command, monkeypatch):
    for commit, quant in [("a", "Q4_K_M"), ("c", "Q4_K_M"), ("b", "Q8_0")]:
        hub.commit = commit * 40
        write_tiny(repo / f"m-{quant}.gguf", edit=lambda _, data: data.fill(ord(hub.commit[0]) / 1000))
        command("pull", f"owner/repo:{quant}")
    hub.requests.clear()
    assert Budgets.of(Options()).plan("owner/repo:Q4_K_M", Options()).plan.fits
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {name: commit_of(open_model(name)) for name in listed(command)} == {
        "owner/repo:Q4_K_M": {"c"},
        "owner/repo:Q8_0": {"b"},
    }
    with pytest.raises(ModelFileError, match="offline mode"):
        open_model(link("b", "m-Q4_K_M.gguf"))
    assert hub.requests == []


@pytest.mark.parametrize("download", [True, False])
@pytest.mark.parametrize("newer", ["config.json", "tiny-F32.gguf", "plan"])
def test_a_checkpoint_loads_from_the_commit_that_has_its_weights(hub, repo, command, newer, download):
    write_checkpoint(repo, sharded=True)
    write_tiny(repo / "tiny-F32.gguf")
    command("pull", "owner/repo")
    hub.commit = "b" * 40
    hf_hub_download("owner/repo", newer.replace("plan", "config.json"))
    if newer == "plan":
        open_model("owner/repo", download=False)
    assert listed(command)["owner/repo"]["problem"] is None
    with cache_only():
        assert_holds(open_model("owner/repo", download=download))
    assert commit_of(open_model("owner/repo")) == {"b"}


def test_a_name_stays_loadable_when_a_newer_commit_loses_it_or_has_two(hub, repo, command):
    for name in ("base-Q4_K_M.gguf", "base-Q8_0.gguf"):
        write_tiny(repo / name)
        command("pull", f"owner/repo:{name}")
    (repo / "base-Q8_0.gguf").rename(repo / "instruct-Q4_K_M.gguf")
    hub.commit = "b" * 40
    command("pull", "owner/repo:instruct-Q4_K_M.gguf")
    assert commit_of(open_model("owner/repo:Q8_0")) == {"a"}
    assert "has no Q8_0" in command("pull", "owner/repo:Q8_0", status=1)
    with cache_only():
        assert commit_of(open_model("owner/repo:Q4_K_M")) == {"a"}


def test_a_projector_goes_with_the_last_model_that_could_use_it(quants, command):
    for name in ("owner/repo:Q4_K_M", "owner/repo:f16"):
        command("pull", name)
    hf_hub_download("owner/repo", "mmproj-f16.gguf")
    assert [*listed(command)] == ["owner/repo:f16", "owner/repo:Q4_K_M"]
    command("rm", "owner/repo:f16", "-y")
    assert {file[2:] for file in cached()} == {"Tiny-1.5B.Q4_K_M.gguf", "mmproj-f16.gguf"}
    command("rm", "owner/repo", "-y")
    assert cached() == set()


def test_an_embedder_is_one_model_with_its_layers(repo, command):
    shutil.copytree(embedder("xlm-roberta"), repo, dirs_exist_ok=True)
    command("pull", "owner/repo")
    assert "2_Dense/model.safetensors" in {file[2:] for file in cached()}
    assert [*listed(command, "--models-dir", repo.parent)] == ["repo", "owner/repo"]
    command("rm", "owner/repo", "-y")
    assert cached() == set()


def test_pull_brings_an_adapters_base_and_rm_leaves_it(repo, command):
    shutil.copytree(base := checkpoint("llama"), repo.with_name("base"))
    shutil.copytree(adapter(base), repo, dirs_exist_ok=True)
    config = json.loads((repo / "adapter_config.json").read_text()) | {"base_model_name_or_path": "owner/base"}
    (repo / "adapter_config.json").write_text(json.dumps(config))
    command("pull", "owner/repo")
    kinds = {name: each["kind"] for name, each in listed(command).items()}
    assert kinds == {"owner/base": "model", "owner/repo": "adapter"}
    assert Budgets.of(Options()).plan("owner/repo", Options()).model.adapters
    command("rm", "owner/repo", "-y")
    assert [*listed(command)] == ["owner/base"] and cached() == set()


@pytest.mark.parametrize("offline", [True, False])
def test_pull_warns_if_it_could_not_look_for_a_newer_version(hub, quants, command, capsys, monkeypatch, offline):
    assert execute(["pull", "owner/repo:f16"]) == 0 and "newer" not in capsys.readouterr().err
    hub.hangs_up = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert execute(["pull", "owner/repo:f16"]) == 0 and "no newer version" in capsys.readouterr().err
    assert "no newer version" not in command("pull", "owner/repo:Q8_0", status=1)


def test_rm_of_a_checkpoint_leaves_the_repositorys_other_files(repo, command):
    write_checkpoint(repo, sharded=True)
    command("pull", "owner/repo")
    others = ["onnx/model.onnx", "onnx/config.json", "original/consolidated.pth", "lora/adapter_model.safetensors"]
    for name in others:
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_text(name)
        hf_hub_download("owner/repo", name)
    command("rm", "owner/repo", "-y")
    assert cached() == {f"a/{name}" for name in others}


def test_files_of_one_quant_type_in_two_commits_are_two_models(hub, repo, command):
    files = {"a": "base-Q4_K_M.gguf", "b": "instruct-Q4_K_M.gguf"}
    for commit, name in files.items():
        hub.commit = commit * 40
        write_tiny(repo / name)
        hf_hub_download("owner/repo", name)
    assert [*listed(command)] == [f"owner/repo:{name}" for name in files.values()]
    assert "several models" in command("rm", "owner/repo:Q4_K_M", "-y", status=1)
    command("rm", f"owner/repo:{files['a']}", "-y")
    assert cached() == {f"b/{files['b']}"}


def test_rm_of_a_link_takes_only_its_revision(hub, repo, command):
    write_tiny(repo / "m-F32.gguf")
    for commit in "ab":
        hub.commit = commit * 40
        command("pull", "owner/repo")
    assert "no revision" in command("rm", link("c", "m-F32.gguf"), "-y", status=1)
    command("rm", link("a", "m-F32.gguf"), "-y")
    assert cached() == {"b/m-F32.gguf"}


def test_rm_leaves_a_download_that_began_while_it_asked(repo, command):
    write_tiny(repo / "m-F32.gguf")
    command("pull", "owner/repo")
    removal = plan_removal("owner/repo")
    partial = Path(constants.HF_HUB_CACHE, "models--owner--repo", "blobs", "c" * 64 + ".incomplete")
    partial.write_text("begun")
    removal.carry_out()
    assert ([*partial.parent.iterdir()], listed(command), scan_cache_dir(constants.HF_HUB_CACHE).warnings) == (
        [partial],
        {},
        [],
    )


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
