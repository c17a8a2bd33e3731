import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline import OptionError, SeamlineError
from seamline.backends import host_probe
from seamline.backends.devices import open_devices, parse_devices

GiB = 1 << 30


def described(text):
    return [(device.name, device.settings.budget, set(device.settings.refused_ops)) for device in open_devices(text)]


def test_accelerators_keep_their_order_and_the_host_comes_after():
    assert described("cpu@12GiB, sim/no-attention/no-rms-norm, CUDA@1.5GB/sm75, sim:0@64MiB") == [
        ("sim:1", None, {"attention", "rms_norm"}),
        ("cuda:0", 1_500_000_000, set()),
        ("sim:0", 64 << 20, set()),
        ("cpu", 12 * GiB, set()),
        ("reference", None, set()),
    ]
    assert [device.name for device in open_devices("sim,reference")] == ["sim:0", "reference"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu", "no kind of device 'gpu'"),
        ("", "Cannot read the device ''"),
        ("sim,,cpu", "Cannot read the device ''"),
        ("cuda@24", "a number and a unit"),
        ("cuda@lots", "a number and a unit"),
        ("cuda@", "a number and a unit"),
        ("sim/no-atention", "which is no op. The ops are: abs, activation, add, attention"),
        ("sim/sm75", "Cannot read /sm75"),
        ("cpu:1", "The host has no index"),
        ("cpu,reference", "more than one host"),
        ("sim:1,sim:1", "names sim:1 twice"),
        ("auto,cpu", "auto on its own"),
    ],
)
def test_a_bad_device_string_says_what_is_wrong(text, message):
    with pytest.raises(OptionError, match=message):
        open_devices(text)


@given(
    st.lists(
        st.sampled_from(["cpu", "sim", "cuda", ",", ":", "@", "/", "no-", "add", "sm", "7", "0.", "GiB", "²", " "])
    )
)
def test_any_device_string_parses_or_is_refused(words):
    try:
        specs = parse_devices("".join(words))
    except SeamlineError:
        return
    assert len(specs) == words.count(",") + 1


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(host_probe, "CGROUPS", tmp_path)
        monkeypatch.setattr(host_probe, "OWN_CGROUPS", tmp_path / "own")

    return lay_out


def test_a_parent_cgroups_limits_count(cgroups):
    parent = {"a/memory.max": "5000000", "a/memory.stat": "anon 1000000\nfile 3000000", "a/cpu.max": "50000 100000"}
    cgroups("0::/a/b\n", {**parent, "a/b/memory.max": "max", "a/b/cpu.max": "max 100000"})
    assert (host_probe.free_memory(), host_probe.usable_cores()) == (4_000_000, 1)


def test_version_one_cgroups(cgroups):
    memory = {"memory/x/memory.limit_in_bytes": "7000000", "memory/x/memory.stat": "total_rss 2000000"}
    quota = {"cpu,cpuacct/x/cpu.cfs_quota_us": "100000", "cpu,cpuacct/x/cpu.cfs_period_us": "100000"}
    cgroups("4:memory:/x\n3:cpu,cpuacct:/x\n", memory | quota)
    assert (host_probe.free_memory(), host_probe.usable_cores()) == (5_000_000, 1)


def test_threads_of_one_core_count_once(cgroups, tmp_path, monkeypatch):
    cgroups("", {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)})
    monkeypatch.setattr(host_probe, "PROCESSORS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 4, 5}, raising=False)
    assert host_probe.usable_cores() == 3


@pytest.mark.parametrize(
    ("files", "allowed", "wanted"),
    [
        ({"cpu_atom/cpus": "4-6,7"}, range(8), 4),
        ({"cpu_atom/cpus": "4-7"}, (5, 6), 2),
        ({f"system/cpu/cpu{n}/cpu_capacity": "414" if n < 5 else "1024" for n in range(8)}, range(8), 3),
        ({f"system/cpu/cpu{n}/cpu_capacity": "718" if n < 5 else "1024" for n in range(8)}, range(8), 8),
    ],
)
def test_efficiency_cores_count_only_if_there_are_no_others(cgroups, tmp_path, monkeypatch, files, allowed, wanted):
    cgroups("", files | {f"system/cpu/cpu{n}/topology/thread_siblings_list": str(n) for n in range(8)})
    monkeypatch.setattr(host_probe, "PROCESSORS", tmp_path / "system" / "cpu")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert host_probe.usable_cores() == wanted
