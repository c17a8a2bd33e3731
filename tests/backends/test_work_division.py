"""On every instruction set, each op of a real step has enough chunks for a large machine. No kernel is compiled."""

from dataclasses import replace
from itertools import product
from math import prod
from types import SimpleNamespace

import pytest

import seamline
from seamline.backends.cpu import backend
from seamline.backends.cpu.isa import ISAS
from seamline.backends.cpu.tasks import most_chunks
from seamline.benchmarks.shapes import SHAPES, write_shape
from seamline.engine.session import Feed
from seamline.graph import Symbol

THREADS = 64
CONTEXT = 4096
SMALL_CHUNK = 1 << 18
"""In the tasks' cost. One core needs some twenty microseconds for it, so finer division would gain little."""

MODELS = {
    "qwen3-0.6b": (SHAPES["qwen3-0.6b"], "Q8_0"),
    "llama-3.2-1b": (SHAPES["llama-3.2-1b"], "F16"),
    "llama-3.1-8b": (SHAPES["llama-3.1-8b"], "Q4_K_M"),
    "granite-1b-a400m": (SHAPES["granite-1b-a400m"], "Q4_K_M"),
    "one-kv-head": (replace(SHAPES["llama-3.2-1b"], heads=8, kv_heads=1, head_size=256), "Q4_0"),
}
SHORT = {("one-kv-head", 1): 16}
"""A known limit: one cache head has a unit for each segment of positions."""


class Recorded:
    """Stands in for a task table."""

    def __init__(self, stages, *_):
        self.stages = stages

    def set_sizes(self, sizes):
        self.sizes = sizes

    def chunks(self, task):
        counts = [replace(n, dim=self.sizes[n.dim.name]) if isinstance(n.dim, Symbol) else n for n in task.units]
        return min(prod(count.bound for count in counts), most_chunks(task.cost, THREADS))


@pytest.fixture(scope="module", params=list(product(MODELS, ISAS)), ids="-".join)
def step(request, tmp_path_factory):
    """Gives the tables that run for the last tokens of a full context. Only a single token gets logits."""
    (shape, mix), isa = MODELS[request.param[0]], ISAS[request.param[1]]
    path = tmp_path_factory.mktemp("division") / "model.gguf"
    write_shape(replace(shape, layers=2, vocab=32000), mix, path)
    tables = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "best_isa", lambda: isa)
        patch.setattr(backend, "TaskTable", Recorded)
        patch.setattr(backend, "ThreadPool", lambda *_: SimpleNamespace(run=tables.append, close=tables.clear))
        patch.setattr(backend.CpuBackend, "upload_weights", lambda *_: None)
        with seamline.load(path, devices="cpu", threads=THREADS, context=CONTEXT, batch=512) as llm:

            def run(tokens):
                llm._session.cache.clear()
                llm._session.extend(0, [1] * (CONTEXT - tokens))
                tables.clear()
                llm._session.step([Feed(0, [1] * tokens)], [0] if tokens == 1 else [])
                return tables

            yield run


@pytest.mark.parametrize("tokens", [1, 512])
def test_each_large_stage_has_a_chunk_for_most_of_64_threads(step, tokens, request):
    short, checked = set(), 0
    enough = SHORT.get((request.node.callspec.params["step"][0], tokens), THREADS // 2)
    for table in step(tokens):
        for stage in table.stages:
            chunks, cost = sum(map(table.chunks, stage)), sum(task.cost for task in stage)
            wanted = min(cost // SMALL_CHUNK, enough)
            checked += wanted > 1
            if chunks < wanted and all(map(table.chunks, stage)):
                short.add(f"{stage[0].kernel.kernel.body.__name__}: {chunks} chunks for a cost of {cost >> 10} Ki")
    assert checked >= 6
    assert not short, "\n".join(sorted(short))
