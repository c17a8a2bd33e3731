"""`python tests/support_matrix.py` writes docs/support.md, from what each back end's `supports_op` answers."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from cuda_cases import CASES
from op_cases import CASES as SHARED_CASES
from op_cases import Maker, attention, experts, linear, take_rows

from seamline.backends.devices import open_devices
from seamline.backends.interface import SUPPORTED, DeviceSettings
from seamline.backends.reference import ReferenceBackend
from seamline.graph import DTYPES, I32
from seamline.graph.dtypes import CACHE_TYPES
from seamline.graph.ops import Map
from seamline.graph.splits import needs_kernel
from seamline.passes.pipeline import run_passes
from seamline.passes.target import Target

PAGE = Path(__file__).resolve().parents[1] / "docs" / "support.md"
COLUMNS = {
    "`cpu`": "cpu",
    "`cuda`, sm_89": "cuda@24GiB",
    "`cuda`, sm_75": "cuda@15GiB/sm75",
    "`sim`": "sim",
    "`reference`": "reference",
}
HEAD_SIZES = (32, 64, 80, 96, 128, 256, 512, 1024)
TEMPLATE = """\
# Ops and types

<!-- Written by `python tests/support_matrix.py`. A test fails if this page differs from what that writes. -->

Each cell is the back end's own answer, the one that placement and fusion get. A device of another rank answers as it
does there. The `cuda` kernels [have not run on a card](cuda.md). `seamline plan` names any fallback of your own model.

## Ops

Over the cases of the op table, `tests/op_cases.py`. A declined op runs on the host, with a warning. Views run nothing.
A plugin's op runs only on `reference`. An expression is a norm, an activation or any other [arithmetic](builder.md).

{ops}

## Fused ops

Where a device declines one, its parts run on that same device. That is a warning only for attention.

{fused}

## Weight types

For `linear`, `expert_linear` and `take_rows`. [Quantization](quantization.md) says which are fast.

{weights}

## Caches

Fused attention and cache writes, with keys of each type against values of every type; then by head size, in f16.
Heads that are too wide run unfused.

{caches}

## Reasons given

{reasons}
"""


class Shapes(Maker):
    """Makes no values for weights, so any type will do."""

    def weight(self, *shape, dtype="f32", values=None):
        return super().weight(*shape, dtype=dtype, values=())


class Willing(ReferenceBackend):
    def _supports_op(self, node):
        return SUPPORTED


def nodes_of(build):
    """Those that run a kernel, before and after all the fusion that there is."""
    maker = Shapes()
    outputs = build(maker)
    outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
    graph = maker.g.finish(**{f"y{index}": node for index, node in enumerate(outputs)})
    phase = run_passes(graph, Target({"host": Willing(DeviceSettings("host"))}))
    return [node for stage in ("place", "fuse") for node in phase.stages[stage].nodes if needs_kernel(node)]


def op_rows():
    plain, fused = defaultdict(list), defaultdict(list)
    shared = {case.runs for case in SHARED_CASES}
    for case in CASES:
        # A card's own cases count only for the ops that no shared case makes.
        for node in nodes_of(case.build) if case in SHARED_CASES or case.runs not in shared else ():
            name, *slots = (f"`{kind}`" for kind in node.op.refusable_as())
            if node.placement.parts > 1:
                fused[f"{name} with {' and '.join(slots)}" if slots else name].append(node)
            else:
                plain["an expression" if isinstance(node.op, Map) else name].append(node)
    return dict(sorted(plain.items())), dict(sorted(fused.items()))


def weight_rows():
    builds = [take_rows, *(partial(op, tokens=tokens) for op in (linear, experts) for tokens in (1, 71))]
    return {
        f"`{name}`": [node for build in builds for node in nodes_of(partial(build, dtype=name)) if _reads(node, dtype)]
        for name, dtype in DTYPES.items()
        if dtype != I32
    }


def _reads(node, dtype):
    return any(operand.type.dtype == dtype for operand in node.inputs)


def cache_rows():
    def fused_nodes(**settings):
        nodes = nodes_of(partial(attention, new=(5,), lengths=(9,), **settings))
        return [node for node in nodes if node.op.name in ("attention", "write_rows")]

    names = [dtype.name for dtype in CACHE_TYPES]
    by_type = {f"`{k}`": [node for v in names for node in fused_nodes(types=(k, v))] for k in names}
    return by_type | {f"heads of {size}": fused_nodes(size=size) for size in HEAD_SIZES}


def page(columns=COLUMNS):
    devices = [open_devices(text, threads=2)[0] for text in columns.values()]
    reasons = defaultdict(set)

    def cell(label, device, nodes):
        refusals = [device.supports_op(node).refusal for node in nodes]
        for refusal in filter(None, refusals):
            reasons[device.name.partition(":")[0], refusal].add(label)
        return "no" if all(refusals) else "partly" if any(refusals) else "yes"

    def matrix(heading, rows):
        cells = [[label, *(cell(label, device, nodes) for device in devices)] for label, nodes in rows.items()]
        return _table([heading, *columns], cells)

    plain, fused = op_rows()
    matrices = {
        "ops": matrix("Op", plain),
        "fused": matrix("Op", fused),
        "weights": matrix("Type", weight_rows()),
        "caches": matrix("Cache", cache_rows()),
    }
    explained = [[f"`{kind}`", ", ".join(sorted(labels)), why] for (kind, why), labels in sorted(reasons.items())]
    return TEMPLATE.format(**matrices, reasons=_table(["Back end", "Declines", "Because"], explained))


def _table(headings, rows):
    return "\n".join(f"|{'|'.join(row)}|" for row in [headings, ["---"] * len(headings), *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
