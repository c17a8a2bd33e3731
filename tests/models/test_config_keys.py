"""A key of a config that changes the mathematics is used or refused."""

import dataclasses
import json

import numpy as np
import pytest
import transformers
from guide import MYARCH
from model_edits import edited_checkpoint, exact_logits
from tiny_models import BUILT_IN, checkpoint, expected_logits
from variants import GLOBAL, LOCAL

import seamline
from seamline.engine.loading import describe
from seamline.models import Settings
from seamline.models.common.unread_keys import Watched, unread_keys_fault
from seamline.options import Options

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")


@pytest.fixture
def renamed(tmp_path):
    """Makes a checkpoint into one of `myarch`."""

    def make(source, **keys):
        return edited_checkpoint(source, tmp_path / "a", config=lambda c: c.update(keys, model_type="myarch"))

    return make


def with_settings(plugin, function):
    mapping = f'"myarch", checkpoint=Checkpoint(["myarch"], settings=lambda config: {function})'
    return plugin(f"from seamline.models import Checkpoint, decoder_settings\n{MYARCH}", '"myarch"', mapping)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"sliding_window": 9}),
        ("mistral", {"sliding_window": 9, "head_dim": 16, "layer_types": [LOCAL, GLOBAL]}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 1}),
    ],
)
def test_a_plugin_gets_the_windows(name, changes, renamed, plugin):
    source = checkpoint(name, **changes)
    np.testing.assert_allclose(exact_logits(renamed(source), plugin=plugin(MYARCH)), expected_logits(source), atol=1e-3)


@pytest.mark.parametrize("key", ["layer_norm_eps", "norm_eps", "layer_norm_epsilon", "norm_epsilon"])
def test_a_plugin_gets_the_epsilon_under_any_name(key, renamed, plugin):
    source = checkpoint("mistral", rms_norm_eps=0.05)
    folder = renamed(source, rms_norm_eps=None, **{key: 0.05})
    np.testing.assert_allclose(exact_logits(folder, plugin=plugin(MYARCH)), expected_logits(source), atol=1e-3)


def test_a_window_that_attention_ignores_is_refused_once_it_matters(renamed, plugin):
    folder = renamed(checkpoint("mistral", sliding_window=64))
    unwindowed = "seamline.models.cached_attention(g, step, *[g.split_heads(x, 16)] * 3, scale=1)"
    path = plugin(MYARCH, "self_attention(g, p, block, step, g.rms_norm", f"{unwindowed} + (g.rms_norm")
    with pytest.raises(seamline.GraphError, match=r"sliding window of 64 tokens.*window=p\.window"):
        seamline.plan(folder, plugin=path, devices="cpu", context=65)
    assert seamline.plan(folder, plugin=path, devices="cpu", context=64).fits


@pytest.mark.parametrize(
    "keys",
    [
        {"attn_logit_softcapping": 50.0},
        {"clip_qkv": 8},
        {"residual_multiplier": 0.2},
        {"hidden_activation": "gelu"},
        {"attention_chunk_size": 64},
        {"no_rope_layers": [1, 0]},
        {"use_parallel_residual": True},
        {"norm_topk_prob": False},
        {"attention_multiplier": 1.0},
        {"scale_embedding": True},
        {"use_rope": False},
        {"position_embedding_type": "nope"},
        {"do_layer_norm_before": False},
        {"rope_parameters": {"llama_4_scaling_beta": 0.1}},
        {"rope_parameters": {LOCAL: {"rope_theta": 100.0}}},
    ],
    ids=json.dumps,
)
def test_a_key_that_nothing_reads_is_refused(keys, renamed, plugin):
    (key,) = keys
    with pytest.raises(
        seamline.UnsupportedError, match=rf"({key}|beta|theta) is .*changes the mathematics.*`settings`"
    ):
        seamline.plan(renamed(checkpoint("mistral"), **keys), plugin=plugin(MYARCH))


def test_an_unknown_kind_of_attention_is_refused(renamed, plugin):
    with pytest.raises(seamline.ModelFileError, match=r"layer_types is \['chunked_attention'"):
        seamline.plan(renamed(checkpoint("mistral"), layer_types=["chunked_attention", GLOBAL]), plugin=plugin(MYARCH))


def test_keys_of_no_effect_pass(renamed, plugin):
    keys = {"clip_qkv": None, "logit_scale": 1.0, "rope_interleaved": False, "mtp_loss_scaling_factor": 0.1}
    keys |= {"scale_embedding": False, "use_rope": True, "position_embedding_type": "rope"}
    folder = renamed(checkpoint("mistral", fresh=True), **keys, max_window_layers=2, is_llama_config=True)
    assert not seamline.plan(folder, plugin=plugin(MYARCH), devices="cpu").warnings


@pytest.mark.parametrize(
    ("function", "warns"),
    [
        ("decoder_settings(config)", True),
        ("decoder_settings(config.with_defaults(clip_qkv=1))", True),
        ("decoder_settings(config.without('clip_qkv'))", False),
        ("decoder_settings(config) | {'limit': config.number('clip_qkv')}", False),
        ("decoder_settings(config) | {'limit': config.values['clip_qkv']}", False),
    ],
)
def test_with_a_settings_function_an_unread_key_gets_a_warning(function, warns, renamed, plugin):
    folder = renamed(checkpoint("mistral"), clip_qkv=8.0)
    warnings = seamline.plan(folder, plugin=with_settings(plugin, function), devices="cpu").warnings
    assert ["clip_qkv is 8.0" in each for each in warnings] == [True] * warns


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_architecture_reads_each_such_key_that_transformers_defines(name):
    model = describe(checkpoint(name, fresh=True), Options(), download=False)
    defined = dataclasses.fields(transformers.CONFIG_MAPPING[model.file.metadata["model_type"]])
    of_classifiers = {"summary_activation"}
    config = Watched(model.file.metadata)
    config.update({field.name: 3 for field in defined if field.name not in config.keys() | of_classifiers})
    config.update(model.file.metadata | config.sections)
    model.architecture.checkpoint.settings(Settings(config, name))
    assert unread_keys_fault(config) is None
