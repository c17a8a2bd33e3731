"""Whatever changes the bits makes a miss."""

import json
import os
import shutil
from pathlib import Path

import pytest
from gguf import GGUFReader
from prompt_cache_support import ask, entries, in_a_new_load
from tiny_gguf import some_tokens
from tiny_models import checkpoint

import seamline
from seamline.backends.cpu.isa import ISA_VARIABLE
from seamline.engine.prompt_cache import key

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
PROMPT = some_tokens(40)
slow = pytest.mark.slow


def cached(model, tmp_path, **options):
    return in_a_new_load(model, PROMPT, 1, prompt_cache=tmp_path / "prefixes", **options)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"cache_type_v": "q8_0"},
        {"rope_freq_base": 10000.001},
        {"devices": "sim", "gpu_layers": 2},
        pytest.param({"rope_scaling": "linear", "rope_scale": 2}, marks=slow),
        pytest.param({"quantize": "q8_0"}, marks=slow),
        pytest.param({"precision": "high"}, marks=slow),
        pytest.param({"flash_attn": "off"}, marks=slow),
        pytest.param({"skip_passes": ["fuse"]}, marks=slow),
        pytest.param({"devices": "reference", "threads": None}, marks=slow),
    ],
    ids=str,
)
def test_an_option_that_changes_the_bits_has_entries_of_its_own(tiny, tmp_path, options):
    assert [cached(tiny, tmp_path, **each) for each in ({}, options, options, {})] == [0, 0, 39, 39]


def test_the_placement_counts(tiny, tmp_path):
    assert [cached(tiny, tmp_path, devices="sim", gpu_layers=count) for count in (2, 3, 2)] == [0, 0, 39]


@slow
def test_the_instruction_set_counts(tiny, tmp_path, monkeypatch):
    cached(tiny, tmp_path)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    assert cached(tiny, tmp_path) == 0


def test_seamlines_own_code_counts(tiny, tmp_path, monkeypatch):
    cached(tiny, tmp_path)
    monkeypatch.setattr(key, "version", lambda: "9.9+0")
    assert cached(tiny, tmp_path) == 0


@slow
def test_a_checkpoints_config_and_a_plugins_code_count(tmp_path):
    model = shutil.copytree(checkpoint("olmo2"), tmp_path / "model")
    plugin = Path(shutil.copy(Path(seamline.__file__).parent / "examples" / "olmo2.py", tmp_path))
    found = [cached(model, tmp_path, plugin=plugin) for _ in range(2)]
    plugin.write_text(plugin.read_text("utf-8") + "\n", "utf-8")
    found.append(cached(model, tmp_path, plugin=plugin))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": config["rms_norm_eps"] * 1.0000001}))
    assert [*found, cached(model, tmp_path, plugin=plugin)] == [0, 39, 0, 0]


def change_one_weight(path):
    (tensor,) = (each for each in GGUFReader(path).tensors if each.name == "blk.0.attn_k.weight")
    with path.open("r+b") as file:
        file.seek(tensor.data_offset + 402)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 64]))


def test_weights_are_hashed_once_and_known_by_their_contents(tiny, tmp_path, monkeypatch):
    hashed, hash_of = [], key._hash_of
    monkeypatch.setattr(key, "_hash_of", lambda file: hashed.append(file) or hash_of(file))
    monkeypatch.setattr(key, "_SAMPLES", 0)
    model = Path(shutil.copy(tiny, tmp_path))
    monkeypatch.setattr(key, "_SETTLED_NS", 10**12)
    assert (cached(model, tmp_path), len(hashed), entries(tmp_path / "prefixes", "file")) == (0, 1, [])
    monkeypatch.setattr(key, "_SETTLED_NS", 0)
    assert (cached(model, tmp_path), cached(model, tmp_path), len(hashed)) == (39, 39, 2)
    assert (cached(tiny, tmp_path), len(hashed)) == (39, 3)
    before = model.stat()
    change_one_weight(model)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (cached(model, tmp_path), len(hashed)) == (0, 4)


def test_a_file_that_changes_under_a_loaded_model_turns_the_cache_off(tiny, tmp_path):
    model = Path(shutil.copy(tiny, tmp_path))
    with seamline.load(model, devices="cpu", prompt_cache=tmp_path / "prefixes") as llm:
        change_one_weight(model)
        with pytest.warns(seamline.SeamlineWarning, match="file has changed"):
            ask(llm, PROMPT)
    assert not entries(tmp_path / "prefixes", "kv")
