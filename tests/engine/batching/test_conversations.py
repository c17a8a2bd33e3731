"""How much of a chat a model with state reads twice. Its replies are scripted, and pass through real steps."""

from dataclasses import replace
from itertools import takewhile

import pytest
from chat_support import TOOLS
from text_support import CONTROL, USER_DEFINED, byte_tokenizer, mixed_text
from tiny_gguf import HYBRID, WINDOWED, write_tiny

from seamline.benchmarks import llama_cpp
from seamline.engine.batching import generation
from seamline.engine.llm import LLM
from seamline.engine.loading import open_session
from seamline.options import Options
from seamline.scheduler.cache.prefix_tree import shared_length

MARKERS = {
    **dict.fromkeys(("<|im_end|>", "<|im_start|>", "<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"), CONTROL),
    **dict.fromkeys(("<think>", "</think>", "<tool_call>", "</tool_call>"), USER_DEFINED),
}
# Like Qwen's, it keeps thinking only since the user last spoke.
FORGETFUL = """{% set asked = namespace(last=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index %}{% endif %}{% endfor %}
{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if loop.first %}{{ tools | tojson }}{% endif %}
{% if m.reasoning_content and loop.index > asked.last %}{{ '<think>\n' + m.reasoning_content + '</think>' }}{% endif %}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"""
PUBLISHED = ["Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "ibm-granite-granite-4.0", "LFM2.5-8B-A1B"]
OTHER_FORM = pytest.mark.filterwarnings("ignore:.*no form of tool call")


def words(count, seed):
    return " ".join(mixed_text(count, seed=seed).encode("ascii", "ignore").decode().split())[:count].strip()


class Conversation:
    def __init__(self, llm, monkeypatch):
        self.llm, self.texts, self.script = llm, [], []
        self.computed = self.new = 0
        self.messages = [{"role": "system", "content": words(300, 0)}]

        def scripted(sampling, tokenizer, size, prompt, make=generation.new_sampler):
            self.prompt, sampler = list(prompt), make(sampling, tokenizer, size, prompt)
            sampler.sample = lambda _: self.script.pop(0)
            return sampler

        monkeypatch.setattr(generation, "new_sampler", scripted)

    def answer(self, message, respelled=False):
        """The model writes the message as the template prints it, or with its call spaced otherwise."""
        tokenizer = self.llm.tokenizer
        asked, whole = (tokenizer.render_chat(self.messages + more, TOOLS) for more in ([], [message]))
        said = whole[shared_length(asked, whole) :]
        said = tokenizer.encode(said.replace("<tool_call>{", "<tool_call> {") if respelled else said, special=True)
        self.script = list(takewhile(lambda token: token not in tokenizer.end_ids, said))
        reply = self.llm.chat(self.messages, tools=TOOLS, max_tokens=len(self.script))
        self.messages.append(message)
        new = len(self.prompt) - max((shared_length(self.prompt, text) for text in self.texts), default=0)
        computed = len(self.prompt) - reply.cached_tokens
        self.texts.append(self.prompt + reply.tokens)
        self.new, self.computed = self.new + new, self.computed + computed
        return computed - new

    def ask(self, seed, calls, respelled=False):
        self.messages.append({"role": "user", "content": chr(65 + seed % 26) + words(80, seed)})
        for number in range(calls):
            function = {"name": "weather", "arguments": {"city": words(20, seed + number)}}
            call = {"id": f"call{seed + number}", "type": "function", "function": function}
            thought = {"role": "assistant", "content": "", "reasoning_content": words(150, seed + number)}
            self.answer(thought | {"tool_calls": [call]}, respelled)
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(200, seed + number)})
        return self.answer({"role": "assistant", "content": words(60, seed), "reasoning_content": words(99, seed)})


@pytest.fixture
def conversation(request, tmp_path, monkeypatch):
    template, shape = getattr(request, "param", (None, HYBRID))
    tokenizer = byte_tokenizer(MARKERS, eos_token_id=256)
    published = template and llama_cpp.source() / "models" / "templates" / f"{template}.jinja"
    tokenizer.chat_template = published.read_text("utf-8") if published else FORGETFUL
    path = write_tiny(tmp_path / "a.gguf", replace(shape, context=16384))
    with LLM(open_session(path, Options(threads=1)), tokenizer) as llm:
        yield Conversation(llm, monkeypatch)


@pytest.mark.parametrize(
    ("conversation", "calls", "respelled"),
    [
        ((None, HYBRID), [3, 0, 5, 1, 6], False),
        ((None, HYBRID), [17, 1], True),
        ((None, WINDOWED), [3, 0, 5, 1, 6], False),
        *(
            pytest.param((name, HYBRID), [3, 0, 9, 4], False, marks=[pytest.mark.programs, OTHER_FORM])
            for name in PUBLISHED
        ),
    ],
    indirect=["conversation"],
)
def test_twenty_turns_with_tools_compute_little_more_than_is_new(conversation, calls, respelled):
    for number, count in enumerate(calls):
        conversation.ask(100 * number + 1, count, respelled)
    assert len(conversation.texts) == 20
    assert conversation.computed <= 1.05 * conversation.new


def test_dropping_the_thinking_of_many_turns_recomputes_only_those(conversation):
    for seed in range(1, 5):
        conversation.ask(seed, 0)
    conversation.ask(10, 12)
    assert conversation.ask(30, 0) == 0


def test_an_edit_or_a_second_conversation_resumes_from_the_boundary_before_the_change(conversation):
    for seed in range(1, 9):
        conversation.ask(seed, 0)
    role = len("user\n") + 1
    del conversation.messages[-2:]
    assert conversation.ask(20, 0) <= role
    del conversation.messages[-4:]
    assert conversation.ask(21, 0) <= role
    del conversation.messages[1:]
    assert conversation.ask(22, 0) <= role
