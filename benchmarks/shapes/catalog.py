"""The sizes of published models."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

Keys = Mapping[str, int | float | str | list[int]]


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    rope_base: float
    tied: bool = False
    norm_eps: float = 1e-5
    extra_keys: Keys = field(default_factory=dict)
    """`layers` leaves out the blocks that `nextn_predict_layers` adds."""
    global_kv_heads: int = 0
    """Of Gemma 4's layers without a window, if their keys serve as their values."""
    uneven_routing: bool = False
    """Its random routers favour some experts, as trained ones do."""

    def count(self, key: str) -> int:
        value = self.extra_keys.get(key, 0)
        assert isinstance(value, int)
        return value

    def attends(self, layer: int) -> bool:
        if self.architecture == "granitehybrid":
            return layer % 10 == 5
        return layer >= self.layers or (layer + 1) % (self.count("full_attention_interval") or 1) == 0


def _state_keys(key_heads: int, key_size: int, value_heads: int, value_size: int) -> Keys:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": key_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * value_size,
    }


def delta_keys(key_heads: int, value_heads: int, size: int = 128, rope_dims: int = 64) -> Keys:
    """Of Qwen3.5's gated delta rule."""
    return {
        **_state_keys(key_heads, size, value_heads, size),
        "full_attention_interval": 4,
        "rope.dimension_count": rope_dims,
        "rope.dimension_sections": [11, 11, 10, 0],
    }


_PHI3_KEYS = {"rope.scaling.original_context_length": 4096, "attention.sliding_window": 2047}
_GEMMA_KEYS: dict[str, int | float | str] = {
    "attention.sliding_window": 1024,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 8.0,
}
_GRANITE_KEYS = {
    "expert_count": 32,
    "expert_used_count": 8,
    "attention.scale": 0.015625,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 6.0,
}
_GPT_OSS_KEYS: dict[str, int | float | str] = {
    "expert_count": 32,
    "expert_used_count": 4,
    "expert_feed_forward_length": 2880,
    "attention.sliding_window": 128,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
_QWEN3_MOE_KEYS = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
_A3B_KEYS = {
    **delta_keys(16, 32),
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
}
_GRANITE_H_KEYS = {
    **_state_keys(1, 128, 48, 64),
    "attention.scale": 0.0078125,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 6.0,
    "rope.scaling.finetuned": False,
}


def _latent_keys(head_size: int, value_size: int, used: int, shared: int, expert_width: int) -> Keys:
    return {
        "attention.kv_lora_rank": 512,
        "attention.key_length": 576,
        "attention.value_length": 512,
        "attention.key_length_mla": head_size,
        "attention.value_length_mla": value_size,
        "rope.dimension_count": 64,
        "leading_dense_block_count": 1,
        "expert_count": 64,
        "expert_used_count": used,
        "expert_shared_count": shared,
        "expert_feed_forward_length": expert_width,
    }


_V2_LITE_KEYS: Keys = {
    **_latent_keys(192, 128, used=6, shared=2, expert_width=1408),
    "attention.q_lora_rank": 0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}
_GLM_FLASH_KEYS: Keys = {
    **_latent_keys(256, 256, used=4, shared=1, expert_width=1536),
    "attention.q_lora_rank": 768,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.8,
}


def _gemma4_keys(window: int, period: int, shared: int = 0, per_layer: int = 0) -> Keys:
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": period,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


_E2B_KEYS = _gemma4_keys(512, 5, shared=20, per_layer=256)
_A4B_KEYS = {**_gemma4_keys(1024, 6), "expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 704}
_INKLING_KEYS: Keys = {
    "attention.sliding_window": 1024,
    "attention.relative_length": 16,
    "attention.relative_extent": 1024,
    "attention.relative_clip": 8.0,
    "attention.qk_clip": 512**0.5,
    "attention.log_scale_floor": 8192,
    "attention.log_scale_alpha": 0.1,
    "activation.situ_beta": 4.0,
    "activation.situ_linear_beta": 25.0,
    "attn_res.block_size": 2,
    "shortconv.l_cache": 4,
    "expert_count": 32,
    "expert_used_count": 8,
    "expert_feed_forward_length": 1152,
    "expert_weights_scale": 8.0,
    "final_logit_softcapping": 30.0,
    "rope.dimension_count": 0,
    "loop.start": 2,
    "loop.end": 6,
    "loop.count": 3,
    "loop.gate_rank": 64,
}
_V2_LITE = Shape("deepseek2", 27, 2048, 10944, 16, 1, 576, 102400, 163840, 1e4, False, 1e-6, _V2_LITE_KEYS)
SHAPES = {
    "qwq-32b": Shape("qwen2", 64, 5120, 27648, 40, 8, 128, 152064, 40960, 1e6),
    "qwen3-32b": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960, 1e6, norm_eps=1e-6),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, 1e6, tied=True, norm_eps=1e-6),
    "qwen3.5-0.8b": Shape("qwen35", 24, 1024, 3584, 8, 2, 256, 248320, 262144, 1e7, True, 1e-6, delta_keys(16, 16)),
    "qwen3.5-4b": Shape("qwen35", 32, 2560, 9216, 16, 4, 256, 248320, 262144, 1e7, True, 1e-6, delta_keys(16, 32)),
    "qwen3.5-35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, False, 1e-6, _A3B_KEYS),
    "phi-3-mini": Shape("phi3", 32, 3072, 8192, 32, 32, 96, 32064, 4096, 1e4, extra_keys=_PHI3_KEYS),
    "gemma-3-12b": Shape(
        "gemma3", 48, 3840, 15360, 16, 8, 256, 262208, 131072, 1e6, tied=True, norm_eps=1e-6, extra_keys=_GEMMA_KEYS
    ),
    "gemma-4-e2b": Shape("gemma4", 35, 1536, 6144, 8, 1, 512, 262144, 131072, 1e6, True, 1e-6, _E2B_KEYS),
    "gemma-4-26b-a4b": Shape("gemma4", 30, 2816, 2112, 16, 8, 512, 262144, 262144, 1e6, True, 1e-6, _A4B_KEYS, 2),
    "llama-3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, 5e5),
    "llama-3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, tied=True),
    # A quarter of its layers and vocabulary, so that every type of weights is timed in minutes.
    "llama-3.2-1b-4l": Shape("llama", 4, 2048, 8192, 32, 8, 64, 32000, 131072, 5e5, tied=True),
    # One layer and its share of the vocabulary, so that llama.cpp fills a depth of 32,768 in minutes.
    "qwen3-0.6b-1l": Shape("qwen3", 1, 1024, 3072, 16, 8, 128, 5440, 40960, 1e6, tied=True, norm_eps=1e-6),
    # A twelfth of Qwen3-30B-A3B's layers and vocabulary.
    "qwen3-30b-a3b-4l": Shape(
        "qwen3moe", 4, 2048, 768, 32, 4, 128, 12672, 40960, 1e6, False, 1e-6, _QWEN3_MOE_KEYS, uneven_routing=True
    ),
    "granite-1b-a400m": Shape(
        "granitemoe", 24, 1024, 512, 16, 8, 64, 49155, 4096, 1e4, tied=True, norm_eps=1e-6, extra_keys=_GRANITE_KEYS
    ),
    "granite-4.0-h-1b": Shape(
        "granitehybrid", 40, 1536, 4096, 12, 4, 128, 100352, 131072, 1e4, tied=True, extra_keys=_GRANITE_H_KEYS
    ),
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 10240, 20, 1, 576, 154880, 202752, 1e6, extra_keys=_GLM_FLASH_KEYS),
    "deepseek-v2-lite": _V2_LITE,
    # Two ninths of its layers, and of its vocabulary, so that the head keeps its share of the time.
    "deepseek-v2-lite-6l": replace(_V2_LITE, layers=6, vocab=22784),
    # Inkling-2-Mini, with a third of its layers, of its core and of its vocabulary, and a quarter of its experts.
    "inkling-2-mini-8l": Shape(
        "inkling2_loop", 8, 2304, 1152, 24, 8, 128, 66688, 1 << 20, 1e4, False, 1e-6, _INKLING_KEYS
    ),
    # A third of the 20B's layers, so that two engines can hold it at once in 23 GiB.
    "gpt-oss-20b-8l": Shape("gpt-oss", 8, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, extra_keys=_GPT_OSS_KEYS),
}
