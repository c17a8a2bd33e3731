"""A transformers model with random weights, large enough that a wrong convention shows in the logits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_MATRIX_GAIN = 1.5
_VECTOR_NOISE = 0.3
_DERIVED_BUFFERS = re.compile(r"inv_freq|mask|_cached|\.attn\.bias$")
"""Most such buffers are not saved, and so are never filled. Some older models save these."""
_SLOW_DECAY = {"A_log": -4.0, "dt_bias": 0.0}
"""A state then lasts some tens of tokens. As transformers sets these, most heads forget within a few."""


def model_class(config: Any) -> Any:
    """A model that also takes images need not be listed among the causal ones."""
    import transformers

    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = not causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def random_model(config: Any, seed: int = 0) -> Any:
    """transformers' own initialisation hides mistakes: its norms are 1, its biases 0 and its attention nearly flat."""
    import torch

    model = model_class(config).from_config(config, dtype=torch.float32)
    generator, saved = torch.Generator().manual_seed(seed), model.state_dict()
    buffers = [
        (name, buffer)
        for name, buffer in model.named_buffers()
        if name in saved and buffer.is_floating_point() and not _DERIVED_BUFFERS.search(name)
    ]
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *buffers):
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.copy_(noise * _MATRIX_GAIN / tensor.shape[-1] ** 0.5)
            else:  # around the neutral value, which is 0 for some norms and 1 for others
                tensor.copy_(_SLOW_DECAY.get(name.rpartition(".")[2], tensor.mean().round()) + noise * _VECTOR_NOISE)
    return model


def save_quietly(model: Any, folder: str) -> None:
    from transformers.utils import logging

    was_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model.save_pretrained(folder)
    finally:
        if was_shown:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


@contextmanager
def amplified(module: Any, gain: float) -> Iterator[None]:
    """Meanwhile the module's parameters are that much larger."""
    before = [(parameter, parameter.data) for parameter in module.parameters()]
    for parameter, data in before:
        parameter.data = data * gain
    try:
        yield
    finally:
        for parameter, data in before:
            parameter.data = data
