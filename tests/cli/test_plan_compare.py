import json
import os
import runpy
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGUFReader, GGUFWriter
from tiny_gguf import LLAMA

from seamline.benchmarks.shapes import write_shape

SHAPE = replace(LLAMA, width=1024, ffn=4096, context=65536)
DEVICES = ("--devices", "cuda@600MiB/300GBps,cpu@256MiB/50GBps")


def write_shards(source, target):
    reader, writer = GGUFReader(source), GGUFWriter(target, "llama", split_max_tensors=20)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "owner/repo"
    folder.mkdir(parents=True)
    for quant in ("F16", "Q8_0"):
        write_shape(SHAPE, quant, folder / f"Model-{quant}.gguf")
    write_shape(SHAPE, "Q4_0", whole := folder.parent / "whole")
    write_shards(whole, folder / "Model-Q4_0.gguf")
    (folder / "Model-Q2_K.gguf").write_bytes(b"<html>")
    (folder / "mmproj-F16.gguf").write_bytes(b"")
    return folder


def test_a_repository_is_compared_from_its_headers(cli, program, repo, tmp_path):
    mock_hub = runpy.run_path(str(Path(__file__).parents[1] / "formats/mock_hub.py"))["MockHub"]
    with mock_hub(repo.parents[1]) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        command = [*program, "plan", "owner/repo", "--compare", *DEVICES, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        hub.shutdown()
    assert done.returncode == 0, done.stderr[-2000:]
    *rows, broken = json.loads(done.stdout)["models"]
    assert [row["quant"] for row in rows] == ["Q4_0", "Q8_0", "F16"]
    assert broken["quant"] == "Q2_K" and broken["error"] and not broken["fits"]
    assert hub.whole_downloads == [] and hub.range_bytes < 4 << 20
    assert len(list(repo.glob("*Q4_0*"))) == 2
    for row in rows:
        alone = cli("plan", repo / row["file"], *DEVICES, "--json").json
        assert row["size"] == sum(path.stat().st_size for path in repo.glob(f"Model-{row['quant']}*"))
        assert (row["fits"], row["longest_context"], row["estimate"]) == (True, alone["context"], alone["estimate"])
        assert row["card_layers"] == alone["devices"][0]["layers"]


def test_the_longest_context_is_found_beside_a_given_one(cli, repo):
    row = cli("plan", repo, "--compare", *DEVICES, "-c", 512, "--json").json["models"][1]
    flags = ("plan", repo / row["file"], *DEVICES, "-ngl", -1, "--batch", 512, "-c")
    assert row["context"] == 512
    assert [cli(*flags, row["longest_context"] + more).status for more in (0, 256)] == [0, 1]


def test_the_table_says_what_does_not_fit_and_what_cannot_be_read(cli, repo):
    status, out, _ = cli("plan", repo, "--compare", "--devices", "cpu@1MiB")
    assert status == 1 and out.count("MiB short") == 3 and "Not planned\n  - Q2_K: " in out


def test_what_cannot_be_compared_is_refused(cli, repo, tiny, tmp_path):
    for arguments, error in (
        ([tiny], "whole repository"),
        (["owner/repo:Q8_0"], "whole repository"),
        ([tmp_path], "no GGUF models"),
        ([repo, "--why", "x"], "show one plan"),
    ):
        status, _, err = cli("plan", *arguments, "--compare")
        assert status and error in err
