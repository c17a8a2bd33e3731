import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline.cli.flags import SAMPLING_FLAGS, THINKING_FLAGS
from seamline.cli.models.catalog import catalog_of
from seamline.cli.serve import public_name
from seamline.errors import OptionError
from seamline.options import Options
from seamline.server.settings import Entry, Settings

RELEASED = """\
# Users keep files like this one, so it must go on meaning the same.
[models."qwen2.5"]
model = "files/qwen.gguf"
context = 4096
chat_template_file = "café.jinja"
draft = "lookup"
temperature = 1
stop = ["User:"]
logit_bias = ["15-inf"]
json_schema = { type = "object" }
reasoning = false
idle_seconds = -1

[models.small]
model = "owner/repo:Q4_K_M"
chat_template_kwargs = { mood = "calm" }
"""
FLAGS = Entry("", "", Options(context=99, threads=3), {"top_k": 5, "temperature": 0.1}, {"reasoning_effort": "low"})


def entries(*arguments, **settings):
    catalog = catalog_of([*map(str, arguments)], Settings(**settings), FLAGS, public_name)
    return {entry.name: entry for entry in catalog.entries}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_released_file_keeps_its_meaning(tmp_path, encoding, newline):
    (tmp_path / "m.toml").write_text(RELEASED, encoding, newline=newline)
    options = Options(context=4096, threads=3, chat_template_file=tmp_path / "café.jinja", draft="lookup")
    sampling = {"top_k": 5, "temperature": 1, "stop": ["User:"], "logit_bias": {15: -float("inf")}}
    sampling["json_schema"] = {"type": "object"}
    calm = {"chat_template_kwargs": {"mood": "calm"}}
    assert [*entries(config=str(tmp_path / "m.toml")).values()] == [
        Entry("qwen2.5", str(tmp_path / "files/qwen.gguf"), options, sampling, {"reasoning_budget": 0}, None),
        Entry("small", "owner/repo:Q4_K_M", FLAGS.options, FLAGS.sampling, calm, 300),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("context = 1", "has the key 'context' at its top"),
        ("[models]", "has no table of a model"),
        ("[models]\nm = 'm.gguf'", "model m: it is 'm.gguf'"),
        ("[models.m\n", "not valid TOML: .*line 1"),
        ("[models.m]\ncontxt = 1", "model m: there is no key 'contxt'. Did you mean context?"),
        ("[models.m2.5]\ncontext = 1", "needs quotes"),
        ("[models.m]\ncontext = '4k'", "model m: context is '4k'; it must be a whole number"),
        ("[models.m]\ntop_k = 1.5", "model m: top_k is 1.5; it must be a whole number"),
        ("[models.m]\ntop_p = 7", "model m: top_p is 7"),
        ("[models.m]\nreasoning = 'much'", "model m: reasoning is 'much'"),
        ("[models.m]\nidle_seconds = nan", "model m: idle_seconds is nan"),
        ("[models.other]\ncontext = 1", "model other: no model has that id"),
    ],
)
def test_a_fault_is_told_with_its_file_and_key(tmp_path, text, words):
    (tmp_path / "m.toml").write_text(text)
    with pytest.raises(OptionError, match=f"^{re.escape(str(tmp_path))}.m.toml.*{words}"):
        entries("m", config=str(tmp_path / "m.toml"))


VALUES = [
    "1",
    "-1",
    "1e999",
    "true",
    "''",
    "'a'",
    '"\\u0000"',
    "[]",
    "[1]",
    "['a']",
    "{a = 1}",
    "2020-01-01",
    "9" * 400,
]


@given(st.sampled_from(["model", *vars(Options()), *SAMPLING_FLAGS, *THINKING_FLAGS]), st.sampled_from(VALUES))
def test_any_value_is_taken_or_refused(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text(f"[models.m]\n{key} = {value}")
    try:
        assert "m" in entries(*["m"] * (key != "model"), config=str(path))
    except OptionError as error:
        assert str(path) in str(error)


def test_ids_are_names_without_folders_and_never_clash_in_silence(tmp_path):
    for name in ("x/m.gguf", "y/m.gguf", "y/big-00001-of-00002.gguf", "y/big-00002-of-00002.gguf", "y/mmproj.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"GGUF")
    first, second = tmp_path / "x/m.gguf", tmp_path / "y/m.gguf"
    assert entries(models_dir=str(tmp_path)).keys() == entries(tmp_path).keys() == {"x/m", "y/m", "big"}
    assert entries(first).keys() == {"m.gguf"} and entries(first)["m.gguf"].idle_seconds is None
    assert entries(first, models_dir=str(tmp_path / "y"))["m"].source == str(first)
    with pytest.raises(OptionError, match="would both have the id m"):
        entries(first, second)
    with pytest.raises(OptionError, match="--alias names one model"):
        entries(tmp_path, alias="a")
