"""Log-probabilities, logits processors, Pydantic models, functions as tools, and llama-cpp-python's keywords."""

import json
import subprocess
import sys
from dataclasses import fields
from functools import partial
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field, field_validator
from scripted_model import write_scripted
from text_support import user

import seamline
from seamline.engine.chat_turn import SAMPLING_KEYWORDS, TURN_KEYWORDS
from seamline.engine.keywords.llama_cpp_python import REMEDIES
from seamline.engine.keywords.schemas import function_tool
from seamline.options import Options

A, B = 64, 65


@pytest.fixture(scope="module")
def llm(tiny, template):
    with seamline.load(tiny, chat_template_file=template, threads=1, parallel=2, draft="lookup") as loaded:
        yield loaded


def only(*tokens):
    def in_place(ids, logits):
        logits[~np.isin(np.arange(len(logits)), tokens)] = -np.inf
        return logits

    return in_place


def test_logprobs_are_the_log_softmax_of_the_models_own_logits(llm):
    prompt = [5, 6, 7]
    reply = llm.generate(prompt, max_tokens=5, seed=1, top_logprobs=3, logits_processor=only(A, B))
    rows = llm.logits(prompt + reply.tokens)[2:-1].astype(float)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    assert [each.token for each in reply.logprobs] == reply.tokens and len(reply.tokens) == 5
    assert "".join(each.text for each in reply.logprobs) == reply.text
    for each, row in zip(reply.logprobs, rows, strict=True):
        assert each.logprob == pytest.approx(row[each.token], abs=1e-4)
        assert [top.token for top in each.top] == np.argsort(-row)[:3].tolist()
    *_, last = llm.stream_events(prompt, max_tokens=5, seed=1, logprobs=3, logits_processor=only(A, B))
    assert last.logprobs == reply.logprobs
    assert llm.chat(user("?"), max_tokens=1, ignore_eos=True, logprobs=True).logprobs[0].top == ()
    assert llm.generate(prompt, max_tokens=1).logprobs is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"logprobs": "yes"}, "True, or a whole number"),
        ({"top_logprobs": -1}, "from 0 to 1000"),
        ({"logprobs": False, "top_logprobs": 1}, "turns off"),
        ({"logprobs": True}, "gives only text"),
        ({"logits_processor": [1]}, "function of"),
        ({"json_schema": dict}, "derive from pydantic.BaseModel"),
        ({"json_schema": BaseModel}, "no JSON schema"),
        ({"stream": True}, "`stream_events`"),
    ],
)
def test_bad_keywords_are_refused(llm, keywords, message):
    with pytest.raises(seamline.OptionError, match=message):
        llm.stream("a", **keywords)


def test_a_processor_sees_each_token_once_though_drafts_are_checked(llm):
    seen, prompt, before = [], [A, B] * 6, llm._batcher.counts().accepted_tokens

    def alternate(ids, logits):
        seen.append(ids.tolist())
        wanted, ids[:] = A + B - ids[-1], -1
        logits[np.arange(len(logits)) != wanted] = -np.inf
        return logits

    assert llm.generate(prompt, max_tokens=8, logits_processor=alternate, logit_bias={3: 50}).tokens == [A, B] * 4
    assert seen == [([A, B] * 10)[:length] for length in range(12, 20)]
    assert llm._batcher.counts().accepted_tokens > before


def test_a_processor_that_changes_nothing_leaves_a_seeds_reply(llm):
    keywords = {"max_tokens": 12, "seed": 3}
    assert llm.generate("a", logits_processor=[lambda _, x: x], **keywords).text == llm.generate("a", **keywords).text


@pytest.mark.parametrize("keywords", [{}, {"top_k": 0, "top_p": 1, "min_p": 0}, {"typical_p": 0.5}])
def test_extreme_logits_are_usable(llm, keywords):
    def extreme(ids, logits):
        return np.where(np.arange(len(logits)) == B, 1e300, -1e300)

    assert llm.generate("a", max_tokens=2, logits_processor=extreme, **keywords).tokens == [B, B]


def test_grammars_and_bans_hold_against_a_processor(llm):
    def prefers_b(ids, logits):
        return 100.0 * (np.arange(len(logits)) == B)

    assert llm.generate("x", grammar='root ::= "a" [a-z]', logits_processor=prefers_b).text == "ab"
    assert B not in llm.generate("x", max_tokens=3, logit_bias={B: -np.inf}, logits_processor=prefers_b).tokens


@pytest.mark.parametrize(
    ("processor", "kind", "message"),
    [
        (lambda ids, logits: 1 / 0, ZeroDivisionError, "division"),
        (lambda ids, logits: sys.exit(3), seamline.SeamlineError, "SystemExit"),
        (lambda ids, logits: next(iter(())), seamline.SeamlineError, "StopIteration"),
        (lambda ids, logits: None, seamline.OptionError, "returned None"),
        (lambda ids, logits: np.append(logits, 1e9), seamline.OptionError, "of shape"),
        (lambda ids, logits: logits * np.nan, seamline.OptionError, "token 0 nan"),
        (lambda ids, logits: logits + np.inf, seamline.OptionError, "token 0 inf"),
        (only(), seamline.OptionError, "leaves no token"),
    ],
)
def test_a_bad_processor_fails_only_its_own_request(llm, processor, kind, message):
    keywords = {"max_tokens": 40, "seed": 0, "logits_processor": only(A, B)}
    expected, neighbour = llm.generate("x", **keywords).text, llm.stream("x", **keywords)
    first = next(neighbour)
    with pytest.raises(kind, match=message):
        list(llm.stream("y", logits_processor=processor, logit_bias={A: 1}, max_tokens=2))
    assert first + "".join(neighbour) == expected


class Place(BaseModel):
    city: Literal["Oslo"]


class Trip(BaseModel):
    to: Place
    days: int = Field(ge=2, le=2)


class Nowhere(Place):
    @field_validator("city")
    @classmethod
    def refuse(cls, city):
        raise ValueError("too cold")


def test_a_model_as_the_schema_gives_an_instance(llm):
    trip = Trip(to=Place(city="Oslo"), days=2)
    assert llm.chat(user("?"), response_format=Trip, seed=0).parsed == trip
    assert llm.generate("?", json_schema=Trip, seed=0).parsed == trip
    assert list(llm.stream_events(user("?"), json_schema=Trip, seed=0))[-1].parsed == trip
    assert llm.generate("?", json_schema={"const": 1}).parsed is None


@pytest.mark.parametrize(("model", "most", "message"), [(Place, 3, "cut off after 3"), (Nowhere, None, "too cold")])
def test_a_reply_that_is_no_instance_keeps_its_text(llm, model, most, message):
    reply = llm.chat(user("?"), response_format=model, max_tokens=most, seed=0)
    assert reply.text.lstrip().startswith("{")
    with pytest.raises(seamline.ParseError, match=message):
        _ = reply.parsed


def weather(city: "str", days: Annotated[int, Field(description="How far ahead.", ge=1)] = 1) -> None:
    """Look up the weather.

    Args:
        city: Its name in English.
    """
    raise AssertionError("Only the caller runs a tool.")


def test_a_function_is_described_by_its_signature_and_docstring(tmp_path):
    properties = {
        "city": {"type": "string", "description": "Its name in English."},
        "days": {"type": "integer", "description": "How far ahead.", "minimum": 1, "default": 1},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    described = {"name": "weather", "description": "Look up the weather.", "parameters": parameters}
    assert function_tool(weather) == {"type": "function", "function": described}
    model, tokenizer = write_scripted(tmp_path)
    with seamline.load(model, tokenizer=tokenizer, threads=1, context=512) as llm:
        calls = llm.chat(user("?"), tools=[weather], temperature=0).tool_calls
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"city": "Oslo"}, {"city": "Tromsø"}]


class Clock:
    def now(self): ...
    def untyped(self, zone): ...
    def starred(self, *zones: str): ...
    def opaque(self, other: subprocess.Popen): ...
    def undefined(self, other: "Absent"): ...  # noqa: F821


def test_a_method_without_parameters_or_docstring_is_a_tool():
    described = function_tool(Clock().now)["function"]
    assert (described["name"], described["description"], described["parameters"]["properties"]) == ("now", "", {})


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (Clock().untyped, "`zone` of the tool untyped has no type"),
        (Clock().starred, "cannot be passed by its name"),
        (Clock().opaque, "opaque cannot be described.*Popen"),
        (Clock().undefined, "undefined cannot be described.*Absent"),
        (lambda: 1, "not a named"),
        (partial(weather, days=2), "not a named"),
    ],
)
def test_what_cannot_be_described_is_refused(llm, tool, message):
    with pytest.raises(seamline.OptionError, match=message):
        llm.chat(user("?"), tools=[tool])


def test_pydantic_is_not_imported_for_those_who_do_not_use_it():
    script = "import sys, seamline.cli.run, seamline.engine.loading; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "seamline.engine.llm" in modules and not {"pydantic", "docstring_parser", "prompt_toolkit"} & set(modules)


def test_keywords_of_llama_cpp_python_name_ours(tiny):
    with pytest.raises(seamline.OptionError, match=r"(?s)'n_ctx'.*`context`.*'n_gpu_layers'.*`gpu_layers`"):
        seamline.load(tiny, n_ctx=64, n_gpu_layers=-1)
    with pytest.raises(TypeError, match=r"'model_path'.*`model`"):
        seamline.plan(model_path=tiny)
    assert seamline.plan(model=tiny, flash_attn=True, devices="reference").fits
    ours = {*SAMPLING_KEYWORDS, *TURN_KEYWORDS, *(each.name for each in fields(Options))}
    assert ours & REMEDIES.keys() == {"seed"}
