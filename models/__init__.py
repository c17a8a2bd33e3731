"""Architectures, one file each, and what they are written with."""

from .common.checkpoint import DECODER_NAMES, Checkpoint, Names, Source, stacked_experts
from .common.decoder_config import decoder_settings
from .common.deepseek_moe import DEEPSEEK_MOE_NAMES, deepseek_moe, deepseek_moe_settings, routing
from .common.layers import (
    cached_attention,
    embed,
    feed_forward,
    gated_feed_forward,
    layer_norm,
    linear,
    mixture_of_experts,
    output_head,
    output_logits,
    query_key_value,
    rotate,
    self_attention,
    shared_attention,
)
from .common.mamba import mamba2, mamba2_names, mamba2_settings
from .common.mtp import DEEPSEEK_MTP_NAMES, multi_token_prediction
from .common.packed_step import token_types
from .common.params import Params
from .common.registry import architecture
from .common.settings import Settings
from .common.step import Step
from .common.weights import Weights

__all__ = [
    "DECODER_NAMES",
    "DEEPSEEK_MOE_NAMES",
    "DEEPSEEK_MTP_NAMES",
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
    "deepseek_moe",
    "deepseek_moe_settings",
    "embed",
    "feed_forward",
    "gated_feed_forward",
    "layer_norm",
    "linear",
    "mamba2",
    "mamba2_names",
    "mamba2_settings",
    "mixture_of_experts",
    "multi_token_prediction",
    "output_head",
    "output_logits",
    "query_key_value",
    "rotate",
    "routing",
    "self_attention",
    "shared_attention",
    "stacked_experts",
    "token_types",
]
