import json
import os
import re
import runpy
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from tiny_gguf import LLAMA, write_tiny

import seamline
from seamline.benchmarks.shapes import write_shape

ONE_CARD = ("--devices", "sim@64MiB,cpu@1GiB")
TOO_SMALL = ("--devices", "sim@1MiB,cpu@1GiB", "-ngl", -1, "-c", 4096)


def test_the_table_is_all_that_is_printed(cli, tiny):
    status, out, err = cli("plan", tiny, *ONE_CARD)
    assert (status, err) == (0, "")
    assert out.startswith("tiny.gguf fits: llama, 3 layers, context 512, batch 512\n") and out.isascii()
    assert "batch 512, parallel 4\n" in cli("plan", tiny, "--serve").out


def test_json_is_the_python_plan(cli, tiny):
    wanted = seamline.plan(tiny, devices="sim@64MiB,cpu@1GiB", context=256, gpu_layers=2).to_dict()
    assert cli("plan", tiny, *ONE_CARD, "-c", 256, "-ngl", 2, "--json").json == wanted


def test_a_refusal_has_status_1_and_remedies_that_work_as_printed(cli, tiny):
    status, out, _ = cli("plan", tiny, *TOO_SMALL)
    assert status == 1 and out.startswith("tiny.gguf DOES NOT FIT")
    remedies = out.partition("Each of these was planned, and fits:\n")[2].splitlines()
    assert remedies and all(cli("plan", tiny, *TOO_SMALL, *remedy.split()).status == 0 for remedy in remedies)

    refused = cli("plan", tiny, *TOO_SMALL, "--json")
    assert (refused.status, refused.json["fits"]) == (1, False)
    assert refused.err.startswith("The model does not fit.")


def test_why_gives_a_line_per_placement(cli, tiny):
    flags = ("plan", tiny, "--devices", "sim/no-rope", "-ngl", 1, "--why", r"blk\.2\.rope$|blk\.0\.ffn_down")
    status, out, err = cli(*flags)
    rows = [re.split("  +", line) for line in out.splitlines()]
    assert status == 0 and "warning: sim:0 declined rope" in err
    assert rows[0] == ["Node", "Op", "Phase", "Device", "Reason"]
    assert ["blk.2.rope", "rope", "all", "cpu", "fell back: sim:0 declined rope: /no-rope was asked for"] in rows
    assert [row[2:4] for row in rows if row[1] == "linear"] == [
        ["prefill", "sim:0"],
        ["decode, short", "cpu"],
    ]
    assert {row["node"] for row in cli(*flags, "--json").json["why"]} == {row[0] for row in rows[1:]}


def test_the_page_is_written_beside_the_table_even_for_a_refusal(cli, tiny, tmp_path):
    page = tmp_path / "plan.html"
    page.write_text("an earlier page")
    status, out, err = cli("plan", tiny, *TOO_SMALL, "--html", page)
    assert (status, out, err) == (1, cli("plan", tiny, *TOO_SMALL).out, f"Wrote {page}\n")
    text = page.read_text("utf-8")
    assert "does not fit" in text and text.endswith("</html>") and str(tiny.parent) not in text
    assert list(tmp_path.iterdir()) == [page]


def test_a_failed_write_keeps_the_earlier_page(cli, tiny, tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    page = tmp_path / "plan.html"
    page.write_text("an earlier page")
    monkeypatch.setattr(os, "fsync", disk_full)
    status, _, err = cli("plan", tiny, "--html", page)
    assert status == 1 and "No space left" in err
    assert (list(tmp_path.iterdir()), page.read_text()) == ([page], "an earlier page")


def test_the_page_never_replaces_a_model(cli, tmp_path):
    model = write_tiny(tmp_path / "model.gguf")
    before = model.read_bytes()
    status, _, err = cli("plan", model, "--html", model)
    assert status == 1 and "is not a web page" in err
    assert (list(tmp_path.iterdir()), model.read_bytes()) == ([model], before)


def test_names_cannot_steer_the_terminal(cli, tiny, tmp_path):
    model = tmp_path / "\x1b[2J.gguf"
    model.write_bytes(tiny.read_bytes().replace(b"\r\0\0\0\0\0\0\0output.weight", b"\r\0\0\0\0\0\0\0v.\x1b[31mweight"))
    table, graph = cli("plan", model), cli("graph", model)
    assert table.out.startswith(r"\x1b[2J.gguf fits") and r"v.\x1b[31mweight" in table.out
    assert r"v.\x1b[31mweight" in graph.err
    assert "\x1b" not in table.out + graph.err


def test_a_hub_model_is_planned_from_its_headers_with_few_imports(cli, program, tmp_path):
    served = tmp_path / "hub/owner/repo/Model-Q8_0.gguf"
    served.parent.mkdir(parents=True)
    write_shape(replace(LLAMA, width=1024, ffn=4096), "Q8_0", served)
    mock_hub = runpy.run_path(str(Path(__file__).parents[1] / "formats/mock_hub.py"))["MockHub"]
    with mock_hub(tmp_path / "hub") as hub:
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "PYTHONPROFILEIMPORTTIME": "1"}
        command = [*program, "plan", "-hf", "owner/repo:Q8_0", *ONE_CARD, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        hub.shutdown()
    assert done.returncode == 0, done.stderr[-2000:]
    assert json.loads(done.stdout) == cli("plan", served, *ONE_CARD, "--json").json
    assert hub.whole_downloads == [] and 0 < hub.range_bytes < served.stat().st_size / 8
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert "numpy" in imported and not imported & {"torch", "jinja2"}


@pytest.mark.parametrize(("flags", "layers"), [(["-sm", "none", "--main-gpu", 1], [0, 3]), (["-ts", "1,1"], [2, 1])])
def test_card_flags_move_the_layers(cli, tiny, flags, layers):
    devices = cli("plan", tiny, "--devices", "sim,sim", *flags, "--json").json["devices"]
    assert [device["layers"] for device in devices] == [*layers, 0]
