"""Any hand-built graph, through the same passes and scheduler as a model."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..backends.devices import open_devices
from ..backends.host_memory import ArrayWeight
from ..errors import OptionError, SeamlineError, SeamlineWarning
from ..formats.codec import encode
from ..graph.alias import storage_of
from ..graph.dtypes import I32, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0
from ..graph.node import Graph
from ..graph.ops import Cache, Input, Weight
from ..graph.types import Symbol
from ..options import Options
from ..passes.plugin_rewrites import apply_rewrites
from ..scheduler.loaded import Loaded
from ..scheduler.plan import Plan
from ..scheduler.planning import make_plan
from ..scheduler.trials import Workload
from .forks import Turns
from .index_checks import IndexChecks
from .plugins import rewrites_for
from .profiling.op_timing import Profiler
from .profiling.profile import Profile

Result = TypeVar("Result")

_PHASE = "run"
_MODEL_OPTIONS = (
    "context",
    "batch",
    "parallel",
    "draft",
    "cache_",
    "snapshots",
    "quantize",
    "tokenizer",
    "chat_",
    "rope_",
    "yarn_",
    "lora",
    "mmproj",
    "image_",
    "pooling",
)
_ENCODABLE = (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1)
_BENCH_SECONDS = 0.5
_PROFILED_CALLS = 9


class Program:
    """Get one from `seamline.compile`. Call it with an array for each input; it returns one for each output."""

    def __init__(self, graph: Graph, loaded: Loaded, index_weights: Mapping[str, NDArray[Any]]) -> None:
        self._loaded, self._index_weights = loaded, index_weights
        self._inputs = {node.op.key: node.type for node in graph.nodes if isinstance(node.op, Input)}
        self._outputs = [
            name for name, node in graph.outputs.items() if not isinstance(storage_of(node).node.op, Cache)
        ]
        self._indices = IndexChecks(graph)
        self._turns = Turns(loaded.plan)

    @property
    def plan(self) -> Plan:
        return self._loaded.plan

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, NDArray[Any]]:
        arrays, sizes = self._checked(inputs)
        return self._in_turn(lambda: self._run(arrays, sizes))

    def memory(self) -> dict[str, dict[str, int]]:
        """The bytes that each device has allocated: weights, cache and compute."""
        return self._loaded.memory()

    def close(self) -> None:
        if not self._turns.refusal:  # or what it would free is the parent's
            self._turns.take(self._loaded.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _in_turn(self, function: Callable[[], Result]) -> Result:
        def if_open() -> Result:
            if not self._loaded.runners:
                raise SeamlineError("This program is closed. Compile it again.")
            return function()

        if self._turns.refusal:
            raise SeamlineError(self._turns.refusal)
        return self._turns.take(if_open)

    def _run(self, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[str, int]) -> dict[str, NDArray[Any]]:
        runner = self._loaded.runners[_PHASE]
        runner.run(arrays, sizes)
        return {name: runner.output(name, sizes).copy() for name in self._outputs}

    def _profile(self, inputs: Mapping[str, ArrayLike]) -> Profile:
        arrays, sizes = self._checked(inputs)

        def measure() -> Profile:
            profiler = Profiler(self._loaded)
            profiler.measure(_PHASE, lambda: self._run(arrays, sizes), lambda: None, _PROFILED_CALLS, None)
            return profiler.finish()

        return self._in_turn(measure)

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> tuple[dict[str, NDArray[Any]], dict[str, int]]:
        if inputs.keys() != self._inputs.keys():
            raise OptionError(f"The graph's inputs are {sorted(self._inputs)}, but it was given {sorted(inputs)}.")
        arrays = {name: _array(name, value) for name, value in inputs.items()}
        sizes: dict[str, int] = {}
        for name, kind in self._inputs.items():
            array = arrays[name]
            for dim, size in zip(kind.shape, array.shape, strict=False):
                if isinstance(dim, Symbol) and 0 < size <= dim.bound:
                    sizes.setdefault(dim.name, size)
            expected = tuple(sizes.get(dim.name) if isinstance(dim, Symbol) else dim for dim in kind.shape)
            if array.shape != expected or array.dtype.kind not in ("iu" if kind.dtype == I32 else "fiu"):
                symbols = "".join(f", with {d} from 1 to {d.bound}" for d in kind.shape if isinstance(d, Symbol))
                raise OptionError(
                    f"{name} is {array.dtype}{list(array.shape)}; it must be {kind}{symbols}, the same in all inputs."
                )
        self._indices.check({**self._index_weights, **arrays}, sizes)
        return arrays, sizes


def compile(graph: Graph, weights: Mapping[str, ArrayLike] | None = None, **options: Any) -> Program:
    """`weights` holds an array for each weight: its values, or as uint8 its bytes as GGUF stores them."""
    if not isinstance(graph, Graph):
        raise OptionError(f"compile takes the graph that Builder.finish returns, not {type(graph).__name__}.")
    checked = Options.from_keywords(options)
    if unusable := [name for name in options if name.startswith(_MODEL_OPTIONS)]:
        raise OptionError(f"{unusable[0]} is an option of language models; a hand-built graph has no use for it.")
    if leaves := [name for name, node in graph.outputs.items() if isinstance(node.op, Weight)]:
        raise OptionError(f"The output {leaves[0]} is a weight. Return a copy of it instead.")
    weights = {} if weights is None else weights
    if not isinstance(weights, Mapping):
        raise OptionError(f"weights must map each weight's name to its array, and is a {type(weights).__name__}.")
    graph, notes = apply_rewrites(graph, rewrites_for(checked.plugin))
    stored = [node.op for node in graph.nodes if isinstance(node.op, Weight)]
    data = {op.key: _weight(Weight(op.key, op.file_type or op.type), weights) for op in stored}
    layers = sorted({node.layer for node in graph.nodes if node.layer is not None})
    workload = Workload("graph", [_PHASE], lambda *_: graph, layers)
    plan = make_plan(workload, open_devices(checked.devices, checked.threads, checked.cuda_graphs), checked)
    plan = replace(plan, choices=[*plan.choices, *notes])
    unused = [f"the graph's outputs do not use the weight {key}" for key in weights if key not in data]
    for warning in (*plan.warnings, *unused):
        warnings.warn(warning, SeamlineWarning, stacklevel=2)
    index_weights = {
        key: w.stored.view(np.int32).reshape(w.type.bounds).copy() for key, w in data.items() if w.type.dtype == I32
    }
    return Program(graph, Loaded(plan, data, lambda _: None), index_weights)


def bench(program: Program, /, **inputs: ArrayLike) -> float:
    """The median seconds of a call, over about half a second and at least five calls, after a warm-up."""
    if not isinstance(program, Program):
        raise OptionError(
            f"bench takes a Program from seamline.compile, not {type(program).__name__}. "
            "For a model, use seamline.profile(llm) or `seamline bench`."
        )
    program(**inputs)
    times: list[float] = []
    while len(times) < 5 or sum(times) < _BENCH_SECONDS:
        start = time.perf_counter()
        program(**inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise OptionError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiu":
        raise OptionError(f"{name} holds {array.dtype}; it must hold numbers.")
    return array


def _weight(op: Weight, given: Mapping[str, ArrayLike]) -> ArrayWeight:
    if op.key not in given:
        raise OptionError(f"The graph has the weight {op.key}, {op.type}. Pass its values in `weights`.")
    array, dtype = _array(op.key, given[op.key]), op.type.dtype
    if array.dtype == np.uint8 and array.size == op.type.nbytes:
        return ArrayWeight(op.type, np.ascontiguousarray(array))
    if array.shape != op.type.shape:
        raise OptionError(f"The weight {op.key} is {op.type}, but its array has the shape {list(array.shape)}.")
    if dtype == I32:
        return ArrayWeight(op.type, array.astype(np.int32).view(np.uint8))
    if dtype.quantized and dtype not in _ENCODABLE:
        raise OptionError(f"The weight {op.key} is {dtype}: pass its {op.type.nbytes} stored bytes, as uint8.")
    return ArrayWeight(op.type, encode(array, dtype))
