"""`check_architecture` passes right definitions, and says what is wrong with others."""

import copy

import pytest
import transformers
from guide import EXAMPLE, MYARCH
from tiny_gguf import write_tiny
from tiny_models import BUILT_IN, CONFIGS, MISTRAL3_ROPE, checkpoint, quick_for
from variants import LONGROPE

import seamline

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning", "ignore:.*declined")

OLMO2 = EXAMPLE.read_text("utf-8")
OWN_OP = """
import numpy as np
from dataclasses import dataclass
from seamline.graph import Op

@dataclass(frozen=True)
class Own(Op):
    def infer(self, x, *others):
        return x

    def evaluate(self, x, positions):
        return {}
"""
FEED_FORWARD = "gated_feed_forward(g, block, x)"


def config_of(name, **changes):
    return transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name] | changes))


def check(config, **options):
    return seamline.check_architecture(config, **{"devices": "cpu", **options})


def built_in(name):
    """Its file, as a plugin."""
    code = (EXAMPLE.parents[1] / "models" / f"{name}.py").read_text("utf-8")
    return code.replace("from ..graph", "from seamline.graph").replace("from . import", "from seamline.models import")


@pytest.mark.parametrize("name", quick_for(BUILT_IN, "llama", "qwen3moe", "lfm2", "gpt2"))
def test_each_built_in_architecture_passes(name):
    # With a looped layer tripled, one ulp in each weight moves transformers' own result by 4e-5.
    assert check(config_of(name)) < (1e-4 if name == "inkling2_loop" else 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"batch": 1}, {"tokens": [7]}, {"tokens": [7, 8, 9]}, {"context": 50}], ids=str
)
def test_a_right_plugin_passes(options):
    assert check(config_of("olmo2"), plugin=EXAMPLE, **options) < 1e-7


def test_rounding_that_the_options_ask_for_is_not_amplified():
    assert 1e-5 < check(config_of("qwen2"), quantize="q8_0", limit=0.05) < 0.05


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scale=p.head_size**-0.5", "scale=1 if w.index == 2 else 0.25", "is 2.*the attention .* self_attn"),
        ("scale=p.head_size**-0.5", "scale=1 if w.index == 3 else 0.25", "is 3.*the attention"),
        (FEED_FORWARD, 'gated_feed_forward(g, block, x, "relu")', "is 0.*the feed-forward .* mlp"),
        ('["post_ffw_norm"], p.norm_eps', '["post_ffw_norm"], 0.1', "is 0.*the norm .* post_feedforward_layernorm"),
        ("x = x + g.rms_norm(gated", "x = x * 0.9 + g.rms_norm(gated", "is 0.*added to the residual"),
        ("embed(g, p, w, step)", "embed(g, p, w, step) * 2", "The embedding differs"),
        ('["output_norm"], p.norm_eps', '["output_norm"], 1', "The final norm differs"),
        ("return output_logits", "return 1.1 * output_logits", "the last layer and the output head's input"),
    ],
)
def test_the_sub_layer_that_differs_is_named(old, new, message, plugin):
    with pytest.raises(seamline.GraphError, match=f"olmo2 differs from transformers: .*{message}"):
        check(config_of("olmo2", num_hidden_layers=4), plugin=plugin(OLMO2, old, new))


@pytest.mark.parametrize(
    ("value", "when"),
    [
        ("x * (1 + positions - np.arange(len(x), dtype=np.float32))[:, None]", "decodes step by step"),
        ("x * np.float32(1 + positions - positions[0] - np.arange(len(x)))[:, None]", "two sequences share its steps"),
    ],
    ids=["a step starts the sequence", "a step holds one sequence"],
)
def test_an_op_that_assumes_too_much_of_a_step_fails(value, when, plugin):
    code = OWN_OP.format(f"np.float32({value})") + OLMO2
    path = plugin(code, FEED_FORWARD, "gated_feed_forward(g, block, g.apply(Own(), x, step.positions))")
    with pytest.raises(seamline.GraphError, match=f"{when}.*is 0.*the feed-forward.*only attention may mix rows"):
        check(config_of("olmo2"), plugin=path, skip_passes=["drop_rows"])


def test_a_missing_clamp_fails(plugin):
    code = f"from seamline.models import *\n{MYARCH}".replace(
        '"myarch"',
        '"olmo", checkpoint=Checkpoint(["olmo"], settings=lambda c: decoder_settings(c.without("clip_qkv")))',
    )
    for old in ('g.rms_norm(x, block["attn_norm"], p.norm_eps)', 'g.rms_norm(x, block["ffn_norm"], p.norm_eps)'):
        code = code.replace(old, "g.apply(Own(), x, x)")
    norm = OWN_OP.format("(x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)")
    final = 'g.rms_norm(g.take_rows(x, step.output_rows), w["output_norm"], p.norm_eps)'
    path = plugin(norm + code, final, "g.apply(Own(), *[g.take_rows(x, step.output_rows)] * 2)")
    assert check(config_of("olmo2", model_type="olmo"), plugin=path) < 1e-6
    with pytest.raises(seamline.GraphError, match=r"values in layer 0 are large.*clamp.*the attention"):
        check(config_of("olmo2", model_type="olmo", clip_qkv=8.0), plugin=path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", soft_cap=cap", "", "values in layer 0 are large.*the attention"),
        ('p.number("final_logit_softcapping")', "None", "values in the output head are large.*look at the head"),
    ],
)
def test_a_missing_soft_cap_fails(old, new, message, plugin):
    config = config_of("gemma2", attn_logit_softcapping=200.0, final_logit_softcapping=60.0)
    with pytest.raises(seamline.GraphError, match=message):
        check(config, plugin=plugin(built_in("gemma2"), old, new))


SOLAR = """
from seamline.models import *

NAMES = {
    **DECODER_NAMES,
    **stacked_experts("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    **{f"blk.{{layer}}.ffn_{n}_shexp": f"layers.{{layer}}.mlp.shared_experts.{n}_proj" for n in ("gate", "up", "down")},
    "blk.{layer}.exp_probs_b": "layers.{layer}.mlp.gate.e_score_correction_bias",
}

def settings(config):
    keys = decoder_settings(config.with_values(intermediate_size=config.integer("moe_intermediate_size")))
    return keys | {"expert_count": config.integer("n_routed_experts"), "expert_used_count": 2}

@architecture("solar", checkpoint=Checkpoint(["solar_open"], NAMES, settings))
def build(g, p, w, step):
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        h = g.rms_norm(x, block["ffn_norm"], p.norm_eps)
        block.ignore("exp_probs_b")
        route = lambda logits, used: g.route(logits, used, gating="sigmoid", bias=block["exp_probs_b"])
        x = x + (mixture_of_experts(g, p, block, h, route=route) + gated_feed_forward(g, block, h, suffix="_shexp"))
    return output_logits(g, w, g.rms_norm(g.take_rows(x, step.output_rows), w["output_norm"], p.norm_eps))
"""


def test_an_ignored_buffer_fails(plugin):
    sizes = {"head_dim": 16, "moe_intermediate_size": 32, "n_routed_experts": 6, "num_experts_per_tok": 2}
    config = config_of("olmo2", model_type="solar_open", **sizes)
    assert check(config, plugin=plugin(SOLAR)) < 1e-6
    with pytest.raises(seamline.GraphError, match=r"is 0.*the feed-forward"):
        check(config, plugin=plugin(SOLAR, ', bias=block["exp_probs_b"]', ""))


def test_a_missing_clamp_in_the_experts_fails(plugin):
    unclamped = plugin(built_in("gpt_oss"), "g.clamp(gate, None, limit)", "gate")
    with pytest.raises(seamline.GraphError, match=r"values in layer 0 are large.*the feed-forward"):
        check(config_of("gpt-oss"), plugin=unclamped)


def test_a_query_scale_beyond_the_original_context_is_reached(plugin):
    config = config_of("mistral3", rope_parameters=MISTRAL3_ROPE | {"original_max_position_embeddings": 200})
    with pytest.raises(seamline.GraphError, match=r"first at token 20\d.*the attention"):
        check(config, plugin=plugin(built_in("mistral3"), "growth * ", "0 * "))


def test_a_long_window_is_reached(plugin):
    config = config_of("gemma2", sliding_window=300, max_position_embeddings=512)
    assert check(config) < 1e-5
    with pytest.raises(seamline.GraphError, match=r"first at token 30\d.*is 0.*the attention"):
        check(config, plugin=plugin(built_in("gemma2"), " window=window,", ""))


@pytest.mark.parametrize("span", ["short", "long"])
def test_both_of_longropes_factors_are_reached(span, plugin):
    config = config_of("phi3", **LONGROPE | {"original_max_position_embeddings": 160})
    assert check(config) < 1e-5
    wrong = f'return keys | {{"rope_factors_{span}": keys["rope_factors_{span}"] * 2}}\n\n\n@architecture'
    code = built_in("phi3").replace("    return {", "    keys = {")
    with pytest.raises(seamline.GraphError, match="the attention"):
        check(config, plugin=plugin(code, "\n\n@architecture", f"    {wrong}"))


def test_a_window_out_of_reach_gets_a_warning():
    with pytest.warns(seamline.SeamlineWarning, match="does not reach beyond 20000 tokens"):
        check(checkpoint("mistral", sliding_window=20000, max_position_embeddings=40000))


def test_what_transformers_cannot_run_is_refused(myarch, plugin, tmp_path):
    with pytest.raises(seamline.OptionError, match="`against`"):
        seamline.check_architecture(write_tiny(tmp_path / "a.gguf"))
    with pytest.raises(seamline.UnsupportedError, match="transformers cannot load"):
        check(myarch, plugin=plugin(MYARCH))
