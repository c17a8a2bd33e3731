import math

import numpy as np
import pytest
from text_support import folder_file, gguf_file

from seamline.errors import ModelFileError, OptionError, SeamlineWarning
from seamline.text import Sampling, recommended_sampling, resolve_sampling


def test_the_caller_overrides_the_model_which_overrides_llama_cpp():
    sampling = resolve_sampling({"temperature": 0.6, "top_k": 20}, {"temperature": 0, "top_k": None})
    assert (sampling.temperature, sampling.top_k) == (0, 20)
    plain = resolve_sampling({}, {})
    assert (plain.temperature, plain.top_k, plain.top_p, plain.min_p) == (0.8, 40, 0.95, 0.05)
    assert (plain.repeat_penalty, plain.repeat_last_n, plain.max_tokens) == (1, 64, None)


def test_usual_spellings_of_a_value_are_equal():
    loose = Sampling(stop="END", logit_bias={"7": 1}, top_k=np.int64(3), top_p=np.float32(0.5))
    assert loose == Sampling(stop=["END"], logit_bias={7: 1.0}, top_k=3, top_p=0.5)
    assert loose.stop == ("END",)


@pytest.mark.parametrize(
    ("keyword", "values"),
    {
        "max_tokens": [-1, 1.5, "3", True],
        "temperature": [-0.1, math.nan, math.inf, "0.7", None],
        "top_k": [-1, 0.5],
        "top_p": [-0.1, 1.1, math.nan],
        "min_p": [2],
        "typical_p": [2],
        "xtc_probability": [2],
        "xtc_threshold": [-1],
        "repeat_penalty": [0, -1],
        "presence_penalty": [math.nan, -math.inf],
        "frequency_penalty": [math.inf],
        "repeat_last_n": [-2],
        "seed": [-1, 0.5],
        "stop": ["", ["a", ""], [1], 5],
        "ignore_eos": ["yes"],
        "logit_bias": [[1]],
    }.items(),
)
def test_a_bad_value_is_named_with_what_is_allowed(keyword, values):
    for value in values:
        with pytest.raises(OptionError) as refusal:
            Sampling(**{keyword: value})
        assert str(refusal.value).startswith(f"{keyword} is {value!r}; it must be ")


@pytest.mark.parametrize("bias", [{-1: 1}, {"word": 1}, {1.5: 1}, {1: math.nan}, {1: math.inf}, {1: "2"}])
def test_a_bad_bias_is_refused(bias):
    with pytest.raises(OptionError, match="logit_bias"):
        Sampling(logit_bias=bias)


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [("temp", "mean 'temperature'"), ("max_new_tokens", "mean 'max_tokens'"), ("zzz", "top_k, top_p")],
)
def test_an_unknown_keyword_gets_a_suggestion(keyword, hint):
    with pytest.raises(OptionError, match=f"'{keyword}'.*{hint}"):
        resolve_sampling({}, {keyword: None})


def test_both_containers_recommend_the_same():
    stored = {"temp": float(np.float32(0.7)), "top_k": 20, "penalty_repeat": float(np.float32(1.05)), "mirostat": 0}
    gguf = gguf_file({}, {f"general.sampling.{key}": value for key, value in stored.items()})
    config = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05, "top_p": None, "max_new_tokens": 9}
    expected = {"temperature": 0.7, "top_k": 20, "repeat_penalty": 1.05}
    assert recommended_sampling(gguf) == expected
    assert recommended_sampling(folder_file({"generation_config.json": config})) == expected
    assert recommended_sampling(folder_file({})) == {}


def test_an_unusable_recommendation_is_left_out_with_a_warning():
    with pytest.warns(SeamlineWarning, match="top_p=7"):
        assert recommended_sampling(folder_file({"generation_config.json": {"top_p": 7, "top_k": -1}})) == {"top_k": 0}
    with pytest.raises(
        ModelFileError, match=r"generation_config\.json of test-folder is damaged: its JSON is not valid"
    ):
        recommended_sampling(folder_file({"generation_config.json": "{"}))
