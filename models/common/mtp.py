"""Multi-token prediction: a block after the last, which guesses the token after the next."""

from collections.abc import Callable

from ...graph.builder import Builder
from ...graph.node import Node
from .checkpoint import Names
from .layers import embed, linear, output_logits
from .params import Params
from .step import Step
from .weights import Weights

Layer = Callable[[Builder, Params, Weights, Step, Node], Node]
DEEPSEEK_MTP_NAMES: Names = {
    f"blk.{{layer}}.nextn.{name.replace('.', '_')}": f"layers.{{layer}}.{name}"
    for name in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head")
}
"""For checkpoints that hold the block as one more layer."""


def multi_token_prediction(g: Builder, p: Params, w: Weights, step: Step, x: Node, layer: Layer) -> None:
    """Lets `--draft mtp` work, and adds nothing without it. `x` leaves the last layer; `layer` builds one more."""
    if not step.mtp:
        return
    block = w.block_after_last()
    own_table = block.get("nextn.embed_tokens")
    tokens = g.take_rows(own_table, step.tokens) if own_table else embed(g, p, w, step)
    g.layer = p.layers - 1  # it goes to that layer's device
    hidden = g.rms_norm(x, w["output_norm"], p.norm_eps)
    previous = step.previous_hidden(hidden, _delay(g, block.shaped("nextn.hnorm", p.width)))
    joined = [g.rms_norm(v, block[f"nextn.{n}norm"], p.norm_eps) for n, v in (("e", tokens), ("h", previous))]
    x = layer(g, p, block, step, linear(g, block, "nextn.eh_proj", g.concat(joined), p.width))
    g.layer = None
    x = g.rms_norm(x, block.get("nextn.shared_head_norm") or w["output_norm"], p.norm_eps)
    own_head = "nextn.shared_head_head" in block
    step.predict(hidden, x, linear(g, block, "nextn.shared_head_head", x) if own_head else output_logits(g, w, x))


def _delay(g: Builder, vector: Node) -> Node:
    """The taps 1, 0 for each of the vector's channels."""
    column = g.reshape(vector, *vector.shape, 1)
    return 1 - g.column_index(g.concat([column, column]))
