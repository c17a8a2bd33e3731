"""The changes that a `Source` makes to a tensor, against NumPy."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from seamline.backends.host_memory import ArrayWeight, row_count
from seamline.engine.weights.tensor_finder import TensorFinder
from seamline.formats.codec import decode
from seamline.graph import DTYPES, F16, TensorType
from seamline.models import Params, Source

STACK = np.random.default_rng(0).normal(size=(3, 10, 64)).astype(np.float16)
BIAS = STACK[:, :, 0]


def found(source, suffix="weight", **tensors):
    """Read a few rows at a time, so that pieces begin and end inside matrices."""
    weights = {
        name.replace("__", "."): ArrayWeight(TensorType(F16, each.shape), each.copy().view(np.uint8))
        if isinstance(each, np.ndarray)
        else each
        for name, each in tensors.items()
    }
    finder = TensorFinder(weights, Params({"attention.head_count": 5}, "model"))
    weight = finder.first_of([source], 0)[suffix]
    assert not list(finder.unclaimed())
    pieces = [weight.rows(slice(start, start + 7)) for start in range(0, row_count(weight.type), 7)]
    return decode(np.concatenate(pieces), weight.type.dtype).reshape(weight.type.shape)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"transpose": True}, STACK.swapaxes(1, 2)),
        ({"half": 1}, STACK[:, 5:]),
        ({"rows": slice(1, None, 2)}, STACK[:, 1::2]),
        ({"rows": slice(2, 9, 3), "add": 1}, STACK[:, 2:9:3].astype(np.float32) + 1),
        ({"transpose": True, "rows": slice(0, None, 2)}, STACK.swapaxes(1, 2)[:, ::2]),
        ({"shape": (-1, 96)}, STACK.reshape(-1, 96)),
        ({"shape": (-1, 40)}, STACK.reshape(-1, 40)),
        ({"shape": (-1,), "half": 0}, STACK.reshape(-1)[:960]),
        (
            {"shape": lambda p: (p.heads(0), -1, 64), "rows": lambda p: slice(p.heads(0))},
            STACK.reshape(5, 6, 64)[:, :5],
        ),
    ],
)
def test_a_weight(changes, expected):
    np.testing.assert_array_equal(found(Source("w", **changes), w=STACK), expected)


@pytest.mark.parametrize("name", ["w__bias", "w_bias"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"transpose": True, "rows": slice(1, None, 2)}, BIAS[:, 1::2]), ({"half": 1}, BIAS[:, 5:]), ({"add": 1}, BIAS)],
)
def test_a_bias_follows_its_rows(name, changes, expected):
    np.testing.assert_array_equal(found(Source("w", **changes), "bias", **{name: BIAS}), expected)


def test_each_experts_bias_is_stacked():
    parts = {f"w{expert}__bias": row for expert, row in enumerate(BIAS)}
    np.testing.assert_array_equal(found(Source("w{expert}"), "bias", **parts), BIAS)


def test_quantized_blocks_survive_each_change():
    blocks = quants.quantize(STACK.astype(np.float32), GGMLQuantizationType.Q8_0)
    values = quants.dequantize(blocks, GGMLQuantizationType.Q8_0)
    weight = ArrayWeight(TensorType(DTYPES["q8_0"], STACK.shape), blocks)
    np.testing.assert_array_equal(found(Source("w", transpose=True), w=weight), values.swapaxes(1, 2))
    every_other = Source("w", shape=(-1, 32), rows=slice(0, None, 2))
    np.testing.assert_array_equal(found(every_other, w=weight), values.reshape(-1, 32)[::2])
