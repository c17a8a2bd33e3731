import shutil
import signal
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import HfApi, constants, hf_hub_download
from model_file_samples import CONFIG, assert_holds, finish, write_checkpoint, write_gguf
from safetensors import safe_open
from tiny_embedders import embedder
from tiny_gguf import LLAMA, write_tiny

import seamline
from seamline.engine.loading import load_for_text
from seamline.errors import ModelFileError
from seamline.formats import open_model
from seamline.formats.hub_names import HubName, parse_hub_name

REPO = "owner/repo"


@pytest.mark.parametrize("sharded", [False, True])
def test_a_checkpoint_downloads_what_it_needs_once(hub, repo, capfd, sharded):
    needed = sorted(path.name for path in write_checkpoint(repo, sharded=sharded).iterdir())
    for name in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "model.gguf"):
        (repo / name).write_text("not needed")
    assert_holds(open_model(REPO))
    assert sorted(hub.whole_downloads) == needed
    printed = capfd.readouterr()
    assert (printed.out, "Downloading model" in printed.err) == ("", True)

    hub.requests.clear()
    model = open_model(REPO)
    assert_holds(model)
    assert (model.metadata, model.read_text("chat_template.jinja")) == (CONFIG, None)
    assert hub.requests == []
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize(
    ("tag", "label", "files"),
    [
        (":Q4_K", "Q4_K", 1),
        (":q4_k_m", "Q4_K_M", 1),
        (":F16", "f16", 1),
        (":Q8_0", "Q8_0", 2),
        (":Tiny-1.5B.IQ4_XS.gguf", "IQ4_XS", 1),
        ("", "Q4_K_M", 1),
    ],
)
def test_a_tag_chooses_one_gguf(hub, quants, tag, label, files):
    assert_holds(open_model(REPO + tag), quants[label])
    assert len(hub.whole_downloads) == files
    hub.requests.clear()
    assert_holds(open_model(REPO + tag), quants[label])
    assert hub.requests == []


def test_a_cached_quant_does_not_become_the_default(quants):
    open_model(f"{REPO}:f16")
    assert_holds(open_model(REPO), quants["Q4_K_M"])


def test_an_unknown_tag_lists_the_known_ones(quants):
    with pytest.raises(ModelFileError, match=r"no Q5_K_M file.*IQ4_XS, Q4_K, Q4_K_M, Q8_0, bf16, f16\."):
        open_model(f"{REPO}:Q5_K_M")


def test_an_ambiguous_tag_lists_the_files(repo, quants):
    write_gguf(repo / "Other-Q4_K.gguf")
    with pytest.raises(ModelFileError, match=r"several Q4_K files.*Other-Q4_K\.gguf, Tiny"):
        open_model(f"{REPO}:Q4_K")


@pytest.mark.parametrize("name", [f"hf.co/{REPO}:Q4_K_M", f"{REPO}:latest"])
def test_other_engines_names_open_the_model(quants, name):
    assert_holds(open_model(name), quants["Q4_K_M"])


def test_a_choice_is_named_in_the_plan(repo):
    for name in ("Tiny-Q5_K_M.gguf", "Tiny-Q2_K.gguf"):
        write_tiny(repo / name)
    assert any("is Tiny-Q5_K_M.gguf" in note for note in seamline.plan(REPO, devices="cpu").choices)
    assert not any(".gguf" in note for note in seamline.plan(f"{REPO}:Q2_K", devices="cpu").choices)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"architecture": "mamba"}, {}, "'mamba'"),
        ({"extra_keys": {"logit_scale": 2.0}}, {}, "logit_scale"),
        ({}, {"chat_template_file": "absent.jinja"}, "absent.jinja"),
        ({}, {"devices": "sim@64KiB", "gpu_layers": 99}, "fit"),
    ],
)
def test_what_the_header_rules_out_is_not_downloaded(hub, repo, changes, options, message):
    write_tiny(repo / "Tiny-F32.gguf", replace(LLAMA, **changes))
    with pytest.raises(seamline.SeamlineError, match=message):
        seamline.load(REPO, **{"devices": "reference", **options})
    assert hub.whole_downloads == []


def test_a_checkpoint_of_an_unknown_architecture_is_not_downloaded(hub, repo):
    write_checkpoint(repo, sharded=True)
    (repo / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(seamline.UnsupportedError, match="'mamba'"):
        seamline.load(REPO)
    assert all(name.endswith(".json") for name in hub.whole_downloads)


def test_an_unknown_tokenizer_stops_the_download_only_where_text_is_needed(hub, repo):
    path = write_tiny(repo / "Tiny-F32.gguf")
    field = gguf.GGUFReader(path, "r+").fields["tokenizer.ggml.model"]
    field.parts[field.data[0]][0] = ord("?")
    with pytest.raises(seamline.UnsupportedError, match="tokenizer of kind"):
        load_for_text(REPO, devices="reference")
    assert hub.whole_downloads == []
    with seamline.load(REPO, devices="reference") as llm:
        assert llm.logits([1, 2]).shape == (2, LLAMA.vocab)


def test_the_hubs_own_client_finds_our_download_offline(quants):
    open_model(f"{REPO}:f16")
    assert Path(hf_hub_download(REPO, "Tiny-1.5B.f16.gguf", local_files_only=True)).is_file()


def test_a_signal_handlers_exception_is_no_fault_of_the_hub(hub, monkeypatch):
    def give_up(*_):
        raise TimeoutError

    monkeypatch.setattr(HfApi, "model_info", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    earlier = signal.signal(signal.SIGTERM, give_up)
    try:
        with pytest.raises(TimeoutError):
            open_model(REPO)
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_shard_missing_from_the_hub_is_named_before_any_download(hub, repo, quants):
    (repo / "Q8_0" / "Tiny-Q8_0-00002-of-00002.gguf").unlink()
    with pytest.raises(ModelFileError, match=r"00002-of-00002\.gguf is missing"):
        open_model(f"{REPO}:Q8_0")
    assert hub.whole_downloads == []


@pytest.mark.parametrize("tag", ["IQ4_XS", "Q2_K"])
def test_a_new_commit_is_followed_when_the_old_one_will_not_do(hub, repo, quants, tag):
    open_model(f"{REPO}:f16")
    write_gguf(repo / "Tiny-Q2_K.gguf", quants["IQ4_XS"])
    hub.commit = "b" * 40
    assert_holds(open_model(f"{REPO}:{tag}"), quants["IQ4_XS"])


def test_another_programs_download_is_used_without_a_request(hub, repo):
    for path in write_checkpoint(repo).iterdir():
        hf_hub_download(REPO, path.name)
    hub.requests.clear()
    assert_holds(open_model(REPO))
    assert hub.requests == []


@pytest.mark.parametrize("absent", ["tokenizer.json", "model-00002-of-00003.safetensors"])
def test_another_programs_partial_download_is_completed(hub, repo, absent):
    for path in write_checkpoint(repo, sharded=True).iterdir():
        if path.name != absent:
            hf_hub_download(REPO, path.name)
    hub.whole_downloads.clear()
    assert len(open_model(REPO, download=False).tensors) == 3
    assert_holds(open_model(REPO))
    assert hub.whole_downloads == [absent]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_without_download_a_gguf_gives_its_header_only(hub, repo, honours_ranges):
    tokens = [f"token {index}" for index in range(20_000)]
    writer = gguf.GGUFWriter(repo / "big-F32.gguf", "llama")
    writer.add_token_list(tokens)
    writer.add_tensor("big", np.zeros((2048, 1024), np.float32))
    finish(writer)
    hub.honours_ranges = honours_ranges
    model = open_model(f"{REPO}:F32", download=False)
    assert model.metadata["tokenizer.ggml.tokens"] == tokens
    assert model.tensors["big"].type.shape == (2048, 1024)
    assert hub.range_bytes < 1 << 20
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.gguf"))
    with pytest.raises(ModelFileError, match="Only the header"):
        model.tensors["big"].data()


def test_without_download_a_checkpoint_gives_headers_and_text(hub, repo):
    write_checkpoint(repo, sharded=True)
    model = open_model(REPO, download=False)
    assert (model.metadata, hub.range_bytes) == (CONFIG, 0)
    assert [tensor.type.shape for tensor in model.tensors.values()] == [(2, 32), (3, 32), (4, 32)]
    assert all(name.endswith(".json") for name in hub.whole_downloads)
    assert_holds(open_model(REPO))


def test_a_cached_tokenizer_works_offline_and_its_weights_say_why_not(repo, monkeypatch):
    write_checkpoint(repo)
    for name in ("config.json", "tokenizer.json"):
        hf_hub_download(REPO, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(REPO, download=False).read_text("tokenizer.json") == '{"version": "1.0"}'
    with pytest.raises(ModelFileError, match="offline mode is on"):
        open_model(REPO)


def test_a_download_without_the_files_of_processors_works_offline(repo, monkeypatch):
    write_checkpoint(repo)
    for name in (later := ("added_tokens.json", "preprocessor_config.json", "processor_config.json")):
        (repo / name).write_text("{}")
    open_model(REPO).close()
    for path in (path for name in later for path in Path(constants.HF_HUB_CACHE).rglob(name)):
        path.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_holds(open_model(REPO))


def test_a_files_neighbours_are_those_of_its_revision():
    name = parse_hub_name("hf.co/owner/repo/blob/v1/tiny.gguf")
    assert parse_hub_name(name.of_file("sub/mmproj 1.gguf")) == HubName("owner/repo", "sub/mmproj 1.gguf", "v1")


def test_listed_names_cannot_leave_the_cache(hub, repo):
    write_gguf(repo / "Tiny-Q4_0.gguf")
    hub.extra_names = ["../../escape-Q8_0.gguf"]
    with pytest.raises(ModelFileError, match=r"no Q8_0 file.*one of: Q4_0\."):
        open_model(f"{REPO}:Q8_0")


def test_a_missing_repository_says_so(hub):
    with pytest.raises(ModelFileError, match="owner/absent is neither a path here nor a repository"):
        open_model("owner/absent")


@pytest.mark.parametrize("download", [True, False])
def test_a_gated_repository_says_so(hub, quants, download):
    hub.gated = True
    with pytest.raises(ModelFileError, match=r"is gated.*HF_TOKEN"):
        open_model(f"{REPO}:Q4_K_M", download=download)


def test_an_unreachable_hub_says_so(hub):
    hub.hangs_up = True
    with pytest.raises(ModelFileError, match="hub cannot be reached"):
        open_model(REPO)


def test_a_cache_that_cannot_be_written_says_so(quants):
    Path(constants.HF_HUB_CACHE).write_text("a file in place of the folder")
    with pytest.raises(ModelFileError, match="cannot be saved in the hub's cache"):
        open_model(f"{REPO}:Q4_K_M")


def test_the_real_smollm2_has_the_bf16_weights_that_safetensors_reads():
    import torch

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = open_model(name)
    assert model.metadata["hidden_size"] == 576
    assert "<|im_start|>" in model.read_text("tokenizer_config.json")
    with safe_open(hf_hub_download(name, "model.safetensors", local_files_only=True), "pt") as expected:
        assert model.tensors.keys() == set(expected.keys())
        for key, tensor in model.tensors.items():
            values = expected.get_tensor(key)
            assert (tensor.type.dtype.name, tensor.type.shape) == ("bf16", values.shape)
            assert np.array_equal(tensor.data(), values.view(torch.uint8).numpy())


def test_an_embedder_that_transformers_downloaded_gets_its_modules(hub, repo):
    shutil.copytree(embedder("xlm-roberta"), repo, dirs_exist_ok=True)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        hf_hub_download(REPO, name)
    for asks_the_hub in (True, False):
        hub.requests.clear()
        with seamline.load(REPO, devices="reference") as llm:
            assert llm.embed([[9]]).shape == (1, 32)
        assert bool(hub.requests) == asks_the_hub
