"""Configs that depart from the tiny models' in one convention each."""

import copy

import transformers
from tiny_models import CONFIGS, MISTRAL3_ROPE, checkpoint, write_tokenizer

from seamline.engine.diagnostics.random_checkpoint import random_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 48,
    "sliding_window": None,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
        "long_factor": [1.2, 2.0, 3.0, 5.0, 9.0, 16.0],
    },
}
GEMMA_27B = {"num_hidden_layers": 62, "query_pre_attn_scalar": 16, "intermediate_size": 32}
LOCAL, GLOBAL = "sliding_attention", "full_attention"

IN_BOTH_CONTAINERS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-width-256": ("llama", {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1}),
    "linear": ("mistral", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn-betas": ("qwen3", {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 2.0}}),
    "yarn-adjacent": ("mistral", {"rope_scaling": YARN}),
    "dynamic": ("mistral", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "longrope": ("phi3", LONGROPE),
    "gemma-62-layers": ("gemma3", GEMMA_27B),
    "gemma2-46-layers": ("gemma2", GEMMA_27B | {"num_hidden_layers": 46}),
    "smollm3-listed-layers": ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
    "yarn-untruncated": ("qwen2", {"rope_scaling": YARN | {"truncate": False}}),
    "mistral3-three-spans": (
        "mistral3",
        {"rope_parameters": MISTRAL3_ROPE | {"original_max_position_embeddings": 25, "mscale_all_dim": 0.5}},
    ),
    "gpt-oss-bf16": ("gpt-oss", {"dtype": "bfloat16"}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-shared-expert": ("granitemoe", {"model_type": "granitemoeshared", "shared_intermediate_size": 32}),
}
ONLY_IN_SAFETENSORS = {  # the converter drops or refuses what these turn on
    "mistral-window": ("mistral", {"sliding_window": 9}),
    "mistral-listed-windows": ("mistral", {"head_dim": 16, "sliding_window": 9, "layer_types": [GLOBAL, LOCAL]}),
    "ministral": ("mistral", {"model_type": "ministral", "head_dim": 16, "sliding_window": 9}),
    "llama-stray-keys": ("llama", {"sliding_window": 9, "final_logit_softcapping": 2.0, "norm_eps": 0.1}),
    "mixtral-stray-layer-types": ("mixtral", {"sliding_window": 9, "layer_types": [GLOBAL, LOCAL]}),
    "llama-stray-partial-rope": ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": None}),
    "smollm3-listed-windows": ("smollm3", {"sliding_window": 8, "layer_types": [GLOBAL, LOCAL, LOCAL, GLOBAL]}),
    "gpt2-usual-names": ("gpt2", {"num_attention_heads": 2}),
    "granite-stray-window": ("granite", {"sliding_window": 9}),
    "scaling-beside-parameters": (
        "qwen2",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 40.0}, "rope_scaling": YARN},
    ),
    "gemma-scaling-beside-parameters": (
        "gemma3",
        {"rope_parameters": {kind: {"rope_type": "default", "rope_theta": 40.0} for kind in (LOCAL, GLOBAL)}},
    ),
    "original-context-at-the-top": ("qwen2", {"rope_scaling": YARN, "original_max_position_embeddings": 16}),
    "gemma2-uncapped": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma2-listed-windows": ("gemma2", {"layer_types": [GLOBAL, LOCAL, LOCAL], "query_pre_attn_scalar": 9}),
    "smollm3-windows": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}),
    "mistral3-mscale": ("mistral3", {"rope_parameters": MISTRAL3_ROPE | {"mscale": 2.0}, "sliding_window": 9}),
    "gpt-oss-gate": ("gpt-oss", {"swiglu_limit": 1.0, "swiglu_alpha": 0.8, "layer_types": [GLOBAL, LOCAL]}),
    "gpt-oss-truncated": ("gpt-oss", {"rope_scaling": YARN}),
    "gpt-oss-default-rope": ("gpt-oss", {"rope_scaling": None}),
    "qwen2-late-windows": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3-listed-windows": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 8, "layer_types": [LOCAL, GLOBAL]},
    ),
    "qwen3moe-dense-layer": ("qwen3moe", {"mlp_only_layers": [0]}),
    "qwen3moe-window": ("qwen3moe", {"use_sliding_window": True, "sliding_window": 8}),
    "qwen3moe-plain-softmax": ("qwen3moe", {"norm_topk_prob": False}),
    "yarn-attention-factor": ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    "yarn-mscale": ("qwen2", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "gemma-period": ("gemma3", {"sliding_window_pattern": 2, "num_hidden_layers": 3}),
    "gemma-listed-windows": ("gemma3", {"layer_types": [GLOBAL, LOCAL], "num_hidden_layers": 2}),
    "gemma-scale": ("gemma3", {"query_pre_attn_scalar": 9, "num_hidden_layers": 2}),
    "gpt2-inner-width": ("gpt2", {"n_inner": 96, "tie_word_embeddings": False}),
    "bf16": ("gemma3", {"dtype": "bfloat16"}),
    "f16": ("gpt2", {"dtype": "float16"}),
}
VARIANTS = IN_BOTH_CONTAINERS | ONLY_IN_SAFETENSORS


def variant(name, **more):
    model, changes = VARIANTS[name]
    return checkpoint(model, **changes, **more)


def multimodal_mistral(text, folder, original_format=True):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    config = transformers.Mistral3Config(
        text_config=copy.deepcopy(CONFIGS[text]), vision_config=vision, tie_word_embeddings=False
    )
    random_model(config).save_pretrained(folder, save_original_format=original_format)
    write_tokenizer(folder)
    return folder
