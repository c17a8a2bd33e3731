from dataclasses import dataclass

import numpy as np
import pytest
from op_cases import Maker, attention

import seamline
from seamline.graph import DTYPES, I32, Builder, Op, Symbol

T = Symbol("T", 8)
TABLE = np.arange(12.0).reshape(4, 3)


@pytest.fixture
def program():
    g = Builder()
    rows = g.take_rows(g.weight("table", [4, 3]), g.input("ids", [T], I32))
    with seamline.compile(g.finish(y=rows + g.input("x", [T, 3])), {"table": TABLE}, devices="sim,cpu") as compiled:
        yield compiled


def test_one_program_takes_any_size_up_to_the_bound(program):
    for ids in ([3], [0, 1, 2, 3, 3, 2, 1, 0]):
        assert np.array_equal(program(ids=ids, x=np.ones((len(ids), 3)))["y"], TABLE[ids] + 1)
    assert [split["device"] for split in program.plan.to_dict()["phases"]["run"]["splits"]] == ["sim:0"]


def test_bench_gives_seconds_per_call(program, monkeypatch):
    clock = iter(np.arange(100) * 0.25)
    monkeypatch.setattr("time.perf_counter", lambda: next(clock))
    assert seamline.bench(program, ids=[1], x=[[1, 2, 3]]) == 0.25
    with pytest.raises(seamline.OptionError, match="takes a Program"):
        seamline.bench(program.plan)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": [1]}, r"inputs are \['ids', 'x'\], but it was given \['ids'\]"),
        ({"ids": [4], "x": np.ones((1, 3))}, "ids holds 4 to 4, but take_rows takes 0 to 3"),
        ({"ids": [-1], "x": np.ones((1, 3))}, "takes 0 to 3"),
        ({"ids": [2**32], "x": np.ones((1, 3))}, "takes 0 to 3"),
        ({"ids": [0.5], "x": np.ones((1, 3))}, r"it must be i32\[T\]"),
        ({"ids": [0] * 9, "x": np.ones((9, 3))}, "T from 1 to 8"),
        ({"ids": [0, 1], "x": np.ones((1, 3))}, "the same in all inputs"),
    ],
)
def test_bad_inputs_are_refused(program, inputs, message):
    with pytest.raises(seamline.OptionError, match=message):
        program(**inputs)


@pytest.mark.parametrize(("name", "value"), [("i0", 64), ("i3", 2), ("i4", 1), ("i5", 64)])
def test_slots_pages_sequences_and_positions_are_checked(name, value):
    m = Maker()
    with seamline.compile(m.g.finish(y=attention(m, new=(2,), lengths=(40,)))) as program:
        m.inputs[name].flat[-1] = value
        with pytest.raises(seamline.OptionError, match=f"{name} holds .* takes 0 to {value - 1}"):
            program(**m.inputs)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({}, {}, "Pass its values in `weights`"),
        ({"w": np.ones((2, 255))}, {}, r"has the shape \[2, 255\]"),
        ({"w": np.ones((2, 256))}, {}, "pass its 288 stored bytes"),
        ({"w": np.zeros(288, np.uint8)}, {"context": 5}, "context is an option of language models"),
    ],
)
def test_bad_weights_and_options_are_refused(weights, options, message):
    g = Builder()
    graph = g.finish(y=g.linear(g.input("x", [256]), g.weight("w", [2, 256], DTYPES["q4_k"])))
    with pytest.raises(seamline.OptionError, match=message):
        seamline.compile(graph, weights, **options)


def test_what_cpu_has_no_kernel_for_runs_on_numpy_and_the_plan_says_so():
    @dataclass(frozen=True)
    class Mix(Op):
        matrix: np.ndarray

        def infer(self, x):
            return x

        def evaluate(self, x):
            return x @ self.matrix

    g, x = Builder(), np.arange(6.0).reshape(2, 3)
    node = g.input("x", [2, 3]) * 2.0
    graph = g.finish(mixed=g.apply(Mix(np.eye(3)[::-1]), node), gram=g.linear(node, node))
    with pytest.warns(seamline.SeamlineWarning) as caught, seamline.compile(graph, devices="cpu") as program:
        results = program(x=x)
    assert np.array_equal(results["mixed"], 2 * x[:, ::-1])
    assert np.array_equal(results["gram"], 4 * x @ x.T)
    assert [str(warning.message) for warning in caught] == [
        "cpu declined mix: it has no kernel for mix; it runs on reference (mix)",
    ]


@pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")
def test_indices_that_a_plugins_op_makes_are_checked():
    @dataclass(frozen=True)
    class PlusTwo(Op):
        def infer(self, ids):
            return ids

        def evaluate(self, ids):
            return ids + 2

    g = Builder()
    rows = g.take_rows(g.weight("table", [4, 3]), g.apply(PlusTwo(), g.input("ids", [T], I32)))
    with seamline.compile(g.finish(y=rows), {"table": TABLE}, devices="cpu") as program:
        assert np.array_equal(program(ids=[0, 1])["y"], TABLE[2:])
        with pytest.raises(seamline.GraphError, match="gave 2 to 4, where 0 to 3 is allowed"):
            program(ids=[0, 2])


def test_what_is_no_array_is_refused(program):
    for x in ([[1, 2, 3], [1]], [["a", "b", "c"]]):
        with pytest.raises(seamline.OptionError, match=r"^x "):
            program(ids=[0], x=x)
