"""Inkling-2 with a core of layers that runs several times.

Each pass starts from the same input. It learns of the pass before by messages, which are gated into each sub-layer.
"""

from functools import partial
from typing import Any

from ..graph import Builder, Node
from . import Checkpoint, Names, Params, Settings, Source, Step, Weights, architecture, inkling2, linear
from .inkling2 import LAYER, layer, normed, over_depth

PARTS = {"q": ("attn", "q"), "k": ("k", "k"), "v": ("v", "v"), "ffn": ("mlp", "mlp")}
GATES = {"down": "down_proj", "gain": "message_gate_proj", "forget": "forget_gate_proj"}
MOST_PASSES = 64


def core_of(p: Params) -> range:
    return range(p.integer("loop.start"), p.integer("loop.end"))


def own_queries(p: Params, index: int) -> list[int]:
    core = core_of(p)
    return [4 * core.index(index) + part for part in range(4)] if index in core else []


def paired_queries(p: Params, index: int) -> list[int]:
    """One tensor has each layer's pair for q and ffn, and the other its pair for k and v."""
    core = core_of(p)
    return [2 * core.index(index) + row for row in (0, 2 * len(core), 2 * len(core) + 1, 1)] if index in core else []


NAMES: Names = {
    **inkling2.NAMES,
    **{
        f"blk.{{layer}}.loop_{part}_ctrl_{gate}": [
            f"{LAYER}.controllers.{old}.{gate}_weight",
            f"{LAYER}.{new}_message_gate.{matrix}",
        ]
        for part, (old, new) in PARTS.items()
        for gate, matrix in GATES.items()
    },
    "blk.{layer}.loop_msg_query": [
        Source(
            "middle_cycle_cross_pass_queries",
            stacked_with=["middle_cycle_cross_pass_kv_queries"],
            shape=lambda p: (4 * len(core_of(p)), p.width),
            layer_rows=paired_queries,
        ),
        Source("message_input.query", shape=lambda p: (4 * len(core_of(p)), p.width), layer_rows=own_queries),
    ],
}
LOOP = {  # GGUF's key: that in `loop_config`, the one that it overrides, and the default
    "loop.start": ("core_start", "loop_layer_index_start", 6),
    "loop.end": ("core_end", "loop_layer_index_end", 18),
    "loop.count": ("num_passes", "loop_num_passes", 3),
    "loop.gate_rank": ("gate_rank", "loop_gate_rank", 64),
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config().with_defaults(swa_num_attention_heads=24, log_scaling_n_floor=8192)
    loop = config.section("loop_config")
    keys = {key: loop.integer(inner, config.integer(outer, default)) for key, (inner, outer, default) in LOOP.items()}
    # It says that the model was trained for several counts. llama.cpp runs a single pass of no other.
    return inkling2.settings(config) | keys | {"loop.varying": loop.flag("is_varloop", keys["loop.count"] == 1)}


CHECKPOINT = Checkpoint(["inkling2_loop", "inkling2_loop_text"], NAMES, settings, inkling2.PREFIXES, inkling2.IGNORED)


@architecture("inkling2_loop", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    core, passes, size = core_of(p), p.integer("loop.count", highest=MOST_PASSES), p.integer("attn_res.block_size")
    if core.start % size:
        p.refuse("loop.start", f"a multiple of the {size} layers in a block")
    if core.stop % size or not core.start < core.stop <= p.layers:
        p.refuse("loop.end", f"a multiple of the {size} layers in a block, above {core.start} and at most {p.layers}")

    x, finished = inkling2.first_input(g, p, w, step), list[Node]()
    for block in w.blocks(0, core.start):
        x, finished = layer(g, p, block, step, x, finished)
    entry, before = x, finished
    for block in w.blocks(core.start, core.stop):
        x, finished = layer(g, p, block, step, x, finished)
        for name in ("loop_msg_query", *(f"loop_{part}_ctrl_{gate}" for part in PARTS for gate in GATES)):
            block.ignore(name)  # a single pass gets no message
    for _ in range(1, passes):
        sent, last, x, finished = finished[len(before) + 1 :], x, entry, before
        for block in w.blocks(core.start, core.stop):
            sent = [*sent, normed(g, last)] if block.index == core.start else sent  # here, so that it has a layer
            messages = dict(zip(PARTS, over_depth(g, block, "loop_msg_query", sent, len(PARTS)), strict=True))
            x, finished = layer(g, p, block, step, x, finished, partial(with_message, g, block, messages))
    for block in w.blocks(core.stop):
        x, finished = layer(g, p, block, step, x, finished)
    return inkling2.head(g, p, w, step, x, finished)


def with_message(g: Builder, w: Weights, messages: dict[str, Node], part: str, x: Node) -> Node:
    p, message = w.params, messages[part]
    both = g.concat([g.rms_norm(each, None, p.norm_eps) for each in (x, message)])
    seen = linear(g, w, f"loop_{part}_ctrl_down", both, p.integer("loop.gate_rank"))
    gain, forget = (g.tanh(linear(g, w, f"loop_{part}_ctrl_{gate}", seen, p.width)) for gate in ("gain", "forget"))
    return (1 - forget) * x + gain * message
