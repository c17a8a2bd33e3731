"""Every route and field, on a tiny model. Replies are compared with those of the Python API."""

import json

import numpy as np
import pytest
from server_support import CHAT, COMPLETE, PRINTABLE, refusal, user

import seamline
from seamline.engine.chat_turn import SAMPLING_KEYWORDS
from seamline.server.fields.schemas import GenerationFields

SHORT = {"max_tokens": 24, "seed": 5, "logit_bias": PRINTABLE}
SHORT_KEYWORDS = SHORT | {"logit_bias": dict.fromkeys(map(int, PRINTABLE), -np.inf)}


def text_of(server, **fields):
    return server.ok(COMPLETE, **{"prompt": "Once", **SHORT, **fields})["choices"][0]["text"]


def content_of(server, **fields):
    return server.ok(CHAT, **{"messages": user("Hi"), **SHORT, **fields})["choices"][0]["message"]["content"]


def test_every_sampling_keyword_is_a_field():
    assert set(SAMPLING_KEYWORDS) <= GenerationFields.model_fields.keys()


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.7},
        {"typical_p": 0.2},
        {"top_n_sigma": 0.3},
        {"top_p": 0.01, "min_keep": 3},
        {"dynatemp_range": 0.7, "dynatemp_exponent": 0.5},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"repeat_penalty": 9, "repeat_last_n": 30},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"seed": 6},
        {"max_tokens": 3},
        {"grammar": 'root ::= [a-c]{5} "!"', "logit_bias": {}},
        {"json_schema": {"type": "boolean"}, "logit_bias": {}},
    ],
    ids=lambda setting: "+".join(setting),
)
def test_a_sampling_field_does_what_its_keyword_does(server, llm, setting):
    assert text_of(server, **setting) == llm.generate("Once", **SHORT_KEYWORDS | setting).text != text_of(server)
    assert content_of(server, **setting) == llm.chat(user("Hi"), **SHORT_KEYWORDS | setting).text


def test_other_spellings_of_fields(server):
    text = text_of(server)
    assert len(text) == 24
    assert text_of(server, max_tokens=None, max_completion_tokens=7) == text[:7]
    assert text_of(server, max_tokens=-1, n_predict=7) == text[:7]
    assert text_of(server, max_tokens=0) == ""
    assert text_of(server, top_k=-1) == text_of(server, top_k=0)
    assert text_of(server, seed=-7) == text_of(server, seed=-7) != text_of(server, seed=7)
    assert text_of(server, seed=-1) != text_of(server, seed=-1)
    assert text_of(server, logit_bias=[[int(token), False] for token in PRINTABLE]) == text
    seven = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    assert text_of(server, response_format=seven, logit_bias=None) == "7"
    assert text_of(server, user="u", mirostat=0, mirostat_tau=5, cache_prompt=True, stop=[""], suffix=None) == text


def test_stop_strings_and_end_tokens(server):
    text = text_of(server)
    for stop in (text[9:12], ["never", text[9:12]]):
        (choice,) = server.ok(COMPLETE, prompt="Once", stop=stop, **SHORT)["choices"]
        assert (choice["text"], choice["finish_reason"]) == (text[:9], "stop")
    ending = {"prompt": "Once", "max_tokens": 4, "logit_bias": {"257": 100}}
    assert server.ok(COMPLETE, **ending)["choices"][0]["finish_reason"] == "stop"
    assert server.ok(COMPLETE, **ending, ignore_eos=True)["choices"][0]["finish_reason"] == "length"


def test_several_prompts_with_several_choices(server, llm):
    ids = llm.tokenizer.encode("Twice upon")
    answer = server.ok(COMPLETE, prompt=["Once", ids], n=3, echo=True, **SHORT)
    wanted = [
        prompt + text_of(server, prompt=prompt, seed=5 + i) for prompt in ("Once", "Twice upon") for i in range(3)
    ]
    assert [(choice["index"], choice["text"]) for choice in answer["choices"]] == list(enumerate(wanted))
    assert len(set(wanted)) == 6
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["total_tokens"]) == (14, 14 + 6 * 24)

    streamed = [""] * 6
    for chunk in server.ok(COMPLETE, prompt=["Once", ids], n=3, echo=True, stream=True, **SHORT)[:-1]:
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == wanted


def test_a_stream_ends_with_usage_and_no_choices(server):
    fields = {"messages": user("Hi"), "stream": True, "max_completion_tokens": 9, "seed": 5, "logit_bias": PRINTABLE}
    first, *middle, finish, usage, done = server.ok(CHAT, **fields, stream_options={"include_usage": True})
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in middle) == content_of(server)[:9]
    assert (finish["choices"][0]["finish_reason"], finish["usage"]) == ("length", None)
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 9, "[DONE]")
    assert {(c["id"], c["object"]) for c in (first, *middle, finish, usage)} == {(first["id"], "chat.completion.chunk")}
    assert all(chunk["choices"] and "usage" not in chunk for chunk in server.ok(CHAT, **fields)[:-1])


def test_usage_counts_cached_tokens(server):
    def cached(prompt):
        return server.ok(COMPLETE, prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    before = server.metric("cached_tokens_total")
    assert cached("#" * 100) == 0
    assert 96 <= (again := cached("#" * 100 + " and more")) <= 100
    assert server.metric("cached_tokens_total") - before == again


def test_logprobs_are_the_log_softmax_of_the_logits(server, llm):
    fields = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 3, **SHORT}
    entries = server.ok(CHAT, **fields)["choices"][0]["logprobs"]["content"]
    prompt, reply = llm.tokenizer.encode_chat(user("Hi")), llm.chat(user("Hi"), **SHORT_KEYWORDS)
    logits = llm.logits(prompt + reply.tokens)[len(prompt) - 1 : -1].astype(np.float64)
    wanted = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == reply.text
    assert [entry["logprob"] for entry in entries] == pytest.approx(wanted[range(24), reply.tokens], abs=1e-4)
    tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]
    np.testing.assert_allclose(tops, -np.sort(-wanted)[:, :3], atol=1e-4)

    streamed = [chunk["choices"][0]["logprobs"] for chunk in server.ok(CHAT, **fields, stream=True)[:-1]]
    assert [entry for each in streamed if each for entry in each["content"]] == entries

    old = server.ok(COMPLETE, prompt=prompt, logprobs=0, **SHORT)["choices"][0]["logprobs"]
    assert old["token_logprobs"] == [entry["logprob"] for entry in entries]
    assert (old["tokens"], old["text_offset"]) == (list(reply.text), list(range(24)))
    assert old["top_logprobs"] == [{entry["token"]: entry["logprob"]} for entry in entries]


def test_echo_gives_the_logprobs_of_the_prompt(server, llm):
    prompt = "A long text, more than a step's rows of logits."
    ids = llm.tokenizer.encode(prompt)
    logits = llm.logits(ids)[:-1].astype(np.float64)
    wanted = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(len(logits)), ids[1:]]
    for new in (0, 1):
        fields = SHORT | {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": new}
        (choice,) = server.ok(COMPLETE, **fields)["choices"]
        scores = choice["logprobs"]
        assert choice["text"] == prompt + text_of(server, prompt=prompt, max_tokens=new) == "".join(scores["tokens"])
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][1 : len(ids)] == pytest.approx(wanted, abs=1e-4)
        assert all(map(choice["text"].startswith, scores["tokens"], scores["text_offset"]))
        streamed = [chunk["choices"][0]["logprobs"] for chunk in server.ok(COMPLETE, **fields, stream=True)[:-1]]
        assert [each for part in streamed if part for each in part["token_logprobs"]] == scores["token_logprobs"]


def test_repetition_penalty_looks_back_over_every_token(server):
    fields = {"prompt": "".join(map(chr, range(33, 80))) + " " * 64}
    text = text_of(server, **fields, repetition_penalty=9)
    assert (
        text
        == text_of(server, **fields, repeat_penalty=9, repeat_last_n=-1)
        != text_of(server, **fields, repeat_penalty=9)
    )


def test_openais_routes_need_no_prefix(server):
    assert server.ok("/chat/completions", messages=user("Hi"), **SHORT)["choices"][0]["message"][
        "content"
    ] == content_of(server)
    assert server.http.get("/models").json() == server.http.get("/v1/models").json()


def test_a_stream_of_any_bytes_equals_the_whole_reply(server):
    fields = {"prompt": "é", "seed": 1, "max_tokens": 300, "temperature": 2, "top_k": 0, "ignore_eos": True}
    whole = server.ok(COMPLETE, **fields)["choices"][0]["text"]
    assert not whole.isascii()
    assert "".join(chunk["choices"][0]["text"] for chunk in server.ok(COMPLETE, **fields, stream=True)[:-1]) == whole


def test_parts_and_template_variables_reach_the_prompt(server):
    plain = "<user>Hi\n<assistant>"
    assert content_of(server, messages=user([{"type": "text", "text": "Hi"}])) == text_of(server, prompt=plain)
    assert content_of(server, chat_template_kwargs={"mood": "glad"}) == text_of(server, prompt=plain + "glad")
    assert content_of(server, reasoning_effort="low") == text_of(server, prompt=plain + "low") != content_of(server)


def test_control_tokens_in_a_prompt_stay_text_unless_asked(server):
    def length(**fields):
        return server.ok(COMPLETE, prompt="a<|endoftext|>", max_tokens=1, **fields)["usage"]["prompt_tokens"]

    assert (length(), length(parse_special=True)) == (14, 2)


def test_tokenize_and_detokenize(server, llm):
    text = "the é<|endoftext|>"
    ids = server.ok("/tokenize", content=text)["tokens"]
    assert ids == llm.tokenizer.encode(text, special=True)
    assert server.ok("/tokenize", content=text, parse_special=False)["tokens"] == llm.tokenizer.encode(text) != ids
    pieces = server.ok("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [entry["piece"] for entry in pieces] == ["th", "e", " ", [0xC3], [0xA9], "<|endoftext|>"]
    assert server.ok("/detokenize", tokens=ids) == {"content": text}


def test_health_models_and_plan(server, tiny):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert [model.id for model in server.openai().models.list()] == ["tiny.gguf"]
    assert server.openai().models.retrieve("tiny.gguf").max_model_len == 512
    assert refusal(server.http.get("/v1/models/other"))[:2] == (404, "model_not_found")
    planned, served = seamline.plan(tiny, parallel=4, threads=1).to_dict(), server.http.get("/plan").json()
    for device in (*served["devices"], *planned["devices"]):
        del device["budget"]  # free memory comes and goes
    assert served == json.loads(json.dumps(planned))


def test_metrics_count_requests_and_tokens(server):
    def counts():
        requests = [server.metric("requests_total", route=COMPLETE, status=status) for status in ("200", "400")]
        names = ("prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count", "reply_seconds_count")
        return np.array([*requests, *map(server.metric, names)])

    before = counts()
    text_of(server)
    server.post(COMPLETE, prompt="")
    assert (counts() - before).tolist() == [1, 1, 4, 24, 1, 1]


def test_whole_numbers_may_have_a_point_and_foreign_fields_may_be_off(server):
    order = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    off = {"repetition_penalty": 1.0, "typ_p": 1, "top_a": 0, "min_tokens": 0, "samplers": order}
    assert text_of(server, max_tokens=7.0, seed=5.0, top_k=40.0, n=1.0, **off) == text_of(server)[:7]
    for wrong in ({"max_tokens": 7.5}, {"samplers": order[::-1]}):
        assert refusal(server.post(COMPLETE, prompt="a", **wrong))[0] == 400


def test_a_model_that_does_not_know_tools_is_required_to_make_only_one_call(server):
    tools = [{"type": "function", "function": {"name": "f"}}]
    restless = {"messages": user("Hi"), "logit_bias": {"257": -100}, "max_tokens": 160, "temperature": 0}
    (choice,) = server.ok(CHAT, tools=tools, tool_choice="required", **restless)["choices"]
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "tool_calls")
