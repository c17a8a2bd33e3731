"""What is left to launch in the published hybrids' layers. A missed match would be silent, and slow."""

import pytest

import seamline
from seamline.benchmarks.shapes import SHAPES, write_shape

FEED_FORWARD = "prologue+linear+epilogue linear+epilogue"
DELTA_RULE = "prologue+linear+epilogue convolve+epilogue map map recur map linear+epilogue"
GATED_ATTENTION = "prologue+linear rotate_and_write attention map linear+epilogue"
MAMBA = "prologue+linear convolve+epilogue map mul recur map prologue+linear+epilogue"
ATTENTION = "prologue+linear rotate_and_write attention linear+epilogue"


def with_slots(op):
    filled = op.refusable_as()
    return "+".join(part for part in ("prologue", op.name, "epilogue") if part in filled)


@pytest.mark.parametrize(
    ("model", "recurrent", "attending"),
    [("qwen3.5-0.8b", DELTA_RULE, GATED_ATTENTION), ("granite-4.0-h-1b", MAMBA, ATTENTION)],
    ids=["delta-rule", "mamba"],
)
def test_every_layer_has_four_matmuls_and_no_copy(model, recurrent, attending, tmp_path):
    write_shape(model, "Q4_K_M", tmp_path / "shape.gguf")
    shape = SHAPES[model]
    for phase in seamline.plan(tmp_path / "shape.gguf", devices="cpu", context=512).phases.values():
        launched = [node for node in phase.graph.nodes if node.inputs and not node.op.is_view]
        for layer in range(shape.layers - 1):  # the last also drops rows
            ops = " ".join(with_slots(node.op) for node in launched if node.layer == layer)
            assert ops == f"{attending if shape.attends(layer) else recurrent} {FEED_FORWARD}"
