import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline import GraphError, SeamlineWarning
from seamline.graph import F16, I32, Builder, Graph, Node, Symbol, TensorType
from seamline.graph.alias import alias_of
from seamline.graph.ops import Copy, Reshape
from seamline.graph.verifier import verify

T = Symbol("T", 8)


def test_a_graph_prints_one_typed_line_per_node_and_drops_dead_ones():
    g = Builder()
    x = g.input("x", [T, 4])
    g.softmax(x)
    y = x + g.linear(x, g.weight("up.weight", [4, 4], F16)) * 0.5
    assert str(g.finish(y=y)).splitlines() == [
        "%x         : f32[T,4] = input",
        "%up.weight : f16[4,4] = weight",
        "%up        : f32[T,4] = linear %x, %up.weight",
        "%scale     : f32[T,4] = scale %up ($0 * 0.5)",
        "%add       : f32[T,4] = add %x, %scale ($0 + $1)",
        "return %add",
    ]


def test_a_type_error_quotes_the_shapes_and_the_callers_line():
    g = Builder()
    with pytest.raises(GraphError) as error:
        g.linear(g.input("x", [T, 4]), g.weight("w", [3, 5]))
    assert "linear of %x: f32[T,4], %w: f32[3,5]: the weight must be [rows,4]" in str(error.value)
    assert 'g.linear(g.input("x", [T, 4]), g.weight("w", [3, 5]))' in str(error.value)


@pytest.mark.parametrize("shape", [(32,), (4, T), (T, 5), (2, T, 2)])
def test_a_reshape_cannot_move_values_across_a_symbol(shape):
    g = Builder()
    with pytest.raises(GraphError, match="cannot be seen as"):
        g.reshape(g.input("x", [T, 4]), *shape)


def test_names_are_unique_even_where_a_numbered_one_was_taken():
    g = Builder()
    x = g.input("scale_1", [4])
    names = [node.name for node in g.finish(y=x * 2 * 3 * 4).nodes]
    assert names == ["scale_1", "scale", "scale_2", "scale_3"]


@given(st.data())
def test_an_alias_finds_the_values_that_numpy_does_and_copies_only_where_numpy_must(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    g, memory = Builder(), np.arange(np.prod(shape))
    node, array = g.input("x", shape), memory.reshape(shape)
    for kind in data.draw(st.lists(st.sampled_from(["permute", "slice", "reshape"]), max_size=4)):
        if kind == "permute":
            axes = data.draw(st.permutations(range(array.ndim)))
            node, array = g.permute(node, *axes), array.transpose(axes)
        elif kind == "slice":
            axis = data.draw(st.integers(0, array.ndim - 1))
            start = data.draw(st.integers(0, array.shape[axis] - 1))
            stop = data.draw(st.integers(start + 1, array.shape[axis]))
            node, array = g.slice(node, start, stop, axis), array[(slice(None),) * axis + (slice(start, stop),)]
        else:
            first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
            node, array = g.reshape(node, first, array.size // first), array.reshape(first, -1)
            assert isinstance(node.inputs[0].op, Copy) != np.shares_memory(array, memory)
            memory = memory if np.shares_memory(array, memory) else array.ravel()
    alias = alias_of(node)
    found = np.lib.stride_tricks.as_strided(
        memory[alias.offset :], array.shape, [s * memory.itemsize for s in alias.strides]
    )
    assert np.array_equal(found, array)


class TestCacheVersions:
    def setup_method(self):
        self.g = g = Builder()
        self.keys, self.values = (g.cache(holds, holds, [2, 32, 1, 4], F16) for holds in ("keys", "values"))
        self.rows, self.slots = g.input("rows", [T, 1, 4]), g.input("slots", [T], I32)

    def attend(self, keys, values):
        addressing = (self.g.input("pages", [1, 2], I32), self.slots, self.slots)
        return self.g.attend(self.rows, keys, values, addressing, Symbol("S", 64), scale=1)

    def test_the_last_version_becomes_an_output(self):
        written = self.g.write_rows(self.keys, self.rows, self.slots)
        graph = self.g.finish(y=self.attend(written, self.values))
        assert graph.outputs["keys"] is written
        with pytest.raises(GraphError, match="last version, must be an output"):
            verify(Graph(graph.nodes, {"y": graph.outputs["y"]}))

    def test_a_replaced_version_cannot_be_read(self):
        self.g.write_rows(self.keys, self.rows, self.slots)
        with pytest.raises(GraphError, match="%scores: it uses %keys, a cache version that an earlier write replaced"):
            self.g.finish(y=self.attend(self.keys, self.values))

    def test_a_version_is_written_once(self):
        first = self.g.write_rows(self.keys, self.rows, self.slots)
        self.g.write_rows(self.keys, self.rows, self.slots)
        with pytest.raises(GraphError, match="earlier write replaced"):
            self.g.finish(y=self.attend(first, self.values))

    def test_keys_and_values_cannot_be_swapped(self):
        with pytest.raises(GraphError, match="needs a cache of keys"):
            self.g.finish(y=self.attend(self.values, self.keys))

    def test_other_ops_cannot_read_a_cache(self):
        with pytest.raises(GraphError, match="cannot read the cache"):
            self.g.finish(y=self.g.copy(self.keys))


def test_the_verifier_refuses_what_a_faulty_pass_could_make():
    g = Builder()
    x = g.input("x", [3, 4])
    y, swapped = x * 2, g.permute(x, 1, 0)
    mistyped = Node(y.op, (x,), (TensorType(F16, (3, 4)),), "bad")
    unstrided = Node(Reshape((12,)), (swapped,), (TensorType(x.type.dtype, (12,)),), "bad")
    for nodes, fault in [
        ((y, x), "does not come before it"),
        ((x, y, y), "listed twice"),
        ((x, mistyped), "break the op's rule"),
        ((x, swapped, unstrided), "no strides express"),
    ]:
        with pytest.raises(GraphError, match=fault):
            verify(Graph(nodes, {"y": nodes[-1]}))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda g, x: g.finish(x=x, y=g.input("y", [Symbol("T", 9)])),
            "two symbols are named T, with the bounds 8 and 9",
        ),
        (lambda g, x: g.input("y", ["T", 2]), "a whole number or a Symbol"),
        (lambda g, x: g.reshape(x, (4,)), "a whole number or a Symbol"),
        (lambda g, x: x * np.ones(2), "not by ndarray"),
        (lambda g, x: x - np.ones(2), "make an array a weight or an input"),
        (lambda g, x: x + g.input("y", [8, 4]), "the sizes T and 8 do not broadcast"),
        (lambda g, x: max(x, 0), "no truth value.*g.maximum"),
        (lambda g, x: 0 < x < 1, "no truth value"),
        (lambda g, x: g.where(x == 0, x, 1), r"write g.equal\(x, y\)"),
        (lambda g, x: x + (x != 0), r"write g.equal\(x, y\)"),
        (lambda g, x: g.maximum(1, 2), "only numbers"),
        (lambda g, x: x + 1e40, "beyond the range of f32"),
        (lambda g, x: 2**x, "must be a number"),
        (lambda g, x: x**x, "must be a number"),
        (lambda g, x: g.concat(x), "takes a list"),
        (lambda g, x: g.concat([g.permute(x, 1, 0)] * 2), "must have a fixed size"),
        (lambda g, x: g.rms_norm(x, g.weight("w", [1]), 1e-5), r"weights must be \[4\]"),
        (lambda g, x: g.top_k(x, 5), "cannot choose 5 of 4"),
        (lambda g, x: g.route(x, 2, groups=(3, 1)), "cannot divide 4 experts into 3 groups"),
        (lambda g, x: g.route(x, 2, gating="tanh"), "no gating 'tanh'"),
        (lambda g, x: x @ x, r"the second operand must be \[…,4,columns\]"),
        (lambda g, x: g.attend(x, x, x, (x, x, x), 64, scale=1), "needs a Symbol for its columns"),
        (lambda g, x: g.attend(x, x, x, (x, x, x), T, scale=1, window=0), "a positive window"),
    ],
)
def test_a_mistake_is_a_graph_error(mistake, message):
    g = Builder()
    with pytest.raises(GraphError, match=message):
        mistake(g, g.input("x", [T, 4]))


def test_a_product_with_a_truth_value_gets_a_warning():
    x = Builder().input("x", [T, 4])
    with pytest.warns(SeamlineWarning, match=r"multiplied by False.*g.equal"):
        (x == 0) * x
