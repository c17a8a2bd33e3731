"""State and snapshots in plans, from files of the real models' shapes."""

from dataclasses import replace

import pytest
from tiny_gguf import MiB

import seamline
from seamline.benchmarks.shapes import SHAPES, write_shape
from seamline.cli.main import execute


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp("shapes") / "a.gguf" for name in ("qwen3.5-35b-a3b", "qwen3.5-0.8b")}
    for name, path in paths.items():
        write_shape(name, "Q4_K_M", path)
    return paths


def test_a_35b_model_on_a_12_gib_card_has_experts_on_the_host_and_its_cache_in_parts(files, capsys):
    plan = seamline.plan(files["qwen3.5-35b-a3b"], devices="cuda@12GiB,cpu@32GiB", strict=True)
    card, host = plan.to_dict()["devices"]
    assert plan.fits and card["layers"] == 40 and host["weights"] > 8192 * MiB and not host["cache"]
    assert any("experts" in choice for choice in plan.choices)
    slot = 30 * 4 * (32 * 128 * 128 + 3 * 8192)  # a matrix for each head, and three tokens of q, k and v
    assert card["kv_cache"] == 10 * 2 * plan.context * 2 * 256 * 2
    assert (card["state"], card["snapshots"]) == (slot, plan.snapshots * slot) and plan.snapshots
    assert card["cache"] == card["kv_cache"] + card["state"] + card["snapshots"]
    assert execute(["plan", str(files["qwen3.5-35b-a3b"]), "--devices", "cuda@12GiB,cpu@32GiB"]) == 0
    assert f"KV cache  State  Snapshots ({plan.snapshots})" in capsys.readouterr().out


def test_fitting_shrinks_the_pool_and_says_so_unless_its_size_was_given(files):
    path, options = files["qwen3.5-0.8b"], {"devices": "cpu@800MiB", "context": 4096}
    plan = seamline.plan(path, **options)
    assert plan.fits and 0 < plan.snapshots < 16
    assert f"snapshots lowered from 16 to {plan.snapshots} to fit the memory" in plan.choices
    insisting = seamline.plan(path, **options, batch=512, snapshots=plan.snapshots + 1)
    assert not insisting.fits and f"--snapshots {plan.snapshots}" in insisting.remedies


def test_snapshots_cost_a_model_without_state_or_windows_nothing(tiny):
    plan = seamline.plan(tiny, devices="cpu", snapshots=8)
    assert [plan.to_dict()["devices"][0][part] for part in ("state", "snapshots")] == [0, 0]
    assert any("snapshots has no effect" in warning for warning in plan.warnings)


@pytest.mark.parametrize(("context", "asked", "windows"), [(4500, None, 0), (16384, None, 2), (4500, 4, 1)])
def test_a_long_window_gets_room_for_snapshots_in_a_long_context_or_when_asked(context, asked, windows, tmp_path):
    write_shape(replace(SHAPES["gemma-3-12b"], layers=6, vocab=512), "Q4_K_M", tmp_path / "a.gguf")
    plan = seamline.plan(tmp_path / "a.gguf", devices="cpu@8GiB", context=context, snapshots=asked)
    assert plan.to_dict()["devices"][0]["snapshots"] == windows * (1024 + 32) * 5 * 2 * 8 * 256 * 2


def test_on_a_card_a_long_window_gets_snapshots_only_when_asked(tmp_path):
    write_shape("gemma-3-12b", "Q4_K_M", path := tmp_path / "a.gguf")
    options = {"devices": "cuda@24GiB,cpu@32GiB", "context": 32768}
    plan = seamline.plan(path, **options)
    assert not plan.snapshots and any("--snapshots 16" in choice for choice in plan.choices)
    assert seamline.plan(path, **options, snapshots=16).to_dict()["devices"][0]["snapshots"]
    assert seamline.plan(path, **options, kv_offload=False).snapshots == 16
