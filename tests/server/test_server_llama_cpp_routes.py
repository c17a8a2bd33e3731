"""/completion, /infill, /props and /apply-template, against the Python API and the routes of OpenAI."""

import pytest
from gguf import GGUFWriter, TokenType
from server_support import CHAT, COMPLETE, PRINTABLE, refusal, started, user
from tokenizers.pre_tokenizers import ByteLevel

import seamline

SHORT = {"n_predict": 24, "seed": 5, "logit_bias": PRINTABLE}
MARKS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
PLUGIN = {
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()",
    "input_extra": [{"filename": "a.py", "text": "x = 1 <|fim_middle|>\n", "time": [1, 2]}],
    "prompt": "    re",
    "n_predict": 8,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 1000,
    "response_fields": ["content", "timings/prompt_n", "timings/absent", "truncated", "tokens_cached"],
}
"""The fields that llama.vim sends."""


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    writer = GGUFWriter(vocabulary := tmp_path_factory.mktemp("coder") / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(ByteLevel.alphabet()), "th", *MARKS])
    writer.add_token_types([TokenType.NORMAL] * 257 + [TokenType.CONTROL] * len(MARKS))
    writer.add_token_merges(["t h"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with started(tiny, "--tokenizer", vocabulary, "-t", 1, "-c", 128, "--strict") as server:
        server.tokenizer = seamline.load_tokenizer(vocabulary)
        yield server


def complete(server, **fields):
    return server.ok("/completion", **{"prompt": "Once", **SHORT, **fields})


def test_a_completion_whole_and_streamed(server, llm):
    wanted = server.ok(COMPLETE, prompt="Once", logprobs=2, **SHORT)["choices"][0]
    whole = complete(server, n_probs=2, return_tokens=True)
    assert whole["content"] == wanted["text"] == llm.tokenizer.decode(whole["tokens"])
    assert (whole["stop"], whole["stop_type"], whole["truncated"], whole["prompt"]) == (True, "limit", False, "Once")
    assert (whole["tokens_evaluated"], whole["tokens_predicted"], whole["tokens_cached"]) == (4, 24, 27)
    assert [each["logprob"] for each in whole["completion_probabilities"]] == wanted["logprobs"]["token_logprobs"]
    assert {len(each["top_logprobs"]) for each in whole["completion_probabilities"]} == {2}
    *parts, last = complete(server, stream=True, n_probs=2)
    assert "".join(part["content"] for part in parts) == whole["content"] and not any(part["stop"] for part in parts)
    assert [part["completion_probabilities"][0] for part in parts] == whole["completion_probabilities"]
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", 24)


def test_why_a_completion_stopped(server):
    text = complete(server)["content"]
    word = complete(server, stop=["never", text[9:12]])
    assert (word["content"], word["stop_type"], word["stopping_word"]) == (text[:9], "word", text[9:12])
    assert complete(server, logit_bias={"257": 100})["stop_type"] == "eos"
    assert complete(server, prompt="a" * 500, n_predict=-1)["truncated"]


def test_prompts_may_mix_ids_and_texts_and_be_several(server, llm):
    ids = llm.tokenizer.encode("Once")
    results = complete(server, prompt=["Once", ids, [ids[0], "nc", ids[-1]]], n_cmpl=2)
    wanted = [complete(server, seed=seed)["content"] for seed in (5, 6)] * 3
    assert [(each["index"], each["content"]) for each in results] == list(enumerate(wanted))
    for wrong in (7, [], [[]], [1.5], [[320]], [{"prompt_string": "a"}], ["a"] * 33, [1, "a" * 512]):
        assert refusal(server.post("/completion", prompt=wrong))[0] == 400


def test_no_tokens_at_all_still_fill_the_cache(server):
    assert complete(server, prompt="$" * 90, n_predict=0)["timings"]["prompt_n"] == 90
    assert complete(server, prompt="$" * 90)["timings"]["cache_n"] == 89


def test_samplers_that_are_not_named_are_off(server):
    text = complete(server, samplers=["top_k"], top_k=9)["content"]
    assert text == complete(server, top_k=9, top_p=1, min_p=0, temperature=1)["content"]
    assert text != complete(server, top_k=9)["content"]
    assert "this order" in refusal(server.post("/completion", prompt="a", samplers=["temperature", "top_k"]))[2]
    assert "needs top_k" in refusal(server.post("/completion", prompt="a", samplers=["infill"]))[2]


@pytest.mark.parametrize(
    ("limits", "wanted"),
    [
        ({}, "a\n  b\n\tc\nd"),
        ({"n_indent": 1}, "a\n  b\n\tc\n"),
        ({"n_indent": 2}, "a\n  b\n\t"),
        ({"t_max_predict_ms": 1e-6}, "a\n"),
    ],
)
def test_a_completion_of_code_ends_with_its_block_or_its_time(server, limits, wanted):
    assert complete(server, grammar='root ::= "a\\n  b\\n\\tc\\nd"', logit_bias={}, **limits)["content"] == wanted


def test_the_template_and_completion_together_are_a_chat(server):
    prompt = server.ok("/apply-template", messages=user("Hi"), chat_template_kwargs={"mood": "glad"})["prompt"]
    assert prompt == "<user>Hi\n<assistant>glad"
    chat = server.ok(CHAT, messages=user("Hi"), chat_template_kwargs={"mood": "glad"}, **SHORT)
    assert complete(server, prompt=prompt)["content"] == chat["choices"][0]["message"]["content"]
    assert len(server.ok("/apply-template", messages=user("a" * 600))["prompt"]) > 600


def test_props(server, template):
    props = server.http.get("/props").json()
    assert (props["total_slots"], props["model_path"], props["chat_template"]) == (4, "tiny.gguf", template.read_text())
    defaults = props["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["temperature"], defaults["params"]["n_predict"]) == (512, 0.8, -1)


def test_an_editors_request_is_served_in_full(coder):
    assert coder.ok("/infill", **PLUGIN).keys() == {"content", "timings/prompt_n", "truncated", "tokens_cached"}
    result = coder.ok("/infill", **PLUGIN | {"response_fields": []})
    assert result["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1 <|fim_middle|>\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n    re<|fim_suffix|>\nf()<|fim_middle|>"
    )
    spelled_out = len(coder.tokenizer.encode(result["prompt"], special=True)) + len("<|fim_middle|>") - 1
    assert (result["tokens_evaluated"], result["truncated"]) == (spelled_out, False)


def test_what_is_far_from_the_gap_gives_way_to_the_reply(coder):
    long = {"input_prefix": "a" * 200 + "b", "input_suffix": "c" + "d" * 200, "prompt": "", "n_predict": 25}
    result = coder.ok("/infill", **PLUGIN | long | {"response_fields": []})
    assert result["prompt"] == f"<|fim_prefix|>{'a' * 74}b<|fim_suffix|>c{'d' * 24}<|fim_middle|>"
    assert result["truncated"]
    assert refusal(coder.post("/infill", **PLUGIN | {"prompt": "a" * 200}))[1] == "context_length_exceeded"


def test_a_model_without_the_marks_refuses_to_infill(server):
    assert "no tokens for filling in the middle" in refusal(server.post("/infill", **PLUGIN))[2]


def test_strict_refuses_what_would_be_ignored(coder):
    assert "Did you mean temperature?" in refusal(coder.post(COMPLETE, prompt="a", temprature=0))[2]
    assert refusal(coder.post(COMPLETE, prompt="a", stream_options={"other": 1}))[:2] == (400, "unknown_parameter")
    coder.ok(COMPLETE, prompt="a", max_tokens=1, user="u", keep_alive="5m")
