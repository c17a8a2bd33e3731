"""Lays the rope_* and yarn_* options over a file's own keys."""

from collections.abc import Iterator
from dataclasses import replace

from ..graph.node import Graph
from ..graph.ops import Rope
from ..models.common.params import Params
from ..options import Options


def with_rope_options(params: Params, options: Options) -> Params:
    factor = 1 / options.rope_freq_scale if options.rope_freq_scale else options.rope_scale
    file_has_no_factor = params.get("rope.scaling.type") in ("none", "longrope")
    kind = options.rope_scaling or ("linear" if factor and file_has_no_factor else params.get("rope.scaling.type"))
    keys = {"rope.freq_base": options.rope_freq_base, "rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        further = options.yarn_attn_factor
        keys |= {
            "rope.scaling.original_context_length": options.yarn_orig_ctx,
            "rope.scaling.attn_factor": further and further * (params.number("rope.scaling.attn_factor", 1) or 1),
            "rope.scaling.yarn_beta_fast": options.yarn_beta_fast,
            "rope.scaling.yarn_beta_slow": options.yarn_beta_slow,
        }
    return replace(params, values={**params.values, **{key: v for key, v in keys.items() if v is not None}})


def rope_warnings(params: Params, options: Options, graph: Graph) -> Iterator[str]:
    given = [name for name, value in vars(options).items() if name.startswith(("rope_", "yarn_")) and value]
    if not given:
        return
    if not any(isinstance(node.op, Rope) for node in graph.nodes):
        yield f"{given[0]} has no effect: this model does not rotate its queries and keys"
    elif options.rope_scaling == "none" and (options.rope_scale or options.rope_freq_scale):
        yield f"{given[1]} has no effect with rope_scaling none"
    elif options.rope_scaling in ("linear", "yarn") and params.rope.factor == 1:
        yield f"rope_scaling {options.rope_scaling} has no effect without a factor: add rope_scale"
    elif not params.rope.yarn and given[-1].startswith("yarn_"):
        yield f"{given[-1]} has no effect without YaRN: add rope_scaling yarn, and a rope_scale above 1"
