"""The vision transformer that the towers share, and its weights."""

from collections.abc import Callable, Iterator
from dataclasses import field, replace

from ...graph import Builder, Node
from ...graph.record import record
from ..common.checkpoint import Names, Source, Values
from ..common.layers import feed_forward, layer_norm, linear, query_key_value
from ..common.params import Params
from ..common.weights import Weights
from .params import TowerParams
from .patches import Patches

TOWER_KEY = "vision."
"""Sets a tower's weights apart from its language model's."""


@record
class TowerWeights(Weights):
    """By their GGUF names, without the `v.` at the start."""

    constants: dict[str, Values] = field(default_factory=dict)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator["TowerWeights"]:
        """Their nodes belong to no layer, since a plan's layers are the language model's."""
        return (replace(self, _index=index) for index in range(self.params.layers)[start:stop])

    def constant(self, name: str, values: Values) -> Node:
        """A weight that the hyper-parameters imply."""
        self.constants[name] = values
        return self._builder.weight(TOWER_KEY + name, values.shape)

    def _node(self, key: str) -> Node | None:
        kind = self._tensors.get(key)
        return None if kind is None else self._builder.weight(TOWER_KEY + key, kind.shape, kind.dtype)


def flat_filters(p: Params) -> tuple[int, int]:
    """A convolution whose stride is its size is a matrix."""
    return p.width, -1


SIGLIP_NAMES: Names = {
    "patch_embd": Source("embeddings.patch_embedding", shape=flat_filters),
    "position_embd": "embeddings.position_embedding",
    "post_ln": "post_layernorm",
    "blk.{layer}.ln1": "encoder.layers.{layer}.layer_norm1",
    "blk.{layer}.ln2": "encoder.layers.{layer}.layer_norm2",
    **{f"blk.{{layer}}.attn_{n}": f"encoder.layers.{{layer}}.self_attn.{n}_proj" for n in ("q", "k", "v", "out")},
    "blk.{layer}.ffn_up": "encoder.layers.{layer}.mlp.fc1",
    "blk.{layer}.ffn_down": "encoder.layers.{layer}.mlp.fc2",
}


def layer(
    g: Builder, p: TowerParams, w: Weights, patches: Patches, x: Node, rotate: Callable[[Node], Node] = lambda x: x
) -> Node:
    q, k, v = query_key_value(g, p, w, layer_norm(g, w, "ln1", x))
    attended = patches.attend(rotate(q), rotate(k), v, p.head_size**-0.5)
    x = x + linear(g, w, "attn_out", g.merge_heads(attended), p.width)
    return x + feed_forward(g, w, layer_norm(g, w, "ln2", x), "gelu_tanh")


def siglip(g: Builder, p: TowerParams, w: TowerWeights, patches: Patches) -> Node:
    """For square pictures of one size, with a learned position for each patch."""
    positions = g.take_rows(
        w.shaped("position_embd", p.side**2, p.width), patches.each("index", lambda grid: grid.index)
    )
    x = linear(g, w, "patch_embd", patches.pixels, p.width) + positions
    for block in w.blocks():
        x = layer(g, p, block, patches, x)
    return layer_norm(g, w, "post_ln", x)
