"""`seamline embed`, against sentence-transformers."""

import json

import numpy as np
import pytest
from tiny_embedders import TEXTS, embedder, expected_vectors

from seamline.cli import embed as command

LINES = [TEXTS[0], "", TEXTS[1], "  ", f"a\u2028b\x0c{TEXTS[3]}"]


@pytest.fixture
def embed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "_BATCH_LINES", 2)
    return lambda *flags, piped=b"": cli("embed", embedder("bert"), "-t", 1, "--precision", "high", *flags, piped=piped)


def rows(text):
    return np.array([json.loads(line) for line in text.splitlines()], np.float32)


def test_row_i_is_line_i_however_it_comes_and_goes(embed, tmp_path):
    (tmp_path / "wide.txt").write_text("\n".join(LINES), "utf-16", newline="\r\n")
    assert embed("-f", "wide.txt", "-o", "out.npy").status == embed("-f", "wide.txt", "-o", "out.jsonl").status == 0
    printed = embed(piped="\n".join([*LINES, ""]).encode("utf-8-sig"))
    matrix = np.load("out.npy")
    assert matrix.dtype == np.float32 and "5 lines" in printed.err
    np.testing.assert_allclose(matrix, expected_vectors(embedder("bert"), LINES, normalize_embeddings=True), atol=3e-3)
    np.testing.assert_array_equal(rows(printed.out), matrix)
    np.testing.assert_array_equal(rows((tmp_path / "out.jsonl").read_text()), matrix)


def test_a_line_is_cut_and_a_vector_shortened_on_request(embed):
    found = rows(embed("--truncate", "--dimensions", 8, "--embd-normalize", -1, piped=b"a " * 300).out)
    np.testing.assert_allclose(found, expected_vectors(embedder("bert"), ["a " * 300])[:, :8], atol=2e-2)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"a\nb\n\n" + b"a " * 300, (), "Line 4 of in.jsonl has 302 tokens, but the limit is 128"),
        (b"a\nb\ncaf\xe9\n", (), "Line 3 of in.jsonl is not UTF-8"),
        ("a\nb".encode("utf-16-le"), (), "Line 1 of in.jsonl is not UTF-8"),
        (b"", (), "no lines"),
        (b"a", ("--prompt-name", "query"), "no prompt named 'query'"),
        (b"a", ("-o", "in.jsonl"), "is the input"),
        (b"a", ("-o", "model.gguf"), ".npy or .jsonl"),
        (b"a", ("-o", "nowhere/out.npy"), "Cannot write"),
        (b"a", ("-f", "absent"), "Cannot read the file absent"),
    ],
    ids=range(9),
)
def test_an_error_leaves_the_files_as_they_were(embed, tmp_path, content, flags, message):
    before = {"in.jsonl": content, "out.npy": b"earlier"}
    for name, data in before.items():
        (tmp_path / name).write_bytes(data)
    status, _, errors = embed("-f", "in.jsonl", "-o", "out.npy", *flags)
    assert status == 1 and message in errors
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_model_says_what_it_is_for(cli, tiny):
    assert "is a model for embedding" in cli("run", embedder("bert"), "Hi").err
    assert "is a model for generation" in cli("embed", tiny, piped=b"Hi").err
    assert rows(cli("embed", tiny, "--pooling", "last", piped=b"Hi\n\n").out).shape == (2, 64)
