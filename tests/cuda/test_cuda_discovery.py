"""A machine's files and torch's answers are pretended; the code that reads them is the real one."""

import re
import subprocess
import sys

import pytest
import torch
from tiny_gguf import write_tiny

import seamline
from seamline.backends.cuda import discovery, self_test
from seamline.backends.cuda.hardware import Hardware
from seamline.backends.devices import open_devices
from seamline.cli.main import execute

GiB = 1 << 30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("discovery") / "model.gguf")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """With two cards that work, and 8 GiB free on each."""
    files = {"dev/nvidiactl": "", "bin/gcc": "", "include/Python.h": ""}
    files |= {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/gcc").chmod(0o755)
    for variable in ("CC", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(discovery, "ROOT", tmp_path)
    monkeypatch.setattr(discovery, "_python_headers", lambda: tmp_path / "include")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Card {index}")
    monkeypatch.setattr(Hardware, "check", lambda hardware: None)
    monkeypatch.setattr(Hardware, "free_bytes", lambda hardware: 8 * GiB)
    monkeypatch.setattr(self_test, "plain_families", lambda *_: {})
    return tmp_path


def cards(text):
    return [(d.name, d.capability, d.settings.budget) for d in open_devices(text) if not d.is_host]


def test_auto_takes_every_card_with_its_free_memory(machine):
    assert cards("auto") == [("cuda:0", 86, 8 * GiB), ("cuda:1", 86, 8 * GiB)]
    assert cards("cuda:1@2GiB,cuda:0@99GiB") == [("cuda:1", 86, 2 * GiB), ("cuda:0", 86, 8 * GiB)]
    assert cards("cpu") == []


def test_the_devices_command_lists_each_card(machine, capsys, monkeypatch):
    assert execute(["devices"]) == 0
    assert re.findall(r"(cuda:\d) +Card \d, sm_86, 8.0 GiB free", capsys.readouterr().out) == ["cuda:0", "cuda:1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert execute(["devices"]) == 0 and "CUDA_VISIBLE_DEVICES hides" in capsys.readouterr().out


def test_the_plan_warns_of_kernels_that_failed_their_test(machine, model, monkeypatch):
    monkeypatch.setattr(self_test, "plain_families", lambda *_: {"attention": "it is off"})
    plan = seamline.plan(model, devices="cuda:0")
    assert any("cuda:0 failed the test of its attention kernels (it is off)" in each for each in plan.warnings)
    assert plan.trial.devices["cuda:0"].traits.plain == {"attention"}


def failing_check(hardware):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with ...")


FAULTS = {
    "driver is not loaded. Install NVIDIA's driver": lambda root, patch: (root / "dev/nvidiactl").unlink(),
    r"torch is not installed.*cuda extra.*pip install": lambda _, p: p.setitem(sys.modules, "torch", None),
    "triton is not installed": lambda _, patch: patch.setitem(sys.modules, "triton", None),
    "Triton is 3.2.0": lambda _, patch: patch.setattr("triton.__version__", "3.2.0"),
    "built without CUDA": lambda _, patch: patch.setattr(torch.version, "cuda", None),
    "the driver has CUDA 13.0": lambda _, patch: patch.setattr(torch.cuda, "is_available", lambda: False),
    "C compiler.*Install gcc": lambda root, _: (root / "bin/gcc").unlink(),
    "python3-dev": lambda root, _: (root / "include/Python.h").unlink(),
    "sm_61 and is not used": lambda _, patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1)),
    "no kernel image.*torch's build": lambda _, patch: patch.setattr(Hardware, "check", failing_check),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_card_that_cannot_be_used_is_reported_with_the_remedy(message, machine, model, monkeypatch, capsys):
    FAULTS[message](machine, monkeypatch)
    assert execute(["devices"]) == 0 and re.search(f"not usable .*{message}", capsys.readouterr().out)
    with pytest.warns(seamline.SeamlineWarning, match=message), seamline.load(model) as llm:
        assert list(llm.memory()) == ["cpu"]
    with pytest.raises(seamline.DeviceError, match=message):
        seamline.plan(model, devices="cuda:0")
    with pytest.raises(seamline.UnsupportedError, match=message):
        seamline.plan(model, strict=True)


def test_hidden_cards_are_not_missed(machine, model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert not seamline.plan(model).warnings


@pytest.mark.parametrize(("device", "message"), [("cuda:2", "torch sees 2 cards"), ("cuda:0/sm75", "is sm_86, not")])
def test_a_card_that_is_not_as_named_is_refused(device, message, machine):
    with pytest.raises(seamline.DeviceError, match=message):
        open_devices(device)


def test_turning_graphs_off_without_a_card_has_no_effect_and_says_so(model):
    assert seamline.plan(model, devices="cpu", cuda_graphs=False).warnings == [
        "cuda_graphs has no effect: there is no card"
    ]


def test_planning_for_a_card_and_finding_none_import_neither_torch_nor_triton(model, tmp_path):
    code = f"""
import pathlib, sys, seamline
from seamline.backends.cuda import discovery
discovery.ROOT = pathlib.Path({str(tmp_path)!r})
assert seamline.plan({str(model)!r}, devices="cuda@1GiB").layer_devices[0] == "cuda:0"
assert not seamline.plan({str(model)!r}).warnings
assert not sys.modules.keys() & {{"torch", "triton"}}
"""
    subprocess.run([sys.executable, "-c", code], check=True)
