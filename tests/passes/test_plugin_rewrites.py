"""Rewrites that users register."""

from dataclasses import dataclass

import numpy as np
import pytest
from tiny_gguf import relative_error, some_tokens

import seamline
from seamline.graph import I32, Builder, Op
from seamline.passes.plugin_rewrites import REGISTERED

NO_FEED_FORWARD = """
import seamline

@seamline.rewrite
def silence(g, node):
    if node.name.endswith(".ffn_down") and node.layer > 0:
        return node * 0
"""


@dataclass(frozen=True)
class Cube(Op):
    def infer(self, x):
        return x

    def evaluate(self, x):
        return x**3


@pytest.fixture(autouse=True)
def forget_rewrites():
    yield
    REGISTERED.clear()


def cubed():
    g = Builder()
    return g.finish(y=g.apply(Cube(), g.input("x", [2, 3]) + 1) * 2)


def test_a_rewrite_makes_a_plugins_op_native():
    with pytest.raises(seamline.UnsupportedError, match="no kernel for cube"):
        seamline.compile(cubed(), devices="cpu", strict=True)

    @seamline.rewrite
    def native_cube(g, node):
        return node.inputs[0] ** 3 if isinstance(node.op, Cube) else None

    with seamline.compile(cubed(), devices="cpu", strict=True) as program:
        x = np.arange(6.0).reshape(2, 3)
        assert np.array_equal(program(x=x)["y"], 2 * (x + 1) ** 3)
        assert program.plan.to_dict()["phases"]["run"]["nodes"] == 1
        assert program.plan.choices == ["the rewrite native_cube replaced these nodes: 1 of cube"]


def test_a_plugin_files_rewrite_holds_for_its_own_model_only(tiny, tmp_path):
    (plugin := tmp_path / "silence.py").write_text(NO_FEED_FORWARD)
    tokens, names = some_tokens(9), ("blk.0.add_1", "blk.1.add", "blk.1.add_1")
    with seamline.load(tiny, plugin=plugin, strict=True) as changed, seamline.load(tiny) as usual:
        assert (changed.plan.warnings, usual.plan.choices) == ([], [])
        assert changed.plan.choices == ["the rewrite silence replaced these nodes: 2 of linear"]
        ours, theirs = changed.read(tokens, *names), usual.read(tokens, *names)
        assert relative_error(changed.logits(tokens), usual.logits(tokens)) > 0.01
    assert np.array_equal(ours["blk.0.add_1"], theirs["blk.0.add_1"])
    assert np.array_equal(ours["blk.1.add_1"], theirs["blk.1.add"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, node: g.sum(node), r"must return None or a node of f32\[2,3\] for add"),
        (lambda g, node: 1, "must return None or a node"),
        (lambda g, node: node + g.weight("new", [3]), "it adds new, which nothing would fill"),
        (lambda g, node: node.inputs[5], r"IndexError.*\n  at .*test_plugin_rewrites.py"),
    ],
)
def test_a_faulty_rewrite_is_named(rule, message):
    seamline.rewrite(rule)
    with pytest.raises(seamline.GraphError, match=f"In the rewrite <lambda>: .*{message}"):
        seamline.compile(cubed())


def test_the_indices_that_a_rewrite_brings_into_use_are_checked():
    g = Builder()
    graph = g.finish(y=g.input("table", [3, 4]) + g.reshape(g.input("rows", [3], I32), 3, 1))
    seamline.rewrite(lambda g, node: g.take_rows(node.inputs[0], node.inputs[1].inputs[0]))
    with seamline.compile(graph) as program, pytest.raises(seamline.OptionError, match="takes 0 to 2"):
        program(table=np.ones((3, 4)), rows=[0, 1, 9])


@pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")
def test_so_are_those_that_it_makes():
    class Beyond(Op):
        def infer(self, indices):
            return indices

        def evaluate(self, indices):
            return indices + 1000

    g = Builder()
    graph = g.finish(y=g.take_rows(g.input("table", [3, 4]), g.top_k(g.input("x", [3]), 2)[0]))
    seamline.rewrite(lambda g, node: g.apply(Beyond(), node) if node.op.name == "top_k" else None)
    with seamline.compile(graph) as program, pytest.raises(seamline.GraphError, match="where 0 to 2 is allowed"):
        program(table=np.ones((3, 4)), x=[0, 1, 2])
