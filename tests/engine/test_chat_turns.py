"""Thinking, continued messages and oversize prompts through `LLM`, on a model that follows a script."""

import gc
import itertools
import json
import tracemalloc
import weakref
from dataclasses import asdict

import pytest
from chat_support import STRICT
from scripted_model import CALLS, write_scripted
from text_support import CONTROL, byte_tokenizer, user

import seamline
from seamline.cli.main import execute
from seamline.engine.batching.generation import Caller, Generation, Request
from seamline.engine.conversation import Conversation
from seamline.text import Sampling

GREEDY = {"temperature": 0, "stop": "\n"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    model, tokenizer = write_scripted(tmp_path_factory.mktemp("scripted"))
    return lambda: seamline.load(model, tokenizer=tokenizer, threads=1, context=512)


@pytest.fixture(scope="module")
def llm(load):
    with load() as loaded:
        yield loaded


def test_thinking_is_told_apart_and_stays_in_the_text(llm):
    reply = llm.chat(user("?"), **GREEDY)
    assert (reply.text, reply.reasoning_content) == ("<think>Two cities.</think>I will look.", "Two cities.")
    assert reply.message == {"role": "assistant", "content": reply.text}
    assert llm.generate_many([user("?")], **GREEDY)[0].reasoning_content == "Two cities."
    assert llm.chat(user("?"), temperature=0, stop="cit").reasoning_content == "Two"
    assert llm.generate(":", **GREEDY).reasoning_content == ""


def test_a_continued_message_gives_only_what_is_new(llm):
    messages = [*user("?"), {"role": "assistant", "reasoning_content": "Well;"}]
    keywords = {"continue_final_message": True, **GREEDY}
    reply = llm.chat(messages, **keywords)
    assert (reply.text, reply.reasoning_content) == ("Two cities.</think>I will look.", "Two cities.")
    assert "".join(llm.stream(messages, **keywords)) == reply.text
    assert llm.chat(messages, chat_template_kwargs={}, **keywords).text == "I will look."


def test_an_end_token_completes_a_stop_string(llm):
    reply = llm.generate(":", temperature=0, stop="</tool_call><|endoftext|>")
    assert (reply.text, reply.finish_reason) == ("".join(CALLS).removesuffix("</tool_call>"), "stop")


ENTRANCES = {
    "generate": lambda llm, text: llm.generate(text),
    "stream": lambda llm, text: llm.stream(text, parse_special=True),
    "generate_many": lambda llm, text: llm.generate_many(["a", text]),
    "chat": lambda llm, text: llm.chat(user(text)),
    "conversation": lambda llm, text: Conversation(llm, [], {}).ask(text),
    "ids": lambda llm, text: llm.logits(range(len(text))),
    "endless ids": lambda llm, _: llm.generate(itertools.repeat(1)),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_an_oversize_prompt_is_refused_in_little_memory(llm, entrance):
    text = "the fox " * 1_900_000
    tracemalloc.start()
    try:
        with pytest.raises(seamline.ContextFullError, match="the context holds 512"):
            ENTRANCES[entrance](llm, text)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:The chat template")
def test_a_closed_model_leaves_no_tokenizer_for_the_garbage_collector(load):
    gc.disable()
    try:
        with load() as llm:
            next(llm.stream(user("?")))
            llm.tokenizer.chat_template = STRICT  # it raises when it is probed
            llm.chat([{"role": "system", "content": "a"}, *user("?")], json_schema={"const": 1})
            tokenizer = llm.tokenizer
            parts = [weakref.ref(part) for part in (tokenizer, tokenizer._vocabulary, tokenizer._encoder)]
        del llm, tokenizer
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [(("<|channel>thought", "<channel|>"), (256, 257)), (("<|channel>analysis<|message>", "<channel|>"), (None, 257))],
)
def test_snapshots_know_the_models_own_markers_of_thinking(tags, wanted):
    tokenizer = byte_tokenizer(dict.fromkeys(("<|channel>", "<channel|>", "<|message>"), CONTROL))
    generation = Generation(Request([1], Sampling(think_tags=tags)), print, Caller(), tokenizer, 259, 8)
    assert (generation.markers.opens_thinking, generation.markers.closes_thinking) == wanted


def test_thinking_that_control_tokens_mark_never_runs_into_the_answer(tmp_path, capsys):
    script = ["<|channel>", "thought\n", "Hm.", "<channel|>", "Yes."]
    template = """{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}<|channel>thought
{{ m.reasoning_content }}<channel|>{% endif %}{{ m.content }}<|endoftext|>{% endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""
    model, tokenizer = write_scripted(tmp_path, {"]": script}, template, controls=("<|channel>", "<channel|>"))
    with seamline.load(model, tokenizer=tokenizer, threads=1) as llm:
        asked = [{"role": "user", "content": "?"}]
        assert llm.chat(asked, temperature=0).message == {
            "role": "assistant",
            "content": "Yes.",
            "reasoning_content": "Hm.",
        }
        assert "".join(llm.stream(asked, temperature=0)) == "Yes."
    assert execute(["run", str(model), "--tokenizer", str(tokenizer), "-p", "?", "--temp", "0", "-t", "1"]) == 0
    assert capsys.readouterr().out == "<think>Hm.</think>\n\nYes.\n"


def test_a_reply_as_a_dict_has_only_public_and_repeatable_values(llm):
    first, second = (asdict(llm.generate("a", temperature=0, max_tokens=3)) for _ in range(2))
    assert json.dumps(first) == json.dumps(second) and not any(key.startswith("_") for key in first)
