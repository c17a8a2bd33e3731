"""What transformers computes from a checkpoint, inside its layers too."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import UnsupportedError
from ..loading import Location
from .random_checkpoint import model_class

Array = NDArray[np.float32]

_SPANS = ("sliding_window", "attention_chunk_size", "floor_scale")
"""Keys of a config that give a number of tokens beyond which the mathematics changes."""


class Oracle:
    def __init__(self, checkpoint: Location) -> None:
        import torch
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
            self.model = model_class(config).from_pretrained(
                checkpoint, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            )
        except (OSError, ValueError, ImportError) as error:
            raise UnsupportedError(f"transformers cannot load {checkpoint}: {str(error).splitlines()[0]}") from None
        self.config = self.model.config.get_text_config()
        lists = (each for each in self.model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
        self.layers = next((list(each) for each in lists if len(each) == self.config.num_hidden_layers), [])
        self.head = self.model.get_output_embeddings()

    def spans(self) -> Iterator[int]:
        """The lengths that a prompt must exceed to show all of the mathematics."""
        yield from (span for key in _SPANS if isinstance(span := getattr(self.config, key, None), int) and span > 0)
        if self.rope_span:
            yield self.rope_span

    @property
    def rope_span(self) -> int | None:
        """The original context, if what lies beyond it is treated otherwise."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        changes = rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta")
        return rope.get("original_max_position_embeddings") if changes else None

    def scales_logits(self) -> Any:
        """The final norm, or else the head, whose matrix may be the embedding too."""
        norms = [each for each in self.model.get_decoder().children() if "Norm" in type(each).__name__]
        return norms[-1] if norms and list(norms[-1].parameters()) else self.head

    def logits(self, tokens: Sequence[int]) -> Array:
        import torch

        with torch.no_grad():
            return np.asarray(self.model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy())

    def values(self, tokens: Sequence[int], outputs: Mapping[Any, Any], inputs: Mapping[Any, Any]) -> dict[Any, Array]:
        """What these modules give or take, as [tokens, width], under the same keys and in the order of running."""
        found: dict[Any, Array] = {}

        def keep(key: Any, value: Any) -> None:
            value = value[0] if isinstance(value, tuple) and value else value
            if getattr(value, "shape", ())[-2:] == (len(tokens), self.config.hidden_size) and value.ndim <= 3:
                found[key] = value.reshape(len(tokens), -1).numpy().copy()

        with ExitStack() as hooks:
            for key, module in outputs.items():
                hooks.enter_context(module.register_forward_hook(lambda _, __, result, key=key: keep(key, result)))
            for key, module in inputs.items():
                hooks.enter_context(module.register_forward_pre_hook(lambda _, given, key=key: keep(key, given)))
            self.logits(tokens)
        return found
