"""Recurrent state, and the two ops that carry it from token to token."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .dtypes import F32, FLOATS
from .expressions import Expression
from .node import Op, require
from .ops import Cache, Leaf, Map, f32, i32
from .record import record
from .types import TensorType

Array = NDArray[Any]

NO_SLOT = -1
"""As a load: go on from the token before. As a store: keep nothing."""
FROM_ZERO = -2
"""As a load: start a sequence. So does any other number that is no slot, so that kernels need trust none."""


@record
class State(Cache):
    """The first version of a state: f32[slots, …]. A back end may lay out a slot as it likes."""

    holds: Literal["state"] = "state"

    def infer(self, *operands: TensorType) -> TensorType:
        kind = self.type
        require(kind.dtype == F32 and len(kind.shape) > 1 and kind.shape == kind.bounds, "a state is f32[slots, …]")
        return Leaf.infer(self, *operands)


@record
class Scan(Op):
    """Operands: a state, `loads`, `stores`, and values for each token. Results: the state's next version, and values.

    Token t starts from slot `loads[t]`, and leaves its state in slot `stores[t]`. So snapshots, and resuming from them,
    need no copy. The tokens from one load to the next are a run. Runs may work side by side, so a slot is stored once
    at most in a step, and is then loaded by no other run.
    """

    caches_written = 1
    cache_operands = ((0, "state"),)

    def check_addressing(self, loads: TensorType, stores: TensorType, x: TensorType) -> None:
        require(loads == stores == i32(x.shape[0]), "each token needs an i32 slot to load and one to store")

    def scan(
        self, state: Array, loads: Array, stores: Array, advance: Callable[[Array, int], tuple[Array, Array]]
    ) -> Array:
        """`advance` goes from a state and a token's index to the next state and that token's result."""
        current, results = np.zeros_like(state[0]), []
        for token, (load, store) in enumerate(zip(loads, stores, strict=True)):
            if load != NO_SLOT:
                current = state[load].copy() if 0 <= load < len(state) else np.zeros_like(current)
            current, result = advance(current, token)
            results.append(result)
            if 0 <= store < len(state):
                state[store] = current
        return np.stack(results)


@record
class Convolve(Scan):
    """A causal depthwise convolution of [tokens, channels] by [channels, taps]. The last tap meets the newest token.

    A slot holds the latest taps - 1 tokens, oldest first.
    """

    epilogue: Expression | None = None
    """Pointwise, and filled only by fusion. Its first operand is the convolved values, and its others come last."""
    dynamic: bool = False
    """[tokens, heads, taps] follows the weight, and adds to the taps of each head's channels. Its first tap meets the
    token itself."""
    reads_values = True

    def refusable_as(self) -> tuple[str, ...]:
        return (self.name, "epilogue") if self.epilogue else (self.name,)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        state, loads, stores, x, weight, *others = operands
        self.check_addressing(loads, stores, x)
        require(x.dtype == F32 and len(x.shape) == 2, "it takes f32[tokens, channels]")
        suits = weight.dtype in FLOATS and weight.shape == (x.shape[1], weight.bounds[-1]) and weight.bounds[1] > 1
        require(suits, f"the weight must be [{x.shape[1]},taps], with two taps or more")
        slot = (weight.bounds[1] - 1, x.shape[1])
        require(state.shape[1:] == slot, f"a slot of the state must be {list(slot)}")
        added, others = others[: self.dynamic], others[self.dynamic :]
        for each in added:
            suits = len(each.shape) == 3 and each == f32(x.shape[0], each.bounds[1], weight.shape[1])
            require(suits, f"the dynamic taps must be f32[tokens,heads,{weight.shape[1]}]")
            require(x.bounds[1] % each.bounds[1] == 0, "the channels must be a multiple of the dynamic taps' heads")
        suits = not others
        if self.epilogue:
            suits = self.epilogue.suits_registers(1) and Map(self.epilogue).infer(x, *others) == x
        require(
            suits, "further operands are for an epilogue, which takes the result value by value and keeps its shape"
        )
        return state, x

    def evaluate(self, *operands: Array) -> Array:
        state, loads, stores, x, weight, *others = operands

        def advance(earlier: Array, token: int) -> tuple[Array, Array]:
            seen = np.vstack([earlier, x[token]])
            added = np.repeat(others[0][token, :, ::-1], len(weight) // others[0].shape[1], 0) if self.dynamic else 0
            return seen[1:], (seen * (weight + added).T).sum(0)

        mixed = self.scan(state, loads, stores, advance)
        return self.epilogue.evaluate([mixed, *others[self.dynamic :]]) if self.epilogue else mixed


@record
class Recur(Scan):
    """A gated linear recurrence. With a matrix S for each value head: S ← a·S + k ⊗ u, and y = Sᵀq.

    q and k are [tokens, key heads, key size], and v is [tokens, heads, value size]. The log of a, and β, are
    [tokens, heads]. u is β·v, as in Mamba-2; with `delta` it is β·(v − (a·S)ᵀk).
    """

    delta: bool
    tiled: bool = False
    """Value heads take the key heads in turn (0, 1, 0, 1), and not in groups (0, 0, 1, 1)."""

    rounds_activations = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        state, loads, stores, q, k, v, log_decay, beta = operands
        self.check_addressing(loads, stores, v)
        require(v.dtype == F32 and len(v.shape) == 3, "the values must be f32[tokens, heads, value size]")
        tokens, heads, size = v.shape
        require(len(k.shape) == 3 and q == k == f32(tokens, *k.bounds[1:]), "q and k must be f32[tokens, heads, size]")
        require(v.bounds[1] % k.bounds[1] == 0, "the value heads must be a multiple of the key heads")
        require(log_decay == beta == f32(tokens, heads), "the decay and β must be f32[tokens, value heads]")
        slot = (heads, k.shape[2], size)
        require(state.shape[1:] == slot, f"a slot of the state must be {list(slot)}")
        return state, v

    def evaluate(self, *operands: Array) -> Array:
        state, loads, stores, q, k, v, log_decay, beta = operands
        heads, key_heads = np.arange(v.shape[1]), k.shape[1]
        key_head = heads % key_heads if self.tiled else heads // (len(heads) // key_heads)

        def advance(matrices: Array, token: int) -> tuple[Array, Array]:
            query, key, u = q[token, key_head, None], k[token, key_head, None], v[token, :, None]
            matrices = matrices * np.exp(log_decay[token, :, None, None])
            u = beta[token, :, None, None] * (u - key @ matrices if self.delta else u)
            matrices = matrices + key.transpose(0, 2, 1) * u
            return matrices, (query @ matrices)[:, 0]

        return self.scan(state, loads, stores, advance)
