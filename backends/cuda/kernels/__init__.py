"""Triton kernels. Whatever changes from step to step is read from device memory, so launches can be replayed.

Constants come in frozen dataclasses. Triton 3.6 hands a field to another jitted function, `tl.zeros` included, only if
it is a lone number: give any other a name first, as in `P: constexpr = L.packing`. A slot is a constant whose
attributes are generated functions: see `lowering/expressions.py`.
"""
