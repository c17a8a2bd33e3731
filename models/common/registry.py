"""Architectures by name."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TypeVar

from ...errors import GraphError, ModelFileError, OptionError, SeamlineError, is_from_signal_handler
from ...graph.blame import blame
from ...graph.builder import Builder
from ...graph.node import Graph, Node
from ...graph.ops import f32
from ...graph.record import record
from ...graph.types import TensorType
from .checkpoint import Checkpoint
from .mismatch import MismatchError
from .packed_step import PackedStep
from .params import Params
from .step import Step, StepLimits
from .unread_keys import Watched
from .weights import Weights

_ARCHITECTURES = __package__.rpartition(".")[0]

Build = Callable[[Builder, Params, Weights, Step], Node]
Assemble = Callable[[Builder, Params, Weights, StepLimits], tuple[Step, dict[str, Node]]]
"""Puts a whole graph around an architecture's `result`, and gives its outputs."""
BuildT = TypeVar("BuildT", bound=Build)


@record
class ModelGraph:
    graph: Graph
    pools: Mapping[int | None, int]
    """The pages that each window size has."""
    notes: tuple[str, ...]
    unused: tuple[str, ...]
    read_keys: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    state_slots: int = 0


@record
class Architecture:
    name: str
    build: Build
    checkpoint: Checkpoint
    adjacent_rope: bool
    module: str
    """Where it was registered."""
    encoder: bool = False

    @property
    def built_in(self) -> bool:
        return self.module.startswith(f"{_ARCHITECTURES}.")

    def model_graph(
        self, params: Params, tensors: Mapping[str, TensorType], limits: StepLimits, assemble: Assemble | None = None
    ) -> ModelGraph:
        g, keys = Builder(), Watched(params.values)
        params = replace(params, values=keys)
        weights = Weights(g, params, tensors)
        with self.faults_explained(params.source):
            step, outputs = (assemble or self._generator)(g, params, weights, limits)
            if "attention.sliding_window" not in keys.read and not self.built_in:
                _check_window(params, step)
            if limits.mtp and not step.outputs:
                raise OptionError(f"Seamline cannot draft with the MTP block of {self.name}. Use --draft lookup.")
            graph = g.finish(**outputs)
        g._forget_nodes()
        notes, unused = (*weights._loop_notes(), *step.notes), weights.unused_by(graph)
        return ModelGraph(graph, step.pools, notes, unused, frozenset(keys.read), state_slots=step.state_slots)

    def _generator(self, g: Builder, p: Params, w: Weights, limits: StepLimits) -> tuple[Step, dict[str, Node]]:
        if self.encoder:
            raise OptionError(
                f"{p.source} is an encoder, for embedding or reranking. Name a model that generates text."
            )
        logits = self.result(g, p, w, step := Step(g, limits))
        return step, {"logits": logits, **step.outputs}

    def result(self, g: Builder, p: Params, w: Weights, step: Step) -> Node:
        """Logits, or an encoder's last hidden states."""
        result = self.build(g, p, w, step)
        if not isinstance(result, Node) or result.type != f32(step.output_rows.shape[0], result.type.bounds[-1]):
            code = getattr(self.build, "__code__", None)
            place = f" (at {code.co_filename}:{code.co_firstlineno})" if code else ""
            what, width = ("hidden states", "width") if self.encoder else ("logits", "vocabulary")
            raise GraphError(
                f"it must return {what} for the rows in step.output_rows, as f32[R,{width}], not {result!r}{place}"
            )
        return result

    @contextmanager
    def faults_explained(self, source: str) -> Iterator[None]:
        """A built-in definition is known to be right, so a fault is the file's. A user's is shown by its line."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OptionError) or is_from_signal_handler(error):
                raise
            if not self.built_in:
                if isinstance(error, MismatchError):
                    error.args = (error.for_author or str(error),)
                kind = type(error) if isinstance(error, SeamlineError) else GraphError
                raise kind(f"In the architecture {self.name}: {blame(error, self.module)}") from error
            if not isinstance(error, GraphError):
                raise
            fault = str(error).partition("\n")[0]
            raise ModelFileError(
                f"{source} does not suit {self.name}: {fault}. Convert or download it again."
            ) from None


def _check_window(params: Params, step: Step) -> None:
    windows = [window for layer in range(params.layers) if (window := params.window(layer))]
    if windows and min(windows) < step.context and (list(step.pools) == [None] or isinstance(step, PackedStep)):
        raise GraphError(
            f"{params.source} has a sliding window of {min(windows)} tokens, but attention sees them all. "
            "Pass window=p.window(w.index) to cached_attention, or keep the context within the window."
        )


_built_in: list[Architecture] = []
_added: list[Architecture] = []


def architecture(
    name: str, *, checkpoint: Checkpoint | None = None, adjacent_rope: bool = False, encoder: bool = False
) -> Callable[[BuildT], BuildT]:
    """Register a function that builds a model's logits.

    `name` is GGUF's `general.architecture`. `checkpoint` describes its safetensors, if they differ from the usual.
    `adjacent_rope` says that its GGUF files have query and key rows reordered so that rotary pairs are neighbours.
    An `encoder` attends both ways, and returns hidden states in place of logits. It embeds or reranks.
    """
    if not isinstance(name, str):
        raise OptionError('An architecture needs a name, as in @seamline.architecture("myarch").')
    if not isinstance(checkpoint, Checkpoint | None):
        raise OptionError(f"checkpoint is {type(checkpoint).__name__}; it must be a seamline.models.Checkpoint.")
    module = sys._getframe(1).f_globals.get("__name__", "")

    def register(build: BuildT) -> BuildT:
        entry = Architecture(name, build, checkpoint or Checkpoint([name]), adjacent_rope, module, encoder)
        (_built_in if entry.built_in else _added).append(entry)
        return build

    return register


def registered(wanted: str = "") -> list[Architecture]:
    """Users' own come last. Of two with one name, the later counts.

    If a built-in file has the `wanted` name, the others are not imported, and may be missing here.
    """
    files = _built_in_files()
    for name in files & {file_of(wanted)} or files:
        importlib.import_module(f"{_ARCHITECTURES}.{name}")
    return [*sorted(_built_in, key=lambda each: each.module), *_added]


def file_of(name: str) -> str:
    """That of a built-in architecture, without `.py`."""
    return name.replace("-", "_")


def withdraw(module: str) -> list[Architecture]:
    """Take back what a module registered."""
    taken = [each for each in _added if each.module == module]
    _added[:] = [each for each in _added if each.module != module]
    return taken


@cache
def _built_in_files() -> frozenset[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_ARCHITECTURES).__path__)
    return frozenset(module.name for module in modules if not module.ispkg)
