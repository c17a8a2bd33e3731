"""Tiny random transformers checkpoints with a working tokenizer, and their GGUFs from llama.cpp's converter.

folder = checkpoint("qwen3")                   # made once in a process, and shared: copy it before changing it
folder = checkpoint("llama", hidden_size=256)  # keywords change the config
path = gguf_of(folder)                         # needs the marker `programs`; `ggufs_of` converts many in one go
worst_kl(expected_logits(folder), llm.logits(TOKENS)) < KL_LIMIT
"""

import hashlib
import json
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import tokenizers

from seamline.benchmarks import llama_cpp
from seamline.benchmarks.peer_cache import cache_root, cached
from seamline.benchmarks.processes import run
from seamline.engine.diagnostics.random_checkpoint import model_class, random_model

VOCABULARY = 384
MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<end_of_turn>")
"""Tokens 0 to 5. The first is BOS and EOS, and is not added to text."""
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENS = tuple(int(token) for token in np.random.default_rng(0).integers(len(MARKERS), VOCABULARY, 80))
"""Longer than every window and original context below, and than two cache pages."""
KL_LIMIT = 0.0005

_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_DECODER = {
    **_IDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
_WIDE_HEADS = {**_DECODER, "head_dim": 32}
_LAYER_NORMS = {key: value for key, value in _DECODER.items() if key != "rms_norm_eps"} | {"tie_word_embeddings": True}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = {
    **_DECODER,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.75,
}
_GRANITE_HYBRID = {
    **_GRANITE,
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_expand": 2,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
    "mamba_d_conv": 4,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
}
_NEMOTRON_H = {
    **_IDS,
    "model_type": "nemotron_h",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-*M-",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "chunk_size": 32,
}
_LFM2 = {
    **{key: value for key, value in _DECODER.items() if key != "rms_norm_eps"},
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 1e-3,
    "conv_L_cache": 3,
}
_DELTA_RULE = {
    **_WIDE_HEADS,
    "num_hidden_layers": 4,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}
_SHARED_EXPERT = {
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_GEMMA4 = {
    **{key: value for key, value in _WIDE_HEADS.items() if key != "rope_theta"},
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 12,
    "global_head_dim": 64,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    },
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
}
_INKLING2 = {
    **{key: value for key, value in _WIDE_HEADS.items() if key not in ("intermediate_size", "rope_theta")},
    "vocab_size": VOCABULARY + 32,
    "unpadded_vocab_size": VOCABULARY,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 32,
    "sliding_window_size": 12,
    "d_rel": 16,
    "rel_extent": 20,
    "log_scaling_n_floor": 30,
    "log_scaling_alpha": 0.5,
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 2.0,
    "conv_kernel_size": 4,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "route_scale": 2.5,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.5,
    "final_logit_softcapping": 4.0,
    "scoring_func": "sigmoid",
}
PUBLISHED_HEADS = {"head_dim": 256, "global_head_dim": 512}
"""Gemma 4's."""
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MISTRAL3_ROPE = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
# A near tie between experts falls either way once the cache rounds to f16. These counts of experts meet none in TOKENS.
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {**_WIDE_HEADS, "model_type": "llama", "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {**_DECODER, "model_type": "mistral", "sliding_window": None},
    "mixtral": {**_DECODER, **_EXPERTS, "model_type": "mixtral"},
    "qwen2": {**_DECODER, "model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {**_WIDE_HEADS, "model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3moe": {
        **_WIDE_HEADS,
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3vl": {
        "model_type": "qwen3_vl",
        "text_config": {**_WIDE_HEADS, "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]}},
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "deepstack_visual_indexes": [0]},
    },
    "qwen3vlmoe": {
        "model_type": "qwen3_vl_moe",
        "text_config": {
            **_WIDE_HEADS,
            "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]},
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
        },
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "deepstack_visual_indexes": [0]},
    },
    "qwen35": {**_DELTA_RULE, "model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen35moe": {**_DELTA_RULE, **_SHARED_EXPERT, "model_type": "qwen3_5_moe_text"},
    "qwen3next": {**_DELTA_RULE, **_SHARED_EXPERT, "model_type": "qwen3_next"},
    "phi3": {**_DECODER, "model_type": "phi3", "sliding_window": 19, "original_max_position_embeddings": 256},
    "gemma3": {
        **_WIDE_HEADS,
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "sliding_window": 12,
        "query_pre_attn_scalar": 32,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 4.0,
        "tie_word_embeddings": True,
    },
    "gemma2": {
        **_WIDE_HEADS,
        "model_type": "gemma2",
        "num_hidden_layers": 3,
        "rope_theta": 10000.0,  # the converter drops it
        "sliding_window": 12,
        "query_pre_attn_scalar": 32,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
        "tie_word_embeddings": True,
    },
    "gemma4": {  # as E2B
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": [*_GEMMA4["layer_types"], "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4moe": {  # as 26B-A4B
        **_GEMMA4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "smollm3": {**_DECODER, "model_type": "smollm3", "num_hidden_layers": 4, "tie_word_embeddings": True},
    "mistral3": {**_WIDE_HEADS, "model_type": "ministral3", "rope_parameters": MISTRAL3_ROPE},
    "gpt-oss": {
        **_WIDE_HEADS,
        **_EXPERTS,
        "model_type": "gpt_oss",
        "sliding_window": 12,
        "rope_scaling": _YARN | {"truncate": False, "beta_fast": 4.0},
    },
    "granite": {**_GRANITE, "model_type": "granite"},
    "granitemoe": {**_GRANITE, **_EXPERTS, "model_type": "granitemoe", "tie_word_embeddings": True},
    "granitehybrid": _GRANITE_HYBRID,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": {
        **_NEMOTRON_H,
        "hybrid_override_pattern": "ME*ME",
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 96,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    "lfm2": {
        **_LFM2,
        "model_type": "lfm2",
        "block_ff_dim": 200,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 32,
        "tie_word_embeddings": True,
    },
    "lfm2moe": {
        **_LFM2,
        "model_type": "lfm2_moe",
        "tie_word_embeddings": True,  # the converter knows no other
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "glm4moe": {
        **_WIDE_HEADS,
        "model_type": "glm4_moe",
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    },
    "qwen2moe": {**_DECODER, **_SHARED_EXPERT, "model_type": "qwen2_moe", "num_experts": 10},
    "phimoe": {
        **_DECODER,
        **_EXPERTS,
        "model_type": "phimoe",
        "architectures": ["PhiMoEForCausalLM"],
        "num_local_experts": 5,
        "attention_bias": True,
        "lm_head_bias": True,
        "original_max_position_embeddings": 256,
    },
    "starcoder2": {
        **_LAYER_NORMS,
        "model_type": "starcoder2",
        "norm_epsilon": 1e-3,
        "sliding_window": 4096,  # the converter drops it
    },
    "cohere2": {
        **_LAYER_NORMS,
        "model_type": "cohere2",
        "num_hidden_layers": 4,
        "layer_norm_eps": 1e-3,
        "sliding_window": 12,
        "logit_scale": 0.25,
        "rotary_pct": 1.0,
    },
    "deepseek2": {
        **_DECODER,
        "model_type": "deepseek_v3",
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-5,
        "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 96,
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
        "n_group": 4,
        "topk_group": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
    },
    "inkling2": {
        **_INKLING2,
        "model_type": "inkling2_text",
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 2,
    },
    "inkling2_loop": {
        **_INKLING2,
        "model_type": "inkling2_loop_text",
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid"],
        "n_layers_per_attn_res_block": 1,
        "n_routed_experts": 2,  # all are used: among so many choices, rounding would tip one
        "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 32, "is_varloop": False},
    },
    "gpt2": {**_IDS, "model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 128, "n_ctx": 128},
    "olmo2": {**_DECODER, "model_type": "olmo2"},
}
GLM_FLASH = {"model_type": "glm4_moe_lite", "rope_scaling": None, "rms_norm_eps": 0.1, "n_group": 1, "topk_group": 1}
_MTP_AS_A_LAYER = ("glm4_moe", "glm4_moe_lite", "deepseek_v3")
BUILT_IN = tuple(name for name in CONFIGS if name != "olmo2")


def quick_for(names: Iterable[object], *quick: object) -> list[Any]:
    """Parameters of a test that takes seconds for each. `.ci/full` runs them all."""
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


def checkpoint(name: str, *, fresh: bool = False, dtype: str = "float32", **changes: Any) -> Path:
    """As models are published: with only the config's keys above, and a matrix for each expert.

    `fresh` is as transformers holds it today: every default written out, `rope_parameters`, and stacked experts.
    """
    return _checkpoint(json.dumps(CONFIGS.get(name, {"model_type": name}) | changes), fresh, dtype)


@cache
def _checkpoint(config_text: str, fresh: bool, dtype: str) -> Path:
    import torch
    import transformers

    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make tiny models ten times slower
    transformers.utils.logging.disable_progress_bar()
    model = random_model(transformers.AutoConfig.for_model(**json.loads(config_text))).to(getattr(torch, dtype))
    folder = Path(tempfile.mkdtemp(dir=_scratch().name)) / "tiny"
    model.save_pretrained(folder, save_original_format=not fresh)
    if not fresh:
        with_tensors_as_published(folder, model.config.model_type)
        published = {"architectures": [type(model).__name__], **json.loads(config_text)}
        (folder / "config.json").write_text(json.dumps(published), "utf-8")
    if getattr(model.config, "mtp_num_hidden_layers", 0) or getattr(model.config, "num_nextn_predict_layers", 0):
        add_mtp_block(folder, model.config)
    write_tokenizer(folder)
    return folder


def with_tensors_as_published(folder: Path, model_type: str) -> None:
    """Where transformers saves them otherwise, and the converter knows only the published form."""
    from safetensors.torch import load_file, save_file

    if model_type in ("qwen3_vl_moe", "gemma3"):
        saved = load_file(folder / "model.safetensors")
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in saved.items()}
        tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_mtp_block(folder: Path, config: Any) -> None:
    """transformers saves none. It is made of the model's own layers with their values reversed, and a way in."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors, width = load_file(folder / "model.safetensors"), config.hidden_size
    layers, names = mtp_parts(config)
    block = {
        f"layers.{number}.{name.partition(f'.layers.{layer}.')[2]}": each.flip(-1)
        for number, layer in enumerate(layers)
        for name, each in tensors.items()
        if f".layers.{layer}." in name
    }
    generator = torch.Generator().manual_seed(1)
    block[f"{names[0]}.weight"] = torch.randn(width, 2 * width, generator=generator) / width**0.5
    for norm in names[1:]:
        block[f"{norm}.weight"] = torch.randn(width, generator=generator) * 0.3 + ("qwen" not in config.model_type)
    inside = "layers.0." * (config.model_type in _MTP_AS_A_LAYER)
    tensors |= {mtp_prefix(config) + name.removeprefix(inside): each for name, each in block.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def mtp_prefix(config: Any) -> str:
    return f"model.layers.{config.num_hidden_layers}." if config.model_type in _MTP_AS_A_LAYER else "mtp."


def mtp_parts(config: Any) -> tuple[list[int], list[str]]:
    """The layers that the block is like. Its matrix, and its norms of the result, the token and the hidden state."""
    if config.model_type in _MTP_AS_A_LAYER:
        return [config.num_hidden_layers - 1], ["eh_proj", "shared_head.norm", "enorm", "hnorm"]
    last = {kind: index for index, kind in enumerate(config.layer_types)}
    if config.model_type == "nemotron_h":
        names = ["layers.0.eh_proj", "layers.1.final_layernorm", "layers.0.enorm", "layers.0.hnorm"]
        return [last["full_attention"], last["moe"]], names
    return [last["full_attention"]], ["fc", "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="tiny-models-")


def write_tokenizer(folder: Path) -> None:
    (folder / "tokenizer.json").write_text(_trained_tokenizer(), "utf-8")
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), MARKERS[0])
    config = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": False, "chat_template": CHAT_TEMPLATE, **names}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), "utf-8")


@cache
def _trained_tokenizer() -> str:
    """Byte-level BPE, split as GPT-2 splits."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(MARKERS),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(Path(llama_cpp.__file__).with_name("prose.txt"))], trainer)
    return tokenizer.to_str()


@cache
def expected_logits(model: Path | str, tokens: tuple[int, ...] = TOKENS) -> np.ndarray:
    """What transformers computes from the same files, in f32."""
    import torch
    from transformers import AutoConfig

    loaded, report = model_class(AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        return loaded(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def worst_kl(expected: np.ndarray, actual: np.ndarray) -> float:
    """The largest KL divergence of any one token's distribution."""
    assert expected.shape == actual.shape
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in np.array([expected, actual], np.float64))
    return float((np.exp(p) * (p - q)).sum(-1).max())


# The converter knows pre-tokenizers by a checksum over a published vocabulary, so it has to be told ours.
# For Gemma 2 and 4 it would take only a SentencePiece model, and for GLM only its own markers.
# From transformers' defaults it takes every Nemotron-H to have experts.
_CONVERT_EACH = """
import json, sys
source, *paths = sys.argv[1:]
sys.path.insert(0, source)
import convert_hf_to_gguf, conversion.base, conversion.gemma
conversion.gemma.Gemma2Model.set_vocab = conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel.set_vocab
conversion.base.TextModel._set_vocab_glm = conversion.base.TextModel._set_vocab_gpt2
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
load = conversion.base.ModelBase.load_hparams
def as_published(folder, is_mistral_format):
    keys = json.loads((folder / "config.json").read_text())
    return load(folder, is_mistral_format) if "E" in keys.get("hybrid_override_pattern", "E") else keys
conversion.base.ModelBase.load_hparams = staticmethod(as_published)
for folder, out in zip(paths[::2], paths[1::2]):
    sys.argv[1:] = [folder, "--outfile", out, "--outtype", "f32"]
    convert_hf_to_gguf.main()
"""


def gguf_of(folder: Path, outtype: str = "f32") -> Path:
    return ggufs_of([folder], outtype)[0]


def ggufs_of(
    folders: Iterable[Path], outtype: str = "f32", *, dense_modules: bool = False, mmproj: bool = False
) -> Sequence[Path]:
    """The converter is slow to start, so its files are kept between runs, under their source's checksum."""
    flags = ', "--sentence-transformers-dense-modules"' * dense_modules + ', "--mmproj"' * mmproj
    script = _CONVERT_EACH.replace('"f32"', f'"{outtype}"{flags}')
    names = {folder: f"{llama_cpp.FOLDER}/tiny/{_checksum(folder, script)}.gguf" for folder in folders}
    with tempfile.TemporaryDirectory() as scratch:
        absent = [folder for folder, name in names.items() if not (cache_root() / name).exists()]
        drafts = {folder: Path(scratch, f"{number}.gguf") for number, folder in enumerate(absent)}
        if drafts:
            run(sys.executable, "-c", script, llama_cpp.source(), *(p for pair in drafts.items() for p in pair))
        for folder, draft in drafts.items():
            cached(names[folder], lambda path, draft=draft: path.write_bytes(draft.read_bytes()))
    return [cache_root() / name for name in names.values()]


def _checksum(folder: Path, script: str) -> str:
    digest = hashlib.sha256(script.encode())
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:20]
