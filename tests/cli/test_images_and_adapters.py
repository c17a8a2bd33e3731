"""--image, /image, and adapters and projectors among a folder's models."""

import shutil

import gguf
import numpy as np
import pytest
from tiny_adapters import random_adapter
from tiny_towers import asking, noise, seeing_checkpoint

import seamline
from seamline.cli.models.catalog import catalog_of
from seamline.cli.terminal.commands import Chat
from seamline.engine.conversation import Conversation
from seamline.errors import SeamlineError
from seamline.options import Options
from seamline.server.settings import Entry, Settings, public_name

PICTURES = {"a.png": noise(30, 20), "b,c.png": noise(20, 20, seed=1)}
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, picture in PICTURES.items():
        picture.save(name)
    (tmp_path / "text.png").write_text("no picture")


@pytest.fixture(scope="module")
def llm():
    with seamline.load(seeing_checkpoint("gemma3"), mmproj=True, threads=1) as loaded:
        yield loaded


def test_images_go_before_the_prompt(cli, llm):
    expected = llm.chat(asking(*PICTURES.values(), "What?"), **GREEDY)
    flags = ("--image", "a.png", "--image", "b,c.png", "--temp", 0, "-n", 8, "-t", 1)
    status, out, errors = cli("run", seeing_checkpoint("gemma3"), "What?", *flags)
    assert (status, out) == (0, expected.text + "\n") and f"prompt: {expected.prompt_tokens} tokens" in errors


def test_an_image_joins_one_message_and_is_saved_with_it(llm):
    chat = Chat(Conversation(llm, [], GREEDY), str)
    with pytest.raises(SeamlineError, match=r"text\.png"):
        chat.take("/image text.png")
    for line in ("/image 'a.png'", "What?", "/save talk.json", "/clear", "/load talk.json", "And?"):
        if turn := chat.take(line):
            list(turn.stream)
            chat.conversation.record(turn)
    question, answer, later, _ = (message["content"] for message in chat.conversation.messages)
    assert [part["type"] for part in question] == ["image_url", "text"] and later == "And?"
    assert answer == llm.chat(asking(PICTURES["a.png"], "What?"), **GREEDY).text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image absent.png", "absent.png"),
        ("--image text.png", "text.png"),
        ("--image a.png", "--mmproj"),
        ("--image a.png --raw", "--raw"),
        ("--image a.png --no-mmproj", "--no-mmproj"),
        ("--mmproj p --no-mmproj", "--no-mmproj"),
        ("--lora-scaled a", "FILE:0.5"),
        ("--lora-scaled a:nan", "FILE:0.5"),
    ],
)
def test_refusals(cli, tiny, flags, message):
    status, out, errors = cli("run", tiny, "Hi", *flags.split())
    assert (status, out) == (1, "") and message in errors


def test_quantize_merges_an_adapter(cli, tiny, tmp_path):
    adapter = random_adapter(tiny, tmp_path / "adapter.gguf")
    assert cli("quantize", tiny, "merged.gguf", "f32", "--lora-scaled", adapter, 0.5).status == 0
    keywords = {"devices": "reference", "context": 32}
    with (
        seamline.load("merged.gguf", **keywords) as merged,
        seamline.load(tiny, lora=(adapter, 0.5), **keywords) as llm,
    ):
        np.testing.assert_allclose(merged.logits([1, 2, 3]), llm.logits([1, 2, 3]), atol=2e-2)


def test_adapters_and_projectors_in_a_folder_are_not_served(cli, tiny, tmp_path):
    shutil.copy(tiny, "model.gguf")
    random_adapter(tiny, tmp_path / "terse.gguf")
    (tmp_path / "polite").mkdir()
    for name in ("polite/adapter_config.json", "polite/adapter_model.safetensors", "mmproj-f16.gguf"):
        (tmp_path / name).touch()
    writer = gguf.GGUFWriter("eyes.gguf", "clip")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    listed = [each for each in cli("list", "--json", "--models-dir", ".").json if each["place"] == "folder"]
    assert {each["id"]: each["kind"] for each in listed} == {"model": "model", "terse": "adapter", "polite": "adapter"}
    catalog = catalog_of([], Settings(models_dir="."), Entry("", "", Options(), {}, {}), public_name)
    assert [entry.name for entry in catalog.entries] == ["model"]
