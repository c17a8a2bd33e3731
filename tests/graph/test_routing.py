"""Routing, composed of top-k and expressions, and the other builder methods that have a peer in torch or NumPy."""

import numpy as np
import pytest
import torch
import transformers
from op_cases import Maker, assert_close
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

import seamline
from seamline.graph.op_names import op_names

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "n_routed_experts": 24, "num_experts_per_tok": 5}
GROUPS = {"n_group": 6, "topk_group": 2, "routed_scaling_factor": 2.5}
ROUTERS = {
    "sigmoid, bias and groups": (
        lambda: DeepseekV3TopkRouter(transformers.DeepseekV3Config(**SIZES, **GROUPS)),
        {"gating": "sigmoid", "groups": (6, 2)},
    ),
    "sigmoid and bias, as they are": (
        lambda: DeepseekV3TopkRouter(
            transformers.DeepseekV3Config(**SIZES, **GROUPS | {"n_group": 1, "topk_group": 1}, norm_topk_prob=False)
        ),
        {"gating": "sigmoid", "renormalise": False},
    ),
    "softmax and groups": (
        lambda: DeepseekV2TopkRouter(
            transformers.DeepseekV2Config(**SIZES, **GROUPS, topk_method="group_limited_greedy")
        ),
        {"groups": (6, 2), "renormalise": False},
    ),
}


@pytest.mark.parametrize("devices", ["cpu", "reference"])
@pytest.mark.parametrize("kind", ROUTERS)
def test_routing_matches_transformers(kind, devices):
    router, settings, m = ROUTERS[kind][0](), ROUTERS[kind][1], Maker()
    logits = m.g.linear(m.floats(m.symbol("T", 50), 32, scale=0.2), m.weight(24, 32))
    router.weight.data = torch.tensor(m.weights["w0"], dtype=torch.float32)
    bias = m.weight(24) if hasattr(router, "e_score_correction_bias") else None
    if bias:
        router.e_score_correction_bias = torch.tensor(m.weights["w1"], dtype=torch.float32)
    chosen, weights = m.g.route(logits, 5, bias=bias, scale=2.5, **settings)
    graph = m.g.finish(chosen=chosen, weights=weights)
    assert {node.op.name for node in graph.nodes if node.inputs and not node.op.is_view} <= set(op_names())
    with seamline.compile(graph, m.weights, devices=devices, strict=True) as program, torch.no_grad():
        ours, (_, their_weights, their_choice) = program(**m.inputs), router(torch.tensor(m.inputs["x0"]))
    actual, wanted = np.zeros((2, 50, 24), np.float32)
    np.put_along_axis(actual, ours["chosen"], ours["weights"], -1)
    np.put_along_axis(wanted, their_choice.numpy(), their_weights.numpy(), -1)
    assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("devices", ["cpu", "reference"])
def test_products_match_float64(devices):
    m = Maker()
    g, x = m.g, m.floats(m.symbol("T", 5), 3, 8)
    stack, computed, other = m.weight(3, 4, 8), m.floats(3, 4, 8), m.floats(8, 6)
    graph = g.finish(stored=g.linear(x, stack, m.weight(3, 4)), computed=g.linear(x, computed), plain=x @ other)
    with seamline.compile(graph, m.weights, devices=devices, strict=True) as program:
        results, x = program(**m.inputs), m.inputs["x0"].astype(np.float64)
    assert_close(results["stored"], np.einsum("thc,hrc->thr", x, m.weights["w0"]) + m.weights["w1"], 1e-6)
    assert_close(results["computed"], np.einsum("thc,hrc->thr", x, m.inputs["x1"]), 1e-6)
    assert_close(results["plain"], x @ m.inputs["x2"], 1e-6)


def test_a_numpy_number_may_stand_on_the_left_and_an_exponent_be_any_number():
    m = Maker()
    x = abs(m.floats(4, 3)) + 0.5
    graph = m.g.finish(y=np.float32(2) * x**-2 + (np.float64(1) - x**0.5) + x**1.7 + (np.int64(1) < x))
    with seamline.compile(graph, devices="cpu") as program:
        x = np.abs(m.inputs["x0"]).astype(np.float64) + 0.5
        assert_close(program(**m.inputs)["y"], 2 * x**-2 + 1 - x**0.5 + x**1.7 + (x > 1), 1e-6)
