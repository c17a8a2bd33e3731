"""Runs op cases on cpu with each buffer against a page that cannot be touched. A fault ends the process, so this is a
program: `guard_pages.py ISA GROUP` prints each case's name before it runs it."""

import ctypes
import faulthandler
import mmap
import sys
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import op_cases
import pytest
from op_cases import CASES, Case, attention, linear, take_rows
from wide_isas import use_isa

import seamline
from seamline.backends.cpu.lowering.call import Context
from seamline.backends.host_memory import ArrayWeight
from seamline.backends.interface import Buffer, Tensor
from seamline.formats.quants import PACKED_FORMATS
from seamline.graph import Symbol
from seamline.graph.ops import Weight
from seamline.passes import pipeline
from seamline.scheduler import loaded, residence

_GUARD = 1 << 20
"""Wide enough that a stray row or band lands in it too."""
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(nbytes, side):
    """Filled with what reads as NaN and as index -1, so that a result which depends on unwritten bytes changes."""
    inner = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    room = np.frombuffer(mmap.mmap(-1, inner + 2 * _GUARD), np.uint8)
    for start in (0, _GUARD + inner):
        assert _protect(room.ctypes.data + start, _GUARD, 0) == 0
    room[_GUARD : _GUARD + inner] = 0xFF
    return room[_GUARD + (inner - nbytes if side == "end" else 0) :][:nbytes]


def guard_everything(patch, side):
    """Every value, weight (as given and as repacked), cache and piece of scratch gets memory of its own."""
    pieces_of_scratch, planned_scratch = [], Context.scratch

    def tensor(buffer, offset, kind, *layout):
        if buffer.kind in ("compute", "cache"):
            buffer, offset = Buffer("guarded", guarded(kind.nbytes, side)), 0
        return Tensor(buffer, offset, kind, *layout)

    def scratch(context, nbytes):
        planned_scratch(context, nbytes)
        pieces_of_scratch.append(guarded(nbytes, side))
        return pieces_of_scratch[-1].ctypes.data

    class Residence(residence.Residence):
        def load(self, weights, progress):
            for (device, op), place in self._lasting.items():
                if isinstance(op, Weight):
                    memory = guarded(self._devices[device].stored_size(op), side)
                    self._lasting[device, op] = replace(place, buffer=Buffer("guarded", memory), offset=0)
            copies = {key: ArrayWeight(w.type, guarded(w.stored.nbytes, side)) for key, w in weights.items()}
            for key, copy in copies.items():
                copy.stored[:] = weights[key].stored.reshape(-1)
                copies[key] = replace(copy, window=partial(copy.stored.reshape, *copy.type.bounds[:-1], -1))
            super().load(copies, progress)

    patch.setattr(residence, "Tensor", tensor)
    patch.setattr(loaded, "Residence", Residence)
    patch.setattr(Context, "scratch", scratch)


def fill_the_bounds(patch):
    """So that a value's last row is the last that was planned."""

    def symbol(maker, name, size, bound=None):
        maker.sizes[name] = size
        return Symbol(name, size)

    patch.setattr(op_cases.Maker, "symbol", symbol)


def leave_matrices_in_the_file(patch):
    run_passes = pipeline.run_passes

    def run(graph, target, *rest, **keywords):
        matrices = frozenset(n.op.key for n in graph.nodes if isinstance(n.op, Weight) and len(n.shape) > 1)
        return run_passes(graph, replace(target, in_file=matrices), *rest, **keywords)

    patch.setattr(pipeline, "run_passes", run)


def _packed(m, dtype, build):
    """Any bytes will do: the runs are compared with each other, NaNs included."""
    with pytest.MonkeyPatch.context() as patch:
        stored = m.rng.integers(0, 256, 1 << 18, np.uint8)
        patch.setattr(op_cases, "random_blocks", lambda _, kind, shape: stored[: kind.nbytes(int(np.prod(shape)))])
        patch.setattr(op_cases, "_width", lambda _: 256)
        return build(m, dtype.name)


def _one_expert_for_every_choice(m):
    tokens = m.symbol("T", 20)
    return m.g.expert_linear(m.floats(tokens, 8), m.weight(2, 1600, 8), m.ints(np.ones((20, 4)), tokens, 4))


def _experts_of_scores_that_are_not_numbers(m):
    scores = m.floats(m.symbol("T", 4), 5)
    m.inputs["x0"][:] = np.array([[np.nan], [-np.nan], [np.inf], [-np.inf]])
    chosen, _ = m.g.route(scores, 3)
    return m.g.expert_linear(m.floats(scores.shape[0], 8), m.weight(5, 9, 8), chosen)


_SHORT = partial(attention, new=(9, 1), lengths=(41, 33))
_TALL_FOR_ONE_TOKEN = partial(linear, tokens=1, rows=2200)
GROUPS = {
    "table": [
        *CASES,
        Case("one-expert-for-every-choice", _one_expert_for_every_choice),
        Case("experts-of-nan-scores", _experts_of_scores_that_are_not_numbers),
    ],
    "in-file": [
        *(case for case in CASES if case.name.startswith(("take_rows", "experts", "norm_", "linear-tall"))),
        *(case for case in CASES if case.name.startswith("linear") and case.name.endswith("-1")),
    ],
    "rare": [
        *(Case(f"linear-{t}", partial(_packed, dtype=t, build=partial(linear, tokens=3))) for t in PACKED_FORMATS),
        *(Case(f"linear-tall-{t}-1", partial(_packed, dtype=t, build=_TALL_FOR_ONE_TOKEN)) for t in PACKED_FORMATS),
        *(Case(f"take_rows-{t}", partial(_packed, dtype=t, build=take_rows)) for t in PACKED_FORMATS),
        Case("attention-heads-of-512", partial(_SHORT, heads=(8, 1), size=512)),
        Case("attention-heads-of-6", partial(_SHORT, size=6, value_size=3)),
        Case("attention-group-of-71", partial(_SHORT, heads=(71, 1))),
        Case("attention-window-of-1", partial(_SHORT, window=1)),
    ],
}


def _bits(case, threads, strict=True):
    graph, maker = case.make()
    with seamline.compile(
        graph, maker.weights, devices="cpu", threads=threads, strict=strict, **case.options
    ) as program:
        return {name: np.where(np.isnan(y), np.nan, y).tobytes() for name, y in program(**maker.inputs).items()}


def check(case, in_file):
    usual = _bits(case, threads=1)
    for side in ("end", "start"):
        print(f"{case.name}, with a guard at each buffer's {side}", flush=True)
        with pytest.MonkeyPatch.context() as patch:
            guard_everything(patch, side)
            if side == "end":
                fill_the_bounds(patch)
            if in_file:
                leave_matrices_in_the_file(patch)
            assert _bits(case, threads=3, strict=not in_file) == usual, "the bits differ from those of an ordinary run"


if __name__ == "__main__":
    faulthandler.enable()
    warnings.filterwarnings("ignore", ".*from the mapped file")
    isa, group, *names = sys.argv[1:]
    use_isa(pytest.MonkeyPatch(), isa)
    for each in GROUPS[group]:
        if not names or each.name in names:
            check(each, in_file=group == "in-file")
