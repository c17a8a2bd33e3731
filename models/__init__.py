"""Architectures, one file each, and what they are written with."""

from .common.checkpoint import DECODER_NAMES, Checkpoint, Names, Source, stacked_experts
from .common.decoder_config import decoder_settings
from .common.layers import (
    cached_attention,
    embed,
    gated_feed_forward,
    linear,
    mixture_of_experts,
    output_logits,
    query_key_value,
    rotate,
    self_attention,
)
from .common.mamba import mamba2, mamba2_names, mamba2_settings
from .common.mtp import multi_token_prediction
from .common.params import Params
from .common.registry import architecture
from .common.settings import Settings
from .common.step import Step
from .common.weights import Weights

__all__ = [
    "DECODER_NAMES",
    "Checkpoint",
    "Names",
    "Params",
    "Settings",
    "Source",
    "Step",
    "Weights",
    "architecture",
    "cached_attention",
    "decoder_settings",
    "embed",
    "gated_feed_forward",
    "linear",
    "mamba2",
    "mamba2_names",
    "mamba2_settings",
    "mixture_of_experts",
    "multi_token_prediction",
    "output_logits",
    "query_key_value",
    "rotate",
    "self_attention",
    "stacked_experts",
]
