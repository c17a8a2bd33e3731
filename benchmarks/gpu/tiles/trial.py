"""Runs one problem with one tile. Scratch depends on the tile, so each is planned and allocated anew."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

import seamline
from seamline.backends.cuda.backend import CudaBackend
from seamline.backends.cuda.hardware import Hardware
from seamline.backends.cuda.lowering import tuning
from seamline.graph.ops import Cache

from ...processes import BenchmarkError
from ..card import seconds_of
from ..setting import CARD
from .candidates import Tile
from .problems import Problem

Results = dict[str, NDArray[Any]]


class Trial:
    def __init__(self, problem: Problem, least_bytes: int) -> None:
        self._key, self._case = problem.question.key, problem.case(least_bytes)
        self._graph = self._case.finish()
        values = sum(node.type.nbytes for node in self._graph.nodes if isinstance(node.op, Cache)) // 2
        self._cached = self._case.rng.standard_normal(values, np.float32).astype(np.float16).view(np.uint8)

    def results(self, tile: Tile) -> Results:
        with self._compiled(tile) as program:
            return program(**self._case.inputs)

    def seconds(self, tile: Tile, repeats: int) -> float:
        """Of the launches alone, for one copy of the work."""
        with self._compiled(tile) as program:
            card = program.plan.trial.devices[CARD]
            assert isinstance(card, CudaBackend)
            with _recording(card.hardware) as launches:
                program(**self._case.inputs)
            return seconds_of(lambda: [launch() for launch in launches], card.hardware, repeats) / self._case.copies

    @contextmanager
    def _compiled(self, tile: Tile) -> Iterator[seamline.Program]:
        asked, others = set(), tuning.from_table

        def answer(question: tuning.Question) -> Tile:
            asked.add(question.key)
            return tile if question.key == self._key else others(question)

        with patch.object(tuning, "from_table", answer):
            program = seamline.compile(self._graph, self._case.weights, devices=CARD, strict=True, cuda_graphs=False)
        with program:
            if self._key not in asked:
                raise BenchmarkError(f"The graph for `{self._key}` asks only about {sorted(asked)}.")
            (runner,) = program._loaded.runners.values()
            for page, data in enumerate(np.split(self._cached, self._case.pages) if self._case.pages else ()):
                runner.upload_part(None, page, data)
            yield program


@contextmanager
def _recording(hardware: Hardware) -> Iterator[list[Callable[[], object]]]:
    launches: list[Callable[[], object]] = []

    def record(method: Callable[..., object], *arguments: object) -> None:
        launches.append(partial(method, *map(_with_own_indices, arguments)))
        method(*arguments)

    with patch.multiple(hardware, launch=partial(record, hardware.launch), multiply=partial(record, hardware.multiply)):
        yield launches


def _with_own_indices(argument: Any) -> Any:
    """Later launches reuse the inputs' memory. Stale floats cost a replay nothing, but stale indices lead anywhere."""
    if type(argument) is dict:
        return {name: _with_own_indices(value) for name, value in argument.items()}
    if type(argument) is tuple:
        return tuple(map(_with_own_indices, argument))
    return argument.clone() if isinstance(argument, torch.Tensor) and argument.dtype == torch.int32 else argument
