"""Checks an architecture against transformers. Only this needs transformers and torch."""

import importlib.util
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import GraphError, OptionError, UnsupportedError
from ...graph.node import Graph
from ...options import Options
from ...scheduler.trials import DECODE
from ..llm import LLM
from ..loading import Location, describe, load
from .random_checkpoint import random_model

_USUAL_TOKENS = 128
_LAYER_TOLERANCE = 0.01
_EXACT = {"cache_type_k": "f32", "cache_type_v": "f32", "precision": "high"}

Array = NDArray[np.float32]


def check_architecture(
    model: Any,
    *,
    against: Location | None = None,
    tokens: Sequence[int] | None = None,
    limit: float = 0.0005,
    **options: Any,
) -> float:
    """The largest KL divergence from transformers of any token. Above `limit`, raises and names the layer at fault.

    `model` is a transformers config, which gets random weights, or anything that `load` takes. For a GGUF, `against`
    is the checkpoint that it was made from. The options are those of `load`.
    """
    if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
        raise UnsupportedError("check_architecture needs transformers and torch: pip install transformers torch.")
    from transformers import PreTrainedConfig

    if isinstance(model, PreTrainedConfig) and against is None:
        with tempfile.TemporaryDirectory() as folder:
            random_model(model).save_pretrained(folder)
            return check_architecture(folder, tokens=tokens, limit=limit, **options)
    if not isinstance(model, (str, os.PathLike)):
        raise OptionError(f"model is a {type(model).__name__}; it must be a path, a hub name, or a config on its own.")
    described = describe(model, Options.from_keywords(options), download=True)
    if described.file.container == "gguf" and against is None:
        raise OptionError(f"{model} is a GGUF file. Name the checkpoint that it was made from, with `against`.")
    count = min(_USUAL_TOKENS, described.params.trained_context) if tokens is None else len(tokens)
    # transformers picks LongRoPE's factors by the prompt's length, so the context must be that too.
    with load(model, **{"context": count or None, **_EXACT, **options}) as llm:
        if tokens is None:
            tokens = np.random.default_rng(0).integers(llm.logits([0]).shape[1], size=count).tolist()
        actual = llm.logits(tokens)
        expected, states = _run_transformers(against or model, tokens)
        # A converter may drop or add rows of padding at the end of the vocabulary.
        shared = min(actual.shape[1], expected.shape[1]) if against else None
        divergence = _divergence(expected[:, :shared], actual[:, :shared])
        if divergence.max() <= limit:
            return float(divergence.max())
        names = _layer_outputs(described.graph(DECODE, llm.plan.context, llm.plan.batch).graph)
        place = _first_difference(llm, tokens, names, states)
    raise GraphError(
        f"The architecture {described.architecture.name} differs from transformers: the KL divergence reaches "
        f"{divergence.max():.2g}, and is above {limit} first at token {np.argmax(divergence > limit)}. {place}"
    )


def _run_transformers(model: Location, tokens: Sequence[int]) -> tuple[Array, list[Array]]:
    """The logits, and the output of each layer but the last, which transformers gives only after the final norm."""
    import torch
    from transformers import AutoModelForCausalLM

    try:
        loaded = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise UnsupportedError(f"transformers cannot load {model}: {str(error).splitlines()[0]}") from None
    with torch.no_grad():
        result = loaded(torch.tensor([list(tokens)]), output_hidden_states=True)
    return result.logits[0].numpy(), [state[0].numpy() for state in result.hidden_states[1:-1]]


def _divergence(expected: Array, actual: Array) -> NDArray[np.float64]:
    if expected.shape != actual.shape:
        raise GraphError(f"The logits are {list(actual.shape)}, but transformers gives {list(expected.shape)}.")
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in np.array([expected, actual], np.float64))
    return np.asarray((np.exp(p) * (p - q)).sum(-1))


def _layer_outputs(graph: Graph) -> list[str]:
    return list({node.layer: node.name for node in graph.nodes if node.layer is not None and node.inputs}.values())


def _first_difference(llm: LLM, tokens: Sequence[int], names: Sequence[str], states: Sequence[Array]) -> str:
    values = llm.read(tokens, *names)
    for layer, (name, expected) in enumerate(zip(names, states, strict=False)):
        same_shape = values[name].shape == expected.shape
        if not same_shape or np.linalg.norm(values[name] - expected) > _LAYER_TOLERANCE * np.linalg.norm(expected):
            return f"The first layer whose output differs is {layer}, at the node {name}."
    return "Look at the last layer and the output head: no earlier layer differs by 1%."
