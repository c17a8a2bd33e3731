"""Says which weights are paged from disk, and how much of them a token reads."""

from collections.abc import Collection

from ..graph.matmuls import ExpertLinear
from ..graph.ops import TakeRows, Weight
from .plan import mebibytes
from .trials import Trial

_NAMED = 2


def what_is_paged(trial: Trial, keys: Collection[str]) -> str:
    read: dict[str, float] = {}
    expert_layers: set[int | None] = set()
    others: dict[str, None] = {}
    for node in (node for phase in trial.phases.values() for node in phase.stages["build"].nodes):
        for source in node.inputs:
            if not isinstance(source.op, Weight) or source.op.key not in keys:
                continue
            key, kind = source.op.key, source.type
            if isinstance(node.op, ExpertLinear):
                expert_layers.add(node.layer)
                share = node.inputs[-1].type.bounds[-1] / kind.bounds[0]
            else:
                others[key] = None
                share = 1 / kind.bounds[0] if isinstance(node.op, TakeRows) else 1
            read[key] = max(read.get(key, 0), share * kind.nbytes)
    parts = [f"experts in {len(expert_layers)} layer{'s' * (len(expert_layers) > 1)}"] if expert_layers else []
    parts += [*others][:_NAMED] + ([f"{len(others) - _NAMED} more"] if len(others) > _NAMED else [])
    return f"a token pages up to {mebibytes(sum(read.values()))} from disk ({', '.join(parts)})"
