"""Templates that follow the conventions of each model family, and a model that says what it is told to."""

import json
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from text_support import CHATML, CONTROL, USER_DEFINED, byte_keys, gguf_file, sentencepiece_keys, user

from seamline.engine.batching.samplers import new_sampler
from seamline.engine.chat_turn import prepare_turn
from seamline.text import Sampling, TextStream, read_tokenizer

HERMES = """{% if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools> Reply <tool_call>{"name": …, "arguments": …}</tool_call><|im_end|>
{% endif %}{% for m in messages %}{% if m.role == 'tool' %}<|im_start|>user
<tool_response>{{ m.content }}</tool_response>{% else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}
{%- for c in m.tool_calls %}{{ '' if loop.first else '\n' }}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"""
QWQ = HERMES + "{% if enable_thinking is not false %}{{ '<think>\n' }}{% endif %}"
LLAMA = """{% if tools is not none %}<|h|>system<|/h|>Environment: ipython {{ tools | tojson }}<|eot_id|>{% endif %}
{% for m in messages %}<|h|>{{ 'ipython' if m.role == 'tool' else m.role }}<|/h|>{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}
{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor %}<|h|>assistant<|/h|>"""
_MISTRAL = """{% macro id(text) %}{{ text if text | length == 9 else raise_exception('Ids have nine characters') }}
{%- endmacro %}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}
{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}
[TOOL_RESULTS]{{ id(m.tool_call_id) }} {{ m.content }}{% elif m.tool_calls is defined %}CALLS</s>
{%- elif m.role == 'assistant' %}{{ m.content + '</s>' }}{% else %}{{ raise_exception('No such role') }}{% endif %}
{% endfor %}"""
MISTRAL_LIST = _MISTRAL.replace(
    "CALLS",
    "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=id(c.id)) | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}]",
)
MISTRAL_NAMED = _MISTRAL.replace(
    "CALLS",
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ id(c.id) }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
)
# Like Granite 3.0's, it offers tools, but prints no calls, and drops the role `tool`.
GRANITE = """{% if tools %}<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>{% endif %}
{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool_response'] %}
{{ '<|start_of_role|>' + m.role + '<|end_of_role|>' + m.content }}<|end_of_text|>{% endfor %}
<|start_of_role|>assistant<|end_of_role|>"""
# Like Gemma's, it knows neither tools nor a system role, and insists that the other two alternate.
STRICT = """{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}
{{ raise_exception('Roles must alternate') }}{% endif %}{{ '<|im_start|>' + m.role + '\n' + m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant"""


def _control(*markers):
    return dict.fromkeys(markers, CONTROL)


_CHATML_MARKERS = _control("<|im_start|>", "<|im_end|>")
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_QWEN_MARKERS = _CHATML_MARKERS | dict.fromkeys(_TAGS, USER_DEFINED)
_MISTRAL_MARKERS = _control("[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[TOOL_RESULTS]")


def _tagged(calls):
    return "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in calls)


def _listed(opener):
    return lambda calls: opener + "[" + ", ".join(f'{{"name": "{n}", "arguments": {text}}}' for n, text in calls) + "]"


def _bare(calls):
    return "; ".join(f'{{"name": "{name}", "parameters": {text}}}' for name, text in calls)


def _named(calls):
    return "".join(f"[TOOL_CALLS]{name}[CALL_ID]a1B2c3D4e[ARGS]{text}" for name, text in calls)


@dataclass(frozen=True)
class Family:
    template: str
    markers: dict = field(hash=False)
    spell: object
    """From names and the text of their arguments, to what the model says."""
    keys: object = byte_keys


FAMILIES = {
    "qwen": Family(HERMES, _QWEN_MARKERS, _tagged),
    "hermes with control tags": Family(HERMES, _CHATML_MARKERS | _control(*_TAGS), _tagged),
    "hermes with plain tags": Family(HERMES, _CHATML_MARKERS, _tagged, sentencepiece_keys),
    "llama": Family(LLAMA, _control("<|h|>", "<|/h|>", "<|eot_id|>", "<|python_tag|>"), _bare),
    "mistral list": Family(MISTRAL_LIST, _MISTRAL_MARKERS, _listed("[TOOL_CALLS]"), sentencepiece_keys),
    "mistral named": Family(MISTRAL_NAMED, _MISTRAL_MARKERS | _control("</s>", "[CALL_ID]", "[ARGS]"), _named),
    "granite": Family(
        GRANITE,
        _control("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"),
        _listed("<|tool_call|>"),
    ),
    "no tools": Family(CHATML, _CHATML_MARKERS, _tagged),
    "no tools or system": Family(STRICT, _CHATML_MARKERS, _tagged),
}


@cache
def tokenizer_of(family, template=None):
    chosen = FAMILIES[family]
    return read_tokenizer(
        gguf_file(chosen.keys(chosen.markers), {"tokenizer.chat_template": template or chosen.template})
    )


def function(name, properties, **more):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters, **more}}


TOOLS = [function("weather", {"city": {"enum": ["Oslo", "Köln"]}}), function("clock", {"utc": {"type": "boolean"}})]
OSLO, UTC = ("weather", '{"city": "Oslo"}'), ("clock", '{"utc": true}')


def named(name):
    return {"type": "function", "function": {"name": name}}


def turn_of(tokenizer, messages=None, sampling=None, **keywords):
    return prepare_turn(tokenizer, messages or user("Hi"), Sampling(**({"seed": 0} | (sampling or {}))), **keywords)


def text_of(tokenizer, turn, ids):
    stream = TextStream(tokenizer, (), (), turn.sampling.shown_tokens)
    return "".join(map(stream.push, ids))


def parse(turn, pieces):
    """Content, reasoning and calls. What was streamed must add up to the whole."""
    parser = turn.parser()
    deltas = [*map(parser.push, pieces), parser.finish()]
    whole = parser.whole()
    assert "".join(delta.content for delta in deltas) == whole.content
    assert "".join(delta.reasoning_content for delta in deltas) == whole.reasoning_content
    assert tuple(call for delta in deltas for call in delta.tool_calls) == whole.tool_calls
    return whole.content, whole.reasoning_content, [(call.name, call.arguments) for call in whole.tool_calls]


def streamed(turn, pieces):
    """The deltas of a parser that streams calls, and its whole calls. Their parts must add up to them."""
    parser = turn.parser(streams_calls=True)
    deltas = [*map(parser.push, pieces), parser.finish()]
    parts = [part for delta in deltas for part in delta.call_parts]
    assert [part.index for part in parts] == sorted(part.index for part in parts)
    for delta in deltas:
        for call in delta.tool_calls:
            own = [part for part in parts if part.index == call.index]
            assert {(part.id, part.name) for part in own} == {(call.id, call.name)}
            assert "".join(part.arguments for part in own) == call.arguments
            assert any(part is own[-1] for part in delta.call_parts)
    assert "".join(delta.content for delta in deltas) == parser.whole().content
    return deltas, parser.whole().tool_calls


def hear(tokenizer, turn, said, special=True):
    return parse(turn, text_of(tokenizer, turn, tokenizer.encode(said, special=special)))


def babble(tokenizer, sampling, seed=0, wish=(), limit=600):
    """The ids of a whole reply. The model says its `wish`; after that, or once it is refused, it ends if it may."""
    sampler = new_sampler(sampling, tokenizer, tokenizer.vocab_size, [])
    random, ids = np.random.default_rng(seed), []
    while len(ids) < limit:
        logits = random.normal(size=tokenizer.vocab_size).astype(np.float32)
        if ids == list(wish[: len(ids)]) and len(ids) < len(wish):
            logits[wish[len(ids)]] = 100
        else:
            logits[list(tokenizer.end_ids)] = 100
        if (token := sampler.sample(logits)) in tokenizer.end_ids:
            return ids
        ids.append(token)
    raise AssertionError(f"The reply did not end: {tokenizer.decode(ids)!r}")


def answer(tokenizer, turn, seed=0, wish=""):
    """What the parser makes of a reply drawn under the turn's grammar, with arguments decoded."""
    ids = babble(tokenizer, turn.sampling, seed, tokenizer.encode(wish, special=True))
    content, reasoning, calls = parse(turn, [text_of(tokenizer, turn, ids)])
    return content, reasoning, [(name, json.loads(text)) for name, text in calls]
