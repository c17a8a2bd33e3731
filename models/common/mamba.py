"""The Mamba-2 mixer, with its tensors' names and its keys."""

import math
from typing import Any

import numpy as np

from ...graph.builder import Builder
from ...graph.node import Node
from .checkpoint import Names, Source
from .layers import linear
from .params import Params
from .settings import Settings
from .step import Step
from .weights import Weights

_SHORTEST_STEP, _LONGEST_STEP = "ssm.time_step_limit.low", "ssm.time_step_limit.high"
"""Our own keys: llama.cpp has no such limits."""
_UNLIMITED = (math.inf, {"__float__": "Infinity"})
"""JSON has no infinity. Older configs have Python's word for it, and newer ones an object."""


def mamba2(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    """For each head, S ← exp(Δ·A)·S + Δ·B ⊗ x and y = SᵀC + D·x. The heads of a group share B and C."""
    p.require("ssm.dt_b_c_rms", False)
    inner, heads = p.integer("ssm.inner_size"), p.integer("ssm.time_step_rank")
    groups, state_size = p.integer("ssm.group_count"), p.integer("ssm.state_size")
    if inner % heads or heads % groups:
        p.refuse("ssm.time_step_rank", f"a divisor of the inner size, {inner}, and a multiple of the {groups} groups")
    widths = (inner, groups * state_size, groups * state_size)
    channels = sum(widths)

    z, xbc, dt = g.split(linear(g, w, "ssm_in", x, inner + channels + heads), inner, channels, heads)
    xbc = step.convolve(xbc, w.shaped("ssm_conv1d", channels, p.integer("ssm.conv_kernel")))
    bias = w.bias("ssm_conv1d")
    x, b, c = g.split(g.activation(xbc if bias is None else xbc + bias, "silu"), *widths)
    x, b, c = g.split_heads(x, inner // heads), g.split_heads(b, state_size), g.split_heads(c, state_size)

    dt = g.softplus(dt + w.shaped("ssm_dt.bias", heads))
    if any(limits := [p.number(key, 0) or None for key in (_SHORTEST_STEP, _LONGEST_STEP)]):
        dt = g.clamp(dt, *limits)
    y = step.recur(c, b, x, log_decay=dt * g.reshape(w.shaped("ssm_a", heads, 1), heads), beta=dt)
    y = (y + x * w.shaped("ssm_d", heads, 1)) * g.activation(g.split_heads(z, inner // heads), "silu")

    y, norm = g.merge_heads(y), w.shaped("ssm_norm", groups, inner // groups)
    eps = p.number("ssm.norm_epsilon", 0) or p.norm_eps
    if groups > 1:
        y = g.merge_heads(g.rms_norm(g.split_heads(y, inner // groups), norm, eps))
    else:  # with no reshape after it, the norm fuses into the projection
        y = g.rms_norm(y, g.reshape(norm, inner), eps)
    return linear(g, w, "ssm_out", y, p.width)


def mamba2_names(module: str) -> Names:
    """`module` is the mixer's name within a checkpoint's layer."""
    mixer = f"layers.{{layer}}.{module}"
    return {
        "blk.{layer}.ssm_in": f"{mixer}.in_proj",
        "blk.{layer}.ssm_conv1d": Source(f"{mixer}.conv1d", shape=lambda p: (-1, p.integer("ssm.conv_kernel"))),
        "blk.{layer}.ssm_dt": f"{mixer}.dt",
        "blk.{layer}.ssm_a": Source(f"{mixer}.A_log", shape=(-1, 1), function=lambda log: -np.exp(log)),
        "blk.{layer}.ssm_d": Source(f"{mixer}.D", shape=(-1, 1)),
        "blk.{layer}.ssm_norm": Source(f"{mixer}.norm", shape=lambda p: (p.integer("ssm.group_count"), -1)),
        "blk.{layer}.ssm_out": f"{mixer}.out_proj",
    }


def mamba2_settings(
    config: Settings, *, heads: int, inner: int, groups: int, state_size: int, taps: int
) -> dict[str, Any]:
    """Each family has its own names for the sizes. The config gives the limits of Δ."""
    keys: dict[str, Any] = {
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
        "ssm.group_count": groups,
        "ssm.state_size": state_size,
        "ssm.conv_kernel": taps,
    }
    match config.get("time_step_limit", [0, math.inf]):
        case [int() | float() as low, high] if high in _UNLIMITED and low >= 0:
            keys |= {_SHORTEST_STEP: float(low)} if low else {}
        case [int() | float() as low, int() | float() as high] if 0 <= low < high:
            keys |= {_SHORTEST_STEP: float(low), _LONGEST_STEP: float(high)}
        case _:
            config.refuse("time_step_limit", "two numbers that rise, from 0 or more")
    return keys
