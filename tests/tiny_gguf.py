"""Small f32 GGUF models with random weights, quick enough for tests of placement and the engine."""

from dataclasses import replace

import numpy as np
from gguf import GGUFReader

from seamline.benchmarks.shapes import Shape, delta_keys, write_shape

MiB = 1 << 20
LLAMA = Shape(
    "llama", layers=3, width=64, ffn=128, heads=4, kv_heads=2, head_size=32, vocab=320, context=512, rope_base=1e4
)
WINDOWED = replace(LLAMA, architecture="gemma3", layers=6, tied=True, extra_keys={"attention.sliding_window": 40})
EXPERTS = replace(LLAMA, layers=4, ffn=64, extra_keys={"expert_count": 8, "expert_used_count": 2})
HYBRID = replace(LLAMA, architecture="qwen35", layers=4, extra_keys=delta_keys(2, 4, size=32, rope_dims=8))
"""Three layers of the gated delta rule, whose state lasts some tens of tokens, and one of attention."""
HYBRID_EXPERTS = replace(
    HYBRID,
    architecture="qwen35moe",
    ffn=64,
    extra_keys={**HYBRID.extra_keys, **EXPERTS.extra_keys, "expert_feed_forward_length": 64},
)


def with_mtp(shape):
    """With a block after the last, which guesses a further token."""
    return replace(shape, extra_keys={**shape.extra_keys, "nextn_predict_layers": 1})


def quieten(name, data):
    """An `edit`, without which a tied head only ever repeats the last token."""
    data *= 0.1 if name == "token_embd.weight" else 1


def with_a_good_guesser(name, data):
    """An `edit`. The next token then depends mostly on the last, which is all that the MTP block looks at."""
    if name.endswith("eh_proj.weight"):
        data[:] = np.eye(*data.shape)
    elif name.endswith(("_out.weight", "attn_output.weight", "ffn_down.weight")):
        data *= 0.15
    elif "nextn" in name or name == "output_norm.weight":
        data[:] = 1


def write_tiny(path, shape=LLAMA, edit=None):
    """`edit(name, array)` may change each tensor in place."""
    write_shape(shape, "F32", path)
    rng = np.random.default_rng(0)
    for tensor in GGUFReader(path, "r+").tensors:
        data = tensor.data
        if tensor.name.endswith("ssm_a"):
            data[:] = -rng.uniform(0.005, 0.05, data.shape)
        elif data.ndim == 1:
            data[:] = rng.normal("norm" in tensor.name, 0.2, data.shape)
        else:
            data[:] = rng.normal(0, 1 if "token_embd" in tensor.name else data.shape[-1] ** -0.5, data.shape)
        if edit:
            edit(tensor.name, data)
        data.flush()
    return path


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def relative_error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


def planned_memory(plan):
    return {d["name"]: {kind: d[kind] for kind in ("weights", "cache", "compute")} for d in plan.describe_devices()}
