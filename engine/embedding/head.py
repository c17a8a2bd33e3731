"""An embedder's graph: an architecture's layers over packed texts, then pooling, dense layers and a classifier."""

from collections.abc import Callable
from itertools import count, takewhile

from ...errors import GraphError, UnsupportedError
from ...graph.builder import Builder
from ...graph.matmuls import Linear
from ...graph.node import Node
from ...graph.types import Symbol
from ...models.common.layers import linear
from ...models.common.packed_step import PackedStep
from ...models.common.params import Params
from ...models.common.registry import Architecture
from ...models.common.step import OUTPUTS, Step, StepLimits
from ...models.common.weights import Weights
from .recipe import DENSE_ACTIVATIONS, LABELS, YES_AND_NO, Recipe

SHARES, KEPT = "pooling_shares", "dimensions"
"""Inputs: each token's weight in each text's mean, and how many of a vector's numbers count when it is normalised."""
VECTORS, UNIT_VECTORS, SCORES = "vectors", "unit_vectors", "scores"

ACTIVATIONS: dict[str, Callable[[Builder, Node], Node]] = {
    "identity": lambda g, x: x,
    "tanh": Builder.tanh,
    "sigmoid": Builder.sigmoid,
    "relu": lambda g, x: g.activation(x, "relu"),
    "gelu": lambda g, x: g.activation(x, "gelu"),
    "silu": lambda g, x: g.activation(x, "silu"),
}


def build_embedder(
    architecture: Architecture, recipe: Recipe, g: Builder, p: Params, w: Weights, limits: StepLimits
) -> tuple[Step, dict[str, Node]]:
    p.get("attention.causal")  # the recipe has applied it
    step = PackedStep(g, limits, causal=recipe.causal, wants_all_rows=recipe.pooling == "mean")
    x = architecture.result(g, p, w, step)
    if not architecture.encoder:
        x = _before_the_logits(x)
    w.ignore("output")
    if recipe.pooling == "mean":  # other texts add exact zeros, so they leave no trace in the bits
        x = g.matmul(g.input(SHARES, [Symbol(OUTPUTS, limits.outputs), step.tokens.shape[0]]), x)
    if recipe.purpose == "reranking":
        return step, {SCORES: _score(g, p, w, x)}
    x = _dense_layers(g, p, w, x)
    kept = g.where(g.column_index(x) < g.input(KEPT, [1]), x, 0)
    return step, {VECTORS: x, UNIT_VECTORS: kept / g.maximum(g.sqrt(g.sum(kept * kept)), 1e-12)}


def _before_the_logits(logits: Node) -> Node:
    """What the output matrix multiplies. All that follows is dead, and is pruned."""
    nodes = [logits]
    for node in nodes:
        if isinstance(node.op, Linear):
            return node.inputs[0]
        nodes += [x for x in node.inputs if x not in nodes]
    raise GraphError("its logits must come from a matrix, whose input is the embedding")


def _dense_layers(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    names = list(takewhile(w.__contains__, (f"dense_{number}" for number in count(2))))
    activations = p.choices(DENSE_ACTIVATIONS, list(ACTIVATIONS), ["identity"] * len(names))
    if len(activations) != len(names):
        p.refuse(DENSE_ACTIVATIONS, f"an activation for each of {len(names)} dense layers")
    for name, activation in zip(names, activations, strict=True):
        x = ACTIVATIONS[activation](g, linear(g, w, name, x))
    return x


def _score(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    if "cls" not in w and "cls.output" not in w:
        raise UnsupportedError(f"{p.source} is a reranker without its classifier. Convert it again from its folder.")
    if "cls" in w:
        p.require("classifier.activation", *ACTIVATIONS)
        x = ACTIVATIONS[p.get("classifier.activation", "tanh")](g, linear(g, w, "cls", x))
    if "cls.output" in w:
        x = linear(g, w, "cls.output", x, 1 if len(w["cls.output"].shape) == 1 else None)
    labels = x.type.bounds[-1]
    if labels == 2 and p.get(LABELS) == YES_AND_NO:
        return g.slice(x, 0, 1) - g.slice(x, 1, 2)
    if labels > 1:
        raise UnsupportedError(
            f"{p.source} is a classifier with {labels} labels, but a reranker gives one score. "
            "Use a cross-encoder, or pass --pooling to embed with its layers."
        )
    return x
