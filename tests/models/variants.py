"""Configs that depart from the tiny models' in one convention each."""

import copy
import math

import transformers
from tiny_models import CONFIGS, GLM_FLASH, MISTRAL3_ROPE, checkpoint, write_tokenizer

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
PHIMOE_ROPE = {
    "type": "longrope",
    "original_max_position_embeddings": 128,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5, 3.0, 4.0],
    "long_factor": [4.0] * 8,
    "short_mscale": 1.25,
    "long_mscale": 1.25,
}
GEMMA_27B = {"num_hidden_layers": 62, "query_pre_attn_scalar": 16, "intermediate_size": 32}
HYBRID_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32}
ONLY_ATTENTION = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
LATENT_EXPERTS = {"moe_latent_size": 32, "n_group": 2, "norm_topk_prob": False}
DEEPSEEK_V2 = {"model_type": "deepseek_v2", "q_lora_rank": None, "scoring_func": "softmax", "norm_topk_prob": False}
LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SECTIONS = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5, "rope_theta": 300.0}
LOOP = CONFIGS["inkling2_loop"]["loop_config"]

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
    "gemma4-keys-as-values": ("gemma4moe", {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}),
    "smollm3-listed-layers": ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
    "yarn-untruncated": ("qwen2", {"rope_scaling": YARN | {"truncate": False}}),
    "mistral3-three-spans": (
        "mistral3",
        {"rope_parameters": MISTRAL3_ROPE | {"original_max_position_embeddings": 25, "mscale_all_dim": 0.5}},
    ),
    "gpt-oss-bf16": ("gpt-oss", {"dtype": "bfloat16"}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-shared-expert": ("granitemoe", {"model_type": "granitemoeshared", "shared_intermediate_size": 32}),
    "qwen35-listed-layers": ("qwen35", {"layer_types": [GLOBAL, LINEAR], "num_hidden_layers": 2}),
    "qwen35-a-key-for-each-value": ("qwen35", {"linear_num_value_heads": 2, "full_attention_interval": 2}),
    "qwen35-yarn": ("qwen35", {"rope_parameters": YARN | SECTIONS}),
    "qwen35moe-bf16": ("qwen35moe", {"dtype": "bfloat16"}),
    "granitehybrid-experts": ("granitehybrid", HYBRID_EXPERTS),
    "granitehybrid-biases": (
        "granitehybrid",
        {"mamba_proj_bias": True, "attention_bias": True, "mamba_conv_bias": False},
    ),
    "granitehybrid-no-attention": ("granitehybrid", {"layer_types": ["mamba"] * 3, "mamba_n_groups": 1}),
    "granitehybrid-only-attention": ("granitehybrid", ONLY_ATTENTION),
    "granitehybrid-attention-and-experts": (
        "granitehybrid",
        ONLY_ATTENTION | HYBRID_EXPERTS | {"num_experts_per_tok": 4},
    ),
    "nemotron-latent-experts": ("nemotron_h_moe", LATENT_EXPERTS),
    "deepseek-v2-lite": ("deepseek2", DEEPSEEK_V2 | {"n_group": 1, "topk_group": 1, "n_routed_experts": 6}),
    "deepseek-v2-groups": ("deepseek2", DEEPSEEK_V2 | {"topk_method": "group_limited_greedy", "q_lora_rank": 32}),
    "deepseek-yarn-without-mscale": ("deepseek2", {"rope_scaling": YARN, "attention_bias": True}),
    "inkling2-global-first": (
        "inkling2",
        {"layer_types": ["hybrid", "hybrid_sliding", "hybrid"], "swa_head_dim": 16, "conv_kernel_size": 3, "d_rel": 4}
        | {"n_routed_experts": 2},  # with four, an f16 cache tips one token's choice
    ),
    "inkling2-one-pass": ("inkling2_loop", {"loop_config": LOOP | {"num_passes": 1, "is_varloop": True}}),
    "inkling2-core-at-the-end": (
        "inkling2_loop",
        {"loop_config": LOOP | {"core_start": 2, "core_end": 4, "num_passes": 2}, "n_layers_per_attn_res_block": 2},
    ),
    "lfm2-four-taps": ("lfm2", {"conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
    "lfm2-wider": ("lfm2", {"block_ffn_dim_multiplier": 1.5}),
    "glm4moe-air": ("glm4moe", {"use_qk_norm": False, "n_group": 2, "n_shared_experts": 2}),
    "lfm2moe-unsteered": ("lfm2moe", {"use_expert_bias": False, "num_dense_layers": 0}),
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
    "qwen35-biases": ("qwen35", {"attention_bias": True, "sliding_window": 9}),
    "qwen35-narrow-keys": ("qwen35", {"linear_key_head_dim": 16, "linear_conv_kernel_dim": 2}),
    "qwen35moe-stray-plain-softmax": ("qwen35moe", {"norm_topk_prob": False}),
    "qwen3next-narrow-values": ("qwen3next", {"linear_value_head_dim": 16, "norm_topk_prob": False}),
    "qwen3next-dense-layers": ("qwen3next", {"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    "granitehybrid-rope": ("granitehybrid", {"position_embedding_type": "rope", "shared_intermediate_size": 32}),
    "granitehybrid-step-limits": ("granitehybrid", {"time_step_limit": [0.5, 1.5]}),
    "granitehybrid-wide": ("granitehybrid", {"mamba_expand": 3, "mamba_d_head": 24, "mamba_d_conv": 2}),
    "nemotron-shortest-step": ("nemotron_h", {"time_step_limit": [1.0, math.inf], "sliding_window": 9}),
    "nemotron-older-keys": ("nemotron_h", {"mamba_dt_limit": [0.0, 1.0], "mamba_n_groups": 3, "mamba_d_conv": 3}),
    "nemotron-biases": ("nemotron_h", {"use_bias": True, "mlp_bias": True, "use_conv_bias": False}),
    "nemotron-each-kind": (
        "nemotron_h_moe",
        {**LATENT_EXPERTS, "layers_block_type": ["mamba", "mlp", "attention", "moe"], "mlp_bias": True},
    ),
    "deepseek-v2-stray-groups": ("deepseek2", DEEPSEEK_V2 | {"mlp_bias": True, "sliding_window": 9}),
    "deepseek-mscale": ("deepseek2", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "glm-4.7-flash": ("deepseek2", GLM_FLASH),
    "glm-listed-layers": ("deepseek2", GLM_FLASH | {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
    "inkling2-usual-layers": ("inkling2", {"layer_types": None, "num_hidden_layers": 6, "n_routed_experts": 2}),
    "inkling2-aliases": ("inkling2", {"sliding_window": 9, "sconv_kernel_size": 2, "routed_scaling_factor": 1.5}),
    "inkling2-flat-loop-keys": (
        "inkling2_loop",
        {"loop_config": None, "loop_layer_index_start": 2, "loop_layer_index_end": 3, "loop_num_passes": 2},
    ),
    "inkling2-bf16": ("inkling2_loop", {"dtype": "bfloat16"}),
    "lfm2-biases": ("lfm2", {"conv_bias": True}),
    "lfm2-listed-attention": ("lfm2", {"layer_types": None, "full_attn_idxs": [0, 2], "sliding_window": 9}),
    "lfm2moe-scaled": ("lfm2moe", {"norm_topk_prob": False, "routed_scaling_factor": 1.7}),
    "qwen2moe-windows": ("qwen2moe", {"use_sliding_window": True, "sliding_window": 8, "norm_topk_prob": True}),
    "qwen2moe-dense-layer": ("qwen2moe", {"mlp_only_layers": [0], "qkv_bias": False}),
    "phimoe-close-rivals": ("phimoe", {"router_jitter_noise": 0.4, "sliding_window": 9}),
    "phimoe-longrope": ("phimoe", {"rope_scaling": PHIMOE_ROPE, "original_max_position_embeddings": 128}),
    "cohere2-period": ("cohere2", {"layer_types": [LOCAL, GLOBAL] * 2}),
    "starcoder2-window": ("starcoder2", {"sliding_window": 9, "use_bias": False, "tie_word_embeddings": False}),
    "nemotron-bf16": ("nemotron_h_moe", {"dtype": "bfloat16"}),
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
