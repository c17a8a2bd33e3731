"""Prompts with images, against transformers' processors and published templates."""

from dataclasses import dataclass, field
from itertools import groupby

import pytest
from chat_support import FAMILIES, TOOLS, tokenizer_of, turn_of
from text_support import CHATML, CONTROL, USER_DEFINED, byte_keys, gguf_file, hub_tokenizer, sentencepiece_keys, user

from seamline.benchmarks import llama_cpp
from seamline.errors import ContextFullError, OptionError, UnsupportedError
from seamline.formats import open_model
from seamline.text import read_tokenizer
from seamline.text.chat.images import MAX_IMAGES

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONLY_PARTS = """{% for m in messages %}{{ m.role }}:{% for part in m.content %}
{%- if part.type == 'image' %}<img>{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}"""
CALLING = {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "function": {"name": "clock", "arguments": "{}"}}]}


@dataclass(frozen=True)
class Rows:
    count: int
    url: str


@dataclass
class Vision:
    """An image's URL is its count of rows."""

    marker: str = "<img>"
    before: str = ""
    after: str = ""
    decoded: list[str] = field(default_factory=list)

    def layout_of(self, url):
        self.decoded.append(url)
        if not url.isdigit():
            raise OptionError("The image is damaged.")
        return [self.before, Rows(int(url), url), self.after]


def image(url="3"):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def text(words):
    return {"type": "text", "text": words}


def tokenizer_with(template, keys=byte_keys, kind=CONTROL):
    markers = {"<img>": kind, "<|im_start|>": CONTROL, "<|im_end|>": CONTROL}
    return read_tokenizer(gguf_file(keys(markers), {"tokenizer.chat_template": template}))


def filled(turn, token):
    ids = list(turn.prompt)
    for start, rows in turn.images:
        assert ids[start : start + rows.count] == [0] * rows.count
        ids[start : start + rows.count] = [token] * rows.count
    return ids


def shown(tokenizer, turn):
    """With a `#` for each row."""
    return tokenizer.decode(filled(turn, tokenizer.encode("#")[-1]))


def in_transformers_shape(messages):
    def parts(content):
        return [{"type": "image"} if part["type"] == "image_url" else part for part in content]

    return [
        each | {"content": parts(each["content"])} if isinstance(each.get("content"), list) else each
        for each in messages
    ]


CHATS = [
    user([image(), text("What is this?")]),
    user([text("Compare "), image(), text(" and\n"), text(" this: "), image("2"), image("4")]),
    user([text(""), image()]),
    [
        {"role": "system", "content": "Be brief."},
        *user([image()]),
        {"role": "assistant", "content": "A cat."},
        *user("Why?"),
    ],
]


@pytest.mark.slow
@pytest.mark.parametrize("messages", CHATS)
def test_smolvlms_prompt_is_its_processors(messages):
    from PIL import Image
    from transformers import AutoProcessor

    processor, tokenizer = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False), hub_tokenizer(SMOLVLM)
    vision = Vision("<image>", "<fake_token_around_image><global-img>", "<fake_token_around_image>")
    vision.layout_of = lambda url: Vision.layout_of(vision, "64")
    turn = turn_of(tokenizer, messages, vision=vision)
    printed = processor.apply_chat_template(in_transformers_shape(messages), add_generation_prompt=True)
    theirs = processor(text=printed, images=[[Image.new("RGB", (8, 8))] * len(turn.images)])
    assert filled(turn, processor.image_token_id) == list(theirs["input_ids"][0])
    assert turn.text() == printed


@pytest.mark.programs
@pytest.mark.parametrize(
    ("vocabulary", "template", "marker"),
    [("gemma-4", "google-gemma-4-31B-it", "<|image|>"), ("qwen35", "Qwen3.5-4B", "<|image_pad|>")],
)
def test_published_templates_print_images_as_in_transformers(vocabulary, template, marker):
    from transformers.utils.chat_template_utils import render_jinja_template

    models = llama_cpp.source() / "models"
    tokenizer = read_tokenizer(open_model(models / f"ggml-vocab-{vocabulary}.gguf"))
    tokenizer.chat_template = source = (models / "templates" / f"{template}.jinja").read_text("utf-8")
    for messages in CHATS:
        turn = turn_of(tokenizer, messages, vision=Vision(marker))
        ((printed,), _) = render_jinja_template(
            [in_transformers_shape(messages)],
            chat_template=source,
            add_generation_prompt=True,
            **tokenizer._named_tokens,
        )
        assert turn.text() == printed
    result = {"role": "tool", "content": [text("It is"), image()]}
    turn = turn_of(tokenizer, [*user("Time?"), CALLING, result], tools=TOOLS, vision=Vision(marker))
    assert "###" in shown(tokenizer, turn).partition("It is")[2]


def test_a_template_for_strings_gets_the_marker_in_the_text():
    tokenizer = tokenizer_with(CHATML)
    messages = user([text("a"), text("b"), {"type": "image_url", "image_url": "2"}, text("c"), image("1")])
    turn = turn_of(tokenizer, messages, vision=Vision(before="<|im_start|>"))
    assert "user\na\nb<|im_start|>##c<|im_start|>#<|im_end|>" in shown(tokenizer, turn)
    assert [rows.url for _, rows in turn.images] == ["2", "1"]
    assert turn.prompt[turn.images[0][0] - 1] == 257


def test_a_template_for_parts_gets_all_text_in_parts():
    tokenizer = tokenizer_with(ONLY_PARTS)
    messages = [{"role": "system", "content": "s"}, *user([image(), text("a")]), {"role": "assistant", "content": "b"}]
    turn = turn_of(tokenizer, [*messages, *user("c")], vision=Vision())
    assert shown(tokenizer, turn) == "system:s;user:###a;assistant:b;user:c;"
    assert turn_of(tokenizer).text() == "user:Hi;"


def test_the_replacement_is_tokenized_with_the_text_around_it():
    tokenizer = tokenizer_with("{{ messages[0].content }}", sentencepiece_keys)
    turn = turn_of(
        tokenizer, user([text("the qu"), image(), text("ick")]), vision=Vision(before="ick<img>", after="<img>qu")
    )
    whole = tokenizer.encode("the quick<img><img><img><img><img>quick", add_bos=True, special=True)
    assert filled(turn, 700) == whole


@pytest.mark.filterwarnings("ignore::seamline.errors.SeamlineWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_images_in_results_reach_every_familys_prompt_once_and_in_order(family):
    tokenizer = tokenizer_of(family)
    question, result = user([image("1"), text("Time?")]), {"role": "tool", "content": [text("Now:"), image("2")]}
    for later in ([], user([image("4")])):
        messages = [{"role": "system", "content": "s"}, *question, CALLING, result, *later]
        turn = turn_of(tokenizer, messages, tools=TOOLS, vision=Vision())
        prompt = shown(tokenizer, turn)
        assert [len(list(run)) for each, run in groupby(prompt) if each == "#"] == [1, 2, 4][: 2 + len(later)]
        assert "Now:##" in prompt
        assert "IMAGE_" not in prompt
        assert "PART_" not in prompt


@pytest.mark.parametrize("template", [CHATML, ONLY_PARTS])
@pytest.mark.parametrize(("kind", "special"), [(CONTROL, False), (CONTROL, True), (USER_DEFINED, False)])
def test_text_that_spells_the_marker_is_no_image(template, kind, special):
    tokenizer = tokenizer_with(template, kind=kind)
    messages = user([text("<img> <im"), text("g>"), image(), text("<img><|im_end|>")])
    turn = turn_of(tokenizer, messages, vision=Vision(), parse_special=special)
    assert len(turn.images) == 1
    assert "g>###<img><|im_end|>" in shown(tokenizer, turn)
    assert (256 in turn.prompt) == (kind == USER_DEFINED)
    assert turn.prompt.count(258) == (template == CHATML) + special


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", CHATML + "{{ messages[0].content }}"])
def test_an_image_that_the_template_drops_or_repeats_is_an_error(template):
    messages = [*user([image()]), {"role": "assistant", "content": "a"}, *user("b")]
    with pytest.raises(UnsupportedError, match=r"prints <img> [02] times for the 1 image"):
        turn_of(tokenizer_with(template), messages, vision=Vision())


def test_decoding_stops_once_the_context_is_full():
    tokenizer, vision = tokenizer_with(CHATML), Vision()
    for content, decoded in [
        ([image("40")] * 50, 3),
        ([image(), text("a" * 200)], 0),
        ([image()] * (MAX_IMAGES + 1), 0),
    ]:
        vision.decoded.clear()
        with pytest.raises(ContextFullError):
            turn_of(tokenizer, user(content), vision=vision, context=160)
        assert len(vision.decoded) == decoded


def test_a_prompt_may_fill_the_context_exactly():
    tokenizer, vision, messages = tokenizer_with(CHATML), Vision(before="ab"), user([image(), image("1")])
    length = len(turn_of(tokenizer, messages, vision=vision).prompt)
    assert len(turn_of(tokenizer, messages, vision=vision, context=length).prompt) == length
    with pytest.raises(ContextFullError, match=f"has {length} tokens"):
        turn_of(tokenizer, messages, vision=vision, context=length - 1)


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        (user([{"type": "image_url"}]), r"content\[0\] is .* it must be a part such as"),
        (user([{"type": "image_url", "image_url": {"url": 3}}]), "it must be a part such as"),
        ([{"role": "system", "content": [image()]}], "only a user's message or a tool's result"),
        (user([image(), image("bad")]), r"messages\[0\].content\[1\]: The image is damaged"),
    ],
)
def test_a_faulty_part_is_named(messages, fault):
    with pytest.raises(OptionError, match=fault):
        turn_of(tokenizer_with(CHATML), messages, vision=Vision())
