"""A transformers model with random weights, large enough that a wrong convention shows in the logits."""

from typing import Any

_MATRIX_GAIN = 1.5
_VECTOR_NOISE = 0.3


def random_model(config: Any, seed: int = 0) -> Any:
    """transformers' own initialisation hides mistakes: its norms are 1, its biases 0 and its attention nearly flat."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * _MATRIX_GAIN / parameter.shape[-1] ** 0.5)
            else:  # around the neutral value, which is 0 for some norms and 1 for others
                parameter.copy_(parameter.mean().round() + noise * _VECTOR_NOISE)
    return model
