"""The tensors and keys that a file of each architecture has."""

from collections.abc import Iterator
from dataclasses import replace

from .catalog import Keys, Shape

Dims = tuple[int, ...]
_QWEN35 = ("qwen35", "qwen35moe")


def tensor_dims(shape: Shape) -> Iterator[tuple[str, Dims]]:
    yield "token_embd.weight", (shape.vocab, shape.width)
    yield "output_norm.weight", (shape.width,)
    if not shape.tied:
        yield "output.weight", (shape.vocab, shape.width)
    if shape.architecture == "gemma4":
        yield "rope_freqs.weight", (shape.head_size // 2,)
    if shape.architecture == "inkling2_loop":
        yield from ((f"{name}.weight", (shape.width,)) for name in ("token_embd_norm", "output_res_query"))
    if size := shape.count("embedding_length_per_layer_input"):
        yield "per_layer_token_embd.weight", (shape.vocab, shape.layers * size)
        yield "per_layer_model_proj.weight", (shape.layers * size, shape.width)
        yield "per_layer_proj_norm.weight", (size,)
    for layer in range(shape.layers + shape.count("nextn_predict_layers")):
        for name, dims in block_dims(shape, layer).items():
            yield f"blk.{layer}.{name}", dims


def block_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    width = shape.width
    if shape.architecture == "deepseek2":
        dims = _latent_dims(shape) | _deepseek_moe_dims(shape, layer)
    elif shape.architecture == "gemma4":
        dims = _gemma4_dims(shape, layer)
    elif shape.architecture == "inkling2_loop":
        dims = _inkling_dims(shape, layer)
    else:
        dims = (_attention_dims if shape.attends(layer) else _recurrent_dims)(shape) | _feed_forward_dims(shape)
    if layer >= shape.layers:
        dims |= {f"nextn.{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head_norm")}
        dims["nextn.eh_proj.weight"] = (width, 2 * width)
    return dims


def _recurrent_dims(shape: Shape) -> dict[str, Dims]:
    inner, heads, groups = (shape.count(f"ssm.{key}") for key in ("inner_size", "time_step_rank", "group_count"))
    width, channels = shape.width, inner + 2 * groups * shape.count("ssm.state_size")
    dims: dict[str, Dims] = {
        "attn_norm.weight": (width,),
        "ssm_conv1d.weight": (channels, shape.count("ssm.conv_kernel")),
        "ssm_dt.bias": (heads,),
        "ssm_out.weight": (width, inner),
    }
    if shape.architecture in _QWEN35:
        rows = {"attn_qkv": channels, "attn_gate": inner, "ssm_beta": heads, "ssm_alpha": heads}
        dims |= {f"{name}.weight": (count, width) for name, count in rows.items()}
        return dims | {"ssm_a": (heads,), "ssm_norm.weight": (inner // heads,)}
    dims |= {"ssm_in.weight": (inner + channels + heads, width), "ssm_conv1d.bias": (channels,)}
    return dims | {"ssm_a": (heads, 1), "ssm_d": (heads, 1), "ssm_norm.weight": (groups, inner // groups)}


def _attention_dims(shape: Shape) -> dict[str, Dims]:
    width, kv_rows = shape.width, shape.kv_heads * shape.head_size
    rows = {"q": shape.heads * shape.head_size, "k": kv_rows, "v": kv_rows}
    dims: dict[str, Dims] = {"attn_norm.weight": (width,), "attn_output.weight": (width, rows["q"])}
    if shape.architecture in _QWEN35:  # each query has a gate
        rows["q"] *= 2
    if shape.architecture == "phi3":
        dims["attn_qkv.weight"] = (sum(rows.values()), width)
    else:
        dims |= {f"attn_{part}.weight": (count, width) for part, count in rows.items()}
    if shape.architecture in ("qwen2", "gpt-oss"):
        dims |= {f"attn_{part}.bias": (count,) for part, count in rows.items()}
    if shape.architecture == "gpt-oss":
        dims |= {"attn_output.bias": (width,), "attn_sinks.weight": (shape.heads,)}
    if shape.architecture in ("qwen3", "qwen3moe", "gemma3", *_QWEN35):
        dims |= {"attn_q_norm.weight": (shape.head_size,), "attn_k_norm.weight": (shape.head_size,)}
    if shape.architecture == "gemma3":
        dims["post_attention_norm.weight"] = (width,)
    return dims


def _latent_dims(shape: Shape) -> dict[str, Dims]:
    keys = ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla")
    q_rank, rank, size, value_size = (shape.count(f"attention.{key}") for key in keys)
    width, heads, rotated = shape.width, shape.heads, shape.count("rope.dimension_count")
    dims: dict[str, Dims] = {"q": (heads * size, width)}
    if q_rank:
        dims = {"q_a": (q_rank, width), "q_a_norm": (q_rank,), "q_b": (heads * size, q_rank)}
    dims |= {"norm": (width,), "kv_a_mqa": (rank + rotated, width), "kv_a_norm": (rank,)}
    dims |= {"k_b": (heads, rank, size - rotated), "v_b": (heads, value_size, rank)}
    return {f"attn_{name}.weight": each for name, each in (dims | {"output": (width, heads * value_size)}).items()}


def _deepseek_moe_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    if layer < shape.count("leading_dense_block_count"):
        return _feed_forward_dims(replace(shape, extra_keys={}))
    inner = shape.count("expert_feed_forward_length")
    shared = _feed_forward_dims(replace(shape, ffn=inner * shape.count("expert_shared_count"), extra_keys={}))
    dims = {name.replace(".weight", "_shexp.weight"): each for name, each in shared.items() if len(each) > 1}
    if shape.count("expert_gating_func") == 2:
        dims["exp_probs_b.bias"] = (shape.count("expert_count"),)
    return _feed_forward_dims(replace(shape, ffn=inner)) | dims


def _gemma4_layer(shape: Shape, layer: int) -> Shape:
    """As a Gemma 3 of that layer's sizes. A layer without a cache has twice the feed-forward, as in E2B."""
    ffn = shape.ffn << (layer >= shape.layers - shape.count("attention.shared_kv_layers"))
    own = replace(shape, architecture="gemma3", ffn=ffn, extra_keys={})
    if (layer + 1) % shape.count("attention.sliding_window_pattern"):
        return replace(own, head_size=shape.head_size // 2, global_kv_heads=0)
    return replace(own, kv_heads=shape.global_kv_heads or shape.kv_heads)


def _gemma4_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    own, width = _gemma4_layer(shape, layer), shape.width
    dims = _attention_dims(own) | _feed_forward_dims(own) | {"layer_output_scale.weight": (1,)}
    for name in ("k", "k_norm", "v") if own.ffn > shape.ffn else ("v",) * bool(own.global_kv_heads):
        del dims[f"attn_{name}.weight"]
    if size := shape.count("embedding_length_per_layer_input"):
        dims |= {"inp_gate.weight": (size, width), "proj.weight": (width, size), "post_norm.weight": (width,)}
    if experts := shape.count("expert_count"):
        inner = shape.count("expert_feed_forward_length")
        dims |= {f"{norm}.weight": (width,) for norm in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")}
        dims |= {"ffn_gate_inp.weight": (experts, width), "ffn_gate_inp.scale": (width,)}
        dims |= {"ffn_gate_up_exps.weight": (experts, 2 * inner, width)}
        dims |= {"ffn_down_exps.weight": (experts, width, inner), "ffn_down_exps.scale": (experts,)}
    return dims


def _gemma4_layer_keys(shape: Shape) -> Keys:
    layers = [_gemma4_layer(shape, layer) for layer in range(shape.layers)]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        "feed_forward_length": [own.ffn for own in layers],
        "attention.head_count_kv": [own.kv_heads for own in layers],
        "attention.sliding_window_pattern": [own.head_size < shape.head_size for own in layers],
        **dict.fromkeys(sizes, shape.head_size),
        **{f"{key}_swa": shape.head_size // 2 for key in sizes},
    }


def _inkling_keys(shape: Shape) -> dict[str, int | list[int]]:
    sizes: dict[str, int | list[int]] = dict.fromkeys(("vocab_size", "vocab_size_unpadded"), shape.vocab)
    return sizes | {"attention.sliding_window_pattern": [layer % 6 < 5 for layer in range(shape.layers)]}


def _inkling_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    keys = ("shortconv.l_cache", "attention.relative_length", "expert_count", "expert_feed_forward_length")
    taps, rank, experts, inner = map(shape.count, keys)
    width, heads, size, is_global = shape.width, shape.heads, shape.head_size, layer % 6 == 5
    rows = {"q": heads * size, "gate": heads * size, "rel": heads * rank, "sink_proj": heads}
    rows |= dict.fromkeys("kv", shape.kv_heads * size)
    rows |= {f"{part}_conv_proj": shape.kv_heads * taps for part in "kv" if is_global}
    dims: dict[str, Dims] = {f"attn_{name}": (count, width) for name, count in rows.items()}
    dims |= {"attn_res_query": (3, width) if is_global else (width,)} if layer else {}
    dims |= {f"attn_{part}_conv": (rows[part], taps) for part in "kv"}
    dims |= {f"{part}_post_conv": (width, taps) for part in ("attn", "ffn")}
    dims |= {"attn_q_clip": (heads, size), "attn_rel_clip": (heads, rank), "attn_output": (width, heads * size)}
    dims["attn_rel_bias"] = (
        shape.count("attention.relative_extent" if is_global else "attention.sliding_window"),
        rank,
    )
    norms = [f"attn_{part}_inp_norm" for part in "qkv"] if is_global else ["attn_norm"]
    dims |= dict.fromkeys([*norms, "ffn_norm", "ffn_res_query"], (width,)) | {"ffn_gate_inp": (experts, width)}
    dims |= {"ffn_gate_up_exps": (experts, 2 * inner, width), "ffn_down_exps": (experts, width, inner)}
    if shape.count("loop.start") <= layer < shape.count("loop.end"):
        seen = shape.count("loop.gate_rank")
        gates = {"down": (seen, 2 * width), "gain": (width, seen), "forget": (width, seen)}
        dims |= {f"loop_{part}_ctrl_{gate}": each for part in (*"qkv", "ffn") for gate, each in gates.items()}
        dims["loop_msg_query"] = (4, width)
    return {f"{name}.weight": each for name, each in dims.items()} | {"exp_probs_b.bias": (experts,)}


def _feed_forward_dims(shape: Shape) -> dict[str, Dims]:
    width, ffn = shape.width, shape.ffn
    matrices = {"gate": (ffn, width), "up": (ffn, width), "down": (width, ffn)}
    if shape.architecture == "phi3":
        matrices = {"up": (2 * ffn, width), "down": (width, ffn)}
    norm = "post_attention_norm" if shape.architecture in ("gpt-oss", *_QWEN35) else "ffn_norm"
    dims: dict[str, Dims] = {f"{norm}.weight": (width,)}
    if experts := shape.count("expert_count"):
        dims["ffn_gate_inp.weight"] = (experts, width)
        dims |= {f"ffn_{part}_exps.weight": (experts, *matrix) for part, matrix in matrices.items()}
    else:
        dims |= {f"ffn_{part}.weight": matrix for part, matrix in matrices.items()}
    if shape.architecture == "qwen35moe":
        dims["ffn_gate_inp_shexp.weight"] = (width,)
        dims |= {f"ffn_{part}_shexp.weight": matrix for part, matrix in matrices.items()}
    if shape.architecture == "gpt-oss":  # the router and every expert have a bias
        dims |= {name.replace(".weight", ".bias"): each[:-1] for name, each in dims.items() if len(each) > 1}
    if shape.architecture == "gemma3":
        dims["post_ffw_norm.weight"] = (width,)
    return dims


def keys_of(shape: Shape) -> Keys:
    kv_heads = [shape.kv_heads * shape.attends(layer) for layer in range(shape.layers)]
    return {
        "block_count": shape.layers + shape.count("nextn_predict_layers"),
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": kv_heads if shape.architecture == "granitehybrid" else shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": shape.norm_eps,
        "rope.freq_base": shape.rope_base,
        **shape.extra_keys,
        **(_gemma4_layer_keys(shape) if shape.architecture == "gemma4" else {}),
        **(_inkling_keys(shape) if shape.architecture == "inkling2_loop" else {}),
    }
