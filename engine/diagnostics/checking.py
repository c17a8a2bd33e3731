"""Compares every node of a plan, as its device runs it, with the reference."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...backends.definitions import Array, Operand, Stored, evaluate
from ...errors import DoesNotFitError
from ...graph.alias import storage_of, weight_of
from ...graph.node import Node
from ...graph.ops import PAGE_CELLS, Cache, Transfer
from ...graph.record import record
from ...graph.state_ops import Scan, State
from ...graph.types import Sizes
from ...passes.pipeline import run_passes
from ...scheduler.runner import Arrays, Runner
from ...scheduler.trials import DECODE, PREFILL
from ..model import Model
from ..session import Feed, Session

MOST_TOKENS = 64
_FLOAT_TOLERANCE = 5e-3
_INT8_TOLERANCE = 6e-2
"""Of the rows' mean error against their size. The first allows f16, and the second activations of 8 bits."""
_WORST_ROW_ALLOWANCE = 8
"""A single row may be this much worse, as one with a huge outlier is once it is rounded."""


@record
class Comparison:
    phase: str
    node: Node
    error: float
    fault: str | None


def check_nodes(session: Session, tokens: Sequence[int]) -> list[Comparison]:
    """A prefill and one decode step, up to the first node with a fault.

    The reference is given the operands that the device really had, so an error does not spread to later nodes.
    """
    tokens = list(tokens[: min(MOST_TOKENS, session.batch, max(session.plan.context - 1, 1))])
    checker = Checker(session.model)
    session.cache.release(0, keep=False)
    found = checker.compare(PREFILL, session.loaded.runners[PREFILL], *_step(session, tokens))
    if not found[-1].fault and len(tokens) < session.plan.context:
        found += checker.compare(DECODE, session.loaded.runners[DECODE], *_step(session, tokens[-1:]))
    elif found[-1].fault and (placed := found[-1].node.placement) and placed.parts > 1:
        found += _look_inside(session, tokens)
    session.cache.release(0, keep=False)
    return found


def _look_inside(session: Session, tokens: list[int]) -> list[Comparison]:
    """The part of a fused node that goes wrong, if it does so unfused too."""
    plan, target = session.plan, session.plan.phases[DECODE].target
    graph = session.model.planned_graph(plan, PREFILL, len(tokens)).graph
    unfused = run_passes(graph, replace(target, skip_passes=target.skip_passes | {"fuse"}))
    try:
        with session.loaded.extra_phase(unfused) as runner:
            session.cache.release(0, keep=False)
            last = Checker(session.model).compare(f"{PREFILL}, unfused", runner, *_step(session, tokens))[-1]
    except DoesNotFitError:
        return []
    return [last] if last.fault else []


def _step(session: Session, tokens: list[int]) -> tuple[Arrays, Sizes]:
    prepared = session.prepare([Feed(0, tokens)], [len(tokens) - 1])
    session.cache.append(0, tokens)
    return prepared


class Checker:
    """It follows the caches, which must start empty."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._caches: dict[str, Operand] = {}

    def compare(self, phase: str, runner: Runner, inputs: Arrays, sizes: Sizes) -> list[Comparison]:
        found: list[Comparison] = []
        expected: list[Array] = []
        for node, done in runner.trace(inputs, sizes):
            if isinstance(node.op, Transfer):
                continue
            with np.errstate(all="ignore"):
                if not done:
                    expected = evaluate(node.op, [self._operand(x, runner) for x in node.inputs], sizes)
                    continue
                found.append(Comparison(phase, node, *self._compare(node, runner, expected)))
            if found[-1].fault:
                break
        return found

    def _compare(self, node: Node, runner: Runner, expected: list[Array]) -> tuple[float, str | None]:
        # What the device stored shows in the nodes that read it, and in the next step.
        for cache in () if isinstance(node.op, Scan) else node.inputs[: node.op.caches_written]:
            cells = np.divmod(runner.read(node.inputs[2], runner.sizes), PAGE_CELLS)
            if not np.isfinite(self._operand(cache, runner)[cells]).all():
                return 0.0, f"overflows its {cache.type.dtype} cache"
        error = 0.0
        for result, wanted in enumerate(expected, node.op.caches_written):
            actual = runner.read(node, runner.sizes, result)
            masked = np.isneginf(wanted) & np.isneginf(actual)
            actual, wanted = (np.where(masked, 0, values).astype(np.float64) for values in (actual, wanted))
            if not np.isfinite(actual).all():
                largest = np.abs(wanted).max()
                cause = f"the reference reaches {largest:.6g}" if np.isfinite(largest) else "nor is the reference's"
                return float("inf"), f"is not finite; {cause}"
            sizes = np.maximum(np.linalg.norm(wanted, axis=-1), 1e-4)
            errors = np.linalg.norm(actual - wanted, axis=-1) / sizes
            error = max(error, float(errors.mean()), float(errors.max()) / _WORST_ROW_ALLOWANCE)
        tolerance = _INT8_TOLERANCE if any(x.type.dtype.quantized for x in node.inputs) else _FLOAT_TOLERANCE
        return (
            error,
            None if error <= tolerance else f"differs from the reference by {error:.2g}; {tolerance} is allowed",
        )

    def _operand(self, node: Node, runner: Runner) -> Operand:
        kind, origin = node.type, storage_of(node).node
        if weight := weight_of(node):
            rows = self._model.all_weights[weight.key].rows(slice(None))
            return Stored(rows.reshape(*kind.bounds[:-1], -1), kind.dtype)
        if isinstance(origin.op, State):
            return self._caches.setdefault(origin.name, np.zeros(kind.bounds, np.float32))
        if isinstance(origin.op, Cache):
            shape = (*kind.bounds[:-1], kind.dtype.nbytes(kind.bounds[-1]))
            return self._caches.setdefault(origin.name, Stored(np.zeros(shape, np.uint8), kind.dtype))
        return runner.read(node, runner.sizes).copy()
