"""A launch may start before earlier ones end. The interpreter runs them in turn, so this watches what each touches."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from cuda_cases import CASES, check_on
from guarded_interpreter import BUILDER
from interpreter_tiles import large_tiles, use
from op_cases import Maker
from tiny_gguf import EXPERTS, LLAMA
from tiny_models import quick_for

import seamline
from seamline.backends.cuda import discovery
from seamline.backends.cuda.hardware import Interpreter
from seamline.backends.cuda.lowering import Traits, call_of
from seamline.backends.cuda.split import CompiledSplit, options_of
from seamline.benchmarks.shapes import write_shape
from seamline.graph.splits import needs_kernel


class Watch:
    """Until a program has waited, it may write nothing, and read nothing that its split has written."""

    def __init__(self, monkeypatch):
        self.written, self.has_waited, self.early_loads = None, True, set()
        self._patch = monkeypatch
        monkeypatch.setattr(discovery, "DEFAULT_CAPABILITY", 90)
        use(monkeypatch, lambda question: {"on": 1} if question.key == "overlap" else large_tiles(question))
        self._before(BUILDER, "set_grid_idx", self._start_program)
        self._before(BUILDER, "create_masked_load", self._load)
        self._before(BUILDER, "create_masked_store", lambda pointers, _, mask, *__: self._store(pointers, mask))
        self._before(BUILDER, "create_atomic_rmw", lambda _, pointers, __, mask, *___: self._store(pointers, mask))
        self._before(Interpreter, "launch", self._listen)
        run = CompiledSplit.__call__

        def watched(split, sizes):
            self.written = set()
            event = run(split, sizes)
            assert self.has_waited
            self.written = None
            return event

        monkeypatch.setattr(CompiledSplit, "__call__", watched)

    def _before(self, owner, name, action):
        method = getattr(owner, name)
        self._patch.setattr(owner, name, lambda *given: action(*given) or method(*given))

    def _listen(self, _, kernel, *__):
        for module in map(sys.modules.get, (kernel.fn.__module__, "seamline.backends.cuda.kernels.primitives")):
            self._patch.setattr(module, "wait_for_earlier", lambda: setattr(self, "has_waited", True), raising=False)

    def _start_program(self, *_):
        assert self.has_waited, "a program that never waits lets the next launch pass the one before"
        self.has_waited = self.written is None

    def _load(self, pointers, mask, *_):
        if not self.has_waited:
            self.early_loads.update(_words(pointers, mask))
            assert self.written.isdisjoint(_words(pointers, mask)), "it reads a result too early"

    def _store(self, pointers, mask):
        assert self.has_waited, "it writes too early"
        if self.written is not None:
            self.written.update(_words(pointers, mask))


def _words(pointers, mask):
    return (pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)] // 4).tolist()


@pytest.mark.interpreter
@pytest.mark.parametrize("shape", [LLAMA, EXPERTS], ids=["dense", "experts"])
def test_a_model_reads_only_weights_and_inputs_early(shape, interpreter, tmp_path, monkeypatch):
    watch = Watch(monkeypatch)
    write_shape(replace(shape, layers=1), "Q8_0", path := tmp_path / "model.gguf", True)
    with seamline.load(path, devices="cuda:0") as llm:
        llm.generate([1, 2, 3, 4, 5], max_tokens=2, seed=0, ignore_eos=True)
        (weights,) = (each for each in llm.plan.trial.devices["cuda:0"].buffers if each.kind == "weights")
        assert any(0 <= 4 * word - weights.address < weights.nbytes for word in watch.early_loads)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", quick_for([case.name for case in CASES], "attention-plain-few", "heads-normed"))
def test_every_kernel_waits_before_it_needs_to(name, interpreter, monkeypatch):
    watch = Watch(monkeypatch)
    check_on("cuda:0", next(case for case in CASES if case.name == name))
    assert watch.has_waited


@pytest.mark.interpreter
def test_positions_that_a_launch_works_out_are_waited_for(interpreter, monkeypatch):
    m, _ = Maker(), Watch(monkeypatch)
    x, positions = m.floats(2, 1, 32), m.g.take_rows(m.ints([5, 6, 7], 3), m.ints([2, 0], 2))
    graph = m.g.finish(y=m.g.rope(x, positions, seamline.graph.Rotary(32)))
    with seamline.compile(graph, devices="cuda:0", strict=True) as ours, seamline.compile(graph, devices="cpu") as cpu:
        np.testing.assert_allclose(ours(**m.inputs)["y"], cpu(**m.inputs)["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("capability", "tokens", "table", "overlaps"),
    [(90, 1, 1, True), (90, 1, 0, False), (89, 1, 1, False), (90, 64, 1, False)],
)
def test_launches_after_the_first_overlap_in_a_short_step_where_the_table_says_so(capability, tokens, table, overlaps):
    m = Maker()
    x = m.floats(m.symbol("T", tokens), 64)
    graph = m.g.finish(y=m.g.linear(m.g.linear(x, m.weight(64, 64)), m.weight(64, 64)))
    traits = Traits(capability, lambda question: {"on": 1} if question.key == "overlap" and table else {})
    work = traits.work([(call_of(node), 0) for node in graph.nodes if needs_kernel(node)], tokens)
    first, *others = (options_of(launch, capability)["launch_pdl"] for launch in work)
    assert (first, set(others)) == (False, {overlaps})
