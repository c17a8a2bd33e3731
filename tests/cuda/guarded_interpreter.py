"""Makes Triton's interpreter as unforgiving as a card.

An access outside a launch's arguments raises. Masked lanes and fresh arenas hold NaN, and grids run backwards.
"""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime import interpreter

from seamline.backends.cuda.backend import CudaBackend

BUILDER = interpreter.interpreter_builder


class OutOfBoundsError(AssertionError):
    pass


def flattened(arguments):
    return [item for value in arguments for item in (flattened(value) if isinstance(value, tuple) else [value])]


def guard(monkeypatch):
    spans, patched = [], set()
    load, store, set_index = BUILDER.create_masked_load, BUILDER.create_masked_store, BUILDER.set_grid_idx
    atomic = BUILDER.create_atomic_rmw
    launch, allocate = interpreter.GridExecutor.__call__, CudaBackend.allocate

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        if used.size:
            low, high = int(used.min()), int(used.max()) + size
            if not any(start <= low and high <= stop for start, stop in spans) or (used % size).any():
                raise OutOfBoundsError(f"bytes {low:#x} to {high:#x} are misaligned, or lie in no single argument")

    def checked_load(pointers, mask, other, *rest):
        check(pointers, mask)
        if other is None:
            element = pointers.get_element_ty()
            poison = np.full(pointers.data.shape, -1, f"i{element.primitive_bitwidth // 8}")
            other = interpreter.TensorHandle(poison.view(interpreter._get_np_dtype(element)), element)
        return load(pointers, mask, other, *rest)

    def checked_store(pointers, value, mask, *rest):
        check(pointers, mask)
        return store(pointers, value, mask, *rest)

    def checked_atomic(operation, pointers, value, mask, *rest):
        check(pointers, mask)
        return atomic(operation, pointers, value, mask, *rest)

    def checked_launch(executor, **arguments):
        tensors = [value for value in flattened(arguments.values()) if isinstance(value, torch.Tensor)]
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        patched.clear()
        launch(executor, **arguments)

    def poisoned(card, kind, nbytes):
        buffer = allocate(card, kind, nbytes)
        if kind != "cache":
            buffer.on_card.fill_(0xFF)
        return buffer

    def call(function, *arguments, **keywords):
        """Triton patches its language anew at every call, which takes most of the time."""
        if (origin := function.fn.__module__.partition(".")[0] == "triton" and function.fn.__module__) not in patched:
            patched.add(origin)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **keywords)

    def backwards(*index):
        set_index(*(size - 1 - place for size, place in zip(BUILDER.grid_dim, index, strict=True)))

    monkeypatch.setattr(BUILDER, "create_masked_load", checked_load)
    monkeypatch.setattr(BUILDER, "create_masked_store", checked_store)
    monkeypatch.setattr(BUILDER, "create_atomic_rmw", checked_atomic)
    monkeypatch.setattr(BUILDER, "set_grid_idx", backwards)
    monkeypatch.setattr(BUILDER, "options", replace(BUILDER.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", checked_launch)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(CudaBackend, "allocate", poisoned)
